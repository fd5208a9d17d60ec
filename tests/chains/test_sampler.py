"""The chains' parts, against ArviZ and against densities whose moments are known."""

import functools
import math
from types import SimpleNamespace

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from pytest import approx
from scipy import stats

import numpyro_yoaso as yo
from numpyro_yoaso.analysis.fitted import restore
from numpyro_yoaso.analysis.refinement import Refinement
from numpyro_yoaso.chains import mixing
from numpyro_yoaso.chains.compiled import compiled_steps
from numpyro_yoaso.chains.integrator import Path, integrate, states_at, step
from numpyro_yoaso.chains.metric import Bends, Metric
from numpyro_yoaso.chains.pooling import divergent, pooled
from numpyro_yoaso.chains.sampler import Sampler
from numpyro_yoaso.laplace.pullback import HostMap
from numpyro_yoaso.laplace.target import Target
from numpyro_yoaso.laplace.transport import Transport


@pytest.mark.parametrize("length", [250, 101])
def test_the_statistics_are_those_of_arviz(length):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, length, 40))
    for i in range(1, length):
        moved = x[:, i] + np.linspace(-0.5, 0.99, 40) * x[:, i - 1]
        x[:, i] = np.where(rng.random((4, 40)) < 0.2, x[:, i - 1], moved)
    x[..., 5], x[0, :, 6] = x[..., 5] > 0, 3 * x[0, :, 6]
    data = xarray.Dataset({"x": (("chain", "draw", "entry"), x)})
    rhat, ess = mixing.statistics(x)
    tail = np.minimum(*(az.ess(data, method="quantile", prob=p).x for p in (0.05, 0.95)))
    assert rhat == approx(az.rhat(data).x.values, abs=1e-3 if length % 2 else 1e-5)
    assert ess == approx(np.minimum(az.ess(data).x, tail).values, rel=0.15 if length % 2 else 1e-3)


def test_a_large_site_may_miss_by_chance_but_every_entry_counts():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(4, 250, 3000))
    assert mixing.statistics(x)[0].max() > 1.01
    assert mixing.mixing_of({"x": x, "constant": np.ones((4, 250, 1))})["x"].suffices
    x[..., 1234] = x[:, ::5, 1234].repeat(5, 1)
    assert not mixing.mixing_of({"x": x})["x"].suffices


class Density(SimpleNamespace):
    dtype, cost = np.dtype(float), 1e9

    def __call__(self, x):
        return self.function(x)


def sample(function, size, count):
    sampler = Sampler.start(
        Target(Density(function=function, size=size), None), {}, np.random.default_rng(0)
    )
    with np.errstate(all="ignore"):
        sampler.warm_up(500, lambda *_: True)
        sampler.forget()
        sampler.sample(count, lambda *_: True)
    return pooled([sampler], [], 4000, sampler.rng), sampler


def test_a_funnels_neck_is_entered_with_shorter_steps():
    def funnel(x):
        v, squares = x[:, 0], (x[:, 1:] * np.exp(-x[:, :1])) ** 2
        of_v = squares.sum(1) - v / 1.5**2 - 2
        grads = np.column_stack([of_v, -x[:, 1:] * np.exp(-2 * x[:, :1])])
        return -((v / 1.5) ** 2) / 2 - 2 * v - squares.sum(1) / 2, grads

    (latents, statistics), sampler = sample(funnel, 3, 40_000)
    assert np.mean(latents[..., 0] < -2.5) == approx(stats.norm.cdf(-2.5 / 1.5), abs=0.015)
    assert divergent([sampler]) < 1 / 200
    steps = statistics["step_size"]
    assert np.median(steps[latents[..., 0] < -3]) < np.median(steps) / 2.5


