"""Small questions about the sites of a NumPyro trace."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from numpyro_yoaso.core.compat import Message, mask_of
from numpyro_yoaso.core.layout import Shape
from numpyro_yoaso.density.arguments import adapt, numbers_of
from numpyro_yoaso.distributions.constraints import binary, is_one_hot

Trace = dict[str, Message]
WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)


def sample_sites(trace: Trace) -> list[Message]:
    return [site for site in trace.values() if site["type"] == "sample"]


def is_latent(site: Message) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_discrete_latent(site: Message) -> bool:
    if not is_latent(site):
        return False
    support = base_distribution(site["fn"]).support
    return support.is_discrete or is_one_hot(support) or isinstance(support, type(binary))


def base_distribution(fn: dist.Distribution) -> dist.Distribution:
    """The distribution inside any `expand`, `to_event` and `mask`."""
    while isinstance(fn, WRAPPERS):
        fn = fn.base_dist
    return fn


def base_support(support: constraints.Constraint | None) -> constraints.Constraint | None:
    """That of each entry, or of each row."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def bounds_of(site: Message) -> tuple[ArrayLike, ArrayLike] | None:
    """A discrete site's lowest and highest value. None if it has none."""
    support = base_distribution(site["fn"]).support
    if is_one_hot(support) or isinstance(support, type(constraints.boolean) | type(binary)):
        return 0, 1
    if isinstance(support, constraints.integer_interval):
        return support.lower_bound, support.upper_bound
    return None


def batch_shape(site: Message) -> Shape:
    """The shape of a site's log density: data may be wider than their distribution."""
    fn, shape = site["fn"], jnp.shape(site["value"])
    return jnp.broadcast_shapes(fn.batch_shape, shape[: max(len(shape) - fn.event_dim, 0)])


def effective_mask(fn: dist.Distribution) -> ArrayLike:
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


def log_prob(site: Message) -> jax.Array:
    """A site's log density, element by element and unscaled."""
    if site["intermediates"]:
        return site["fn"].log_prob(site["value"], site["intermediates"])
    return site["fn"].log_prob(site["value"])


def log_prob_or_impossible(site: Message) -> jax.Array:
    """`log_prob` in its full shape, and -inf where a discrete latent is outside its bounds."""
    density, support = log_prob(site), base_distribution(site["fn"]).support
    if is_latent(site) and isinstance(support, constraints.integer_interval):
        is_inside = site["fn"].support(site["value"]) | ~jnp.asarray(effective_mask(site["fn"]))
        density = jnp.where(is_inside, density, -jnp.inf)
    return jnp.broadcast_to(density, batch_shape(site))


def log_volume(transform: Transform, free: jax.Array, event_dim: int) -> jax.Array:
    """What a latent's unconstrained form adds to its log density."""
    volume = transform.log_abs_det_jacobian(free, value := transform(free))
    return jnp.sum(volume, tuple(range(jnp.ndim(value) - event_dim - jnp.ndim(volume), 0)))


def turned(angle: jax.Array, by: ArrayLike) -> jax.Array:
    return (angle + by + jnp.pi) % (2 * jnp.pi) - jnp.pi


def scaled(site: Message, values: jax.Array | float) -> jax.Array:
    """`values` times the site's scale, from subsampling or `handlers.scale`."""
    return jnp.asarray(values if site["scale"] is None else site["scale"] * values)


def subsampled_plates(trace: Trace) -> dict[str, int]:
    """The full size of each plate that is subsampled."""
    plates = (site for site in trace.values() if site["type"] == "plate")
    return {p["name"]: p["args"][0] for p in plates if len(p["value"]) < p["args"][0]}


class use_rows(handlers.Messenger):
    """Gives the named plates these indices, whatever subsample size they ask for."""

    def __init__(self, fn: Callable | None, rows: Mapping[str, ArrayLike]) -> None:
        super().__init__(fn)
        self.rows = rows

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate" and msg["name"] in self.rows:
            msg["value"] = jnp.asarray(self.rows[msg["name"]])
            msg["args"] = (msg["args"][0], len(msg["value"]))


class observe_numbers(handlers.Messenger):
    """Gives an observed site its data as numbers that combine with latents."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] in ("sample", "subsample"):
            msg["value"] = adapt(numbers_of(msg["value"]))

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "deterministic":
            msg["value"] = numbers_of(msg["value"])
