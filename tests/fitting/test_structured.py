"""The default guide on hierarchies, series and fields, against quadrature.

Each model is linear and Gaussian given one scale, so the exact posterior is a mixture over a grid.
"""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.reparam import NeuTraReparam
from numpyro.infer.util import log_density
from numpyro.optim import Adam
from pytest import approx
from scipy import special, stats

import numpyro_yoaso as yo
from numpyro_yoaso.laplace import form
from tests.cases import KEY
from tests.fitting.cases import draws_of, fit

RNG = np.random.default_rng(0)
GRID = np.linspace(-9, 2, 220)


def exact(y, scaled):
    """For y ~ N(a, scale² scaled + I), a ~ N(0, 5²), scale ~ HalfNormal(2).

    The weight of each log scale on the grid, and the mean and sd of that and of `a`.
    """
    values, vectors = np.linalg.eigh(scaled)
    weights, means, variances = [], [], []
    for log_scale in GRID:
        spread = np.exp(2 * log_scale) * values + 1
        ones, data = vectors.T @ np.ones(len(y)), vectors.T @ y
        variance = 1 / (1 / 25 + ones @ (ones / spread))
        mean = variance * ones @ (data / spread)
        fit = -data @ (data / spread) - np.log(spread).sum() + mean**2 / variance + np.log(variance)
        weights.append(fit / 2 + stats.halfnorm(0, 2).logpdf(np.exp(log_scale)) + log_scale)
        means.append(mean)
        variances.append(variance)
    weights, means = special.softmax(weights), np.array(means)
    centre, level = weights @ GRID, weights @ means
    scale = centre, (weights @ (GRID - centre) ** 2) ** 0.5
    return weights, scale, (level, (weights @ (variances + (means - level) ** 2)) ** 0.5)


def check(draws, y, scaled):
    _, scale, level = exact(y, scaled)
    for values, (mean, sd) in (np.log(draws["scale"]), scale), (draws["a"], level):
        assert np.mean(values) == approx(mean, abs=0.12 * sd)
        assert np.std(values) == approx(sd, rel=0.12)


def top():
    return sample("a", dist.Normal(0, 5)), sample("scale", dist.HalfNormal(2))


def centred(group, y=None):
    a, scale = top()
    with plate("groups", group.max() + 1):
        effect = sample("effect", dist.Normal(a, scale))
    sample("y", dist.Normal(effect[group]), obs=y)


def non_centred(group, y):
    a, scale = top()
    with plate("groups", group.max() + 1):
        effect = a + scale * sample("raw", dist.Normal())
    sample("y", dist.Normal(effect[group]), obs=y)


def grouped(num_groups, sd, rows=2):
    group = np.arange(rows * num_groups) % num_groups
    rng = np.random.default_rng(num_groups)
    y = 3 + rng.normal(0, sd, num_groups)[group] + rng.normal(size=len(group))
    return group, y, (group[:, None] == group) * 1.0


@pytest.mark.parametrize("model", [centred, non_centred])
@pytest.mark.parametrize(("num_groups", "sd"), [(8, 0.3), (300, 1.0)])
def test_a_hierarchy_in_either_form(model, num_groups, sd):
    group, y, scaled = grouped(num_groups, sd)
    kernel = yo.YOASOVI(model)
    check(draws_of(kernel, fit(kernel, group, y)), y, scaled)


def test_a_scale_that_is_written_as_its_log(Kernel):
    def model(group, y):
        log_scale = sample("log_scale", dist.ImproperUniform(dist.constraints.real, (), ()))
        factor("prior", dist.HalfNormal(2).log_prob(jnp.exp(log_scale)) + log_scale)
        a = sample("a", dist.Normal(0, 5))
        effect = sample("effect", dist.Normal(a, jnp.exp(log_scale)).expand([30]).to_event())
        sample("y", dist.Normal(effect[group]), obs=y)

    group, y, scaled = grouped(30, 0.5)
    kernel = Kernel(model)
    draws = draws_of(kernel, fit(kernel, group, y))
    check(draws | {"scale": np.exp(draws["log_scale"])}, y, scaled)


def walk_of(style, scale, length):
    if style == "distribution":
        return sample("walk", dist.GaussianRandomWalk(scale, length))
    if style == "cumsum":
        return jnp.cumsum(scale * sample("steps", dist.Normal().expand([length]).to_event()))
    return scan(lambda x, _: (sample("walk", dist.Normal(x, scale)),) * 2, 0.0, None, length)[1]


