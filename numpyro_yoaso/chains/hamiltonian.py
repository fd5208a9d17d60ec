"""Short Hamiltonian chains from a guide's draws, run until they have mixed."""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from tqdm import tqdm

from numpyro_yoaso.chains.target import Target
from numpyro_yoaso.core.chunks import total
from numpyro_yoaso.core.staging import Staged
from numpyro_yoaso.laplace.probe import LANES, Phase

_TUNING, _KEPT = 30, 128  # transitions of each chain
_MOST_LEAPFROGS = 256
_DIVERGENT_ENERGY = 1000.0  # as in Stan and NumPyro
# A quarter turn of a standard normal gives an independent draw.
_LENGTHS = 0.9, 2.6
# With this many effective draws a mean is within 0.05 sd, and an sd within some 5%.
ENOUGH_ESS, HIGHEST_RHAT, MOST_DIVERGENT = 400, 1.1, 0.05
# About what the first round takes.
LEAST_GRADIENTS = (_TUNING + _KEPT) * 4 * LANES


class Mixing(NamedTuple):
    """How well one site has mixed.

    Attributes:
        ess: The harmonic mean over its entries, for their means or their variances.
        least_ess: The lowest for an entry's mean.
        rhat: The highest split R-hat.
    """

    ess: float
    least_ess: float
    rhat: float

    @classmethod
    def of(cls, draws: np.ndarray, tracked: np.ndarray) -> "Mixing":
        """`draws` has the axes (chain, draw, entry). ESS is costly, so it covers only some."""
        with np.errstate(all="ignore"):
            rhats = np.nan_to_num(split_gelman_rubin(draws), nan=np.inf)
            some = draws[..., np.append(tracked, np.argmax(rhats))].astype(float)
            spreads = np.abs(some - np.median(some, (0, 1)))
            sizes = np.nan_to_num([effective_sample_size(x) for x in (some, spreads)])
        # Chains that alternate can have an estimate that is negative or without bound.
        most = 2.0 * draws.shape[0] * draws.shape[1]
        sizes = np.where(sizes < 0, most, np.clip(sizes, 1, most))
        return cls(float(1 / np.mean(1 / sizes[:, :-1], 1).max()), sizes[0].min(), rhats.max())

    @property
    def suffices(self) -> bool:
        is_enough = self.ess >= ENOUGH_ESS and self.least_ess >= ENOUGH_ESS / 4
        return bool(is_enough and self.rhat <= HIGHEST_RHAT)


class Round(NamedTuple):
    """Kept draws, with the axes (chain, draw, ...)."""

    latents: np.ndarray
    lp: np.ndarray
    diverging: np.ndarray  # since the draw before
    acceptance_rate: np.ndarray


