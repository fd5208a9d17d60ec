"""A model's fitted parameters and mutable state as an ArviZ group, which survives netCDF."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray

from numpyro_yoaso.analysis.labels import storable
from numpyro_yoaso.core.layout import Params


def params_dataset(params: Params, names: tuple[str, ...]) -> xarray.Dataset:
    """One variable for each array. Its attribute `path` says where in which site it belongs."""
    variables: dict[str, tuple[list[str], np.ndarray, dict[str, str | int]]] = {}
    taken: set[str] = set()

    def add(value: Any, path: list[Any]) -> None:
        if isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                add(item, [*path, key if isinstance(value, Mapping) else [key]])
        elif not jax.tree_util.all_leaves([value]):
            add(jax.tree.leaves(value), path)
        else:
            is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(
                value.dtype, jax.dtypes.prng_key
            )
            array = np.asarray(jax.random.key_data(value) if is_key else value)
            label = storable(".".join(str(*p) if isinstance(p, list) else str(p) for p in path))
            # "a/b", "a.b" and {"a": {"b": ...}} have one label, and only `path` tells them apart.
            while taken & {label, *(dims := [f"{label}_dim_{i}" for i in range(array.ndim)])}:
                label += "_"
            taken.update([label, *dims])
            attributes: dict[str, str | int] = {"path": json.dumps(path), "is_key": int(is_key)}
            if is_key:
                attributes["key_impl"] = str(jax.random.key_impl(value))
            variables[label] = dims, array, attributes

    for name in names:
        if name in params:
            add(params[name], [name])
    return xarray.Dataset(variables)


def _key_from(variable: xarray.DataArray) -> jax.Array:
    # Older files do not name the implementation, which their keys' width then has to tell.
    by_width = {1: "philox2x32", 2: "threefry2x32", 4: "rbg"}
    implementation = variable.attrs.get("key_impl") or by_width[variable.shape[-1]]
    return jax.random.wrap_key_data(jnp.asarray(variable.values), impl=implementation)


def params_from(dataset: xarray.Dataset) -> dict[str, Any]:
    """The inverse. Sequences come back as lists, and other containers as lists of their arrays."""
    root: dict[Any, Any] = {}
    for variable in dataset.data_vars.values():
        *path, last = (tuple(p) if isinstance(p, list) else p for p in json.loads(variable.path))
        node = root
        for key in path:
            node = node.setdefault(key, {})
        node[last] = _key_from(variable) if variable.is_key else variable.values

    def rebuild(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node and all(isinstance(key, tuple) for key in node):
            return [rebuild(node.get((i,), ())) for i in range(max(node)[0] + 1)]
        return {key: rebuild(value) for key, value in node.items()}

    return rebuild(root)
