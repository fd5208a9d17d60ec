"""Maps and averages over many draws, worked in chunks so that memory stays bounded."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_CHUNK = 64
VALUES_IN_A_CHUNK = 2**23
# One float32 sum over a million rows is off by tenths of a nat, which would swamp the weights.
# So the device sums blocks of this size, and the host adds those in float64.
BLOCK_SIZE = 256


def chunk_size_for(values_per_particle: int) -> int:
    """How many particles to work at once."""
    return max(1, min(MAX_CHUNK, VALUES_IN_A_CHUNK // max(values_per_particle, 1)))


def in_lanes[T](fn: Callable[..., T], axis: int = 0) -> Callable[..., T]:
    """`jax.vmap`, or a loop for a function that has no batched form, such as a callback."""

    def mapped(*args: Any) -> T:
        try:
            return jax.vmap(fn, axis, axis)(*args)
        except NotImplementedError:
            first = jax.tree.map(lambda leaf: leaf.swapaxes(0, axis), args)
            outputs = jax.lax.map(lambda one: fn(*one), first)
            return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, axis), outputs)

    return mapped


def map_in_chunks[T](fn: Callable[..., T], keys: jax.Array, chunk_size: int = MAX_CHUNK) -> T:
    """`vmap(fn)(keys)`, recomputing each chunk in the backward pass instead of storing it."""
    if len(keys) <= chunk_size:
        return in_lanes(fn)(keys)
    size = _even_chunk(len(keys), chunk_size)
    chunks = keys[np.arange(-(-len(keys) // size) * size).reshape(-1, size) % len(keys)]
    outputs = jax.lax.map(jax.checkpoint(in_lanes(fn)), chunks)
    return jax.tree.map(
        lambda a: a.reshape(chunks.shape[0] * size, *a.shape[2:])[: len(keys)], outputs
    )


def in_batches[T](program: Callable[..., T], size: int, *inputs: Any) -> Iterator[T]:
    """A compiled `program` on the rows of `inputs`, `size` at a time, with the results in NumPy."""
    count, pending = len(jax.tree.leaves(inputs)[0]), None

    def fetch(outputs: T, length: int) -> T:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[:length], outputs)

    for start in range(0, count, size):
        # The last batch is padded, so as not to compile again.
        rows: slice | np.ndarray = slice(start, start + size)
        if start + size > count:
            rows = np.minimum(start + np.arange(size), count - 1)
        # The device works on this batch while the host takes the one before.
        ready, pending = pending, (program(*jax.tree.map(itemgetter(rows), inputs)), count - start)
        if ready:
            yield fetch(*ready)
    if pending:
        yield fetch(*pending)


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
    small = [jnp.sum(array) for array in arrays if jnp.size(array) <= BLOCK_SIZE]
    sums = [jnp.asarray(small, float)]
    for flat in (jnp.ravel(array) for array in arrays if jnp.size(array) > BLOCK_SIZE):
        whole = flat.size - flat.size % BLOCK_SIZE
        sums += [flat[:whole].reshape(-1, BLOCK_SIZE).sum(1), flat[whole:].sum(keepdims=True)]
    return jnp.concatenate(sums)


def total(terms: np.ndarray) -> np.ndarray:
    """Each draw's sum of `block_sums`, in float64."""
    with np.errstate(invalid="ignore"):
        return terms.sum(-1, dtype=np.float64)
