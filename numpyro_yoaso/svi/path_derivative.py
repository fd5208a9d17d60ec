"""The path-derivative gradient for Gaussian guides (Roeder, Wu and Duvenaud, 2017)."""

import copy
from collections.abc import Callable

import jax
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from numpyro_yoaso.core.compat import Message, computed_once

Weight = jax.Array | float | None


def _damp(parameter: jax.Array, weight: Weight) -> jax.Array:
    if weight is None:
        return parameter
    fixed = jax.lax.stop_gradient(parameter)
    return fixed + (1 - weight) * (parameter - fixed)


class _Normal(dist.Normal):
    pytree_data_fields = ("loc_weight", "scale_weight")

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        # XLA would make the noise again for each use, and for each row that indexes a draw.
        noise = computed_once(jax.random.normal(key, sample_shape + self.batch_shape))
        return self.loc + noise * self.scale

    def log_prob(self, value: jax.Array) -> jax.Array:
        loc, scale = _damp(self.loc, self.loc_weight), _damp(self.scale, self.scale_weight)
        return dist.Normal(loc, scale, validate_args=False).log_prob(value)


class _MultivariateNormal(dist.MultivariateNormal):
    pytree_data_fields = ("weight",)

    def log_prob(self, value: jax.Array) -> jax.Array:
        loc, factor = _damp(self.loc, self.weight), _damp(self.scale_tril, self.weight)
        return dist.MultivariateNormal(loc, scale_tril=factor, validate_args=False).log_prob(value)


def _replace(fn: dist.Distribution, weight: Weight, is_local: bool) -> dist.Distribution:
    if type(fn) is dist.MultivariateNormal and weight is not None:
        fn = _MultivariateNormal(fn.loc, scale_tril=fn.scale_tril, validate_args=False)
        fn.weight = weight
    elif type(fn) is dist.Normal:
        fn = _Normal(fn.loc, fn.scale, validate_args=False)
        fn.loc_weight, fn.scale_weight = weight if is_local else None, weight
    elif type(fn) in (dist.ExpandedDistribution, dist.Independent, dist.TransformedDistribution):
        fn = copy.copy(fn)
        fn.base_dist = _replace(fn.base_dist, weight, is_local)
    return fn


class path_derivative(Messenger):
    """Drops `weight` of the zero-mean score term from the gradient at a guide's Gaussian sites.

    The noise then vanishes as the guide nears the posterior. Mean-field locations keep the term:
    without it, their noise grows along the posterior's correlations. Subsampled local latents are
    independent given the rest, so they drop it too. With a weight of None, the gradient is
    as it was.
    """

    def __init__(self, fn: Callable, weight: Weight) -> None:
        super().__init__(fn)
        self.weight = weight

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["value"] is None:
            is_local = bool(msg["cond_indep_stack"]) and msg["scale"] is not None
            msg["fn"] = _replace(msg["fn"], self.weight, is_local)
