"""`fit` as a new user would try it, on problems whose answers are known."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from numpyro.optim import Adam
from scipy import stats

import numpyro_yoaso as yo
from tests.cases import (
    KEY,
    Y,
    assert_fitted,
    assert_posterior,
    assert_same,
    guide,
    model,
    posterior,
)
from tests.fitting.cases import draws_of, fit, try_fit

RNG = np.random.default_rng(0)
YEARS = np.column_stack([np.ones(60), np.arange(1950, 2010), RNG.normal(0, 1e-2, 60)])
WARMTH = YEARS @ [-4e4, 30, 500] + RNG.normal(0, 200, 60)


def trend(X, y, constant=0.0):
    beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (3,)))
    numpyro.sample("y", dist.Normal(X @ beta, 200), obs=y)
    numpyro.factor("constant", constant)


def mean_field_gap(params):
    """In closed form: the KL divergence from the posterior, less the least possible."""
    precision = YEARS.T @ YEARS / 200**2
    error = np.asarray(params["beta_auto_loc"], float) - np.linalg.lstsq(YEARS, WARMTH)[0]
    ratios = np.asarray(params["beta_auto_scale"], float) ** 2 * np.diag(precision)
    return (error @ precision @ error + np.sum(ratios - 1 - np.log(ratios))) / 2


def test_a_line_far_from_the_start(Kernel):
    x = np.linspace(1, 9, 20)
    y = 300 - 12 * x + np.random.default_rng(1).normal(0, 5, 20)

    def line(x, y):
        a, b = (numpyro.sample(name, dist.Normal(0, 1000)) for name in "ab")
        numpyro.sample(
            "y", dist.Normal(a + b * x, numpyro.sample("sd", dist.HalfCauchy(10))), obs=y
        )

    kernel = Kernel(line)
    result, least_squares = fit(kernel, x, y), stats.linregress(x, y)
    assert (result.converged, result.status) == (True, "converged")
    slope = draws_of(kernel, result)["b"]
    assert_posterior(
        slope.mean(), slope.std(), (least_squares.slope, least_squares.stderr), 0.1, 0.12
    )
    assert (result.trace.acceptance.mean() < 1) == (Kernel is yo.YOASOVI)
    assert (result.trace.shrinkage.mean() < 1) == (Kernel is yo.JamesSteinSVI)


def test_a_conjugate_mean_and_a_refit_that_compiles_nothing(compilations):
    def mean(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 100)), 20), obs=y)

    kernel, precision = yo.YOASOVI(mean), 2000 / 400 + 1e-4
    for seed in range(2):
        y = np.random.default_rng(seed).normal(40, 20, 2000)
        compilations.clear()
        params = fit(kernel, y, key=jax.random.key(seed)).params
        truth = y.sum() / 400 / precision, precision**-0.5
        assert_posterior(params["auto_loc"], params["auto_scale_tril"][0], truth, 0.02, 0.02)
    assert not compilations


def test_badly_scaled_mean_field_whatever_constant_is_added(Kernel):
    kernel = Kernel(trend, AutoNormal(trend))
    for seed, constant in enumerate([0.0, 0.0, 1e4, -1e8]):
        result = fit(kernel, YEARS, WARMTH, constant, key=jax.random.key(seed))
        assert mean_field_gap(result.params) < 0.1


@pytest.mark.parametrize("make_guide", [yo.AutoMixed, AutoMultivariateNormal])
def test_badly_scaled_full_rank(make_guide):
    kernel = yo.YOASOVI(trend, make_guide(trend))
    beta = np.asarray(draws_of(kernel, fit(kernel, YEARS, WARMTH))["beta"], float)
    truth = np.linalg.lstsq(YEARS, WARMTH)[0], 200 * np.diag(np.linalg.inv(YEARS.T @ YEARS)) ** 0.5
    assert_posterior(beta.mean(0), beta.std(0), truth, 0.1, 0.1)


def test_self_tuning_through_run_and_update(Kernel):
    kernel = Kernel(trend, AutoNormal(trend))
    assert mean_field_gap(kernel.run(KEY, 3000, YEARS, WARMTH, progress_bar=False).params) < 0.1
    state = kernel.init(KEY, YEARS, WARMTH)
    state, _ = jax.lax.scan(lambda s, _: kernel.update(s, YEARS, WARMTH), state, length=3000)
    assert mean_field_gap(kernel.get_params(state)) < 0.1


def test_self_tuning_under_vmap():
    datasets = jnp.stack([Y, 50 + Y])
    results = jax.vmap(lambda y: yo.YOASOVI(model, guide).run(KEY, 1000, y))(datasets)
    assert_fitted(jax.tree.map(lambda leaf: leaf[1], results.params), posterior(50 + Y))


@pytest.mark.filterwarnings("ignore::numpyro_yoaso.ConvergenceWarning")
@pytest.mark.parametrize("off", [{"warm_up": False}, {"curvature": False}, {"acceptance": None}])
def test_a_verdict_is_honest_with_parts_turned_off(off):
    result = try_fit(yo.YOASOVI(trend, AutoNormal(trend), **off), YEARS, WARMTH, max_steps=10_000)
    assert result.converged
    # Without learned curvature the estimate of the gap is only rough.
    assert mean_field_gap(result.params) < (1 if "curvature" in off else 0.1)


def test_a_best_loss_of_zero_stops():
    def standard():
        numpyro.sample("x", dist.Normal().expand([3]).to_event())

    result = fit(yo.YOASOVI(standard))
    assert result.num_steps < 2000
    assert abs(result.losses[-50:].mean()) < 0.01


@pytest.mark.filterwarnings("ignore::numpyro_yoaso.ConvergenceWarning")
def test_rare_nan_draws_are_skipped_and_counted():
    y = np.random.default_rng(0).normal(0, 1, 8)

    def variance(y):
        v = numpyro.sample("v", dist.Normal(1, 1))
        numpyro.sample("y", dist.Normal(0, jnp.sqrt(v)), obs=y)

    grid = np.linspace(1e-3, 8, 8000)
    weights = stats.norm.pdf(grid, 1) * stats.norm.pdf(y[:, None], 0, grid**0.5).prod(0)
    mean = np.average(grid, weights=weights)
    kernel = yo.YOASOVI(variance)
    result = kernel.run(jax.random.key(0), 1000, y, progress_bar=False)
    assert result.num_skipped == np.isnan(result.losses).sum() > 0
    for seed in range(3):
        result = try_fit(kernel, y, key=jax.random.key(seed))
        assert abs(result.params["auto_loc"] - mean) < 0.5 * np.cov(grid, aweights=weights) ** 0.5


@pytest.mark.parametrize("make_guide", [yo.AutoMixed, AutoNormal])
def test_an_improper_posterior_is_not_converged(Kernel, make_guide):
    def separable(x):
        slope = numpyro.sample("slope", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", dist.Bernoulli(logits=slope * x), obs=x > 0)

    with pytest.warns(yo.ConvergenceWarning, match="improper"):
        result = try_fit(Kernel(separable, make_guide(separable)), np.linspace(-2, 2, 20))
    assert result.converged is False
    assert all(np.isfinite(value).all() for value in result.params.values())


@pytest.mark.parametrize(
    ("make_guide", "top"), [(yo.AutoMixed, 5e3), (AutoMultivariateNormal, 5e6)]
)
def test_counts_with_an_unscaled_covariate(make_guide, top):
    x = np.random.default_rng(0).uniform(-top, top, 300)
    y = np.random.default_rng(1).poisson(np.exp(1 + 2.5 * x / top))

    def counts(x, y):
        a, b = (numpyro.sample(name, dist.Normal(0, 10)) for name in "ab")
        numpyro.sample("y", dist.Poisson(jnp.exp(a + b * x)), obs=y)

    X, beta = np.column_stack([x**0, x]), np.array([1, 2.5 / top])
    for _ in range(10):
        information = X.T @ (np.exp(X @ beta)[:, None] * X)
        beta += np.linalg.solve(information, X.T @ (y - np.exp(X @ beta)))
    params = fit(yo.YOASOVI(counts, make_guide(counts)), x, y).params
    sd = np.linalg.norm(params["auto_scale_tril"], axis=1)
    assert_posterior(
        params["auto_loc"], sd, (beta, np.diag(np.linalg.inv(information)) ** 0.5), 0.1, 0.1
    )


def test_running_out_of_steps_says_so_and_can_be_resumed():
    kernel = yo.QMCSVI(model, guide)
    with pytest.warns(yo.ConvergenceWarning, match="max_steps=20 .*init_state"):
        short = try_fit(kernel, Y, max_steps=20, tolerance=1e-5)
    assert (short.converged, short.num_steps) == (False, 20)
    result = fit(yo.QMCSVI(model, guide), Y, init_state=short.state, tolerance=1e-3)
    assert_fitted(result.params, mean_sds=0.05, sd_share=0.04)
    assert_same(fit(kernel, Y).params, fit(kernel, Y).params)


def test_a_users_optimizer_gets_a_true_verdict():
    assert_fitted(fit(yo.YOASOVI(model, guide, Adam(0.05)), Y).params)
    with pytest.warns(yo.ConvergenceWarning, match="leave out optim"):
        stalled = try_fit(
            yo.YOASOVI(trend, AutoNormal(trend), Adam(0.1)), YEARS, WARMTH, max_steps=10_000
        )
    np.testing.assert_allclose(stalled.gap, mean_field_gap(stalled.params), rtol=0.2)


def test_the_published_rule_stops_on_its_patience():
    kernel = yo.YOASOVI(
        model, guide, Adam(0.001), acceptance="published", tempering=1e4, patience=30
    )
    with pytest.warns(yo.ConvergenceWarning, match="patience"):
        accepted = try_fit(kernel, Y).trace.accepted
    assert accepted[-31]
    assert not accepted[-30:].any()


def test_a_large_model_keeps_a_state_of_linear_size():
    def wide():
        numpyro.sample(
            "x", dist.Normal(jnp.linspace(-50, 50, 15_000), jnp.logspace(-2, 1, 15_000)).to_event()
        )

    result = fit(yo.YOASOVI(wide))
    errors = (result.params["x_auto_loc"] - np.linspace(-50, 50, 15_000)) / np.logspace(
        -2, 1, 15_000
    )
    assert np.mean(errors**2) / 2 < 0.002
    assert sum(leaf.size for leaf in jax.tree.leaves(result.state)) < 14 * 30_000


@pytest.mark.parametrize("options", [{"max_steps": 0}, {"tolerance": -1.0}, {"num_starts": 2.5}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be a positive"):
        fit(yo.YOASOVI(model), Y, **options)
