"""Predictions from saved draws, against closed forms."""

import tracemalloc

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import numpyro_yoaso as yo
from numpyro_yoaso.analysis import batches
from tests.analysis.cases import KEY, Y, draws, fit_by_hand, location_guide


def export(model, *args, guide=None, **options):
    fit = fit_by_hand(model, guide or AutoNormal(model), *args)
    return yo.to_arviz(*fit, *args, num_samples=2000, **options)


def assert_standard(values):
    assert stats.kstest(np.ravel(values), "norm")[1] > 1e-3


def hierarchy(county, num_counties=3, y=None):
    noise = numpyro.param("noise", {"sd": [0.25]})["sd"][0]
    mean, spread = sample("mean", dist.Normal()), sample("spread", dist.HalfNormal())
    with plate("county", num_counties):
        level = sample("level", dist.Normal(mean, spread))
    with plate("row", len(county)):
        sample("y", dist.Normal(numpyro.deterministic("expected", level[county]), noise), obs=y)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("fit") / "fit.nc")
    export(hierarchy, np.arange(12) % 3, 3, Y, coords={"county": list("abc")}).to_netcdf(path)
    return az.from_netcdf(path)


def test_new_rows_and_a_new_group_from_a_file(saved, tmp_path):
    data = yo.predict(hierarchy, saved, np.array([1, 3]), 4, extend=["county"])
    level, expected, y = (draws(data, name, "predictions") for name in ("level", "expected", "y"))
    assert_array_equal(level[:, :3], draws(saved, "level"))
    assert_array_equal(expected, level[:, [1, 3]])
    assert_standard((level[:, 3] - draws(saved, "mean")) / draws(saved, "spread"))
    assert_standard((y - expected) / 0.25)
    assert data.predictions["y"].dims == ("chain", "draw", "row")
    assert not hasattr(saved, "predictions")
    data.to_netcdf(str(tmp_path / "both.nc"))
    assert az.from_netcdf(str(tmp_path / "both.nc")).predictions.equals(data.predictions)


def test_held_out_outcomes_are_scored(saved):
    county, y = np.array([2, 0]), np.array([0.3, -1.0])
    data = yo.predict(hierarchy, saved, county, y=y, var_names=["level"])
    expected = stats.norm(draws(saved, "level")[:, county], 0.25).logpdf(y)
    assert_allclose(draws(data, "y", "predictions_log_likelihood"), expected, rtol=1e-4, atol=1e-4)
    assert list(data.predictions["county"]) == list("abc")
    assert data.log_likelihood.equals(saved.log_likelihood)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((np.array([3]),), {}, "county holds the index 3.*extend"),
        ((np.array([3]), 4), {}, r"'level'.*\(3,\).*\(4,\).*extend=\['county'\].*redraw"),
        ((np.array([0]), 2), {"extend": "county"}, "cannot be extended"),
        ((np.array([0]),), {"redraw": ["counties"]}, "'counties'.* no plate or latent"),
    ],
)
def test_nothing_is_guessed(saved, args, options, message):
    with pytest.raises((IndexError, ValueError), match=message):
        yo.predict(hierarchy, saved, *args, **options)


def test_a_latent_of_each_row_is_redrawn_only_if_named():
    def model(y=None):
        mu = sample("mu", dist.Normal())
        with plate("row", 12):
            sample("y", dist.Normal(sample("own", dist.Normal(mu, 2)), 1), obs=y)

    data = export(model, Y)
    with pytest.raises(ValueError, match=r"'own' lies in 'row'.*extend.*redraw"):
        yo.predict(model, data)
    y = draws(yo.predict(model, data, redraw=["row"]), "y", "predictions")
    assert_standard((y - draws(data, "mu")[:, None]) / 5**0.5)
    with pytest.raises(ValueError, match="no draws of the latent 'mu'"):
        yo.predict(model, export(model, Y, var_names=["own"]), redraw=["row"])


@pytest.mark.parametrize("style", ["scan", "walk", "joint"])
def test_a_forecast_goes_on_from_the_last_state(style):
    def model(length, y=None):
        if style == "scan":
            x = scan(lambda x, _: (sample("x", dist.Normal(x, 0.5)),) * 2, 0.0, None, length)[1]
        elif style == "walk":
            x = sample("x", dist.GaussianRandomWalk(0.5, length))
        else:
            x = sample("x", dist.MultivariateNormal(0.0, scale_tril=0.5 * jnp.tri(length)))
        sample("y", dist.Normal(x), obs=y)

    data = export(model, 12, Y)
    x = draws(yo.predict(model, data, 15, extend=["x"]), "x", "predictions")
    assert_array_equal(x[:, :12], draws(data, "x"))
    assert_standard(np.diff(x[:, 11:]) / 0.5)


