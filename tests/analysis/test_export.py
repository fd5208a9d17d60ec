"""The groups of an export, against hand computations and through ArviZ's own functions."""

import tracemalloc

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

from numpyro_yoaso.analysis import diagnose, to_arviz
from numpyro_yoaso.core import chunks
from tests.analysis.cases import (
    LOG_EVIDENCE,
    POSTERIOR_MEAN,
    POSTERIOR_SD,
    Y,
    draws,
    fit_by_hand,
    location_guide,
    location_model,
    with_trace,
)

ROWS = list("abcdefghijkl")


@pytest.fixture(scope="module")
def exact():
    kernel, result = fit_by_hand(location_model, location_guide, Y)
    return kernel, with_trace(result, {"y": (12,)})


@pytest.fixture(scope="module")
def data(exact):
    return to_arviz(*exact, Y, num_samples=2000, coords={"row": ROWS}, prior=True)


def test_draws_follow_the_guide_and_keep_deterministic_sites(data):
    assert type(data).__name__ == "DataTree"
    assert dict(data.posterior.sizes) == {"chain": 4, "draw": 500}
    assert stats.kstest(draws(data, "mu"), stats.norm(POSTERIOR_MEAN, POSTERIOR_SD).cdf)[1] > 0.01
    assert_allclose(draws(data, "twice"), 2 * draws(data, "mu"))


def test_densities_match_scipy(data):
    mu = draws(data, "mu").astype(float)
    pointwise = stats.norm(mu[:, None]).logpdf(Y)
    assert_allclose(draws(data, "y", "log_likelihood"), pointwise, rtol=1e-5)
    log_p = pointwise.sum(1) + stats.norm(0, 2).logpdf(mu)
    log_q = stats.norm(POSTERIOR_MEAN, POSTERIOR_SD).logpdf(mu)
    assert_allclose(draws(data, "log_p", "sample_stats"), log_p, rtol=1e-5)
    assert_allclose(draws(data, "log_q", "sample_stats"), log_q, atol=1e-4)
    assert_array_equal(data.observed_data["y"], Y)


@pytest.mark.parametrize("source", ["posterior", "prior"])
def test_predictions_are_paired_with_their_draws(data, source):
    noise = draws(data, "y", f"{source}_predictive") - draws(data, "mu", source)[:, None]
    assert stats.kstest(noise.ravel(), "norm")[1] > 0.01
    assert noise.mean(1).var() == pytest.approx(1 / 12, rel=0.1)


def test_prior_ignores_the_guide(data):
    assert stats.kstest(draws(data, "mu", "prior"), stats.norm(0, 2).cdf)[1] > 0.01


def test_carries_the_trace_and_the_verdict_of_diagnose(data, exact):
    assert_array_equal(data.fit["accepted"], exact[1].trace.accepted)
    assert_array_equal(data.fit["loss"], exact[1].losses)
    assert (data.attrs["verdict"], data.attrs["converged"]) == ("good", 1)
    assert data.attrs["elbo"] == pytest.approx(LOG_EVIDENCE, abs=1e-3)
    assert data.attrs["khat"] == pytest.approx(diagnose(*exact, Y).khat, abs=0.05)


def test_summary_loo_and_compare(data):
    summary = az.summary(data, round_to=4)
    assert float(summary.loc["mu", "mean"]) == pytest.approx(POSTERIOR_MEAN, abs=0.02)
    variance = 1 / (11 + 1 / 4)
    exact_loo = stats.norm((Y.sum() - Y) * variance, np.sqrt(1 + variance)).logpdf(Y).sum()
    loo = az.loo(data)
    assert loo.elpd == pytest.approx(exact_loo, abs=0.1)
    off = fit_by_hand(location_model, location_guide, Y, params={"loc": -2.0})
    worse = to_arviz(*off, Y, num_samples=2000, coords={"row": ROWS})
    assert list(az.compare({"worse": worse, "exact": data}).index) == ["exact", "worse"]


def test_forest_and_predictive_plots(data):
    import matplotlib.pyplot as plt

    az.plot_forest(data)
    az.plot_ppc_dist(data, num_samples=5)
    forest, predictive = (plt.figure(number) for number in plt.get_fignums())
    assert any(ax.has_data() for ax in forest.axes)
    assert len(predictive.axes[0].lines) > 5


