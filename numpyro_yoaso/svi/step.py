"""The one pure step: draws, gradient, acceptance, shrinkage, optimizer, averaging."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from numpyro_yoaso.core import keys
from numpyro_yoaso.core.compat import full_precision
from numpyro_yoaso.core.layout import MutableState, full, select
from numpyro_yoaso.core.results import Trace
from numpyro_yoaso.svi.acceptance import Acceptance
from numpyro_yoaso.svi.averaging import Trend
from numpyro_yoaso.svi.objective import Draws, Evaluation, Objective, Optimizer, parts
from numpyro_yoaso.svi.shrinkage import Shrinkage
from numpyro_yoaso.svi.state import State

_RETREAT = 0.3  # what is left of a step after each rejection
_FAILURES_BEFORE_RETREAT = 3
_COIN = 2**30  # an index that no particle has


@parts("optimizer", "acceptance")
@dataclasses.dataclass(frozen=True)
class Step:
    """The parts of a kernel.

    The optimizer's state holds the point where the next gradient is taken. Under the paired rule
    that point is a proposal, tested against `state.anchor` on the same draw.
    """

    draws: Draws
    optimizer: Optimizer
    acceptance: Acceptance
    shrinkage: Shrinkage
    average: bool
    leniency: float  # what the paired rule divides a rise by

    @property
    def is_paired(self) -> bool:
        return self.acceptance.rule == "paired"

    def start_at(self, x: jax.Array, mutable_state: MutableState, rng_key: jax.Array) -> State:
        return self.init(self.optimizer.init(x), mutable_state, rng_key)

    def init(self, optim_state: Any, mutable_state: MutableState, rng_key: jax.Array) -> State:
        x = self.optimizer.position(optim_state)
        zero = full((), 0, np.int32)
        watches_trend = self.optimizer.may_travel and (self.average or self.is_paired)
        return State(
            optim_state=optim_state,
            mutable_state=mutable_state,
            rng_key=rng_key,
            step=zero,
            point_seed=keys.seed_of(rng_key),
            anchor=x,
            average=x,
            num_finite=zero,
            failures_in_a_row=zero,
            acceptance=self.acceptance.init(x.dtype),
            trend=Trend.at(x) if watches_trend else None,
            shrinkage=self.shrinkage.init(x),
        )

    def evaluations(self, before: State, after: State) -> int:
        """How many draws of the loss the steps between two states evaluated."""
        points = (int(after.step) - int(before.step)) * (1 + self.is_paired)
        points += self.optimizer.num_probes(after.optim_state)
        return (points - self.optimizer.num_probes(before.optim_state)) * self.draws.num_particles

    @full_precision()
    def __call__(self, objective: Objective, state: State) -> tuple[State, tuple[jax.Array, Trace]]:
        optimizer, optim_state = self.optimizer, state.optim_state
        rng_key, draws = self.draws.keys(state)

        def evaluate(x: jax.Array) -> Evaluation:
            return objective(x, draws, state.mutable_state)

        x = optimizer.position(optim_state)
        probe = optimizer.probe(optim_state, keys.reseed(state.point_seed, ~state.step))
        if probe is None:
            here = evaluate(x)
        else:
            each = _evaluate_each(evaluate, jnp.stack([x, probe.point]), probe.is_due)
            here = jax.tree.map(lambda rows: rows[0], each)
            optim_state = optimizer.learn(optim_state, probe, *stop_gradient((here, each.grad[-1])))
        anchor_loss = evaluate(state.anchor).loss if self.is_paired else here.loss
        return self.decide(state._replace(optim_state=optim_state), rng_key, here, anchor_loss)

    def loss(self, objective: Objective, state: State) -> jax.Array:
        """That of the reported parameters, on the draws that the next step would use."""
        return objective(state.average, self.draws.keys(state)[1], state.mutable_state).loss

    def _leniency(self, state: State) -> jax.Array | float:
        # In a narrow valley most steps touch the walls, and rejecting them only slows travel.
        return self.leniency if state.trend is None else 1 + 19 * state.trend.descent

    def decide(
        self, state: State, rng_key: jax.Array, here: Evaluation, anchor_loss: jax.Array
    ) -> tuple[State, tuple[jax.Array, Trace]]:
        """The rest of a step, once the optimizer's point and the anchor have been evaluated."""
        optimizer, optim_state = self.optimizer, state.optim_state
        x = optimizer.position(optim_state)
        # Under `grad`, the decisions count as given.
        seen, anchor_loss = stop_gradient((here, anchor_loss))
        factor, gain = self.shrinkage.factor(state.shrinkage, seen), state.acceptance.gain
        factor = jnp.maximum(factor, optimizer.least_shrinkage)
        if self.shrinkage.form == "published":
            advanced, rate = optimizer.advance(
                optim_state, here._replace(grad=factor * here.grad), gain
            )
        else:
            advanced, rate = optimizer.advance(optim_state, here, gain * factor)
        proposal = optimizer.position(advanced)
        # An optimizer that may travel is the user's, and may mend a gradient, as zero_nans does.
        is_mended = optimizer.may_travel and _is_finite(advanced)
        finite = _is_finite((here.loss, proposal)) & (here.is_finite | is_mended)

        chance = self.acceptance.probability(
            state.acceptance, state.step, seen.loss, anchor_loss, self._leniency(state)
        )
        chance = stop_gradient(jnp.where(finite, chance, 0))
        coin = keys.point_key(keys.seed_of(rng_key), _COIN, "iid")
        accepted = jax.random.uniform(coin, dtype=chance.dtype) < chance
        # A NaN gradient under a finite loss is no sign that the step was too long.
        is_telling = finite | ~jnp.isfinite(here.loss)
        surplus = jnp.where(is_telling, chance - optimizer.target_acceptance, 0)

        failures = jnp.where(finite, 0, state.failures_in_a_row + 1)
        retreats = self.is_paired | (failures >= _FAILURES_BEFORE_RETREAT)
        nearer = jnp.where(retreats, state.anchor + _RETREAT * (x - state.anchor), x)
        optim_state = select(
            finite if optimizer.learns_from_rejections else accepted, advanced, optim_state
        )
        moments = self.shrinkage.update(state.shrinkage, jnp.nan_to_num(seen.grad))
        state = state._replace(
            optim_state=optimizer.place(optim_state, jnp.where(accepted, proposal, nearer)),
            mutable_state=select(finite, here.mutable_state, state.mutable_state),
            rng_key=rng_key,
            step=state.step + 1,
            anchor=jnp.where(accepted, x, state.anchor),
            num_finite=state.num_finite + finite,
            failures_in_a_row=failures,
            acceptance=self.acceptance.update(
                state.acceptance, accepted, seen.loss, anchor_loss, surplus
            ),
            shrinkage=select(finite, moments, state.shrinkage),
        )
        average, trend = select(
            finite, self._report(state, anchor_loss), (state.average, state.trend)
        )
        loss = jnp.where(finite, here.loss, jnp.nan)
        trace = Trace(accepted, chance, gain * rate, factor, ~finite)
        return state._replace(average=average, trend=trend), (loss, trace)

    def _report(self, state: State, loss: jax.Array) -> tuple[jax.Array, Trend | None]:
        """What `get_params` is to give after this step, and the iterates' trend."""
        iterate, count = self.optimizer.position(state.optim_state), state.num_finite
        if self.is_paired:
            # Only the first proposal is reported untested, so that one update has an effect.
            iterate, count = jnp.where(count > 1, state.anchor, iterate), count - 1
        if state.trend is not None:
            trend = state.trend.update(iterate, loss, count)
            return trend.estimate if self.average else iterate, trend
        if self.average:
            return self.optimizer.average(state.optim_state, state.average, iterate, count), None
        return iterate, None


def _is_finite(tree: object) -> jax.Array:
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return jnp.array([jnp.isfinite(leaf).all() for leaf in floats]).all()


def _evaluate_each(
    evaluate: Callable[[jax.Array], Evaluation], points: jax.Array, wants_last: jax.Array
) -> Evaluation:
    """Evaluate the points in a loop, which compiles the model only once."""
    evaluate = jax.jit(evaluate)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, points[0]))
    wanted = jnp.ones(len(points), bool).at[-1].set(wants_last)
    return jax.lax.map(
        lambda each: jax.lax.cond(each[0], evaluate, lambda _: nothing, each[1]), (wanted, points)
    )
