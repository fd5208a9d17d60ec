"""The loss over a fixed set of draws: measured, or minimized by L-BFGS.

The warm-up, the choice among starts and the stopping test all use this one compiled program.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.core.compat import full_precision
from numpyro_yoaso.core.layout import MutableState, select
from numpyro_yoaso.core.staging import Staged, replicate
from numpyro_yoaso.svi import lbfgs
from numpyro_yoaso.svi.objective import Evaluation, parts
from numpyro_yoaso.svi.preconditioner import Array, Factor, Preconditioner
from numpyro_yoaso.svi.sweep import Sweep

_WILD_GRADIENT, _MOVES_IF_WILD = 1e13, 2


class Request(NamedTuple):
    """What to estimate. Displacements from `origin` are whitened by `factor`."""

    origin: Array
    factor: Factor
    seed: Array
    num_draws: jax.Array | np.int32
    max_evaluations: jax.Array | np.int32
    displacement: Array
    true_gradient: Array  # at the start, if known: corrects the error of the fixed draws
    is_corrected: jax.Array | np.bool_
    is_measuring: jax.Array | np.bool_  # and not searching, which needs one smooth function


class Estimate(NamedTuple):
    point: jax.Array
    displacement: jax.Array
    inverse_curvature: jax.Array
    evaluations: jax.Array  # of the mean over the draws
    loss: jax.Array  # this and the gradients are those at the start
    gradient: jax.Array
    whitened_gradient: jax.Array


class _Start(NamedTuple):
    origin: jax.Array
    moves: jax.Array
    loss: jax.Array
    gradient: jax.Array
    whitened_gradient: jax.Array


@parts("draw")
@dataclasses.dataclass(frozen=True)
class FixedDraws:
    """The loss on numbered draws, as from `Loss.stage_draw`, and its coordinates."""

    draw: Staged
    preconditioner: Preconditioner
    sweep: Sweep


def _mean_over_draws(
    draw_at: Staged, x: jax.Array, request: Request, mutable: MutableState
) -> Evaluation:
    """The mean over mirrored draws, leaving out those that are not finite when only measuring."""
    is_measuring = request.is_measuring

    def add(i: jax.Array, carry: tuple[Evaluation, jax.Array]) -> tuple[Evaluation, jax.Array]:
        mean, count = carry
        # A line search needs the loss's own gradient, and not the path derivative.
        draw = draw_at(x, mutable, request.seed, jnp.int32(i), is_measuring.astype(x.dtype))
        updated = jax.tree.map(lambda m, d: m + (d - m) / (count + 1), mean, draw)
        return select(draw.is_finite, (updated, count + 1), carry)

    zero = jnp.zeros((), x.dtype)
    mean, count = jax.lax.fori_loop(0, request.num_draws, add, (Evaluation(zero, 0 * x), zero))
    needed = jnp.where(is_measuring, 1, request.num_draws)
    return mean._replace(loss=jnp.where(count >= needed, mean.loss, jnp.inf))


@full_precision()
def estimate(fixed: FixedDraws, request: Request, mutable: MutableState) -> Estimate:
    preconditioner = fixed.preconditioner
    geometry = preconditioner.geometry

    def locate(origin: jax.Array, u: jax.Array) -> jax.Array:
        return geometry.move(origin, preconditioner.color(request.factor, u))

    def evaluate(u: jax.Array, start: _Start) -> tuple[jax.Array, jax.Array, _Start]:
        x, pull = jax.vjp(lambda u: locate(start.origin, u), u)
        mean = _mean_over_draws(fixed.draw, x, request, mutable)
        (grad,) = pull(mean.grad)
        # A random start can overflow, as with exp of an unscaled covariate. A warm-up moves it.
        may_move = ~jnp.isfinite(start.loss) & (request.max_evaluations > 1) & ~request.is_corrected
        is_wild = (jnp.abs(grad).max(initial=0) > _WILD_GRADIENT) & (start.moves < _MOVES_IF_WILD)
        moves = may_move & (is_wild | ~jnp.isfinite(mean.loss))
        loss = jnp.where(moves, jnp.inf, mean.loss)
        origin = jnp.where(moves, geometry.toward_zero(start.origin), start.origin)
        start = select(
            jnp.isfinite(start.loss),
            start,
            _Start(origin, start.moves + moves, loss, mean.grad, grad),
        )
        tilt = jnp.where(request.is_corrected, request.true_gradient - start.whitened_gradient, 0)
        return loss + tilt @ u, grad + tilt, start

    origin = jnp.asarray(request.origin)
    zeros = jnp.zeros_like(origin)
    start = _Start(origin, jnp.zeros((), int), jnp.full((), jnp.inf, zeros.dtype), zeros, zeros)
    search = lbfgs.minimize(
        evaluate,
        jnp.asarray(request.displacement),
        start,
        request.max_evaluations,
        geometry.pinned_by_few_draws(),
    )
    start = search.extra
    point = locate(jnp.where(jnp.isfinite(start.loss), start.origin, origin), search.point)
    found = Estimate(
        point,
        search.point,
        search.memory.diagonal,
        search.evaluations,
        start.loss,
        start.gradient,
        start.whitened_gradient,
    )
    return replicate(found, fixed)
