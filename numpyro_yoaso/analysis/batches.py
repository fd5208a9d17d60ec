"""Many draws in bounded memory."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import psutil
from tqdm import tqdm

from numpyro_yoaso.core import keys, points
from numpyro_yoaso.core.chunks import chunk_size_for, in_batches, in_lanes
from numpyro_yoaso.core.staging import Compiler, shapes_of

T = TypeVar("T")
_USUAL_DRAWS = 1000
CGROUP = Path("/sys/fs/cgroup")
_MEMORY_SHARE = 0.8  # of what is available, that an output may fill


def _in_lanes(one: Callable, *inputs: Any) -> Any:
    return in_lanes(one)(*inputs)


def each_draw(
    call: Compiler, one: Callable, width: int, chunks: Iterable[tuple[object, ...]]
) -> Iterator[Any]:
    """`one`, a pytree, on each row of each chunk. Its largest array has `width` values."""
    size, program = chunk_size_for(width), None
    for inputs in chunks:
        if program is None:
            like = jax.tree.map(lambda a: np.broadcast_to(a[0], (size, *a.shape[1:])), inputs)
            program = call.ahead(_in_lanes, one, *shapes_of(like), work=_USUAL_DRAWS * width)
        yield from in_batches(program, size, *inputs)


def collect(chunks: Iterable[T], count: int, bar: tqdm) -> T:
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
