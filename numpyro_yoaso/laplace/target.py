"""The posterior through a map that makes it nearly a standard normal, for steps and for chains."""

from typing import NamedTuple, Protocol

import numpy as np

from numpyro_yoaso.density.gradients import LANES, Gradients
from numpyro_yoaso.laplace.pullback import HostMap
from numpyro_yoaso.laplace.shares import Share
from numpyro_yoaso.laplace.transport import Table


class Point(NamedTuple):
    """Positions, a row for each lane, with what the target says of them."""

    position: Table
    latents: Table
    energy: Table
    grad: Table  # of the log density


class Evaluator(Protocol):
    """A `Target`, or its twin in JAX."""

    def __call__(self, position: Table, /) -> Point: ...


class Target(NamedTuple):
    """Without a map, positions are the latents themselves. `share` is one mode's of the density."""

    gradients: Gradients
    map: HostMap | None
    share: Share | None = None

    @property
    def cost(self) -> float:
        """About how many nanoseconds a gradient takes."""
        return self.gradients.cost + (self.map.cost if self.map else 0)

    def latents(self, positions: np.ndarray) -> np.ndarray:
        if self.map is None:
            return positions
        parts = np.split(positions, range(LANES, len(positions), LANES))
        return np.concatenate([self.map(part).latents for part in parts])

    def __call__(self, position: np.ndarray) -> Point:
        done = self.map(position) if self.map else None
        densities, grads = self.gradients(latents := done.latents if done else position)
        if self.share:
            (log_shares, slopes), grads = self.share(latents), grads.copy()
            densities = densities + log_shares
            grads[:, self.share.entries] += slopes
        if self.map and done:
            densities, grads = densities + done.volume, self.map.pull(done, grads)
        return Point(position, latents, -densities, grads)
