"""Short chains from a map's draws, run in rounds until they have mixed."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from numpyro_yoaso.chains.hamiltonian import Transition, Tuning, transition, with_step_tuned
from numpyro_yoaso.chains.metric import Metric
from numpyro_yoaso.chains.mixing import ENOUGH_ESS, MOST_DIVERGENT, Mixing
from numpyro_yoaso.core.layout import Packing
from numpyro_yoaso.density.gradients import LANES
from numpyro_yoaso.laplace.build import on_the_host
from numpyro_yoaso.laplace.target import Point, Target

_TUNING, _BLOCK, _MOST_KEPT = 20, 64, 384  # transitions of each chain
_MOST_ROUNDS = 30
# About what the first round takes.
LEAST_GRADIENTS = (_TUNING + _BLOCK) * 6 * LANES
# The budget: in gradients, and in nanoseconds going by the trace.
MOST_GRADIENTS, MOST_TIME = 1_000_000, 4e10
# A cheaper map is kept, as it guards against funnels that a short round cannot show.
_COSTLY_MAP = 5  # times the model's own gradient
# One gentler round is tried for a few divergences, which are a funnel's only sign.
_FEW_DIVERGENT = 0.01


class Draws(NamedTuple):
    """Kept draws, with the axes (chain, draw, ...)."""

    latents: np.ndarray
    diverging: np.ndarray  # the share of the transitions since the draw before
    acceptance_rate: np.ndarray

    def then(self, more: "Draws") -> "Draws":
        return Draws(*(np.concatenate(both, 1) for both in zip(self, more, strict=True)))


@dataclasses.dataclass
class _Sampler:
    """Chains on their way. Nothing outside this module sees one change."""

    target: Target
    tuning: Tuning
    point: Point
    rng: np.random.Generator
    thinning: int = 1
    num_gradients: int = 0
    time: float = 0.0
    seen: tuple[Point, ...] = ()  # the latest points, to learn a metric from

    @property
    def gradients_left(self) -> float:
        by_time = (MOST_TIME - self.time) / self.target.cost
        by_time = max(by_time, 3 * LEAST_GRADIENTS - self.num_gradients)
        return min(MOST_GRADIENTS - self.num_gradients, by_time)

    def _advance(self, bar: tqdm) -> Transition:
        done = transition(self.target, self.tuning, self.point, self.rng)
        self.point, self.seen = done.point, (*self.seen[1 - _BLOCK :], done.point)
        self.num_gradients += done.num_steps * LANES
        self.time += done.num_steps * LANES * self.target.cost
        bar.update()
        return done

    def tune(self, count: int, bar: tqdm) -> None:
        chances = []
        for number in range(count):
            chances.append(self._advance(bar).chance)
            self.tuning = with_step_tuned(self.tuning, chances[-1].mean(), number)
            if number == count // 2:
                # A chain that a wild draw of the map left stranded starts again from another.
                rates = np.mean(chances[-8:], 0)
                is_stranded = rates < 0.1 * rates.max()
                self.point = self.point.lanes(
                    np.where(is_stranded, np.argmax(rates), np.arange(LANES))
                )
                self.seen = ()

    def learn_metric(self) -> None:
        draws, grads = (
            np.concatenate([getattr(p, f) for p in self.seen]) for f in ("position", "grad")
        )
        self.tuning = self.tuning._replace(metric=Metric.learn(draws, grads))

    def without_map(self) -> "_Sampler":
        """At the same points, with a metric that is learned from them."""
        plain = Target(self.target.gradients, None)
        seen = tuple(plain(point.latents) for point in self.seen)
        tuning = Tuning(self.tuning.metric, self.tuning.step_size / 2)
        sampler = dataclasses.replace(self, target=plain, tuning=tuning, point=seen[-1], seen=seen)
        sampler.learn_metric()
        return sampler

    def sample(self, count: int, bar: tqdm) -> Draws:
        records = []
        for _ in range(count):
            steps = [self._advance(bar) for _ in range(self.thinning)]
            diverged, chances = np.mean([(s.diverged, s.chance) for s in steps], 0)
            records.append((self.point.latents, diverged, chances))
        return Draws(*(np.stack(arrays, 1) for arrays in zip(*records, strict=True)))


@dataclasses.dataclass(frozen=True)
class Chains:
    """The last round of chains.

    Attributes:
        mixing: That of each site.
        num_gradients: Those of all the rounds.
    """

    draws: Draws
    mixing: dict[str, Mixing]
    num_gradients: int
    _sampler: _Sampler

    @property
    def divergent(self) -> float:
        """The share of the transitions that diverged."""
        return float(self.draws.diverging.mean())

    @property
    def ess(self) -> float:
        """That of the worst site."""
        return min(site.ess for site in self.mixing.values())

    @property
    def have_mixed(self) -> bool:
        return all(site.suffices for site in self.mixing.values())

    def take(self, count: int, bar: tqdm) -> Draws:
        """`count` evenly spaced draws of each chain. A copy of them goes on if they have fewer."""
        draws = self.draws
        if (missing := count - draws.diverging.shape[1]) > 0:
            sampler = dataclasses.replace(self._sampler, rng=copy.deepcopy(self._sampler.rng))
            bar.reset(missing * sampler.thinning)
            with on_the_host():
                draws = draws.then(sampler.sample(missing, bar))
        starts = np.arange(count) * draws.diverging.shape[1] // count
        diverging = np.logical_or.reduceat(draws.diverging > 0, starts, 1)
        return Draws(*(array[:, starts] for array in draws))._replace(diverging=diverging)


class _Round(NamedTuple):
    """A round so far. It began after `before` gradients, and its tuning ended after `tuned`."""

    sampler: _Sampler
    chains: Chains
    before: int
    tuned: int

    @property
    def pace(self) -> float:
        """Effective draws a nanosecond, going by the trace."""
        cost = (self.chains.num_gradients - self.tuned) * self.sampler.target.cost
        return self.chains.ess / cost

    def is_hopeful(self, most_kept: int) -> bool:
        return self.chains.ess * most_kept >= ENOUGH_ESS * self.chains.draws.diverging.shape[1]


class _Rounds(NamedTuple):
    """`tracked` has, by site, the entries whose ESS is measured."""

    packing: Packing
    tracked: Mapping[str, np.ndarray]
    bar: tqdm

    def _judged(self, sampler: _Sampler, draws: Draws) -> Chains:
        sites, shape = self.packing.split(draws.latents), (*draws.diverging.shape, -1)
        mixing = {n: Mixing.of(sites[n].reshape(shape), at) for n, at in self.tracked.items()}
        return Chains(draws, mixing, sampler.num_gradients, sampler)

    def begin(self, sampler: _Sampler) -> _Round:
        before = sampler.num_gradients
        self.bar.reset(_TUNING + _BLOCK * sampler.thinning)
        sampler.tune(_TUNING, self.bar)
        tuned = sampler.num_gradients
        return _Round(
            sampler, self._judged(sampler, sampler.sample(_BLOCK, self.bar)), before, tuned
        )

    def extend(self, now: _Round, most_divergent: float) -> _Round:
        """With more draws, for as long as those may be enough."""
        sampler = now.sampler
        while (count := now.chains.draws.diverging.shape[1]) < _MOST_KEPT:
            # Draws that are made already count for going on.
            is_hopeful = now.is_hopeful(min(3 * _BLOCK + count, _MOST_KEPT))
            is_calm = now.chains.divergent <= most_divergent
            if now.chains.have_mixed or not (is_hopeful and is_calm) or sampler.gradients_left < 0:
                break
            more = int(np.clip(count * (1.1 * ENOUGH_ESS / now.chains.ess - 1), count / 4, _BLOCK))
            self.bar.total += more * sampler.thinning
            draws = now.chains.draws.then(sampler.sample(more, self.bar))
            now = now._replace(chains=self._judged(sampler, draws))
        return now

    def with_or_without_map(self, mapped: _Round) -> _Round:
        """A map must pay for itself, in effective draws for their cost."""
        target, most = mapped.sampler.target, max(mapped.chains.divergent, _FEW_DIVERGENT)
        if target.cost < _COSTLY_MAP * target.gradients.cost or mapped.is_hopeful(2 * _BLOCK):
            return mapped
        plain = self.begin(mapped.sampler.without_map())
        if plain.pace > mapped.pace and plain.chains.divergent <= most:
            return plain
        spent = plain.sampler.num_gradients - mapped.sampler.num_gradients
        mapped.sampler.num_gradients += spent
        return mapped._replace(before=mapped.before + spent, tuned=mapped.tuned + spent)


def _start(target: Target, rng: np.random.Generator) -> _Sampler | None:
    """At draws of the map that have a density. None if hardly any do."""
    size, dtype, found = target.gradients.size, target.gradients.dtype, []
    for _ in range(8):
        point = target(rng.standard_normal((LANES, size), dtype))
        found.append(point.lanes(np.isfinite(point.energy) & np.isfinite(point.grad).all(1)))
        if (count := sum(len(each.energy) for each in found)) >= LANES:
            break
    if not count:
        return None
    point = Point(*map(np.concatenate, zip(*found, strict=True))).lanes(np.arange(LANES) % count)
    return _Sampler(target, Tuning(Metric.diagonal(np.ones(size, dtype)), size**-0.25), point, rng)


@on_the_host()
def run_chains(
    target: Target,
    packing: Packing,
    tracked: Mapping[str, np.ndarray],
    rng: np.random.Generator,
    bar: tqdm,
) -> Chains | None:
    """Go on until every site has mixed, or the budget is spent. None if no chain can start."""
    if (sampler := _start(target, rng)) is None:
        return None
    rounds = _Rounds(packing, tracked, bar)
    now, most_divergent = rounds.with_or_without_map(rounds.begin(sampler)), _FEW_DIVERGENT
    for _ in range(_MOST_ROUNDS):
        sampler, chains, before, _ = rounds.extend(now, most_divergent)
        room = sampler.gradients_left / (sampler.num_gradients - before)
        is_calm, most_divergent = chains.divergent <= most_divergent, MOST_DIVERGENT
        if (chains.have_mixed and is_calm) or room < 1:
            break
        bar.set_postfix_str(f"least ESS {chains.ess:.0f}")
        sampler.learn_metric()
        effort, tuning = np.clip(ENOUGH_ESS / chains.ess, 1, min(4, room)), sampler.tuning
        # A chain's random walk shortens with the square of a path's length, up to a full swing.
        longer = min(effort**0.5, 3 / tuning.length)
        aim = tuning.aim if is_calm else 1 - (1 - tuning.aim) * 0.6
        sampler.tuning = tuning._replace(length=tuning.length * longer, aim=aim)
        sampler.thinning = round(sampler.thinning * effort / longer**2)
        now = rounds.begin(sampler)
    return dataclasses.replace(chains, num_gradients=sampler.num_gradients)
