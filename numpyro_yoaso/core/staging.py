"""Functions as traced programs, so that compiled code is keyed on what they compute.

The user's own objects are traced on every call. The numbers in the trace become arguments, and
the rest is the key: new data of the same shapes compile nothing, and nothing stale is reused.
"""

import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from numpyro_yoaso.core.compat import is_transforming, quick_jit
from numpyro_yoaso.core.jaxprs import sources

# XLA simplifies around these, and data seldom produce them.
_COMPILED_IN = (0, 1, -1, 2, 0.5, -0.5)
_WORTH_OPTIMIZING = 4e6  # values
# Derivatives are taken before staging, so these rules are never used again.
_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda v: jax.ShapeDtypeStruct(np.shape(v), jax.typeof(v).dtype), tree)


class _Program:
    """A jaxpr without its numbers. Two are equal if they compute the same."""

    def __init__(self, jaxpr: Jaxpr, shapes: Any) -> None:
        self.jaxpr, self.shapes = jaxpr, shapes
        self._key = _key_of(jaxpr), jax.tree.structure(shapes)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self._key == other._key


@jax.tree_util.register_pytree_node_class
class Staged:
    """A traced function. As a pytree its leaves are its numbers, so `jit` can take it."""

    def __init__(self, program: _Program, constants: list) -> None:
        self.program, self.constants = program, constants

    def __call__(self, *args: Any) -> Any:
        outputs = jax.core.eval_jaxpr(self.jaxpr, [], *self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), outputs)

    @property
    def jaxpr(self) -> Jaxpr:
        """Its inputs are the constants, then the arguments' leaves."""
        return self.program.jaxpr

    @property
    def shapes(self) -> Any:
        """Those of the output."""
        return self.program.shapes

    @property
    def width(self) -> int:
        """The size of the largest array that depends on the arguments."""
        varying, largest = set(self.jaxpr.invars[len(self.constants) :]), 1
        for equation in self.jaxpr.eqns:
            if any(isinstance(v, Var) and v in varying for v in equation.invars):
                varying.update(equation.outvars)
                sizes = [math.prod(getattr(out.aval, "shape", ())) for out in equation.outvars]
                largest = max([largest, *sizes])
        return largest

    def varies(self) -> Any:
        """For each output, whether it depends on the arguments."""
        labels = [
            frozenset([i] * (i >= len(self.constants))) for i in range(len(self.jaxpr.invars))
        ]
        flags = map(bool, sources(self.jaxpr, labels))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), flags)

    def tree_flatten(self) -> tuple[list, _Program]:
        return self.constants, self.program

    @classmethod
    def tree_unflatten(cls, program: _Program, constants: list) -> "Staged":
        return cls(program, list(constants))


def stage(fn: Callable, *examples: Any) -> Staged:
    """Trace `fn` as it is now, on arguments like `examples`."""
    # JAX remembers the trace of a function that it has met, so it gets a new one.
    closed, shapes = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*examples)
    jaxpr = closed.jaxpr
    inputs, constants = [*jaxpr.constvars], [*closed.consts]

    def lift(atom: Any) -> Any:
        if not isinstance(atom, Literal) or atom.aval.dtype.kind not in "fi":  # type: ignore[attr-defined]
            return atom
        value = np.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
        if value in _COMPILED_IN or not np.isfinite(value):
            return atom
        inputs.append(Var(atom.aval))
        constants.append(value)
        return inputs[-1]

    equations = [e.replace(invars=[*map(lift, e.invars)]) for e in jaxpr.eqns]
    outputs = [*map(lift, jaxpr.outvars)]
    jaxpr = jaxpr.replace(
        constvars=[], invars=[*inputs, *jaxpr.invars], outvars=outputs, eqns=equations
    )
    # JAX reuses its float32 copy of an array while a trace's constant lives, even if the array
    # changes. So only copies are kept.
    on_host = [i for i, constant in enumerate(constants) if not isinstance(constant, jax.Array)]
    with jax.ensure_compile_time_eval():
        copies = jax.device_put([np.asarray(constants[i]) for i in on_host], may_alias=False)
    for i, copy in zip(on_host, copies, strict=True):
        constants[i] = copy
    return Staged(_Program(jaxpr, shapes), constants)


def _key_of(value: Any) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _key_of_jaxpr(value if isinstance(value, Jaxpr) else value.jaxpr), _key_of(
            getattr(value, "consts", ())
        )
    if isinstance(value, tuple | list):
        return tuple(map(_key_of, value))
    if isinstance(value, np.ndarray | np.generic | float | complex):
        return np.shape(value), np.asarray(value).tobytes()
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return value


def _key_of_jaxpr(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Var, int] = {}

    def atom(v: Any) -> Hashable:
        if isinstance(v, Literal):
            return v.aval, _key_of(v.val)
        return numbers[v] if v in numbers else (numbers.setdefault(v, len(numbers)), v.aval)

    def equation(e: JaxprEqn) -> Hashable:
        params = tuple((k, _key_of(v)) for k, v in e.params.items() if k not in _DERIVATIVE_RULES)
        return e.primitive, params, tuple(map(atom, (*e.invars, *e.outvars)))

    inputs = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))


class _Identity:
    """Equal only for the same object, which it keeps alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


class Compiler:
    """`jit` with a cache that is freed along with its owner, such as a kernel.

    Attributes:
        memo: For results that are as costly to make again.
    """

    _by_owner: ClassVar[weakref.WeakKeyDictionary] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        self._compiled: dict[tuple[Callable, bool], Callable] = {}
        self.memo: dict[str, Any] = {}

    @classmethod
    def of(cls, owner: object) -> "Compiler":
        return cls._by_owner.setdefault(owner, cls())

    def __call__(self, fn: Callable, *args: Any, work: float = math.inf) -> Any:
        """`fn(*args)`, compiled. All that `fn` reads must be among `args`.

        `work` is about how many values all the calls together will touch.
        """
        if is_transforming():
            return fn(*args)
        if (key := (fn, work > _WORTH_OPTIMIZING)) not in self._compiled:
            self._compiled[key] = quick_jit(functools.wraps(fn)(lambda *args: fn(*args)), key[1])
        return self._compiled[key](*args)


def replicate(tree: Any, like: Any) -> Any:
    """Keep `tree` whole on each device that holds some of `like`, so any host can read it."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(like))
    mesh = next((mesh for mesh in meshes if mesh.size > 1 and mesh.auto_axes), None)
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, jax.NamedSharding(mesh, jax.P()))
