"""Fits with many weights or factors, which have no sharp optimum."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.infer.autoguide import AutoLowRankMultivariateNormal
from pytest import approx

import numpyro_yoaso as yo
from tests.fitting.cases import fit, try_fit

RNG = np.random.default_rng(0)


def layer(name, inputs, width):
    shape = inputs.shape[1], width
    weights = numpyro.param(name, lambda key: jax.random.normal(key, shape) / shape[0] ** 0.5)
    return inputs @ weights + numpyro.param(f"{name}_bias", jnp.zeros(width))


@pytest.mark.usefixtures("optimized")
def test_a_network_stops_when_steps_buy_next_to_nothing():
    def mean(X):
        return layer("out", jnp.tanh(layer("hidden", X, 100)), 1)[:, 0]

    def model(X, y):
        sample("y", dist.Normal(mean(X), 0.3), obs=y)

    X = RNG.normal(size=(1200, 3))
    truth = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2
    y = truth + RNG.normal(0, 0.3, len(X))
    with pytest.warns(yo.ConvergenceWarning, match="next to nothing"):
        result = try_fit(yo.YOASOVI(model), X[:600], y[:600])
    assert result.num_steps < 30_000 and not result.converged
    assert np.std(numpyro.handlers.substitute(mean, result.params)(X[600:]) - truth[600:]) < 0.3


def test_a_linear_layer_still_converges_to_least_squares():
    def model(X, Y):
        sample("Y", dist.Normal(layer("only", X, 2), 1), obs=Y)

    X, Y = RNG.normal(size=(200, 3)), RNG.normal(size=(200, 2))
    exact = np.linalg.lstsq(np.column_stack([X, np.ones(200)]), Y)[0]
    assert fit(yo.YOASOVI(model), X, Y).params["only"] == approx(exact[:3], abs=0.02)


@pytest.mark.usefixtures("optimized")
def test_the_exchangeable_scales_of_a_factorization_end_level():
    sizes, count = (300, 600), 15_000

    def model(rows, y):
        product = 1.0
        for name, size, own in zip("uv", sizes, rows, strict=True):
            scale = sample(f"scale_{name}", dist.HalfNormal())
            with plate(f"{name}s", size):
                product *= sample(name, dist.Normal(0, scale).expand([2]).to_event())[own]
        sample("y", dist.Normal(product.sum(1), 0.5), obs=y)

    rows = [RNG.integers(size, size=count) for size in sizes]
    u, v = (RNG.normal(0, 0.7, (size, 2))[own] for size, own in zip(sizes, rows, strict=True))
    kernel = yo.YOASOVI(model, yo.AutoMixed(model, max_full_rank=0))
    found = kernel.guide.median(fit(kernel, rows, RNG.normal((u * v).sum(1), 0.5)).params)
    assert [found["scale_u"], found["scale_v"]] == approx([0.7, 0.7], rel=0.15)


@pytest.mark.usefixtures("optimized")
def test_a_low_rank_guide_is_no_network():
    scale = np.linspace(50, 100, 400)

    def model():
        sample("x", dist.Normal(0, scale).to_event())

    kernel = yo.YOASOVI(model, AutoLowRankMultivariateNormal(model, rank=1))
    assert kernel.guide.get_posterior(fit(kernel).params).variance == approx(scale**2, rel=0.3)
