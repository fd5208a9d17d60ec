import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Predictive, TraceGraph_ELBO
from numpyro.infer.util import log_density
from numpyro.optim import Adam
from scipy import special, stats

import numpyro_yoaso as yo
from numpyro_yoaso.density import groups
from numpyro_yoaso.guides import mean_field
from tests.cases import KEY, assert_posterior

pytestmark = pytest.mark.filterwarnings("error::numpyro_yoaso.ConvergenceWarning")
X = np.random.default_rng(0).normal(np.arange(60) % 2 * 2.5, 1).astype(np.float32)
FEW = jnp.array([0.2, 1.9, 2.4, -0.3])


def fitted(model, *args, kind=yo.YOASOVI):
    kernel = kind(model)
    result = kernel.fit(KEY, *args, progress_bar=False)
    return kernel, result, kernel.guide.sample_posterior(KEY, result.params, sample_shape=(4000,))


def mixture(x, batch=None, style="plate"):
    mu = jnp.stack([0.0, sample("mu", dist.Normal(2, 3))])
    if style == "no plate":
        z = sample("z", dist.Categorical(jnp.ones(2) / 2), sample_shape=x.shape)
        sample("x", dist.Normal(mu[z], 1), obs=x)
        return
    with plate("rows", len(x), subsample_size=batch):
        if style == "one hot":
            centre = sample("z", yo.OneHotCategorical(jnp.ones(2) / 2)) @ mu
        else:
            centre = mu[sample("z", dist.Bernoulli(0.5))]
        sample("x", dist.Normal(centre, 1), obs=numpyro.subsample(x, 0))


def check_mixture(draws, mean_sds=0.15):
    grid = np.linspace(0, 5, 2001)[:, None]
    second, first = stats.norm.pdf(X, grid), stats.norm.pdf(X)
    weights = stats.norm.pdf(grid[:, 0], 2, 3) * (first + second).prod(1)
    truth = np.average(grid[:, 0], weights=weights), np.cov(grid[:, 0], aweights=weights) ** 0.5
    assert_posterior(draws["mu"].mean(), draws["mu"].std(), truth, mean_sds, 0.12)
    z = draws["z"].reshape(4000, len(X), -1)[..., -1]
    np.testing.assert_allclose(
        z.mean(0), np.average(second / (first + second), 0, weights), atol=0.04
    )


def test_an_unchanged_mixture_matches_quadrature(Kernel):
    check_mixture(fitted(mixture, X, kind=Kernel)[2])


@pytest.mark.parametrize("args", [(20, "plate"), (None, "no plate"), (None, "one hot")], ids=str)
def test_mixtures_written_other_ways(args):
    check_mixture(fitted(mixture, X, *args)[2])


def test_in_stock_svi_and_predictive():
    guide = yo.AutoMixed(mixture)
    params = (
        SVI(mixture, guide, Adam(0.005), TraceGraph_ELBO(8))
        .run(KEY, 3000, X, progress_bar=False)
        .params
    )
    check_mixture(Predictive(guide, params=params, num_samples=4000)(KEY, X), mean_sds=0.3)
    assert abs(guide.median(params)["mu"] - guide.quantiles(params, [0.1, 0.5])["mu"][1]) < 1e-6


def two_sites(x):
    with plate("rows", 4):
        z = sample("z", dist.Bernoulli(0.3)) + sample("count", dist.Binomial(2, 0.4))
        sample("x", dist.Normal(z, 0.8), obs=x)


def interacting_in_a_plate(x):
    with plate("rows", 4):
        z = sample("z", dist.Bernoulli(0.4))
        sample("x", dist.Normal(z + jnp.roll(z, 1), 0.8), obs=x)


def spike_and_slab(x):
    z = sample("z", dist.Bernoulli(0.4).expand([4]).to_event())
    sample("x", dist.Normal((jnp.tri(4) + 0.2) @ z, 0.8).to_event(), obs=x)


def chain(x):
    def step(previous, value):
        z = sample("z", dist.Categorical(jnp.array([[0.8, 0.2], [0.3, 0.7]])[previous]))
        sample("x", dist.Normal(2.0 * z, 1), obs=value)
        return z, None

    scan(step, 0, x)


def enumerate_z(model, **others):
    """Every value of z, and its log joint density with the other sites summed out."""
    values = jnp.array(list(itertools.product([0, 1], repeat=4)))
    rest = jnp.array(list(itertools.product(*others.values())))

    def joint(z, other):
        return log_density(model, (FEW,), {}, {"z": z, "count": other})[0]

    return values, special.logsumexp(
        jax.vmap(jax.vmap(joint, (None, 0)), (0, None))(values, rest), 1
    )


