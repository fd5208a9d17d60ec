"""The optimizer that needs no learning rate."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from numpyro_yoaso.core import keys
from numpyro_yoaso.svi.averaging import polynomial_average
from numpyro_yoaso.svi.geometry import Geometry
from numpyro_yoaso.svi.objective import Evaluation, Optimizer, Probe, parts
from numpyro_yoaso.svi.preconditioner import Factor, Preconditioner

_RATE = 0.2
_AVERAGE_POWER = 2
_PROBE_LENGTH = 0.1  # in posterior standard deviations, roughly
_VISITS_PROBED_IN_FULL, _LEAST_PROBED = 200, 1 / 8  # a share of the steps
_MEMORY = 50  # steps
_COLD_SCALE = 0.03
_MAX_GRADIENT = 1e12  # whitened; its square must fit float32


class TunerState(NamedTuple):
    position: jax.Array
    factor: Factor
    last_gradient: jax.Array  # whitened
    last_step: jax.Array
    momentum: jax.Array
    noise: jax.Array  # the whitened gradient's variance
    visits: jax.Array  # how many steps had a gradient for each entry
    steps: jax.Array
    probes: jax.Array
    agreement: jax.Array  # the mean cosine between each gradient and the momentum before it
    settled: jax.Array  # steps taken without clear progress
    clock: jax.Array  # the same, with a shortened step counted in part

    @property
    def share(self) -> jax.Array:
        """The share of steps that touch each entry: below 1 for subsampled local parameters."""
        return (self.visits + 1) / (self.steps + 1)


@parts()
@dataclasses.dataclass(frozen=True)
class Tuner(Optimizer):
    """Takes Newton-like steps `-rate Q'Q g`, damped where the gradient is noisy.

    Whitening makes one rate right for every model: it is a fraction of the way to the optimum.
    The rate decays, and the average lengthens, only while successive gradients disagree.
    """

    preconditioner: Preconditioner
    adapts: bool  # whether the curvature is learned from probes
    decay_steps: int

    target_acceptance = 0.6
    least_shrinkage = 0.3  # the rate decays too, and together they would freeze slow directions
    learns_from_rejections = True  # or its statistics would see only the draws that agree
    may_travel = False

    @property
    def geometry(self) -> Geometry:
        return self.preconditioner.geometry

    @property
    def inertia(self) -> float:
        """Momentum, for the valleys that a diagonal leaves."""
        return 0.9 if self.preconditioner.has_diagonal_part else 0.0

    def _rate(self, clock: jax.Array) -> jax.Array:
        return _RATE * jax.lax.rsqrt(1 + clock / self.decay_steps)

    def init(self, x: jax.Array, scales: jax.Array | float = _COLD_SCALE) -> TunerState:
        zeros, zero = jnp.zeros_like(x), jnp.zeros((), x.dtype)
        factor = self.preconditioner.from_scales(zeros + scales)
        return TunerState(
            x, factor, zeros, zeros, zeros, zeros, zeros, zero, zero, zero, zero, zero
        )

    def average(
        self, state: TunerState, average: jax.Array, x: jax.Array, count: jax.Array
    ) -> jax.Array:
        return polynomial_average(
            average, x, jnp.minimum(count, 10 + state.settled), _AVERAGE_POWER
        )

    def probe(self, state: TunerState, seed: jax.Array) -> Probe | None:
        """A nearby point, whose gradient on the same draw gives a Hessian-vector product."""
        if not self.adapts or self.geometry.known.issuperset(self.geometry.layout.names):
            return None
        x, key = state.position, keys.point_key(seed, 0, "iid")
        flips = jax.random.bits(key, (x.size + 1,), jnp.uint32)
        signs = jnp.where(self.preconditioner.learned, 1 - 2 * (flips[1:] >> 31).astype(x.dtype), 0)
        share = jnp.maximum((_VISITS_PROBED_IN_FULL / state.visits.mean()) ** 2, _LEAST_PROBED)
        is_due = flips[0] / 2.0**32 <= share
        return Probe(
            x + _PROBE_LENGTH * self.preconditioner.color(state.factor, signs), signs, is_due
        )

    def learn(
        self, state: TunerState, probe: Probe, here: Evaluation, probed: jax.Array
    ) -> TunerState:
        """Update the curvature from `probed`, the gradient at the probe."""

        def learned(factor: Factor) -> Factor:
            response = (
                self.preconditioner.whiten(factor, (probed - here.grad) * state.share)
                / _PROBE_LENGTH
            )
            rate = 0.01 + 0.3 / (1 + state.settled * state.share / 20)
            seen = self.preconditioner.learned & (here.grad != 0)
            factor = self.preconditioner.update(factor, probe.signs, response, rate, seen)
            longest = self.geometry.longest_units(
                state.position, self.preconditioner.has_diagonal_part
            )
            return factor._replace(diagonal=jnp.minimum(factor.diagonal, longest))

        factor = jax.lax.cond(probe.is_due & here.is_finite, learned, lambda f: f, state.factor)
        return state._replace(factor=factor, probes=state.probes + probe.is_due)

    def num_probes(self, state: TunerState) -> int:
        return int(state.probes)

    def advance(
        self, state: TunerState, here: Evaluation, gain: jax.Array
    ) -> tuple[TunerState, jax.Array]:
        geometry, x, seen = self.geometry, state.position, here.grad != 0
        w = self.preconditioner.whiten(state.factor, geometry.pull(x, here.grad) * state.share)
        w = jnp.clip(w, -_MAX_GRADIENT, _MAX_GRADIENT)
        # The damping uses earlier draws only, so it cannot select this one.
        damping = jax.lax.rsqrt(jnp.maximum(state.noise, 1))
        # Minibatch noise adds up over a covariance's entries, so there it is damped in full.
        slowness = geometry.slowness() / (damping if geometry.is_subsampled else 1)
        rates = damping / (1 / self._rate(state.clock * state.share) + slowness)
        momentum = jnp.where(seen, w + self.inertia * (state.momentum - w), state.momentum)
        u = geometry.limit(-gain * rates * jnp.where(seen, momentum, w), state.last_step)

        # One wild draw must not freeze an entry, and a short memory would bias heavy tails.
        square = jnp.minimum((w - state.last_gradient) ** 2 / 2, 100 * (1 + state.noise))
        memory = jnp.minimum(state.visits, _MEMORY + state.settled * state.share / 8)
        weight = jnp.where(seen & (state.visits > 0), 1 / memory, 0)
        now, before = w * damping, jnp.where(seen, state.momentum * damping, 0)
        cosine = now @ before / (jnp.linalg.norm(now) * jnp.linalg.norm(before) + 1e-30)
        tick = jnp.where(state.agreement > 0.5 / max(x.size, 1) ** 0.5, 0.05, 1)
        advanced = TunerState(
            position=geometry.move(x, self.preconditioner.color(state.factor, u)),
            factor=state.factor,
            last_gradient=jnp.where(seen, w, state.last_gradient),
            last_step=jnp.where(seen, u, state.last_step),
            momentum=momentum,
            noise=state.noise + weight * (square - state.noise),
            visits=state.visits + seen,
            steps=state.steps + 1,
            probes=state.probes,
            agreement=state.agreement + (cosine - state.agreement) / _MEMORY,
            settled=state.settled + tick,
            clock=state.clock + tick * gain,
        )
        return advanced, self._rate(state.clock)
