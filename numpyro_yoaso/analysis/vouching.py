"""Whether a few transitions vouch for a guide, where chains that mix would take too long.

Lanes that start near the posterior and move freely soon stand for it. They are too few to export,
but they bound the guide's error (Wang, Kasprzak and Huggins, 2023).
"""

import dataclasses

import jax
import numpy as np

from numpyro_yoaso.analysis.comparison import TOLERABLE_ERRORS, Comparison, SiteReport, Verdict
from numpyro_yoaso.analysis.draws import HostArrays
from numpyro_yoaso.analysis.refinement import Refinement
from numpyro_yoaso.chains.sampler import Sampler

_GUIDE_DRAWS = 256
_LEAST_ESS = 50
_OUT_OF_CHANCE = 5.5  # standard errors, for any one of many entries


def compare(
    refinement: Refinement, sampler: Sampler, free: HostArrays, rng_key: jax.Array
) -> tuple[dict[str, SiteReport], dict[str, Comparison]]:
    """Each site is `ROUGH` if the guide is near enough there, and otherwise `POOR`."""
    draws, packing = refinement.fitted.draws, refinement.packing
    lanes = [*map(sampler.latents, sampler.kept)]
    better = np.concatenate(lanes)
    variance, own = better.var(0, dtype=float), draws.flat(rng_key, packing, _GUIDE_DRAWS)
    jumps = sum(np.square(np.diff(lane, axis=0)).sum(0, dtype=float) for lane in lanes)
    # 1 less the correlation from one transition to the next.
    freedom = np.nan_to_num(jumps / (len(better) - len(lanes)) / 2 / variance).clip(1e-3, 0.9)
    sizes = len(better) * freedom / (2 - freedom)
    margins = _OUT_OF_CHANCE * np.sqrt(1 / sizes + 1 / len(own))
    errors = np.abs(own.mean(0, dtype=float) - better.mean(0, dtype=float)) / np.sqrt(variance)
    factors = np.abs(np.log(own.var(0, dtype=float) / variance)) / 2
    is_near = (np.maximum(errors, factors) < TOLERABLE_ERRORS[0] + margins) & (
        sizes > _LEAST_ESS / 2
    )
    sites, comparisons = {}, {}
    for name, tracked in draws.tracked.items():
        at = packing.entries[name].ravel()
        comparisons[name] = draws.comparison(name, free[name], better[:, at[tracked]].astype(float))
        site = comparisons[name].report(ess := float(np.median(sizes[at])))
        holds = (
            site.is_within(TOLERABLE_ERRORS, allows_for_noise=True)
            and ess > _LEAST_ESS
            and is_near[at].all()
        )
        verdict = Verdict.ROUGH if holds else Verdict.POOR
        sites[name] = dataclasses.replace(site, verdict=verdict, ess=ess)
    return sites, comparisons
