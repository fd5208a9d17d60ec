"""The integrator's steps as a compiled loop, for long paths through a cheap density.

There, the host's own work on a step takes several times as long as the gradient.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.chains.integrator import Flight, State, step
from numpyro_yoaso.chains.metric import Metric
from numpyro_yoaso.density.gradients import LANES, Flat
from numpyro_yoaso.laplace.target import Point, Target
from numpyro_yoaso.laplace.transport import Transport

_COSTLIEST = 80_000  # nanoseconds for a gradient
_COARSEST = 0.01  # nats between two energies that the device can tell apart
_IDLE_LANES = 4  # at which the loop goes back to the host for new paths


def can_compile(target: Target, state: State) -> bool:
    """XLA is no faster than the host at a sparse map."""
    gradients, host_map, share = target
    is_cheap = gradients.lanes == LANES and gradients.cost < _COSTLIEST
    is_fine = np.spacing(gradients.dtype.type(abs(state.potential))) < _COARSEST
    return bool(is_cheap and is_fine and not (share or (host_map and host_map.transport.rows.size)))


def _target(flat: Flat, tail: jax.Array, transport: Transport | None, position: jax.Array) -> Point:
    push = transport.__call__ if transport else lambda noise: (noise, jnp.zeros(LANES))
    (latents, volume), pull = jax.vjp(push, position)
    terms, grads = flat(jnp.hstack([latents, jnp.tile(tail, (LANES, 1))]))
    (grads,) = pull((grads[:, : latents.shape[1]], jnp.ones_like(volume)))
    return Point(position, latents, -terms.sum(1) - volume, grads)


def _fly(given: tuple[Callable, Metric], start: Flight) -> tuple[Flight, jax.Array]:
    """With the lanes whose next step has a density but no gradient, and so was not taken."""
    count = start.is_on.sum()

    def goes_on(carry: tuple[Flight, jax.Array]) -> jax.Array:
        now, is_stuck = carry
        return (count - now.is_on.sum() < jnp.minimum(count, _IDLE_LANES)) & ~is_stuck.any()

    def take(carry: tuple[Flight, jax.Array]) -> tuple[Flight, jax.Array]:
        new = step(*given, now := carry[0])
        is_stuck = now.is_on & jnp.isfinite(new.potential) & jnp.isnan(new.energy)
        moves = now.is_on & ~is_stuck
        return jax.tree.map(lambda a, b: jnp.where(moves, a.T, b.T).T, new, now), is_stuck

    return jax.lax.while_loop(goes_on, take, (start, jnp.zeros(LANES, bool)))


def compiled_steps(target: Target, metric: Metric) -> Callable[[Flight], Flight]:
    gradients, dtype = target.gradients, target.gradients.dtype
    transport = target.map.transport if target.map else None
    in_jax = jax.tree_util.Partial(_target, gradients.flat, gradients.tail, transport)
    given = jax.device_put((in_jax, metric.padded()))

    @functools.cache
    def program(*shapes: tuple[int, ...]) -> Callable:
        like = Flight(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
        return gradients.call.ahead(_fly, given, like)

    def advance(now: Flight) -> Flight:
        count = len(now.left)
        full = Flight(*(np.zeros((LANES, *rows.shape[1:]), dtype) for rows in now))
        for padded, rows in zip(full, now, strict=True):
            padded[:count] = rows
        found, is_stuck = program(*map(np.shape, full))(full)
        now = Flight(*(np.array(rows)[:count] for rows in found))
        if len(stuck := np.flatnonzero(np.asarray(is_stuck))):
            mended = step(target, metric, Flight(*(rows[stuck] for rows in now)))
            for rows, own in zip(now, mended, strict=True):
                rows[stuck] = own
        return now

    return advance
