"""Naming the axes of exported arrays."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray

from numpyro_yoaso.analysis.observations import Observation
from numpyro_yoaso.core.layout import Shape
from numpyro_yoaso.density.description import Site

Coordinate = tuple[str, np.ndarray]  # a dimension, and labels along it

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
        sites: Mapping[str, Site],
        observations: Mapping[str, Observation],
        coords: Mapping[str, Any],
        dims: Mapping[str, Sequence[str]],
    ) -> None:
        self.kept = {
            name: each.kept for name, each in observations.items() if each.kept is not None
        }
        self.dims: dict[str, list[str]] = {}
        self.coords: dict[str, np.ndarray] = {}
        lengths: dict[str, int] = {}
        for name, site in sites.items():
            if name in SAMPLE_DIMS:
                raise ValueError(f"ArviZ reserves the name {name!r}. Rename that site.")
            shape, plates = site.broadcast_shape, []
            for axis, size in enumerate(shape):
                # A model may use a plate's name again at another size. A dimension has but one.
                plate = site.plate_at(axis)
                is_other = plate is not None and lengths.setdefault(plate, size) != size
                plates.append(f"{plate}_{size}" if is_other else plate)
            self.dims[name] = axis_names(name, shape, plates, dims.get(name))
            for dim, size in zip(self.dims[name], shape, strict=True):
                if dim in sites:
                    raise ValueError(f"{dim!r} names both a site and a dimension. Change dims.")
                if dim not in self.coords:
                    self.coords[dim] = np.asarray(coords[dim]) if dim in coords else np.arange(size)
                if self.coords[dim].shape != (size,):
                    raise ValueError(
                        f"Dimension {dim!r} has {self.coords[dim].size} labels, but site {name!r} "
                        f"has length {size} along it. Check coords and dims."
                    )
        self._uses = Counter(dim for name in observations for dim in self.dims[name])

    def _masked_axes(self, name: str) -> tuple[list[str], dict[str, Coordinate]]:
        """Unmasked observations lie along one axis, and carry the labels of where they were."""
        kept = self.kept[name]
        batch, event = self.dims[name][: kept.ndim], self.dims[name][kept.ndim :]
        positions = zip(batch, np.nonzero(kept), strict=True)
        origins = {dim: self.coords[dim][index] for dim, index in positions}
        if len(batch) == 1 and self._uses[batch[0]] == 1:
            return [*batch, *event], {dim: (dim, labels) for dim, labels in origins.items()}
        axis = f"{name}_index"
        coords = {f"{name}_{dim}": (axis, labels) for dim, labels in origins.items()}
        return [axis, *event], {axis: (axis, np.arange(kept.sum())), **coords}

    def dataset(self, arrays: Mapping[str, np.ndarray], num_chains: int = 0) -> xarray.Dataset:
        """An `xarray.Dataset` that shares the memory of `arrays`: data, or chains end to end."""
        variables, coords = {}, {}
        for name in (name for name in self.dims if name in arrays):
            array, dims = arrays[name], self.dims[name]
            own: dict[str, Coordinate] = {}
            if name in self.kept:
                dims, own = self._masked_axes(name)
            # A log-likelihood has no event axes.
            dims = dims[: array.ndim - bool(num_chains)]
            coords.update({**{d: (d, self.coords[d]) for d in dims if d in self.coords}, **own})
            stored = [dimension(dim) for dim in dims]
            if num_chains:
                stored = [*SAMPLE_DIMS, *stored]
                array = array.reshape(num_chains, len(array) // num_chains, *array.shape[1:])
            variables[storable(name)] = stored, array
        indexes = {dimension(name): (dimension(dim), v) for name, (dim, v) in coords.items()}
        if num_chains and variables:
            indexes |= sample_coords(*array.shape[:2])
        return xarray.Dataset(variables, indexes)


def sample_coords(num_chains: int, num_draws: int) -> dict[str, Coordinate]:
    return {
        dim: (dim, np.arange(n))
        for dim, n in zip(SAMPLE_DIMS, (num_chains, num_draws), strict=True)
    }


def dimension(name: str) -> str:
    return f"{name}_" if name in RESERVED else storable(name)


def axis_names(
    name: str, shape: Shape, plates: list[str | None], given: Sequence[str] | None
) -> list[str]:
    if given is None:
        return [plate or f"{name}_dim_{axis}" for axis, plate in enumerate(plates)]
    names = [given] if isinstance(given, str) else list(given)
    if len(names) == plates.count(None):
        remaining = iter(names)
        names = [plate or next(remaining) for plate in plates]
    if len(set(names)) != len(names) or len(names) != len(shape):
        raise ValueError(
            f"dims gives {given!r} for site {name!r} of shape {shape}. Give a different "
            "name to every axis, or to every axis that is not a plate."
        )
    return names


def select(variables: dict[str, Site], names: Sequence[str] | None) -> dict[str, Site]:
    if names is None:
        return variables
    names = [names] if isinstance(names, str) else names
    if unknown := [name for name in names if name not in variables]:
        raise ValueError(f"var_names has {unknown}, but the model has only {list(variables)}.")
    return {name: variables[name] for name in names}
