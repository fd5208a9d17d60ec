"""What a fit raises, and what it warns of."""

import time
import warnings
from typing import Any

import numpy as np

from numpyro_yoaso.core.results import Result

_NOTABLE_SKIPS = 0.01


class FitError(RuntimeError):
    """No finite step can be taken. The message names the site and the likely cause.

    Attributes:
        state: The last good state, to pass as `init_state` once the cause is mended. None if the
            model could not be initialized at all.
        site: The name of the site at fault, if one was found.
    """

    def __init__(self, message: str, state: Any = None, site: str | None = None) -> None:
        super().__init__(message)
        self.state = state
        self.site = site


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `run` or `fit`. The kernel also keeps the result, as `kernel.last_result`.

    Attributes:
        result: The fit so far.
        state: Its state, to pass as `init_state`.
    """

    def __init__(self, result: Result) -> None:
        super().__init__(
            f"Stopped after {result.num_steps} steps. To go on, pass "
            "init_state=kernel.last_result.state."
        )
        self.result = result
        self.state = result.state

    def __reduce__(self) -> tuple[type, tuple[Result], dict[str, Any]]:
        # An exception is rebuilt from its `args`, which hold only the message.
        return type(self), (self.result,), vars(self)


class OutOfTime(Exception):
    """`max_seconds` have passed. No user sees it."""


def check_deadline(deadline: float | None) -> None:
    if deadline and time.monotonic() > deadline:
        raise OutOfTime


class ConvergenceWarning(UserWarning):
    """`fit` ended without an accurate answer or skipped many steps, or draws are not `ok`."""


def warn_of_draws(why: str, stacklevel: int = 4) -> None:
    message = f"These draws are not ok, and may be far from the posterior: {why}".rstrip()
    warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)


def warn_about(result: Result) -> None:
    """Warn the caller of `fit` of what needs their attention."""
    if not result.converged:
        warnings.warn(result.status, ConvergenceWarning, stacklevel=3)
    if result.rivals:
        warnings.warn(
            f"The starts found other modes, which differ in {', '.join(result.rivals)}. The guide "
            "covers only the best. The chains of to_arviz can cover them all.",
            ConvergenceWarning,
            stacklevel=3,
        )
    if (skipped := np.asarray(result.trace.skipped)).sum() > _NOTABLE_SKIPS * skipped.size:
        warnings.warn(
            f"{skipped.sum()} of {skipped.size} steps were skipped, as their loss or gradient was "
            "not finite. Check the data for NaNs, and that each prior has the right support.",
            ConvergenceWarning,
            stacklevel=3,
        )
