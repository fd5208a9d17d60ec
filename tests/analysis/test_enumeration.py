"""Enumerated sites, against sums over every configuration."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import TraceEnum_ELBO
from scipy import stats
from scipy.special import logsumexp

from numpyro_yoaso.analysis import diagnose, to_arviz
from tests.analysis.cases import Y, draws, fit_by_hand

pytest.importorskip("funsor")

MOVES = np.array([[0.8, 0.2], [0.3, 0.7]])
PATHS = np.array(list(itertools.product([0, 1], repeat=4)))


def guide(*args):
    numpyro.sample("mu", dist.Normal(numpyro.param("loc", 1.5), 1e-3))


def fit(model, *args):
    return fit_by_hand(model, guide, *args, loss=TraceEnum_ELBO())


def assert_frequencies(paths, log_joint):
    frequencies = np.bincount(paths @ [8, 4, 2, 1], minlength=16) / len(paths)
    assert_allclose(frequencies, np.exp(log_joint - logsumexp(log_joint)), atol=0.03)


def test_a_mixture_is_marginalized_row_by_row():
    seen = np.arange(12) > 1

    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        plate = numpyro.plate("row", 12, subsample_size=5)
        with plate as rows, handlers.mask(mask=jnp.asarray(seen)[rows]):
            z = numpyro.sample("z", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            numpyro.deterministic("mean", mu * z)
            numpyro.sample("y", dist.Normal(mu * z), obs=jnp.asarray(y)[rows])

    data = to_arviz(*fit(model, Y), Y, num_samples=2000)
    mu, z = draws(data, "mu")[:, None], draws(data, "z")
    on, off = 0.3 * stats.norm(mu).pdf(Y[seen]), 0.7 * stats.norm.pdf(Y[seen])
    assert_allclose(draws(data, "y", "log_likelihood"), np.log(on + off), rtol=1e-4)
    log_p = np.log(on + off).sum(1) + stats.norm.logpdf(mu[:, 0])
    assert_allclose(draws(data, "log_p", "sample_stats"), log_p, rtol=1e-5)
    assert_allclose(z[:, seen].mean(0), (on / (on + off)).mean(0), atol=0.04)
    assert_allclose(draws(data, "mean"), mu * z)
    assert diagnose(*fit(model, Y), Y).dic == pytest.approx(
        -2 * np.log(on + off).sum(1).mean(), abs=0.01
    )


def test_a_site_shared_by_rows_is_drawn_and_the_rest_are_marginalized():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        regime = numpyro.sample("regime", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        with numpyro.plate("row", 3):
            z = numpyro.sample(
                "z", dist.Categorical(jnp.asarray(MOVES)[regime]), infer={"enumerate": "parallel"}
            )
            numpyro.sample("y", dist.Normal(mu * z), obs=y)

    y = np.array([0.2, 0.9, 1.4])
    data = to_arviz(*fit(model, y), y, num_samples=2000)
    regime, z = draws(data, "regime"), draws(data, "z")
    log_joint = np.log(MOVES[PATHS[:, :1], PATHS[:, 1:]]) + stats.norm(1.5 * PATHS[:, 1:]).logpdf(y)
    assert_frequencies(np.column_stack([regime, z]), log_joint.sum(1))
    expected = np.log(MOVES[regime] @ stats.norm([[0.0], [1.5]]).pdf(y))
    assert_allclose(draws(data, "y", "log_likelihood"), expected, atol=0.01)


def chain_model(y, history=1):
    mu = numpyro.sample("mu", dist.Normal())

    def step(previous, observed):
        with numpyro.plate("series", 2):
            z = numpyro.sample(
                "z", dist.Categorical(jnp.asarray(MOVES)[previous]), infer={"enumerate": "parallel"}
            )
            numpyro.sample("y", dist.Normal(mu * z), obs=observed)
        return z, None

    scan(step, jnp.zeros(2, int), y, history=history)


@pytest.mark.parametrize("history", [1, 2])
def test_a_hidden_markov_chain_in_a_scan(history):
    y = Y[:8].reshape(4, 2) - 0.7
    data = to_arviz(*fit(chain_model, y, history), y, history, num_samples=2000)
    log_prior = np.log(MOVES[np.pad(PATHS, ((0, 0), (1, 0)))[:, :-1], PATHS]).sum(1)
    log_p = stats.norm.logpdf(1.5)
    for series in range(2):
        emissions = stats.norm(1.5 * PATHS).logpdf(y[:, series])
        log_joint = log_prior + emissions.sum(1)
        assert_frequencies(draws(data, "z")[:, :, series], log_joint)
        left_out = logsumexp(log_joint) - logsumexp(log_joint[:, None] - emissions, axis=0)
        assert_allclose(draws(data, "y", "log_likelihood").mean(0)[:, series], left_out, atol=1e-3)
        log_p += logsumexp(log_joint)
    assert draws(data, "log_p", "sample_stats").mean() == pytest.approx(log_p, abs=1e-3)
