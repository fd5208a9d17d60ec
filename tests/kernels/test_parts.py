"""Acceptance, shrinkage and averaging, against their formulas and for what they buy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.optim import SGD, Adam

import numpyro_yoaso as yo
from numpyro_yoaso.svi.averaging import Trend
from tests.cases import KEY, Y, assert_fitted, assert_posterior, guide, model


@pytest.mark.parametrize("form", ["linear", "metropolis"])
def test_the_published_rule_follows_its_formula(form):
    kernel = yo.YOASOVI(model, guide, Adam(0.03), acceptance="published", form=form)
    _, _, losses = result = kernel.run(KEY, 2000, Y, progress_bar=False)
    accepted, losses = np.asarray(result.trace.accepted), np.asarray(losses)
    last_accepted = np.maximum.accumulate(np.where(accepted, np.arange(2000), 0))[:-1]
    gain = (
        3
        * np.log(np.arange(2, 2001))
        * (losses[last_accepted] - losses[1:])
        / losses[last_accepted]
    )
    expected = np.clip(1 + gain if form == "linear" else np.exp(gain), 0, 1)
    np.testing.assert_allclose(result.trace.acceptance[1:], expected, atol=1e-4)
    assert abs(accepted.mean() - expected.mean()) < 0.03


def test_a_rejected_step_moves_nothing_and_tempering_rejects_more():
    shares = []
    for tempering in 0.1, lambda step: 30.0 + 0 * step:
        kernel = yo.YOASOVI(model, guide, Adam(0.3), tempering=tempering, average=False)
        result = kernel.run(KEY, 300, Y, progress_bar=False)
        shares.append(result.trace.accepted.mean())
    assert shares[0] > shares[1] + 0.05
    step = 5 + int(np.argmin(result.trace.accepted[5:]))
    before, after = (
        kernel.run(KEY, n, Y, progress_bar=False).params["loc"] for n in (step, step + 1)
    )
    np.testing.assert_array_equal(before, after)


@pytest.mark.parametrize(
    "options", [{}, {"form": "metropolis"}, {"draws": "halton", "shrinkage": "unbiased"}]
)
def test_the_paired_rule_corrects_a_rate_that_is_far_too_high(options):
    result = yo.YOASOVI(model, guide, Adam(3.0), **options).run(KEY, 8000, Y, progress_bar=False)
    assert_fitted(result.params)
    assert result.trace.step_size[-1000:].mean() < 0.2


def test_published_shrinkage_follows_its_formula():
    """With a linear log density the gradient is known: its noise is the guide's own draw."""
    size, particles = 50, 40

    def linear():
        numpyro.factor(
            "tilt", 0.2 * (numpyro.param("x", jnp.zeros(size)) * numpyro.sample("w", noise)).sum()
        )

    noise = dist.Normal(0.3, 1).expand([size]).to_event()
    kernel = yo.JamesSteinSVI(
        linear,
        lambda: numpyro.sample("w", noise),
        SGD(1.0),
        Trace_ELBO(particles),
        shrinkage="published",
        average=False,
    )
    result = kernel.run(KEY, 400, progress_bar=False)
    expected = 1 - (size - 3) / particles / (size * (0.3**2 + 1 / particles))
    np.testing.assert_allclose(result.trace.shrinkage.mean(), expected, atol=0.01)
    np.testing.assert_allclose(result.params["x"].mean(), 400 * 0.2 * 0.3 * expected, rtol=0.03)


@pytest.mark.parametrize("shrinkage", ["unbiased", "published"])
def test_shrinkage_with_one_particle(shrinkage):
    def wide():
        numpyro.sample("x", dist.Normal(2, 0.5).expand([20]).to_event())

    result = yo.JamesSteinSVI(wide, AutoNormal(wide), Adam(0.05), shrinkage=shrinkage).run(
        KEY, 6000, progress_bar=False
    )
    assert 0 <= result.trace.shrinkage.min() <= result.trace.shrinkage[-1000:].mean() < 0.5
    np.testing.assert_allclose(result.params["x_auto_loc"], 2, atol=0.15)


def test_averaging_finds_a_narrow_posterior_that_the_last_iterate_misses(Kernel):
    y = np.random.default_rng(0).normal(3, 1, 10_000)

    def mean(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), 1), obs=y)

    params = Kernel(mean, AutoNormal(mean), Adam(0.05)).run(KEY, 6000, y, progress_bar=False).params
    truth = y.mean(), 0.01
    assert_posterior(params["mu_auto_loc"], params["mu_auto_scale"], truth, 0.25, 0.15)


@pytest.mark.parametrize("constant", [0.0, 1e5])
@pytest.mark.parametrize("slope", [-0.1, 0.1])
def test_only_travel_downhill_is_extrapolated(slope, constant):
    steps = np.arange(1, 1001)
    losses = constant + slope * steps + np.random.default_rng(0).normal(size=1000)

    def add(trend, each):
        return trend.update(each[0][None] / 1000, each[1], each[0]), None

    trend, _ = jax.lax.scan(add, Trend.at(jnp.zeros(1)), (steps, losses))
    assert trend.descent == (slope < 0)
    # Iterates that rise evenly to 1 have the mean 9/10 under weights t ** 8.
    np.testing.assert_allclose(trend.estimate, 1.0 if slope < 0 else 0.9, atol=0.005)


def test_the_average_does_not_lag_a_slow_optimizer():
    stock = SVI(model, guide, Adam(1e-4), Trace_ELBO()).run(KEY, 2000, Y, progress_bar=False)
    ours = yo.YOASOVI(model, guide, Adam(1e-4)).run(KEY, 2000, Y, progress_bar=False)
    np.testing.assert_allclose(ours.params["loc"], stock.params["loc"], rtol=0.02)
