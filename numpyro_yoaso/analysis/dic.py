"""The deviance information criterion."""

import math
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from numpyro.distributions import constraints

from numpyro_yoaso.analysis.draws import HostArrays
from numpyro_yoaso.analysis.fitted import Fitted
from numpyro_yoaso.analysis.importance import MIN_REPEATS, affordable_draws
from numpyro_yoaso.analysis.observations import read_observations
from numpyro_yoaso.analysis.quantities import Wanted, quantities
from numpyro_yoaso.density.joint import Joint


def dic(fitted: Fitted, rng_key: jax.Array) -> tuple[float, float]:
    """DIC and the effective number of parameters (Spiegelhalter et al. 2002), of the guide's draws.

    The latter is the mean deviance less the deviance at the mean of the continuous latents.
    Discrete latents have no mean to plug in, so both terms average over draws of them.
    """
    call, draws, description = fitted.call, fitted.draws, fitted.traced.description
    if not (observations := read_observations(call, fitted.traced, {}, is_strict=False)):
        return math.nan, math.nan
    continuous = description.of_kind("continuous")
    wanted = Wanted(tuple(continuous), tuple((n, each.terms) for n, each in observations.items()))

    def averages(
        joint: Joint, inputs: Iterable[HostArrays], count: int
    ) -> tuple[float, HostArrays]:
        deviance, means = 0.0, {name: np.zeros(site.shape) for name, site in continuous.items()}
        for chunk in quantities(call, joint, draws.held, wanted, rng_key, inputs, count):
            for name, rows in chunk["log_likelihood"].items():
                deviance -= 2 * observations[name].unmasked(rows).sum(dtype=float) / count
            for name, values in chunk["posterior"].items():
                means[name] += values.sum(0, dtype=float) / count
        return float(deviance), means

    ids = np.arange(MIN_REPEATS * affordable_draws(draws))
    mean_deviance, means = averages(draws.joint, draws.inputs(rng_key, ids), len(ids))
    for name, site in continuous.items():
        if site.is_on(constraints.corr_cholesky, constraints.sphere):  # A mean is too short.
            means[name] /= np.linalg.norm(means[name], axis=-1, keepdims=True)

    def at_the_mean() -> Iterator[HostArrays]:
        for inputs in draws.inputs(rng_key, ids):
            count = len(next(iter(inputs.values()), ids))
            own = {
                n: np.broadcast_to(m.astype(inputs[n].dtype), (count, *m.shape))
                for n, m in means.items()
            }
            yield inputs | own

    ids = ids if description.of_kind("discrete") else ids[:1]
    shapes = draws.joint.density.shapes["value"]
    given = {name: shapes[name] for name in (*continuous, *draws.discrete)}
    num_effective = mean_deviance - averages(fitted.retraced(given)[1], at_the_mean(), len(ids))[0]
    return mean_deviance + num_effective, num_effective
