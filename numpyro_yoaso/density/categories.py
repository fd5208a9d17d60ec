"""The values that a model's discrete latents can take."""

import dataclasses
import itertools
from collections.abc import Collection

import jax
import numpy as np

from numpyro_yoaso.core.chunks import in_lanes
from numpyro_yoaso.density.density import Traced
from numpyro_yoaso.distributions.constraints import is_one_hot

_TRIALS = 4096  # of the values of the latents that a support depends on


@dataclasses.dataclass(frozen=True)
class Categories:
    """A latent each of whose entries has `size` categories, numbered from 0."""

    name: str
    size: int
    lowest: int | None  # the value of category 0; None for one-hot values

    def value(self, index: jax.Array) -> jax.Array:
        return jax.nn.one_hot(index, self.size) if self.lowest is None else index + self.lowest

    def shape_in(self, value_shape: tuple[int, ...]) -> tuple[int, ...]:
        """That of the category numbers."""
        return value_shape[:-1] if self.lowest is None else value_shape


def find_categories(traced: Traced, names: Collection[str]) -> list[Categories]:
    """In the model's order. A support covers all that it can be, whatever it depends on."""
    found: list[Categories] = []
    for name, site in traced.description.of_kind("discrete").items():
        if name not in names:
            continue
        if name not in traced.density.shapes["lowest"]:
            raise ValueError(
                f"Latent site {name!r} is {site.family}, whose values are unbounded or cannot be "
                "listed, so no guide can be built for it. If it is data, pass them. Otherwise "
                "truncate it to a Categorical, sum it out, or write a guide and use Score_ELBO."
            )
        lows, highs = (traced.known[end].get(name) for end in ("lowest", "highest"))
        if lows is None or highs is None:
            lows, highs = _bounds_on_trial(traced, found, name)
        lowest, highest = int(np.min(lows)), int(np.max(highs))
        if site.support is not None and is_one_hot(site.support):
            found.append(Categories(name, site.shape[-1], None))
        else:
            found.append(Categories(name, highest - lowest + 1, lowest))
    return found


def _bounds_on_trial(
    traced: Traced, earlier: list[Categories], name: str
) -> tuple[jax.Array, jax.Array]:
    density, sites = traced.density.only("lowest", "highest", of=[name]), traced.description.sites
    causes = density.causes("lowest")[name] | density.causes("highest")[name]
    if continuous := sorted(causes & traced.description.of_kind("continuous").keys()):
        raise ValueError(
            f"The values that {name!r} can take depend on the continuous latents {continuous}, so "
            "they cannot be listed. Use a Categorical over a fixed range."
        )
    parents = [parent for parent in earlier if parent.name in causes]

    def bounds(trial: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        found = density({parent.name: parent.value(trial[parent.name]) for parent in parents})
        return found["lowest"][name], found["highest"][name]

    # Each site's entries at their extremes, then in step through all values, then at random.
    extremes = itertools.product(*((0, parent.size - 1) for parent in parents))
    in_step = itertools.product(*(range(parent.size) for parent in parents))
    listed = np.array([*itertools.islice(itertools.chain(extremes, in_step), _TRIALS * 3 // 4)])
    rng, trials = np.random.default_rng(0), {}
    for i, parent in enumerate(parents):
        shape = _TRIALS, *parent.shape_in(sites[parent.name].shape)
        trials[parent.name] = rng.integers(parent.size, size=shape, dtype=np.int32)
        trials[parent.name].T[..., : len(listed)] = listed[:, i]
    with jax.ensure_compile_time_eval():
        return jax.jit(in_lanes(bounds) if parents else bounds)(trials)
