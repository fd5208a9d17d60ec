"""A learned preconditioner, after Li's preconditioned SGD (2018): dense for a few hundred
parameters and diagonal for the rest, so that its cost is linear past that."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.svi.geometry import Geometry

DENSE_LIMIT = 300
MAX_SCALE = 1e17

Array = jax.Array | np.ndarray  # the stopping test works on the host


class Factor(NamedTuple):
    """A matrix `Q` for which `Q H Q'` is near the identity, `H` being the Hessian."""

    dense: Array
    diagonal: Array


@dataclasses.dataclass(frozen=True)
class Preconditioner:
    geometry: Geometry

    @functools.cached_property
    def block(self) -> np.ndarray:
        """The entries that get the dense part: those of the smallest global parameters."""
        layout, excluded = self.geometry.layout, self.geometry.known | {*self.geometry.local}
        sizes = np.array(layout.sizes, int)
        starts = np.cumsum(sizes) - sizes
        order = [i for i in np.argsort(sizes, kind="stable") if layout.names[i] not in excluded]
        chosen = np.array(order, int)[np.cumsum(sizes[order]) <= DENSE_LIMIT]
        return np.array(
            sorted(j for i in chosen for j in range(starts[i], starts[i] + sizes[i])), int
        )

    @property
    def has_diagonal_part(self) -> bool:
        """Whether any global parameters are too many for the dense part."""
        layout, excluded = self.geometry.layout, self.geometry.known | {*self.geometry.local}
        sizes = zip(layout.names, layout.sizes, strict=True)
        return sum(size for name, size in sizes if name not in excluded) > len(self.block)

    @property
    def learned(self) -> jax.Array:
        return ~self.geometry.layout.mask(self.geometry.known)

    def from_scales(self, scales: jax.Array) -> Factor:
        scales = jnp.where(self.learned, scales, 1)
        return Factor(jnp.diag(scales[self.block]), scales)

    def _apply(self, dense: Array, diagonal: Array, v: jax.Array) -> jax.Array:
        if len(self.block) == len(v):
            return jnp.matmul(dense, v)
        return (v * diagonal).at[self.block].set(dense @ v[self.block], unique_indices=True)

    def whiten(self, factor: Factor, grad: jax.Array) -> jax.Array:
        return self._apply(factor.dense, factor.diagonal, grad)

    def color(self, factor: Factor, u: jax.Array) -> jax.Array:
        return self._apply(factor.dense.T, factor.diagonal, u)

    def update(
        self, factor: Factor, v: jax.Array, response: jax.Array, rate: jax.Array, seen: jax.Array
    ) -> Factor:
        """Learn from signs `v` and the whitened Hessian's `response`, which should be as long.

        `rate` is per entry, and `seen` is false where the minibatch did not touch the entry.
        """
        # A probe that left the loss's domain was too long.
        failed = ~jnp.isfinite(response).all()
        a = jnp.where(failed, 2 * v, jnp.clip(response, -1e15, 1e15))
        rescale = jnp.where(seen, jnp.exp(rate * (1 - a**2) / (1 + a**2)), 1)
        diagonal = jnp.minimum(factor.diagonal * rescale, MAX_SCALE)
        if not len(self.block):
            return Factor(factor.dense, diagonal)
        q, a, v = factor.dense, a[self.block], jnp.where(seen, v, 0)[self.block]
        step = jnp.minimum(5 * rate[self.block].min(), 0.7) / (a @ a + v @ v + 1e-30)
        q = q - jnp.outer(step * a, a @ q) + jnp.outer(step * v, v @ q)
        q = jnp.clip(rescale[self.block, None] * q, -MAX_SCALE, MAX_SCALE)
        return Factor(q, diagonal)
