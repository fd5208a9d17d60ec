"""Whether draws have mixed, by the statistics that ArviZ shows (Vehtari et al., 2021).

ArviZ takes a millisecond for each entry, so they are worked here for many entries at once.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.special import ndtri

NUM_CHAINS, NUM_DRAWS = 4, 1000  # of an export
ENOUGH_ESS, HIGHEST_RHAT, MOST_DIVERGENT = 400, 1.01, 1 / 200
# Among independent draws: the share of entries that miss that R-hat, and the highest that is seen.
_MISSED_BY_CHANCE, _MOST_RHAT = 0.002, 1.02
SMALL_SITE, _SMALL_SITES = 32, 128  # entries, in one and in all, of which none may miss
_AT_ONCE = 128  # entries


class Mixing(NamedTuple):
    """How well one site has mixed.

    Attributes:
        ess: The lowest of its entries' bulk and tail ESS.
        rhat: The highest of their R-hats.
        excess: How many more of them miss ArviZ's R-hat than chance explains, as a share of that.
    """

    ess: float
    rhat: float
    excess: float

    @property
    def suffices(self) -> bool:
        return bool(self.excess <= 0 and self.ess > ENOUGH_ESS + 1 and self.rhat <= _MOST_RHAT)

    @property
    def lack(self) -> float:
        """Roughly, the share by which the chains must grow."""
        return max(0.15 * self.excess, 40 * (self.rhat - 1.012), 1.3 * ENOUGH_ESS / self.ess - 1)


def mixing_of(sites: Mapping[str, np.ndarray]) -> dict[str, Mixing]:
    """Each site's draws have the axes (chain, draw, ...)."""
    found, total = {}, 0
    for name in sorted(sites, key=lambda name: sites[name].size):
        rhat, ess = statistics(sites[name].reshape(*sites[name].shape[:2], -1))
        total, expected = total + len(ess), _MISSED_BY_CHANCE * len(ess)
        is_large = len(ess) > SMALL_SITE or total > _SMALL_SITES
        allowed = int(0.6 + expected + 1.5 * expected**0.5) * is_large
        misses = np.sum(rhat > HIGHEST_RHAT - 1e-4)
        excess = (misses - allowed) / (allowed + 2)
        found[name] = Mixing(float(ess.min(initial=np.inf)), float(rhat.max(initial=1)), excess)
    return {name: found[name] for name in sites}


def statistics(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The R-hat, and the lesser of the bulk and tail ESS, of each entry of (chain, draw, entry)."""
    chains, length, size = draws.shape
    half, found = length // 2, [np.zeros((2, 0))]
    for start in range(0, size, _AT_ONCE):
        some = np.moveaxis(draws[..., start : start + _AT_ONCE], 2, 0)
        rows = np.stack([some[..., :half], some[..., -half:]], 2).reshape(len(some), -1)
        scores, ordered = _normal_scores(rows)
        count = rows.shape[1]
        median = (ordered[:, (count - 1) // 2, None] + ordered[:, count // 2, None]) / 2
        folded, _ = _normal_scores(np.abs(rows - median))
        tails = (rows <= ordered[:, int(level * (count - 1)), None] for level in (0.05, 0.95))
        series = np.array([folded, scores, *tails], np.float32).reshape(4, -1, 2 * chains, half)
        with np.errstate(all="ignore"):
            means = series.mean(-1)
            series -= means[..., None]
            within = np.einsum("...ct,...ct->...", series, series) / (2 * chains * (half - 1))
            variance = within * (half - 1) / half + means.var(-1, ddof=1)
            rhat = np.sqrt(np.fmax(*(variance / within)[:2]))
            ess = count / _correlation_time(series[1:], within[1:], variance[1:]).max(0)
        # An entry that never changes, like a correlation matrix's diagonal, has nothing to mix.
        is_constant = ~(ordered[:, 0] < ordered[:, -1])
        found.append(np.where(is_constant, [[1], [count]], [rhat, ess]))
    rhat, ess = np.concatenate(found, 1)
    return rhat, ess


def _normal_scores(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normal quantile of each rank in a row, which ties share; and the rows sorted."""
    count = rows.shape[1]
    order = rows.argsort(1) + np.arange(0, rows.size, count)[:, None]
    ordered = rows.ravel()[order]
    is_new = np.ones(rows.shape, bool)
    is_new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    lengths = np.diff(starts := np.flatnonzero(is_new), append=rows.size)
    by_double_rank = ndtri((np.arange(2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4)).astype("f4")
    scores = np.empty(rows.size, np.float32)
    scores[order.ravel()] = by_double_rank[2 * (starts % count) + lengths + 1].repeat(lengths)
    return scores.reshape(rows.shape), ordered


def _correlation_time(centred: np.ndarray, within: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence."""
    *_, chains, length = centred.shape
    padded = fft.next_fast_len(2 * length, real=True)
    power = np.square(np.abs(fft.rfft(centred, padded))).mean(-2)
    covariances = fft.irfft(power, padded)[..., : (length - 1) // 2 * 2] / length
    correlations = np.nan_to_num(1 - (within[..., None] - covariances) / variance[..., None])
    correlations[..., 0] = 1
    even, pairs = correlations[..., ::2], correlations[..., ::2] + correlations[..., 1::2]
    pairs[..., -1] = 0
    pairs = np.minimum.accumulate(pairs.clip(0), -1)
    last = np.take_along_axis(even, np.argmin(pairs, -1)[..., None], -1)[..., 0]
    return np.maximum(2 * pairs.sum(-1) - 1 + last.clip(0), 1 / np.log10(chains * length))


def thinning_for(lanes: list[np.ndarray]) -> float:
    """Roughly, how far apart draws of these lanes must be for an export to pass."""
    every = np.concatenate(lanes)
    slowest = np.zeros(every.shape[1])
    number = np.repeat(np.arange(len(lanes)), [*map(len, lanes)])
    for values in every, np.abs(every - np.median(every, 0)):
        for lag, noise in (1, 0), (4, 0.1):
            jumps = (values[lag:] - values[:-lag])[number[lag:] == number[:-lag]]
            correlation = 1 - noise - np.square(jumps).sum(0) / len(jumps) / 2 / values.var(0)
            slowest = np.maximum(slowest, np.nan_to_num(correlation, nan=1).clip(0) ** (1 / lag))
    times = -1 / np.log(slowest.clip(0.01, 0.9999))
    # Many entries must be all but independent, or some would miss by chance. A few need not.
    many = np.log(1 + len(times) / 10).clip(1, 3)
    return max(many * np.quantile(times, 0.6), 1.1 * times.max())
