"""Indices that JAX passes over without a word: it clamps a high one, and wraps a negative code."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.lax import GatherScatterMode

from numpyro_yoaso.core.compat import bind, scan_parts
from numpyro_yoaso.core.jaxprs import called_jaxpr, equations_in
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.density import SEED, Density

_INDEXING = "gather", "dynamic_slice", "scatter-add", "scatter"
# These move their first operand's entries about.
_MOVES = "broadcast_in_dim copy dynamic_slice gather reshape rev slice split squeeze transpose"


class _Coded(NamedTuple):
    """Integers, and for each the code in the model's arguments that it comes from, or else 0."""

    value: jax.Array
    code: jax.Array


Value = jax.Array | _Coded


def _plain(value: Value) -> jax.Array:
    return value.value if isinstance(value, _Coded) else value


def _code(value: Value) -> jax.Array:
    return value.code if isinstance(value, _Coded) else jnp.zeros(np.shape(value), jnp.int32)


def stray_index(
    call: Compiler, density: Density, codes: Sequence[np.ndarray]
) -> tuple[int, int] | None:
    """One that changes a log density, with the length of its axis.

    A negative one counts only if it is among `codes`. The model may compute others on purpose.
    """
    if not any(e.primitive.name in _INDEXING for e in equations_in(density.program.jaxpr)):
        return None
    suspects = [own for own in codes if own.min() < 0]

    def code_of(constant: jax.Array) -> np.ndarray | None:
        is_signed = suspects and jnp.issubdtype(constant.dtype, jnp.signedinteger)
        is_code = is_signed and any(np.isin(constant, own).all() for own in suspects)
        return np.asarray(constant, np.int32) if is_code else None

    part = density.only("log_prob")
    own = [*map(code_of, part.program.constants)]
    index, size = np.asarray(call(_last_stray, part, own, work=0)).tolist()
    return (index, size) if size and call(_strays_matter, part, own, work=0) else None


def _checked(
    density: Density, codes: list[jax.Array | None], spoils: bool
) -> tuple[list[Value], jax.Array]:
    pairs = zip(density.program.constants, codes, strict=True)
    constants = [value if code is None else _Coded(value, code) for value, code in pairs]
    # Not at 0, where a product would hide what is read.
    inputs = [jnp.full(like.shape or 1, 0.1).astype(like.dtype) for _, like in density.inputs]
    arrays = [*constants, *inputs, SEED]
    return _Checker(spoils).run(density.program.jaxpr, arrays, jnp.zeros(2, jnp.int32))


def _last_stray(density: Density, codes: list[jax.Array | None]) -> jax.Array:
    return _checked(density, codes, spoils=False)[1]


def _strays_matter(density: Density, codes: list[jax.Array | None]) -> jax.Array:
    """False if they only pad rows that are masked: what they read then changes no density."""
    plain, spoiled = (_checked(density, codes, spoils)[0] for spoils in (False, True))
    same = jax.tree.map(functools.partial(jnp.array_equal, equal_nan=True), plain, spoiled)
    return ~jnp.array(same).all()


