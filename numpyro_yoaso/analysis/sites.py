"""Reading the sites of a trace: densities, masks, and what is known of them before any draw."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.analysis.factors import is_factor
from numpyro_yoaso.core.keys import constant_key
from numpyro_yoaso.density.arguments import is_array
from numpyro_yoaso.density.sites import batch_shape, effective_mask
from numpyro_yoaso.density.sites import log_prob as site_log_prob


@dataclass(frozen=True)
class Variable:
    """A latent, deterministic or observed site of the model.

    Attributes:
        shape: The shape of one draw.
        plates: The name of the plate along each axis, or None.
    """

    shape: tuple[int, ...]
    plates: tuple[str | None, ...]


@dataclass(frozen=True)
class Observation(Variable):
    """A site that holds data.

    Attributes:
        value: The data.
        batch_ndim: How many leading axes count observations.
        kept: Over those axes, which observations are not masked. None if all are kept.
        can_sample: Whether its distribution can be drawn from.
        is_factor: Whether it is a factor that stands for rows of data, and so has no values.
    """

    value: np.ndarray
    batch_ndim: int
    kept: np.ndarray | None
    can_sample: bool
    is_factor: bool = False

    def unmasked(self, array: Any) -> Any:
        """The entries of `array` that are kept; if any is not, along one flattened axis."""
        return array if self.kept is None else array[np.nonzero(self.kept)]


def samples_by_name(trace: dict) -> dict[str, dict]:
    return {name: site for name, site in trace.items() if site["type"] == "sample"}


def latent_sites(trace: dict) -> dict[str, dict]:
    return {name: site for name, site in samples_by_name(trace).items() if not site["is_observed"]}


def log_prob(site: dict) -> jax.Array:
    """The elementwise log density of a site, before any scale."""
    return jnp.broadcast_to(site_log_prob(site), batch_shape(site))


def replicate(site: dict, rng_key: jax.Array) -> jax.Array:
    """New data from the distribution of an observed site."""
    return site["fn"].expand(batch_shape(site)).sample(rng_key)


def is_numeric(value: Any) -> bool:
    return is_array(value) or jnp.isscalar(value)


def describe_variable(site: dict) -> Variable:
    shape = jnp.shape(site["value"])
    # A deterministic site does not say how many event axes it has: take the fewest that fit.
    event_dims = [site["fn"].event_dim] if site["type"] == "sample" else range(len(shape))
    return Variable(shape, _plate_names(site, shape, list(event_dims)))


def describe_observation(site: dict) -> Observation:
    """Of an observed site or a factor. Its arrays may still be traced."""
    fn, batch = site["fn"], batch_shape(site)
    if is_factor(site):
        plates = _plate_names(site, batch, [0])
        return Observation(batch, plates, np.zeros(()), len(batch), effective_mask(fn), False, True)
    shape = batch + fn.event_shape
    return Observation(
        shape=shape,
        plates=_plate_names(site, shape, [fn.event_dim]),
        value=site["value"],
        batch_ndim=len(batch),
        kept=effective_mask(fn),
        can_sample=can_sample(site),
    )


def can_sample(site: dict) -> bool:
    try:
        jax.eval_shape(lambda: replicate(site, constant_key()))
    except NotImplementedError:
        return False
    return True


def _plate_names(
    site: dict, shape: tuple[int, ...], event_dims: list[int]
) -> tuple[str | None, ...]:
    for event_dim in event_dims:
        frames = {len(shape) - event_dim + frame.dim: frame for frame in site["cond_indep_stack"]}
        if all(axis >= 0 and shape[axis] == frame.size for axis, frame in frames.items()):
            return tuple(frames[i].name if i in frames else None for i in range(len(shape)))
    return (None,) * len(shape)
