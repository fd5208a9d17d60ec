"""Functions as traced programs, so that compiled code is keyed on what they compute.

The user's own objects are traced on every call. The numbers in the trace become arguments, and
the rest is the key: new data of the same shapes compile nothing, and nothing stale is reused.
"""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from numpyro_yoaso.core.compat import (
    DERIVATIVE_RULES,
    full_precision,
    is_transforming,
    quick_jit,
)
from numpyro_yoaso.core.jaxprs import is_a_plain_loop, needed_equations, size_of, sources

# XLA simplifies around these, and data seldom produce them.
_COMPILED_IN = (0, 1, -1, 2, 0.5, -0.5)
_WORTH_OPTIMIZING = 4e6  # values
# XLA compiles without the interpreter's lock, so the host goes on tracing meanwhile.
_COMPILING = ThreadPoolExecutor(2, "numpyro_yoaso")
# JAX shares the jaxprs of its own functions between traces, so their keys are made once.
_KEYS: weakref.WeakKeyDictionary[Jaxpr, Hashable] = weakref.WeakKeyDictionary()


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda v: jax.ShapeDtypeStruct(np.shape(v), jax.typeof(v).dtype), tree)


class _Program:
    """A jaxpr without its numbers. Two are equal if they compute the same."""

    def __init__(self, jaxpr: Jaxpr, shapes: Any) -> None:
        self.jaxpr, self.shapes = jaxpr, shapes

    @functools.cached_property
    def _key(self) -> Hashable:
        return _key_of_jaxpr(self.jaxpr), jax.tree.structure(self.shapes)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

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

    def _labels(self) -> list[frozenset[int]]:
        count = len(self.constants)
        return [frozenset([i] * (i >= count)) for i in range(len(self.jaxpr.invars))]

    @property
    def width(self) -> int:
        """The size of the largest array that depends on the arguments."""
        sizes = [1]
        sources(self.jaxpr, self._labels(), lambda e, _: sizes.extend(map(size_of, e.outvars)))
        return max(sizes)

    def varies(self) -> Any:
        """For each output, whether it depends on the arguments."""
        flags = map(bool, sources(self.jaxpr, self._labels()))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), flags)

    def only(self, choose: Callable[[Any], Any]) -> Staged:
        """The part that gives `choose(output)`, with just the steps and numbers that it needs."""
        structure, count = jax.tree.structure(self.shapes), len(self.constants)
        outputs = jax.tree.leaves(choose(jax.tree.unflatten(structure, self.jaxpr.outvars)))
        equations = needed_equations(self.jaxpr, outputs)
        # In the order of their use, which no other output of the trace can change.
        known = dict(zip(self.jaxpr.invars, self.constants, strict=False))
        atoms = [*(v for equation in equations for v in equation.invars), *outputs]
        used = {v: known[v] for v in atoms if isinstance(v, Var) and v in known}
        jaxpr = _rebuilt(self.jaxpr, [*used, *self.jaxpr.invars[count:]], outputs, equations)
        return Staged(_Program(jaxpr, choose(self.shapes)), [*used.values()])

    def taking(self, stand_ins: Any) -> Staged:
        """With one more argument, first: whatever replaces these arrays among its numbers."""
        count = len(self.constants)
        known = dict(zip(self.jaxpr.invars, self.constants, strict=False))
        by_id = {id(constant): v for v, constant in known.items()}
        taken = [by_id.get(id(a)) or Var(jax.typeof(a)) for a in jax.tree.leaves(stand_ins)]
        kept = {v: constant for v, constant in known.items() if v not in taken}
        inputs = [*kept, *taken, *self.jaxpr.invars[count:]]
        jaxpr = _rebuilt(self.jaxpr, inputs, self.jaxpr.outvars, self.jaxpr.eqns)
        return Staged(_Program(jaxpr, self.shapes), [*kept.values()])

    def tree_flatten(self) -> tuple[list, _Program]:
        return self.constants, self.program

    @classmethod
    def tree_unflatten(cls, program: _Program, constants: list) -> Staged:
        return cls(program, list(constants))


