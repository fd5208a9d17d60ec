"""Proof, from a traced program's structure, that its rows do not interact.

A plate's word is not enough, and neither is a trial: rows may interact only for rare values.
Whatever operation is not known to keep rows apart counts as mixing them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from numpyro_yoaso.core.compat import scan_parts
from numpyro_yoaso.core.jaxprs import ELEMENTWISE, called_jaxpr, shape_of


class Rows(NamedTuple):
    """Each slice along `axis` depends on the same row of the inputs alone.

    With `lag` it may depend on the row before too. Inside a scan over the rows, `axis` is None.
    """

    axis: int | None
    lag: bool = False


# A value may also be None if it does not depend on the inputs, or one of these.
MIXED = "mixed"
_RANGE, _COUNTER = "the numbers from 0", "that of a scan's step"
State = Rows | str | None

_ALONG_AN_AXIS = "concatenate", "split", "sort", "cumsum", "cumprod", "cummax", "cumlogsumexp"


def follow_rows(jaxpr: Jaxpr, inputs: Sequence[State]) -> list[State]:
    """How each output depends on the rows of the inputs."""
    states: dict[Any, State] = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> State:
        return None if isinstance(atom, Literal) else states.get(atom)

    for equation in jaxpr.eqns:
        found = [*map(read, equation.invars)]
        if called := called_jaxpr(equation):
            outputs = follow_rows(called, found)
        elif equation.primitive.name == "scan":
            outputs = _through_scan(equation, found)
        else:
            outputs = [_through(equation, found)] * len(equation.outvars)
        states.update(zip(equation.outvars, outputs, strict=True))
    return [*map(read, jaxpr.outvars)]


def depends(state: State) -> bool:
    return state == MIXED or isinstance(state, Rows)


def _join(states: Sequence[State]) -> State:
    rows = [state for state in states if isinstance(state, Rows)]
    if MIXED in states or len({state.axis for state in rows}) > 1:
        return MIXED
    return Rows(rows[0].axis, any(state.lag for state in rows)) if rows else None


def _through(equation: JaxprEqn, states: list[State]) -> State:
    name = equation.primitive.name
    if not any(map(depends, states)):
        if name == "iota" and len(equation.params["shape"]) == 1:
            return _RANGE
        return states[0] if name in ("convert_element_type", "stage") else None

    moved: list[State] = []
    for i, state in enumerate(states):
        if not isinstance(state, Rows) or state.axis is None:
            moved.append(state)
        elif name == "dynamic_slice" and not i and states[1 + state.axis] == _COUNTER:
            is_one_row = equation.params["slice_sizes"][state.axis] == 1
            moved.append(Rows(None, state.lag) if is_one_row else MIXED)
        else:
            axis = axis_after(equation, i, state.axis)
            moved.append(MIXED if axis is None else Rows(axis, state.lag))
    return _join(moved)


def axis_after(equation: JaxprEqn, operand: int, axis: int) -> int | None:
    """Where an operand's axis ends up, if each of its slices stays apart."""
    name, params = equation.primitive.name, equation.params
    old, new = shape_of(equation.invars[operand]), shape_of(equation.outvars[0])
    is_same = len(old) == len(new) and old[axis] == new[axis]
    if name in ELEMENTWISE:
        return axis if is_same else None
    if name == "broadcast_in_dim":
        return params["broadcast_dimensions"][axis]
    if name == "transpose":
        return params["permutation"].index(axis)
    if name == "reshape" and params["dimensions"] is None:
        before = math.prod(old[:axis]), old[axis]
        return next((i for i, n in enumerate(new) if (math.prod(new[:i]), n) == before), None)
    if name in ("squeeze", "unstack", "argmax", "argmin") or name.startswith("reduce_"):
        gone = params.get("axes", params.get("dimensions", [params.get("axis")]))
        return None if axis in gone or None in gone else axis - sum(a < axis for a in gone)
    if name == "stack":
        return axis + (params["axis"] <= axis)
    if name in _ALONG_AN_AXIS:
        return None if axis == params.get("dimension", params.get("axis")) else axis
    if name == "rev":
        return None if axis in params["dimensions"] else axis
    if name == "pad":
        return None if any(params["padding_config"][axis]) else axis
    if name in ("slice", "dynamic_slice"):
        return axis if is_same and not operand else None
    if name in ("cholesky", "triangular_solve"):
        is_free = operand == 1 and axis == len(old) - (1 if params["left_side"] else 2)
        return axis if axis < len(old) - 2 or is_free else None
    if name == "dot_general":
        return _axis_after_dot(equation, operand, axis)
    return _axis_after_gather(equation, operand, axis) if name == "gather" else None


def _axis_after_dot(equation: JaxprEqn, operand: int, axis: int) -> int | None:
    summed, batch = equation.params["dimension_numbers"]
    if axis in batch[operand]:
        return list(batch[operand]).index(axis)
    free = [
        (side, a)
        for side, value in enumerate(equation.invars)
        for a in range(len(shape_of(value)))
        if a not in (*summed[side], *batch[side])
    ]
    return len(batch[0]) + free.index((operand, axis)) if (operand, axis) in free else None


def _axis_after_gather(equation: JaxprEqn, operand: int, axis: int) -> int | None:
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    rank = len(shape_of(equation.outvars[0]))
    batch = [a for a in range(rank) if a not in numbers.offset_dims]
    if operand:
        return batch[axis] if axis < len(batch) else None
    if axis in numbers.operand_batching_dims:
        return batch[numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    if axis in gone or sizes[axis] != shape_of(equation.invars[0])[axis]:
        return None
    return numbers.offset_dims[axis - sum(a < axis for a in gone)]


def _through_scan(equation: JaxprEqn, states: list[State]) -> list[State]:
    body = equation.params["jaxpr"]
    if any(isinstance(state, Rows) and state.axis is None for state in states):
        return [_join(states)] * len(equation.outvars)
    constants, first, xs = scan_parts(equation, [None if s == _COUNTER else s for s in states])
    xs = [Rows(x.axis - 1 if x.axis else None, x.lag) if isinstance(x, Rows) else x for x in xs]
    xs = [_COUNTER if x == _RANGE else x for x in xs]
    carry = [_join([state]) for state in first]
    while True:
        outputs = follow_rows(body, [*constants, *carry, *xs])
        grown = [_join([a, _a_step_later(b)]) for a, b in zip(carry, outputs, strict=False)]
        if grown == carry:
            break
        carry = grown

    def stacked(state: State) -> State:
        if not isinstance(state, Rows):
            return _join([state])
        if state.axis is None:
            return MIXED if equation.params["reverse"] else Rows(0, state.lag)
        return Rows(state.axis + 1, state.lag)

    last = [MIXED if isinstance(state, Rows) and state.axis is None else state for state in carry]
    return [*last, *map(stacked, outputs[len(carry) :])]


def _a_step_later(state: State) -> State:
    if isinstance(state, Rows) and state.axis is None:
        return MIXED if state.lag else Rows(None, lag=True)
    return state
