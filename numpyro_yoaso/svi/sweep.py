"""Which rows of a subsampled plate an estimate's draws see."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.core import keys


class Plate(NamedTuple):
    name: str
    size: int
    batch: int


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Minibatches that cover the rows between them, so that their noise cancels in the mean.

    Attributes:
        plates: The subsampled plates that draw their own rows.
        is_whole: Whether all the rows are few enough to run at once, as one batch.
    """

    plates: tuple[Plate, ...] = ()
    is_whole: bool = False

    @property
    def steps_in_a_pass(self) -> int:
        return max((plate.size // plate.batch for plate in self.plates), default=1)

    @property
    def length(self) -> int:
        """How many of an estimate's batches cover the rows."""
        return 1 if self.is_whole else self.steps_in_a_pass

    @property
    def batches_in_a_draw(self) -> float:
        """The cost of an estimate's draw, against a step's."""
        return math.prod(p.size / p.batch for p in self.plates) if self.is_whole else 1

    def rows(self, seed: jax.Array, number: jax.Array) -> dict[str, jax.Array]:
        """Batch `number`: a row from each stretch of the data. Every row is equally likely."""
        if self.is_whole:
            return {plate.name: jnp.arange(plate.size) for plate in self.plates}
        rows = {}
        for index, (name, size, batch) in enumerate(self.plates):
            width = size // batch
            key = keys.point_key(keys.reseed(seed, ~(number // width)), index, "iid")
            shifts = jax.random.randint(key, (batch + 1,), 0, np.append([width] * batch, size))
            firsts = jnp.asarray(np.arange(batch) * size // batch)
            rows[name] = (firsts + (shifts[:-1] + number) % width + shifts[-1]) % size
        return rows
