"""Many draws in bounded memory."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from tqdm import tqdm

from numpyro_yoaso.core import keys, points
from numpyro_yoaso.core.chunks import chunk_size_for, in_batches, in_lanes
from numpyro_yoaso.core.staging import Compiler, shapes_of

_USUAL_DRAWS = 1000
CGROUP = Path("/sys/fs/cgroup")
_MEMORY_SHARE = 0.8  # of what is available, that an output may fill


def _in_lanes(one: Callable, *inputs: Any) -> Any:
    return in_lanes(one)(*inputs)


def for_each_draw[T](
    call: Compiler, one: Callable[..., T], width: int, *like: object
) -> Callable[..., Iterator[T]]:
    """`one`, a pytree, for each row of its arguments. It starts to compile at once.

    `like` has the shapes of one row, and the largest array for one has `width` values.
    """
    size = chunk_size_for(width)
    shapes = jax.tree.map(lambda a: a.update(shape=(size, *a.shape)), shapes_of(like))
    program = call.ahead(_in_lanes, one, *shapes, work=_USUAL_DRAWS * width)
    return functools.partial(in_batches, program, size)


def each_draw[T](
    call: Compiler, one: Callable[..., T], width: int, chunks: Iterable[tuple[object, ...]]
) -> Iterator[T]:
    """The same for each row of each chunk."""
    program = None
    for inputs in chunks:
        program = program or for_each_draw(call, one, width, *jax.tree.map(itemgetter(0), inputs))
        yield from program(*inputs)


def collect[T](chunks: Iterable[T], count: int, bar: tqdm) -> T:
    """Write the chunks into their final arrays, so that nothing is held twice."""
    arrays: Any = None
    for chunk in chunks:
        if arrays is None:
            arrays = jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), chunk)
            start = 0
        length = 0
        for output, values in zip(*map(jax.tree.leaves, (arrays, chunk)), strict=True):
            output[start : start + (length := len(values))] = values
        start += length
        bar.update(length)
    return arrays


def check_memory(
    shapes: Mapping[str, Mapping[str, jax.ShapeDtypeStruct]], count: int, way_out: str
) -> None:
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


def seeds(rng_key: jax.Array, stream: int, ids: np.ndarray) -> np.ndarray:
    """A seed for each numbered draw, so that it is the same in any batch and can be made again."""
    words = np.random.SeedSequence([*keys.words_of(rng_key), stream]).generate_state(2)
    ids = np.asarray(ids, np.uint32)[:, None]
    return points.mix(points.mix(ids + words) ^ words[::-1])
