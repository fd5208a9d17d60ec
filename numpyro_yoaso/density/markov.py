"""Sums over a Markov chain, in time linear in its length.

`steps` holds log densities with the axes (time, previous state, state, *chains). At the first time
they must not depend on the previous state. Independent rows are chains of one step.
"""

import jax
import jax.numpy as jnp
from jax.nn import logsumexp

# Stands for log 0, so that a term can be taken out of a sum again.
IMPOSSIBLE = -1e4
_Pair = tuple[jax.Array, jax.Array]


def possible(log_densities: jax.Array) -> jax.Array:
    return jnp.where(jnp.isneginf(log_densities), IMPOSSIBLE, log_densities)


def _messages(steps: jax.Array, reverse: bool) -> tuple[jax.Array, jax.Array]:
    """The normalized log message that arrives at each step, and what each adds to the total."""

    def advance(message: jax.Array, step: jax.Array) -> tuple[jax.Array, _Pair]:
        new = logsumexp(message[:, None] + step, 0)
        return new - (added := logsumexp(new, 0)), (message, added)

    even = jnp.full_like(steps[0, :, 0], -jnp.log(steps.shape[1]))
    return jax.lax.scan(advance, even, steps, reverse=reverse)[1]


def log_total(steps: jax.Array) -> jax.Array:
    """Terms, one for each time and chain, of the log of the sum over all paths."""
    return _messages(steps, reverse=False)[1]


def _with_future(steps: jax.Array) -> jax.Array:
    return steps + _messages(steps.swapaxes(1, 2), reverse=True)[0][:, None]


def pick(log_probs: jax.Array, level: jax.Array | None) -> jax.Array:
    """Categories along the first axis, by the inverse CDF. Without a level, the likeliest."""
    if level is None:
        return log_probs.argmax(0)
    below = jax.lax.associative_scan(jnp.add, jnp.exp(jax.lax.stop_gradient(log_probs)))
    return jnp.sum(below < jnp.maximum(level, 1e-30) * below[-1], 0)


def draw_path(steps: jax.Array, levels: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """A path by `pick`, and the log probability of each of its steps."""

    def advance(
        previous: jax.Array, step: tuple[jax.Array, jax.Array | None]
    ) -> tuple[jax.Array, _Pair]:
        row = jnp.take_along_axis(step[0], previous[None, None], 0)[0]
        state = pick(row, step[1]).astype(previous.dtype)
        return state, (state, jnp.take_along_axis(row, state[None], 0)[0])

    log_probs = jax.nn.log_softmax(_with_future(steps), 2)
    return jax.lax.scan(advance, jnp.zeros(steps.shape[3:], int), (log_probs, levels))[1]


def left_out(steps: jax.Array, term: jax.Array) -> jax.Array:
    """The log density of each time's `term`, which is a part of `steps`, given everything else."""
    joint = _messages(steps, reverse=False)[0][:, :, None] + _with_future(steps)
    return logsumexp(joint, (1, 2)) - logsumexp(joint - term, (1, 2))
