"""The Concrete distribution, computed in log space."""

import weakref
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample

from numpyro_yoaso.distributions import mass
from numpyro_yoaso.distributions.base import CategoricalFamily
from numpyro_yoaso.distributions.estimators import gumbel_like, temper

# The exact logarithm of each live sample, by the sample's id. A cold sample underflows, and the
# prior has to score it as well as the guide. NumPyro's intermediates cannot serve: `replay`
# hands the model the guide's array and nothing else.
_sample_logs: dict[int, jax.Array] = {}


def _remember_log(sample: jax.Array, log_sample: jax.Array) -> None:
    _sample_logs[id(sample)] = log_sample
    weakref.finalize(sample, _sample_logs.pop, id(sample), None)


class RelaxedOneHotCategorical(CategoricalFamily):
    """The Concrete, or Gumbel-softmax, distribution on the simplex.

    With Gumbel noise `g`, a sample is `softmax((logits + g) / temperature)`. Categories of zero
    probability are exactly 0, and the density is that of the others. The moments, the entropy and
    the KL divergence have no closed form.

    Below a temperature of about 0.1 a sample's small entries underflow in float32. `log_prob` is
    still exact for the very array that `sample` returned, whichever Concrete distribution scores
    it, and that is the array that an ELBO scores. A copy, such as one that has left `jit` or
    `scan` or passed through an array mask, is scored as it was rounded.

    Args:
        temperature: Positive, and broadcast against the batch shape. Samples approach one-hot
            vectors as it falls.
        probs: Probabilities that sum to 1 along the last axis. Zeros are allowed.
        logits: Unnormalized log probabilities, in place of `probs`. -inf is allowed.
        validate_args: Whether to check parameters and values. Defaults to NumPyro's setting.

    References:
        Maddison, Mnih and Teh (2017), The Concrete Distribution.
    """

    arg_constraints: ClassVar = {
        "temperature": constraints.positive,
        **CategoricalFamily.arg_constraints,
    }
    reparametrized_params: ClassVar = list(arg_constraints)
    support = constraints.simplex
    pytree_data_fields = ()

    def __init__(
        self,
        temperature: ArrayLike,
        probs: ArrayLike | None = None,
        logits: ArrayLike | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args, temperature=temperature)

    @property
    def temperature(self) -> jax.Array:
        """The temperature of the relaxation."""
        return self._given["temperature"]

    def expand(self, batch_shape: Sequence[int]) -> RelaxedOneHotCategorical:
        """The same distribution with a larger batch shape."""
        # NumPyro's wrapper may transpose a sample, which would part it from its logarithm.
        batch_shape = super().expand(batch_shape).batch_shape
        given = {**self._given, "temperature": jnp.broadcast_to(self.temperature, batch_shape)}
        return RelaxedOneHotCategorical(**given, validate_args=self._validate_args)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draw points on the simplex, differentiable in the parameters."""
        log_probs = self._broadcast_log_probs(sample_shape)
        scores = temper(log_probs, gumbel_like(key, log_probs), self.temperature)
        sample = jax.nn.softmax(scores)
        # Staying off the boundary keeps other densities on the simplex finite.
        tiny = jnp.finfo(sample.dtype).tiny
        sample = jnp.where((sample < tiny) & jnp.isfinite(scores), tiny, sample)
        _remember_log(sample, jax.nn.log_softmax(scores))
        return sample

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """The log density on the simplex."""
        event = self._as_event(value)
        if id(value) in _sample_logs:
            return self._log_density(_sample_logs[id(value)])
        return self._log_prob_as_rounded(event)

    @validate_sample
    def _log_prob_as_rounded(self, value: jax.Array) -> jax.Array:
        return self._log_density(mass.safe_log(value))

    def _log_density(self, log_value: jax.Array) -> jax.Array:
        log_probs = self._broadcast_log_probs()
        is_possible = ~jnp.isneginf(log_probs)
        num_possible = is_possible.sum(-1).astype(log_probs.dtype)
        finite_log_value = mass.clamp(log_value)
        log_shares = jax.nn.log_softmax(log_probs - self.temperature[..., None] * finite_log_value)
        return (
            gammaln(num_possible)
            + (num_possible - 1) * jnp.log(self.temperature)
            + jnp.where(is_possible, log_shares - finite_log_value, 0).sum(-1)
            + mass.rule_out(log_probs, ~jnp.isneginf(log_value))
        )
