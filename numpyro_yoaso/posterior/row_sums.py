"""The likelihood of a row, summed over the discrete latents that `AutoMixed` enumerates for it."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp

from numpyro_yoaso.guides.structure import Group
from numpyro_yoaso.posterior import sites
from numpyro_yoaso.posterior.roles import Roles


def summed_log_likelihood(
    group: Group, roles: Roles, trace_given: Callable[[dict], dict]
) -> dict[str, jax.Array]:
    """The log density of each observation that has the group's latents to itself.

    Given a row's own latent, its observation is nearly explained by itself, and leave-one-out
    estimates fail. Latents that several observations share stay as they were drawn.

    Args:
        group: Discrete sites whose rows are independent.
        roles: The sites of the model.
        trace_given: Runs the model at these values of the group's sites.
    """
    shapes = {
        site.name: roles.variables[site.name].shape[: len(site.shape)] for site in group.sites
    }
    group = group.resized({name: np.broadcast_to(0, shape) for name, shape in shapes.items()})
    batches = {
        name: observation.shape[: observation.batch_ndim]
        for name, observation in roles.observations.items()
        if name in group.factors
    }
    alone = {name: batch for name, batch in batches.items() if math.prod(batch) == group.num_rows}
    if not alone:
        return {}

    def row_densities(combination: jax.Array) -> dict[str, jax.Array]:
        indices = group.indices(combination)
        trace = trace_given({site.name: site.value(indices[site.name]) for site in group.sites})
        return {
            name: group.to_rows(name, sites.log_prob(trace[name])).sum(1) for name in group.factors
        }

    tables = jax.lax.map(row_densities, jnp.arange(math.prod(group.row_sizes)))
    summed = {}
    for name, batch in alone.items():
        others = sum(table for other, table in tables.items() if other != name)
        rows = logsumexp(others + tables[name], 0) - logsumexp(others, 0)
        summed[name] = group.from_rows(name, rows[:, None], batch)
    return summed
