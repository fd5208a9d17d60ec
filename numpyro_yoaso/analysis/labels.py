"""Naming the axes of exported arrays."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from numpyro_yoaso.analysis.sites import Observation, Variable

SAMPLE_DIMS = ("chain", "draw")
# ArviZ stacks chain and draw into "sample".
RESERVED = (*SAMPLE_DIMS, "sample")


def storable(name: str) -> str:
    """netCDF and `DataTree` read a slash, which `handlers.scope` puts in names, as a path."""
    return name.replace("/", ".")


class Labels:
    """The dimensions and coordinates of every site. Mistakes surface before any draw is made."""

    def __init__(
        self,
        variables: Mapping[str, Variable],
        observations: Mapping[str, Observation],
        coords: Mapping[str, Any],
        dims: Mapping[str, Sequence[str]],
    ) -> None:
        self.observations, variables = observations, {**variables, **observations}
        self.dims = {name: _axis_names(name, v, dims.get(name)) for name, v in variables.items()}
        self.coords: dict[str, np.ndarray] = {}
        for name, variable in variables.items():
            if name in SAMPLE_DIMS:
                raise ValueError(f"ArviZ reserves the name {name!r}. Rename that site.")
            for dim, size in zip(self.dims[name], variable.shape, strict=True):
                if dim in variables:
                    raise ValueError(f"{dim!r} names both a site and a dimension. Change dims.")
                if dim not in self.coords:
                    self.coords[dim] = np.asarray(coords[dim]) if dim in coords else np.arange(size)
                if self.coords[dim].shape != (size,):
                    raise ValueError(
                        f"Dimension {dim!r} has {self.coords[dim].size} labels, but site {name!r} "
                        f"has length {size} along it. Check coords and dims."
                    )
        self._uses = Counter(dim for name in self.observations for dim in self.dims[name])

    def _masked_axes(self, name: str, observation: Observation) -> tuple[list[str], dict]:
        """Unmasked observations lie along one axis, and carry the labels of where they were."""
        assert observation.kept is not None
        batch, event = (
            self.dims[name][: observation.batch_ndim],
            self.dims[name][observation.batch_ndim :],
        )
        positions = zip(batch, np.nonzero(observation.kept), strict=True)
        origins = {dim: self.coords[dim][index] for dim, index in positions}
        if len(batch) == 1 and self._uses[batch[0]] == 1:
            return [*batch, *event], {dim: (dim, labels) for dim, labels in origins.items()}
        axis = f"{name}_index"
        coords = {f"{name}_{dim}": (axis, labels) for dim, labels in origins.items()}
        return [axis, *event], {axis: (axis, np.arange(observation.kept.sum())), **coords}

    def dataset(self, arrays: Mapping[str, np.ndarray], num_chains: int = 0) -> Any:
        """An `xarray.Dataset` that shares the memory of `arrays`: data, or chains end to end."""
        import xarray

        variables, coords = {}, {}
        for name in (name for name in self.dims if name in arrays):
            array, dims = arrays[name], self.dims[name]
            own: dict[str, tuple] = {}
            if name in self.observations and self.observations[name].kept is not None:
                dims, own = self._masked_axes(name, self.observations[name])
            # A log-likelihood has no event axes.
            dims = dims[: array.ndim - bool(num_chains)]
            coords.update({**{d: (d, self.coords[d]) for d in dims if d in self.coords}, **own})
            stored = [_dimension(dim) for dim in dims]
            if num_chains:
                stored = [*SAMPLE_DIMS, *stored]
                array = array.reshape(num_chains, len(array) // num_chains, *array.shape[1:])
            variables[storable(name)] = stored, array
        indexes = {_dimension(name): (_dimension(dim), v) for name, (dim, v) in coords.items()}
        return with_sample_coords(xarray.Dataset(variables, indexes))


def with_sample_coords(dataset: Any) -> Any:
    present = [dim for dim in SAMPLE_DIMS if dim in dataset.sizes]
    return dataset.assign_coords({dim: np.arange(dataset.sizes[dim]) for dim in present})


def _dimension(name: str) -> str:
    return f"{name}_" if name in RESERVED else storable(name)


def _axis_names(name: str, variable: Variable, given: Sequence[str] | None) -> list[str]:
    if given is None:
        return [plate or f"{name}_dim_{axis}" for axis, plate in enumerate(variable.plates)]
    names = [given] if isinstance(given, str) else list(given)
    if len(names) == variable.plates.count(None):
        remaining = iter(names)
        names = [plate or next(remaining) for plate in variable.plates]
    if len(set(names)) != len(names) or len(names) != len(variable.shape):
        raise ValueError(
            f"dims gives {given!r} for site {name!r} of shape {variable.shape}. Give a different "
            "name to every axis, or to every axis that is not a plate."
        )
    return names


def select(variables: dict[str, Any], names: Sequence[str] | None) -> dict[str, Any]:
    if names is None:
        return variables
    names = [names] if isinstance(names, str) else names
    if unknown := [name for name in names if name not in variables]:
        raise ValueError(f"var_names has {unknown}, but the model has only {list(variables)}.")
    return {name: variables[name] for name in names}
