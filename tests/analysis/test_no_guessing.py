"""`predict` is right, or says why it refuses: labels, codes, new rows, and what cannot be drawn."""

import dataclasses

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import Normal
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import numpyro_yoaso as yo
from tests.analysis.cases import KEY, draws, fit_by_hand

pytestmark = pytest.mark.filterwarnings(
    "error:::numpyro_yoaso.*", "ignore::numpyro_yoaso.ConvergenceWarning"
)
X = np.array([0.0, 1, 2.5, 4])
CODES = np.arange(6) % 3


def export(model, *args, **options):
    fit = fit_by_hand(model, AutoNormal(model, init_scale=1.0), *args)
    return yo.to_arviz(*fit, *args, **options)


def predicted(model, data, *args, site="y", **options):
    return draws(yo.predict(model, data, *args, progress_bar=False, **options), site, "predictions")


def assert_standard(values):
    assert stats.kstest(np.ravel(values), "norm")[1] > 1e-3


def counties(county, count=3, y=None):
    with plate("county", count):
        level = sample("level", Normal(0, 10))
    with plate("row", len(county)):
        sample("y", Normal(numpyro.deterministic("mean", level[county])), obs=y)


@pytest.fixture(scope="module")
def abc(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("fit") / "fit.nc")
    export(counties, CODES, 3, np.zeros(6), coords={"county": [*"abc"]}).to_netcdf(path)
    return az.from_netcdf(path)


@pytest.mark.parametrize("labels", ["cab", "cb", "xbyac", "yb"])
def test_groups_go_by_label(abc, labels):
    options = {"coords": {"county": pd.Categorical([*labels])}, "site": "mean"}
    given = counties, abc, np.arange(len(labels)), len(labels)
    if "y" in labels:
        with pytest.raises(ValueError, match=r"labels of 'county' were not fitted.*extend"):
            predicted(*given, **options)
    found = predicted(*given, extend=["county"] * ("y" in labels), **options)
    for label, own in zip(labels, found.T, strict=True):
        if label in "abc":
            assert_array_equal(own, draws(abc, "level")[:, "abc".index(label)])
        else:
            assert_standard(own / 10)


@pytest.mark.parametrize(("fitted", "first"), [({}, 0), ({"county": [0, 1, 2]}, 2)])
def test_numbers_are_labels_only_if_they_were_given(fitted, first):
    data = export(counties, CODES, 3, np.zeros(6), coords=fitted)
    found = predicted(counties, data, CODES, coords={"county": [2, 1, 0]}, site="mean")
    assert_array_equal(found[:, 0], draws(data, "level")[:, first])
    if fitted:
        with pytest.raises(ValueError, match="another type"):
            predicted(counties, data, CODES, coords={"county": [*"012"]}, extend=["county"])


def test_labels_move_every_latent_that_runs_along_them():
    def model(y=None):
        slope = sample("slope", Normal().expand([3]).to_event())
        with plate("county", 3):
            sample(
                "y", Normal(numpyro.deterministic("mean", sample("level", Normal()) + slope)), obs=y
            )

    data, options = (
        export(model, X[:3], coords={"county": [*"abc"]}),
        {"coords": {"county": [*"cab"]}},
    )
    with pytest.raises(ValueError, match=r"axis 0 of 'slope'.*no name"):
        predicted(model, data, **options)
    found = predicted(model, data, dims={"slope": ["county"]}, site="mean", **options)
    assert_allclose(found, (draws(data, "level") + draws(data, "slope"))[:, [2, 0, 1]], rtol=1e-6)


def covariance(x, xp=jnp):
    return xp.exp(-((x[:, None] - x) ** 2) / 2) + 0.1 * xp.eye(len(x))


def process(x, y=None, style="centred"):
    if style == "centred":
        f = sample("f", dist.MultivariateNormal(0.0, covariance(x)))
    else:
        xp = np if style == "numpy" else jnp
        f = xp.linalg.cholesky(covariance(xp.asarray(x), xp)) @ sample(
            "f", Normal().expand([len(x)]).to_event()
        )
    sample("y", Normal(f, 0.1), obs=y)


def test_a_new_point_of_a_process_may_lie_among_the_old():
    options, x = {"dims": {"f": ["point"]}}, np.array([0, 1, 1.7, 2.5, 4])
    data, old = export(process, X, X, coords={"point": X}, **options), [0, 1, 3, 4]
    f = predicted(process, data, x, coords={"point": x}, extend=["f"], site="f")
    assert_array_equal(f[:, old], draws(data, "f"))
    both = covariance(x, np)
    weights = np.linalg.solve(covariance(X, np), both[old, 2])
    assert_standard((f[:, 2] - f[:, old] @ weights) / np.sqrt(both[2, 2] - weights @ both[old, 2]))
    data = export(process, X, X, "jax", coords={"point": X}, **options)
    with pytest.raises(ValueError, match="takes 'f' in order"):
        predicted(process, data, x, None, "jax", coords={"point": x}, extend=["f"])


