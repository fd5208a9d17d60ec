"""Natural gradients for a mean-field Gaussian over noise that a transport map has whitened."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.core.layout import Array, full, namespace
from numpyro_yoaso.core.results import Trace
from numpyro_yoaso.density.gradients import LANES
from numpyro_yoaso.laplace.curves import skew_derivatives, skewed
from numpyro_yoaso.svi.averaging import polynomial_average
from numpyro_yoaso.svi.objective import Evaluation, Optimizer, parts
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.step import Step

_RATE, _DECAY_STEPS, _AVERAGE_POWER = 0.4, 10, 2
# The Fisher information of a log scale is 2.
_LOG_SCALE_UNIT = 0.5**0.5
_ROOT_OF_TWO_PI = (2 * np.pi) ** 0.5


class NaturalState(NamedTuple):
    position: jax.Array  # the shifts, the log stretches and the skews
    noise: jax.Array  # the whitened gradient's mean square
    clock: jax.Array


@parts("is_free")
@dataclasses.dataclass(frozen=True)
class NaturalGradient(Optimizer):
    """`is_free` is 0 at the latents that the steps leave alone."""

    is_free: jax.Array

    target_acceptance = 0.6
    least_shrinkage = 0.3
    learns_from_rejections = True
    may_travel = False

    def init(self, x: jax.Array) -> NaturalState:
        return NaturalState(x, full(x.shape, 0, x.dtype), full((), 0, x.dtype))

    def average(
        self, state: NaturalState, average: jax.Array, x: jax.Array, count: jax.Array
    ) -> jax.Array:
        return polynomial_average(average, x, count, _AVERAGE_POWER)

    def advance(
        self, state: NaturalState, here: Evaluation, gain: jax.Array
    ) -> tuple[NaturalState, jax.Array]:
        unit = units_at(state.position, self.is_free)
        whitened = unit * here.grad
        rate = _RATE * jax.lax.rsqrt(1 + state.clock / _DECAY_STEPS)
        # The damping uses earlier draws only, so it cannot select these.
        step = jnp.clip(gain * rate * whitened * jax.lax.rsqrt(1 + state.noise), -0.5, 0.5)
        square = jnp.minimum(whitened**2, 100 * (1 + state.noise))
        noise = state.noise + (square - state.noise) / jnp.minimum(2 + state.clock, 30)
        return NaturalState(state.position - unit * step, noise, state.clock + gain), rate


def units_at(x: Array, is_free: Array) -> Array:
    """For each parameter, a change that costs half a nat. 0 unless its latent is free."""
    xp = namespace(x)
    return xp.concatenate([is_free * xp.exp(xp.split(x, 3)[1]), is_free * _LOG_SCALE_UNIT, is_free])


def draws_at(x: Array, noise: Array) -> Array:
    shift, log_stretch, skew = namespace(x).split(x, 3)
    return skewed(shift + namespace(x).exp(log_stretch) * noise, skew)[0]


def evaluations(x: Array, noise: Array, energies: Array, grads: Array) -> tuple[Array, Array]:
    """Each draw's loss and path-derivative gradient, from the target at `x`'s draws on `noise`."""
    xp = namespace(x)
    shift, log_stretch, skew = xp.split(x, 3)
    stretch = xp.exp(log_stretch)
    slope, of_skew, bend = skew_derivatives(shift + stretch * noise, skew)
    # The gradient of log q - log p in the draw, with q held still.
    residual = -grads - (noise / stretch + bend) / slope
    losses = energies - xp.sum(noise**2 / 2 + log_stretch + xp.log(slope * _ROOT_OF_TWO_PI), 1)
    inner = residual * slope
    found = xp.concatenate([inner, inner * stretch * noise, residual * of_skew], 1)
    return losses, _trust(losses)[:, None] * found


def _trust(losses: Array) -> Array:
    """1, or less for a draw whose loss is far above the others'.

    A rare draw from where the map extrapolates can cost thousands of nats, and would have the
    whole guide shrink away from it.
    """
    xp, excess = namespace(losses), losses - losses.min()
    usual = xp.expm1(xp.log1p(excess).mean())
    return 1 / xp.maximum(excess / (3 + 4 * usual), 1) ** 2


def num_draws(is_paired: bool) -> int:
    """In a step. Under the paired rule, half of the lanes go to the anchor."""
    return LANES // 2 if is_paired else LANES


class Proposal(NamedTuple):
    """The key to carry on, a step's noise in mirrored pairs, and where to evaluate it."""

    rng_key: jax.Array
    noise: jax.Array
    points: jax.Array


def propose(step: Step, state: State) -> Proposal:
    x = step.optimizer.position(state.optim_state)
    rng_key, keys = step.draws.keys(state)
    half = jax.vmap(lambda key: jax.random.normal(key, (x.size // 3,), x.dtype))(keys)
    noise = jnp.concatenate([half, -half])
    points = [x, state.anchor] if step.is_paired else [x]
    return Proposal(rng_key, noise, jnp.concatenate([draws_at(point, noise) for point in points]))


def conclude(
    step: Step, state: State, proposal: Proposal, energies: jax.Array, grads: jax.Array
) -> tuple[State, tuple[jax.Array, Trace]]:
    count, x = len(proposal.noise), step.optimizer.position(state.optim_state)
    losses, found = evaluations(x, proposal.noise, energies[:count], grads[:count])
    here = anchor = Evaluation(losses.mean(), found.mean(0))
    if step.is_paired:
        losses, _ = evaluations(state.anchor, proposal.noise, energies[count:], grads[count:])
        anchor = here._replace(loss=losses.mean())
    return step.decide(state, proposal.rng_key, here, anchor.loss)
