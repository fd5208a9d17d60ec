"""The deviance information criterion."""

import math

import numpy as np

from numpyro_yoaso.analysis.importance import WeightedDraws
from numpyro_yoaso.analysis.roles import Roles


def _summed(roles: Roles) -> set[str]:
    """The discrete latents that belong to one row each, and so are summed out of its deviance."""
    sizes = {math.prod(site.shape[: site.batch_ndim]) for site in roles.observations.values()}
    groups = (group for group in roles.exact_groups if sizes == {group.num_rows})
    return {site.name for group in groups for site in group.sites}


def dic(draws: WeightedDraws) -> tuple[float, float]:
    """DIC and the effective number of parameters (Spiegelhalter et al. 2002).

    The latter is the mean deviance less the deviance at the mean of the continuous latents.
    Discrete latents have no mean to plug in, so both terms average over the same draws of them.
    """
    roles = draws.roles
    if not roles.observations:
        return math.nan, math.nan
    count = len(draws) if {*roles.guided_discrete, *roles.enumerated} - _summed(roles) else 1
    with np.errstate(invalid="ignore"):
        mean = draws.record.deviance.mean()
        num_effective = mean - draws.at_the_mean(count).deviance.mean()
        return float(mean + num_effective), float(num_effective)
