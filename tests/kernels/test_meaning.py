"""The model means what its Python says, on every call."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta, AutoNormal
from pytest import approx

import numpyro_yoaso as yo
from tests.cases import KEY, assert_same
from tests.fitting.cases import draws_of, fit

RNG = np.random.default_rng(0)


def location(y=None, sd=1.0):
    sample("y", dist.Normal(sample("m", dist.Normal(0, 100)), sd), obs=y)


def point(*args, **kwargs):
    sample("m", dist.Delta(numpyro.param("at", 0.0)))


def mode(kernel, *args):
    return kernel.run(KEY, 600, *args, progress_bar=False).params["at"]


def by_adam(model, optim=None):
    return yo.YOASOVI(model, point, optim or optax.adam(0.1), Trace_ELBO())


def test_pandas_keeps_its_meaning_and_combines_with_latents():
    def model(frame):
        X = frame[["age", "height"]]
        slopes = sample("slopes", dist.Normal(0, 100).expand([2]).to_event())
        dose, level = (sample(name, dist.Normal(0, 100)) for name in ("dose", "level"))
        mean = (
            (X - X.mean()) / X.std() @ slopes + dose * frame["dose"] + jnp.exp(frame.dose) + level
        )
        with plate("rows", len(frame)):
            sample("y", dist.Normal(mean, frame["se"]), obs=frame["y"])

    frame = pd.DataFrame(RNG.normal([40, 170, 0], [10, 7, 1], (50, 3)), range(7, 57))
    frame.columns = ["age", "height", "dose"]
    scores = (frame - frame.mean()) / frame.std()
    y = 1 + 2 * scores.age - scores.height + 3 * frame.dose + np.exp(frame.dose)
    frame = frame.assign(y=y, se=0.1, label="text")
    kernel = yo.YOASOVI(model)
    means = yo.to_arviz(kernel, fit(kernel, frame), frame).posterior.mean(("chain", "draw"))
    assert [*means["slopes"], means["dose"], means["level"]] == approx([2, -1, 3, 1], abs=0.005)


def test_where_pandas_cannot_work_the_error_names_the_way_out():
    def model(group, y, convert):
        effects = sample("effects", dist.Normal(0, 100).expand([2]).to_event())
        sample("y", dist.Normal(effects[convert(group)]), obs=y)

    group, y = pd.Series([0, 1] * 20), pd.Series([1.0, 5.0] * 20)
    with pytest.raises((TypeError, ValueError), match=r"group\.to_numpy\(\)"):
        fit(yo.YOASOVI(model), group, y, lambda g: g)
    kernel = yo.YOASOVI(model)
    draws = draws_of(kernel, fit(kernel, group, y, lambda g: g.to_numpy()))
    assert np.asarray(draws["effects"].mean(0)) == approx([1, 5], abs=0.02)


@pytest.mark.parametrize("start", [1.7e9, 1_700_000_000_000])
def test_timestamps_keep_their_precision(start):
    def model(t, y):
        sample("y", dist.Normal(sample("m", dist.Normal(0, 100)) * (t - t[0])), obs=y)

    assert mode(by_adam(model), start + np.arange(50), 2.0 * np.arange(50)) == approx(2, abs=0.01)


def test_a_refit_and_an_update_see_whatever_changed():
    class Config:
        shift = 0.0

    y = np.full(4, 3.0)

    def model():
        m = sample("m", dist.Normal(0, 100))
        scan(lambda _, value: (0, sample("y", dist.Normal(m + Config.shift), obs=value)), 0, y)

    kernel = by_adam(model)
    assert mode(kernel) == approx(3, abs=0.01)
    Config.shift = 1.0
    assert mode(kernel) == approx(2, abs=0.01)
    y *= 3
    assert mode(kernel) == approx(8, abs=0.01)
    state = kernel.init(KEY)
    before = kernel.update(state)[1]
    y += 1
    assert float(kernel.update(state)[1] - before) == approx(2 * (9**2 - 8**2), rel=1e-4)
    with handlers.scale(scale=2.0):
        doubled = kernel.update(state)[1]
    assert doubled == approx(2 * float(kernel.update(state)[1]), rel=1e-5)


def test_observations_from_a_handler_around_the_call():
    kernel = yo.YOASOVI(location)
    for y in 1.0, 5.0:
        with handlers.condition(data={"y": y}):
            result = fit(kernel)
        assert kernel.guide.median(result.params)["m"] == approx(y, abs=0.03)


def test_vmap_and_grad_over_what_a_kernel_closes_over():
    found = jax.vmap(lambda rate: mode(by_adam(location, optax.adam(rate)), 3.0))
    assert np.asarray(found(jnp.array([0.1, 0.2]))) == approx([3, 3], abs=0.05)

    def after_ten(kind, rate, **options):
        kernel = kind(location, point, optax.sgd(rate), Trace_ELBO(), **options)
        return kernel.run(KEY, 10, 3.0, progress_bar=False).params["at"]

    slope = jax.grad(lambda rate: after_ten(yo.QMCSVI, rate, average=False))(0.1)
    assert slope == approx(30 * 0.9**9, rel=1e-3)
    assert jax.grad(lambda rate: after_ten(yo.YOASOVI, rate))(0.1) > 0

    def shrunk(sd):
        def model():
            sample("y", dist.Normal(sample("m", dist.Normal(0, sd))), obs=3.0)

        return yo.QMCSVI(model, AutoNormal(model)).run(KEY, 300).params["m_auto_loc"]

    assert jax.grad(shrunk)(1.0) == approx(1.5, rel=0.15)


def test_one_lane_without_a_finite_step_spares_the_others():
    results = jax.vmap(lambda y: by_adam(location).run(KEY, 600, y))(jnp.array([3.0, jnp.nan]))
    assert results.params["at"][0] == approx(3, abs=0.05)
    assert results.num_skipped.tolist() == [0, 600]


def test_an_optimizer_may_mend_a_gradient():
    def model(y):
        numpyro.factor("kink", jnp.sqrt(numpyro.param("stuck", 0.0) ** 2))
        location(y)

    optim = optax.chain(optax.zero_nans(), optax.adam(0.1))
    assert mode(by_adam(model, optim), 3.0) == approx(3, abs=0.05)


def test_update_takes_a_stock_state_and_a_short_batch():
    def model(y):
        m = sample("m", dist.Normal(0, 100))
        with plate("rows", 100, subsample_size=len(y)):
            sample("y", dist.Normal(m), obs=y)

    y, parts = np.full(100, 3.0), (model, AutoDelta(model), optax.adam(0.1), Trace_ELBO())
    stock, kernel = SVI(*parts), yo.QMCSVI(*parts, average=False)
    state = stock.init(KEY, y[:64])
    kernel.init(KEY, y[:64])
    ours, theirs = kernel.update(state, y[64:]), stock.update(state, y[64:])
    assert ours[1] == approx(float(theirs[1]), rel=1e-5)
    assert kernel.get_params(ours[0])["m_auto_loc"] == approx(
        float(stock.get_params(theirs[0])["m_auto_loc"]), rel=1e-5
    )


def indexed(group, y):
    sample("y", dist.Normal(effects()[group]), obs=y)


def indexed_in_batches(group, y):
    a = effects()
    with plate("rows", len(y), subsample_size=2) as rows:
        sample("y", dist.Normal(a[group[rows]]), obs=y[rows])


def indexed_in_a_scan(group, y):
    a = effects()
    scan(lambda _, row: (0, sample("y", dist.Normal(a[row[0]]), obs=row[1])), 0, (group, y))


def effects():
    return sample("a", dist.Normal(0, 10).expand([3]).to_event())


@pytest.mark.parametrize("model", [indexed, indexed_in_batches, indexed_in_a_scan])
def test_an_index_past_the_end_names_its_argument(model):
    with pytest.raises(IndexError, match=r"Argument group holds the index 3.*length 3"):
        fit(yo.YOASOVI(model), np.repeat([1, 2, 3], [20, 20, 1]), np.zeros(41))


def test_the_observations_that_are_passed_are_the_ones_used():
    def model(y=None):
        top = sample("top", dist.Pareto(1.0 if y is None else y.max(), 2.0))
        sample("y", dist.Uniform(0, top), obs=y)

    y, kernel = RNG.uniform(0, 10, 30), yo.YOASOVI(model)
    first, second = fit(kernel, y), fit(kernel, 100 * y)
    median, before = y.max() * 2 ** (1 / 32), draws_of(kernel, second)
    for draws in (
        kernel.guide.sample_posterior(KEY, first.params, y, sample_shape=(500,)),
        Predictive(kernel.guide, params=first.params, num_samples=500)(KEY, y),
        yo.to_arviz(kernel, first, y).posterior,
    ):
        assert np.median(draws["top"]) == approx(median, rel=0.02)
    assert_same(draws_of(kernel, second), before)
    unobserved = Predictive(model, guide=kernel.guide, params=second.params, num_samples=2000)
    assert unobserved(KEY)["y"].mean() == approx(50 * median, rel=0.06)


def test_a_fresh_guide_works_or_says_what_it_needs():
    params = fit(yo.YOASOVI(location), 3.0).params
    draws = yo.AutoMixed(location).sample_posterior(KEY, params, 3.0, sample_shape=(2000,))
    assert draws["m"].mean() == approx(3, abs=0.1)
    with pytest.raises(ValueError, match="arguments that were fitted"):
        yo.AutoMixed(location).sample_posterior(KEY, params)
    with pytest.raises(ValueError, match="arguments that were fitted"):
        Predictive(location, guide=yo.AutoMixed(location), params=params, num_samples=2)(KEY)


def test_ctrl_c_during_set_up_leaves_no_stale_result():
    def model(y, stop):
        if stop:
            raise KeyboardInterrupt
        location(y)

    kernel = by_adam(model)
    mode(kernel, 3.0, False)
    with pytest.raises(KeyboardInterrupt):
        kernel.fit(KEY, 5.0, True, progress_bar=False)
    assert kernel.last_result is None


def test_threads_with_their_own_kernels():
    found = {}

    def work(y):
        found[y] = float(mode(by_adam(location), y))

    threads = [threading.Thread(target=work, args=(y,)) for y in (1.0, 5.0)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert found == approx({1.0: 1, 5.0: 5}, abs=0.05)
