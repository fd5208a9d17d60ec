"""A model's fitted parameters and mutable state as an ArviZ group, which survives netCDF."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xarray

from numpyro_yoaso.analysis.labels import storable


def params_dataset(params: dict[str, Any], names: tuple[str, ...]) -> xarray.Dataset:
    """One variable for each array. Its attribute `path` says where in which site it belongs."""
    variables: dict[str, tuple] = {}

    def add(value: Any, path: list) -> None:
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
            dims = [f"{label}_dim_{axis}" for axis in range(array.ndim)]
            variables[label] = dims, array, {"path": json.dumps(path), "is_key": int(is_key)}

    for name in names:
        if name in params:
            add(params[name], [name])
    return xarray.Dataset(variables)


def params_from(dataset: Any) -> dict[str, Any]:
    """The inverse. Sequences come back as lists, and other containers as lists of their arrays."""
    root: dict = {}
    for variable in dataset.data_vars.values():
        *path, last = (tuple(p) if isinstance(p, list) else p for p in json.loads(variable.path))
        node = root
        for key in path:
            node = node.setdefault(key, {})
        value = variable.values
        node[last] = jax.random.wrap_key_data(value) if variable.is_key else value

    def rebuild(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node and all(isinstance(key, tuple) for key in node):
            return [rebuild(node.get((i,), ())) for i in range(max(node)[0] + 1)]
        return {key: rebuild(value) for key, value in node.items()}

    return rebuild(root)
