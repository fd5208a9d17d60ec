"""What `ok` promises of an export, what the report says without it, and `max_seconds`."""

import itertools
import warnings
from types import SimpleNamespace

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.infer.autoguide import AutoNormal
from pytest import approx
from scipy import stats

import numpyro_yoaso as yo
from numpyro_yoaso.analysis import importance, posterior
from numpyro_yoaso.chains import rounds
from numpyro_yoaso.core import errors, options
from tests.analysis.cases import KEY, Y, fit_by_hand, location_model

QUIET = {"progress_bar": False}


def fitted(model, *args, **keywords):
    kernel = yo.YOASOVI(model)
    return kernel, kernel.fit(KEY, *args, **QUIET, **keywords), *args


def heavy():
    a = sample("a", dist.StudentT(3.0).expand([2]))
    numpyro.deterministic("product", a.prod() * sample("rate", dist.Gamma(2.0)))
    numpyro.factor("penalty", -jnp.sum(a**2) / 50)
    sample("y", dist.Normal(a[0] * a[1], 0.3), obs=0.0)


@pytest.fixture(scope="module")
def corrected():
    return fitted(heavy)


@pytest.fixture
def clock(monkeypatch):
    """One that goes a second further whenever it is read."""
    time = SimpleNamespace(monotonic=itertools.count(1).__next__)
    for module in errors, options, rounds:
        monkeypatch.setattr(module, "time", time)


@pytest.mark.parametrize("seed", range(3))
def test_arviz_accepts_an_ok_export_of_either_kind(corrected, seed):
    for fit, verdict in (corrected, "corrected"), (fitted(location_model, Y), "good"):
        with warnings.catch_warnings(action="error", category=yo.ConvergenceWarning):
            data = yo.to_arviz(*fit, rng_key=jax.random.key(seed), **QUIET)
        table = az.summary(data, kind="diagnostics", round_to=5).astype(float)
        assert (data.attrs["ok"], data.attrs["verdict"]) == (1, verdict)
        assert table.r_hat.max() <= 1.01
        assert table[["ess_bulk", "ess_tail"]].min(axis=None) >= 400
        assert {"lp", "energy", "diverging", "step_size", "n_steps"} <= {
            *data.sample_stats.data_vars
        }


def test_lp_and_log_prior_are_the_models_own(corrected):
    data = yo.to_arviz(*corrected, log_prior=True, **QUIET)
    a, rate = data.posterior["a"].values, data.posterior["rate"].values
    priors = {
        "a": stats.t.logpdf(a, 3),
        "rate": stats.gamma.logpdf(rate, 2),
        "penalty": -(a**2).sum(-1) / 50,
    }
    for name, values in priors.items():
        assert data.log_prior[name].values == approx(values, abs=1e-3)
    lp = (
        priors["a"].sum(-1)
        + priors["rate"]
        + priors["penalty"]
        + stats.norm.logpdf(0, a.prod(-1), 0.3)
    )
    assert data.sample_stats["lp"].values == approx(lp, abs=1e-3)


def test_draws_that_are_not_ok_warn_and_have_no_rhat():
    fit = fit_by_hand(location_model, AutoNormal(location_model), Y, params={"mu_auto_loc": 9.0})
    with pytest.warns(yo.ConvergenceWarning, match="not ok.*refine=True") as caught:
        data = yo.to_arviz(*fit, Y, **QUIET)
    assert caught[0].filename == __file__
    assert data.posterior.sizes["chain"] == 1
    with pytest.warns(yo.ConvergenceWarning, match="not ok"):
        yo.predict(location_model, data, Y, **QUIET)


