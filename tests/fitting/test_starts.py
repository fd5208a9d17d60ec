"""Posteriors with several optima."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer.autoguide import AutoNormal

import numpyro_yoaso as yo
from tests.fitting.cases import draws_of, fit

CLUSTERS = np.random.default_rng(0).normal([[200], [230], [270]], 3, (3, 60))


def test_the_best_of_several_starts_is_kept():
    def two_modes():
        weights = dist.Categorical(jnp.array([0.001, 0.999]))
        numpyro.sample("x", dist.MixtureSameFamily(weights, dist.Normal(jnp.array([-1.0, 1]), 0.1)))

    kernel, start = yo.YOASOVI(two_modes), {"auto_loc": -jnp.ones(1)}
    assert fit(kernel, init_params=start).params["auto_loc"] < -0.9
    assert fit(kernel, init_params=start, num_starts=8).params["auto_loc"] > 0.9


def labelled(x):
    mu = numpyro.sample("mu", dist.Normal(0, 300).expand([3]).to_event())
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(jnp.ones(3) / 3))
        numpyro.sample("x", dist.Normal(mu[z], 3), obs=x)


def summed(x):
    mu = numpyro.sample("mu", dist.Normal(0, 300).expand([3]).to_event())
    weights = dist.Categorical(numpyro.sample("weights", dist.Dirichlet(jnp.ones(3))))
    numpyro.sample("x", dist.MixtureSameFamily(weights, dist.Normal(mu, 3)), obs=x)


@pytest.mark.parametrize(("model", "make_guide"), [(labelled, yo.AutoMixed), (summed, AutoNormal)])
@pytest.mark.usefixtures("optimized")
def test_a_mixture_far_from_the_start_uses_every_component(model, make_guide):
    kernel = yo.YOASOVI(model, make_guide(model))
    for seed in range(8):
        result = fit(kernel, CLUSTERS.ravel(), key=jax.random.key(seed))
        means = np.sort(draws_of(kernel, result)["mu"].mean(0))
        np.testing.assert_allclose(means, CLUSTERS.mean(1), atol=0.1)


@pytest.mark.parametrize(("prior_sd", "factor"), [(0.01, 0.01), (10.0, 1.0)])
def test_a_large_start_is_scaled_down_only_if_it_is_far_too_wide(prior_sd, factor):
    def wide():
        numpyro.sample("w", dist.Normal(0, prior_sd).expand([11_000]).to_event())

    kernel = yo.QMCSVI(wide, AutoNormal(wide), curvature=False)
    state = kernel.init(jax.random.key(0))
    before, after = (kernel.get_params(s)["w_auto_loc"] for s in (state, kernel.update(state)[0]))
    np.testing.assert_allclose(after @ before / (before @ before), factor, atol=0.015)


def test_a_relabelled_transition_matrix_is_no_rival():
    def hidden_markov(y):
        moves = numpyro.sample("moves", dist.Dirichlet(jnp.ones((2, 2))).to_event())
        mu = numpyro.sample("mu", dist.Normal(0, 3).expand([2]).to_event())

        def step(previous, value):
            z = numpyro.sample("z", dist.Categorical(moves[previous]))
            numpyro.sample("y", dist.Normal(mu[z], 0.5), obs=value)
            return z, None

        scan(step, 0, y)

    y = np.random.default_rng(0).normal(np.where(np.arange(200) % 20 < 17, -2, 2), 0.5)
    kernel = yo.YOASOVI(hidden_markov)
    result = fit(kernel, y, num_starts=6)
    assert not result.rivals
    assert np.sort(draws_of(kernel, result)["mu"].mean(0)) == pytest.approx([-2, 2], abs=0.2)
