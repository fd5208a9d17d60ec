"""The chains that correct a guide, on posteriors that are known."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.infer import autoguide
from pytest import approx
from scipy import special, stats

import numpyro_yoaso as yo
from numpyro_yoaso.analysis import posterior
from tests.analysis.cases import (
    KEY,
    POSTERIOR_MEAN,
    POSTERIOR_SD,
    Y,
    fit_by_hand,
    location_guide,
    location_model,
)

COVARIANCE = np.array([[1.0, 0.9], [0.9, 1.0]])


def correlated():
    sample("x", dist.MultivariateNormal(jnp.array([1.0, -1.0]), COVARIANCE))
    sample("rate", dist.Gamma(3.0))


@pytest.fixture(scope="module")
def spoiled():
    params = {"x_auto_loc": [2.0, 0.0], "x_auto_scale": [0.5, 0.5]}
    params |= {
        "rate_auto_loc": special.digamma(3),
        "rate_auto_scale": special.polygamma(1, 3) ** 0.5,
    }
    return fit_by_hand(correlated, autoguide.AutoNormal(correlated), params=params)


def test_chains_measure_a_stock_guides_error_and_remove_it(spoiled, monkeypatch, capsys):
    assert not yo.diagnose(*spoiled).ok
    report = yo.diagnose(*spoiled, refine=True)
    x = report.sites["x"]
    assert (report.verdict, report.ok, x.verdict) == ("corrected", True, "corrected")
    assert x.mean_error == approx(1, abs=4 * x.mean_error_se)
    assert x.sd_ratio == approx(0.5, abs=4 * x.sd_ratio_se)
    assert report.sites["rate"].mean_error < 0.15
    assert "chains" in capsys.readouterr().err

    monkeypatch.setattr(posterior, "_assess", None)  # They have run already.
    data = yo.to_arviz(*spoiled, refine=True, num_samples=4000)
    draws = data.posterior["x"].values.reshape(-1, 2)
    assert dict(data.sample_stats["diverging"].sizes) == {"chain": 4, "draw": 1000}
    assert draws.mean(0) == approx([1, -1], abs=0.1)
    assert np.cov(draws.T) == approx(COVARIANCE, abs=0.12)
    assert data.posterior["rate"].mean() == approx(3, abs=0.15)
    assert az.summary(data)["r_hat"].astype(float).max() <= 1.01
    assert [ax.get_title().split(":")[0] for ax in yo.plot_sites(report).axes] == ["x", "rate"]
    assert [t.get_text() for t in yo.plot_sites(report).axes[0].get_xticklabels()] == ["0", "1"]


@pytest.mark.parametrize("name", ["AutoLowRankMultivariateNormal", "AutoIAFNormal"])
def test_any_autoguide_with_a_density(name):
    fit = fit_by_hand(correlated, getattr(autoguide, name)(correlated))
    draws = yo.to_arviz(*fit, refine=True).posterior["x"].values.reshape(-1, 2)
    assert np.append(draws.mean(0), draws.std(0)) == approx([1, -1, 1, 1], abs=0.2)


@pytest.mark.parametrize(
    "make_guide", [autoguide.AutoDelta, lambda _: location_guide, autoguide.AutoDAIS]
)
def test_the_chains_need_nothing_of_the_guide_but_a_start(make_guide):
    fit = fit_by_hand(location_model, make_guide(location_model), Y)
    draws = yo.to_arviz(*fit, Y, refine=True).posterior["mu"].values
    assert draws.mean() == approx(POSTERIOR_MEAN, abs=0.15 * POSTERIOR_SD)
    assert draws.std() == approx(POSTERIOR_SD, rel=0.1)


def test_what_cannot_be_refined_says_why():
    def model():
        sample(
            "y", dist.Normal(sample("mu", dist.Normal()) + sample("n", dist.Poisson(2))), obs=1.0
        )

    def guide():
        sample("mu", dist.Normal())
        sample("n", dist.Poisson(2))

    with pytest.raises(ValueError, match=r"cannot be refined.*summed out"):
        yo.to_arviz(*fit_by_hand(model, guide, loss=yo.Score_ELBO()), refine=True)


@pytest.mark.usefixtures("optimized")
def test_chains_that_do_not_mix_say_where(monkeypatch):
    def model():
        sample("calm", dist.Normal())
        # A ring so thin that a path takes thousands of steps to go round it.
        ring = sample("ring", dist.Normal().expand([2]))
        sample("y", dist.Normal(jnp.sum(ring**2), 1e-4), obs=1.0)

    monkeypatch.setattr(posterior, "BUDGET", 1e9)
    fit = fit_by_hand(model, autoguide.AutoNormal(model))
    report = yo.diagnose(*fit, refine=True)
    assert (report.ok, report.sites["ring"].verdict) == (False, "poor")
    assert "ring" in report.finding


def mixture(x):
    mu = sample("mu", dist.Normal(2, 3))
    with plate("rows", len(x)):
        sample("x", dist.Normal(mu * sample("z", dist.Bernoulli(0.5))), obs=x)


def test_the_default_guide_after_a_few_updates(monkeypatch):
    kernel, x = (
        yo.YOASOVI(mixture, warm_up=False),
        np.random.default_rng(0).normal(np.arange(40) % 2 * 3),
    )
    state, _ = jax.jit(kernel.update)(kernel.init(KEY, x, init_params={"auto_loc": jnp.ones(1)}), x)
    assert not yo.diagnose(kernel, state, x, refine=False).ok
    assert yo.diagnose(kernel, state, x).verdict == "corrected"
    grid = np.linspace(0, 6, 600)[:, None]
    on, off = stats.norm.pdf(x, grid), stats.norm.pdf(x)
    weights = stats.norm.pdf(grid[:, 0], 2, 3) * (on + off).prod(1)
    means = yo.to_arviz(kernel, state, x).posterior.mean(("chain", "draw"))
    assert means["mu"] == approx(np.average(grid[:, 0], weights=weights), abs=0.05)
    assert means["z"].values == approx(np.average(on / (on + off), 0, weights), abs=0.06)

    monkeypatch.setattr(posterior, "BUDGET", 1000)
    report = yo.diagnose(kernel, state, x, rng_key=jax.random.key(1))
    assert not report.ok
    assert "they would take" in report.no_chains
    assert "max_seconds=" in report.advice[-1]
    assert yo.diagnose(kernel, state, x, rng_key=jax.random.key(1), max_seconds=600).ok
