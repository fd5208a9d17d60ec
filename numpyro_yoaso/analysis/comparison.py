"""A guide's error in each site, against weighted or corrected draws."""

import dataclasses
import enum
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# In posterior sds, and as a factor on the sd. Draws are used as they are within the first pair.
GOOD_ERRORS, TOLERABLE_ERRORS = (0.1, 1.1), (0.25, 1.25)


class Verdict(enum.StrEnum):
    """On some draws, from the best to the worst. Each equals its own name in lower case."""

    GOOD = "good"
    CORRECTED = "corrected"
    ROUGH = "rough"
    POOR = "poor"

    @classmethod
    def worst(cls, verdicts: Iterable[Verdict]) -> Verdict:
        return max(verdicts, key=[*cls].index)

    def __repr__(self) -> str:
        return repr(self.value)


@dataclasses.dataclass(frozen=True)
class SiteReport:
    """What `diagnose` found for one latent site.

    Errors are the guide's, on the unconstrained scale. For a site with several entries they are
    root mean squares, over up to 256 of them. They are NaN where nothing could measure them.

    Attributes:
        verdict: `"good"` if the guide has it right, `"corrected"` if the chains do, `"rough"` if
            the guide is somewhat off, and `"poor"` if its draws are not to be trusted.
        mean_error: How far the guide's mean is off, in posterior standard deviations.
        mean_error_se: Its standard error.
        sd_ratio: The guide's standard deviation over the posterior's.
        sd_ratio_se: Its standard error.
        ess: The lowest bulk or tail effective sample size of an entry, if the chains ran.
        rhat: The highest rank-normalized R-hat.
        has_mixed: Whether those suffice. None unless the chains' draws are the export.
    """

    verdict: Verdict
    mean_error: float = math.nan
    mean_error_se: float = math.nan
    sd_ratio: float = math.nan
    sd_ratio_se: float = math.nan
    ess: float = math.nan
    rhat: float = math.nan
    has_mixed: bool | None = None

    def is_within(self, limits: tuple[float, float], allows_for_noise: bool = False) -> bool:
        errors = self.mean_error_se, self.sd_ratio_se
        shift, factor = np.add(limits, 1.5 * np.array(errors) if allows_for_noise else 0)
        return bool(self.mean_error <= shift and 1 / factor <= self.sd_ratio <= factor)


class Comparison(NamedTuple):
    """Draws of some of a site's unconstrained entries: the guide's, and better ones."""

    guide: np.ndarray
    better: np.ndarray
    weights: np.ndarray  # of the better ones; they sum to 1
    labels: list[str]  # each entry's index in its site

    def report(self, ess: float) -> SiteReport:
        """With the verdict `"good"` or `"rough"`. `ess` is that of the better draws."""
        with np.errstate(all="ignore"):
            mean = self.weights @ self.better
            sd = np.sqrt(self.weights @ (self.better - mean) ** 2)
            shifts = (self.guide.mean(0, dtype=float) - mean) / sd
            logs = np.log(self.guide.std(0, dtype=float) / sd)
        if self.guide is self.better:  # Weights move the same draws, so most noise cancels.
            noise = max(1 / ess - 1 / len(self.guide), 0)
        else:
            noise = 1 / ess + 1 / len(self.guide)
        error, se = _root_mean_square(shifts, noise)
        spread, log_se = _root_mean_square(logs, noise / 2)
        ratio = float(np.exp(math.copysign(spread, logs.sum())))
        found = SiteReport(Verdict.ROUGH, error, se, ratio, ratio * log_se)
        return (
            dataclasses.replace(found, verdict=Verdict.GOOD)
            if found.is_within(GOOD_ERRORS)
            else found
        )


def _root_mean_square(errors: np.ndarray, noise: float) -> tuple[float, float]:
    """Without the part that noise of this variance adds over many entries, and its error."""
    square = np.mean(errors**2) - noise * (1 - 1 / len(errors))
    return float(np.sqrt(np.maximum(square, 0))), math.sqrt(noise / len(errors))