@dataclasses.dataclass
class Chains:
    """Chains that share their tuning. Each round that fails tunes a longer one.

    Attributes:
        tracked: By site, the entries whose ESS is measured.
        draws: The latest round's.
        mixing: Of each site in that round.
        divergent: The share of its transitions that diverged.
    """

    target: Target
    tracked: dict[str, np.ndarray]
    rng: np.random.Generator
    draws: Round = dataclasses.field(init=False)
    _moments: np.ndarray = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._dynamics, self._maps = self.target.dynamics(), self.target.stage_maps()
        self._dtype = self._maps.shapes[0].dtype
        self._step, self._length, self._aim = self.target.size**-0.25, 1.0, 0.8
        self._thinning, self.num_gradients, self.divergent = 1, 0, 0.0
        self.mixing: dict[str, Mixing] = {}

    def _map(self, lanes: np.ndarray, which: int) -> np.ndarray:
        return np.asarray(self.target.fitted.call(Staged.__call__, self._maps, lanes)[which])

    def _noise(self) -> np.ndarray:
        return self.rng.standard_normal((self.target.size, LANES), self._dtype)

    def _start(self) -> bool:
        """At draws of the guide that have a density. False if hardly any do."""
        batches = [self._map(self._noise(), 1) for _ in range(8)]
        self._mass = _mass_from(np.concatenate(batches, 1).T)
        found = []
        for batch in batches:
            phase = Phase(*map(np.array, self._dynamics.at(batch)))
            self.num_gradients += LANES
            is_valid = np.isfinite(phase.terms).all(0) & np.isfinite(phase.grad).all(0)
            found.append(Phase(*(array[:, is_valid] for array in phase)))
            if sum(each.grad.shape[1] for each in found) >= LANES:
                break
        valid = Phase(*(np.concatenate(arrays, 1) for arrays in zip(*found, strict=True)))
        if count := valid.grad.shape[1]:
            self._phase = Phase(*(array[:, np.arange(LANES) % count] for array in valid))
        return count > 0

    def _transition(self) -> tuple[np.ndarray, np.ndarray]:
        """Each chain's probability of moving, and whether it diverged."""
        rng, mass = self.rng, self._mass[:, None]
        old = self._phase._replace(momentum=self._noise() * np.sqrt(mass))
        steps = self._length * rng.uniform(*_LENGTHS) / self._step
        steps = int(np.clip(np.ceil(steps), 1, _MOST_LEAPFROGS))
        # Now and then a much shorter step lets a chain into, and out of, a funnel's neck.
        sizes = (
            self._step * rng.uniform(0.7, 1.15, LANES) * np.where(rng.random(LANES) < 0.1, 0.3, 1)
        )
        new = jax.device_get(
            self._dynamics.follow(old, self._mass, sizes.astype(self._dtype), steps)
        )
        self.num_gradients += steps * LANES
        with np.errstate(all="ignore"):
            kinetic = total(((new.momentum**2 - old.momentum**2) / mass).T) / 2
            rise = np.nan_to_num(
                total((new.terms - old.terms).T) + kinetic, nan=np.inf, neginf=np.inf
            )
        chance = np.exp(-np.maximum(rise, 0))
        moves = rng.random(LANES) < chance
        self._phase = Phase(*(np.where(moves, a, b) for a, b in zip(new, old, strict=True)))
        return chance, rise > _DIVERGENT_ENERGY

    def _tune(self, bar: tqdm) -> None:
        chances = []
        for count in range(_TUNING):
            chances.append(self._transition()[0])
            self._step *= np.exp((chances[-1].mean() - self._aim) * 2 / np.sqrt(1 + count / 2))
            self._step = min(self._step, 1.2)
            bar.update()
            if count == _TUNING // 2:
                # A chain that a wild draw of the guide left stranded starts again from another.
                rates = np.mean(chances[-8:], 0)
                lanes = np.where(rates < 0.1 * rates.max(), np.argmax(rates), np.arange(LANES))
                self._phase = Phase(*(array[:, lanes] for array in self._phase))

    def _sample(self, count: int, bar: tqdm) -> tuple[Round, np.ndarray]:
        """`count` draws of each chain, and the first two moments of their noise."""
        latents, records = np.empty((LANES, count, self.target.size), self._dtype), []
        moments = np.zeros((2, self.target.size))
        for draw in range(count):
            chances, diverged = np.transpose(
                [self._transition() for _ in range(self._thinning)], (1, 0, 2)
            )
            position = self._phase.position
            latents[:, draw] = self._map(position, 0).T
            moments += np.mean([position, position**2], -1, dtype=float) / count
            records.append([-total(self._phase.terms.T), diverged.mean(0), chances.mean(0)])
            bar.update(self._thinning)
        lp, diverging, acceptance = np.transpose(records, (1, 2, 0))
        self.divergent = float(diverging.mean())
        return Round(latents, lp, diverging > 0, acceptance), moments

    def _extend(self, count: int, bar: tqdm) -> None:
        share, divergent = count / (count + self.draws.lp.shape[1]), self.divergent
        more, moments = self._sample(count, bar)
        self.draws = Round(
            *(np.concatenate(both, 1) for both in zip(self.draws, more, strict=True))
        )
        self.divergent = divergent + share * (self.divergent - divergent)
        self._moments += share * (moments - self._moments)

    def _has_mixed(self) -> bool:
        self.mixing = {
            name: Mixing.of(self.draws.latents[..., entries], self.tracked[name])
            for name, entries in self.target.entries.items()
            if len(entries)
        }
        return all(site.suffices for site in self.mixing.values())

    @property
    def _least_ess(self) -> float:
        return min(site.ess for site in self.mixing.values())

    def run(self, max_gradients: float, bar: tqdm) -> bool:
        """Go on until every site has mixed, or the next round would cost too much."""
        if not self._start():
            return False
        for number in itertools.count():
            before = self.num_gradients
            bar.reset(_TUNING + _KEPT // 2 * self._thinning)
            self._tune(bar)
            self.draws, self._moments = self._sample(_KEPT // 2, bar)
            # One gentler round is tried for a few divergences, which are a funnel's only sign.
            is_calm = self.divergent <= (MOST_DIVERGENT if number else MOST_DIVERGENT / 5)
            while (
                not (is_mixed := self._has_mixed())
                and is_calm
                and self.num_gradients < max_gradients
            ):
                count = self.draws.lp.shape[1]
                if count >= 2 * _KEPT or self._least_ess * 2 * _KEPT / count < ENOUGH_ESS:
                    break
                bar.total += _KEPT // 2 * self._thinning
                self._extend(_KEPT // 2, bar)
            room = (max_gradients - self.num_gradients) / (self.num_gradients - before)
            if (is_mixed and is_calm) or room < 1:
                break
            bar.set_postfix_str(f"least ESS {self._least_ess:.0f}")
            self._retune(np.clip(ENOUGH_ESS / self._least_ess, 1, min(4, room)), is_calm)
        return True

    def _retune(self, effort: float, is_calm: bool) -> None:
        variances = self._moments[1] - self._moments[0] ** 2
        self._mass = (1 / np.maximum(variances, 1e-12)).astype(self._dtype)
        self._aim = self._aim if is_calm else 1 - (1 - self._aim) * 0.6
        # A chain's random walk shortens with the square of a path's length, up to a full swing.
        longer = min(effort**0.5, 3 / self._length)
        self._length *= longer
        self._thinning = round(self._thinning * effort / longer**2)

    def take(self, count: int, bar: tqdm) -> Round:
        """`count` evenly spaced draws of each chain. The chains go on if they have fewer."""
        if (missing := count - self.draws.lp.shape[1]) > 0:
            bar.reset(missing * self._thinning)
            self._extend(missing, bar)
        starts = np.arange(count) * self.draws.lp.shape[1] // count
        diverging = np.logical_or.reduceat(self.draws.diverging, starts, 1)
        return Round(*(array[:, starts] for array in self.draws))._replace(diverging=diverging)


def _mass_from(draws: np.ndarray) -> np.ndarray:
    """Their precision, where it is clearly not 1."""
    logs = np.log(np.maximum(draws.var(0), 1e-12))
    return np.exp(-np.where(np.abs(logs) > 4 * np.sqrt(2 / len(draws)), logs, 0)).astype(
        draws.dtype
    )
