"""The likelihood of a row, summed over the discrete latents that `AutoMixed` enumerates for it."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.nn import logsumexp

from numpyro_yoaso.core.chunks import chunk_size_for
from numpyro_yoaso.density import markov
from numpyro_yoaso.density.enumeration import Group
from numpyro_yoaso.density.sites import log_prob_or_impossible


def summed_log_likelihood(
    group: Group,
    batches: dict[str, tuple[int, ...]],
    terms: dict[str, list[str]],
    trace_given: Callable[[dict], dict],
) -> dict[str, jax.Array]:
    """The log density of each observation that has the group's latents to itself.

    Given a row's own latent, its observation is nearly explained by itself, and leave-one-out
    estimates fail. Latents that several observations share stay as they were drawn.

    Args:
        group: Discrete sites that can be summed out.
        batches: The shape of each observed site's log density.
        terms: The sites that add up to it.
        trace_given: Runs the model at these values of the group's sites.
    """
    alone = {
        name: batch
        for name, batch in batches.items()
        if {*terms[name]} & {*group.factors} and math.prod(batch) == group.num_rows
    }
    if not alone:
        return {}

    def densities(indices: dict[str, jax.Array]) -> dict[str, jax.Array]:
        trace = trace_given({site.name: site.value(indices[site.name]) for site in group.sites})
        return {name: log_prob_or_impossible(trace[name]) for name in group.factors}

    tables, summed = group.tables(densities, chunk_size_for(group.num_rows)), {}
    trace = trace_given({})
    for name, batch in alone.items():
        inside = [term for term in terms[name] if term in tables]
        own = jnp.asarray(sum(tables[term] for term in inside))
        others = sum(table for other, table in tables.items() if other not in inside)
        if group.is_chain:
            rows = markov.left_out(others + own, own)
        else:
            rows = logsumexp(others + own, 2) - logsumexp(others, 2)
        rest = (log_prob_or_impossible(trace[term]) for term in terms[name] if term not in inside)
        summed[name] = group.from_rows(inside[0], rows.reshape(-1, 1), batch) + sum(rest)
    return summed