@pytest.mark.parametrize("model", [two_sites, interacting_in_a_plate, spike_and_slab, chain])
def test_few_combinations_are_summed_exactly(model):
    counts = dict.fromkeys("abcd", range(3)) if model is two_sites else {}
    values, log_joint = enumerate_z(model, **counts)
    _, result, draws = fitted(model, FEW)
    np.testing.assert_allclose(result.losses, -special.logsumexp(log_joint), rtol=1e-4)
    np.testing.assert_allclose(draws["z"].mean(0), special.softmax(log_joint) @ values, atol=0.03)


@pytest.mark.parametrize(
    ("model", "flips"), [(interacting_in_a_plate, 512), (spike_and_slab, 4), (chain, 512)]
)
def test_the_fallback_reaches_the_best_mean_field(model, flips, monkeypatch):
    monkeypatch.setattr(groups, "_with_order", lambda group, _: group)
    monkeypatch.setattr(mean_field, "MAX_FLIPS", flips)
    values, log_joint = map(np.asarray, enumerate_z(model))

    def elbo(p):
        q = np.where(values, p, 1 - p).prod(1)
        return q @ log_joint + special.entr(q).sum()

    best = -np.inf
    for p in np.random.default_rng(0).random((10, 4)):
        for j in list(range(4)) * 50:
            others = np.delete(np.where(values, p, 1 - p), j, 1).prod(1)
            p[j] = special.expit(others * (2 * values[:, j] - 1) @ log_joint)
        best = max(best, elbo(p))
    result = fitted(model, FEW)[1]
    assert elbo(special.softmax(result.params["z_auto_logits"], 1)[:, 1]) > best - 0.05


def test_an_unbounded_latent_names_its_site_and_the_way_out():
    with pytest.raises(ValueError, match=r"'visits' is Poisson.*write a guide and use Score_ELBO"):
        yo.YOASOVI(lambda: sample("visits", dist.Poisson(3.0))).fit(KEY)


def test_a_support_that_depends_on_another_latent_and_on_the_data():
    def nested(upper):
        a = sample("a", dist.Uniform(0, upper))
        numpyro.deterministic("share", sample("b", dist.Uniform(0, a)) / a)

    kernel = yo.YOASOVI(nested)
    for upper in 1.0, 50.0:
        params = kernel.fit(KEY, upper, progress_bar=False).params
        draws = kernel.guide.sample_posterior(KEY, params, sample_shape=(4000,))
        np.testing.assert_allclose(
            [draws["a"].mean() / upper, draws["share"].mean()], 0.5, atol=0.03
        )
        assert draws["share"].max() < 1


def test_masked_entries_add_nothing_to_the_evidence():
    seen = np.array([True, False, True, True])

    def partly_seen(x):
        with plate("rows", 4):
            sample("x", dist.Normal(sample("mu", dist.Normal()), 1), obs=x, obs_mask=seen)
            with handlers.mask(mask=seen):
                sample("z", dist.Bernoulli(0.3))

    evidence = stats.norm.logpdf(FEW[seen], 0, 2**0.5).sum()
    np.testing.assert_allclose(
        fitted(partly_seen, FEW)[1].losses[-50:].mean(), -evidence, atol=0.03
    )


def test_large_sites_are_mean_field_and_small_ones_stay_correlated():
    def sized():
        a = sample("a", dist.Normal())
        sample("b", dist.Normal(a, 0.5))
        sample("many", dist.LogNormal().expand([200]).to_event())

    _, result, draws = fitted(sized)
    assert result.params["auto_scale_tril"].shape == (2, 2)
    np.testing.assert_allclose(np.corrcoef(draws["a"], draws["b"])[0, 1], 1.25**-0.5, atol=0.02)
    np.testing.assert_allclose(np.log(draws["many"]).std(), 1, atol=0.02)


@pytest.mark.parametrize("is_set_up", [False, True])
def test_under_jit_and_vmap(is_set_up):
    kernel = yo.QMCSVI(mixture)
    if is_set_up:
        kernel.init(KEY, X)
    results = jax.jit(jax.vmap(lambda key: kernel.run(key, 400, X)))(jax.random.split(KEY))
    if not is_set_up:
        kernel.init(KEY, X)
    params = jax.tree.map(lambda leaf: leaf[1], results.params)
    check_mixture(kernel.guide.sample_posterior(KEY, params, sample_shape=(4000,)))
