"""The one enumerator: exact sums over a group of discrete latents, and draws of them."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp
from jax.typing import ArrayLike

from numpyro_yoaso.core.chunks import chunk_size_for, map_in_chunks
from numpyro_yoaso.core.layout import Shape
from numpyro_yoaso.density import markov
from numpyro_yoaso.density.density import Arrays, Density
from numpyro_yoaso.density.groups import Factor, Group, RowAxes

# A variable's name, that of its previous step, or the number of some rows.
Dim = str | int
# Uniform noise for a site, in a shape. Inverse CDFs suit stratified draws.
Levels = Callable[[str, Shape], jax.Array]


def _previous(name: str) -> str:
    return f"{name}$previous"


class Table(NamedTuple):
    """An array whose axes have names."""

    dims: tuple[Dim, ...]
    values: jax.Array

    @classmethod
    def of_rows(cls, array: jax.Array, rows: RowAxes, reduce: Callable = jnp.sum) -> Table:
        """A site's array, reduced over the axes that are no rows."""
        axes = sorted(rows, key=lambda pair: pair[1])
        others = tuple(a for a in range(array.ndim) if a not in [axis for _, axis in axes])
        return cls(tuple(number for number, _ in axes), reduce(array, others))

    @property
    def sizes(self) -> dict[Dim, int]:
        return dict(zip(self.dims, self.values.shape, strict=True))

    def along(self, dims: Sequence[Dim]) -> jax.Array:
        """With an axis for each of `dims`, of length 1 where it has none."""
        order = [self.dims.index(dim) for dim in dims if dim in self.dims]
        return self.values.transpose(order).reshape([self.sizes.get(dim, 1) for dim in dims])

    def spread(self, rows: RowAxes, shape: Shape) -> jax.Array:
        """The inverse of `of_rows`, for a site of that shape."""
        numbers = {axis: number for number, axis in rows}
        return jnp.broadcast_to(self.along([numbers.get(a, -1) for a in range(len(shape))]), shape)

    def times(self, other: Table) -> Table:
        return self._replace(values=self.values * other.along(self.dims))

    def __neg__(self) -> Table:
        return self._replace(values=-self.values)

    def summed_to(self, rows: Collection[int]) -> Table:
        """The product of the densities over any other rows."""
        gone = [i for i, dim in enumerate(self.dims) if isinstance(dim, int) and dim not in rows]
        return Table(
            tuple(d for i, d in enumerate(self.dims) if i not in gone), self.values.sum(gone)
        )

    def at(self, chosen: Mapping[str, Table]) -> Table:
        """With these variables fixed, row by row."""
        table = self
        for name in (name for name in chosen if name in self.dims):
            dims = [*dict.fromkeys([*table.dims, *chosen[name].dims])]
            index = chosen[name].along(dims)
            values = jnp.take_along_axis(table.along(dims), index, axis := dims.index(name))
            table = Table(tuple(dim for dim in dims if dim != name), values.squeeze(axis))
        return table


def _added(tables: Iterable[Table]) -> Table:
    tables = [*tables]
    # The rows lie last, where XLA works on many at once.
    dims = sorted(
        dict.fromkeys(d for t in tables for d in t.dims), key=lambda d: isinstance(d, int)
    )
    return Table(tuple(dims), functools.reduce(jnp.add, [t.along(dims) for t in tables]))


