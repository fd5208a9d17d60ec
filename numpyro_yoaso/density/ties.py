"""Which axes of a traced program's arrays stand for the same things, such as the rows of the data.

Two axes are tied if the program lays them side by side. A mere equal length ties nothing, and
neither does an index: groups are not the rows that look them up.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal
from scipy.cluster.hierarchy import DisjointSet

from numpyro_yoaso.core.compat import scan_parts
from numpyro_yoaso.core.jaxprs import ELEMENTWISE, called_jaxpr, shape_of
from numpyro_yoaso.density.dependence import axis_after

Axes = list[Hashable]  # one label for each axis of an array
_KEEP_AXES = "concatenate", "cumsum", "cumprod", "dynamic_slice", "pad", "rev", "slice", "split"


class _Range(list[Hashable]):
    """The axes of the numbers from 0."""


class _Counter(list[Hashable]):
    """Those of a number that counts a scan's steps, which have the label `step`."""

    step: Hashable


class Ties:
    """Those of a program.

    Attributes:
        inputs: For each of its inputs, a label for each axis. Tied axes have the same.
        ordered: The labels along which an entry's meaning rests on those before it.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._sets, self._numbers, self._ordered = (
            DisjointSet(),
            itertools.count(),
            list[Hashable](),
        )
        inputs = [self._new(v) for v in jaxpr.invars]
        self._follow(jaxpr, inputs)
        self.inputs = [[self._sets[axis] for axis in axes] for axes in inputs]
        self.ordered = {self._sets[axis] for axis in self._ordered}

    def _new(self, atom: Any) -> Axes:
        axes: Axes = [next(self._numbers) for _ in shape_of(atom)]
        for axis in axes:
            self._sets.add(axis)
        return axes

    def _tie(self, *axes: Hashable) -> None:
        for axis in axes[1:]:
            self._sets.merge(axes[0], axis)

    def _tie_all(self, these: Sequence[Axes], those: Sequence[Axes]) -> None:
        for pair in zip(itertools.chain(*these), itertools.chain(*those), strict=True):
            self._tie(*pair)

    def _follow(self, jaxpr: Jaxpr, inputs: Sequence[Axes]) -> list[Axes]:
        labels: dict[Any, Axes] = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Axes:
            is_known = not isinstance(atom, Literal) and atom in labels
            return labels[atom] if is_known else self._new(atom)

        for equation in jaxpr.eqns:
            found, outputs = [*map(read, equation.invars)], [*map(self._new, equation.outvars)]
            if called := called_jaxpr(equation):
                outputs = self._follow(called, found)
            elif equation.primitive.name == "cond":
                for branch in equation.params["branches"]:
                    self._tie_all(outputs, self._follow(branch, found[1:]))
            elif equation.primitive.name == "scan":
                constants, carry, xs = scan_parts(equation, found)
                inner = [*constants, *carry, *map(_one_step, xs)]
                ends, ys = outputs[: len(carry)], outputs[len(carry) :]
                self._tie_all(ends, carry)
                own = self._follow(equation.params["jaxpr"], inner)
                self._tie_all([*ends, *(y[1:] for y in ys)], own)
                self._tie(*(steps := [axes[0] for axes in (*xs, *ys)]))
                self._ordered += steps
            elif outputs:
                self._through(equation, found, outputs)
                if equation.primitive.name == "iota":
                    outputs = [_Range(outputs[0])]
                elif equation.primitive.name in ELEMENTWISE and not outputs[0]:
                    outputs = [next((x for x in found if isinstance(x, _Counter)), outputs[0])]
            labels.update(zip(equation.outvars, outputs, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _through(self, equation: JaxprEqn, inputs: list[Axes], outputs: list[Axes]) -> None:
        name, params = equation.primitive.name, equation.params
        shapes = [shape_of(atom) for atom in equation.invars]
        for operand, (axes, shape) in enumerate(zip(inputs, shapes, strict=True)):
            for axis in (axis for axis, size in enumerate(shape) if size != 1):
                after = axis if name in _KEEP_AXES else axis_after(equation, operand, axis)
                for output in outputs if after is not None else ():
                    self._tie(axes[axis], output[after or 0])
        if name == "dot_general":
            for left, right in zip(*params["dimension_numbers"][0], strict=True):
                self._tie(inputs[0][left], inputs[1][right])
        elif name in ("cholesky", "triangular_solve"):
            side = -2 if params.get("left_side", True) else -1
            self._tie(*inputs[0][-2:], inputs[-1][side], outputs[0][side])
            if name == "cholesky":
                self._tie(*outputs[0][-2:])
                self._ordered.append(outputs[0][-1])
        elif name in ("cumsum", "cumprod"):
            self._ordered.append(outputs[0][params["axis"]])
        elif name == "dynamic_slice":
            for sliced, index in zip(inputs[0], inputs[1:], strict=True):
                if isinstance(index, _Counter):
                    self._tie(sliced, index.step)


def _one_step(axes: Axes) -> Axes:
    if not isinstance(axes, _Range) or len(axes) > 1:
        return axes[1:]
    counter = _Counter()
    counter.step = axes[0]
    return counter
