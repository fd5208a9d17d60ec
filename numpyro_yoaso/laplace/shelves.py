"""Mass far from a peak, where a map never draws, and where a path would take long to wander.

Each entry of the noise is moved far out. Where the density no longer pulls it back as a normal one
would, the density is measured along that entry, out to a million sds.
"""

from typing import NamedTuple

import numpy as np

from numpyro_yoaso.core.layout import Packing
from numpyro_yoaso.density.gradients import LANES
from numpyro_yoaso.laplace.target import Target

_FAR, _WEAK = 7.0, 0.35  # sds; a share of a normal density's pull there
_RADII = 4.0 * 2.0 ** np.arange(19)
_NEAR = np.arange(-2.0, 3.0)
_NOTHING = -45.0  # nats below the peak
# Nats below the peak past which a path seldom gets. Along a hyperparameter, the map hinders it too.
_DEEP, _DEEP_HYPER = -6.0, -4.5
# A shelf down there matters if it has this share of the mass, and of the variance.
_LEAST_MASS, _LEAST_VARIANCE = 2e-4, 0.25
MOST_ENTRIES = 64


class Shelves(NamedTuple):
    """Entries of a map's noise with mass far out.

    Attributes:
        reaches: By entry, how many sds out.
        unbounded: Those of their sites in which it never ends, or lies along too many entries.
    """

    reaches: dict[int, float]
    sites: tuple[str, ...]
    unbounded: tuple[str, ...]


def _suspects(target: Target, base: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows of an entry and a sign, the most weakly held first."""
    assert target.map
    size, order = len(base), target.map.transport.order
    # A hyperparameter moves alone, as all the rest follows it. The others move many at a time.
    hyper, rest = np.split(order, [target.map.transport.sizes[0]])
    group = np.empty(size, int)
    group[hyper], group[rng.permutation(rest)] = (
        np.arange(len(hyper)),
        len(hyper) + np.arange(len(rest)) % LANES,
    )
    is_moved = group == np.arange(group.max() + 1)[:, None]
    signs, pulls = rng.choice([-1, 1], size), []
    for way in signs, -signs:
        grads = target(np.where(is_moved, _FAR * way, base).astype(base.dtype)).grad
        pulls.append(np.nan_to_num(-way * grads[group, np.arange(size)] / _FAR, nan=_WEAK - 1e-3))
    pull, lines = (
        np.concatenate(pulls),
        np.column_stack([np.tile(np.arange(size), 2), np.append(signs, -signs)]),
    )
    return lines[np.argsort(np.abs(pull), kind="stable")[: np.sum(pull < _WEAK)]]


def _along(
    target: Target, base: np.ndarray, entries: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The log density, and that entry's latent, with each entry at its value."""
    points, rows = np.tile(base, (len(entries), 1)), np.arange(len(entries))
    points[rows, entries] = values
    point = target(points)
    return np.nan_to_num(-point.energy, nan=-np.inf), point.latents[rows, entries].astype(float)


def _reaches(target: Target, base: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """For each line, how far out its mass matters: 0 if it does not, and inf if it never ends."""
    entries, signs = lines.T
    near = _along(target, base, entries.repeat(len(_NEAR)), np.tile(_NEAR, len(lines)))
    heights, latents = (each.reshape(len(lines), -1) for each in near)
    peak = np.logaddexp.reduce(heights, 1)
    weights = np.exp(heights - peak[:, None])
    mean = np.sum(weights * latents, 1)
    variance = np.sum(weights * (latents - mean[:, None]) ** 2, 1)
    masses, squares = np.zeros((2, len(lines), len(_RADII)))
    going = np.flatnonzero(np.isfinite(peak))
    for i, radius in enumerate(_RADII):
        if not len(going):
            break
        height, latent = _along(target, base, entries[going], signs[going] * radius)
        masses[going, i] = np.exp(height - peak[going]) * radius * np.log(2) / (1 if i else 2)
        squares[going, i] = np.nan_to_num((latent - mean[going]) ** 2 / variance[going])
        going = going[height - peak[going] > _NOTHING]
    beyond = np.cumsum(masses[:, ::-1], 1)[:, ::-1]
    # Of what lies so far out that no export would show it, the variance does not count.
    is_seen = beyond > _LEAST_MASS
    assert target.map
    is_hyper = np.isin(entries, target.map.transport.order[: target.map.transport.sizes[0]])
    depths = np.where(is_hyper, _DEEP_HYPER, _DEEP)[:, None]
    variances, is_deep = masses * squares * is_seen, masses < _RADII * np.exp(depths)
    matters = np.sum(variances * is_deep, 1) > _LEAST_VARIANCE * (1 + variances.sum(1))
    reaches = np.where(matters, 2 * _RADII[is_seen.sum(1) - 1], 0)
    return np.where(masses[:, -1] > 0.9 * masses[:, -2], np.inf, reaches)


def find_shelves(target: Target, packing: Packing, rng: np.random.Generator) -> Shelves:
    base = rng.standard_normal(packing.size, target.gradients.dtype).clip(-2, 2)
    assert target.map
    base[target.map.transport.order[: target.map.transport.sizes[0]]] = 0
    lines, reaches = _suspects(target, base, rng), np.zeros(packing.size)
    for start in range(0, len(lines), LANES):
        found = _reaches(target, base, some := lines[start : start + LANES])
        np.maximum.at(reaches, some[:, 0], found)
        if not found.any() or np.count_nonzero(reaches) > MOST_ENTRIES:
            break
    by_site, is_many = packing.split(reaches), np.count_nonzero(reaches) > MOST_ENTRIES
    sites = tuple(name for name, own in by_site.items() if own.any())
    unbounded = tuple(name for name in sites if is_many or np.isinf(by_site[name]).any())
    return Shelves({int(i): float(reaches[i]) for i in np.flatnonzero(reaches)}, sites, unbounded)