@pytest.mark.parametrize("style", ["centred", "jax", "numpy"])
def test_a_process_is_kept_only_at_its_own_points(style):
    data = export(process, X, X, style)
    assert predicted(process, data, X.astype("f"), None, style).shape == (1000, 4)
    for _ in "with its record", "as an older file":
        with pytest.raises(ValueError, match=r"'f' runs along the rows.*redraw=\['f'\]"):
            predicted(process, data, 2 * X, None, style)
        data.posterior.attrs.clear()


@pytest.mark.parametrize("style", ["scan", "sum"])
def test_a_new_series_is_not_scored_on_the_old_states(style):
    def model(y):
        if style == "scan":
            scan(
                lambda x, own: (x := sample("x", Normal(x)), sample("y", Normal(x), obs=own)),
                0.0,
                y,
            )
        else:
            steps = sample("x", Normal().expand([len(y) - 1]).to_event())
            sample("y", Normal(jnp.append(0, steps.cumsum())), obs=y)

    with pytest.raises(ValueError, match="'x' runs along the rows"):
        predicted(model, export(model, X), -X)


def test_a_count_that_happens_to_match_is_no_reason_to_refuse():
    def model(features, group, y=None):
        beta = sample("beta", Normal(0, 1 / jnp.std(features, 0)).to_event())
        level = sample("level", Normal().expand([4]).to_event())
        mean = numpyro.deterministic("mean", beta @ features.T + level[group])
        sample("y", Normal(mean), obs=y)

    old, new = np.random.default_rng(0).normal(size=(2, 4, 4))
    data, group = export(model, old, np.arange(4), X), np.array([3, 3, 0, 1])
    expected = draws(data, "beta") @ new.T + draws(data, "level")[:, group]
    assert_allclose(predicted(model, data, new, group, site="mean"), expected, atol=1e-5)


def test_a_table_must_have_the_fitted_columns_and_categories():
    def model(table):
        level = sample("level", Normal().expand([2]).to_event())[table.state.cat.codes.to_numpy()]
        mean = level + table.iloc[:, :2].to_numpy() @ sample(
            "beta", Normal().expand([2]).to_event()
        )
        sample("y", Normal(mean), obs=table.get("y"))

    table = pd.DataFrame({"a": X, "b": -X, "state": pd.Categorical([*"OTOT"]), "y": X})
    kernel = yo.YOASOVI(model)
    data = yo.to_arviz(kernel, kernel.fit(KEY, table), table)
    assert predicted(model, data, table.drop(columns="y")).shape == (1000, 4)
    for other in table[["b", "a", "state", "y"]], table.rename(columns={"a": "c"}):
        with pytest.raises(ValueError, match="table was fitted with the columns"):
            predicted(model, data, other)
    with pytest.raises(ValueError, match=r"table\['state'\] has other categories"):
        predicted(model, data, table.assign(state=pd.Categorical([*"AOAO"])))
    with pytest.raises(IndexError, match=r"table\['state'\] holds the code -1"):
        predicted(model, data, table.assign(state=pd.Categorical(["O", None, "T", "O"])))


def looked_up(read):
    def model(group, y):
        level = sample("level", Normal().expand([3]).to_event())
        sample("y", Normal(read(level, group)), obs=y)

    return model


READS = {
    "index": lambda level, group: level[group],
    "columns": lambda level, group: (level[:, None] * level)[np.zeros(4, int), group],
    "vmap": lambda level, group: jax.vmap(lambda own: level[own])(group),
    "cond": lambda level, group: jax.lax.cond(level[0] < 9, lambda: level[group], lambda: X * 0),
    "map": lambda level, group: jax.lax.map(lambda own: level[own], group),
    "add": lambda level, group: jnp.zeros(3).at[group].add(level[0]) @ level,
    "take": jnp.take,
}


@pytest.mark.parametrize("style", READS)
@pytest.mark.parametrize(("code", "message"), [(-1, "the code -1"), (3, "the index 3")])
def test_a_stray_code_is_seen_wherever_it_is_used(style, code, message):
    if (style, code) == ("take", 3):  # That reads NaN, which is an error of its own.
        code, message = -2, "the code -2"
    with pytest.raises(IndexError, match=f"group holds {message}"):
        yo.YOASOVI(looked_up(READS[style])).fit(KEY, np.array([0, code, 1, 2]), X, max_steps=1)


@pytest.mark.parametrize(
    "read",
    [
        lambda level, group: jnp.where(group != -1, level[group], 0),
        lambda level, group: level[jnp.where(group < 0, 2, group)],
        lambda level, group: level[jnp.asarray(group) + 1],
        lambda level, group: level[np.array([-1, 0, 1, 2])] + level[-1] * group,
    ],
)
def test_an_index_that_the_model_computes_or_masks_is_left_alone(read):
    model, group = looked_up(read), np.array([0, -1, 1, 1])
    assert predicted(model, export(model, group, X), group, None).shape == (1000, 4)