def test_netcdf_round_trip(data, tmp_path):
    data.to_netcdf(str(tmp_path / "fit.nc"))
    loaded = az.from_netcdf(str(tmp_path / "fit.nc"))
    assert loaded.attrs["khat"] == data.attrs["khat"]
    for group in ("posterior", "log_likelihood", "observed_data", "sample_stats", "fit", "prior"):
        assert loaded[group].equals(data[group])


def test_draws_depend_on_the_key_and_not_on_the_chunks(data, exact, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_CHUNK", 7)
    fewer = to_arviz(*exact, pd.Series(Y), num_samples=10, var_names=["mu"], log_likelihood=False)
    assert_allclose(draws(fewer, "mu"), draws(data, "mu")[:10], rtol=1e-6)
    assert list(fewer.posterior.data_vars) == ["mu"]
    assert not hasattr(fewer, "log_likelihood")
    other = to_arviz(*exact, Y, num_samples=10, rng_key=jax.random.PRNGKey(1))
    assert not np.isin(draws(other, "mu"), draws(data, "mu")).any()


def test_resampling_corrects_a_wide_and_shifted_guide():
    params = {"loc": POSTERIOR_MEAN + POSTERIOR_SD, "scale": 2 * POSTERIOR_SD}
    fit = fit_by_hand(location_model, location_guide, Y, params=params)
    data = to_arviz(*fit, Y, resample=True)
    mu = draws(data, "mu")
    assert stats.kstest(mu, stats.norm(POSTERIOR_MEAN, POSTERIOR_SD).cdf)[1] > 0.01
    assert data.attrs["distinct_draws"] == 1000
    assert_allclose(draws(data, "y", "log_likelihood"), stats.norm(mu[:, None]).logpdf(Y), 1e-5)


def test_resampling_an_exact_guide_repeats_no_draw(exact):
    assert to_arviz(*exact, Y, resample=True).attrs["distinct_draws"] == 1000


def test_resampling_is_refused_when_khat_is_high():
    fit = fit_by_hand(location_model, location_guide, Y, params={"scale": POSTERIOR_SD / 20})
    with pytest.raises(ValueError, match=r"k-hat below 0\.7"):
        to_arviz(*fit, Y, resample=True)


def test_an_export_too_large_is_refused(exact):
    with pytest.raises(MemoryError, match=r"log_likelihood .* GB.*num_samples=\d+ or fewer"):
        to_arviz(*exact, Y, num_samples=10**12)


def test_host_memory_is_about_the_size_of_the_output():
    y = np.resize(Y, 5000)
    fit = fit_by_hand(location_model, location_guide, y)
    tracemalloc.start()
    data = to_arviz(*fit, y, posterior_predictive=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * data.log_likelihood["y"].nbytes


def table_model(y):
    with numpyro.handlers.scope(prefix="top"):
        beta = numpyro.sample("beta", dist.Normal().expand([3]).to_event(1))
    with numpyro.plate("site", 3, dim=-2), numpyro.plate("sample", 2):
        effect = numpyro.sample("effect", dist.Normal(beta).to_event(1))
        numpyro.deterministic("doubled", 2 * effect)
        numpyro.sample("y", dist.Normal(effect).to_event(1), obs=y)


@pytest.fixture(scope="module")
def table():
    y = np.ones((3, 2, 3))
    return *fit_by_hand(table_model, AutoNormal(table_model), y), y


def test_plates_and_dims_name_the_axes(table, tmp_path):
    dims = {"top/beta": ["axis"], "effect": ["axis"], "y": ["site", "sample", "axis"]}
    data = to_arviz(*table, num_samples=5, dims=dims, coords={"axis": pd.Index(list("xyz"))})
    assert data.posterior["top.beta"].dims[2:] == ("axis",)
    assert data.posterior["effect"].dims[2:] == ("site", "sample_", "axis")
    assert data.posterior["doubled"].dims[2:] == ("site", "sample_", "doubled_dim_2")
    assert data.log_likelihood["y"].dims[2:] == ("site", "sample_")
    data.to_netcdf(str(tmp_path / "fit.nc"))
    assert list(az.from_netcdf(str(tmp_path / "fit.nc")).observed_data["axis"]) == list("xyz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coords": {"site": ["a", "b"]}}, "'site' has 2 labels"),
        ({"dims": {"effect": ["a", "b"]}}, "every axis"),
        ({"dims": {"top/beta": ["effect"]}}, "both a site and a dimension"),
        ({"var_names": ["gamma"]}, "gamma"),
        ({"num_samples": 0}, "num_samples must be"),
    ],
)
def test_bad_options_are_named(table, options, message):
    with pytest.raises(ValueError, match=message):
        to_arviz(*table, **options)
