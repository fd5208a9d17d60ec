"""`ok` covers other modes, shelves, and what chains cannot move."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.distributions import Normal, constraints
from numpyro.infer.autoguide import AutoNormal
from pytest import approx
from scipy import special, stats

import numpyro_yoaso as yo
from examples.benchmarks import random_models
from tests.analysis.cases import KEY, draws, fit_by_hand

QUIET = {"progress_bar": False}
pytestmark = pytest.mark.filterwarnings("ignore::numpyro_yoaso.ConvergenceWarning")


def fitted(model, *args):
    kernel = yo.YOASOVI(model)
    return kernel, kernel.fit(KEY, *args, **QUIET), *args


def squared():
    sample("y", Normal(sample("x", Normal(0.8, 1)) ** 2, 0.2), obs=4.0)


def test_each_mode_gets_its_mass_wherever_the_fit_goes():
    grid = np.linspace(-4, 4, 8001)
    density = stats.norm.pdf(grid, 0.8) * stats.norm.pdf(4, grid**2, 0.2)
    share, (kernel, result) = density[grid < 0].sum() / density.sum(), fitted(squared)
    resumed = kernel.fit(KEY, init_state=result.state, **QUIET)
    assert result.rivals == resumed.rivals == ("x",)
    for each in result, result.state, resumed:
        report = yo.diagnose(kernel, each, **QUIET)
        assert report.ok
        assert report.mode_masses == approx((1 - share, share), abs=0.004)
        assert report.log_evidence == approx(np.log(density.sum() / 1000), abs=0.02)
    assert f"{report.num_starts}, which found modes with 9" in str(report)
    for count in 1000, 3000:
        data = yo.to_arviz(kernel, result, num_samples=count, **QUIET)
        assert np.mean(draws(data, "x") < 0) == approx(share, abs=0.005)


def test_even_weights_do_not_clear_a_guide_on_one_of_two_modes():
    params = {"x_auto_loc": 1.996, "x_auto_scale": 0.05}
    fit = fit_by_hand(squared, AutoNormal(squared), params=params)
    report = yo.diagnose(*fit, **QUIET)
    assert (report.kl < 0.1, report.ok, report.rivals) == (True, False, ("x",))
    assert yo.diagnose(*fit, refine=True, **QUIET).ok


@pytest.mark.parametrize(("priors", "rivals"), [([0.0, 0], ()), ([-1.0, 1], ("means",))])
def test_only_a_true_relabelling_is_no_rival(priors, rivals):
    def model(y):
        means = sample("means", Normal(jnp.array(priors), 3))
        sample(
            "y",
            dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), Normal(means, 0.5)),
            obs=y,
        )

    kernel, y = yo.YOASOVI(model), np.repeat([-2.0, 2], 20)
    assert kernel.fit(KEY, y, num_starts=8, **QUIET).rivals == rivals


def test_a_sinusoids_frequency_is_found():
    def model(t, y):
        angle = sample("frequency", dist.Uniform(0, 10)) * t
        a, b = sample("sizes", Normal(0, 2).expand([2]))
        sample("y", Normal(a * jnp.sin(angle) + b * jnp.cos(angle), 0.5), obs=y)

    t = np.random.default_rng(0).uniform(0, 20, 80)
    kernel = yo.YOASOVI(model)
    for seed, frequency in enumerate([0.9, 3.7, 8.2]):
        params = kernel.fit(jax.random.key(seed), t, np.sin(frequency * t + 1), **QUIET).params
        assert kernel.guide.median(params)["frequency"] == approx(frequency, abs=0.05)


def test_a_second_mode_is_found_beside_many_groups():
    def model(w):
        squared()
        with plate("groups", len(w)):
            sample("w", Normal(sample("a", Normal()), 1), obs=w)

    assert fitted(model, np.zeros(20_000))[1].rivals == ("x",)


def test_a_shelf_under_a_spike():
    def model():
        effect = sample("z", dist.Bernoulli(0.5)) * sample("beta", Normal(0, 10))
        sample("y", Normal(effect, 0.1), obs=0.37)

    grid, fit = np.linspace(-60, 60, 120_001), fitted(model)
    likelihood = stats.norm.pdf(0.37, grid, 0.1) + stats.norm.pdf(0.37, 0, 0.1)
    weights = special.softmax(np.log(likelihood) - grid**2 / 200)
    data = yo.to_arviz(*fit, **QUIET)
    assert data.attrs["ok"]
    assert np.mean(np.abs(draws(data, "beta")) > 2) == approx(
        weights @ (np.abs(grid) > 2), abs=0.03
    )
    assert "far from the peak" in yo.diagnose(*fit, refine=False, **QUIET).finding


def test_an_improper_plateau_is_named():
    def model():
        x = sample("x", dist.ImproperUniform(constraints.real, (), ()))
        sample("k", dist.Binomial(60, 0.25 + 0.75 * jax.nn.sigmoid(x)), obs=35)

    report = yo.diagnose(*fitted(model), **QUIET)
    assert (report.ok, report.advice) == (
        False,
        ("Give x a proper prior, or one that is less wide.",),
    )


@pytest.mark.parametrize("size", [1, 20])
def test_a_nan_gradient_is_no_wall_or_is_named(size):
    def model():
        x = sample("x", Normal().expand([size]))
        numpyro.factor("zero", 0 * jnp.sqrt(jnp.maximum(0.5 - x[0], 0) * jnp.exp(x.sum())))

    report = yo.diagnose(*(fit := fitted(model)), refine=True, **QUIET)
    if size == 1:
        assert report.ok
        x = draws(yo.to_arviz(*fit, refine=True, **QUIET), "x")
        assert np.mean(x > 0.5) == approx(stats.norm.sf(0.5), abs=0.05)
    else:
        assert not report.ok
        assert "the gradient in x is not finite near x = " in report.finding


@pytest.mark.parametrize(("w", "is_ok"), [(3.0, True), (0.0, False)])
@pytest.mark.parametrize("refine", [False, True])
def test_a_parameter_that_is_far_from_its_best(w, is_ok, refine):
    def model():
        sample("y", Normal(numpyro.param("w", 0.0) + sample("m", Normal()), 0.5), obs=3.0)

    # The guide is exact, given w.
    params = {"w": w, "m_auto_loc": 0.8 * (3 - w), "m_auto_scale": 0.2**0.5}
    fit = fit_by_hand(model, AutoNormal(model), params=params)
    data = yo.to_arviz(*fit, refine=refine, **QUIET)
    assert data.attrs["ok"] == is_ok
    assert "optimistic: 1 param" in data.log_likelihood.attrs["loo_note"]


def test_a_models_own_noise_is_not_frozen():
    def model():
        sample(
            "y",
            Normal(sample("a", Normal(0, 10)) + jax.random.normal(numpyro.prng_key()), 0.1),
            obs=0.0,
        )

    report = yo.diagnose(*fitted(model), **QUIET)
    assert not report.ok
    assert "noise of its own" in report.finding


# Past the first seed: a narrow valley, a slight mode, a hidden best one, a spike and a bump.
HARD_SEEDS = {
    "A product": [12, 19],
    "A change point": [12],
    "A frequency": [5],
    "A switched effect": [40],
    "A prior in conflict": [28],
}


@pytest.mark.parametrize("kind", random_models.KINDS)
def test_random_models_are_right_whenever_they_are_ok(kind):
    found = [*random_models.trials(kind, [1, 2, *HARD_SEEDS.get(kind, [])])]
    assert sum(ok for ok, *_ in found) >= len(found) - 1
    for ok, (mean, sd), _ in found:
        assert not ok or (mean < 0.35 and sd < 1.35)
