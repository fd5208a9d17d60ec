"""Named arrays as one flat vector."""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

Shape = tuple[int, ...]
# By `param` site: an array, or a network's tree of them.
Params = dict[str, Any]
MutableState = Params | None
# Those of a model.
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Code that takes either runs on the host without compiling, and under `jit` as well.
Array = TypeVar("Array", np.ndarray, jax.Array)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each parameter sits in the flat vector."""

    structure: Any
    names: tuple[str, ...]  # of the `param` site that each leaf belongs to
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, params: Params) -> Layout:
        leaves, structure = jax.tree.flatten_with_path(params)
        return cls(
            structure,
            tuple(path[0].key for path, _ in leaves),
            tuple(np.shape(leaf) for _, leaf in leaves),
            tuple(jnp.result_type(leaf) for _, leaf in leaves),
        )

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(jnp.float32, *self.dtypes)

    def flatten(self, params: Params) -> jax.Array:
        leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(params)]
        return jnp.concatenate(leaves or [jnp.zeros(0)], dtype=self.dtype)

    def unflatten(self, vector: jax.Array) -> Params:
        """The parameters of one vector, or of a batch of them."""
        parts = jnp.split(vector, np.cumsum(self.sizes)[:-1], axis=-1) if self.sizes else []
        return self.structure.unflatten(
            part.reshape(vector.shape[:-1] + shape).astype(dtype)
            for part, shape, dtype in zip(parts, self.shapes, self.dtypes, strict=True)
        )

    def fill(self, value_of: Callable[[str], Any]) -> jax.Array:
        """A vector that holds, at each site's entries, a value for the site's name."""
        parts = [
            jnp.full(n, value_of(name)) for name, n in zip(self.names, self.sizes, strict=True)
        ]
        return jnp.concatenate(parts or [jnp.zeros(0, bool)])

    def mask(self, names: Container[str]) -> jax.Array:
        return self.fill(lambda name: name in names)

    def entries(self, names: Container[str]) -> np.ndarray:
        """`mask`, on the host."""
        return np.repeat(np.array([name in names for name in self.names], bool), self.sizes)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Packing:
    """Named float arrays that lie end to end along the last axis of an array."""

    items: tuple[tuple[str, Shape], ...]

    @classmethod
    def of(cls, shapes: Mapping[str, Shape]) -> Packing:
        return cls(tuple(shapes.items()))

    @functools.cached_property
    def shapes(self) -> dict[str, Shape]:
        return dict(self.items)

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return {name: math.prod(shape) for name, shape in self.items}

    @functools.cached_property
    def size(self) -> int:
        return sum(self.sizes.values())

    @functools.cached_property
    def entries(self) -> dict[str, np.ndarray]:
        """The positions of each array's entries, in its shape."""
        return self.split(np.arange(self.size))

    def positions(self, names: Iterable[str]) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *(self.entries[name].ravel() for name in names)])

    def split(self, vector: Array) -> dict[str, Array]:
        parts = namespace(vector).split(vector, np.cumsum([*self.sizes.values()])[:-1], axis=-1)
        shapes = zip(self.items, parts, strict=False)
        return {name: part.reshape(vector.shape[:-1] + shape) for (name, shape), part in shapes}

    def join(self, values: Mapping[str, Array]) -> Array:
        xp = namespace(*values.values())
        return xp.concatenate([xp.ravel(values[name]) for name in self.shapes] or [xp.zeros(0)])


def namespace(*arrays: object) -> ModuleType:
    """`jax.numpy` if any of these is a JAX array. Otherwise NumPy, which compiles nothing."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.result_type(float))


def full(shape: Shape, value: float, dtype: DTypeLike) -> jax.Array:
    """`jnp.full`, which would compile a program for each shape."""
    return jax.device_put(np.full(shape, value, dtype))


def select[T](condition: jax.Array, if_true: T, if_false: T) -> T:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
