"""Which discrete latents are summed out, and that the sums are exact."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.extend.core.primitives import closed_call_p
from numpy.testing import assert_allclose
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import numpyro_yoaso as yo
from numpyro_yoaso.density.dependence import Rows, follow_rows
from tests.cases import KEY
from tests.fitting.cases import draws_of, fit

RNG = np.random.default_rng(0)
MOVES = np.array([[0.9, 0.05, 0.05], [0.1, 0.8, 0.1], [0.0, 0.3, 0.7]])
TABLE = RNG.normal(size=(6, 6))
OPERATIONS = [
    lambda x: jnp.tanh(x) * x,
    lambda x: x.T,
    lambda x: x @ TABLE,
    lambda x: TABLE @ x,
    lambda x: x - x.max(0),
    lambda x: x + x.sum(1, keepdims=True),
    lambda x: jnp.cumsum(x, 1),
    lambda x: jnp.roll(x, 1, 0),
    lambda x: x[:, ::-1],
    lambda x: x.reshape(6, 2, 3).swapaxes(1, 2).reshape(6, 6),
    lambda x: x.reshape(4, 9).T.reshape(6, 6),
    lambda x: jnp.asarray(TABLE[0])[(x > 0).astype(int)] + x,
    lambda x: jnp.take_along_axis(x, jnp.argsort(TABLE, 1), 1),
    lambda x: x[np.array([1, 1, 0, 2, 5, 4])],
    lambda x: jnp.stack([x, x**2], 1).sum(1),
    lambda x: jax.scipy.linalg.solve_triangular(TABLE + 5 * np.eye(6), x),
    lambda x: jax.lax.scan(lambda c, row: (row, c + row), jnp.zeros(6), x)[1],
    lambda x: jax.lax.scan(lambda c, row: (c + row, c), jnp.zeros(6), x)[1],
]


def test_what_is_proved_of_random_programs_is_true():
    proved = 0
    for chosen in RNG.integers(len(OPERATIONS), size=(120, 3)):

        def program(x, chosen=chosen):
            for number in chosen:
                x = OPERATIONS[number](x)
            return x

        (state,) = follow_rows(jax.make_jaxpr(program)(TABLE).jaxpr, [Rows(0)])
        if isinstance(state, Rows):
            proved += 1
            change = program(TABLE + 3 * (np.arange(6) == 2)[:, None]) != program(TABLE)
            assert {*np.flatnonzero(change.any(1 - state.axis))} <= {2, 2 + state.lag}, chosen
    assert proved > 15


def test_every_elementwise_function_of_jax_keeps_rows_apart():
    """Whatever primitives this release makes of them."""
    x, lost = jnp.full((3, 2), 0.5), []
    ufuncs = [name for name in dir(np) if isinstance(getattr(np, name), np.ufunc)]
    functions = {name: getattr(np, name).nin for name in ufuncs if not getattr(np, name).signature}
    newer = {"fma": 3, "fmuladd": 3, "one_minus_square": 1, "exp2m1": 1, "log2p1": 1, "sinpi": 1}
    for module, arities in (jnp, functions), (jax.lax, newer):
        for name, arity in arities.items():
            try:
                jaxpr = jax.make_jaxpr(getattr(module, name))(*[x] * arity).jaxpr
            except AttributeError, TypeError, ValueError:  # not in this release, or for integers
                continue
            if not {*follow_rows(jaxpr, [Rows(0)] * arity)} <= {Rows(0), None}:
                lost.append(name)
    assert {*lost} <= {"frexp"}  # JAX does not show its operations


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_are_followed_through_a_call(axis):
    jaxpr = jax.make_jaxpr(jax.jit(lambda x: jnp.cumsum(x, axis)))(TABLE).jaxpr
    (jit,) = jaxpr.eqns
    # Only transformations make this primitive, whose name differs between releases.
    call = jit.replace(primitive=closed_call_p, params={"call_jaxpr": jit.params["jaxpr"]})
    (state,) = follow_rows(jaxpr.replace(eqns=[call]), [Rows(0)])
    assert (state == Rows(0)) == (axis == 1)


def chain(y, memory=0):
    means = sample("means", dist.Normal(jnp.array([-2.0, 0, 2]), 0.3).to_event())

    def step(carry, value):
        z = sample("z", dist.Categorical(jnp.asarray(MOVES)[carry[0]]))
        sample("y", dist.Normal(means[z] + (carry[1] if memory else 0)), obs=value)
        return (z, carry[0]), None

    scan(step, (0, 0), y)


def forward_backward(likelihood):
    forward, backward = [MOVES[0] * likelihood[0]], [np.ones(3)]
    for t in range(1, len(likelihood)):
        forward.append(forward[-1] @ MOVES * likelihood[t])
        backward.insert(0, MOVES @ (likelihood[-t] * backward[0]))
    return np.array(forward) * backward


def test_a_hidden_markov_chain_is_exact_in_the_guide_and_the_export():
    kernel, y = yo.YOASOVI(chain), RNG.normal(np.arange(45) // 8 % 3 * 2.0 - 2)
    result = fit(kernel, y, num_starts=1)
    data = yo.to_arviz(kernel, result, y, num_samples=1000, refine=False)
    means, z = data.posterior["means"].values[0], data.posterior["z"].values[0]
    likelihoods = stats.norm(means[:, None].astype(float)).pdf(y[:, None])
    joints = np.array([*map(forward_backward, likelihoods)])
    totals = joints.sum(-1, keepdims=True)
    assert_allclose(np.eye(3)[z].mean(0), (joints / totals).mean(0), atol=0.06)
    left_out = np.log(totals[..., 0] / (joints / likelihoods).sum(-1))
    assert_allclose(data.log_likelihood["y"][0], left_out, atol=1e-3)
    prior = stats.norm([-2, 0, 2], 0.3).logpdf(means).sum(1)
    assert_allclose(data.sample_stats["log_p"][0], np.log(totals[:, 0, 0]) + prior, atol=1e-2)


def rarely(y):
    with plate("rows", len(y)):
        z = sample("z", dist.Bernoulli(0.02))
        sample("y", dist.Normal(1e-9 * z.max() + z), obs=y)


@pytest.mark.parametrize(("model", "args"), [(rarely, ()), (chain, (True,))])
def test_rows_that_interact_at_all_are_not_summed_apart(model, args):
    kernel = yo.YOASOVI(model)
    kernel.init(KEY, np.zeros(30), *args)
    assert not kernel.guide.groups[0].is_exact


def test_a_support_that_depends_on_another_latent():
    def model():
        k = sample("k", dist.Binomial(sample("n", dist.DiscreteUniform(1, 20)), 0.5))
        sample("y", dist.Normal(k), obs=9.0)

    n, k = np.meshgrid(np.arange(1, 21), np.arange(21))
    exact = np.average(k, weights=stats.binom.pmf(k, n, 0.5) * stats.norm.pdf(9.0, k))
    kernel = yo.YOASOVI(model)
    assert draws_of(kernel, fit(kernel))["k"].mean() == pytest.approx(exact, abs=0.04)


def test_score_gradients_do_not_take_a_plates_word():
    def model():
        with plate("rows", 3):
            z = sample("z", dist.Bernoulli(0.5))
            sample("y", dist.Normal(2 * jnp.roll(z, 1)), obs=jnp.array([2.0, 0, 0]))

    def guide():
        with plate("rows", 3):
            sample("z", dist.Bernoulli(logits=numpyro.param("logits", jnp.zeros(3))))

    states = np.array([*itertools.product([0, 1], repeat=3)])
    weights = special.softmax(stats.norm(2 * np.roll(states, 1, 1)).logpdf([2, 0, 0]).sum(1))
    logits = fit(yo.YOASOVI(model, guide)).params["logits"]
    assert_allclose(special.expit(logits), weights @ states, atol=0.03)
