"""Which latents run along the rows of an argument, and so are others when those rows are."""

import contextlib
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from numpyro_yoaso.density.arguments import is_array, is_table, map_arguments, named_leaves
from numpyro_yoaso.density.density import Density, Traced, trace_density
from numpyro_yoaso.density.ties import Ties

Axes = dict[str, set[int]]  # by latent


def axes_among(density: Density, ties: Ties, labels: Collection[Hashable]) -> Axes:
    own = zip(density.inputs, ties.inputs[len(density.program.constants) :], strict=False)
    return {n: {i for i in range(like.ndim) if axes[i] in labels} for (n, like), axes in own}


def along_rows(traced: Traced, arrays: Collection[str]) -> Axes:
    """The axes that run along the first axis of any of these arrays or columns.

    The model may rework an array in NumPy, which no trace shows. So it is traced again with those
    rows rolled, and the trace's numbers that roll along are theirs.
    """
    run, density = traced.run, traced.density.only("log_prob")
    lengths = {
        id(value): len(value)
        for name, value in named_leaves(run.model, run.args, run.kwargs).items()
        if (is_array(value) or is_table(value)) and value.ndim
        if name in arrays or any(own.startswith(f"{name}[") for own in arrays)
    }
    by_length = {
        name: {i for i, size in enumerate(like.shape) if size in lengths.values()}
        for name, like in density.inputs
    }

    def rolled(value: Any) -> Any:
        if id(value) not in lengths:
            return value
        order = np.roll(np.arange(len(value)), 1)
        return value.iloc[order].set_axis(value.index) if is_table(value) else value[order]

    other = None
    if lengths and any(like.ndim for _, like in density.inputs):
        args, kwargs = map_arguments(rolled, (run.args, run.kwargs))
        with contextlib.suppress(Exception):  # A model may insist on the order of its rows.
            other = (
                trace_density(run.but(args=args, kwargs=kwargs)).density.only("log_prob").program
            )
    if other is None or other.program != density.program.program:
        return by_length
    ties = Ties(density.program.jaxpr)
    numbers = zip(density.program.constants, other.constants, ties.inputs, strict=False)
    rows = {axes[i] for old, new, axes in numbers if axes for i in _rolled_axes(old, new)}
    return axes_among(density, ties, rows)


def _rolled_axes(old: Any, new: Any) -> list[int]:
    def is_same(array: np.ndarray) -> bool:
        return np.allclose(array, new, 1e-5, 0, equal_nan=True)

    if old is new or is_same(old := np.asarray(old)):
        return []
    rolled = (axis for axis in range(old.ndim) if is_same(np.roll(old, 1, axis)))
    if (axis := next(rolled, None)) is not None:
        return [axis]
    # As in a matrix of lags or of distances.
    return [axis for axis, size in enumerate(old.shape) if size == max(old.shape)]