def walk(steps, y=None, style="factor"):
    x = sample("x", Normal(0, 100).expand([steps]).to_event())
    if style == "factor":
        factor("prior", Normal().log_prob(jnp.diff(x)).sum())
    elif style == "observed":
        sample("prior", Normal(x.sum(), 0.01), obs=0.0)
    else:
        factor("prior", -(x[0] ** 2))
    sample("y", Normal(x), obs=y)


@pytest.mark.parametrize("style", ["factor", "observed"])
@pytest.mark.parametrize("y", [None, np.zeros(5)])
def test_a_penalty_on_added_entries_is_refused(style, y):
    with pytest.raises(ValueError, match=r"'prior' bears on the fresh entries of \['x'\]"):
        predicted(walk, export(walk, 4, X, style), 5, y, style, extend=["x"])


def test_a_penalty_on_the_fitted_entries_is_not():
    data = export(walk, 4, X, "first")
    assert_standard(predicted(walk, data, 5, None, "first", extend=["x"], site="x")[:, 4] / 100)


def test_a_reading_of_a_fresh_latent_is_not_passed_over():
    def model(reading, y=None):
        with plate("row", len(reading)):
            sample("reading", Normal(x := sample("x", Normal())), obs=reading)
            sample("y", Normal(2 * x), obs=y)

    data = export(model, X, X)
    with pytest.raises(ValueError, match=r"data in 'reading' tell of the fresh entries of \['x'\]"):
        predicted(model, data, X[:2], redraw=["row"])
    with pytest.warns(UserWarning, match="Several outcomes share"):
        predicted(model, data, X[:2], X[:2], redraw=["row"])


def test_a_latent_below_a_redrawn_one_must_be_redrawn():
    def model(y=None):
        sample("y", Normal(sample("lower", Normal(sample("upper", Normal())))), obs=y)

    data = export(model, X)
    with pytest.raises(ValueError, match=r"'lower' keeps its fitted draws.*\['upper'\]"):
        predicted(model, data, redraw=["upper"])
    assert_standard(predicted(model, data, redraw=["upper", "lower"]) / 3**0.5)


def test_a_panel_forecast_needs_only_its_site():
    def model(weeks, y=None):
        def week(level, _):
            with plate("series", 2):
                return (sample("level", Normal(level)),) * 2

        with plate("series", 2):
            start = sample("start", Normal())
        levels = scan(week, start, None, length=weeks)[1]
        with plate("weeks", weeks, dim=-2), plate("series", 2):
            sample("y", Normal(levels), obs=y)

    data = export(model, 2, X.reshape(2, 2))
    with pytest.raises(ValueError, match=r"extend=\['level'\]"):
        predicted(model, data, 4)
    level = predicted(model, data, 4, extend=["level"], site="level")
    assert_array_equal(level[:, :2], draws(data, "level"))
    assert_standard(np.diff(level[:, 1:], axis=1))


def test_fewer_rows_than_a_minibatch_keep_their_order():
    def model(x, y=None):
        b = sample("b", Normal())
        with plate("row", len(x), subsample_size=3) as rows:
            sample("y", Normal(b + x[rows], 1e-3), obs=None if y is None else y[rows])

    data = export(model, X, X)
    assert_allclose(predicted(model, data, X[2:]), draws(data, "b")[:, None] + X[2:], atol=0.01)


FAMILIES = {
    "normal": Normal,
    "bernoulli": lambda x: dist.Bernoulli(logits=x),
    "poisson": lambda x: dist.Poisson(jnp.exp(x)),
    "categorical": lambda x: dist.Categorical(logits=x[:, None] * np.arange(3)),
    "inflated": lambda x: dist.ZeroInflatedPoisson(0.2, jnp.exp(x)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_what_cannot_be_computed_is_named_with_its_rows(family):
    def model(x, y=None):
        sample("y", FAMILIES[family](sample("b", Normal()) * x), obs=y)

    data = export(model, X / 4, np.ones(4, int))
    assert np.isfinite(predicted(model, data, X / 4)).all()
    for y in None, np.ones(4, int):
        with pytest.raises(ValueError, match=r"site 'y' cannot be computed at rows \[1, 3\]"):
            predicted(model, data, np.array([0, np.nan, 1, np.nan]), y)


def test_batches_share_a_new_group_but_not_their_noise(abc):
    options = {"extend": ["county"], "rng_key": KEY, "progress_bar": False}
    both = [yo.predict(counties, abc, np.array([3, i]), 4, **options) for i in (0, 1)]
    means, ys = (
        [draws(each, site, "predictions")[:, 0] for each in both] for site in ("mean", "y")
    )
    assert_array_equal(*means)
    assert abs(np.corrcoef(np.subtract(ys, means))[0, 1]) < 0.1
    whole = predicted(counties, abc, CODES)
    assert_array_equal(predicted(counties, abc.isel(draw=slice(700, None)), CODES), whole[700:])


def test_a_model_may_be_a_dataclass(abc):
    @dataclasses.dataclass
    class Model:
        count: int

        def __call__(self, county):
            counties(county, self.count)

    assert_array_equal(predicted(Model(3), abc, CODES[:3], site="mean"), draws(abc, "level"))
