"""Warm-ups: L-BFGS on a few fixed draws finds the posterior's place and scale, where it can."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_yoaso.core import keys
from numpyro_yoaso.core.compat import is_transforming
from numpyro_yoaso.core.layout import select
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.svi.estimate import Estimate, FixedDraws, Request, estimate
from numpyro_yoaso.svi.objective import Optimizer
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.tuner import Tuner

FRESH_DRAWS = 32
_MAX_EVALUATIONS = 500
_SHRINKAGES = (1.0, 0.3, 0.1, 0.03, 0.01)


def warm_up(
    call: Compiler, method: str, fixed: FixedDraws, tuner: Optimizer, state: State
) -> State:
    """Move a fresh state by a `Plan`'s method."""
    # Under `grad`, the start counts as given.
    fixed = jax.lax.stop_gradient(fixed) if is_transforming() else fixed
    if method == "shrink":
        return call(_shrink_start, fixed, tuner, state)

    def visit(origin: jax.Array, minimizes: ArrayLike) -> tuple[jax.Array, Estimate]:
        request = call(_request, tuner, state, origin, minimizes)
        found = call(estimate, fixed, request, state.mutable_state)
        return found.point, found

    # Measure, minimize and measure again, so that the model is compiled once.
    tasks, x, found = np.array([False, True, False]), state.anchor, []
    if is_transforming():
        stacked = jax.lax.scan(visit, jax.lax.stop_gradient(x), tasks)[1]
        found = [jax.tree.map(lambda rows, i=i: rows[i], stacked) for i in range(3)]
    else:
        for task in tasks:
            x, each = visit(x, task)
            found.append(each)
    return call(_keep_if_better, tuner, state, *found)


def _request(tuner: Tuner, state: State, origin: jax.Array, minimizes: jax.Array) -> Request:
    zeros = jnp.zeros_like(origin)
    # Under vmap a `cond` runs both branches, so a state that has begun must cost nothing here.
    limit = (state.step == 0) * jnp.where(minimizes, _MAX_EVALUATIONS, 1)
    return Request(
        origin=origin,
        factor=tuner.preconditioner.from_scales(zeros + 1),
        seed=keys.reseed(state.point_seed[::-1], minimizes),
        num_draws=jnp.where(minimizes, keys.MIRRORED_DRAWS, FRESH_DRAWS).astype(jnp.int32),
        max_evaluations=limit.astype(jnp.int32),
        displacement=zeros,
        true_gradient=zeros,
        is_corrected=jnp.zeros((), bool),
        is_measuring=~minimizes,
    )


def _keep_if_better(
    tuner: Tuner, state: State, before: Estimate, optimum: Estimate, after: Estimate
) -> State:
    """Fixed draws can be overfitted, so fresh ones decide."""
    x = optimum.point
    optim_state = tuner.init(x, jnp.sqrt(optimum.inverse_curvature))
    warm = state._replace(optim_state=optim_state, anchor=x, average=x)
    return select(after.loss < before.loss, warm, state)


def _shrink_start(fixed: FixedDraws, tuner: Tuner, state: State) -> State:
    """Scale a fresh state's locations down, for as long as that gains a nat for each.

    A wide layer multiplies NumPyro's start of -2 to 2, and steps of a posterior sd are slow to
    undo it. A smaller gain is left alone, since at zero a network has no gradient.
    """
    x, geometry = state.anchor, tuner.geometry
    is_location = geometry.layout.mask(geometry.locations)
    on_a_draw = state.mutable_state, state.point_seed, state.step, jnp.zeros((), x.dtype)
    factors = jnp.array(_SHRINKAGES, x.dtype)
    losses = jax.lax.map(
        lambda by: fixed.draw(jnp.where(is_location, by * x, x), *on_a_draw).loss, factors
    )
    costs = jnp.nan_to_num(losses, nan=jnp.inf) + is_location.sum() * jnp.arange(len(factors))
    x = jnp.where(is_location, factors[jnp.argmin(costs)] * x, x)
    moved = state._replace(optim_state=tuner.place(state.optim_state, x), anchor=x, average=x)
    return select(state.step == 0, moved, state)
