"""Which discrete sites can be summed out exactly, along which independent rows, in which order."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from numpyro_yoaso.core.layout import Shape
from numpyro_yoaso.density.categories import Categories
from numpyro_yoaso.density.density import Density
from numpyro_yoaso.density.dependence import Rows, depends, follow_rows

# An exact sum is used if it takes few model runs, or if all the runs together are small.
_FEW_RUNS, _MOST_RUNS, _SMALL_WORK, _MOST_STATES = 64, 2**14, 2**19, 32

# Axes that run over the same independent rows share a number. These are (number, axis) pairs.
RowAxes = tuple[tuple[int, int], ...]
_Axis = tuple[str, int]  # of a site


class Variable(NamedTuple):
    """A discrete site. `time` numbers the rows along which it is a Markov chain, if it is one."""

    categories: Categories
    rows: RowAxes = ()
    time: int | None = None

    @property
    def name(self) -> str:
        return self.categories.name

    @property
    def numbers(self) -> set[int]:
        return {number for number, _ in self.rows}

    def entries_in_a_row(self, shape: Shape) -> int:
        own, axes = self.categories.shape_in(shape), [axis for _, axis in self.rows]
        return math.prod(size for axis, size in enumerate(own) if axis not in axes)


class Factor(NamedTuple):
    """A site whose log density depends on these variables, and on the `lagged` ones' last step."""

    name: str
    parents: tuple[str, ...]
    lagged: tuple[str, ...] = ()
    rows: RowAxes = ()


@dataclasses.dataclass(frozen=True)
class Group:
    """Discrete sites that interact, and the factors that depend on them.

    Attributes:
        order: The variables that each step of the exact sum removes. Empty if it has none.
        num_runs: About how many runs of the model that sum takes.
    """

    variables: tuple[Variable, ...]
    factors: tuple[Factor, ...]
    order: tuple[tuple[str, ...], ...] = ()
    num_runs: int = 0

    @property
    def names(self) -> list[str]:
        return [variable.name for variable in self.variables]

    @property
    def is_exact(self) -> bool:
        return bool(self.order)

    @property
    def is_chain(self) -> bool:
        return self.is_exact and any(v.time is not None for v in self.variables)

    @property
    def summary(self) -> str:
        how = f"summed out{' as a chain' * self.is_chain}" if self.is_exact else "mean-field"
        return f"{', '.join(self.names)} {how}"


def find_groups(density: Density, sites: list[Categories], on_batches: bool) -> tuple[Group, ...]:
    """Split the sites into groups that share no factor, each with its best way to be summed.

    With `on_batches`, a sum must hold on one minibatch too.
    """
    if not sites:
        return ()
    names, causes = [site.name for site in sites], density.causes("log_prob")
    parents = {
        name: tuple(n for n in names if n in causes[name] or n == name)
        for name in density.description.samples
    }
    groups = []
    for own in _connected(map(set, parents.values())):
        factors = {name: found for name, found in parents.items() if own.intersection(found)}
        part = density.only("log_prob", of=factors)
        group = _with_rows(part, [site for site in sites if site.name in own], factors)
        is_local = _is_local(group, density) or not on_batches
        groups.append(_with_order(group, density) if is_local else group)
    return tuple(groups)


def _connected(sets: Iterable[set]) -> list[set]:
    """The unions of the sets that overlap."""
    found: list[set] = []
    for each in filter(None, sets):
        joined = each.union(*(other for other in found if other & each))
        found = [*(other for other in found if not other & each), joined]
    return found


def _follow(density: Density, name: str, axis: int, children: list[str]) -> dict[str, Rows] | None:
    """Where a site's rows along `axis` end up in each factor. None if any factor mixes them."""
    sites, inputs = density.description.sites, density.labels([name])
    states = follow_rows(density.program.jaxpr, [Rows(axis) if own else None for own in inputs])
    found = dict(zip(sorted(density.shapes["log_prob"]), states, strict=True))
    # A uniform prior does not depend on its own site, but has its rows.
    found[name] = found[name] if depends(found[name]) else Rows(axis)
    rows = {child: state for child in children if isinstance(state := found[child], Rows)}
    lengths = {sites[child].batch_shape[state.axis or 0] for child, state in rows.items()}
    is_apart = len(rows) == len(children) and len(lengths) == 1 and rows[name].axis == axis
    return rows if is_apart else None


