"""The host's linear algebra and derivatives, against dense algebra and JAX's own derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import factor, plate, sample

import numpyro_yoaso as yo
from numpyro_yoaso.chains.metric import Metric
from numpyro_yoaso.core.layout import Packing
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.density import trace_density
from numpyro_yoaso.density.gradients import Flat, Gradients
from numpyro_yoaso.density.joint import Joint, Treatment
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.laplace.cholesky import Triangle
from numpyro_yoaso.laplace.coordinates import Coordinates
from numpyro_yoaso.laplace.pullback import HostMap
from tests.fitting.cases import fit

RNG = np.random.default_rng(0)


def group_scales(y):
    level = sample("level", dist.HalfNormal(2))
    with plate("groups", 30, dim=-2):
        scale = sample("scale", dist.LogNormal(jnp.log(level), 0.5))
        with plate("members", 10):
            sample("y", dist.Normal(sample("a", dist.Normal(0, scale))), obs=y.reshape(30, 10))


def walk(y):
    steps = sample("scale", dist.HalfNormal(1)) * sample("steps", dist.Normal().expand([300]))
    sample("y", dist.Normal(jnp.cumsum(steps)), obs=y)


def sum_to_zero(y):
    effect = sample("effect", dist.Normal(0, sample("scale", dist.HalfNormal(2))).expand([300]))
    factor("sum", -(effect.sum() ** 2))
    sample("y", dist.Normal(effect), obs=y)


@pytest.mark.parametrize("model", [group_scales, walk, sum_to_zero])
def test_the_hosts_map_is_the_guides_and_its_derivative_is_right(model):
    transport = fit(yo.YOASOVI(model), RNG.normal(0, 2, 300), num_starts=1).state.frame.transport
    noise, grads = RNG.normal(size=(2, 3, len(transport.order))).astype("f4")
    (latents, volume), pull = jax.vjp(transport, noise)
    done = (host := HostMap(transport))(noise)
    assert_allclose(done.latents, latents, atol=1e-3)
    assert_allclose(done.volume, volume, atol=1e-2)
    assert_allclose(host.pull(done, grads), pull((grads, jnp.ones(3)))[0], rtol=1e-2, atol=1e-2)
    jacobian = jax.jacobian(lambda row: transport(row[None])[0][0])(noise[0])
    assert volume[0] == pytest.approx(np.linalg.slogdet(np.asarray(jacobian, float))[1], abs=0.01)


@pytest.mark.parametrize("num_weights", [1, 5])
def test_triangular_solves(num_weights):
    rows, columns = RNG.permutation(np.argwhere(np.triu(RNG.random((12, 12)) < 0.4, 1))).T
    weights, b = RNG.normal(size=(num_weights, len(rows))), RNG.normal(size=(5, 12))
    matrices = np.tile(np.eye(12), (5, 1, 1))
    matrices[:, rows, columns] -= weights
    triangle = Triangle(rows, columns, 12)
    assert_allclose(np.einsum("dij,dj->di", matrices, triangle.solve(weights, b)), b)
    assert_allclose(np.einsum("dji,dj->di", matrices, triangle.solve_transposed(weights, b)), b)


@pytest.mark.parametrize("rows", [50, 200_000])
def test_differences_of_gradients_give_the_hessians_products(rows):
    X, bases, directions = (RNG.normal(size=(n, 3)) / 2 for n in (rows, 2, 7))

    def model():
        b = sample("b", dist.ImproperUniform(dist.constraints.real, (), (4,)))
        factor("rows", -jnp.exp(b[0] + X @ b[1:]))

    joint = Joint(trace_density(ModelRun.here(model, (), {})).density, Treatment())
    gradients = Gradients(Compiler(), Flat(joint, {}, Packing.of({"b": (4,)})))
    rates = np.exp(0.3 + bases @ X.T)
    densities, grads = gradients(np.insert(bases, 0, 0.3, 1))
    assert_allclose(densities, -rates.sum(1), rtol=1e-5)
    assert_allclose(grads[:, 1:], -rates @ X, rtol=1e-3, atol=1e-5 * rows)

    coordinates = Coordinates(gradients, np.arange(1), np.arange(1, 4), np.full(4, -1))
    products = coordinates.products(np.array([0.3]), bases, directions / 10)
    assert_allclose(products, directions / 10 @ (X.T * rates.mean(0)) @ X, atol=5e-4 * rows)


def test_few_draws_and_their_gradients_give_a_gaussians_metric():
    root = RNG.normal(size=(8, 8)) * np.geomspace(0.01, 100, 8)[:, None]
    noise = RNG.normal(size=(40, 8))
    metric, places = Metric.learn(noise @ root.T, -noise @ np.linalg.inv(root))
    assert_allclose(metric.positions(places), noise @ root.T, atol=1e-8)
    whitened = np.linalg.solve(root, (metric.positions(np.eye(8)) - metric.centre).T)
    assert np.abs(np.log(np.linalg.svd(whitened)[1])).max() < np.log(1.31)
