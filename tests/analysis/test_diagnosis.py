"""The figures of `diagnose` against closed forms, and its verdict on fits of known quality."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoDelta, AutoNormal
from scipy import stats

from numpyro_yoaso.analysis import diagnose
from numpyro_yoaso.analysis.fitted import restore
from numpyro_yoaso.analysis.importance import estimate_khat, estimate_log_evidence
from numpyro_yoaso.core.chunks import VALUES_IN_A_CHUNK
from tests.analysis.cases import (
    KEY,
    LOG_EVIDENCE,
    POSTERIOR_MEAN,
    POSTERIOR_SD,
    Y,
    fit_by_hand,
    location_guide,
    location_model,
    with_trace,
)


def diagnose_location(**params):
    return diagnose(*fit_by_hand(location_model, location_guide, Y, params=params), Y)


def test_an_exact_fit_passes():
    report = diagnose_location()
    assert (report.verdict, report.ok, report.advice) == ("good", True, ())
    assert report.khat < 0.3
    assert report.elbo == pytest.approx(LOG_EVIDENCE, abs=1e-4)
    assert report.log_evidence == pytest.approx(LOG_EVIDENCE, abs=1e-4)
    penalty = len(Y) * POSTERIOR_SD**2
    assert report.p_dic == pytest.approx(penalty, abs=0.06)
    at_mean = -2 * stats.norm(POSTERIOR_MEAN).logpdf(Y).sum()
    assert report.dic == pytest.approx(at_mean + 2 * penalty, abs=0.12)


def test_elbo_evidence_and_their_errors_for_a_shifted_guide():
    # One standard deviation off, the log weights are normal with variance 1.
    report = diagnose_location(loc=POSTERIOR_MEAN + POSTERIOR_SD)
    assert report.elbo_se == pytest.approx(report.num_draws**-0.5, rel=0.05)
    assert report.log_evidence_se == pytest.approx(((np.e - 1) / report.num_draws) ** 0.5, rel=0.2)
    assert report.elbo == pytest.approx(LOG_EVIDENCE - 0.5, abs=4 * report.elbo_se)
    assert report.log_evidence == pytest.approx(LOG_EVIDENCE, abs=4 * report.log_evidence_se)
    assert report.verdict == "rough"
    assert "resample=True" in str(report)


def test_a_guide_that_is_far_too_wide_fails_despite_its_khat():
    report = diagnose_location(scale=4 * POSTERIOR_SD)
    assert report.khat < 0
    assert report.kl == pytest.approx((16 - 1) / 2 - np.log(4), rel=0.1)
    assert (report.verdict, report.ok) == ("poor", False)


def test_the_best_mean_field_fit_of_a_centred_hierarchy_is_flagged():
    y = Y[:8]

    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
        with numpyro.plate("group", 8):
            theta = numpyro.sample("theta", dist.Normal(mu, 0.14))
            numpyro.sample("y", dist.Normal(theta, 1.1), obs=y)

    precision = np.diag([1 / 25 + 8 / 0.14**2, *[1 / 0.14**2 + 1 / 1.1**2] * 8])
    precision[0, 1:] = precision[1:, 0] = -1 / 0.14**2
    mean, sd = np.linalg.solve(precision, [0, *y / 1.1**2]), np.diag(precision) ** -0.5
    assert (sd[0], np.linalg.inv(precision)[0, 0] ** 0.5) == pytest.approx((0.05, 0.39), abs=0.01)
    params = {"mu_auto_loc": mean[0], "mu_auto_scale": sd[0]}
    params |= {"theta_auto_loc": mean[1:], "theta_auto_scale": sd[1:]}
    kernel, result = fit_by_hand(model, AutoNormal(model), y, params=params)
    report = diagnose(kernel, with_trace(result, {"y": (8,)}), y)
    assert (report.converged, report.ok, report.verdict) == (True, False, "poor")
    assert report.khat > 0.7
    assert 0.03 < report.khat_sd < 0.3
    assert "too narrow" in str(report)
    assert "refine=True" in report.advice[0]


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_khat_recovers_the_shape_of_pareto_weights(shape):
    rng = np.random.default_rng(0)
    assert estimate_khat(rng.exponential(shape, 200_000), rng) == pytest.approx(shape, abs=0.1)


@pytest.mark.parametrize("share_rounded_up", [0.0, 0.002, 0.5])
def test_weights_that_differ_by_rounding_have_a_light_tail(share_rounded_up):
    rng = np.random.default_rng(1)
    log_weights = -100 + 1e-5 * (rng.uniform(size=2000) < share_rounded_up)
    assert estimate_khat(log_weights, rng) < 0.3


@pytest.mark.parametrize("shape", [5, 200])
def test_a_nearly_exact_guide_has_a_light_tail(shape):
    # The best normal for the log of a gamma variable is within 0.02 nats of it.
    rng = np.random.default_rng(0)
    guide = stats.norm(np.log(shape) - 0.5 / shape, shape**-0.5)
    values = guide.rvs(4000, random_state=rng)
    assert estimate_khat(stats.loggamma(shape).logpdf(values) - guide.logpdf(values), rng) < 0.7


def test_a_point_estimate_does_not_pass_for_exact():
    report = diagnose(*fit_by_hand(location_model, AutoDelta(location_model), Y), Y)
    assert (report.point_masses, report.khat, report.ok) == (("mu",), np.inf, False)
    assert "point estimate of mu" in str(report)


def test_draws_outside_the_support_are_counted():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.factor("wall", jnp.log(mu - POSTERIOR_MEAN))

    report = diagnose(*fit_by_hand(model, location_guide, Y), Y)
    assert report.num_invalid / report.num_draws == pytest.approx(0.5, abs=0.03)
    assert not report.ok
    assert "no finite log density" in str(report)
    assert np.isnan(report.dic)


def test_the_record_of_the_fit_is_reported():
    kernel, result = fit_by_hand(location_model, location_guide, Y)
    result = result._replace(losses=np.where(np.arange(40) < 3, np.nan, 1.0))
    report = diagnose(kernel, with_trace(result, {"y": (12,)}, False, "out of steps"), Y)
    assert (report.num_steps, report.num_skipped, report.acceptance_rate) == (40, 3, 0.75)
    assert (report.verdict, report.ok) == ("good", False)
    assert "no: out of steps" in str(report)
    assert "75% accepted, 3 not finite" in str(report)


def test_a_stock_run_that_was_cut_short():
    kernel, result = fit_by_hand(location_model, location_guide, Y)
    losses = np.linspace(100, 20, 500) + np.random.default_rng(0).normal(size=500)
    report = diagnose(kernel, result._replace(losses=losses), Y)
    assert (report.converged, report.still_improving, report.ok) == (None, True, False)
    assert "more steps" in report.advice[0]


def test_dic_plugs_in_a_valid_correlation_matrix():
    y = Y.reshape(6, 2) - 1.5

    def model(y):
        root = numpyro.sample("root", dist.LKJCholesky(2))
        numpyro.sample("y", dist.MultivariateNormal(scale_tril=root), obs=y)

    def guide(y):
        to_root = dist.transforms.CorrCholeskyTransform()
        numpyro.sample(
            "root",
            dist.TransformedDistribution(dist.Normal(0, 0.5).expand([1]).to_event(), to_root),
        )

    report = diagnose(*fit_by_hand(model, guide, y), y)
    assert report.dic - 2 * report.p_dic == pytest.approx(-2 * stats.norm.logpdf(y).sum(), abs=0.1)


def test_a_million_rows_are_weighed_precisely_and_a_few_draws_at_a_time():
    y = np.random.default_rng(0).normal(1.5, 1.0, 10**6).astype("f4")
    sd = (len(y) + 1 / 4) ** -0.5
    mean = y.sum(dtype=float) * sd**2
    fit = fit_by_hand(location_model, location_guide, y, params={"loc": mean, "scale": sd})
    report = diagnose(*fit, y, num_samples=100)
    at_mean = stats.norm(mean).logpdf(y.astype(float)).sum() + stats.norm(0, 2).logpdf(mean)
    assert report.elbo == pytest.approx(at_mean - stats.norm(0, sd).logpdf(0), abs=0.1)
    assert report.elbo_se * report.num_draws**0.5 < 0.02

    weights, _ = next(restore(*fit, (y,), {}).draws.weigh(KEY, np.arange(100)))
    assert len(weights) * len(y) <= VALUES_IN_A_CHUNK


def test_an_infinite_weight_is_not_taken_for_none():
    log_weights = np.append(np.random.default_rng(0).normal(0, 0.1, 1000), np.inf)
    assert estimate_khat(log_weights, np.random.default_rng(0)) == np.inf
    assert estimate_log_evidence(log_weights, np.inf)[0] == np.inf
