"""Maps and averages over many draws, worked in chunks so that memory stays bounded."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# jaxlib 0.10 on CPU returns wrong gradients for some much larger batches.
MAX_CHUNK = 64
VALUES_IN_A_CHUNK = 2**23
# One float32 sum over a million rows is off by tenths of a nat, which would swamp the weights.
# So the device sums blocks of this size, and the host adds those in float64.
BLOCK_SIZE = 256


def chunk_size_for(values_per_particle: int) -> int:
    """How many particles to work at once."""
    return max(1, min(MAX_CHUNK, VALUES_IN_A_CHUNK // max(values_per_particle, 1)))


def map_in_chunks(fn: Callable, keys: jax.Array, chunk_size: int = MAX_CHUNK) -> Any:
    """`vmap(fn)(keys)`, recomputing each chunk in the backward pass instead of storing it."""
    if len(keys) <= chunk_size:
        return jax.vmap(fn)(keys)
    return jax.lax.map(jax.checkpoint(fn), keys, batch_size=_even_chunk(len(keys), chunk_size))


def _even_chunk(count: int, limit: int) -> int:
    """A size that leaves no remainder, if one is near: a remainder compiles the model again."""
    return next((size for size in range(limit, limit // 3, -1) if count % size == 0), limit)


def _is_float(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def average(stacked: Any) -> Any:
    """The mean along the first axis. Counters and keys take the first particle's value."""
    return jax.tree.map(lambda leaf: leaf.mean(0) if _is_float(leaf) else leaf[0], stacked)


def mean_over(fn: Callable, keys: jax.Array) -> Any:
    """The mean of `fn` over all of `keys` at once."""
    return fn(keys[0]) if len(keys) == 1 else average(jax.vmap(fn)(keys))


def mean_over_chunks(mean_of_chunk: Callable, keys: jax.Array, chunk_size: int) -> Any:
    """The mean over `keys`, given the mean over a chunk of them."""
    count = len(keys)
    if count <= chunk_size:
        return mean_of_chunk(keys)
    mean_of_chunk = jax.jit(mean_of_chunk)
    size = _even_chunk(count, chunk_size)

    def add(total: Any, chunk: jax.Array) -> tuple[Any, None]:
        def add_leaf(so_far: jax.Array, leaf: jax.Array) -> jax.Array:
            return so_far + leaf * (len(chunk) / count) if _is_float(leaf) else leaf

        return jax.tree.map(add_leaf, total, mean_of_chunk(chunk)), None

    whole = count - count % size
    total = jax.tree.map(jnp.zeros_like, jax.eval_shape(mean_of_chunk, keys[:size]))
    total, _ = jax.lax.scan(add, total, keys[:whole].reshape(-1, size))
    return add(total, keys[whole:])[0] if whole < count else total


def block_sums(arrays: list[jax.Array]) -> jax.Array:
    """A short vector with the same total as `arrays`."""
    sums = [jnp.zeros(1)]
    for array in arrays:
        flat = jnp.ravel(array)
        whole = flat.size - flat.size % BLOCK_SIZE
        sums += [flat[:whole].reshape(-1, BLOCK_SIZE).sum(1), flat[whole:].sum(keepdims=True)]
    return jnp.concatenate(sums)


def total(terms: np.ndarray) -> np.ndarray:
    """Each draw's sum of `block_sums`, in float64."""
    with np.errstate(invalid="ignore"):
        return terms.sum(-1, dtype=np.float64)
