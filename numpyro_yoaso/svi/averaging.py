"""The polynomial-decay average of the iterates (Shamir and Zhang, 2013), and their drift."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_POWER = 8


def polynomial_average(average: jax.Array, x: jax.Array, count: jax.Array, power: int) -> jax.Array:
    """Add iterate number `count`, from 1. Iterate `t` has a weight of about `t ** power`."""
    weight = ((power + 1) / (count + power)).astype(x.dtype)
    return jnp.where(count <= 1, x, average + weight * (x - average))


class Trend(NamedTuple):
    """Tells travel from jitter, for an optimizer that may take the whole run to arrive."""

    mean: jax.Array
    mean_of_means: jax.Array
    spread: jax.Array  # of the iterates about `mean_of_means`
    drift: jax.Array  # 1 while some parameter travels steadily, 0 when all only jitter
    mean_loss: jax.Array
    excess_loss: jax.Array  # over `mean_loss`; a second mean would round it away in float32

    @classmethod
    def at(cls, x: jax.Array) -> Trend:
        zero = jnp.zeros((), x.dtype)
        return cls(x, x, jnp.zeros_like(x), zero, zero, zero)

    def update(self, x: jax.Array, loss: jax.Array, count: jax.Array) -> Trend:
        mean = polynomial_average(self.mean, x, count, _POWER)
        older = polynomial_average(self.mean_of_means, mean, count, _POWER)
        spread = polynomial_average(self.spread, (x - older) ** 2, count, _POWER)
        # Steady travel makes this ratio 1/4, and jitter makes it small.
        ratio = jnp.max(jnp.where(spread > 0, (mean - older) ** 2 / spread, 0), initial=0)
        drift = jax.lax.stop_gradient(jnp.clip((ratio - 0.1) / 0.1, 0, 1))
        loss = jnp.where(jnp.isfinite(loss), loss.astype(x.dtype), self.mean_loss)
        mean_loss = polynomial_average(self.mean_loss, loss, count, _POWER)
        excess = polynomial_average(self.excess_loss, loss - mean_loss, count, _POWER)
        return Trend(mean, older, spread, drift, mean_loss, excess)

    @property
    def descent(self) -> jax.Array:
        """The drift while the loss falls. A rate that is too high also drifts, but uphill."""
        return jnp.where(self.excess_loss <= 0, self.drift, 0)

    @property
    def estimate(self) -> jax.Array:
        """The mean, plus its lag behind the iterates while they descend."""
        return self.mean + self.descent * (_POWER + 2) / (_POWER + 1) * (
            self.mean - self.mean_of_means
        )
