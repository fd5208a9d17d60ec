"""Every stock autoguide, on a posterior that is known."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import Trace_ELBO, autoguide
from numpyro.optim import Adam

import numpyro_yoaso as yo
from tests.cases import KEY, PRIOR_SD, Y, assert_posterior, posterior


def model():
    with numpyro.plate("columns", 2) as columns:
        mu = numpyro.sample("mu", dist.Normal(0, PRIOR_SD))
        numpyro.sample(
            "mean", dist.Normal(mu, len(Y) ** -0.5), obs=jax.numpy.asarray(Y.mean(0))[columns]
        )


def listed(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoMultivariateNormal(model))
    return guide


def surrogate():
    numpyro.param("unused", 0.0)
    model()


GUIDES = {
    name: getattr(autoguide, name)
    for name in autoguide.__all__
    if name not in ("AutoGuide", "AutoContinuous", "AutoBNAFNormal", "AutoDelta")
} | {
    "AutoGuideList": listed,
    "AutoSemiDAIS": lambda model: autoguide.AutoSemiDAIS(
        model, model, subsample_plate="columns", K=2
    ),
    "AutoSurrogateLikelihoodDAIS": lambda model: autoguide.AutoSurrogateLikelihoodDAIS(
        model, surrogate, K=2
    ),
    "AutoBNAFNormal": lambda model: autoguide.AutoBNAFNormal(model, hidden_factors=[2]),
}


def check(kernel, params):
    draws = kernel.guide.sample_posterior(KEY, params, sample_shape=(2000,))["mu"]
    assert_posterior(draws.mean(0), draws.std(0), mean_sds=0.4, sd_share=0.25)


@pytest.mark.parametrize("name", GUIDES)
def test_with_an_optimizer(Kernel, name):
    kernel = Kernel(model, GUIDES[name](model), Adam(0.01), Trace_ELBO())
    check(kernel, kernel.run(KEY, 5000, progress_bar=False).params)


@pytest.mark.filterwarnings("ignore::numpyro_yoaso.ConvergenceWarning")
@pytest.mark.parametrize(
    "name",
    [
        "AutoGuideList",
        "AutoLowRankMultivariateNormal",
        "AutoIAFNormal",
        "AutoDAIS",
        "AutoLaplaceApproximation",
    ],
)
def test_self_tuned(name):
    kernel = yo.YOASOVI(model, GUIDES[name](model))
    check(kernel, kernel.fit(KEY, max_steps=5000, progress_bar=False).params)


def test_a_point_estimate_is_the_mode(Kernel):
    blocked = handlers.block(model, hide=[])
    result = Kernel(model, autoguide.AutoDelta(blocked)).fit(KEY, progress_bar=False)
    assert result.converged
    mode, sd = posterior()
    np.testing.assert_array_less(np.abs(result.params["mu_auto_loc"] - mode), 0.01 * sd)
