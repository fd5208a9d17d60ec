"""What `SVI` or NUTS runs goes through `fit` and `to_arviz`, and comes out right."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import log_likelihood
from pytest import approx

import numpyro_yoaso as yo
from tests.fitting.cases import fit, try_fit

Y = np.array([0.5, 1.5, 2.0, 3.0])
Arm = enum.Enum("Arm", "A B")


def observe(mean, y=Y, name="y"):
    sample(name, dist.Normal(mean), obs=y)


def numpy_integer(a):
    with plate("rows", np.arange(4).max() + 1):
        observe(a + 0 * sample("unused", dist.Normal()))


def size_zero(a):
    imputed = sample("imputed", dist.LogNormal().expand([0]).mask(False))
    observe(a + jnp.zeros(4).at[np.zeros(0, int)].set(imputed))


def while_loop(a):
    observe(
        jax.lax.while_loop(lambda c: c[0] < 4, lambda c: (c[0] + 1, c[1] + a / 4), (0, 0 * a))[1]
    )


def callback(a):
    def call(x):
        return jax.pure_callback(np.asarray, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    outside = jax.custom_vjp(call)
    outside.defvjp(lambda x: (call(x), None), lambda _, g: (g,))
    observe(outside(a))


def one_plate_name_at_two_sizes(a):
    for i, part in enumerate([Y[:1], Y[1:]]):
        with plate("rows", len(part)):
            observe(a, part, f"y{i}")


def padded_index(a):
    group = np.array([0, 0, 0, 0, 1])
    sample("y", dist.Normal(a[None][group]).mask(group < 1), obs=np.append(Y, 0))


def nested_scan(a):
    def outer(_, row):
        return None, scan(lambda _, y: (None, observe(a, y)), None, row)[1]

    scan(outer, None, jnp.asarray(Y).reshape(2, 2))


def export(model, *args, **options):
    kernel = yo.YOASOVI(model)
    return yo.to_arviz(kernel, fit(kernel, *args, **options), *args, progress_bar=False)


def assert_right(data):
    a = data.posterior["a"].values
    assert data.attrs["ok"] and (a.mean(), a.std()) == approx((Y.sum() / 5, 5**-0.5), abs=0.05)


@pytest.mark.parametrize(
    "likelihood",
    [
        numpy_integer,
        size_zero,
        while_loop,
        callback,
        one_plate_name_at_two_sizes,
        padded_index,
        nested_scan,
    ],
)
def test_a_normal_mean_written_oddly(likelihood):
    options = {"forward_mode_differentiation": likelihood is while_loop}
    assert_right(export(lambda: likelihood(sample("a", dist.Normal())), **options))


def test_data_under_enum_keys():
    def model(arms):
        observe(sample("a", dist.Normal()), np.append(arms[Arm.A], arms[Arm.B]))

    assert_right(export(model, {Arm.A: Y[:2], Arm.B: Y[2:]}))


def test_annotations_that_only_a_type_checker_can_resolve():
    def model(y: Unimported) -> None:  # noqa: F821
        observe(sample("a", dist.Normal()), y)

    assert_right(data := export(model, Y))
    assert yo.predict(model, data, None).predictions["y"].mean() == approx(Y.sum() / 5, abs=0.15)


@pytest.mark.filterwarnings("ignore:scan.reverse")
def test_a_reversed_scan_is_stacked_as_numpyro_stacks_it():
    def model(y):
        def step(_, own):
            return None, observe(sample("a", dist.Normal()), own)

        scan(step, None, y, reverse=True)

    data = export(model, jnp.asarray(Y))
    assert data.posterior["a"].mean(["chain", "draw"]).values == approx(Y[::-1] / 2, abs=0.08)
    own = {"a": data.posterior["a"].values[0]}
    stock = np.asarray(log_likelihood(model, own, jnp.asarray(Y))["y"])
    assert data.log_likelihood["y"].values[0] == approx(stock, abs=1e-4)
    assert yo.predict(model, data, Y).predictions_log_likelihood["y"][0].values == approx(stock)


def test_an_outcome_that_cannot_be_drawn_is_left_out_and_named():
    def model():
        observe(sample("a", dist.Normal()))
        sample("other", dist.TruncatedDistribution(dist.StudentT(4.0), low=0.0), obs=1.0)

    with pytest.warns(UserWarning, match="'other' is left out of the predictive"):
        data = export(model)
    assert_right(data)
    assert ({*data.posterior_predictive}, {*data.log_likelihood}) == ({"y"}, {"y", "other"})
    with pytest.warns(UserWarning, match="'other' is left out"):
        assert {*yo.predict(model, data).predictions} == {"y"}


def test_counts_in_a_scan_are_replicated():
    def model(y):
        rate = sample("rate", dist.LogNormal())

        def week(_, counts):
            with plate("series", 3):
                sample("y", dist.NegativeBinomial2(rate * jnp.ones(3), 2.0), obs=counts)
            return None, None

        scan(week, None, y)

    replicas = export(model, np.full((100, 3), 4)).posterior_predictive["y"].values
    assert (replicas.mean(), replicas.var()) == approx((4, 4 + 16 / 2), rel=0.03)


def test_a_flat_prior_on_an_unused_scale_ends_and_is_named():
    def model():
        sample("s", dist.ImproperUniform(dist.constraints.positive, (), ()))
        observe(sample("a", dist.Normal()))

    with pytest.warns(yo.ConvergenceWarning, match="flat prior on s"):
        assert not try_fit(yo.YOASOVI(model)).converged
