"""Many draws in bounded memory."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from tqdm import tqdm

from numpyro_yoaso.core import keys, points
from numpyro_yoaso.core.chunks import chunk_size_for
from numpyro_yoaso.core.staging import Compiler, Staged, shapes_of, stage

CGROUP = Path("/sys/fs/cgroup")
_MEMORY_SHARE = 0.8  # of what is available, that an output may fill


def _each(one: Staged, inputs: tuple) -> Any:
    return jax.vmap(one)(*inputs)


class Batched:
    """A function of one draw, traced once and mapped over many draws, a few at a time.

    Args:
        call: Where compiled code is kept.
        per_draw: The function.
        count: About how many draws it will make.
        *examples: Arguments for one draw.

    Attributes:
        shapes: The shapes and types of what one draw returns.
    """

    def __init__(self, call: Compiler, per_draw: Callable, count: int, *examples: Any) -> None:
        self.one = stage(per_draw, *shapes_of(examples))
        self._call = functools.partial(call, work=count * self.one.width)
        self.shapes, self.size = self.one.shapes, chunk_size_for(self.one.width)

    def __call__(self, *inputs: Any) -> Iterator[Any]:
        """The results in order, as NumPy arrays whose first axis counts draws, like `inputs`."""
        count = len(jax.tree.leaves(inputs)[0])
        for start in range(0, count, self.size):
            # The last chunk is padded, so as not to compile again.
            wanted = itemgetter(np.minimum(start + np.arange(self.size), count - 1))
            outputs = jax.device_get(self._call(_each, self.one, jax.tree.map(wanted, inputs)))
            yield jax.tree.map(itemgetter(slice(count - start)), outputs)


def collect(chunks: Iterator[Any], shapes: Any, count: int, bar: tqdm) -> Any:
    """Write the chunks into their final arrays, so that nothing is held twice."""
    arrays, start = jax.tree.map(lambda one: np.empty((count, *one.shape), one.dtype), shapes), 0
    for chunk in map(jax.tree.leaves, chunks):
        for output, values in zip(jax.tree.leaves(arrays), chunk, strict=True):
            output[start : start + len(values)] = values
        start += len(chunk[0]) if chunk else 0
        bar.update(start - bar.n)
    return arrays


def check_memory(shapes: dict[str, dict], count: int, way_out: str) -> None:
    """Refuse `count` draws of these groups of arrays, if they would not fit."""
    per_draw = {
        group: sum(array.size * array.dtype.itemsize for array in arrays.values())
        for group, arrays in shapes.items()
    }
    room = int(_MEMORY_SHARE * available_memory())
    if int(count) * sum(per_draw.values()) > room:
        needs = ", ".join(f"{group} {n * int(count) / 1e9:.3g} GB" for group, n in per_draw.items())
        raise MemoryError(
            f"The draws need more than the {room / 1e9:.3g} GB of memory to spare ({needs}). "
            + way_out.format(count=room // sum(per_draw.values()))
        )


def available_memory() -> int:
    """In bytes. psutil knows only the host's, and not a container's limit."""
    room = psutil.virtual_memory().available
    for name in "memory.max", "memory/memory.limit_in_bytes":
        with contextlib.suppress(OSError, ValueError):
            limit = int((CGROUP / name).read_text())
            room = min(room, max(limit - psutil.Process().memory_info().rss, 0))
    return room


def seeds(rng_key: Any, stream: int, ids: np.ndarray) -> np.ndarray:
    """A seed for each numbered draw, so that it is the same in any batch and can be made again."""
    words = np.random.SeedSequence([*keys.words_of(rng_key), stream]).generate_state(2)
    ids = np.asarray(ids, np.uint32)[:, None]
    return points.mix(points.mix(ids + words) ^ words[::-1])


SEED = np.zeros(2, np.uint32)


def keys_of(seed: jax.Array, count: int) -> list[jax.Array]:
    """Keys that are quick to compile. A model needs `accept_point_keys` to take them."""
    return [keys.point_key(keys.reseed(seed, i), 0, "iid") for i in range(count)]
