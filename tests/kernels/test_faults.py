import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.optim import SGD, Adam

import numpyro_yoaso as yo
from numpyro_yoaso.svi.loop import Loop
from tests.cases import KEY, Y, assert_fitted, assert_same, guide, model, prior

WITH_NAN = np.where(np.arange(24)[:, None] == 3, np.nan, Y)


def masked(X, y):
    mu = numpyro.sample("mu", prior())
    with numpyro.handlers.mask(mask=np.arange(24) != 3):
        numpyro.sample("outcome", dist.Normal(X @ mu, 1), obs=y)


def test_a_step_that_is_not_finite_is_not_applied(Kernel):
    kernel = Kernel(model, guide, Adam(0.03), Trace_ELBO())
    state = kernel.run(KEY, 20, Y, progress_bar=False).state
    after, loss = kernel.update(state, WITH_NAN)
    assert np.isnan(loss)
    assert_same(kernel.get_params(after), kernel.get_params(state))
    assert_fitted(kernel.run(KEY, 2500, Y, init_state=after, progress_bar=False).params)


@pytest.mark.parametrize("make_guide", [lambda: guide, lambda: AutoNormal(masked), lambda: None])
def test_a_masked_nan_names_its_site_and_keeps_a_state(make_guide):
    kernel = yo.YOASOVI(masked, make_guide(), Adam(0.03))
    with pytest.raises(
        yo.FitError, match=r"'outcome' has a finite log density.*'X' holds NaN.*\[3, 0\]"
    ) as caught:
        kernel.run(KEY, 1000, WITH_NAN, Y[:, 0], progress_bar=False)
    assert caught.value.site == "outcome"
    result = kernel.run(KEY, 1000, Y, Y[:, 0], init_state=caught.value.state, progress_bar=False)
    assert result.num_skipped == 0
    kept = np.arange(24) != 3
    assert result.losses[-100:].mean() < -dist.Normal().log_prob(0.0) * kept.sum() + 10


@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_data_outside_the_support_name_their_site(Kernel):
    def counts(y):
        numpyro.sample("count", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 1))), obs=y)

    with pytest.raises(yo.FitError, match="'count' has observed values outside"):
        Kernel(counts).fit(KEY, np.array([1.0, -2.0, 0.5]), progress_bar=False)


def test_no_progress_raises_under_jit_too():
    kernel = yo.QMCSVI(model, guide, Adam(0.03))
    with pytest.raises(Exception, match="No finite step"):
        jax.block_until_ready(jax.jit(lambda y: kernel.run(KEY, 5, y))(WITH_NAN))


def test_the_paired_rule_survives_a_rate_that_overflows():
    assert_fitted(yo.YOASOVI(model, guide, SGD(1e3)).run(KEY, 5000, Y, progress_bar=False).params)


def test_ctrl_c_loses_no_progress(Kernel, monkeypatch):
    kernel = Kernel(model, guide, Adam(0.03))
    whole = kernel.run(KEY, 20_000, Y, progress_bar=False)

    def interrupt(loop, records):
        if loop.progress.num_steps > 10:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(Loop, "_show", interrupt)
        kernel.run(KEY, 20_000, Y, progress_bar=False)
    partial = kernel.last_result
    assert partial is caught.value.result
    assert 10 < partial.num_steps < 20_000
    rest = kernel.run(
        KEY, 20_000 - partial.num_steps, Y, init_state=partial.state, progress_bar=False
    )
    assert_same(rest.params, whole.params)
    assert_same(jnp.concatenate([partial.losses, rest.losses]), whole.losses)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((0, Y), "must be a JAX key"),
        ((Y,), "must be a JAX key"),
        ((KEY, 1000, Y), "fit takes no number of steps"),
        ((KEY, pd.Series(list("abc"), dtype="category")), "Argument y holds values that are not"),
    ],
)
def test_a_newcomers_slips_are_named(args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        yo.YOASOVI(lambda y: model(y + 0)).fit(*args)


def test_params_are_not_taken_for_a_state():
    with pytest.raises(TypeError, match=r"must be result\.state, not a dict"):
        yo.YOASOVI(model).run(KEY, 10, Y, init_state={})
