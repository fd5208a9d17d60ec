"""What an earlier release stored still opens, and means the same."""

from pathlib import Path

import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import Predictive

import numpyro_yoaso as yo
from tests.cases import KEY
from tests.stored import models
from tests.stored.models import ARGS, hierarchy, with_a_parameter

HERE = Path(__file__).parent


def load(file):
    """A file's model, its parameters, its sites, and a check of draws against their moments."""
    stored = dict(np.load(HERE / f"{file}.npz"))
    sites = [name.removeprefix("mean:") for name in stored if name.startswith("mean:")]

    def check(draws):
        for name in sites:
            errors = (draws[name].mean(0) - stored[f"mean:{name}"]) / stored[f"sd:{name}"]
            assert np.abs(errors).max() < 0.1, name
            assert_allclose(draws[name].std(0), stored[f"sd:{name}"], rtol=0.07, err_msg=name)

    params = {name: value for name, value in stored.items() if ":" not in name}
    return getattr(models, file.removesuffix("_2")), params, sites, check


each_file = pytest.mark.parametrize(
    "file", ["hierarchy", "hierarchy_2", "walk_2", "field_2", "regression_2", "angle_2"]
)


@each_file
def test_stored_params_give_the_same_distribution(file):
    model, params, sites, check = load(file)
    check(yo.AutoMixed(model).sample_posterior(KEY, params, *ARGS, sample_shape=(4000,)))
    predictive = Predictive(
        model, guide=yo.AutoMixed(model), params=params, num_samples=4000, return_sites=sites
    )
    check(predictive(KEY, *ARGS))


@each_file
def test_stored_params_start_a_fit(file):
    model, params, _, check = load(file)
    kernel = yo.YOASOVI(model)
    assert kernel.fit(KEY, *ARGS, init_params=params, progress_bar=False).converged
    started = kernel.get_params(kernel.init(KEY, *ARGS, init_params=params))
    check(kernel.guide.sample_posterior(KEY, started, *ARGS, sample_shape=(4000,)))


@pytest.mark.parametrize("file", ["hierarchy", "hierarchy_2"])
def test_a_stored_export_predicts(file):
    data = az.from_netcdf(str(HERE / f"{file}.nc"))
    y = yo.predict(hierarchy, data, np.full(2000, 7)).predictions["y"]
    assert_allclose(y.mean("rows"), data.posterior["level"][..., 7], atol=0.05)


def test_a_stored_export_uses_its_parameters_or_names_what_it_lacks():
    old, new = (az.from_netcdf(str(HERE / f"with_a_parameter{end}.nc")) for end in ("", "_2"))
    group = np.full(2000, 7)
    y = yo.predict(with_a_parameter, new, group).predictions["y"]
    assert_allclose(y.std("rows").mean(), models.Y.std(), rtol=0.02)
    with pytest.raises(ValueError, match=r"lacks the model's parameters \['noise'\]"):
        yo.predict(with_a_parameter, old, group)
