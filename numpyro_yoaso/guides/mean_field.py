"""Discrete latents that cannot be summed out: each entry by itself, with an unbiased gradient."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpyro
from jax.lax import stop_gradient
from jax.typing import ArrayLike
from numpyro.distributions.util import sum_rightmost

from numpyro_yoaso.core.chunks import chunk_size_for, map_in_chunks
from numpyro_yoaso.density import markov
from numpyro_yoaso.density.categories import Categories
from numpyro_yoaso.density.density import Arrays, Density
from numpyro_yoaso.density.enumeration import Levels
from numpyro_yoaso.density.groups import Group

MAX_FLIPS = 512  # model runs a draw, for one site
_IMPOSSIBLE = 1e3  # nats


def draw_mean_field(
    density: Density,
    group: Group,
    inputs: Mapping[str, ArrayLike],
    logits: Arrays,
    levels: Levels | None,
) -> tuple[Arrays, Arrays]:
    """The sites' values and their log probabilities. Without `levels`, the likeliest values."""
    sites = [variable.categories for variable in group.variables]
    log_probs = {name: jax.nn.log_softmax(value) for name, value in logits.items()}
    indices = {
        name: markov.pick(jnp.moveaxis(value, -1, 0), levels and levels(name, value.shape[:-1]))
        for name, value in log_probs.items()
    }
    values = {site.name: site.value(indices[site.name]) for site in sites}
    if numpyro.get_mask() is False:
        return values, {name: jnp.zeros(()) for name in values}
    part = density.only("log_prob", "scale", "mask", of=[factor.name for factor in group.factors])
    given = {**inputs, **values}
    return values, {
        s.name: _log_density(part, given, s, indices[s.name], log_probs[s.name]) for s in sites
    }


def _log_density(
    density: Density,
    inputs: Mapping[str, ArrayLike],
    site: Categories,
    index: jax.Array,
    log_probs: jax.Array,
) -> jax.Array:
    """log q in the site's batch shape, carrying the whole gradient for the logits.

    Each entry is summed over exactly with the others held at their draws (local expectations;
    Titsias and Lazaro-Gredilla, 2015), which is unbiased however the entries interact. A large
    site does a random stretch of its entries at each step.
    """
    name, shape, index = site.name, index.shape, index.ravel()
    log_probs, described = log_probs.reshape(-1, site.size), density.description.sites[name]
    count = min(index.size, max(1, MAX_FLIPS // site.size))
    entries, drawn = jnp.arange(count), density(inputs)
    if count < index.size:
        entries = (entries + jax.random.randint(numpyro.prng_key(), (), 0, index.size)) % index.size

    def gain(flip: jax.Array) -> jax.Array:
        changed = index.at[entries[flip // site.size]].set(flip % site.size).reshape(shape)
        terms = density({**inputs, name: site.value(changed)})["log_prob"]
        changes = ((terms[n] - drawn["log_prob"][n]) * drawn["scale"].get(n, 1) for n in terms)
        return jnp.asarray(sum(map(jnp.sum, changes)))

    flips, at_once = jnp.arange(count * site.size), chunk_size_for(density.program.width)
    gains = stop_gradient(map_in_chunks(gain, flips, at_once))
    gains = jnp.nan_to_num(gains, posinf=_IMPOSSIBLE, neginf=-_IMPOSSIBLE).reshape(count, -1)
    scale = jnp.broadcast_to(drawn["scale"].get(name, 1), described.batch_shape).ravel()
    gains /= scale[entries // (index.size // scale.size), None]

    local = jnp.sum(jnp.exp(log_probs[entries]) * (log_probs[entries] - gains), 1)
    surrogate = (local - stop_gradient(local)) * (index.size / count)
    log_q = stop_gradient(jnp.take_along_axis(log_probs, index[:, None], 1)[:, 0])
    log_q = log_q.at[entries].add(surrogate).reshape(shape)
    log_q = sum_rightmost(log_q, len(shape) - len(described.batch_shape))
    return jnp.where(drawn["mask"][name], log_q, 0) if described.is_masked else log_q
