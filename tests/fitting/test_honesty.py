"""A fit is right, or says that it is not."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro import plate, sample
from numpyro.infer.autoguide import AutoDelta, AutoNormal
from pytest import approx
from scipy import special, stats

import numpyro_yoaso as yo
from tests.fitting.cases import draws_of, fit, try_fit

RNG = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("ignore::numpyro_yoaso.ConvergenceWarning")
both_guides = pytest.mark.parametrize("make_guide", [lambda _: None, AutoNormal])


@both_guides
def test_starts_come_from_the_prior(make_guide):
    def model(y):
        sample("y", dist.StudentT(3, sample("m", dist.Normal(100, 20)), 1), obs=y)

    kernel, y = yo.YOASOVI(model, make_guide(model)), np.r_[RNG.normal(100, 1, 60), np.zeros(15)]
    assert draws_of(kernel, fit(kernel, y))["m"].mean() == approx(100, abs=0.5)


@both_guides
def test_a_rival_mode_is_named(make_guide):
    def model():
        sample("calm", dist.Normal())
        sample("y", dist.Normal(sample("x", dist.Normal(0, 3)) ** 2, 0.2), obs=4.0)

    kernel = yo.YOASOVI(model, make_guide(model))
    with pytest.warns(yo.ConvergenceWarning, match="other modes, which differ in x"):
        result = try_fit(kernel, num_starts=10)
    report = yo.diagnose(kernel, result.state, refine=False)
    assert "refine=True" in report.advice[-1]
    assert (result.rivals, report.ok, report.sites["x"].verdict) == (("x",), False, "poor")


def test_an_angle_at_the_cut():
    def model(y):
        sample("y", dist.VonMises(sample("m", dist.VonMises(0.0, 0.01)), 4.0), obs=y)

    kernel, y = yo.YOASOVI(model), np.tile([np.pi - 0.5, 0.5 - np.pi], 25)
    result = fit(kernel, y)
    assert yo.diagnose(kernel, result, y).ok
    for draws in draws_of(kernel, result), yo.to_arviz(kernel, result, y, refine=True).posterior:
        angles = np.asarray(draws["m"]) % (2 * np.pi)
        assert (angles.mean(), angles.std()) == approx((np.pi, 175.5**-0.5), abs=0.01)


def test_a_posterior_that_float32_cannot_resolve():
    def model(y):
        sample("y", dist.Normal(sample("m", dist.Normal(1e6, 1e4))), obs=y)

    result = try_fit(yo.YOASOVI(model), 1e6 + RNG.normal(size=10_000), max_steps=100)
    assert not result.converged
    assert "of m is narrower than float32" in result.status
    assert "enable_x64" in result.status


def test_a_latent_that_the_data_bound_is_right_or_not_converged():
    def model(y):
        sample("y", dist.Uniform(0, sample("top", dist.HalfNormal(100))), obs=y)

    y, kernel = RNG.uniform(0, 10, 30), yo.YOASOVI(model)
    top = draws_of(kernel, fit(kernel, y))["top"]
    assert np.median(top) == approx(y.max() * 2 ** (1 / 29), abs=0.25 * y.max() / 29)
    assert np.mean(top < y.max()) < 0.02
    result = try_fit(yo.YOASOVI(model, AutoNormal(model)), y, init_params={"top_auto_loc": 3.0})
    assert not result.converged
    assert "impossible" in result.status


@pytest.mark.usefixtures("optimized")
def test_a_large_mean_field_fit_follows_the_valley_of_its_level():
    def model(y):
        level = sample("level", dist.Normal(0, 100))
        effects = sample("effects", dist.Normal().expand([11_000]).to_event())
        sample("y", dist.Normal(level + effects, 0.02), obs=y)

    y = RNG.normal(3, 1, 11_000)
    params = fit(yo.YOASOVI(model, AutoNormal(model)), y).params
    assert params["level_auto_loc"] == approx(y.mean(), abs=0.015)


def test_a_frozen_parameter_stays_put():
    def model():
        sample("y", dist.Normal(sample("m", dist.Normal()) + numpyro.param("a", 0.0)), obs=3.0)

    parts = {"free": optax.adam(0.1), "frozen": optax.set_to_zero()}
    optim = optax.multi_transform(parts, {"m_auto_loc": "free", "a": "frozen"})
    params = fit(yo.YOASOVI(model, AutoDelta(model), optim)).params
    assert (params["a"], float(params["m_auto_loc"])) == (0, approx(1.5, abs=0.05))


def test_mutable_state_has_settled():
    def model(x):
        running = numpyro.primitives.mutable("running", {"mean": 0.0, "calls": 0.0})
        running["mean"] += 0.005 * (x.mean() - running["mean"])
        running["calls"] += 1
        sample("m", dist.Normal())

    result = fit(yo.YOASOVI(model), np.full(3, 170.0))
    assert result.state.mutable_state["running"]["mean"] == approx(170, abs=0.2)
    assert result.num_steps < 5000


@pytest.mark.parametrize("in_a_plate", [False, True])
def test_a_column_of_outcomes_is_not_crossed_with_the_rows(in_a_plate):
    def model(x, y):
        mean = sample("slope", dist.Normal()) * x
        with plate("rows", len(x)) if in_a_plate else numpyro.handlers.scale():
            sample("y", dist.Normal(mean), obs=y)

    with pytest.raises(ValueError, match=r"Site 'y' has data of shape \(9, 1\).*\(9, 9\)"):
        fit(yo.YOASOVI(model), np.ones(9), np.ones((9, 1)))


def test_switches_that_stay_mean_field_are_not_ok():
    def model(X, y):
        sample(
            "y", dist.Normal(X @ sample("z", dist.Bernoulli(0.2).expand([16]).to_event())), obs=y
        )

    X, kernel = RNG.normal(size=(60, 16)), yo.YOASOVI(model)
    report = yo.diagnose(kernel, try_fit(kernel, X, X[:, 0], num_starts=1), X, X[:, 0])
    assert (report.ok, report.mean_field) == (False, ("z",))


def test_whenever_a_random_model_is_converged_and_ok_it_is_right():
    """Two latents, with tails, a product and a skew that the data switch on, against a grid."""

    def terms(xp, a, log_b, x, y, freedom, bend):
        mean = a + bend * a * xp.exp(log_b) * x
        residual = (y - mean) * xp.exp(-log_b)
        return -(freedom + 1) / 2 * xp.log1p(residual**2 / freedom) - log_b

    def model(*data):
        a, b = sample("a", dist.Normal(0, 3)), sample("b", dist.LogNormal(0, 1))
        numpyro.factor("rows", terms(jnp, a, jnp.log(b), *data).sum())

    kernel, trusted = yo.YOASOVI(model), 0
    grid = np.array([*itertools.product(np.linspace(-13, 13, 700), np.linspace(-5, 5, 200))])
    for seed in range(16):
        rng = np.random.default_rng(seed)
        y = rng.normal(0, 2) + rng.standard_t(2, 5) + 6 * (seed % 4 == 0) * (np.arange(5) < 2)
        data = rng.normal(size=5), y, rng.uniform(1.1, 20), rng.uniform(0.01, 1)
        result = try_fit(kernel, *data, key=jax.random.key(seed))
        if not (result.converged and yo.diagnose(kernel, result, *data).ok):
            continue
        trusted += 1
        prior = stats.norm.logpdf(grid, 0, [3, 1]).sum(1)
        weights = special.softmax(prior + terms(np, grid[:, :1], grid[:, 1:], *data).sum(1))
        mean = weights @ grid
        sd = np.sqrt(weights @ (grid - mean) ** 2)
        posterior = yo.to_arviz(kernel, result, *data).posterior
        draws = np.stack([posterior["a"].values.ravel(), np.log(posterior["b"].values.ravel())], 1)
        assert np.abs((draws.mean(0) - mean) / sd).max() < 0.35, seed
        assert np.abs(np.log(draws.std(0) / sd)).max() < np.log(1.35), seed
    assert trusted >= 10
