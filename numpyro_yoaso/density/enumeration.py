"""Which discrete sites can be summed over exactly, and along which independent rows."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.core.chunks import map_in_chunks
from numpyro_yoaso.core.jaxprs import sources
from numpyro_yoaso.density import markov
from numpyro_yoaso.density.categories import DiscreteSite
from numpyro_yoaso.density.dependence import Rows, depends, follow_rows
from numpyro_yoaso.density.description import Description

# An exact sum is used if it takes few model runs, or if all the runs together are small.
_FEW_RUNS, _MOST_RUNS, _SMALL_WORK, _MOST_STATES = 64, 2**14, 2**19, 32

Axes = tuple[int, ...]
# From the discrete sites' category indices to each site's scaled log density.
Densities = Callable[[dict[str, jax.Array]], dict[str, jax.Array]]


@dataclasses.dataclass(frozen=True)
class Group:
    """Discrete sites that interact, and the factors (sites' log densities) that depend on them.

    If `is_exact`, each factor's `axes` run over rows that are independent of one another. If
    `is_chain` too, the first of them is time, along which each row depends on the one before.
    """

    sites: tuple[DiscreteSite, ...]
    factors: tuple[str, ...]
    is_exact: bool = False
    axes: tuple[Axes, ...] = ()
    is_chain: bool = False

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
    def num_combinations(self) -> int:
        return math.prod(self.row_sizes)

    @property
    def num_runs(self) -> int:
        """How many runs of the model an exact sum takes."""
        return self.num_combinations ** (1 + self.is_chain)

    @property
    def summary(self) -> str:
        names = ", ".join(site.name for site in self.sites)
        return (
            f"{names} summed out{' as a chain' * self.is_chain}"
            if self.is_exact
            else f"{names} mean-field"
        )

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

    def tables(self, densities: Densities, runs_at_once: int) -> dict[str, jax.Array]:
        """Each factor's log density by (time, previous combination, combination, row).

        `densities` takes this group's indices. Without a chain, the first two axes have length 1.
        """
        count, first = self.num_combinations, self.sites[0]
        length = first.shape[self.axes_of(first.name)[0]] if self.is_chain else 1
        is_even = (np.arange(length) % 2 == 0)[:, None]

        def costs(run: jax.Array) -> dict[str, jax.Array]:
            # Alternating between two combinations shows every time each pair, in one order.
            by_time = jnp.where(is_even, run % count, run // count)
            rows = jnp.broadcast_to(by_time, (length, self.num_rows // length))
            found = densities(self.indices(rows if self.is_chain else run))
            return {name: self.to_rows(name, found[name]).sum(1) for name in self.factors}

        def arrange(table: jax.Array) -> jax.Array:
            table = table.reshape(-1, count, length, self.num_rows // length)
            if self.is_chain:
                table = markov.possible(jnp.where(is_even, table, table.swapaxes(0, 1)))
            return jnp.moveaxis(table, 2, 0)

        return jax.tree.map(arrange, map_in_chunks(costs, jnp.arange(self.num_runs), runs_at_once))


def find_groups(
    sites: list[DiscreteSite], description: Description, densities: Densities
) -> tuple[Group, ...]:
    """Split the sites into groups that share no factor, each with its best way to be summed."""
    zeros = {site.name: jax.ShapeDtypeStruct(site.shape, jnp.result_type(int)) for site in sites}
    traced, shapes = jax.make_jaxpr(lambda indices: densities(indices), return_shape=True)(zeros)
    inputs, outputs = sorted(zeros), sorted(shapes)
    found = sources(traced.jaxpr, [frozenset({name}) for name in inputs])
    causes = dict(zip(outputs, found, strict=True))
    causes |= {name: causes[name] | {name} for name in zeros}
    components: list[set[str]] = []
    for cause in filter(None, causes.values()):
        joined = set(cause).union(*(c for c in components if c & cause))
        components = [*(c for c in components if not c & cause), joined]

    def follow(axes: dict[str, int]) -> dict[str, Any]:
        states = [Rows(axes[name]) if name in axes else None for name in inputs]
        return dict(zip(outputs, follow_rows(traced.jaxpr, states), strict=True))

    groups = []
    for names in components:
        factors = tuple(name for name in description.sites if causes[name] & names)
        group = Group(tuple(site for site in sites if site.name in names), factors)
        exact = _along_rows(group, description, follow)
        work = sum(shapes[name].size for name in factors)
        groups.append(exact if exact and _is_affordable(exact, work) else group)
    return tuple(groups)


def _along_rows(group: Group, description: Description, follow: Callable) -> Group | None:
    """With every axis along which its rows provably stay apart, or form a chain."""
    first, described = group.sites[0], description.sites
    found: list[tuple[bool, list[int]]] = []
    plates = set()
    for axis, size in enumerate(first.shape[: len(described[first.name].batch_shape)]):
        plate = described[first.name].plate_at(axis)
        starts = {site.name: described[site.name].axis_of(plate, size) for site in group.sites}
        starts[first.name] = axis
        if None in starts.values():
            continue
        # A uniform prior does not depend on its own site, but has its rows.
        own = {name: Rows(at) for name, at in starts.items()}
        states = follow(starts)
        rows: list = [
            states[name] if depends(states[name]) else own.get(name) for name in group.factors
        ]
        is_apart = all(isinstance(state, Rows) for state in rows)
        if is_apart and all(rows[group.factors.index(n)].axis == at for n, at in starts.items()):
            found.append((any(state.lag for state in rows), [state.axis for state in rows]))
            plates.add(plate)
    chains = [each for each in found if each[0]][:1]
    kept = chains + [each for each in found if not each[0]]
    # A conditional on a minibatch is right only for latents that belong to its rows.
    frames = (frame for name in group.factors for frame in described[name].frames)
    if any(frame.batch < frame.size and frame.name not in plates for frame in frames):
        return None
    axes = tuple(tuple(at[i] for _, at in kept) for i in range(len(group.factors)))
    return dataclasses.replace(group, is_exact=True, axes=axes, is_chain=bool(chains))


def _is_affordable(group: Group, work: int) -> bool:
    sizes = group.row_sizes
    if sum(size > 1 for size in sizes) > _MOST_RUNS.bit_length():
        return False
    runs, plain = group.num_runs, max(_FEW_RUNS, 2 * sum(sizes))
    is_few = runs <= plain or (group.is_chain and group.num_combinations <= _MOST_STATES)
    return is_few or (runs <= _MOST_RUNS and runs * work <= _SMALL_WORK)
