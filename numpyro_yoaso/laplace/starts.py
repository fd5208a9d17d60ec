"""Where to start a search for modes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from scipy.special import expit

from numpyro_yoaso.core.layout import Packing, floats
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.density import Density
from numpyro_yoaso.density.description import Description
from numpyro_yoaso.density.gradients import Gradients
from numpyro_yoaso.laplace.mixtures import Mixture

if TYPE_CHECKING:
    from numpyro_yoaso.laplace.search import Peak

_MOST_LEVELS = 8  # of priors that depend on each other


def _place(given: tuple[Density, Packing], point: jax.Array, noise: jax.Array) -> jax.Array:
    """Each latent `noise` away from the middle of its prior, as `point` sets that prior."""
    density, packing = given
    # A model that runs only on a minibatch has other shapes than its guide.
    names = [name for name, like in density.inputs if packing.shapes.get(name) == like.shape]
    values, own = packing.split(point), packing.split(noise)
    found = density({name: values[name] for name in names})
    for name in names:
        middle = jnp.nan_to_num(found["middle"][name], nan=0, posinf=0, neginf=0)
        own[name] = middle + jnp.nan_to_num(found["spread"].get(name, 1.0)) * own[name]
    return packing.join(own)


def from_priors(call: Compiler, density: Density, packing: Packing) -> Callable:
    """From noise to a point where the priors lie. For a Normal prior, that is a draw."""
    given, vector = (density.only("middle", "spread"), packing), floats(packing.size)
    program = call.ahead(_place, given, vector, vector, work=0)

    def place(noise: np.ndarray) -> np.ndarray:
        point = noise = noise.astype(vector.dtype)
        for _ in range(_MOST_LEVELS):
            before, point = point, np.asarray(program(point, noise))
            if np.array_equal(before, point):
                break
        return point.astype(float)

    return place


@dataclasses.dataclass(frozen=True)
class Starts:
    """The user's start, the middle of the priors, then draws from them or as NumPyro's.

    Attributes:
        packing: The latents, and any parameters.
        place: As from `from_priors`.
        first: The entries that the user chose, with NaN for the others.
        gradients: If given, it chooses among the ways to split a mixture.
    """

    description: Description
    packing: Packing
    place: Callable[[np.ndarray], np.ndarray]
    first: np.ndarray
    seed: list[int]
    gradients: Gradients | None = None

    @functools.cached_property
    def mixture(self) -> Mixture | None:
        return Mixture.of(self.description, self.packing)

    @property
    def is_chosen(self) -> bool:
        return not np.isnan(self.first).all()

    def __call__(self, number: int) -> np.ndarray:
        is_chosen = ~np.isnan(self.first)
        if is_chosen.any():
            if not number:
                return self.first if is_chosen.all() else np.where(is_chosen, self.first, self(1))
            number -= 1
        # In mirrored pairs, so that a mode's reflection is found too.
        pair, sign = (number + 1) // 2, (-1) ** number
        rng = np.random.default_rng([*self.seed, pair])
        if pair and pair % 2 == 0:
            return sign * rng.uniform(-2, 2, self.packing.size)
        return self.place(sign * rng.normal(0, 1 if number else 0.01, self.packing.size))

    def split(self, mean: np.ndarray, sd: np.ndarray, turn: int) -> np.ndarray | None:
        """A mixture with the component whose turn it is split, and the least missed given up."""
        assert self.mixture
        points = self.mixture.splits(mean, sd, turn, [*self.seed, 0, turn])
        if self.gradients and len(points):
            return points[np.argmax(np.nan_to_num(self.gradients(points)[0], nan=-np.inf))]
        return points[-1] if len(points) else None

    def differing(self, one: Peak, other: Peak) -> list[str]:
        """The sites in which two modes are far apart, unless they only relabel a mixture."""
        order = self.mixture.relabelling(one, other, self.gradients) if self.mixture else None
        mean, sd = (other.mean, other.sd) if order is None else (other.mean[order], other.sd[order])
        is_apart = np.abs(one.mean - mean) > 2 * (one.sd + sd)
        if self.mixture and order is not None:
            is_apart[self.packing.positions(self.mixture.weights)] = False
        sites = self.description.sites
        for name in (
            n for n in self.packing.shapes if n in sites and sites[n].is_on(constraints.circular)
        ):
            at = self.packing.entries[name]  # The two ends of its cut meet.
            turns = expit(one.mean[at]) - expit(mean[at])
            is_apart[at] &= np.abs(turns - turns.round()) > 0.05
        return [name for name, at in self.packing.entries.items() if is_apart[at].any()]
