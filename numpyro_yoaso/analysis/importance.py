"""Importance weights of the guide's draws: k-hat, the evidence, and resampling."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from numpyro_yoaso.analysis.batches import SEED, Batched, seeds
from numpyro_yoaso.analysis.draw import Draw
from numpyro_yoaso.analysis.fitted import Fitted
from numpyro_yoaso.analysis.roles import Roles
from numpyro_yoaso.core.chunks import block_sums, total
from numpyro_yoaso.core.compat import pareto_khat, pareto_smooth

DRAWS_PER_REPEAT = 2000
_TRACKED = 256
_COSTLY = 2**22  # values in one estimate, past which it is not repeated just to be sure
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


def estimate_log_evidence(log_weights: np.ndarray) -> tuple[float, float]:
    """The log of the mean weight and, by the delta method, its standard error."""
    with np.errstate(invalid="ignore"):
        estimate = logsumexp(log_weights) - math.log(len(log_weights))
        relative = np.exp(log_weights - estimate)
        return float(estimate), float(relative.std(ddof=1) / math.sqrt(len(log_weights)))


def resample_indices(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Indices chosen in proportion to the smoothed weights, in random order."""
    # ArviZ refuses a tail of tied weights.
    cumulative = np.cumsum(np.exp(pareto_smooth(_jitter(log_weights, 1e-3, rng))))
    # Evenly spaced points repeat a draw only when its weight demands it.
    points = (rng.uniform() + np.arange(count)) / count
    return rng.permutation(np.searchsorted(cumulative, points * cumulative[-1]))


def _jitter(log_weights: np.ndarray, scale: float, rng: np.random.Generator) -> np.ndarray:
    """Add noise, and take all weight from a draw whose density is undefined."""
    noise = scale * rng.standard_normal(len(log_weights))
    return np.where(np.isfinite(log_weights), log_weights + noise, -np.inf)


class Record(NamedTuple):
    """What a `WeightedDraws` keeps of each draw."""

    log_p: np.ndarray
    log_q: np.ndarray
    deviance: np.ndarray

    @property
    def log_weights(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self.log_p - self.log_q


class WeightedDraws:
    """Many draws from the guide, of which only a few sums are kept.

    Args:
        fitted: The model and guide.
        roles: Their sites.
        rng_key: The root of the draws, whose ids count from 0.

    Attributes:
        record: That of all the draws so far.
        tracked: By continuous site, the entries whose draws are kept.
    """

    def __init__(self, fitted: Fitted, roles: Roles, rng_key: Any) -> None:
        def per_draw(seed: jax.Array, means: dict, uses_means: jax.Array) -> tuple:
            draw = Draw(fitted, roles, seed)
            draw.guided |= {n: jnp.where(uses_means, m, draw.guided[n]) for n, m in means.items()}
            likelihood = block_sums([*draw.log_likelihood().values()])
            free = {}
            for name in roles.continuous:
                if (value := draw.unconstrained(name).ravel()).size:
                    count = min(value.size, _TRACKED)
                    self.tracked[name] = np.arange(count) * value.size // count
                    free[name] = value[self.tracked[name]]
            return draw.log_p_terms(), draw.log_q_terms(), likelihood, draw.guided, free

        self.roles, self.rng_key = roles, rng_key
        self.tracked: dict[str, np.ndarray] = {}
        self._free: list[dict] = []
        self._sums = {name: np.zeros(roles.variables[name].shape) for name in roles.continuous}
        self.program = Batched(
            fitted.call, per_draw, MIN_REPEATS * DRAWS_PER_REPEAT, SEED, self._sums, np.False_
        )
        self.record = Record(*np.empty((3, 0)))

    def __len__(self) -> int:
        return len(self.record.log_p)

    def _weigh(self, ids: np.ndarray, means: dict, uses_means: bool) -> Iterator[tuple]:
        means = {name: np.broadcast_to(m, (len(ids), *m.shape)) for name, m in means.items()}
        inputs = seeds(self.rng_key, 0, ids), means, np.full(len(ids), uses_means)
        for log_p, log_q, likelihood, *latents in self.program(*inputs):
            yield Record(total(log_p), total(log_q), -2 * total(likelihood)), latents

    def extend(self, count: int) -> Record:
        """Make `count` more draws, and return their record."""
        records = []
        for record, (latents, free) in self._weigh(len(self) + np.arange(count), self._sums, False):
            for name, so_far in self._sums.items():
                so_far += latents[name].sum(0, dtype=np.float64)
            self._free.append(free)
            records.append(record)
        self.record = Record(*np.concatenate([self.record, *records], axis=1))
        return Record(*np.concatenate(records, axis=1))

    def latents(self, ids: np.ndarray) -> Iterator[dict]:
        """These draws again, a chunk at a time."""
        return (latents for _, (latents, _) in self._weigh(ids, self._sums, False))

    def tracked_draws(self) -> dict[str, np.ndarray]:
        """By site, the unconstrained draws of its `tracked` entries."""
        return {name: np.concatenate([free[name] for free in self._free]) for name in self.tracked}

    def at_the_mean(self, count: int) -> Record:
        """The first draws again, with the continuous latents at their mean."""
        means = {name: total / len(self) for name, total in self._sums.items()}
        for name in self.roles.unit_vectors:
            means[name] /= np.linalg.norm(means[name], axis=-1, keepdims=True)
        records = [record for record, _ in self._weigh(np.arange(count), means, True)]
        return Record(*np.concatenate(records, axis=1))

    def extend_to(self, count: int) -> None:
        if count > len(self):
            self.extend(count - len(self))

    def repeat_khat(self, num_samples: int, stops_early: bool) -> np.ndarray:
        """k-hat on fresh draws, again and again until its mean is clear of the threshold.

        One estimate is too noisy for a verdict: its standard deviation is about 0.15. With
        `stops_early`, one is enough if the weights are spread so widely that chains will follow.
        """
        threshold = khat_threshold(num_samples)
        tail_size = min(num_samples / 5, 3 * math.sqrt(num_samples))
        spread_at_threshold = (1 + threshold) / math.sqrt(tail_size)
        rng, is_costly = np.random.default_rng(0), num_samples * self.program.one.width > _COSTLY
        khats: list[float] = []
        while len(khats) < max(MIN_REPEATS, MAX_REPEATS * min(num_samples / DRAWS_PER_REPEAT, 1)):
            khats.append(estimate_khat(self.extend(num_samples).log_weights, rng))
            spread = np.nan_to_num(self.record.log_weights, nan=-1e30).clip(-1e30, 1e30).std()
            margin = 3 * spread_at_threshold / math.sqrt(len(khats))
            is_clear = abs(np.mean(khats) - threshold) > margin
            # Of weights this even, repeats would measure only the noise that is added.
            is_even = spread < KHAT_NOISE / 2 and np.mean(khats) < threshold
            is_done = is_clear or is_even if is_costly else is_clear and len(khats) >= MIN_REPEATS
            if is_done or (stops_early and not spread < 1):
                break
        return np.array(khats)
