"""Named arrays as one flat vector."""

import dataclasses
import math
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each parameter sits in the flat vector."""

    structure: Any
    names: tuple[str, ...]  # of the `param` site that each leaf belongs to
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[Any, ...]

    @classmethod
    def of(cls, params: dict[str, Any]) -> "Layout":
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
    def dtype(self) -> Any:
        return jnp.result_type(jnp.float32, *self.dtypes)

    def flatten(self, params: Any) -> jax.Array:
        leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(params)]
        return jnp.concatenate(leaves or [jnp.zeros(0)], dtype=self.dtype)

    def unflatten(self, vector: jax.Array) -> dict[str, Any]:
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


def select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
