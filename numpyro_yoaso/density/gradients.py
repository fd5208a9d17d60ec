"""The one compiled derivative of a model: its log density and gradient at a batch of points."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_yoaso.core.chunks import block_sums, in_batches, in_lanes, total
from numpyro_yoaso.core.errors import check_deadline
from numpyro_yoaso.core.jaxprs import has_own_derivatives
from numpyro_yoaso.core.layout import Packing, floats
from numpyro_yoaso.core.staging import Compiler, Staged, replicate, stage
from numpyro_yoaso.density.joint import Joint

# Points that are worked at once. On tall data that turns matrix-vector products into matrix ones.
LANES = 16
_CACHED_VALUES = 2**19  # Larger arrays are bound by the speed of memory.
_NUDGE, _MOST_MISSING = 0.01, 16  # on the unconstrained scale; entries of a gradient
A_CALL = 80_000  # nanoseconds that the host spends on a batch


class OverLimit(Exception):
    """A task has had its share of gradients."""


class Flat(NamedTuple):
    """A joint density as a function of one vector. `held` has the inputs that are not in it."""

    joint: Joint
    held: Mapping[str, ArrayLike]
    packing: Packing

    def _terms(self, point: jax.Array) -> jax.Array:
        return block_sums(self.joint.terms({**self.held, **self.packing.split(point)}))

    def __call__(self, points: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each row, terms that sum to its log density, and its gradient.

        It takes the best kind of derivative and of batching that the model allows.
        """
        try:
            # With the lanes last, XLA works on all of them with each instruction.
            terms, grads = _backward(in_lanes(self._terms, axis=1), points.T)
            return terms.T, grads.T
        except NotImplementedError, ValueError:
            pass
        try:
            return jax.lax.map(functools.partial(_backward, self._terms), points)
        except NotImplementedError, ValueError:
            return in_lanes(functools.partial(_forward, self._terms))(points)


def _backward(terms: Callable, point: jax.Array) -> tuple[jax.Array, jax.Array]:
    found, pull = jax.vjp(terms, point)
    return found, pull(jnp.ones_like(found))[0]


def _forward(terms: Callable, point: jax.Array) -> tuple[jax.Array, jax.Array]:
    found, slopes = in_lanes(lambda v: jax.jvp(terms, [point], [v]))(jnp.eye(len(point)))
    return found[0], slopes.sum(1)


def _side_by_side(flat: Flat | Staged, points: jax.Array) -> jax.Array:
    return replicate(jnp.concatenate(flat(points), 1), flat)


class Gradients:
    """A flat density for the host.

    Attributes:
        flat: The same in JAX, for a batch of points with `tail` after each.
        size: The length of a point.
        lanes: How many points a call of the compiled program takes.
        cost: About how many nanoseconds a gradient takes, going by the trace.
        largest: How many values the largest array of a call holds.
        count: How many gradients were taken.
        deadline: If set, a call after that `time.monotonic()` raises `OutOfTime`.
        limit: A call after that many gradients raises `OverLimit`.
    """

    def __init__(self, call: Compiler, flat: Flat) -> None:
        flat = flat._replace(joint=flat.joint.only())
        program, width, self.lanes = flat.joint.density.program, flat.joint.width, LANES
        # A design matrix takes longer to read than any of the arrays that come from it.
        if max(map(np.size, program.constants), default=0) <= 8 * width:
            self.lanes = 2 ** int(np.log2(np.clip(_CACHED_VALUES / width, 1, LANES)))
        self.size, self.count, self.largest = flat.packing.size, 0, width * self.lanes
        self.cost = 3 * flat.joint.cost(self.lanes) + A_CALL / self.lanes
        points = floats(self.lanes, self.size)
        self.dtype, self.tail = points.dtype, np.zeros(0)
        # A derivative rule of the user's own is no part of the trace until it has been used.
        self.flat = stage(flat.__call__, points) if has_own_derivatives(program.jaxpr) else flat
        self.call, self._program = call, call.ahead(_side_by_side, self.flat, points)
        self.deadline: float | None = None
        self.limit = np.inf

    def until(self, deadline: float | None) -> Gradients:
        timed = copy.copy(self)
        timed.deadline = deadline
        return timed

    def holding(self, tail: np.ndarray) -> Gradients:
        """As a function of the first entries alone."""
        held = copy.copy(self)
        held.size, held.tail = self.size - len(tail), tail
        held.deadline = None
        return held

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density at each row, in float64, and its gradient.

        Where only the gradient is NaN, as from the root of an underflow, differences stand in.
        """
        densities, grads = self._exact(points)
        if not np.isnan(grads.sum()):
            return densities, grads
        is_missing = np.isnan(grads) & np.isfinite(densities)[:, None]
        rows, entries = np.nonzero(is_missing & (is_missing.sum(1, keepdims=True) <= _MOST_MISSING))
        if len(rows):
            nudges = _NUDGE * (np.arange(self.size) == entries[:, None])
            there, back = np.split(
                self._exact(np.vstack([points[rows] + nudges, points[rows] - nudges]))[0], 2
            )
            (grads := grads.copy())[rows, entries] = (there - back) / (2 * _NUDGE)
        return densities, grads

    def _exact(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        check_deadline(self.deadline)
        if self.count > self.limit:
            raise OverLimit
        self.count += len(points)
        if len(self.tail):
            points = np.hstack([points, np.broadcast_to(self.tail, (len(points), len(self.tail)))])
        points = np.asarray(points, self.dtype, order="C")
        if len(points) == self.lanes:
            found = np.asarray(self._program(points))
        else:
            found = np.concatenate([*in_batches(self._program, self.lanes, points)])
        start = found.shape[1] - points.shape[1]
        return total(found[:, :start]), found[:, start : start + self.size]
