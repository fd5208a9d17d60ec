"""Did it work? Measuring a fit."""

import math
from typing import Any

import jax
import numpy as np
from numpyro.infer import SVI
from numpyro.infer.svi import SVIRunResult

from numpyro_yoaso.analysis.deviance import dic
from numpyro_yoaso.analysis.importance import (
    DRAWS_PER_REPEAT,
    WeightedDraws,
    estimate_elbo,
    estimate_log_evidence,
    khat_threshold,
)
from numpyro_yoaso.analysis.report import Diagnosis
from numpyro_yoaso.core.options import check_count
from numpyro_yoaso.core.results import Result
from numpyro_yoaso.posterior.checks import as_key, refuses_collisions
from numpyro_yoaso.posterior.fitted import restore
from numpyro_yoaso.posterior.roles import Roles, find_roles


@refuses_collisions
def diagnose(
    kernel: SVI,
    result: SVIRunResult,
    /,
    *args: Any,
    num_samples: int = DRAWS_PER_REPEAT,
    rng_key: jax.Array | None = None,
    **kwargs: Any,
) -> Diagnosis:
    """Say whether a fit can be trusted, and what to try if it cannot.

    Convergence shows only that the guide is the best of its family. To see whether that is close
    to the posterior, this weighs fresh draws by p / q on all the data, and fits a Pareto tail to
    the weights (Yao et al. 2018, "Yes, but did it work?"). Memory does not grow with the number
    of draws times the number of rows.

    Args:
        kernel: One of this package's kernels, or NumPyro's `SVI`.
        result: What its `fit` or `run` returned.
        *args: The arguments that were fitted.
        num_samples: The draws in each estimate of k-hat. It is repeated 3 to 20 times, until its
            mean is clear of the threshold. The other figures use all the draws.
        rng_key: Decides the draws. The default is a fixed key.
        **kwargs: The keyword arguments that were fitted.

    Returns:
        A `Diagnosis`. Print it, or read its fields.

    Raises:
        ValueError: If the data are missing, or have other shapes than were fitted.
    """
    check_count("num_samples", num_samples)
    if num_samples < 100:
        raise ValueError(f"num_samples must be at least 100 to fit a tail, not {num_samples}.")
    rng_key = as_key(rng_key)
    fitted = restore(kernel, result, args, kwargs)
    roles = find_roles(fitted)
    draws = WeightedDraws(fitted, roles, rng_key)
    khats = draws.repeat_khat(num_samples)
    return assemble(result, roles, draws, khats, dic(draws))


def assemble(
    result: SVIRunResult,
    roles: Roles,
    draws: WeightedDraws,
    khats: np.ndarray,
    dic_and_penalty: tuple[float, float] = (math.nan, math.nan),
) -> Diagnosis:
    """Put the record of a fit and the measurements of its draws together."""
    losses = np.asarray(result.losses, np.float64)
    is_ours = isinstance(result, Result)
    converged = result.converged if is_ours else None
    log_weights = draws.record.log_weights
    evidence = estimate_log_evidence(log_weights)
    if roles.point_masses:
        # A point mass has no density, so its weights look perfect and mean nothing.
        khats, evidence = np.full_like(khats, np.inf), (math.nan, math.nan)
    exact = {site.name for group in roles.exact_groups for site in group.sites}
    elbo, elbo_se = estimate_elbo(log_weights)
    return Diagnosis(
        converged=None if converged is None else bool(converged),
        status=result.status if is_ours else "not tested",
        still_improving=not converged and _is_falling(losses),
        num_steps=len(losses),
        acceptance_rate=float(np.mean(result.trace.accepted)) if is_ours and len(losses) else None,
        num_skipped=int(result.num_skipped if is_ours else np.sum(~np.isfinite(losses))),
        elbo=elbo,
        elbo_se=elbo_se,
        log_evidence=evidence[0],
        log_evidence_se=evidence[1],
        khat=float(khats.mean()),
        khat_sd=float(khats.std(ddof=1)) if np.isfinite(khats).all() else math.nan,
        khat_threshold=khat_threshold(len(draws) // len(khats)),
        num_repeats=len(khats),
        num_draws=len(draws),
        num_invalid=int(np.sum(~np.isfinite(log_weights))),
        dic=dic_and_penalty[0],
        p_dic=dic_and_penalty[1],
        point_masses=roles.point_masses,
        approximated_discrete=tuple(name for name in roles.guided_discrete if name not in exact),
    )


def _is_falling(losses: np.ndarray) -> bool:
    """Whether the last fifth of the losses is clearly below the fifth before."""
    finite = losses[np.isfinite(losses)]
    window = len(finite) // 5
    if window < 5:
        return False
    earlier, later = finite[-2 * window : -window], finite[-window:]
    error = math.sqrt((earlier.var() + later.var()) / window)
    return bool(earlier.mean() - later.mean() > max(4 * error, 0.5))
