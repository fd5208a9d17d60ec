"""Slips in a model that JAX would pass over without a word."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.lax import GatherScatterMode

from numpyro_yoaso.core.jaxprs import called_jaxpr, equations_in, scan_parts
from numpyro_yoaso.core.staging import Compiler, Staged, stage
from numpyro_yoaso.density.arguments import named_arrays
from numpyro_yoaso.density.description import Description, describe, takes_all_rows
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.density.sites import sample_sites

_INDEXING = ("gather", "dynamic_slice", "scatter-add")
_CODES = "Codes start at 0: subtract 1 from codes that start at 1, or use pandas.factorize."
_NONE = np.zeros(2, np.int32)


def check_model(call: Compiler, run: ModelRun, advice: str = _CODES) -> None:
    """Refuse a model that indexes past the end of an array, or crosses its rows."""
    description = describe(run)
    _check_broadcasting(description)
    subsampled = description.subsampled
    if subsampled and takes_all_rows(run, subsampled):
        run = run.but(rows={name: np.arange(size) for name, size in subsampled.items()})

    def parameters() -> list:
        leaves = jax.tree.leaves([site["fn"] for site in sample_sites(run.trace_at_zero())])
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    with numpyro.validation_enabled(False):
        program = stage(parameters)
    if not any(e.primitive.name in _INDEXING for e in equations_in(program.jaxpr)):
        return
    index, size = map(int, call(Staged.__call__, stage(lambda: _worst(program)), work=0))
    if index < size or not size:
        return
    arrays = named_arrays(run.model, run.args, run.kwargs).items()
    largest = {name: int(v.max()) for name, v in arrays if v.dtype.kind in "iu" and v.size}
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


def _worst(program: Staged) -> jax.Array:
    return _run(program.jaxpr, program.constants, jnp.asarray(_NONE))[1]


def _run(jaxpr: Jaxpr, inputs: Sequence, worst: jax.Array) -> tuple[list, jax.Array]:
    """The outputs, and an index out of range with its axis's length, or else `worst`."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        args = [*map(read, equation.invars)]
        for index, last in _starts(equation, args):
            found = jnp.stack([jnp.max(index, initial=0), last + 1]).astype(jnp.int32)
            worst = jnp.where(found[0] > last, found, worst)
        if called := called_jaxpr(equation):
            outputs, worst = _run(called.jaxpr, [*called.consts, *args], worst)
        elif equation.primitive.name == "scan":
            outputs, worst = _scan(equation, args, worst)
        else:
            outputs = equation.primitive.bind(*args, **equation.params)
            outputs = outputs if equation.primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return [*map(read, jaxpr.outvars)], worst


def _scan(equation: JaxprEqn, args: list, worst: jax.Array) -> tuple[list, jax.Array]:
    body, (constants, carry, xs) = equation.params["jaxpr"], scan_parts(equation, args)

    def advance(state: tuple, x: list) -> tuple:
        outputs, worst = _run(body.jaxpr, [*body.consts, *constants, *state[0], *x], state[1])
        return (outputs[: len(carry)], worst), outputs[len(carry) :]

    options = {name: equation.params[name] for name in ("length", "reverse")}
    ys: list
    (carry, worst), ys = jax.lax.scan(advance, (carry, worst), xs, **options)
    return [*carry, *ys], worst


def _starts(equation: JaxprEqn, args: list) -> list[tuple[Any, int]]:
    """Each indexed axis's indices, and the last one that fits."""
    name, params = equation.primitive.name, equation.params
    if name not in _INDEXING or params.get("mode") == GatherScatterMode.CLIP:
        return []
    shape = np.shape(args[0])
    if name == "dynamic_slice":
        # A window is clamped on purpose.
        axes = zip(args[1:], shape, params["slice_sizes"], strict=True)
        return [(index, size - 1) for index, size, width in axes if width == 1]
    numbers = params["dimension_numbers"]
    if name == "scatter-add":
        if np.dtype(args[0].dtype).kind != "f":  # JAX counts that way, and drops on purpose.
            return []
        axes = enumerate(numbers.scatter_dims_to_operand_dims)  # type: ignore[assignment]
    elif params["mode"] == GatherScatterMode.PROMISE_IN_BOUNDS:
        axes = enumerate(numbers.start_index_map)  # type: ignore[assignment]
    else:  # It fills with NaN, or with what the model asked for.
        return []
    return [(args[1][..., i], shape[axis] - 1) for i, axis in axes]  # type: ignore[misc]