@pytest.mark.parametrize("style", ["distribution", "cumsum", "scan"])
def test_a_random_walk_is_sparse_however_it_is_written(style):
    def model(y):
        a, scale = top()
        sample("y", dist.Normal(a + walk_of(style, scale, len(y))), obs=y)

    y, times = np.cumsum(RNG.normal(0, 0.2, 400)) + RNG.normal(size=400), np.arange(1, 401)
    kernel = yo.YOASOVI(model)
    result = fit(kernel, y)
    check(draws_of(kernel, result), y, np.minimum.outer(times, times))
    assert result.params["auto_transport_rows"].size < 10 * len(y)


def test_a_field_with_a_soft_sum_to_zero():
    cells = np.arange(324).reshape(18, 18)
    left = np.append(cells[1:], cells[:, 1:])
    right = np.append(cells[:-1], cells[:, :-1])

    def model(y):
        a, scale = top()
        field = sample("field", dist.ImproperUniform(dist.constraints.real, (), (324,)))
        factor("smooth", -0.5 * jnp.sum((field[left] - field[right]) ** 2) - field.sum() ** 2)
        sample("y", dist.Normal(a + scale * field), obs=y)

    differences = np.eye(324)[left] - np.eye(324)[right]
    covariance = np.linalg.inv(differences.T @ differences + 2)
    y = 1 + RNG.multivariate_normal(np.zeros(324), covariance) + RNG.normal(size=324)
    kernel = yo.YOASOVI(model)
    result = fit(kernel, y)
    check(draws_of(kernel, result), y, covariance)
    assert result.params["auto_transport_rows"].size < 20 * len(y)


def test_crossed_effects_that_cost_too_much_keep_their_level_right(monkeypatch):
    def model(first, second, y):
        a, scale = top()
        u, v = (sample(name, dist.Normal(0, scale).expand([260]).to_event()) for name in "uv")
        sample("y", dist.Normal(a + u[first] + v[second]), obs=y)

    monkeypatch.setattr(form, "_ENTRIES", 0)
    monkeypatch.setattr(form, "_ENTRIES_A_LATENT", 3)
    first, second = RNG.integers(260, size=(2, 1200))
    y = 2 + RNG.normal(0, 0.4, 260)[first] + RNG.normal(0, 0.4, 260)[second] + RNG.normal(size=1200)
    kernel = yo.YOASOVI(model)
    draws = draws_of(kernel, fit(kernel, first, second, y))
    _, _, (mean, sd) = exact(y, 1.0 * (first[:, None] == first) + (second[:, None] == second))
    assert (draws["a"].mean(), draws["a"].std()) == approx((mean, sd), abs=0.1 * sd)
    assert "cost too much" in " ".join(str(kernel.plan).split())


def test_a_small_field_with_a_share_is_no_mixture_and_group_rates_are_no_hyperparameters():
    def model(y):
        share = sample("share", dist.Beta(1, 1))
        factor("penalty", -share)
        with plate("groups", len(y)):
            sample("y", dist.Binomial(20, sample("rate", dist.Beta(9 * share, 9))), obs=y)

    kernel = yo.YOASOVI(model)
    fit(kernel, np.arange(10))
    assert kernel.plan.guide.startswith("skewed in share; Gaussian in 10 latents")


@pytest.fixture(scope="module")
def funnel():
    group, y, scaled = grouped(8, 0.3)
    kernel = yo.YOASOVI(centred)
    return kernel, fit(kernel, group, y), group, y, scaled


def test_quantiles_and_predictive_follow_the_map(funnel):
    kernel, result, group, y, scaled = funnel
    mass = np.cumsum(exact(y, scaled)[0])
    found = np.log(kernel.guide.quantiles(result.params, [0.1, 0.5, 0.9])["scale"])
    assert found == approx(np.interp([0.1, 0.5, 0.9], mass, GRID + 0.025), abs=0.15)
    assert np.log(kernel.guide.median(result.params)["scale"]) == approx(found[1], abs=1e-4)
    check(Predictive(kernel.guide, params=result.params, num_samples=4000)(KEY, group), y, scaled)
    fresh = yo.AutoMixed(centred).sample_posterior(
        KEY, result.params, group, y, sample_shape=(4000,)
    )
    check(fresh, y, scaled)


def test_neutra_makes_the_funnel_a_standard_normal(funnel):
    kernel, result, group, y, _ = funnel
    neutra, noise = NeuTraReparam(kernel.guide, result.params), RNG.normal(size=(200, 10))
    model = neutra.reparam(centred)
    densities = jax.vmap(lambda e: log_density(model, (group, y), {}, {"auto_shared_latent": e})[0])
    assert np.std(densities(noise) + np.sum(noise**2, 1) / 2) < 0.2
    assert neutra.transform_sample(jnp.asarray(noise))["effect"].shape == (200, 8)


