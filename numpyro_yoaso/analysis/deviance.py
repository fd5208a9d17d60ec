"""The deviance information criterion."""

import math

import numpy as np

from numpyro_yoaso.analysis.importance import WeightedDraws


def dic(draws: WeightedDraws) -> tuple[float, float]:
    """DIC and the effective number of parameters (Spiegelhalter et al. 2002).

    The latter is the mean deviance less the deviance at the mean of the continuous latents.
    Discrete latents have no mean to plug in, so both terms average over the same draws of them.
    """
    roles = draws.roles
    if not roles.observations:
        return math.nan, math.nan
    count = len(draws) if roles.guided_discrete or roles.enumerated else 1
    with np.errstate(invalid="ignore"):
        mean = draws.record.deviance.mean()
        num_effective = mean - draws.at_the_mean(count).deviance.mean()
        return float(mean + num_effective), float(num_effective)
