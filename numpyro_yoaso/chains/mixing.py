"""Whether chains have mixed."""

from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

# With this many effective draws a mean is within 0.05 sd, and an sd within some 5%.
ENOUGH_ESS, HIGHEST_RHAT, MOST_DIVERGENT = 400, 1.1, 0.05


class Mixing(NamedTuple):
    """How well one site has mixed.

    Attributes:
        ess: The harmonic mean over its entries, for their means or their variances.
        least_ess: The lowest for an entry's mean.
        rhat: The highest split R-hat.
    """

    ess: float
    least_ess: float
    rhat: float

    @classmethod
    def of(cls, draws: np.ndarray, tracked: np.ndarray) -> "Mixing":
        """`draws` has the axes (chain, draw, entry). ESS is costly, so it covers only some."""
        rhats = np.nan_to_num(split_gelman_rubin(draws), nan=np.inf)
        some = draws[..., np.append(tracked, np.argmax(rhats))].astype(float)
        spreads = np.abs(some - np.median(some, (0, 1)))
        sizes = np.nan_to_num([effective_sample_size(x) for x in (some, spreads)])
        # Chains that alternate can have an estimate that is negative or without bound.
        most = 2.0 * draws.shape[0] * draws.shape[1]
        sizes = np.where(sizes < 0, most, np.clip(sizes, 1, most))
        ess = 1 / np.mean(1 / sizes[:, :-1], 1).max()
        return cls(float(ess), float(sizes[0].min()), float(rhats.max()))

    @property
    def suffices(self) -> bool:
        is_enough = self.ess >= ENOUGH_ESS and self.least_ess >= ENOUGH_ESS / 4
        return is_enough and self.rhat <= HIGHEST_RHAT
