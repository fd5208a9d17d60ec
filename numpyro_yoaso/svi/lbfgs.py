"""L-BFGS for badly scaled problems in float32.

It departs from Optax's in three ways that such problems need: the initial matrix is a learned
diagonal (Gilbert and Lemarechal, 1989), slopes decide where rounding hides the change in the loss
(Hager and Zhang, 2005), and the function is called in one place, so it is compiled once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from numpyro_yoaso.core.layout import select

_QUIET_ITERATIONS = 8
_QUIET_GAIN = 1e-3  # nats
_MAX_BACKTRACKS = 12


class Memory(NamedTuple):
    steps: jax.Array
    changes: jax.Array  # of the gradient, over each step
    diagonal: jax.Array  # of the inverse Hessian


class Search(NamedTuple):
    point: jax.Array
    value: jax.Array
    grad: jax.Array
    extra: Any
    step: jax.Array  # to be tried next
    memory: Memory
    evaluations: jax.Array
    backtracks: jax.Array | int
    quiet: jax.Array


def _remember(memory: Memory, s: jax.Array, y: jax.Array, is_first: jax.Array) -> Memory:
    # Pairs can be scaled freely, and s.y = 1 keeps their products within float32.
    scale = jax.lax.rsqrt(s @ y)
    s, y, d = s * scale, y * scale, memory.diagonal
    d = d / (y @ (d * y))
    d = 1 / ((1 - 0.99 * (s**2 / d) / (s @ (s / d))) / d + y**2)
    learned = Memory(
        jnp.concatenate([memory.steps[1:], s[None]]),
        jnp.concatenate([memory.changes[1:], y[None]]),
        d,
    )
    # Where the loss is not convex along the step, a longer one is in order.
    bolder = Memory(0 * memory.steps, 0 * memory.changes, 4 * memory.diagonal)
    return select(jnp.all(jnp.isfinite(d) & (d > 0)), learned, select(is_first, memory, bolder))


def _direction(memory: Memory, grad: jax.Array) -> jax.Array:
    """The two-loop recursion, as two triangular solves."""
    steps, changes, diagonal = memory
    products = steps @ changes.T
    alpha = solve_triangular(products, steps @ grad, unit_diagonal=True)
    r = diagonal * (grad - alpha @ changes)
    weights = solve_triangular(products, alpha - changes @ r, trans=1, unit_diagonal=True)
    return -(r + weights @ steps)


def minimize(
    evaluate: Callable[[jax.Array, Any], tuple[jax.Array, jax.Array, Any]],
    start: jax.Array,
    extra: Any,
    max_evaluations: ArrayLike,
    free: jax.Array,
) -> Search:
    """Minimize over the `free` entries. `evaluate(point, extra)` gives value, gradient and extra.

    With one evaluation, this only measures the function at `start`.
    """

    def unfinished(search: Search) -> jax.Array:
        going = (search.backtracks < _MAX_BACKTRACKS) & (search.quiet < _QUIET_ITERATIONS)
        return going & (search.evaluations < max_evaluations)

    def iterate(old: Search) -> Search:
        point = old.point + old.step
        value, grad, extra = evaluate(point, old.extra)
        grad = jnp.where(free, grad, 0)
        slope, new_slope, rise = old.grad @ old.step, grad @ old.step, value - old.value
        rounding = 16 * jnp.finfo(value.dtype).eps * jnp.abs(old.value)
        descends = (rise <= 1e-4 * slope - rounding) | (
            (rise <= rounding) & (new_slope <= -0.8 * slope)
        )
        is_first = ~jnp.isfinite(old.value)
        accepted = jnp.isfinite(value) & jnp.isfinite(grad).all() & (descends | is_first)

        memory = _remember(old.memory, old.step, grad - old.grad, is_first)
        step = _direction(memory, grad)
        # No entry may much more than double its distance from the start.
        step /= jnp.max(jnp.abs(step) / (2 + jnp.abs(point)), initial=1)
        quiet = jnp.where(is_first | (slope + new_slope < -2 * _QUIET_GAIN), 0, old.quiet + 1)
        moved = Search(point, value, grad, extra, step, memory, old.evaluations + 1, 0, quiet)

        parabola = jnp.nan_to_num(-slope / (2 * (rise - slope)))
        shorter = old._replace(
            extra=extra,
            step=jnp.clip(parabola, 0.1, 0.5) * old.step,
            evaluations=old.evaluations + 1,
            backtracks=old.backtracks + 1,
        )
        return select(accepted, moved, shorter)

    zeros, zero = jnp.zeros_like(start), jnp.zeros((), jnp.int32)
    rows = jnp.zeros((20 if start.size <= 50_000 else 5, start.size), start.dtype)
    value = jnp.full((), jnp.inf, start.dtype)
    first = Search(
        start, value, zeros, extra, zeros, Memory(rows, rows, zeros + 1), zero, zero, zero
    )
    return jax.lax.while_loop(unfinished, iterate, first)
