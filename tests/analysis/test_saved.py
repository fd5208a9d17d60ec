"""Parameters and mutable state come back from netCDF as they went in."""

import jax
import numpy as np
import pytest
import xarray

from numpyro_yoaso.analysis.saved import params_dataset, params_from
from tests.cases import assert_same
from tests.core.test_keys import each_implementation


def through_a_file(dataset, folder):
    dataset.to_netcdf(folder / "params.nc")
    return params_from(xarray.load_dataset(folder / "params.nc"))


def test_names_that_look_alike_stay_apart(tmp_path):
    params = {
        "a/b": np.arange(2.0),
        "a.b": np.arange(3.0),
        "a": {"b": np.arange(4.0), "b_dim_0": np.arange(5.0)},
        "c": [np.ones(1)],
        "c/0": np.zeros(2),
    }
    assert_same(through_a_file(params_dataset(params, tuple(params)), tmp_path), params)


@each_implementation
def test_a_key_gives_the_same_numbers(implementation, tmp_path):
    key = jax.random.key(3, impl=implementation)
    read = through_a_file(params_dataset({"rng": {"key": key}}, ("rng",)), tmp_path)["rng"]["key"]
    assert read.dtype == key.dtype
    assert_same(*(jax.random.normal(jax.random.fold_in(k, 1), 3) for k in (read, key)))


@pytest.mark.parametrize("implementation", ["threefry2x32", "rbg"])
def test_a_key_from_a_file_that_does_not_name_its_kind(implementation, tmp_path):
    key = jax.random.key(3, impl=implementation)
    attributes = {"path": '["rng"]', "is_key": 1}
    old = xarray.Dataset({"rng": (["rng_dim_0"], np.asarray(jax.random.key_data(key)), attributes)})
    with jax.default_prng_impl("unsafe_rbg"):
        assert through_a_file(old, tmp_path)["rng"] == key
