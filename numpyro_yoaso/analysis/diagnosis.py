"""Did it work? Measuring a fit."""

import functools
from typing import Any

import jax
from numpyro.infer import SVI
from numpyro.infer.svi import SVIRunResult
from tqdm import tqdm

from numpyro_yoaso.analysis.checks import as_key, takes_a_fit
from numpyro_yoaso.analysis.dic import dic
from numpyro_yoaso.analysis.fitted import restore
from numpyro_yoaso.analysis.posterior import Request, assess
from numpyro_yoaso.analysis.report import Diagnosis
from numpyro_yoaso.core.options import check_count, deadline_after


@takes_a_fit
def diagnose(
    kernel: SVI,
    result: SVIRunResult,
    /,
    *args: Any,
    refine: bool | None = None,
    num_samples: int | None = None,
    max_seconds: float | None = None,
    rng_key: jax.Array | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> Diagnosis:
    """Say, site by site, whether a fit can be trusted, and what to try if it cannot.

    Convergence shows only that the guide is the best of its family. To see whether that is close
    to the posterior, this weighs fresh draws by p / q on all the data (Yao et al. 2018, "Yes, but
    did it work?"). Unless the weights show that it is, short HMC chains start from the guide's
    draws. They measure its error, and `to_arviz` gives their draws without running them again.

    Args:
        kernel: One of this package's kernels, or NumPyro's `SVI`.
        result: What its `fit` or `run` returned, or the state after a loop of `update`.
        *args: The arguments that were fitted.
        refine: Whether to run the chains. By default they run if the guide is `AutoMixed`, the
            weights do not clear it, and the work is within the budget.
        num_samples: The draws in each estimate of k-hat: by default 2,000, or as few as 128 for a
            large model. It is repeated up to 20 times, until its mean is clear of the threshold.
        max_seconds: The chains go on until they mix, or for this long, in place of the default
            budget. A later call with more time goes on from where they ended.
        rng_key: Decides the draws. The default is a fixed key.
        progress_bar: Whether to show progress.
        **kwargs: The keyword arguments that were fitted.

    Returns:
        A `Diagnosis`. Print it, or read its fields.

    Raises:
        ValueError: If the data are missing or have other shapes than were fitted, or if `refine`
            is True and no chains can be run on this guide.
    """
    if num_samples is not None:
        check_count("num_samples", num_samples)
        if num_samples < 100:
            raise ValueError(f"num_samples must be at least 100 to fit a tail, not {num_samples}.")
    deadline, rng_key = deadline_after(max_seconds), as_key(rng_key)
    fitted = restore(kernel, result, args, kwargs)
    request = Request.of(result, rng_key, refine, num_samples, max_seconds)
    with tqdm(disable=not progress_bar, leave=False, unit=" gradients") as bar:
        posterior = assess(fitted, request, deadline, bar)
    return Diagnosis.of(posterior, fitted.draws, result, functools.partial(dic, fitted, rng_key))