def test_a_mixture_labels_and_scores_new_rows():
    def model(x):
        mu = sample("mu", dist.Normal())
        with plate("row", len(x)):
            sample("x", dist.Normal(mu * sample("z", dist.Bernoulli(0.3))), obs=x)

    fit = fit_by_hand(model, yo.AutoMixed(model), Y, params={"auto_loc": [2.0]})
    x = np.array([-1.0, 1.5, 3.0])
    data = yo.predict(model, yo.to_arviz(*fit, Y, num_samples=2000), x, redraw=["row"])
    on, off = 0.3 * stats.norm(draws(data, "mu")[:, None]).pdf(x), 0.7 * stats.norm.pdf(x)
    assert_allclose(draws(data, "x", "predictions_log_likelihood"), np.log(on + off), rtol=1e-4)
    assert_allclose(draws(data, "z", "predictions").mean(0), (on / (on + off)).mean(0), atol=0.04)


def test_a_network_predicts_with_its_fitted_statistics(tmp_path):
    from flax import linen
    from numpyro.contrib.module import flax_module

    def model(x, y=None):
        norm = linen.BatchNorm(use_running_average=y is None, momentum=0.5)
        net = flax_module("net", norm, input_shape=(1, 1), mutable=["batch_stats"])
        mean = sample("mu", dist.Normal()) + numpyro.deterministic("score", net(x[:, None])[:, 0])
        sample("y", dist.Normal(mean), obs=y)

    kernel = yo.QMCSVI(model, location_guide, numpyro.optim.SGD(0.0))
    result = kernel.run(KEY, 40, 170 + Y, Y, progress_bar=False)
    yo.to_arviz(kernel, result, 170 + Y, Y, num_samples=5).to_netcdf(path := str(tmp_path / "f.nc"))
    data = yo.predict(model, az.from_netcdf(path), np.array([170 + Y.mean() + Y.std()]))
    assert_allclose(data.predictions["score"], 1, atol=0.02)


def test_memory_is_about_the_output_and_respects_a_container(saved, tmp_path, monkeypatch):
    county = np.zeros(5000, int)
    tracemalloc.start()
    data = yo.predict(hierarchy, saved, county, var_names=["y"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * data.predictions["y"].nbytes
    (tmp_path / "memory.max").write_text("1000000\n")
    monkeypatch.setattr(batches, "CGROUP", tmp_path)
    with pytest.raises(MemoryError, match="predictions"):
        yo.predict(hierarchy, saved, county)


def survival(time, is_event, style):
    rate = jnp.exp(sample("mu", dist.Normal()))
    numpyro.factor("penalty", -rate)
    censored = jnp.where(is_event, 0, -rate * time)
    with plate("row", len(time)):
        sample("time", dist.Exponential(rate).mask(is_event), obs=time)
        if style == "within":
            numpyro.factor("censored", censored)
    if style == "outside":
        numpyro.factor("censored", censored)


@pytest.mark.parametrize("style", ["within", "outside"])
def test_censored_rows_count_in_the_log_likelihood(style):
    args, options = (np.abs(Y), np.arange(12) % 3 == 0, style), {}
    if style == "outside":
        with pytest.raises(ValueError, match=r"unclear whether the factors.*'censored'"):
            export(survival, *args, guide=location_guide)
        options = {"factors": {"censored": "time"}}
    data = export(survival, *args, guide=location_guide, **options)
    mu = draws(data, "mu")[:, None]
    assert list(data.log_likelihood.data_vars) == ["time"]
    assert_allclose(
        draws(data, "time", "log_likelihood"), args[1] * mu - np.exp(mu) * args[0], atol=1e-4
    )


def test_a_scan_that_runs_past_its_conditioned_data_forecasts():
    def model(y, future=0):
        slope = sample("slope", dist.Normal())

        def step(last, _):
            return (sample("y", dist.Normal(slope * last, 0.5)),) * 2

        with numpyro.handlers.condition(data={"y": jnp.asarray(y)}):
            numpyro.deterministic("last", scan(step, 0.0, None, length=len(y) + future)[0])

    data = export(model, Y)
    last = draws(yo.predict(model, data, Y, future=1), "last", "predictions")
    assert_standard((last - draws(data, "slope") * Y[-1]) / 0.5)
