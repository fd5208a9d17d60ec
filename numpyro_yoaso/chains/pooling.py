"""The lanes of all the modes as four chains, with each mode in proportion to its mass."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numpyro_yoaso.chains.hamiltonian import Statistics
from numpyro_yoaso.chains.masses import Mass, proportions
from numpyro_yoaso.chains.mixing import MOST_DIVERGENT, NUM_CHAINS, NUM_DRAWS, Mixing
from numpyro_yoaso.chains.sampler import Meter, Sampler
from numpyro_yoaso.density.gradients import LANES
from numpyro_yoaso.laplace.build import on_the_host


class Draws(NamedTuple):
    """With the axes (chain, draw, ...). Each chain is several lanes, one after another."""

    latents: np.ndarray
    statistics: dict[str, np.ndarray]


def pooled(
    samplers: Sequence[Sampler], masses: Sequence[Mass], count: int, rng: np.random.Generator
) -> Draws:
    """`count` is rounded up to fill the chains. The modes take turns at random."""
    count += -count % NUM_CHAINS
    counts = np.diff((np.cumsum([0, *proportions(masses)[0]]) * count).round().astype(int))
    parts = [(s, s.spaced(n)) for s, n in zip(samplers, counts.tolist(), strict=True) if n]
    modes = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    order = np.argsort(np.argsort(modes, kind="stable")).reshape(NUM_CHAINS, -1)
    columns = zip(*(each.statistics for _, kept in parts for each in kept), strict=True)
    return Draws(
        np.concatenate([sampler.latents(kept) for sampler, kept in parts])[order],
        {name: np.array(own)[order] for name, own in zip(Statistics._fields, columns, strict=True)},
    )


def divergent(samplers: Sequence[Sampler]) -> float:
    """The share of their transitions that diverged."""
    return sum(s.num_divergent for s in samplers) / max(sum(sum(s.counts) for s in samplers), 1)


@dataclasses.dataclass(frozen=True)
class Chains:
    """Chains as far as they got.

    Attributes:
        samplers: One for each mode.
        masses: Theirs, if there are several.
        draws: Those of an export of the default size. None if the budget ended before any.
        mixing: That of each site in them.
        work_left: Roughly, the nanoseconds that they would need in order to mix.
    """

    samplers: tuple[Sampler, ...]
    masses: tuple[Mass, ...]
    draws: Draws | None
    mixing: dict[str, Mixing]
    work_left: float

    @property
    def is_calm(self) -> bool:
        shown = self.draws.statistics["diverging"].mean() if self.draws else 0
        own = proportions(self.masses)[0] @ [divergent([sampler]) for sampler in self.samplers]
        return max(shown, own) <= MOST_DIVERGENT

    @property
    def have_mixed(self) -> bool:
        return bool(self.draws) and all(site.suffices for site in self.mixing.values())

    @on_the_host()
    def take(self, count: int, meter: Meter) -> Draws:
        """A copy of chains that have mixed goes on, if they have fewer draws than that."""
        if count == NUM_DRAWS and self.draws:
            return self.draws
        samplers = [sampler.copy() for sampler in self.samplers]
        for sampler, share in zip(samplers, proportions(self.masses)[0], strict=True):
            sampler.most_kept += count
            while (
                self.have_mixed
                and (short := share * count / LANES / min(map(len, sampler.kept))) > 1
            ):
                sampler.sample(short * sum(sampler.counts), meter)
        return pooled(samplers, self.masses, count, np.random.default_rng(count))
