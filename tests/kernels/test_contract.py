"""NumPyro's SVI contract, over all three kernels."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from jax.example_libraries import optimizers
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer import (
    SVI,
    RenyiELBO,
    Trace_ELBO,
    TraceEnum_ELBO,
    TraceGraph_ELBO,
    TraceMeanField_ELBO,
)
from numpyro.optim import Adagrad, Adam, ClippedAdam, Minimize, Momentum
from numpyro.primitives import mutable

import numpyro_yoaso as yo
from tests.cases import KEY, Y, assert_fitted, assert_same, guide, model, posterior, prior

STEPS = 2500


def make(Kernel, model=model, guide=guide, loss=None, **keywords):
    return Kernel(model, guide, Adam(0.03), loss or Trace_ELBO(), **keywords)


def run(kernel, *args, steps=STEPS, key=KEY, **keywords):
    return kernel.run(key, steps, *args, progress_bar=False, **keywords)


def test_run_returns_what_svi_does_and_a_trace(Kernel, capsys):
    kernel = make(Kernel)
    result = kernel.run(KEY, STEPS, Y, stable_update=True)
    params, state, losses = result
    assert isinstance(kernel, SVI)
    assert f"{STEPS}/{STEPS}" in capsys.readouterr().err
    assert_fitted(params)
    assert_same(params, kernel.get_params(state))
    assert {len(losses), result.num_steps, *map(len, result.trace)} == {STEPS}
    assert (result.trace.acceptance.mean() < 1) == (Kernel is yo.YOASOVI)
    assert (result.trace.shrinkage.mean() < 1) == (Kernel is yo.JamesSteinSVI)
    assert_same(params, run(kernel, Y, key=jax.random.PRNGKey(0)).params)


def test_with_every_part_off_a_kernel_is_svi():
    stock = run(SVI(model, guide, Adam(0.03), Trace_ELBO(3)), Y, steps=50)
    ours = run(make(yo.YOASOVI, loss=Trace_ELBO(3), acceptance=None, average=False), Y, steps=50)
    np.testing.assert_allclose(ours.losses, stock.losses, rtol=1e-5)
    np.testing.assert_allclose(ours.params["loc"], stock.params["loc"], rtol=1e-4)


def test_updates_add_up_to_a_run(Kernel):
    kernel = make(Kernel)
    state = kernel.init(KEY, Y, init_params={"loc": jnp.ones(2)})
    np.testing.assert_array_equal(kernel.optim.get_params(state.optim_state)["loc"], 1)
    expected = run(kernel, Y, steps=30, init_params={"loc": jnp.ones(2)})
    np.testing.assert_allclose(kernel.evaluate(state, Y), expected.losses[0], rtol=1e-5)
    assert np.all(kernel.get_params(kernel.update(state, Y)[0])["loc"] != 1)
    for update in [kernel.update, kernel.stable_update, jax.jit(kernel.update)] * 10:
        state, loss = update(state, y=Y)
    np.testing.assert_allclose(loss, expected.losses[-1], rtol=1e-4)
    np.testing.assert_allclose(kernel.get_params(state)["loc"], expected.params["loc"], rtol=1e-4)


def test_jit_and_vmap(Kernel):
    kernel, datasets = make(Kernel), jnp.stack([Y, Y + 2])
    keys = jax.random.split(KEY)
    batch = jax.jit(jax.vmap(lambda key, y: kernel.run(key, STEPS, y)))(keys, datasets)
    states, _ = jax.vmap(kernel.update)(batch.state, datasets)
    assert batch.trace.accepted.shape == (2, STEPS)
    for i, y in enumerate(datasets):
        assert_fitted(
            jax.tree.map(lambda leaf, i=i: leaf[i], kernel.get_params(states)), posterior(y)
        )


def test_a_fresh_kernel_resumes_a_pickled_result_exactly(Kernel):
    whole = run(make(Kernel), Y, steps=700)
    first = pickle.loads(pickle.dumps(run(make(Kernel), Y, steps=300)))
    rest = run(make(Kernel), Y, steps=400, key=jax.random.key(9), init_state=first.state)
    assert_same(rest.params, whole.params)
    assert_same(np.concatenate([first.losses, rest.losses]), whole.losses)
    assert_same(first.trace.accepted, whole.trace.accepted[:300])


def test_a_stock_state_is_taken_up_and_a_foreign_one_refused():
    stock = run(SVI(model, guide, Adam(0.03), Trace_ELBO()), Y, steps=500)
    result = run(make(yo.QMCSVI), Y, steps=200, init_state=stock.state)
    assert result.losses[0] < stock.losses[0] - 10
    with pytest.raises(ValueError, match="init_params"):
        run(make(yo.JamesSteinSVI), Y, init_state=result.state)


def test_new_data_of_the_same_shape_compile_nothing(Kernel, compilations):
    kernel = make(Kernel)
    run(kernel, Y, steps=10)
    assert compilations
    compilations.clear()
    assert_fitted(run(kernel, Y + 1).params, posterior(Y + 1))
    assert not compilations


def test_data_that_the_model_closes_over_are_read_anew():
    data = {"y": Y}
    kernel = make(yo.QMCSVI, lambda: model(data["y"]))
    run(kernel, steps=10)
    data["y"] = Y + 3
    assert_fitted(run(kernel).params, posterior(Y + 3))


@pytest.mark.parametrize(
    "loss",
    [
        Trace_ELBO(5, vectorize_particles=False),
        Trace_ELBO(70),
        TraceMeanField_ELBO(sum_sites=False),
        TraceGraph_ELBO(2),
        TraceEnum_ELBO(max_plate_nesting=1),
        RenyiELBO(0.9, 4),
        yo.QMC_ELBO(4),
        yo.Score_ELBO(8),
    ],
    ids=lambda loss: f"{type(loss).__name__}{loss.num_particles}",
)
def test_losses(Kernel, loss):
    assert_fitted(run(make(Kernel, loss=loss), Y).params)


@pytest.mark.parametrize(
    "optim",
    [
        ClippedAdam(0.03),
        Momentum(1e-3, 0.9),
        Adagrad(0.5),
        optimizers.rmsprop(0.02),
        optax.adamw(0.03),
    ],
    ids=["clipped", "momentum", "adagrad", "jax", "optax"],
)
def test_optimizers(Kernel, optim):
    assert_fitted(run(Kernel(model, guide, optim, Trace_ELBO()), Y).params)


def test_static_keywords_pytree_and_model_parameters(Kernel):
    def regression(x, y, label):
        line = numpyro.param("line", {"slope": 0.0, "rest": (jnp.zeros(1),)})
        sd = numpyro.param("sd", 2.0, constraint=constraints.interval(0.1, 10))
        numpyro.sample(label, dist.Normal(line["slope"] * x + line["rest"][0], sd), obs=y)

    x, y = Y.T
    kernel = make(Kernel, regression, lambda *_, **__: None, y=y, label="y")
    params, fit = run(kernel, x).params, np.polyfit(x, y, 1)
    np.testing.assert_allclose(
        [params["line"]["slope"], *params["line"]["rest"][0]], fit, atol=0.01
    )
    np.testing.assert_allclose(params["sd"], np.std(y - np.polyval(fit, x)), rtol=0.01)


def test_subsampling(Kernel):
    def subsampled(y):
        mu = numpyro.sample("mu", prior())
        with numpyro.plate("rows", len(y), subsample_size=10) as rows:
            numpyro.sample("y", dist.Normal(mu, 1).to_event(1), obs=jnp.asarray(y)[rows])

    assert_fitted(run(make(Kernel, subsampled), Y, steps=5000).params)


def test_minibatches_passed_to_update(Kernel):
    def scaled(y):
        mu = numpyro.sample("mu", prior())
        with handlers.scale(scale=len(Y) / len(y)):
            numpyro.sample("y", dist.Normal(mu, 1).to_event(1), obs=y)

    kernel, batches = make(Kernel, scaled), Y[np.random.default_rng(1).integers(24, size=(5000, 8))]
    state, _ = jax.lax.scan(kernel.update, kernel.init(KEY, Y), batches)
    assert_fitted(kernel.get_params(kernel.update(state, Y[:5])[0]))


def test_mask_factor_and_scan(Kernel):
    def mixed(y):
        mu = numpyro.sample("mu", prior())
        with handlers.mask(mask=np.arange(10) < 8):
            numpyro.sample("first", dist.Normal(mu, 1).to_event(1), obs=y[:10])
        numpyro.factor("second", dist.Normal(mu, 1).log_prob(y[8:16]).sum())

        def observe(carry, row):
            return carry, numpyro.sample("third", dist.Normal(mu, 1).to_event(1), obs=row)

        scan(observe, 0, y[16:])

    assert_fitted(run(make(Kernel, mixed), Y).params)


@pytest.mark.parametrize("particles", [1, 4])
def test_batch_norm_state(Kernel, particles):
    from flax import linen
    from numpyro.contrib.module import flax_module

    def normalizing(y):
        norm = linen.BatchNorm(use_running_average=False, momentum=0.9)
        net = flax_module("net", norm, input_shape=(1, 2), mutable=["batch_stats"])
        numpyro.deterministic("normalized", net(y))
        model(y)

    kernel = make(Kernel, normalizing, loss=Trace_ELBO(particles))
    result = run(kernel, Y)
    statistics = result.state.mutable_state["net$state"]["batch_stats"]
    np.testing.assert_allclose(statistics["mean"], Y.mean(0), rtol=1e-3)
    assert_fitted(result.params)
    assert abs(kernel.evaluate(result.state, Y) - result.losses[-100:].mean()) < 2


def test_forward_mode(Kernel):
    def looping(y):
        mu = numpyro.sample("mu", prior())
        _, mu = jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, -c[1]), (0, mu))
        numpyro.sample("y", dist.Normal(mu, 1).to_event(1), obs=y)

    assert_fitted(run(make(Kernel, looping), Y, forward_mode_differentiation=True).params)


def test_float64(Kernel):
    with jax.enable_x64():
        params = run(make(Kernel), Y.astype(float)).params
        tuned = Kernel(model, guide).fit(jax.random.key(0), Y.astype(float), progress_bar=False)
    assert params["loc"].dtype == tuned.params["loc"].dtype == np.float64
    assert_fitted(params)
    assert_fitted(tuned.params)


def test_an_empty_model_and_a_multi_sample_guide(Kernel):
    assert_same(run(make(Kernel, lambda: None, lambda: None), steps=3).losses, np.zeros(3))

    def many():
        numpyro.sample("x", dist.Normal(numpyro.param("loc", 0.0), 2).expand([10]))

    loss = Trace_ELBO(multi_sample_guide=True)
    kernel = make(Kernel, lambda: numpyro.sample("x", dist.Normal(3, 2)), many, loss)
    np.testing.assert_allclose(run(kernel).params["loc"], 3, atol=0.1)


def test_data_as_users_hold_it():
    counts, kernel = np.round(Y), make(yo.YOASOVI)
    clean = run(kernel, jnp.asarray(counts), steps=50).params
    frame = pd.DataFrame(counts, columns=["a", "b"])
    for held in counts.astype(float), counts.astype(int), frame, frame.astype("Int64"):
        assert_same(run(kernel, held, steps=50).params, clean)
    by_column = make(yo.YOASOVI, lambda table: model(table[["a", "b"]].to_numpy()))
    np.testing.assert_allclose(
        run(by_column, frame, steps=50).params["loc"], clean["loc"], rtol=1e-4
    )
    by_name = make(yo.YOASOVI, lambda table: model(jnp.stack([table["a"], table["b"]], 1)))
    assert_same(run(by_name, frame.assign(label="text"), steps=50).params, clean)
    with pytest.raises(ValueError, match="Argument y holds integers that overflow"):
        run(kernel, np.full((3, 2), 2**40))
    with pytest.raises(ValueError, match="could not convert string"):
        run(kernel, frame.assign(b="text"))


def test_a_model_that_needs_concrete_data():
    kernel = make(yo.YOASOVI, lambda y, group: model(y[: len(np.unique(group))]))
    for size in 12, 20:
        assert_fitted(run(kernel, Y, np.arange(24) % size).params, posterior(Y[:size]))


def test_a_counter_passed_to_update_compiles_once(compilations):
    kernel = make(yo.QMCSVI, lambda y, step: model(y + step))
    state, first = kernel.update(kernel.init(KEY, Y, 0), Y, 0)
    compilations.clear()
    assert kernel.update(state, Y, 50)[1].item() > 100 * first.item()
    assert not compilations


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"draws": "latin"}, "draws must be one of"),
        ({"acceptance": True}, "acceptance must be one of"),
        ({"acceptance": "paired", "tempering": -1}, "tempering must be a positive"),
        ({"acceptance": "paired", "patience": 5}, "patience has an effect only"),
        ({"averge": False}, "Did you mean 'average'"),
        ({"optim": Minimize()}, "Leave out optim"),
        ({"optim": 0.01}, "optax.GradientTransformation"),
        ({"loss": Trace_ELBO}, "instance of an ELBO"),
        ({"guide": Adam(0.1)}, "must be functions"),
    ],
)
def test_bad_options(Kernel, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Kernel(model, **keywords)


def test_combinations_that_cannot_work(Kernel):
    def coin():
        numpyro.sample("z", dist.Bernoulli(numpyro.param("p", 0.5)))

    def counting(y):
        mutable("count", {"value": 0})["value"] += 1
        model(y)

    with pytest.raises(TypeError, match="'draws' is both an option"):
        Kernel(lambda draws: None, draws="iid")
    with pytest.raises(ValueError, match=r"cannot differentiate .*\['z'\]"):
        make(Kernel, coin, coin).init(KEY)
    with pytest.raises(ValueError, match=r"cannot carry the mutable sites \['count'\]"):
        make(Kernel, counting, loss=RenyiELBO()).init(KEY, Y)
    with pytest.raises(ValueError, match="needs more than the gradient"):
        Kernel(model, guide, optax.lbfgs()).init(KEY, Y)
    with pytest.raises(ValueError, match="num_steps must be a positive integer"):
        make(Kernel).run(KEY, 0, Y)
