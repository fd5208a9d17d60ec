"""Starts for a mixture that move the idle components of an earlier fit to where the rows are.

From a start far from the data, the nearest component takes every row and the rest never move.
"""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from numpyro.distributions import constraints
from scipy.optimize import linear_sum_assignment

from numpyro_yoaso.core.layout import Packing
from numpyro_yoaso.density.description import Description, Site
from numpyro_yoaso.density.gradients import Gradients

if TYPE_CHECKING:
    from numpyro_yoaso.laplace.search import Peak

_IDLE_ROWS = 2
_SAME_MASS = 3.0  # nats
_NUDGE = 0.5  # in standard deviations of a component's rows


def _is_ordered(site: Site) -> bool:
    return site.is_on(constraints.ordered_vector, constraints.positive_ordered_vector)


def component_sites(description: Description) -> dict[str, Site]:
    """The continuous latents that may have an entry, or a weight, for each component."""
    counts = {count for count in description.component_counts if count > 1}
    return {n: s for n, s in description.of_kind("continuous").items() if counts & {*s.shape}}


@dataclasses.dataclass(frozen=True)
class Mixture:
    """The sites of a mixture that have an entry for each component.

    Attributes:
        sites: Those with an entry for each component.
        weights: The sites that may weigh them.
    """

    packing: Packing
    sites: dict[str, Site]
    weights: list[str]
    counts: list[int]
    num_rows: int

    @classmethod
    def of(cls, description: Description, packing: Packing) -> Mixture | None:
        """None unless some latent has an entry for each component."""
        own = {n: s for n, s in component_sites(description).items() if n in packing.shapes}
        weights = [name for name, site in own.items() if site.is_on(constraints.simplex)]
        sites = {name: site for name, site in own.items() if name not in weights}
        if 2 in description.component_counts:  # One number weighs two components.
            latents = description.of_kind("continuous").items()
            weights += [
                n
                for n, s in latents
                if not s.shape and s.family in ("Beta", "Uniform") and n in packing.shapes
            ]
        shapes = [packing.shapes[name] for name in sites]
        counts = [n for n in description.component_counts if n > 1 and any(n in s for s in shapes)]
        return cls(packing, sites, weights, counts, description.num_rows) if counts else None

    @property
    def most_components(self) -> int:
        return max(self.counts)

    def _by_component(self, count: int, prefers_last: bool) -> dict[str, np.ndarray]:
        """The positions of each site that has an axis of that length, with that axis first."""
        found = {}
        for name, site in self.sites.items():
            entries = self.packing.entries[name]
            axes = [-1] if _is_ordered(site) else np.flatnonzero(np.equal(entries.shape, count))
            if len(axes) and entries.shape[axis := axes[-prefers_last]] == count:
                found[name] = np.moveaxis(entries, axis, 0).reshape(count, -1)
        return found

    def relabelling(self, one: Peak, other: Peak, gradients: Gradients | None) -> np.ndarray | None:
        """An order of `other`'s entries that is nearest `one`, if the density is blind to it."""
        order, weights = np.arange(len(one.mean)), self.packing.positions(self.weights)
        for count in self.counts:
            if not (
                places := [
                    at
                    for n, at in self._by_component(count, False).items()
                    if not _is_ordered(self.sites[n])
                ]
            ):
                continue
            at = np.hstack(places)
            spreads = one.sd[at][:, None] + other.sd[at]
            distances = np.square((one.mean[at][:, None] - other.mean[at]) / spreads).sum(-1)
            order[at] = order[at[linear_sum_assignment(np.nan_to_num(distances, posinf=1e30))[1]]]
        if gradients:
            # Equal weights are the same in any order.
            point = np.where(np.isin(np.arange(len(order)), weights), 0, other.mean)
            before, after = gradients(np.array([point, point[order]]))[0]
            if not abs(after - before) < 0.01 + 1e-5 * abs(before):
                return None
        return order if abs(one.log_mass - other.log_mass) < _SAME_MASS or gradients else None

    def splits(self, mean: np.ndarray, sd: np.ndarray, turn: int, seed: list[int]) -> np.ndarray:
        """Points at which the busy component of rank `turn` is split.

        Idle ones share its rows, or another's. If none is idle, each is given up in one point.
        """
        rng = np.random.default_rng(seed)
        count = int(rng.choice(self.counts))
        if not (places := self._by_component(count, bool(rng.random() < 0.3))):
            return np.zeros((0, len(mean)))
        # An ordered vector's entries are known only as well as their neighbours.
        telling = [at for n, at in places.items() if not _is_ordered(self.sites[n])]
        rows = self.num_rows * _shares([sd[at] for at in telling or places.values()])
        busy = np.argsort(-rows)[: count - np.sum(rows < min(_IDLE_ROWS, rows.max()))]
        donor = busy[turn % len(busy)]
        if num_idle := count - len(busy):
            more = rng.choice(busy, num_idle - 1, p=rows[busy] ** 3 / np.sum(rows[busy] ** 3))
            choices = [np.concatenate([busy, [donor], more])]
        else:
            choices = [np.append(busy[busy != gone], donor) for gone in busy if gone != donor]

        points = np.tile(mean, (len(choices), 1))
        points[:, self.packing.positions(self.weights)] = 0
        for point, sources in zip(points, map(np.sort, choices), strict=True):
            nudges = _NUDGE * np.sqrt(rows[sources]) * (np.bincount(sources)[sources] > 1)
            for name, at in places.items():
                noise = nudges[:, None] * rng.normal(size=at.shape)
                copy = _copy_in_order if _is_ordered(self.sites[name]) else _copy
                point[at] = copy(mean[at], sd[at], sources, noise)
        return points[np.isfinite(points).all(1)]


def _shares(sds: list[np.ndarray]) -> np.ndarray:
    """Each component's share of the rows, going by how well its parameters are known."""
    precisions = np.array([1 / (sd**2 + 1e-30).mean(1) for sd in sds])
    shares = (precisions / precisions.sum(1, keepdims=True)).max(0)
    return shares / shares.sum()


def _copy(mean: np.ndarray, sd: np.ndarray, sources: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return mean[sources] + sd[sources] * noise


def _copy_in_order(mean: np.ndarray, sd: np.ndarray, *moves: np.ndarray) -> np.ndarray:
    """An ordered vector is unconstrained as its first entry, then the logs of its gaps."""
    gaps = np.exp(mean[1:])
    values, spreads = np.vstack([mean[:1], gaps]).cumsum(0), np.vstack([sd[:1], gaps * sd[1:]])
    values = np.sort(_copy(values, spreads, *moves), 0)
    return np.vstack([values[:1], np.log(np.diff(values, axis=0))])
