import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import numpyro_yoaso as yo
from numpyro_yoaso.core import keys
from tests.cases import Y, assert_fitted, assert_posterior, guide, model

SEEDS = keys.seed_of(jax.random.split(jax.random.key(0), 2000))


def sets(sequence, count, draw, seeds=SEEDS):
    each = jax.vmap(lambda seed: jax.vmap(draw)(keys.point_keys(seed, sequence, count)))
    return np.asarray(jax.jit(each)(seeds))


@pytest.mark.parametrize(
    ("sequence", "count"),
    [("iid", 5), ("mirrored", 8), ("sobol", 16), ("sobol", 300), ("halton", 11)],
)
def test_each_point_is_uniform_and_requests_are_uncorrelated(sequence, count):
    def draw(key):
        first, second = jax.random.split(key)
        return jnp.append(jax.random.uniform(first, (3,)), jax.random.uniform(second))

    points = sets(sequence, count, draw)
    assert 0 < points.min() <= points.max() < 1
    for coordinate in points[:, -1].T:
        assert stats.kstest(coordinate, "uniform").pvalue > 1e-3
    assert np.abs(np.corrcoef(points[:, 1].T) - np.eye(4)).max() < 0.08
    product = ((points[..., 0] - 0.5) * (points[..., 3] - 0.5)).mean(1)
    assert product.var() * count * 144 < (2.3 if sequence == "mirrored" else 1.25)


def test_sobol_points_form_a_net_in_any_dimension():
    points = sets("sobol", 16, lambda key: jax.random.uniform(key, (21_210,)), SEEDS[:2])
    assert (np.sort((16 * points).astype(int), 1) == np.arange(16)[:, None]).all()
    cells = (4 * points[..., :2]).astype(int) @ [4, 1]
    assert (np.sort(cells, 1) == np.arange(16)).all()


def test_halton_points_fill_their_strata():
    points = sets("halton", 30, lambda key: jax.random.uniform(key, (3,)), SEEDS[:20])
    cells = (points * [2, 3, 5]).astype(int) @ [15, 5, 1]
    assert (np.sort(cells, 1) == np.arange(30)).all()


def test_any_sampler_accepts_a_point_key():
    def program():
        gamma = numpyro.sample("gamma", dist.Gamma(0.5, 1))
        own = jax.random.poisson(numpyro.prng_key(), 2.0)
        _, counts = scan(lambda c, _: (c, numpyro.sample("count", dist.Poisson(3.0))), 0, None, 2)
        wide = numpyro.sample("wide", dist.DiscreteUniform(0, 1999))
        return jnp.stack([gamma, own, counts.mean(), wide / 1000])

    seeded = keys.accept_point_keys(program)
    draws = sets("sobol", 8, lambda key: numpyro.handlers.seed(seeded, key)(), SEEDS[:500])
    np.testing.assert_allclose(draws.mean((0, 1)), [0.5, 2, 3, 1], rtol=0.04)


def test_minibatches_are_fair_distinct_and_shared_by_a_mirrored_pair():
    def rows():
        with numpyro.plate("rows", 11, subsample_size=4) as indices:
            return indices

    batches = sets(
        "mirrored", 8, lambda key: numpyro.handlers.seed(keys.accept_point_keys(rows), key)()
    )
    np.testing.assert_array_equal(batches[:, 0], batches[:, 1])
    assert (np.diff(np.sort(batches), axis=-1) > 0).all()
    assert stats.chisquare(np.bincount(batches[:, ::2].ravel())).pvalue > 1e-3


IMPLEMENTATIONS = ["threefry2x32", "rbg", "unsafe_rbg", "philox2x32", "threefry4x32"]
each_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


@each_implementation
def test_any_kind_of_key_advances_through_uniform_points(implementation):
    def step(key, number):
        point = keys.point_key(keys.seed_of(key), 0, "iid")
        return keys.advance(key, number), jax.random.uniform(point)

    _, draws = jax.lax.scan(step, jax.random.key(0, impl=implementation), jnp.arange(4000))
    assert stats.kstest(draws, "uniform").pvalue > 1e-3
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.06


@each_implementation
def test_every_word_of_a_key_counts(implementation):
    width = jax.random.key_data(jax.random.key(0, impl=implementation)).size
    words = jnp.eye(width + 1, width, dtype=jnp.uint32)
    seeds = keys.seed_of(jax.random.wrap_key_data(words, impl=implementation))
    assert len(np.unique(seeds, axis=0)) == width + 1


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[1:])
@pytest.mark.parametrize("is_default", [False, True])
def test_any_kind_of_key_fits(implementation, is_default):
    with jax.default_prng_impl(implementation if is_default else "threefry2x32"):
        key = jax.random.key(1, impl=implementation)
        assert_fitted(yo.QMCSVI(model, guide).fit(key, Y, progress_bar=False).params)
        kernel = yo.YOASOVI(model)
        result = kernel.fit(key, Y, progress_bar=False)
        data = yo.to_arviz(kernel, result, Y, refine=True, rng_key=key, progress_bar=False)
        draws = data.posterior["mu"].values.reshape(-1, 2)
        assert_posterior(draws.mean(0), draws.std(0))