@pytest.mark.parametrize(("beyond", "diverges"), [(-math.inf, False), (math.nan, True)])
def test_a_wall_is_exact_and_an_undefined_density_diverges(beyond, diverges):
    (latents, _), sampler = sample(
        lambda x: (np.where(x[:, 0] > -1, -(x[:, 0] ** 2) / 2, beyond), -x), 1, 5000
    )
    assert latents.mean() == approx(stats.truncnorm.mean(-1, np.inf), abs=0.05)
    assert (divergent([sampler]) > 0.05) if diverges else not sampler.num_divergent


def test_a_divergence_in_the_middle_of_a_path_counts():
    def gap(x):
        return np.where(
            np.abs(x[:, 0] - 1) < 0.2, np.nan, -50 * x[:, 1] ** 2 - x[:, 0] ** 2 / 2
        ), -x * [1, 100]

    assert divergent([sample(gap, 2, 4000)[1]]) > 0.1


def test_the_force_under_a_bent_metric_is_the_potentials_slope():
    rng = np.random.default_rng(0)
    bends = Bends(np.array([1]), np.array([0.3]), rng.uniform(0.5, 3, (1, 7)))
    metric = Metric(*rng.uniform(1, 2, (2, 3)), np.array([[0.6, 0.8, 0]]), np.array([0.7]), bends)
    target = Target(Density(function=lambda x: (-np.cosh(x).sum(1), -np.sinh(x))), None)
    noise = rng.normal(0, 0.3, (1, 3))
    potentials, forces = metric.evaluate(target, noise + 1e-6 * np.eye(4, 3, -1))
    assert (potentials[0] - potentials[1:]) / 1e-6 == approx(forces[0] - noise[0], rel=1e-3)


def test_the_end_of_a_path_outlasts_the_next_path():
    target, metric = (
        Target(Density(function=lambda x: (-x[:, 0], 0 * x - 1)), None),
        Metric.unit(1, float),
    )
    (start,), ends = states_at(target, metric, np.zeros((1, 1))), []

    def lane():
        ends.append((yield Path(start, np.ones(1), 0.01, 50)))
        yield Path(ends[0].state, -ends[0].momentum, 0.01, 50)

    integrate(functools.partial(step, target, metric), [lane()])
    # Thrown upward at 1 against a pull of 1, for half a unit of time.
    assert (*ends[0].state.place, *ends[0].momentum) == approx((0.375, 0.5), abs=1e-3)


def test_compiled_steps_end_where_the_hosts_do():
    def model():
        x = numpyro.sample("x", dist.Logistic(0, 1).expand([3]).to_event())
        # Below 0 this has a density but no gradient.
        numpyro.factor("root", -jnp.where(x[0] > 0, jnp.sqrt(x[0]) ** 4, 0))

    rng, kernel = np.random.default_rng(0), yo.YOASOVI(model)
    result = kernel.fit(jax.random.key(0), progress_bar=False)
    gradients = Refinement.of(restore(kernel, result, (), {})).gradients
    target = Target(gradients, HostMap(Transport.diagonal(np.ones(3), np.full(3, 0.8))))
    bends = Bends(np.array([1]), np.array([0.3]), rng.uniform(0.8, 1.5, (1, 7)))
    metric = Metric(*rng.uniform(1, 2, (2, 3)), np.array([[0.6, 0.8, 0]]), np.array([0.7]), bends)
    starts = states_at(target, metric, rng.normal(size=(11, 3)))
    paths = [Path(s, rng.normal(size=3), 0.05, 5 + 4 * i) for i, s in enumerate(starts)]

    def ends(advance):
        found = np.zeros((len(paths), 5))

        def lane(i):
            end = yield paths[i]
            found[i] = *end.state.place, end.energy, end.num_steps

        integrate(advance, [*map(lane, range(len(paths)))])
        return found

    on_the_host = ends(functools.partial(step, target, metric))
    assert on_the_host[:, -1].tolist() == [path.num_steps for path in paths]
    assert ends(compiled_steps(target, metric)) == approx(on_the_host, abs=0.01)
