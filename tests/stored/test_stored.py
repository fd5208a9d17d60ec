"""What an earlier release stored still opens, and means the same."""

from pathlib import Path

import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose

import numpyro_yoaso as yo
from tests.cases import KEY
from tests.stored.models import ARGS, hierarchy, with_a_parameter

HERE = Path(__file__).parent


def test_stored_params_give_the_same_distribution():
    stored = dict(np.load(HERE / "hierarchy.npz"))
    params = {name: value for name, value in stored.items() if ":" not in name}
    kernel = yo.YOASOVI(hierarchy)
    refitted = kernel.fit(KEY, *ARGS, init_params=params, progress_bar=False)
    assert refitted.converged
    started = kernel.get_params(kernel.init(KEY, *ARGS, init_params=params))
    for guide, given in (yo.AutoMixed(hierarchy), params), (kernel.guide, started):
        draws = guide.sample_posterior(KEY, given, *ARGS, sample_shape=(4000,))
        for name, values in draws.items():
            errors = (values.mean(0) - stored[f"mean:{name}"]) / stored[f"sd:{name}"]
            assert np.abs(errors).max() < 0.1
            assert_allclose(values.std(0), stored[f"sd:{name}"], rtol=0.07)


def test_a_stored_export_predicts_or_names_what_it_lacks():
    data, group = az.from_netcdf(str(HERE / "hierarchy.nc")), np.full(2000, 7)
    y = yo.predict(hierarchy, data, group).predictions["y"]
    assert_allclose(y.mean("rows"), data.posterior["level"][..., 7], atol=0.05)
    with pytest.raises(ValueError, match=r"lacks the model's parameters \['noise'\]"):
        yo.predict(with_a_parameter, az.from_netcdf(str(HERE / "with_a_parameter.nc")), group)
