"""A latent with more entries than were fitted: the added ones, given the others."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_yoaso.core.compat import Message, scan_index
from numpyro_yoaso.density.sites import base_distribution


def extended(site: Message, fitted: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The site's value, where `shape` is its new one. In a scan, that of the current step."""
    name, fn, base = site["name"], site["fn"], base_distribution(site["fn"])
    padding = [(0, new - old) for old, new in zip(fitted.shape, shape, strict=True)]
    padded, is_old = jnp.pad(fitted, padding), jnp.pad(np.ones(fitted.shape, bool), padding)
    if (step := scan_index(site)) is not None:
        padded, is_old = padded[step], is_old[step]
    fresh = fn(**site["kwargs"])
    event = slice(len(shape) - base.event_dim, None)
    if fitted.shape[event] != shape[event]:
        count = fitted.shape[-1]
        if isinstance(base, dist.GaussianRandomWalk):
            surprise = padded[..., count - 1 : count] - fresh[..., count - 1 : count]
        elif isinstance(base, dist.MultivariateNormal):
            root = jnp.broadcast_to(base.scale_tril, fresh.shape + fresh.shape[-1:])[..., :count]
            change = (padded - fresh)[..., :count, None]
            noise = jax.scipy.linalg.solve_triangular(root[..., :count, :], change, lower=True)
            surprise = (root @ noise)[..., 0]
        else:
            raise ValueError(
                f"Site {name!r} is a longer {type(base).__name__}, whose added entries cannot be "
                "drawn given the fitted ones. Name it in redraw, or write it with scan."
            )
        fresh = jnp.where(is_old[..., :1], fresh + surprise, fresh)
    return jnp.where(is_old, padded, fresh).astype(fresh.dtype)
