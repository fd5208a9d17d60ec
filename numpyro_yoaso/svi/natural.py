"""Natural gradients for a mean-field Gaussian over noise that a transport map has whitened."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from numpyro_yoaso.laplace.probe import LANES, Dynamics, Phase
from numpyro_yoaso.laplace.transport import skewed
from numpyro_yoaso.svi.averaging import polynomial_average
from numpyro_yoaso.svi.objective import Evaluation, Optimizer, parts
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.step import Step

_RATE, _DECAY_STEPS, _AVERAGE_POWER = 0.4, 10, 2
# The Fisher information of a log scale is 2.
_LOG_SCALE_UNIT = 0.5**0.5
_SKEW_UNIT = 1.0


class NaturalState(NamedTuple):
    position: jax.Array  # the shifts, the log stretches and the skews
    noise: jax.Array  # the whitened gradient's mean square
    clock: jax.Array


@parts("is_free")
@dataclasses.dataclass(frozen=True)
class NaturalGradient(Optimizer):
    """`is_free` is 0 at the hyperparameters.

    They are matched to their marginal density already, and the ELBO would only bias them.
    """

    is_free: Any

    target_acceptance = 0.6
    least_shrinkage = 0.3
    learns_from_rejections = True
    may_travel = False

    def init(self, x: jax.Array) -> NaturalState:
        return NaturalState(x, jnp.zeros_like(x), jnp.zeros((), x.dtype))

    def position(self, state: NaturalState) -> jax.Array:
        return state.position

    def place(self, state: NaturalState, x: jax.Array) -> NaturalState:
        return state._replace(position=x)

    def average(self, state: NaturalState, average: jax.Array, x: jax.Array, count: Any) -> Any:
        return polynomial_average(average, x, count, _AVERAGE_POWER)

    def advance(self, state: NaturalState, here: Evaluation, gain: jax.Array) -> tuple:
        unit = units_at(state.position, self.is_free)
        whitened = unit * here.grad
        rate = _RATE * jax.lax.rsqrt(1 + state.clock / _DECAY_STEPS)
        # The damping uses earlier draws only, so it cannot select these.
        step = jnp.clip(gain * rate * whitened * jax.lax.rsqrt(1 + state.noise), -0.5, 0.5)
        square = jnp.minimum(whitened**2, 100 * (1 + state.noise))
        noise = state.noise + (square - state.noise) / jnp.minimum(2 + state.clock, 30)
        return NaturalState(state.position - unit * step, noise, state.clock + gain), rate


def units_at(x: Any, is_free: Any, xp: Any = jnp) -> Any:
    """For each parameter, a change that costs half a nat. 0 unless its latent is free."""
    stretch = xp.exp(xp.split(x, 3)[1])
    return xp.concatenate([is_free * stretch, is_free * _LOG_SCALE_UNIT, is_free * _SKEW_UNIT])


def draws_at(x: jax.Array, noise: jax.Array) -> jax.Array:
    shift, log_stretch, skew = jnp.split(x[:, None], 3)
    return skewed(shift + jnp.exp(log_stretch) * noise, skew)[0]


def evaluations(x: jax.Array, noise: jax.Array, terms: jax.Array, grad: jax.Array) -> tuple:
    """Each lane's loss and path-derivative gradient, from the energy at `x`'s draws on `noise`."""
    shift, log_stretch, skew = jnp.split(x[:, None], 3)
    stretch = jnp.exp(log_stretch)
    plain = shift + stretch * noise
    skews = jnp.broadcast_to(skew, plain.shape)
    (_, volume), pull = jax.vjp(skewed, plain, skews)
    slope, bend = jnp.exp(volume), pull((jnp.zeros_like(grad), jnp.ones_like(grad)))[0]
    # The gradient of log q - log p in the draw, with q held still.
    residual = grad - (noise / stretch + bend) / slope
    inner, of_skew = pull((residual, jnp.zeros_like(grad)))
    log_q = -jnp.sum(noise**2 / 2 + log_stretch + volume + 0.5 * jnp.log(2 * jnp.pi), 0)
    losses = terms.sum(0) + log_q
    return losses, _trust(losses) * jnp.concatenate([inner, inner * stretch * noise, of_skew])


def _trust(losses: jax.Array) -> jax.Array:
    """1, or less for a draw whose loss is far above the others'.

    A rare draw from where the map extrapolates can cost thousands of nats, and would have the
    whole guide shrink away from it.
    """
    excess = losses - losses.min()
    usual = jnp.expm1(jnp.log1p(excess).mean())
    return 1 / jnp.maximum(excess / (3 + 4 * usual), 1) ** 2


def num_draws(is_paired: bool) -> int:
    """In a step. Under the paired rule, half of the lanes go to the anchor."""
    return LANES // 2 if is_paired else LANES


def propose(step: Step, state: State) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The key to carry on, a step's noise in mirrored pairs, and where to evaluate it."""
    x = step.optimizer.position(state.optim_state)
    rng_key, keys = step.draws.keys(state)
    half = jax.vmap(lambda key: jax.random.normal(key, (x.size // 3,), x.dtype), out_axes=1)(keys)
    noise = jnp.concatenate([half, -half], 1)
    points = [x, state.anchor] if step.is_paired else [x]
    return rng_key, noise, jnp.concatenate([draws_at(point, noise) for point in points], 1)


def conclude(step: Step, state: State, rng_key: jax.Array, noise: jax.Array, phase: Phase) -> tuple:
    def mean_at(x: jax.Array, lanes: slice) -> Evaluation:
        losses, grads = evaluations(x, noise, phase.terms[:, lanes], phase.grad[:, lanes])
        return Evaluation(losses.mean(), grads.mean(1))

    count = noise.shape[1]
    here = mean_at(step.optimizer.position(state.optim_state), slice(count))
    anchor = mean_at(state.anchor, slice(count, None)) if step.is_paired else here
    return step.decide(state, rng_key, here, anchor.loss)


def work_of(x: Any) -> float:
    """That of a usual fit's steps, apart from the model's."""
    return 100 * LANES * x.size


def take_step(step: Step, dynamics: Dynamics, state: State) -> tuple:
    """A step in three compiled parts, so that the model's part is the one that the chains use."""
    call, bare = dynamics.call, state._replace(transport=None)
    work = work_of(state.anchor)
    rng_key, noise, points = call(propose, step, bare, work=work)
    bare, outcome = call(conclude, step, bare, rng_key, noise, dynamics.at(points), work=work)
    return bare._replace(transport=state.transport), outcome