class _Checker(NamedTuple):
    """Runs a program, and looks at its indices. If it `spoils`, a stray one reads a wrong value."""

    spoils: bool

    def run(
        self, jaxpr: Jaxpr, inputs: Sequence[Any], last: jax.Array
    ) -> tuple[list[Value], jax.Array]:
        """The outputs, and a stray index with its axis's length, or else `last`."""
        values = dict(zip(jaxpr.all_invars, (*jaxpr.consts, *inputs), strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            args, name = [*map(read, equation.invars)], equation.primitive.name
            if called := called_jaxpr(equation):
                outputs, last = self.run(called, args, last)
            elif name == "scan":
                outputs, last = self._scan(equation, args, last)
            elif name == "cond":
                own = equation.params["branches"]
                branches = [functools.partial(self._within, each, args[1:]) for each in own]
                outputs, last = jax.lax.switch(_plain(args[0]), branches, last)
            else:
                outputs = _bind(equation, args)
            for index, is_stray, size in _strays(equation, args):
                found = jnp.stack([index.ravel()[is_stray.argmax()], size]).astype(jnp.int32)
                last = jnp.where(is_stray.any(), found, last)
                if self.spoils:
                    outputs = [_spoiled(equation, args, _plain(outputs[0]), is_stray)]
            values.update(zip(equation.outvars, outputs, strict=True))
        return [*map(read, jaxpr.outvars)], last

    def _within(
        self, body: Jaxpr, inputs: Sequence[Value], last: jax.Array
    ) -> tuple[list[Any], jax.Array]:
        outputs, last = self.run(body, inputs, last)
        return [*map(_plain, outputs)], last

    def _scan(
        self, equation: JaxprEqn, args: list[Value], last: jax.Array
    ) -> tuple[list[Value], jax.Array]:
        constants, carry, xs = scan_parts(equation, args)

        def advance(state: tuple[list, jax.Array], x: list) -> tuple[tuple[list, jax.Array], list]:
            inputs = [*constants, *state[0], *x]
            outputs, last = self._within(equation.params["jaxpr"], inputs, state[1])
            return (outputs[: len(carry)], last), outputs[len(carry) :]

        options = {name: equation.params[name] for name in ("length", "reverse")}
        (ends, last), ys = jax.lax.scan(advance, ([*map(_plain, carry)], last), xs, **options)
        return [*ends, *ys], last


def _bind(equation: JaxprEqn, args: list[Value]) -> list[Value]:
    """Codes stay with their entries through a move, and through JAX's wrap of a negative index."""
    name, plain = equation.primitive.name, [*map(_plain, args)]
    outputs = bind(equation, plain)
    if not any(isinstance(arg, _Coded) for arg in args) or outputs[0].dtype.kind != "i":
        return [*outputs]
    if name in _MOVES.split():
        codes = bind(equation, [_code(args[0]), *plain[1:]])
    elif name in ("add", "concatenate", "stack"):
        codes = bind(equation, [*map(_code, args)])
    elif name == "select_n":
        codes = bind(equation, [plain[0], *map(_code, args[1:])])
    elif name in ("convert_element_type", "stage"):
        codes = [_code(args[0])]
    else:
        return [*outputs]
    return [*map(_Coded, outputs, codes, strict=True)]


def _spoiled(
    equation: JaxprEqn, args: list[Value], output: jax.Array, is_stray: jax.Array
) -> jax.Array:
    other = output + 0.5 if output.dtype.kind == "f" else (output == 0).astype(output.dtype)
    numbers = equation.params.get("dimension_numbers")
    if numbers and equation.primitive.name.startswith("scatter"):  # Unless all that strays is 0.
        has_effect = jnp.expand_dims(is_stray, numbers.update_window_dims) & (_plain(args[2]) != 0)
        return jnp.where(has_effect.any(), other, output)
    return jnp.where(
        jnp.expand_dims(is_stray, numbers.offset_dims if numbers else ()), other, output
    )


def _strays(equation: JaxprEqn, args: list[Value]) -> list[tuple[jax.Array, jax.Array, int]]:
    """For each indexed axis: its indices as the user gave them, which are stray, and its length."""
    name, params = equation.primitive.name, equation.params
    if name not in _INDEXING or not np.size(_plain(args[-1])):
        return []
    operand, mode = _plain(args[0]), params.get("mode")
    if name == "dynamic_slice":
        indices, is_bounded = dict(enumerate(args[1:])), False
    else:
        numbers = params["dimension_numbers"]
        if name == "gather":
            axes = numbers.start_index_map
            # `vmap` turns a slice into a gather that clips, and collapses no axis.
            is_slice = mode == GatherScatterMode.CLIP and not numbers.collapsed_slice_dims
            is_bounded = mode != GatherScatterMode.PROMISE_IN_BOUNDS and not is_slice
        else:  # JAX counts with integers that way, and drops on purpose.
            axes = numbers.scatter_dims_to_operand_dims
            is_float_sum = name == "scatter-add" and np.dtype(operand.dtype).kind == "f"
            is_bounded = mode == GatherScatterMode.CLIP or not is_float_sum
        indices = {a: jax.tree.map(lambda x, i=i: x[..., i], args[1]) for i, a in enumerate(axes)}
    found = []
    for axis, own in indices.items():
        # A window is clamped on purpose.
        if "slice_sizes" not in params or params["slice_sizes"][axis] == 1:
            index, code, size = jnp.asarray(_plain(own), jnp.int32), _code(own), operand.shape[axis]
            is_wrapped = (code < 0) & (index == code + size)
            is_stray = is_wrapped | (index >= size) & (not is_bounded)
            found.append((jnp.where(is_wrapped, code, index), is_stray, size))
    return found
