"""Small questions about the sites of a NumPyro trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers

from numpyro_yoaso.core.compat import mask_of
from numpyro_yoaso.density.arguments import adapt, numbers_of
from numpyro_yoaso.distributions.constraints import binary, is_one_hot

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)


def sample_sites(trace: dict) -> list[dict]:
    return [site for site in trace.values() if site["type"] == "sample"]


def is_latent(site: dict) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_discrete_latent(site: dict) -> bool:
    if not is_latent(site):
        return False
    support = base_distribution(site["fn"]).support
    return support.is_discrete or is_one_hot(support) or isinstance(support, type(binary))


def base_distribution(fn: Any) -> Any:
    """The distribution inside any `expand`, `to_event` and `mask`."""
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    return fn


def batch_shape(site: dict) -> tuple[int, ...]:
    """The shape of a site's log density: data may be wider than their distribution."""
    fn, shape = site["fn"], jnp.shape(site["value"])
    return jnp.broadcast_shapes(fn.batch_shape, shape[: max(len(shape) - fn.event_dim, 0)])


def effective_mask(fn: dist.Distribution) -> Any:
    """Which elements of a batch add to the log density; a scalar if there is no array mask."""
    if base_distribution(fn) is fn:
        return True
    inner = effective_mask(fn.base_dist)
    if isinstance(fn, dist.MaskedDistribution):
        return inner & mask_of(fn)
    if isinstance(fn, dist.Independent) and jnp.ndim(inner):
        event_axes = tuple(range(-fn.reinterpreted_batch_ndims, 0))
        return jnp.broadcast_to(inner, fn.base_dist.batch_shape).any(event_axes)
    return inner


def log_prob(site: dict) -> jax.Array:
    """A site's log density, element by element and unscaled."""
    if site["intermediates"]:
        return site["fn"].log_prob(site["value"], site["intermediates"])
    return site["fn"].log_prob(site["value"])


def log_prob_or_impossible(site: dict) -> jax.Array:
    """`log_prob` in its full shape, and -inf where a discrete latent is outside its bounds."""
    density, support = log_prob(site), base_distribution(site["fn"]).support
    if is_latent(site) and isinstance(support, dist.constraints.integer_interval):
        is_inside = site["fn"].support(site["value"]) | ~jnp.asarray(effective_mask(site["fn"]))
        density = jnp.where(is_inside, density, -jnp.inf)
    return jnp.broadcast_to(density, batch_shape(site))


def scaled(site: dict, values: jax.Array | float) -> jax.Array:
    """`values` times the site's scale, from subsampling or `handlers.scale`."""
    return jnp.asarray(values if site["scale"] is None else site["scale"] * values)


def subsampled_plates(trace: dict) -> dict[str, int]:
    """The full size of each plate that is subsampled."""
    plates = (site for site in trace.values() if site["type"] == "plate")
    return {p["name"]: p["args"][0] for p in plates if len(p["value"]) < p["args"][0]}


class use_rows(handlers.Messenger):
    """Gives the named plates these indices, whatever subsample size they ask for."""

    def __init__(self, fn: Callable | None, rows: dict[str, Any]) -> None:
        super().__init__(fn)
        self.rows = rows

    def process_message(self, msg: dict) -> None:
        if msg["type"] == "plate" and msg["name"] in self.rows:
            msg["value"] = jnp.asarray(self.rows[msg["name"]])
            msg["args"] = (msg["args"][0], len(msg["value"]))


class observe_numbers(handlers.Messenger):
    """Gives an observed site its data as numbers that combine with latents."""

    def process_message(self, msg: dict) -> None:
        if msg["type"] in ("sample", "subsample"):
            msg["value"] = adapt(numbers_of(msg["value"]))

    def postprocess_message(self, msg: dict) -> None:
        if msg["type"] == "deterministic":
            msg["value"] = numbers_of(msg["value"])
