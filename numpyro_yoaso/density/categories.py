"""The values that a model's discrete latents can take."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from numpyro_yoaso.core.jaxprs import sources
from numpyro_yoaso.density.description import Description
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.density.sites import base_distribution, binary, is_one_hot

_TRIALS = 4096  # of the values of the latents that a support depends on


@dataclasses.dataclass(frozen=True)
class DiscreteSite:
    """A latent with `size` categories, and one category index for each entry of `shape`."""

    name: str
    shape: tuple[int, ...]
    size: int
    lowest: int | None  # the value of category 0; None for one-hot values
    dtype: Any

    def value(self, index: jax.Array) -> jax.Array:
        if self.lowest is None:
            return jax.nn.one_hot(index, self.size, dtype=self.dtype)
        return (index + self.lowest).astype(self.dtype)


def discrete_sites(run: ModelRun, description: Description) -> list[DiscreteSite]:
    """In the model's order. A support covers all that it can be, whatever it depends on."""
    found: dict[str, tuple] = {}

    def read() -> None:
        for name, site in run.trace_at_zero().items():
            if name in description.of_kind("discrete"):
                found[name] = _bounds(site), jnp.result_type(site["value"])

    jax.eval_shape(read)
    sites: list[DiscreteSite] = []
    for name, (bounds, dtype) in found.items():
        shape = description.sites[name].shape
        if bounds is None:
            sites.append(DiscreteSite(name, shape[:-1], shape[-1], None, dtype))
            continue
        if any(isinstance(bound, jax.Array) for bound in bounds):
            bounds = _widest_bounds(run, description, sites, name)
        lowest, highest = int(np.min(bounds[0])), int(np.max(bounds[1]))
        sites.append(DiscreteSite(name, shape, highest - lowest + 1, lowest, dtype))
    return sites


def _bounds(site: dict) -> tuple | None:
    """None for one-hot values."""
    fn = base_distribution(site["fn"])
    if is_one_hot(fn.support):
        return None
    if isinstance(fn.support, type(constraints.boolean) | type(binary)):
        return 0, 1
    if isinstance(fn.support, constraints.integer_interval):
        return fn.support.lower_bound, fn.support.upper_bound
    raise ValueError(
        f"Latent site {site['name']!r} is {type(fn).__name__}, whose values are unbounded or "
        "cannot be listed, so no guide can be built for it. If it is data, pass them. Otherwise "
        "truncate it to a Categorical, sum it out, or write a guide and use Score_ELBO."
    )


def _widest_bounds(
    run: ModelRun, description: Description, earlier: list[DiscreteSite], name: str
) -> tuple:
    def bounds(free: dict, indices: dict) -> Any:
        values = {site.name: site.value(indices[site.name]) for site in earlier}
        return [*map(jnp.asarray, _bounds(run.trace(values, free)[name]))]  # type: ignore[arg-type]

    continuous = description.of_kind("continuous")
    free = {n: np.zeros(site.free_shape, np.float32) for n, site in continuous.items()}
    indices = {site.name: np.zeros(site.shape, np.int32) for site in earlier}
    labels = [frozenset({n}) for n in (*sorted(free), *sorted(indices))]
    causes = frozenset().union(*sources(jax.make_jaxpr(bounds)(free, indices).jaxpr, labels))
    if unbounded := sorted(causes & free.keys()):
        raise ValueError(
            f"The values that {name!r} can take depend on the continuous latents {unbounded}, so "
            "they cannot be listed. Use a Categorical over a fixed range."
        )
    trials = _trials([site for site in earlier if site.name in causes])
    at: Callable = jax.vmap(lambda trial: bounds(free, indices | trial), axis_size=_TRIALS)
    with jax.ensure_compile_time_eval():
        return jax.jit(at)(trials) if trials else bounds(free, indices)


def _trials(parents: list[DiscreteSite]) -> dict[str, np.ndarray]:
    """Each site's entries at their extremes, then in step through all values, then at random."""
    rng = np.random.default_rng(0)
    extremes = itertools.product(*((0, site.size - 1) for site in parents))
    in_step = itertools.product(*(range(site.size) for site in parents))
    listed = np.array([*itertools.islice(itertools.chain(extremes, in_step), _TRIALS * 3 // 4)])
    trials = {}
    for i, site in enumerate(parents):
        trials[site.name] = rng.integers(site.size, size=(_TRIALS, *site.shape), dtype=np.int32)
        trials[site.name].T[..., : len(listed)] = listed[:, i]
    return trials