def test_stock_svi_and_update_go_on_from_a_fit(funnel):
    kernel, result, group, y, scaled = funnel
    stock = SVI(centred, kernel.guide, Adam(1e-3), Trace_ELBO(4))
    moved = stock.run(KEY, 200, group, y, init_params=result.params, progress_bar=False)
    assert moved.losses.mean() == approx(float(result.losses.mean()), abs=0.1)
    state = pickle.loads(pickle.dumps(result.state))
    fresh = yo.YOASOVI(centred)
    expected = fresh.run(KEY, 5, group, y, init_state=state, progress_bar=False)
    state, losses = jax.lax.scan(lambda s, _: fresh.update(s, group, y), state, length=5)
    np.testing.assert_allclose(losses, expected.losses, rtol=1e-4)
    check(draws_of(fresh, result._replace(params=fresh.get_params(state))), y, scaled)


def test_a_first_call_compiles_little_and_a_second_nothing(compilations):
    def regression(X, y):
        beta = sample("beta", dist.Normal(0, 10).expand([3]).to_event())
        sigma = sample("sigma", dist.HalfCauchy(np.std(y)))
        sample("y", dist.Normal(X @ beta, sigma), obs=y)

    jax.clear_caches()
    kernel = yo.YOASOVI(regression)
    for most in 8, 0:
        compilations.clear()
        X = RNG.normal(size=(100, 3))
        y = X @ [1, 2, 3] + RNG.normal(size=100)
        result = fit(kernel, X, y)
        assert yo.diagnose(kernel, result, X, y).verdict == "good"
        means = yo.to_arviz(kernel, result, X, y).posterior["beta"].mean(("chain", "draw"))
        assert means.values == approx(np.linalg.lstsq(X, y)[0], abs=0.02)
        assert len(compilations) <= most


def test_the_scale_of_many_small_binary_groups():
    """A Gaussian for each group's effect falls short by more nats the larger their scale is."""

    def model(successes):
        scale = sample("scale", dist.HalfNormal(5))
        with plate("groups", len(successes)):
            sample(
                "y", dist.Binomial(2, logits=scale * sample("raw", dist.Normal())), obs=successes
            )

    counts, (nodes, weights) = np.array([480, 500, 520]), np.polynomial.hermite_e.hermegauss(80)
    scales = np.exp(grid := np.linspace(-1, 2, 400))
    masses = stats.binom.pmf(np.arange(3)[:, None, None], 2, special.expit(scales[:, None] * nodes))
    posterior = special.softmax(counts @ np.log(masses @ weights) - scales**2 / 50 + grid)
    mean = posterior @ grid
    sd = np.sqrt(posterior @ (grid - mean) ** 2)

    kernel = yo.YOASOVI(model)
    found = np.log(draws_of(kernel, fit(kernel, np.repeat(np.arange(3), counts)))["scale"])
    assert found.mean() == approx(mean, abs=0.35 * sd)
    assert found.std() == approx(sd, rel=0.2)


def test_an_autoregression_of_noise_whose_memory_is_long_only_at_the_mode():
    def model(y):
        memory = sample("memory", dist.Uniform(-1, 1))
        noise = sample("noise", dist.Normal().expand([len(y)]).to_event())
        path = jax.lax.scan(lambda last, e: (memory * last + 0.3 * e,) * 2, 0.0, noise)[1]
        sample("y", dist.Normal(path), obs=y)

    lags = np.subtract.outer(*[np.arange(300)] * 2)
    y = 0.3 * np.tril(0.97 ** np.abs(lags)) @ RNG.normal(size=300) + RNG.normal(size=300)
    grid = np.linspace(0.8, 0.9999, 60)
    roots = (0.3 * np.tril(memory ** np.abs(lags)) for memory in grid)
    heights = [stats.multivariate_normal(cov=r @ r.T + np.eye(300)).logpdf(y) for r in roots]
    mean = special.softmax(heights) @ grid
    sd = np.sqrt(special.softmax(heights) @ (grid - mean) ** 2)

    kernel = yo.YOASOVI(model)
    found = draws_of(kernel, fit(kernel, y))["memory"]
    assert found.mean() == approx(mean, abs=0.2 * sd)
    assert found.std() == approx(sd, rel=0.2)
