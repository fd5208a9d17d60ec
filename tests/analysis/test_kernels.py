"""The analysis of fits by this package's kernels and default guide."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import numpyro_yoaso as yo
from tests.analysis.cases import KEY, LOG_EVIDENCE, Y, draws, fit_by_hand, location_model


def test_a_default_fit_from_a_pickle_on_a_fresh_kernel():
    result = yo.YOASOVI(location_model).fit(KEY, Y, progress_bar=False)
    kernel, loaded = yo.YOASOVI(location_model), pickle.loads(pickle.dumps(result))
    with pytest.raises(ValueError, match="is missing"):
        yo.to_arviz(kernel, loaded)
    report = yo.diagnose(kernel, loaded, Y)
    assert (report.converged, report.verdict) == (True, "good")
    assert report.log_evidence == pytest.approx(LOG_EVIDENCE, abs=0.01)
    assert_array_equal(yo.to_arviz(kernel, loaded, Y).fit["step_size"], result.trace.step_size)
    assert len(yo.plot_fit(loaded).axes) == 2


def test_discrete_sites_that_the_default_guide_enumerates_are_marginalized():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal().expand([2]).to_event(1))
        with numpyro.plate("row", 12, subsample_size=4):
            z = numpyro.sample("z", dist.Categorical(jnp.array([0.3, 0.7])))
            numpyro.sample("y", dist.Normal(mu[z]), obs=numpyro.subsample(y, 0))

    data = yo.to_arviz(
        *fit_by_hand(model, yo.AutoMixed(model), y=Y), num_samples=2000, refine=False
    )
    joint = stats.norm(draws(data, "mu")[:, None]).pdf(Y[:, None]) * [0.3, 0.7]
    assert_allclose(draws(data, "y", "log_likelihood"), np.log(joint.sum(-1)), rtol=1e-4)
    responsibility = joint[..., 1] / joint.sum(-1)
    assert_allclose(draws(data, "z").mean(0), responsibility.mean(0), atol=0.04)
