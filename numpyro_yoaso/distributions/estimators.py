"""One-hot draws, and the straight-through gradients that can ride on them.

Every function takes normalized log probabilities that already have the sample's shape, and a
temperature with the batch's shape.
"""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from numpyro_yoaso.distributions import mass

EstimatorName = Literal["gumbel_softmax", "gumbel_rao", "reinmax"]


def gumbel_like(key: jax.Array, log_probs: jax.Array) -> jax.Array:
    """Standard Gumbel noise, one number for each entry of `log_probs`."""
    return jax.random.gumbel(key, log_probs.shape, log_probs.dtype)


def one_hot_argmax(scores: jax.Array) -> jax.Array:
    """The highest score as a one-hot vector; the first of several that tie."""
    return jax.nn.one_hot(scores.argmax(-1), scores.shape[-1], dtype=scores.dtype)


def temper(log_probs: jax.Array, noise: jax.Array | float, temperature: jax.Array) -> jax.Array:
    """`(log_probs + noise) / temperature`, with finite gradients where an entry is -inf."""
    # A traced temperature cannot raise, and a negative one would quietly reverse the gradient.
    temperature = jnp.where(temperature > 0, temperature, jnp.nan)
    scores = (mass.clamp(log_probs) + noise) / temperature[..., None]
    return jnp.where(jnp.isneginf(log_probs), -jnp.inf, scores)


@jax.custom_jvp
def _straight_through(hard: jax.Array, soft: jax.Array) -> jax.Array:
    """The value of `hard` with the derivatives of `soft`.

    Unlike `hard + (soft - stop_gradient(soft))`, this is exact however the compiler rounds.
    """
    return hard


@_straight_through.defjvp
def _straight_through_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _straight_through(*primals), tangents[1]


def _noise_given_winner(
    key: jax.Array, log_probs: jax.Array, hard: jax.Array, num_draws: int
) -> jax.Array:
    """Draws of the Gumbel noise, conditional on its having chosen `hard`."""
    # Category k arrives at time exp(-noise_k) / p_k, and the first to arrive wins. The winning
    # time is a unit exponential, and each loser arrives after a fresh exponential wait.
    tiny = jnp.finfo(hard.dtype).tiny
    waits = -jnp.log(jax.random.uniform(key, (num_draws, *hard.shape), hard.dtype, tiny))
    winning_time = (hard * waits).sum(-1, keepdims=True)
    # The winner's own probability may underflow, so it is kept as a log.
    times = jnp.where(hard == 1, winning_time, waits + jnp.exp(log_probs) * winning_time)
    return -jnp.log(times) - jnp.where(hard == 1, log_probs, 0)


def _reinmax_surrogate(log_probs: jax.Array, hard: jax.Array, temperature: jax.Array) -> jax.Array:
    """A function with Jacobian 2 J(midpoint) - J(probs) / 2, where J(p) = diag(p) - p p'."""
    midpoint = stop_gradient((hard + jax.nn.softmax(temper(log_probs, 0.0, temperature))) / 2)
    finite = mass.clamp(log_probs)
    at_midpoint = jax.nn.softmax(jnp.log(midpoint) + (finite - stop_gradient(finite)))
    return 2 * at_midpoint - jnp.exp(log_probs) / 2


@dataclass(frozen=True)
class Estimator:
    """A choice of straight-through gradient."""

    name: EstimatorName
    num_rao_draws: int

    def __post_init__(self) -> None:
        if self.name not in get_args(EstimatorName):
            raise ValueError(
                f"`estimator` must be one of {get_args(EstimatorName)}, but got {self.name!r}."
            )
        if not isinstance(self.num_rao_draws, Integral) or self.num_rao_draws < 1:
            raise ValueError(
                f"`num_rao_draws` must be a positive integer, but got {self.num_rao_draws!r}."
            )

    def sample(self, key: jax.Array, log_probs: jax.Array, temperature: jax.Array) -> jax.Array:
        """An exactly one-hot draw that carries this estimator's gradient."""
        if self.name == "gumbel_rao":
            key, rao_key = jax.random.split(key)
        noise = gumbel_like(key, log_probs)
        hard = one_hot_argmax(log_probs + noise)
        if self.name == "gumbel_softmax":
            soft = jax.nn.softmax(temper(log_probs, noise, temperature))
        elif self.name == "gumbel_rao":
            noise = _noise_given_winner(rao_key, stop_gradient(log_probs), hard, self.num_rao_draws)
            soft = jax.nn.softmax(temper(log_probs, noise, temperature)).mean(0)
        else:
            soft = _reinmax_surrogate(log_probs, hard, temperature)
        return _straight_through(hard, soft.astype(hard.dtype))