class Enumeration:
    """An exact group, given the other inputs of a density."""

    def __init__(self, density: Density, group: Group, inputs: Mapping[str, ArrayLike]) -> None:
        self.density, self.group, self.inputs = density, group, inputs
        self.variables = {variable.name: variable for variable in group.variables}
        self.sites = sites = density.description.sites
        self.entries = {n: v.entries_in_a_row(sites[n].shape) for n, v in self.variables.items()}
        self.counts = {n: v.categories.size ** self.entries[n] for n, v in self.variables.items()}
        self.lengths = {n: sites[f.name].batch_shape[a] for f in group.factors for n, a in f.rows}
        self.weights = density.only("scale", "mask", of=[f.name for f in group.factors])(inputs)

    def value(self, name: str, combination: Table) -> jax.Array:
        """A site's value, from the number of each row's combination of categories."""
        variable = self.variables[name]
        size, shape = variable.categories.size, variable.categories.shape_in(self.sites[name].shape)
        index, axes = combination.spread(variable.rows, shape), [axis for _, axis in variable.rows]
        if self.entries[name] != 1:
            within = [1 if axis in axes else length for axis, length in enumerate(shape)]
            index = index // (size ** np.arange(self.entries[name])).reshape(within) % size
        return variable.categories.value(index)

    def _is_even(self, name: str) -> Table:
        time = self.variables[name].time
        assert time is not None
        return Table((time,), jnp.arange(self.lengths[time]) % 2 == 0)

    def _tabulate(self, factors: list[Factor], is_scaled: bool) -> dict[str, Table]:
        """Factors with the same parents, at each combination of those."""
        parents, lagged = factors[0].parents, factors[0].lagged
        dims = [*parents, *map(_previous, lagged)]
        counts = [self.counts[n] for n in parents + lagged]
        density = self.density.only("log_prob", of=[factor.name for factor in factors])

        def costs(run: jax.Array) -> Arrays:
            digits = dict(
                zip(dims, jnp.unravel_index(run, counts) if dims[1:] else [run], strict=True)
            )
            chosen = {name: Table((), digits[name]) for name in parents}
            for name in lagged:
                # Alternating between two combinations shows every time each pair, in one order.
                time, is_even = self._is_even(name)
                chosen[name] = Table(
                    time, jnp.where(is_even, digits[name], digits[_previous(name)])
                )
            found = density({**self.inputs, **{n: self.value(n, chosen[n]) for n in parents}})
            scales = self.weights["scale"] if is_scaled else {}
            terms = {
                n: value * scales[n] if n in scales else value
                for n, value in found["log_prob"].items()
            }
            return {f.name: Table.of_rows(terms[f.name], f.rows).values for f in factors}

        runs = jnp.arange(math.prod(counts))
        found = map_in_chunks(costs, runs, chunk_size_for(density.program.width))
        tables = {}
        for name, _, _, rows in factors:
            numbers = [number for number, _ in sorted(rows, key=lambda pair: pair[1])]
            own: tuple[Dim, ...] = *dims, *numbers
            values = found[name].reshape(*counts, *found[name].shape[1:])
            for parent in lagged:
                swapped = values.swapaxes(own.index(parent), own.index(_previous(parent)))
                values = jnp.where(self._is_even(parent).along(own), values, swapped)
            tables[name] = Table(own, markov.possible(values) if self.group.is_chain else values)
        return tables

    def _tables(self, is_scaled: bool) -> dict[str, Table]:
        alike: dict[tuple[tuple[str, ...], ...], list[Factor]] = {}
        for factor in self.group.factors:
            alike.setdefault((factor.parents, factor.lagged), []).append(factor)
        return {n: t for own in alike.values() for n, t in self._tabulate(own, is_scaled).items()}

    def _gather(self, step: tuple[str, ...], tables: list[Table]) -> tuple[Table, list[Table]]:
        """The sum of the tables that hold a step's variables, on its rows; and the other tables."""
        dims, rows = {*step, *map(_previous, step)}, self.variables[step[0]].numbers
        inside = [table.summed_to(rows) for table in tables if dims & {*table.dims}]
        return _added(inside), [table for table in tables if not dims & {*table.dims}]

    def _as_chain(self, step: tuple[str, ...], joint: Table) -> tuple[jax.Array, tuple[Dim, ...]]:
        """The axes (time, previous state, state, *others), and the names of the others."""
        own = *self._is_even(step[0]).dims, *map(_previous, step), *step
        others = tuple(dim for dim in joint.dims if dim not in own)
        values, counts = joint.along([*own, *others]), [self.counts[name] for name in step]
        rest = values.shape[len(own) :]
        values = jnp.broadcast_to(values, (len(values), *counts, *counts, *rest))
        return values.reshape(len(values), *[math.prod(counts)] * 2, *rest), others

    def _sum_out(self, step: tuple[str, ...], joint: Table) -> Table:
        if (time := self.variables[step[0]].time) is None:
            others = tuple(dim for dim in joint.dims if dim != step[0])
            return Table(others, logsumexp(joint.values, joint.dims.index(step[0])))
        steps, others = self._as_chain(step, joint)
        return Table((time, *others), markov.log_total(steps))

    def _scale(self, name: str) -> Table:
        if name not in self.weights["scale"]:
            return Table((), jnp.ones(()))
        scale = jnp.broadcast_to(self.weights["scale"][name], self.sites[name].batch_shape)
        return Table.of_rows(scale, self.variables[name].rows, jnp.mean)

    @functools.cached_property
    def _eliminated(self) -> tuple[list[Table], list[Table]]:
        """Each step's unscaled table, and those that are left at the end."""
        tables, joints = [*self._tables(is_scaled=True).values()], []
        for step in self.group.order:
            joint, tables = self._gather(step, tables)
            # A scale weighs a row as a whole, and does not sharpen its conditional.
            scale = self._scale(step[0])
            joints.append(joint.times(scale._replace(values=1 / scale.values)))
            tables.append(self._sum_out(step, joints[-1]).times(scale))
        return joints, tables

    def _padding(self, name: str) -> jax.Array | float:
        """Each masked entry is uniform and independent of the rest, and is no part of the model."""
        site, categories = self.sites[name], self.variables[name].categories
        if not site.is_masked:  # A scalar mask(False) marks a flat prior, whose latent does count.
            return 0.0
        entries = math.prod(categories.shape_in(site.shape)) // math.prod(site.batch_shape)
        is_masked = ~jnp.broadcast_to(self.weights["mask"][name], site.batch_shape)
        return is_masked * (entries * math.log(categories.size))

    def log_marginal(self) -> list[jax.Array]:
        """Terms of the log density of the group's factors, with the group summed out."""
        masked = (name for name in self.variables if self.sites[name].is_masked)
        padding = [-self._padding(name) * self.weights["scale"].get(name, 1) for name in masked]
        return [*(table.values for table in self._eliminated[1]), *map(jnp.asarray, padding)]

    def _with_previous(self, chosen: Mapping[str, Table]) -> dict[str, Table]:
        """At the first time, no table depends on the previous state."""
        shifted = {
            _previous(name): table._replace(
                values=jnp.roll(table.values, 1, table.dims.index(time))
            )
            for name, table in chosen.items()
            if (time := self.variables[name].time) is not None
        }
        return {**chosen, **shifted}

    def draw(self, levels: Levels | None) -> tuple[dict[str, Table], Arrays]:
        """Each row's combination, from the posterior, and the sites' log probabilities.

        Then `log p - log q` does not depend on the draw, and its gradient is that of the model
        with the group summed out. Without `levels`, each is the likeliest given the earlier ones.
        """
        chosen: dict[str, Table] = {}
        log_q = {n: jnp.zeros(self.sites[n].batch_shape) + self._padding(n) for n in self.variables}
        for step, joint in zip(self.group.order[::-1], self._eliminated[0][::-1], strict=True):
            joint, first = joint.at(self._with_previous(chosen)), self.variables[step[0]]
            if first.time is None:
                rows = tuple(dim for dim in joint.dims if dim != first.name)
                log_probs = jax.nn.log_softmax(joint.along([first.name, *rows]), 0)
                picked = markov.pick(log_probs, levels and levels(first.name, log_probs.shape[1:]))
                own = jnp.take_along_axis(log_probs, picked[None], 0)[0]
            else:
                steps, others = self._as_chain(step, joint)
                rows, shape = (first.time, *others), (len(steps), *steps.shape[3:])
                picked, own = markov.draw_path(steps, levels and levels(first.name, shape))
            digits = jnp.unravel_index(picked, [self.counts[name] for name in step])
            chosen |= {name: Table(rows, each) for name, each in zip(step, digits, strict=True)}
            batch = self.sites[first.name].batch_shape
            share = own.size / max(math.prod(batch), 1)
            log_q[first.name] += share * Table(rows, own).spread(first.rows, batch)
        return chosen, log_q

    def left_out(self, terms: Collection[str], chosen: Mapping[str, Table]) -> jax.Array | None:
        """The log density of each entry of these factors given all else, its own latents summed.

        Given a row's own latent, its observation is nearly explained by itself, and leave-one-out
        estimates fail. Latents that several observations share stay as they were `chosen`. None
        if all do.
        """
        factor = next(factor for factor in self.group.factors if factor.name in terms)
        rows, batch = {number for number, _ in factor.rows}, self.sites[factor.name].batch_shape
        own = [name for name, variable in self.variables.items() if rows <= variable.numbers]
        if not own or math.prod(self.lengths[number] for number in rows) != math.prod(batch):
            return None
        shared = self._with_previous({n: t for n, t in chosen.items() if n not in own})
        tables = {name: table.at(shared) for name, table in self._unscaled.items()}
        # All the tables, and all but these factors', go through the same steps.
        whole, rest = [*tables.values()], [t for name, t in tables.items() if name not in terms]
        for step in (step for step in self.group.order if step[0] in own):
            (joint, whole), (without, rest) = self._gather(step, whole), self._gather(step, rest)
            if self.variables[step[0]].time in rows:
                (steps, others), time = self._as_chain(step, joint), self._is_even(step[0]).dims
                term = self._as_chain(step, _added([joint, -without]))[0]
                whole.append(Table((*time, *others), markov.left_out(steps, term)))
            else:
                whole.append(self._sum_out(step, joint))
                rest.append(self._sum_out(step, without))
        parts = [*whole, *(-table for table in rest)]
        found = _added(table.summed_to(rows) for table in parts if rows <= {*table.dims})
        return found.spread(factor.rows, batch)

    @functools.cached_property
    def _unscaled(self) -> dict[str, Table]:
        return self._tables(is_scaled=False)
