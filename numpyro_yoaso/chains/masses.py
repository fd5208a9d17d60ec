"""The mass of one mode's share, by bridge sampling (Meng and Wong, 1996)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, softmax

from numpyro_yoaso.chains.sampler import Sampler
from numpyro_yoaso.density.gradients import LANES

_DRAWS = 64 * LANES
_NO_OVERLAP = 0.6  # a standard error, which stays below 1.5 however far apart the two sides are
# The masses are settled if each is known within this share of itself, or this much of the whole.
_RELATIVE, _ABSOLUTE = 0.15, 0.002


class Mass(NamedTuple):
    """In nats."""

    log: float
    error: float


def mass_of(sampler: Sampler, rng: np.random.Generator) -> Mass:
    """The bridge is between the chains' draws and those of their metric."""
    metric, size = sampler.metric, sampler.target.gradients.size
    constant = metric.volume + size * math.log(2 * math.pi) / 2

    def log_weights(places: np.ndarray, potentials: np.ndarray) -> np.ndarray:
        found = np.square(places).sum(1, dtype=float) / 2 - potentials + constant
        return np.where(np.isfinite(found), found, -1e30)

    batches = (
        rng.standard_normal((LANES, size), metric.scale.dtype) for _ in range(_DRAWS // LANES)
    )
    fresh = np.concatenate([log_weights(b, metric.evaluate(sampler.target, b)[0]) for b in batches])
    kept = sampler.spaced(_DRAWS)
    own = log_weights(np.array([k.place for k in kept]), np.array([k.potential for k in kept]))

    def imbalance(log: float) -> float:
        return np.logaddexp.reduce(-np.logaddexp(0, log - fresh)) - np.logaddexp.reduce(
            -np.logaddexp(0, own - log)
        )

    if (fresh == -1e30).all():
        return Mass(float(np.median(own)), math.inf)
    low, high = min(own.min(), fresh.max()) - 20, max(own.max(), fresh.max()) + 20
    log = brentq(imbalance, low, high)
    # The lanes are independent, whatever their draws are.
    sides = expit(fresh - log), expit(log - own).reshape(LANES, -1).mean(1)
    error = math.sqrt(sum(side.var(ddof=1) / side.mean() ** 2 / len(side) for side in sides))
    return Mass(log, error if error < _NO_OVERLAP else max(error, (own.min() - fresh.max()) / 2, 1))


def proportions(masses: Sequence[Mass]) -> tuple[np.ndarray, bool]:
    """And whether they are settled. A single mode's mass is never measured."""
    logs, errors = np.transpose(masses or [Mass(0, 0)])
    shares = softmax(logs)
    nudged = softmax(logs + np.diag(np.minimum(errors * np.where(errors < 1, 1, 3), 1e3)), 1)
    return shares, bool((np.abs(nudged - shares) < _RELATIVE * shares + _ABSOLUTE).all())
