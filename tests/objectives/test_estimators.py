"""Each gradient estimator's mean, against enumeration or a closed form."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Trace_ELBO
from numpyro.optim import Adam

import numpyro_yoaso as yo
from numpyro_yoaso.core import keys
from numpyro_yoaso.svi.path_derivative import path_derivative
from tests.cases import KEY, Y, assert_fitted
from tests.cases import guide as normal_guide
from tests.cases import model as normal_model

X = jnp.array([-1.0, 0.5, 2.0])
PARAMS = {"loc": 0.3, "scale": 0.8, "switch": 0.4, "logits": jnp.array([-0.5, 0.2, 1.0])}


def model(batch):
    shift = numpyro.sample("shift", dist.Normal())
    switch = numpyro.sample("switch_on", dist.Bernoulli(0.3))
    with numpyro.plate("rows", 3, subsample_size=batch) as rows:
        z = numpyro.sample("z", dist.Bernoulli(0.6))
        numpyro.sample("x", dist.Normal(shift + z * (1 + switch), 1), obs=X[rows])


def guide(batch):
    p = {name: numpyro.param(name, value) for name, value in PARAMS.items()}
    numpyro.sample("shift", dist.Normal(p["loc"], p["scale"]))
    switch = numpyro.sample("switch_on", dist.Bernoulli(logits=p["switch"]))
    with numpyro.plate("rows", 3, subsample_size=batch) as rows:
        numpyro.sample("z", dist.Bernoulli(logits=p["logits"][rows] + switch))


def exact_loss(p):
    total = dist.kl_divergence(dist.Normal(p["loc"], p["scale"]), dist.Normal())
    for switch, *z in itertools.product([0, 1], repeat=4):
        z = jnp.array(z)
        log_q = (
            dist.Bernoulli(logits=jnp.append(p["logits"] + switch, p["switch"]))
            .log_prob(jnp.append(z, switch))
            .sum()
        )
        log_p = dist.Bernoulli(0.3).log_prob(switch) + dist.Bernoulli(0.6).log_prob(z).sum()
        log_p += (
            dist.Normal(p["loc"] + z * (1 + switch), 1).log_prob(X) - p["scale"] ** 2 / 2
        ).sum()
        total += jnp.exp(log_q) * (log_q - log_p)
    return total


def estimates(loss_of, params, count=20_000):
    """Rows of a loss and its flat gradient."""

    def one(key):
        return jax.flatten_util.ravel_pytree(jax.value_and_grad(loss_of, 1)(key, params))[0]

    return np.asarray(jax.lax.map(one, jax.random.split(KEY, count), batch_size=50), float)


def assert_unbiased(rows, exact, params):
    truth = jax.flatten_util.ravel_pytree(jax.jit(jax.value_and_grad(exact))(params))[0]
    error = rows.std(0) / len(rows) ** 0.5
    np.testing.assert_array_less(np.abs(rows.mean(0) - truth), 4 * error + 1e-4)
    assert error.max() < 0.2


def score_estimates(loss, batch=3):
    return estimates(lambda key, p: loss.loss(key, p, model, guide, batch), PARAMS)


def test_score_estimators_are_unbiased_and_each_device_cuts_variance():
    variances = []
    for options in (
        {"rao_blackwell": False, "baseline": False},
        {"baseline": False},
        {},
        {"pathwise": True},
    ):
        rows = score_estimates(yo.Score_ELBO(4, **options))
        assert_unbiased(rows, exact_loss, PARAMS)
        variances.append(rows[:, 1:].var(0).sum())
    assert variances == sorted(variances, reverse=True)


@pytest.mark.parametrize("particles", [1, 3])
def test_score_estimators_with_subsampling(particles):
    assert_unbiased(score_estimates(yo.Score_ELBO(particles), batch=2), exact_loss, PARAMS)


def test_the_baseline_stays_unbiased_on_the_keys_that_qmcsvi_gives_it():
    def loss(key, p):
        point = keys.point_key(keys.seed_of(key), 5, "sobol", 256)
        return yo.Score_ELBO(4).loss(point, p, model, guide, 3)

    assert_unbiased(estimates(loss, PARAMS), exact_loss, PARAMS)


NORMAL = {"loc": jnp.array([0.9, -1.9]), "scale": jnp.array([0.2, 0.3])}


def normal_loss(p):
    kl = dist.kl_divergence(dist.Normal(p["loc"], p["scale"]), dist.Normal(0, 3.0)).sum()
    return kl - (dist.Normal(p["loc"], 1).log_prob(Y) - p["scale"] ** 2 / 2).sum()


def normal_estimates(loss, guide=normal_guide):
    return estimates(lambda key, p: loss.loss(key, p, normal_model, guide, Y), NORMAL, 4000)


@pytest.mark.parametrize(("particles", "sequence"), [(16, "sobol"), (16, "halton"), (67, "sobol")])
def test_qmc_is_unbiased_with_less_variance(particles, sequence):
    rows = normal_estimates(yo.QMC_ELBO(particles, sequence=sequence))
    assert_unbiased(rows, normal_loss, NORMAL)
    assert (
        3 * rows[:, 1:].var(0).sum()
        < normal_estimates(Trace_ELBO())[:, 1:].var(0).sum() / particles
    )


def test_the_path_derivative_is_unbiased():
    def full_rank(y):
        loc, scale = (numpyro.param(name, value) for name, value in NORMAL.items())
        numpyro.sample("mu", dist.MultivariateNormal(loc, scale_tril=jnp.diag(scale)))

    for own in normal_guide, full_rank:
        assert_unbiased(
            normal_estimates(Trace_ELBO(4), path_derivative(own, 1.0)), normal_loss, NORMAL
        )


@pytest.mark.parametrize("loss", [yo.QMC_ELBO(8), yo.Score_ELBO(16)], ids=["qmc", "score"])
def test_in_stock_svi(loss):
    svi = SVI(normal_model, normal_guide, Adam(0.005), loss)
    assert_fitted(svi.run(KEY, 4000, Y, progress_bar=False).params)


def test_a_hand_written_discrete_guide_needs_no_loss_or_optimizer(Kernel):
    def coins(x):
        with numpyro.plate("rows", 3):
            numpyro.sample("x", dist.Normal(numpyro.sample("z", dist.Bernoulli(0.6)), 1), obs=x)

    def own(x):
        with numpyro.plate("rows", 3):
            numpyro.sample("z", dist.Bernoulli(logits=numpyro.param("logits", jnp.zeros(3))))

    result = Kernel(coins, own).fit(KEY, X, progress_bar=False)
    assert result.converged
    np.testing.assert_allclose(result.params["logits"], np.log(1.5) + X - 0.5, atol=0.1)
