"""Starts for a mixture that move the idle components of an earlier fit to where the rows are.

From a start far from the data, the nearest component takes every row and the rest never move.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpyro.distributions import biject_to, constraints

from numpyro_yoaso.core.layout import Layout
from numpyro_yoaso.guides.stock import blocks_of

_ORDERED = type(constraints.ordered_vector) | type(constraints.positive_ordered_vector)
_SIMPLEX = type(constraints.simplex)
_IDLE_ROWS = 2
_NUDGE = 0.5  # in standard deviations of a component's rows

# The rank by size of a component to split, and which of the others to give up.
Move = tuple[int, int]


class Marginal(NamedTuple):
    """Where a Gaussian guide keeps one site."""

    name: str
    support: Any
    loc: str
    scale: str  # of standard deviations, or of a Cholesky factor
    entries: np.ndarray  # within `loc`, in the shape of the site's unconstrained value

    def is_on(self, kind: Any) -> bool:
        """Whether its support, or that of each of its rows, is of this class."""
        support = self.support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        return isinstance(support, kind)

    def places(self, layout: Layout) -> np.ndarray:
        """Those of its locations among the flat parameters."""
        return sum(layout.sizes[: layout.names.index(self.loc)]) + self.entries

    def moments(self, params: dict) -> tuple[np.ndarray, np.ndarray]:
        mean, sd = np.asarray(params[self.loc], float), np.asarray(params[self.scale], float)
        sd = np.linalg.norm(sd, axis=-1) if sd.ndim > mean.ndim else sd
        return mean.ravel()[self.entries], sd.ravel()[self.entries]

    def with_components_first(self, count: int, prefers_last: bool) -> "Marginal | None":
        axes = np.flatnonzero(np.equal(self.entries.shape, count))
        if self.is_on(_SIMPLEX) or not len(axes):
            return None
        axis = -1 if self.is_on(_ORDERED) else axes[-1 if prefers_last else 0]
        entries = np.moveaxis(self.entries, axis, 0)
        return self._replace(entries=entries.reshape(count, -1)) if len(entries) == count else None


def marginals(guide: Any, model_trace: dict, params: dict) -> Iterator[Marginal]:
    for block in blocks_of(guide, params):
        for name, entries in block.entries.items():
            if block.scale and name in model_trace:
                support = model_trace[name]["fn"].support
                yield Marginal(name, support, block.loc, block.scale, np.asarray(entries))


@dataclasses.dataclass(frozen=True)
class Components:
    layout: Layout
    marginals: Sequence[Marginal]
    counts: list[int]
    num_rows: int

    def split(
        self, x: np.ndarray, fitted: dict, rng: np.random.Generator, move: Move | None = None
    ) -> np.ndarray | None:
        """`x` at the `fitted` locations, with idle components each sharing a busy one's rows.

        None if no site has an entry for each component.
        """
        count, prefers_last = rng.choice(self.counts), rng.random() < 0.3
        sites = [m.with_components_first(count, prefers_last) for m in self.marginals]
        own = [site for site in sites if site]
        if count < 2 or not own:
            return None
        x = x.copy()
        for site in self.marginals:
            is_weights = site.is_on(_SIMPLEX)
            x[site.places(self.layout)] = 0 if is_weights else site.moments(fitted)[0]
        rows = self.num_rows * _shares(own, fitted)
        sources = _sources(rows, rng, move)
        nudges = _NUDGE * np.sqrt(rows[sources]) * (np.bincount(sources)[sources] > 1)
        for site in own:
            x[site.places(self.layout)] = _copy(site, fitted, sources, nudges, rng)
        return x if np.isfinite(x).all() else None


def disputed_sites(
    sites: Sequence[Marginal], best: dict, others: list[dict], mixture: Components | None
) -> tuple[str, ...]:
    """The sites in which other parameters are far from the `best`, a mixture's labels apart."""

    def differs(site: Marginal, other: dict) -> bool:
        (mean, sd), (other_mean, other_sd) = site.moments(best), site.moments(other)
        if mixture:
            if site.is_on(_SIMPLEX):
                return False
            mean, other_mean, sd, other_sd = (
                *map(np.sort, (mean.ravel(), other_mean.ravel())),
                sd.max(),
                other_sd.max(),
            )
        return bool(np.any(np.abs(mean - other_mean) > 2 * (sd + other_sd)))

    return tuple(site.name for site in sites if any(differs(site, other) for other in others))


def _shares(sites: list[Marginal], fitted: dict) -> np.ndarray:
    """Each component's share of the rows, going by how well its parameters are known."""
    # An ordered vector's entries are known only as well as their neighbours.
    sites = [site for site in sites if not site.is_on(_ORDERED)] or sites
    precisions = np.array([1 / (site.moments(fitted)[1] ** 2 + 1e-30).mean(1) for site in sites])
    shares = (precisions / precisions.sum(1, keepdims=True)).max(0)
    return shares / shares.sum()


def _sources(rows: np.ndarray, rng: np.random.Generator, move: Move | None) -> np.ndarray:
    """Which component each starts from. If none is idle, `move`'s or a small one is given up."""
    is_moved = rows < min(_IDLE_ROWS, rows.max())
    if move and not is_moved.any():
        donor, *others = np.roll(np.argsort(-rows), -move[0])
        return np.sort([donor, donor, *np.delete(others, move[1] % len(others))])
    if not is_moved.any():
        is_moved[rng.choice(len(rows), p=rows**-3 / np.sum(rows**-3))] = True
    kept = np.flatnonzero(~is_moved)
    donors = rng.choice(kept, is_moved.sum(), p=rows[kept] ** 3 / np.sum(rows[kept] ** 3))
    return np.sort(np.concatenate([kept, donors]))


def _copy(
    site: Marginal, fitted: dict, sources: np.ndarray, nudges: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    mean, sd = site.moments(fitted)
    noise = nudges[:, None] * rng.normal(size=mean.shape)
    if not site.is_on(_ORDERED):
        return mean[sources] + sd[sources] * noise
    transform = biject_to(site.support)
    draws = np.asarray(transform(mean.T + sd.T * rng.normal(size=(64, *mean.T.shape))), float)
    values = np.median(draws, 0).T[sources] + draws.std(0).T[sources] * noise
    return np.asarray(transform.inv(np.sort(values.T))).T
