"""Many draws in bounded memory."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from numpyro_yoaso.core import keys, points
from numpyro_yoaso.core.chunks import chunk_size_for
from numpyro_yoaso.core.staging import Compiler, Staged, shapes_of, stage


def _each(one: Staged, inputs: tuple) -> Any:
    return jax.vmap(one)(*inputs)


class Batched:
    """A function of one draw, traced once and mapped over many draws, a few at a time.

    Args:
        call: Where compiled code is kept.
        per_draw: The function.
        *examples: Arguments for one draw.

    Attributes:
        shapes: The shapes and types of what one draw returns.
    """

    def __init__(self, call: Compiler, per_draw: Callable, *examples: Any) -> None:
        self._call, self.one = call, stage(per_draw, *shapes_of(examples))
        self.shapes, self.size = self.one.shapes, chunk_size_for(self.one.width)

    def __call__(self, *inputs: Any) -> Iterator[Any]:
        """The results in order, as NumPy arrays whose first axis counts draws, like `inputs`."""
        count = len(jax.tree.leaves(inputs)[0])
        for start in range(0, count, self.size):
            # The last chunk is padded, so as not to compile again.
            wanted = itemgetter(np.minimum(start + np.arange(self.size), count - 1))
            outputs = jax.device_get(self._call(_each, self.one, jax.tree.map(wanted, inputs)))
            yield jax.tree.map(itemgetter(slice(count - start)), outputs)


def collect(chunks: Iterator[Any], shapes: Any, count: int) -> Any:
    """Write the chunks into their final arrays, so that nothing is held twice."""
    arrays, start = jax.tree.map(lambda one: np.empty((count, *one.shape), one.dtype), shapes), 0
    for chunk in map(jax.tree.leaves, chunks):
        for output, values in zip(jax.tree.leaves(arrays), chunk, strict=True):
            output[start : start + len(values)] = values
        start += len(chunk[0]) if chunk else 0
    return arrays


def seeds(rng_key: Any, stream: int, ids: np.ndarray) -> np.ndarray:
    """A seed for each numbered draw, so that it is the same in any batch and can be made again."""
    words = np.random.SeedSequence([*keys.words_of(rng_key), stream]).generate_state(2)
    ids = np.asarray(ids, np.uint32)[:, None]
    return points.mix(points.mix(ids + words) ^ words[::-1])


SEED = np.zeros(2, np.uint32)


def keys_of(seed: jax.Array, count: int) -> list[jax.Array]:
    """Keys that are quick to compile. A model needs `accept_point_keys` to take them."""
    return [keys.point_key(keys.reseed(seed, i), 0, "iid") for i in range(count)]
