"""Importance weights of the guide's draws: k-hat, the evidence, and resampling."""

import dataclasses
import functools
import math
import warnings

import jax
import numpy as np
from scipy.special import logsumexp

from numpyro_yoaso.analysis.draws import GuideDraws, HostArrays
from numpyro_yoaso.core.compat import pareto_khat

DRAWS_PER_REPEAT = 2000
_TIME_TO_WEIGH = 1e8  # nanoseconds for one estimate, going by the trace
MIN_REPEATS, MAX_REPEATS = 3, 20
# In nats. Half of this still fails the best normal guide for the log of a Gamma(3) variable.
KHAT_NOISE = 0.2


def khat_threshold(num_samples: int) -> float:
    """The k-hat below which this many draws give reliable estimates (Vehtari et al. 2024)."""
    return min(0.7, round(1 - 1 / math.log10(num_samples), 2))


def estimate_khat(log_weights: np.ndarray, rng: np.random.Generator) -> float:
    """The Pareto shape of the largest weights, blind to differences too small to matter.

    The fit has no sense of scale. On a nearly exact guide, whose weights all lie within a few
    percent, or differ only by rounding, it gives 2 or more. Independent noise on the log weights
    hides such differences, and leaves the shape of a tail as it is.
    """
    if np.isposinf(log_weights).any():
        return math.inf
    with warnings.catch_warnings(), np.errstate(invalid="ignore"):
        # A handful of draws holding all the weight gives inf, which says enough.
        warnings.filterwarnings("ignore", "Not enough tail samples")
        khat = pareto_khat(_jitter(log_weights, KHAT_NOISE, rng))
    return math.inf if math.isnan(khat) else khat


def estimate_elbo(log_weights: np.ndarray) -> tuple[float, float]:
    """The mean log weight and its standard error."""
    with np.errstate(invalid="ignore"):
        error = log_weights.std(ddof=1) / math.sqrt(len(log_weights))
        return float(log_weights.mean()), float(error)


def estimate_log_evidence(log_weights: np.ndarray, khat: float) -> tuple[float, float]:
    """The log of the mean weight, and its standard error.

    Under a heavy tail most samples miss the rare largest weights, which leaves both too low. So the
    error also counts what the top 1% add beyond the level of the top 5%, and float32's rounding.
    """
    # A draw whose density is undefined has no weight, but an infinite weight stays so.
    log_weights = np.where(np.isnan(log_weights), -np.inf, log_weights)
    with np.errstate(invalid="ignore"):
        estimate = logsumexp(log_weights) - math.log(len(log_weights))
        shares = np.sort(np.exp(log_weights - estimate))[::-1] / (count := len(log_weights))
        tail = np.sum(shares[: 1 + count // 100] - shares[count // 20]) * np.clip(
            (khat - 0.3) / 0.2, 0, 2
        )
        errors = shares.std(ddof=1) * math.sqrt(count), tail, 4e-7 * (10 + abs(estimate))
        return float(estimate), math.hypot(*errors)


def resample_indices(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Indices chosen in proportion to the smoothed weights, in random order."""
    from arviz_stats.base import array_stats  # slow to import

    # ArviZ negates what it is given, and refuses a tail of tied weights.
    cumulative = np.cumsum(np.exp(array_stats.psislw(-_jitter(log_weights, 1e-3, rng))[0]))
    # Evenly spaced points repeat a draw only when its weight demands it.
    points = (rng.uniform() + np.arange(count)) / count
    return rng.permutation(np.searchsorted(cumulative, points * cumulative[-1]))


def _jitter(log_weights: np.ndarray, scale: float, rng: np.random.Generator) -> np.ndarray:
    """Add noise, and take all weight from a draw whose density is undefined."""
    noise = scale * rng.standard_normal(len(log_weights))
    return np.where(np.isfinite(log_weights), log_weights + noise, -np.inf)


@dataclasses.dataclass(frozen=True)
class Weights:
    """The first draws of a guide, weighed.

    Attributes:
        khats: One estimate for each repeat.
        free: By site, the unconstrained draws of its tracked entries.
        has_density: False for a point mass, whose weights look perfect and mean nothing.
    """

    log_weights: np.ndarray
    khats: np.ndarray
    free: HostArrays
    has_density: bool

    @property
    def khat(self) -> float:
        return float(self.khats.mean()) if self.has_density else math.inf

    @property
    def khat_sd(self) -> float:
        is_known = len(self.khats) > 1 and math.isfinite(self.khat)
        return float(self.khats.std(ddof=1)) if is_known else math.nan

    @property
    def threshold(self) -> float:
        return khat_threshold(len(self.log_weights) // len(self.khats))

    @property
    def elbo(self) -> tuple[float, float]:
        return estimate_elbo(self.log_weights)

    @functools.cached_property
    def log_evidence(self) -> tuple[float, float]:
        return (
            estimate_log_evidence(self.log_weights, self.khat)
            if self.has_density
            else (math.nan, math.nan)
        )

    @property
    def kl(self) -> float:
        return self.log_evidence[0] - self.elbo[0]


def affordable_draws(draws: GuideDraws) -> int:
    """In one estimate of k-hat."""
    return int(np.clip(_TIME_TO_WEIGH / draws.cost, 128, DRAWS_PER_REPEAT))


def weigh(
    draws: GuideDraws, rng_key: jax.Array, num_samples: int | None, can_correct: bool
) -> Weights:
    """k-hat on fresh draws, again and again until its mean is clear of the threshold.

    One estimate is too noisy for a verdict: its standard deviation is about 0.15. If chains
    `can_correct` the draws, they settle a doubt sooner than many repeats would.
    """
    count = num_samples or affordable_draws(draws)
    threshold, tail_size = khat_threshold(count), min(count / 5, 3 * math.sqrt(count))
    most = MIN_REPEATS if can_correct else max(MIN_REPEATS, MAX_REPEATS * count // DRAWS_PER_REPEAT)
    rng, khats = np.random.default_rng(0), []
    chunks: list[tuple[np.ndarray, HostArrays]] = []
    for number in range(1, min(most, MAX_REPEATS) + 1):
        chunks += draws.weigh(rng_key, (number - 1) * count + np.arange(count))
        log_weights = np.concatenate([own for own, _ in chunks])
        khats.append(estimate_khat(log_weights[-count:], rng))
        excess = np.mean(khats) - threshold
        is_clear = abs(excess) > 3 * (1 + threshold) / math.sqrt(tail_size * number)
        # Of weights this even, repeats would measure only the noise that is added.
        if excess < 0 and (is_clear or log_weights.std() < KHAT_NOISE):
            break
        if not log_weights.std() < 0.6 if can_correct else is_clear and number >= MIN_REPEATS:
            break
    free = {name: np.concatenate([own[name] for _, own in chunks]) for name in draws.tracked}
    return Weights(log_weights, np.array(khats), free, not draws.point_masses)