def test_more_seconds_go_on_from_earlier_chains_and_leave_the_default_alone(clock):
    fit = fitted(heavy)
    none, short = (yo.diagnose(*fit, max_seconds=s, **QUIET) for s in (1, 500))
    assert "time ran out" in none.no_chains
    assert (none.verdict, short.verdict) == ("rough", "poor")
    assert "max_seconds=" in short.advice[0]
    assert yo.diagnose(*fit, max_seconds=500, **QUIET).num_gradients == short.num_gradients
    longer = yo.diagnose(*fit, max_seconds=501, **QUIET)
    assert longer.num_gradients > 1.5 * short.num_gradients
    assert yo.diagnose(*fit, max_seconds=1e9, **QUIET).ok
    after, fresh = (yo.to_arviz(*each, **QUIET).posterior["a"] for each in (fit, fitted(heavy)))
    assert after.equals(fresh)


def funnel():
    sample("x", dist.Normal(0, sample("scale", dist.LogNormal(0, 1.5))).expand([5]))


@pytest.mark.parametrize("seconds", [1, 30])
def test_a_fit_that_runs_out_of_time_says_so_and_can_go_on(clock, seconds):
    with pytest.warns(yo.ConvergenceWarning, match="max_seconds ran out"):
        kernel, result = fitted(funnel, max_seconds=seconds)
    assert not result.converged
    assert "no: max_seconds" in str(yo.diagnose(kernel, result, refine=False, **QUIET))
    result = kernel.fit(KEY, init_state=result.state, **QUIET)
    assert yo.diagnose(kernel, result, **QUIET).verdict == "good"


def test_max_seconds_ends_a_fit_with_an_optimizer(clock):
    kernel = yo.YOASOVI(location_model, optim=numpyro.optim.SGD(1e-9))
    with pytest.warns(yo.ConvergenceWarning, match="max_seconds ran out"):
        assert kernel.fit(KEY, Y, max_seconds=12, **QUIET).num_steps
    with pytest.raises(ValueError, match="max_seconds must be a positive"):
        kernel.fit(KEY, Y, max_seconds=0)


def test_every_site_that_failed_is_listed_with_the_worst_first(clock):
    def model():
        for i in range(15):
            sample(f"x{i}", dist.StudentT(3.0))

    report = yo.diagnose(*fitted(model), max_seconds=330, **QUIET)
    rows = [line.split() for line in str(report).split("\n\n")[1].splitlines()[1:]]
    assert len(rows) == 15
    assert (rhats := [float(row[-4]) for row in rows]) == sorted(rhats, reverse=True)
    assert "..." not in str(report)


def test_short_chains_vouch_for_a_costly_fit_unless_it_is_spoiled(monkeypatch):
    def model(y):
        with plate("groups", len(y)):
            effect = sample("effect", dist.Normal(1, 1))
            sample("y", dist.Poisson(jnp.exp(effect)), obs=y)

    kernel, result, y = fitted(model, np.random.default_rng(0).poisson(4, 2000))
    monkeypatch.setattr(posterior, "BUDGET", 1)
    report = yo.diagnose(kernel, result, y, **QUIET)
    assert (report.ok, report.verdict) == (True, "rough")
    assert report.khat > report.khat_threshold
    assert 0 < report.num_gradients < 2500
    location = result.params["effect_auto_loc"]
    for shifted in location + 0.2, location.at[777].add(0.6):
        spoiled = result._replace(params=result.params | {"effect_auto_loc": shifted})
        assert not yo.diagnose(kernel, spoiled, y, **QUIET).ok


@pytest.mark.parametrize(
    "target", [stats.t(3), stats.laplace(), stats.loggamma(1), stats.norm(0, 1.1)]
)
def test_the_evidences_error_is_honest(target):
    x = np.random.default_rng(0).normal(
        target.mean(), 1.15 * (target.ppf(0.84) - target.median()), (40, 2000)
    )
    weights = target.logpdf(x) - stats.norm.logpdf(x, x.mean(), x.std())
    khats = (importance.estimate_khat(own, np.random.default_rng(0)) for own in weights)
    estimates, ses = np.transpose(
        [*map(importance.estimate_log_evidence, weights, khats, strict=True)]
    )
    assert 0.4 < np.sqrt(np.mean((estimates / ses) ** 2)) < 1.8