def stage(fn: Callable, *examples: Any) -> Staged:
    """Trace `fn` as it is now, on arguments like `examples`."""
    # JAX remembers the trace of a function that it has met, so it gets a new one.
    jaxpr, shapes = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*examples)
    inputs, constants = [*jaxpr.constvars], [*jaxpr.consts]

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
    jaxpr = _rebuilt(jaxpr, [*inputs, *jaxpr.invars], outputs, equations)
    # JAX reuses its float32 copy of an array while a trace's constant lives, even if the array
    # changes. So only copies are kept.
    on_host = [i for i, constant in enumerate(constants) if not isinstance(constant, jax.Array)]
    with jax.ensure_compile_time_eval():
        copies = jax.device_put([np.asarray(constants[i]) for i in on_host], may_alias=False)
    for i, copy in zip(on_host, copies, strict=True):
        constants[i] = copy
    return Staged(_Program(jaxpr, shapes), constants)


def _rebuilt(
    old: Jaxpr, inputs: list[Var], outputs: Sequence[Var | Literal], equations: list[JaxprEqn]
) -> Jaxpr:
    return Jaxpr([], inputs, outputs, equations, old.effects, old.debug_info.with_unknown_names())


def _key_of(value: Any) -> Hashable:
    if isinstance(value, Jaxpr):
        if value not in _KEYS:
            _KEYS[value] = _key_of_jaxpr(value)
        return _KEYS[value], _key_of(value.consts)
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
        params = tuple((k, _key_of(v)) for k, v in e.params.items() if k not in DERIVATIVE_RULES)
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


class _Jitted:
    """A function under `jit`: as usual, or as one kernel where its trace calls for that."""

    def __init__(self, fn: Callable, optimizes: bool) -> None:
        self._usual, self._is_plain = quick_jit(fn, optimizes), functools.cache(is_a_plain_loop)
        self._as_one, self._stock = quick_jit(fn, optimizes, is_one_kernel=True), jax.jit(fn)

    def choose(
        self, args: Sequence[Any], may_loop: bool, is_long: bool = False
    ) -> jax.stages.Wrapped:
        usual = self._stock if is_long else self._usual
        is_plain = may_loop and self._is_plain(usual.trace(*args).jaxpr)
        return self._as_one if is_plain else usual


class Compiler:
    """`jit` with a cache that is freed along with its owner, such as a kernel.

    Attributes:
        memo: For results that are as costly to make again.
    """

    _by_owner: ClassVar[weakref.WeakKeyDictionary] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        self._compiled: dict[tuple[Callable, bool], _Jitted] = {}
        self._ahead: dict[Hashable, Future[Callable]] = {}
        self.memo: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, owner: object) -> Compiler:
        return cls._by_owner.setdefault(owner, cls())

    def __call__(
        self,
        fn: Callable,
        *args: Any,
        work: float = math.inf,
        may_loop: bool = False,
        is_long: bool = False,
    ) -> Any:
        """`fn(*args)`, compiled. All that `fn` reads must be among `args`.

        `work` is about how many values all the calls together will touch. If `fn` `may_loop`
        over many small operations, it is looked at for that. If it `is_long`, no speed is given up
        to compile it sooner.
        """
        if is_transforming():
            return fn(*args)
        if (key := (fn, work > _WORTH_OPTIMIZING)) not in self._compiled:
            self._compiled[key] = _Jitted(functools.wraps(fn)(lambda *args: fn(*args)), key[1])
        return self._compiled[key].choose(args, may_loop, is_long)(*args)

    def ahead(self, fn: Callable, given: Any, *examples: Any, work: float = math.inf) -> Callable:
        """`fn` of `given` and of arguments like `examples`. It compiles in the background.

        A call of the result costs microseconds, however large a program `given` holds.
        """
        leaves, structure = jax.tree.flatten(given)
        optimizes, shapes = work > _WORTH_OPTIMIZING, jax.tree.flatten(shapes_of(examples))
        types = [(jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves]
        key = fn, optimizes, structure, *types, shapes[1], *shapes[0]
        if key not in self._ahead:
            flat = functools.wraps(fn)(
                lambda own, *args: fn(jax.tree.unflatten(structure, own), *args)
            )
            with full_precision():
                given = leaves, *examples
                lowered = _Jitted(flat, optimizes).choose(given, optimizes).lower(*given)
            self._ahead[key] = _COMPILING.submit(lowered.compile)
        compiled = self._ahead[key]
        return lambda *args: compiled.result()(leaves, *args)


def replicate(tree: Any, like: Any) -> Any:
    """Keep `tree` whole on each device that holds some of `like`, so any host can read it."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(like))
    mesh = next((mesh for mesh in meshes if mesh.size > 1 and mesh.auto_axes), None)
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, jax.NamedSharding(mesh, jax.P()))
