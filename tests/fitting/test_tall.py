"""The default path on many rows, where the posterior is the Gaussian at its mode."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from pytest import approx
from scipy.special import expit
from scipy.stats import norm

import numpyro_yoaso as yo
from numpyro_yoaso.analysis import importance
from numpyro_yoaso.laplace import build
from numpyro_yoaso.svi import plan
from tests.cases import KEY
from tests.fitting.cases import draws_of, fit, try_fit


def logistic(X, y, batch):
    beta = sample("beta", dist.Normal().expand([X.shape[1]]).to_event())
    with plate("rows", len(y), subsample_size=batch):
        logits = numpyro.subsample(X, 1) @ beta
        sample("y", dist.Bernoulli(logits=logits), obs=numpyro.subsample(y, 0))


@pytest.mark.parametrize("batch", [None, 100])
def test_a_tall_regression_takes_a_few_newton_steps(batch, monkeypatch):
    monkeypatch.setattr(plan, "FEW_VALUES", 1000)
    monkeypatch.setattr(build, "_BUDGET_FOR_STARTS", 1e7)
    monkeypatch.setattr(importance, "_TIME_TO_WEIGH", 1)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 5)) + rng.normal(size=(40_000, 1))
    y = rng.logistic(size=len(X)) < X @ rng.normal(0, 0.3, 5)
    mode = np.zeros(5)
    for _ in range(10):
        p = expit(X @ mode)
        covariance = np.linalg.inv((X.T * p * (1 - p)) @ X + np.eye(5))
        mode += covariance @ (X.T @ (y - p) - mode)

    kernel = yo.YOASOVI(logistic)
    result = fit(kernel, X, y, batch)
    whitener = np.linalg.cholesky(np.linalg.inv(covariance))
    errors = (draws_of(kernel, result)["beta"] - mode) @ whitener
    assert errors.mean(0) == approx(0, abs=0.06)
    assert np.cov(errors.T) == approx(np.eye(5), abs=0.07)
    assert result.num_evaluations < 500
    report = yo.diagnose(kernel, result, X, y, batch, progress_bar=False)
    assert (report.verdict, report.num_repeats) == ("good", 1)


def test_run_keeps_to_minibatches():
    X, y = np.random.default_rng(0).normal(size=(1000, 2)), np.arange(1000) % 2
    kernel = yo.YOASOVI(logistic)
    kernel.run(KEY, 5, X, y, 100, progress_bar=False)
    assert "the model is subsampled" in kernel.plan.guide


def test_a_tall_mixture_far_from_the_start_uses_every_component():
    def mixture(y):
        mu = sample("mu", dist.Normal(0, 100).expand([3]).to_event())
        sd = sample("sd", dist.HalfNormal(5))
        with plate("rows", len(y)):
            z = sample("z", dist.Categorical(jnp.ones(3) / 3))
            sample("y", dist.Normal(mu[z], sd), obs=y)

    clusters = np.random.default_rng(0).normal([100, 110, 120], 1, (4000, 3))
    kernel = yo.YOASOVI(mixture)
    result = fit(kernel, clusters.ravel())
    loc, tril = result.params["auto_loc"], result.params["auto_scale_tril"]
    error = len(clusters) ** -0.5
    assert kernel.plan.warm_up == "nested Laplace" and not result.rivals
    assert np.sort(kernel.guide.unpack(loc)["mu"]) == approx(clusters.mean(0), abs=0.2 * error)
    assert np.linalg.norm(tril, axis=1)[:3] == approx(error, rel=0.05)
    assert yo.diagnose(kernel, result, clusters.ravel(), progress_bar=False).p_dic == approx(
        4, abs=1
    )


def test_a_tall_mixtures_mirror_image_is_a_rival():
    def mixture(y):
        root = sample("root", dist.Normal(0, 3))
        with plate("rows", len(y)):
            sample("y", dist.Normal(sample("z", dist.Bernoulli(0.5)) * root**2), obs=y)

    y = np.random.default_rng(0).normal([0, 4], 1, (6000, 2)).ravel()
    with pytest.warns(yo.ConvergenceWarning, match="root"):
        assert try_fit(yo.YOASOVI(mixture), y).rivals == ("root",)


def test_a_tall_mixtures_group_scale_does_not_collapse():
    def mixture(group, y):
        scale = sample("scale", dist.HalfNormal(1))
        with plate("groups", 20):
            effect = sample("effect", dist.Normal(0, scale))
        with plate("rows", len(y)):
            z = sample("z", dist.Bernoulli(0.5))
            sample("y", dist.Normal(effect[group] + 20 * z), obs=y)

    rng, group = np.random.default_rng(0), np.arange(10_000) % 20
    y = rng.normal(size=len(group))
    means, grid = y.reshape(-1, 20).mean(0), np.linspace(1e-5, 0.2, 2000)
    masses = np.cumsum(norm.pdf(means, 0, np.hypot(grid, 500**-0.5)[:, None]).prod(1))
    quartiles = np.interp([0.25, 0.75], masses / masses[-1], grid)

    kernel = yo.YOASOVI(mixture)
    result = fit(kernel, group, y + 20 * rng.integers(2, size=len(y)))
    scales = kernel.guide.sample_posterior(KEY, result.params, sample_shape=(1000,))["scale"]
    assert np.quantile(scales, [0.25, 0.75]) == approx(quartiles, rel=0.2)
