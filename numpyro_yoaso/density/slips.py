"""Slips in a model that JAX would pass over without a word."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.lax import GatherScatterMode

from numpyro_yoaso.core.compat import bind, opened, scan_parts
from numpyro_yoaso.core.jaxprs import called_jaxpr, equations_in
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.arguments import check_integers, named_arrays
from numpyro_yoaso.density.density import SEED, Density, Traced
from numpyro_yoaso.density.description import Description

_INDEXING = ("gather", "dynamic_slice", "scatter-add")
_CODES = "Codes start at 0: subtract 1 from codes that start at 1, or use pandas.factorize."


def check_model(call: Compiler, traced: Traced, advice: str = _CODES) -> None:
    """Refuse a model that indexes past the end of an array, or crosses its rows."""
    run, density = traced.run, traced.density.only("log_prob", "value")
    _check_broadcasting(density.description)
    check_integers(run.model, run.args, run.kwargs, density.program.constants)
    if not any(e.primitive.name in _INDEXING for e in equations_in(density.program.jaxpr)):
        return
    index, size = np.asarray(call(_worst_index, density, work=0)).tolist()
    if index < size or not size or not call(_stray_indices_matter, density, work=0):
        return
    arrays = named_arrays(run.model, run.args, run.kwargs).items()
    largest = {n: np.max(np.asarray(v)) for n, v in arrays if v.dtype.kind in "iu" and v.size}
    names = [name for name, value in largest.items() if value == index]
    names = names or [name for name, value in largest.items() if value >= size]
    source = f"Argument {' or '.join(names)}" if names else "An index array in the model"
    raise IndexError(
        f"{source} holds the index {index}, which is out of range for an axis of length {size}. "
        + advice
    )


def _check_broadcasting(description: Description) -> None:
    for site in description.of_kind("observed").values():
        batch, own = site.batch_shape, site.shape[: len(site.shape) - site.event_dim]
        own = (1,) * (len(batch) - len(own)) + own
        for i, j in itertools.permutations(range(len(batch)), 2):
            is_meant = site.plate_at(i) and site.plate_at(j)
            if own[i] == 1 < batch[i] == own[j] and not is_meant:
                raise ValueError(
                    f"Site {site.name!r} has data of shape {site.shape}, which broadcast against "
                    f"its distribution to {batch}: every row would be compared with every other. "
                    "Flatten the column with ravel(). If it is meant, put both axes in plates."
                )


def _checked(density: Density, spoils: bool) -> tuple[list, jax.Array]:
    # Not at 0, where a product would hide what is read.
    inputs = [jnp.full(like.shape or 1, 0.1).astype(like.dtype) for _, like in density.inputs]
    arrays = [*density.program.constants, *inputs, SEED]
    return _Checker(spoils).run(density.program.jaxpr, arrays, jnp.zeros(2, jnp.int32))


def _worst_index(density: Density) -> jax.Array:
    return _checked(density, spoils=False)[1]


def _stray_indices_matter(density: Density) -> jax.Array:
    """False if they only pad rows that are masked: what they read then changes no density."""
    part = density.only("log_prob")
    plain, spoiled = (_checked(part, spoils)[0] for spoils in (False, True))
    pairs = zip(plain, spoiled, strict=True)
    return ~jnp.array([jnp.array_equal(*pair, equal_nan=True) for pair in pairs]).all()


class _Checker:
    """Runs a program, and looks at its indices. If it `spoils`, a stray one reads a wrong value."""

    def __init__(self, spoils: bool) -> None:
        self.spoils = spoils

    def run(self, jaxpr: Jaxpr, inputs: Sequence, worst: jax.Array) -> tuple[list, jax.Array]:
        """The outputs, and an index out of range with its axis's length, or else `worst`."""
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            args = [*map(read, equation.invars)]
            if called := called_jaxpr(equation):
                inner, constants = opened(called)
                outputs, worst = self.run(inner, [*constants, *args], worst)
            elif equation.primitive.name == "scan":
                outputs, worst = self._scan(equation, args, worst)
            else:
                outputs = bind(equation, args)
            for index, last in _starts(equation, args):
                found = jnp.stack([jnp.max(index, initial=0), last + 1]).astype(jnp.int32)
                worst = jnp.where(found[0] > last, found, worst)
                if self.spoils:
                    outputs = [_spoiled(equation, args, outputs[0], index > last)]
            values.update(zip(equation.outvars, outputs, strict=True))
        return [*map(read, jaxpr.outvars)], worst

    def _scan(self, equation: JaxprEqn, args: list, worst: jax.Array) -> tuple[list, jax.Array]:
        (body, own) = opened(equation.params["jaxpr"])
        (constants, carry, xs) = scan_parts(equation, args)

        def advance(state: tuple[list, jax.Array], x: list) -> tuple[tuple[list, jax.Array], list]:
            outputs, worst = self.run(body, [*own, *constants, *state[0], *x], state[1])
            return (outputs[: len(carry)], worst), outputs[len(carry) :]

        options = {name: equation.params[name] for name in ("length", "reverse")}
        (carry, worst), ys = jax.lax.scan(advance, (carry, worst), xs, **options)
        return [*carry, *ys], worst


def _spoiled(equation: JaxprEqn, args: list, output: jax.Array, is_stray: jax.Array) -> jax.Array:
    numbers = equation.params.get("dimension_numbers")
    if equation.primitive.name == "scatter-add":  # What was dropped is added to the last entry.
        return equation.primitive.bind(*args, **equation.params | {"mode": GatherScatterMode.CLIP})
    is_stray = jnp.expand_dims(is_stray, numbers.offset_dims if numbers else ())
    other = output + 0.5 if output.dtype.kind == "f" else (output == 0).astype(output.dtype)
    return jnp.where(is_stray, other, output)


def _starts(equation: JaxprEqn, args: list) -> list[tuple[jax.Array, int]]:
    """Each indexed axis's indices, and the last one that fits."""
    name, params = equation.primitive.name, equation.params
    if name not in _INDEXING or params.get("mode") == GatherScatterMode.CLIP:
        return []
    shape = np.shape(args[0])
    if name == "dynamic_slice":
        # A window is clamped on purpose.
        slices = zip(args[1:], shape, params["slice_sizes"], strict=True)
        return [(index, size - 1) for index, size, width in slices if width == 1]
    numbers = params["dimension_numbers"]
    if name == "scatter-add":
        # JAX counts with integers that way, and drops on purpose.
        axes = numbers.scatter_dims_to_operand_dims * (np.dtype(args[0].dtype).kind == "f")
    else:  # Any other mode fills with NaN, or with what the model asked for.
        axes = numbers.start_index_map * (params["mode"] == GatherScatterMode.PROMISE_IN_BOUNDS)
    return [(args[1][..., i], shape[axis] - 1) for i, axis in enumerate(axes)]
