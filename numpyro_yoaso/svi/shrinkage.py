"""Positive-part James-Stein shrinkage, `max(0, 1 - (p - 3) var / |z|^2)` (Dayta, 2024)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from numpyro_yoaso.core.layout import full
from numpyro_yoaso.svi.objective import Evaluation

FORMS = ("unbiased", "published", None)


class Moments(NamedTuple):
    """Running moments of the gradient across steps."""

    mean: jax.Array
    variance: jax.Array
    previous: jax.Array
    steps: jax.Array


def _positive_part(dimensions: jax.Array | int, standardized_square: jax.Array) -> jax.Array:
    """The factor, which is 1 with too few dimensions or no estimate of the noise."""
    loss = jnp.maximum(dimensions - 3, 0) / standardized_square
    return jnp.where(loss > 0, jnp.maximum(1 - loss, 0), 1)


@dataclasses.dataclass(frozen=True)
class Shrinkage:
    """The published form shrinks this step's gradient by a factor taken from that same gradient.

    The unbiased form shrinks the optimizer's update, by a factor from earlier steps' standardized
    gradients. It cannot depend on this step's noise, so the fixed point stays where it is.
    """

    form: str | None
    memory: int  # in steps

    def init(self, x: jax.Array) -> Moments | None:
        zeros = full(x.shape, 0, x.dtype)
        return Moments(zeros, zeros, zeros, full((), 0, x.dtype)) if self.form else None

    def factor(self, moments: Moments | None, here: Evaluation) -> jax.Array:
        if moments is None or not here.grad.size:
            return jnp.ones_like(here.loss)
        if self.form == "published":
            variance = moments.variance if here.variance is None else here.variance
            return _positive_part(here.grad.size, jnp.sum(here.grad**2) / variance.mean())
        noise = moments.variance / (2 * self.memory - 1)
        is_noisy = noise > 0
        square = jnp.sum(jnp.where(is_noisy, moments.mean**2 / noise, 0))
        factor = _positive_part(is_noisy.sum(), square)
        return jnp.where(moments.steps < self.memory, 1, factor).astype(here.loss.dtype)

    def update(self, moments: Moments | None, grad: jax.Array) -> Moments | None:
        if moments is None:
            return None
        # Successive differences see the noise without the drift.
        square = jnp.minimum((grad - moments.previous) ** 2 / 2, 1e30)
        weight = jnp.where(moments.steps > 0, 1 / jnp.minimum(moments.steps, self.memory), 0)
        return Moments(
            moments.mean + (grad - moments.mean) / self.memory,
            moments.variance + weight * (square - moments.variance),
            grad,
            moments.steps + 1,
        )
