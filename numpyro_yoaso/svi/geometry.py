"""Natural coordinates for the parts of a guide whose Fisher information is known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import Transform

from numpyro_yoaso.core.layout import Layout

_MIN_PROBABILITY = 1e-6
_MAX_LOGIT_STEP = 2.0
_WEIGHT_UNIT, _LEAST_WEIGHT_UNIT = 0.5, 0.03  # a share of the size of its layer's weights
_LOG_SCALE_UNIT = 0.5**0.5  # the Fisher information of a log scale is 2


@dataclasses.dataclass(frozen=True)
class FullRank:
    """The `param` sites of a full-rank Gaussian."""

    loc: str
    scale_tril: str
    transform: Transform = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Scale:
    """The `param` site of a mean-field Gaussian's standard deviations, and that of its means."""

    name: str
    loc: str
    transform: Transform = dataclasses.field(compare=False)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Geometry:
    """Turns a displacement `u`, in which the loss has about unit curvature, into parameters.

    A full-rank Gaussian moves in the frame of its own Cholesky factor, a scale by ratios, and
    logits in the frame of their probabilities. Every other parameter moves by `u` itself, and its
    curvature must be learned.
    """

    layout: Layout
    full_rank: tuple[FullRank, ...]
    scales: tuple[Scale, ...]
    logits: tuple[str, ...]
    local: tuple[str, ...]  # sites of which a minibatch touches only some entries
    locations: tuple[str, ...]  # an autoguide's
    free: tuple[str, ...]  # sites without a constraint
    positive: tuple[str, ...]
    weights: tuple[str, ...]  # a network's
    is_subsampled: bool

    @property
    def known(self) -> set[str]:
        return {
            *self.logits,
            *(scale.name for scale in self.scales),
            *(name for g in self.full_rank for name in (g.loc, g.scale_tril)),
        }

    @property
    def full_rank_sizes(self) -> list[int]:
        return [self.layout.sizes[self.layout.names.index(g.loc)] for g in self.full_rank]

    @property
    def num_marginal_parameters(self) -> int:
        """How many parameters are not correlations."""
        return self.layout.size - sum(size * (size - 1) // 2 for size in self.full_rank_sizes)

    @property
    def num_weights(self) -> int:
        return int(self.layout.entries(self.weights).sum())

    def longest_units(self, x: jax.Array, limits_weights: bool) -> jax.Array:
        """A bound on the learned standard deviations, where the loss can look flatter than it is.

        Near 0 a positive parameter looks flat, right up to the wall that one long step hits. So
        does a weight into a saturated unit, which longer steps would only saturate further.
        """
        longest = jnp.where(self.layout.mask(self.positive), jnp.maximum(x, 1), jnp.inf)
        if not (self.weights and limits_weights):
            return longest
        sizes = jax.tree.map(
            lambda leaf: jnp.full_like(leaf, jnp.sqrt(jnp.mean(leaf**2))), self.layout.unflatten(x)
        )
        own = jnp.maximum(_WEIGHT_UNIT * self.layout.flatten(sizes), _LEAST_WEIGHT_UNIT)
        return jnp.where(self.layout.mask(self.weights), own, longest)

    def move(self, x: jax.Array, u: jax.Array) -> jax.Array:
        if not self.known:
            return x + u
        old, step, new = map(self.layout.unflatten, (x, u, x + u))
        for gaussian in self.full_rank:
            factor = gaussian.transform(old[gaussian.scale_tril])
            new[gaussian.loc] = old[gaussian.loc] + factor @ step[gaussian.loc]
            stretch = _unit_stretch(step[gaussian.scale_tril], len(factor))
            new[gaussian.scale_tril] = gaussian.transform.inv(factor @ stretch)
        for scale in self.scales:
            stretched = scale.transform(old[scale.name]) * jnp.exp(
                _LOG_SCALE_UNIT * step[scale.name]
            )
            new[scale.name] = scale.transform.inv(stretched)
        for name in self.logits:
            change = step[name] * jax.lax.rsqrt(jax.nn.softmax(old[name]) + _MIN_PROBABILITY)
            new[name] = old[name] + jnp.clip(change, -_MAX_LOGIT_STEP, _MAX_LOGIT_STEP)
        return self.layout.flatten(new)

    def pull(self, x: jax.Array, grad: jax.Array) -> jax.Array:
        """The gradient with respect to `u`."""
        return jax.vjp(lambda u: self.move(x, u), jnp.zeros_like(x))[1](grad)[0]

    def limit(self, u: jax.Array, last: jax.Array) -> jax.Array:
        """Keep a step within about one posterior standard deviation of each parameter.

        A location that goes on in the direction of its `last` step may go further each time.
        """
        reach = jnp.where(self.layout.mask(set(self.free) - {*self.logits}), 1.2 * last, 0)
        u = jnp.clip(u, jnp.minimum(reach, -1), jnp.maximum(reach, 1))
        if not self.full_rank:
            return u
        step = self.layout.unflatten(u)
        for gaussian in self.full_rank:
            name = gaussian.scale_tril
            step[name] /= jnp.maximum(jnp.linalg.norm(step[name]), 1)
        return self.layout.flatten(step)

    def toward_zero(self, x: jax.Array) -> jax.Array:
        """A tenth of each free parameter and of each scale: further from overflow, as a rule."""
        params = self.layout.unflatten(
            jnp.where(
                self.layout.mask(self.free),
                x / 10,
                x - np.log(10.0) * self.layout.mask(self.positive),
            ).astype(x.dtype)
        )
        for gaussian in self.full_rank:
            name = gaussian.scale_tril
            params[name] = gaussian.transform.inv(gaussian.transform(params[name]) / 10)
        return self.layout.flatten(params)

    def slowness(self) -> jax.Array:
        """The least time in which each entry can settle, in steps.

        One draw informs one direction of a covariance, so it takes as many as there are latents.
        """
        steps = dict(zip((g.scale_tril for g in self.full_rank), self.full_rank_sizes, strict=True))
        return self.layout.fill(lambda name: float(steps.get(name, 0)))

    def pinned_by_few_draws(self) -> jax.Array:
        """False for correlations and logits, which a few fixed draws would overfit."""
        mask = self.layout.unflatten((~self.layout.mask(self.logits)).astype(self.layout.dtype))
        for gaussian in self.full_rank:
            entries = mask[gaussian.scale_tril]
            mask[gaussian.scale_tril] = entries.at[: -mask[gaussian.loc].size].set(0)
        return self.layout.flatten(mask) > 0


def _unit_stretch(u: jax.Array, size: int) -> jax.Array:
    """A lower-triangular matrix near I, from its strict lower triangle and then its diagonal."""
    index = np.zeros((size, size), int)
    index[np.tril_indices(size, -1)] = 1 + np.arange(len(u) - size)
    index[np.diag_indices(size)] = 1 + np.arange(len(u) - size, len(u))
    return jnp.concatenate(
        [jnp.zeros(1, u.dtype), u[:-size], jnp.exp(u[-size:] * _LOG_SCALE_UNIT)]
    )[index]
