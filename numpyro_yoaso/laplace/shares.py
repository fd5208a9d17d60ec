"""A posterior cut into one smooth part for each mode. The parts add up to the whole."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_TELLING = 8  # entries for each pair of modes


class Share(NamedTuple):
    """One mode's share of the density: how likely it is at a point, if all were Gaussian.

    Attributes:
        entries: Those that tell the modes apart.
        means: `(modes, entries)`, like `sds`.
    """

    mode: int
    entries: np.ndarray
    means: np.ndarray
    sds: np.ndarray
    log_masses: np.ndarray

    def __call__(self, latents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log share at each row, and its gradient in the entries."""
        offsets = (latents[:, None, self.entries] - self.means) / self.sds
        logits = self.log_masses - np.sum(offsets**2 / 2 + np.log(self.sds), -1)
        logits -= np.logaddexp.reduce(logits, 1, keepdims=True)
        slopes = -offsets / self.sds
        return logits[:, self.mode], slopes[:, self.mode] - np.sum(
            np.exp(logits)[..., None] * slopes, 1
        )


def shares_of(means: np.ndarray, sds: np.ndarray, log_masses: np.ndarray) -> Sequence[Share | None]:
    """Each argument has a row for each mode."""
    if len(means) == 1:
        return [None]
    telling: set[int] = set()
    for a, b in itertools.combinations(range(len(means)), 2):
        total = sds[a] ** 2 + sds[b] ** 2
        # Bhattacharyya's.
        distances = (means[a] - means[b]) ** 2 / total / 4 + np.log(total / 2 / sds[a] / sds[b]) / 2
        best = np.argsort(-distances)[:_TELLING]
        telling.update(best[distances[best] >= distances.max() / 4].tolist())
    entries = np.array(sorted(telling))
    own = entries, means[:, entries], sds[:, entries], log_masses - log_masses.max()
    return [Share(mode, *own) for mode in range(len(means))]
