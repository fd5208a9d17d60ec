"""What a saved fit remembers of the model's arguments."""

import json
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from numpyro_yoaso.density.arguments import (
    is_among,
    named_arrays,
    named_categoricals,
    named_leaves,
)
from numpyro_yoaso.density.density import Traced

ATTRIBUTE = "model_arguments"  # of the group `posterior`


def checksum(array: Any) -> int:
    """The same for the same numbers, in any container and of any type."""
    parts = [s.data for s in array.addressable_shards] if isinstance(array, jax.Array) else [array]
    total = 0
    with np.errstate(over="ignore"):
        for part in parts:
            total = zlib.crc32(np.ascontiguousarray(np.asarray(part).real, np.float32).data, total)
    return total


class Record(NamedTuple):
    """A record of a model's arguments. It holds none of their values.

    Attributes:
        arrays: By array, or numeric column of a table: its checksum, then its shape.
        columns: By DataFrame.
        categories: By categorical array or column whose codes the model uses.
        labelled: The dimensions that were given labels.
    """

    arrays: dict[str, list[int]]
    columns: dict[str, list[str]]
    categories: dict[str, list[str]]
    labelled: list[str]

    @classmethod
    def of(cls, traced: Traced, labelled: Collection[str] = ()) -> Record:
        given = traced.run.model, traced.run.args, traced.run.kwargs
        frames = ((n, v) for n, v in named_leaves(*given).items() if isinstance(v, pd.DataFrame))
        return cls(
            {n: [checksum(v), *map(int, v.shape)] for n, v in named_arrays(*given).items()},
            {name: [*map(str, frame.columns)] for name, frame in frames},
            {
                name: [*map(str, value.categories)]
                for name, value in named_categoricals(*given).items()
                if is_among(value.codes, traced.density.program.constants)
            },
            [*labelled],
        )

    def as_text(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_text(cls, text: str) -> Record:
        return cls(**json.loads(text))

    def check_tables(
        self, new: Record, outcomes: Collection[str], matched: Collection[list[str]]
    ) -> None:
        """`matched` has the labels of each dimension that is matched by label."""
        for name in self.columns.keys() & new.columns.keys():
            # An outcome that is to be predicted may be left out.
            old = [c for c in self.columns[name] if c in new.columns[name] or c not in outcomes]
            if old != new.columns[name]:
                raise ValueError(
                    f"Argument {name} was fitted with the columns {self.columns[name]}, and now "
                    f"has {new.columns[name]}. Pass the fitted ones, in their order."
                )
        for name in self.categories.keys() & new.categories.keys():
            old, now = self.categories[name], new.categories[name]
            if now[: len(old)] != old[: len(now)] and now not in matched:
                raise ValueError(
                    f"Argument {name} has other categories than were fitted, so its codes mean "
                    "other groups. Put the fitted ones first, with cat.set_categories, or give "
                    "them as coords to both to_arviz and predict."
                )

    def replaced(self, new: Record) -> set[str]:
        """The arrays that have other values in the same shape."""
        pairs = ((n, old, new.arrays[n]) for n, old in self.arrays.items() if n in new.arrays)
        return {name for name, old, now in pairs if old[0] != now[0] and old[1:] == now[1:]}

    def unlike(self, outcomes: Collection[np.ndarray]) -> set[str]:
        """The arrays that have as many rows as one of these outcomes, and are none of them."""
        sums, lengths = {*map(checksum, outcomes)}, {each.shape[:1] for each in outcomes}
        return {
            n for n, own in self.arrays.items() if own[0] not in sums and tuple(own[1:2]) in lengths
        }
