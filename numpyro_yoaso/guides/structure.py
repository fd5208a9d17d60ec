"""Which discrete sites can be summed over exactly, and along which independent rows."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.ops.provenance import eval_provenance

from numpyro_yoaso.model.runs import ModelRun
from numpyro_yoaso.model.sites import base_distribution, binary, is_one_hot, subsampled_plates

# An exact sum is used if it takes few model runs, or if all the runs together are small.
_FEW_RUNS, _MOST_RUNS, _SMALL_WORK = 64, 2**14, 2**19

Axes = tuple[int, ...]
# From the discrete sites' category indices to each site's scaled log density.
Densities = Callable[[dict[str, jax.Array]], dict[str, jax.Array]]


@dataclasses.dataclass(frozen=True)
class DiscreteSite:
    """A latent with `size` categories, and one category index for each entry of `shape`."""

    name: str
    shape: tuple[int, ...]
    size: int
    lowest: int | None  # the value of category 0; None for one-hot values
    dtype: Any

    @classmethod
    def of(cls, site: dict) -> "DiscreteSite":
        name, value, fn = site["name"], site["value"], base_distribution(site["fn"])
        support, shape, dtype = fn.support, jnp.shape(value), jnp.result_type(value)
        if is_one_hot(support):
            return cls(name, shape[:-1], shape[-1], None, dtype)
        if isinstance(support, type(constraints.boolean) | type(binary)):
            return cls(name, shape, 2, 0, dtype)
        if isinstance(support, constraints.integer_interval):
            lowest, highest = int(np.min(support.lower_bound)), int(np.max(support.upper_bound))
            return cls(name, shape, highest - lowest + 1, lowest, dtype)
        raise ValueError(
            f"Latent site {name!r} is {type(fn).__name__}, whose values are unbounded or cannot be "
            "listed, so no guide can be built for it. If it is data, pass the data. Otherwise "
            "truncate it to a Categorical, sum it out, or write a guide and use Score_ELBO."
        )

    def value(self, index: jax.Array) -> jax.Array:
        if self.lowest is None:
            return jax.nn.one_hot(index, self.size, dtype=self.dtype)
        return (index + self.lowest).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Group:
    """Discrete sites that interact, and the factors (sites' log densities) that depend on them.

    If `is_exact`, each factor's `axes` run over rows that are independent of one another.
    """

    sites: tuple[DiscreteSite, ...]
    factors: tuple[str, ...]
    is_exact: bool = False
    axes: tuple[Axes, ...] = ()

    def resized(self, indices: dict[str, Any]) -> "Group":
        """For sites of the shapes of `indices`."""
        sites = tuple(dataclasses.replace(s, shape=indices[s.name].shape) for s in self.sites)
        return dataclasses.replace(self, sites=sites)

    def axes_of(self, name: str) -> Axes:
        return self.axes[self.factors.index(name)]

    @property
    def num_rows(self) -> int:
        first = self.sites[0]
        return math.prod(first.shape[axis] for axis in self.axes_of(first.name))

    @property
    def row_sizes(self) -> list[int]:
        """The number of categories of each entry in one row."""
        return [s.size for s in self.sites for _ in range(math.prod(s.shape) // self.num_rows)]

    @property
    def num_runs(self) -> int:
        """How many runs of the model an exact sum takes."""
        return math.prod(self.row_sizes)

    @property
    def summary(self) -> str:
        names = ", ".join(site.name for site in self.sites)
        return f"{names} summed out" if self.is_exact else f"{names} mean-field"

    def to_rows(self, name: str, array: Any) -> jax.Array:
        axes = self.axes_of(name)
        return jnp.moveaxis(array, axes, range(len(axes))).reshape(self.num_rows, -1)

    def from_rows(self, name: str, rows: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        axes = self.axes_of(name)
        moved = [shape[i] for i in axes] + [n for i, n in enumerate(shape) if i not in axes]
        rows = jnp.broadcast_to(rows, (self.num_rows, math.prod(shape) // self.num_rows))
        return jnp.moveaxis(rows.reshape(moved), range(len(axes)), axes)

    def indices(self, combination: jax.Array) -> dict[str, jax.Array]:
        """The sites' indices, from the number of each row's combination of categories."""
        sizes = np.array(self.row_sizes)
        digits = combination.reshape(-1, 1)
        if len(sizes) > 1:
            digits = digits // (np.cumprod(sizes) // sizes) % sizes
        ends = np.cumsum([math.prod(site.shape) // self.num_rows for site in self.sites])
        parts = zip(self.sites, jnp.split(digits, ends[:-1], axis=1), strict=True)
        return {site.name: self.from_rows(site.name, part, site.shape) for site, part in parts}

    def row_costs(self, densities: dict[str, jax.Array]) -> jax.Array:
        return sum(self.to_rows(name, densities[name]).sum(1) for name in self.factors)  # type: ignore[return-value]


def find_groups(sites: list[DiscreteSite], trace: dict, run: ModelRun) -> tuple[Group, ...]:
    """Split the sites into groups that share no factor, each with its best way to be summed."""

    def densities(indices: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return run.densities({site.name: site.value(indices[site.name]) for site in sites})

    zeros = {site.name: jnp.zeros(site.shape, int) for site in sites}
    causes = eval_provenance(lambda **indices: densities(indices), **zeros)
    causes |= {name: causes[name] | {name} for name in zeros}
    components: list[set[str]] = []
    for cause in filter(None, causes.values()):
        joined = set(cause).union(*(c for c in components if c & cause))
        components = [*(c for c in components if not c & cause), joined]
    shapes = {name: density.shape for name, density in jax.eval_shape(densities, zeros).items()}
    groups = []
    for names in components:
        factors = tuple(name for name in shapes if causes[name] & names)
        group = Group(tuple(site for site in sites if site.name in names), factors)
        exact = (
            candidate
            for candidate in _candidates(group, trace, shapes)
            if _is_affordable(candidate, shapes)
            and _rows_are_independent(candidate, sites, densities)
        )
        groups.append(next(exact, group))
    return tuple(groups)


def _candidates(group: Group, trace: dict, shapes: dict) -> Iterator[Group]:
    """Rows along the shared plates, or along an axis that has no plate, or one row for all."""

    def along(axes: list[Axes]) -> Group:
        return dataclasses.replace(group, is_exact=True, axes=tuple(axes))

    frames = [{f.name: f.dim for f in trace[name]["cond_indep_stack"]} for name in group.factors]
    ranks = [len(shapes[name]) for name in group.factors]
    shared = sorted(set.intersection(*map(set, frames)))
    # A conditional on a minibatch is right only for latents that belong to its rows.
    subsampled = subsampled_plates(trace).keys() & set().union(*frames)
    for count in range(len(shared), 0, -1):
        for plates in itertools.combinations(shared, count):
            if subsampled <= set(plates):
                yield along(
                    [tuple(r + f[p] for p in plates) for f, r in zip(frames, ranks, strict=True)]
                )
    if not subsampled:
        for size in shapes[group.sites[0].name]:
            if all(size in shapes[name] for name in group.factors):
                yield along([(shapes[name].index(size),) for name in group.factors])
        yield along([() for _ in group.factors])


def _is_affordable(group: Group, shapes: dict) -> bool:
    sizes = group.row_sizes
    if sum(size > 1 for size in sizes) > _MOST_RUNS.bit_length():
        return False
    runs, work = math.prod(sizes), sum(math.prod(shapes[name]) for name in group.factors)
    return runs <= max(_FEW_RUNS, 2 * sum(sizes)) or (
        runs <= _MOST_RUNS and runs * work <= _SMALL_WORK
    )


def _rows_are_independent(group: Group, sites: list[DiscreteSite], densities: Densities) -> bool:
    """Change some rows and see that the others' costs stay. A plate's word is not enough.

    The rows are split by each bit of their number, both ways, which separates every pair.
    """
    rng, runs = np.random.default_rng(0), math.prod(group.row_sizes)
    others: dict[str, Any] = {site.name: np.zeros(site.shape, np.int32) for site in sites}

    def costs(combinations: np.ndarray) -> jax.Array:
        return group.row_costs(densities(others | group.indices(jnp.asarray(combinations))))

    numbers = np.arange(group.num_rows)
    bits = (group.num_rows - 1).bit_length()
    # Few rows make few splits, so those are repeated to meet more combinations.
    for bit in list(range(bits)) * (1 + 8 // max(bits, 1) if bits < 6 else 1):
        before = rng.integers(runs, size=group.num_rows)
        after = (before + rng.integers(1, max(runs, 2), size=group.num_rows)) % runs
        reference = costs(before)
        for side in 0, 1:
            kept = (numbers >> bit) & 1 == side
            changed = costs(np.where(kept, before, after))
            stays = jnp.all((changed == reference) | jnp.isnan(reference) | ~kept)
            # Traced data cannot be checked, and the fallback is right for any model.
            if isinstance(stays, jax.core.Tracer) or not stays:
                return False
    return True
