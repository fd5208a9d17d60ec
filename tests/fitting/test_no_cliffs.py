"""The answer does not turn on an incidental part of the model."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro import plate, sample
from numpyro.infer import SVI, Trace_ELBO
from pytest import approx
from scipy import special, stats

import numpyro_yoaso as yo
from tests.cases import KEY
from tests.fitting.cases import draws_of, fit
from tests.fitting.test_structured import centred, check, grouped

RNG = np.random.default_rng(0)
HALVES = dist.Categorical(np.ones(2) / 2)
EXTRAS = {
    "parameter": lambda: dist.Normal(numpyro.param("w", 0.0)),
    "switch": lambda: dist.Normal(sample("z", dist.Bernoulli(0.5))),
    "mixture": lambda: dist.MixtureSameFamily(
        HALVES, dist.Normal(sample("w", dist.Normal()), jnp.array([1.0, 3]))
    ),
}


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_funnel_beside_something_else(extra):
    def model(group, y):
        centred(group, y)
        sample("other", EXTRAS[extra](), obs=1.0)

    group, y, scaled = grouped(8, 0.3)
    kernel = yo.YOASOVI(model)
    result = fit(kernel, group, y)
    check(draws_of(kernel, result), y, scaled)
    assert yo.diagnose(kernel, result, group, y).ok


def test_a_parameter_is_at_the_peak_of_the_marginal_likelihood():
    def model(y):
        scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
        with plate("rows", len(y)):
            sample(
                "y", dist.Normal(sample("a", dist.Normal(numpyro.param("m", 0.0), scale))), obs=y
            )

    y = RNG.normal(5, 3, 200)
    kernel = yo.YOASOVI(model)
    params = fit(kernel, y).params
    assert (params["m"], params["scale"]) == approx((y.mean(), (y.var() - 1) ** 0.5), abs=0.05)
    assert "scale, m at the peak" in kernel.plan.guide


@pytest.mark.parametrize("num_groups", [6, 25, 200])
@pytest.mark.parametrize("is_centred", [True, False])
def test_a_scale_for_each_group(num_groups, is_centred):
    def model(y):
        with plate("groups", len(y), dim=-2):
            scale = sample("scale", dist.HalfNormal(2))
            with plate("members", 6):
                a = sample("a", dist.Normal(0, scale if is_centred else 1))
                sample("y", dist.Normal(a if is_centred else scale * a), obs=y)

    y = RNG.normal(size=(num_groups, 6)) * np.hypot(1, RNG.uniform(0.2, 2, (num_groups, 1)))
    scales = np.exp(grid := np.linspace(-9, 3, 400))
    heights = stats.norm.logpdf(y[..., None], 0, np.hypot(1, scales)).sum(1)
    weights = special.softmax(heights - scales**2 / 8 + grid, 1)
    mean = weights @ grid
    sd = np.sqrt(weights @ grid**2 - mean**2)

    kernel = yo.YOASOVI(model)
    found = np.log(draws_of(kernel, fit(kernel, y))["scale"][..., 0])
    assert np.sqrt(np.mean(((found.mean(0) - mean) / sd) ** 2)) < 0.15
    assert np.sqrt(np.mean(np.log(found.std(0) / sd) ** 2)) < 0.15


def test_over_a_thousand_correlated_coefficients():
    def model(X, y):
        sample("y", dist.Normal(X @ sample("b", dist.Normal().expand([1001]).to_event())), obs=y)

    X = RNG.normal(size=(1200, 1001)).cumsum(1) / 10
    y = X @ RNG.normal(size=1001) + RNG.normal(size=1200)
    covariance = np.linalg.inv(X.T @ X + np.eye(1001))
    data = yo.to_arviz(kernel := yo.YOASOVI(model), fit(kernel, X, y), X, y)
    errors = (data.posterior["b"].values - covariance @ X.T @ y) / covariance.diagonal() ** 0.5
    assert data.attrs["ok"] and (errors.mean(), errors.std()) == approx((0, 1), abs=0.02)


def test_the_default_guide_by_name_gets_its_chains():
    def model():
        sample("a", dist.StudentT(2).expand([5]))

    kernel = yo.YOASOVI(model, yo.AutoMixed(model))
    data = yo.to_arviz(kernel, fit(kernel))
    assert data.attrs["verdict"] == "corrected"
    assert np.mean(np.abs(data.posterior["a"].values) > stats.t(2).ppf(0.95)) == approx(
        0.1, abs=0.02
    )


def test_the_params_of_an_earlier_state_outlast_a_refit():
    def model(y):
        sample("y", dist.Normal(sample("a", dist.Normal().expand([len(y)]).to_event())), obs=y)

    for kernel in yo.YOASOVI(model), yo.YOASOVI(model, warm_up=False):
        first = fit(kernel, np.arange(4.0))
        fit(kernel, np.ones(3))
        assert np.asarray(kernel.get_params(first.state)["auto_loc"]) == approx(
            np.arange(4) / 2, abs=0.1
        )


def test_weight_decay_leaves_the_map_alone():
    group, y, _ = grouped(8, 0.3)
    params = fit(kernel := yo.YOASOVI(centred), group, y).params
    stock = SVI(centred, kernel.guide, optax.adamw(0.01, weight_decay=1), Trace_ELBO())
    moved = stock.run(KEY, 50, group, y, init_params=params, progress_bar=False).params
    for name in "auto_transport_order", "auto_transport_rows", "auto_transport_fields":
        np.testing.assert_array_equal(moved[name], params[name])