def _with_rows(
    density: Density, sites: list[Categories], parents: Mapping[str, tuple[str, ...]]
) -> Group:
    """With every axis along which a site's rows provably stay apart, or form a chain."""
    followed: dict[_Axis, dict[str, Rows]] = {}
    times: dict[str, int] = {}
    for name in (site.name for site in sites):
        children = [child for child, own in parents.items() if name in own]
        for axis in range(len(density.description.sites[name].batch_shape)):
            rows = _follow(density, name, axis, children)
            is_chain = rows is not None and any(state.lag for state in rows.values())
            if rows and (not is_chain or times.setdefault(name, axis) == axis):
                followed[name, axis] = rows

    joined = _connected(
        {(n, state.axis) for n, state in rows.items()} for rows in followed.values()
    )
    # Rows that meet across two axes of one site do interact.
    joined = [axes for axes in joined if len({name for name, _ in axes}) == len(axes)]
    numbers = {axis: number for number, axes in enumerate(joined) for axis in axes}

    def rows_of(name: str, among: Iterable[_Axis]) -> RowAxes:
        return tuple(sorted((numbers[a], a[1]) for a in among if a[0] == name and a in numbers))

    variables = {
        site.name: Variable(
            site, rows_of(site.name, followed), numbers.get((site.name, times.get(site.name)))
        )
        for site in sites
    }

    def lags(name: str, parent: str) -> bool:
        return variables[parent].time is not None and followed[parent, times[parent]][name].lag

    factors = (
        Factor(name, own, tuple(p for p in own if lags(name, p)), rows_of(name, numbers))
        for name, own in parents.items()
    )
    return Group(tuple(variables.values()), tuple(factors))


def _is_local(group: Group, density: Density) -> bool:
    """A conditional on a minibatch is right only for latents that belong to its rows."""
    sites = density.description.sites
    batched = {
        f.name for each in group.factors for f in sites[each.name].frames if f.batch < f.size
    }
    return all(
        batched <= {sites[variable.name].plate_at(axis) for _, axis in variable.rows}
        for variable in group.variables
    )


def _with_order(group: Group, density: Density) -> Group:
    """Variable elimination over plates (Obermeyer et al., 2019): the innermost rows go first."""
    sites, variables = density.description.sites, {v.name: v for v in group.variables}
    entries = {name: v.entries_in_a_row(sites[name].shape) for name, v in variables.items()}
    bits = {name: entries[name] * math.log2(v.categories.size) for name, v in variables.items()}
    work = sum(math.prod(sites[factor.name].batch_shape) for factor in group.factors)

    steps: dict[object, list[Variable]] = {}
    for v in sorted(group.variables, key=lambda v: (-len(v.rows), v.time is not None)):
        # Chains over the same times are summed as one.
        steps.setdefault(v.name if v.time is None else (v.time, *v.numbers), []).append(v)

    scopes, most = [set(factor.parents) for factor in group.factors], 1
    for step in steps.values():
        names, rows, time = {v.name for v in step}, step[0].numbers, step[0].time
        joint = set[str]().union(*(scope for scope in scopes if scope & names))
        if not all(variables[name].numbers <= rows - {time} for name in joint - names):
            return group
        if sum(bits[name] for name in joint) > math.log2(_MOST_RUNS):
            return group
        states = round(2 ** sum(bits[name] for name in joint))
        runs = states * round(2 ** sum(bits[n] for n in joint if variables[n].time is not None))
        plain = max(_FEW_RUNS, 2 * sum(entries[n] * variables[n].categories.size for n in joint))
        is_few = runs <= plain or (runs > states and states <= _MOST_STATES)
        if not (is_few or (runs <= _MOST_RUNS and runs * work <= _SMALL_WORK)):
            return group
        scopes = [*(scope for scope in scopes if not scope & names), joint - names]
        most = max(most, runs)
    order = tuple(tuple(v.name for v in step) for step in steps.values())
    return dataclasses.replace(group, order=order, num_runs=most)
