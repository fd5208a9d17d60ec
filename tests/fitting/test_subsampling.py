"""`fit` on minibatches, against closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import numpyro_yoaso as yo
from numpyro_yoaso.svi import mapped as transported
from numpyro_yoaso.svi import plan
from numpyro_yoaso.svi.sweep import Plate, Sweep
from tests.fitting.cases import fit


def rows_of_a_sweep(size, batch, seed):
    sweep = Sweep((Plate("rows", size, batch),))
    seed = jnp.array([seed, 7], jnp.uint32)
    return np.array([sweep.rows(seed, jnp.int32(i))["rows"] for i in range(sweep.length)])


@pytest.mark.parametrize(("size", "batch"), [(12, 3), (40, 20), (14, 4), (9, 1)])
def test_a_sweep_repeats_no_row_and_leaves_out_less_than_a_batch(size, batch):
    for seed in range(3):
        rows = rows_of_a_sweep(size, batch, seed)
        assert len(np.unique(rows)) == rows.size > size - batch
        assert np.isin(rows, range(size)).all()


def test_a_sweep_leaves_out_every_row_equally_often():
    counts = sum(np.bincount(rows_of_a_sweep(7, 4, s).ravel(), minlength=7) for s in range(300))
    assert stats.binomtest(counts.min(), 300, 4 / 7).pvalue > 1e-3
    assert stats.binomtest(counts.max(), 300, 4 / 7).pvalue > 1e-3


@pytest.mark.usefixtures("optimized")
def test_a_covariance_from_small_minibatches_of_too_many_rows(monkeypatch):
    monkeypatch.setattr(transported, "MOST_VALUES_AT_ONCE", 0)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400_000, 8)) + rng.normal(size=(400_000, 1))
    y = X @ np.arange(8) + rng.normal(size=len(X))

    def regression(X, y):
        beta = numpyro.sample("beta", dist.Normal(0, 10).expand([8]).to_event())
        with numpyro.plate("rows", len(y), subsample_size=500):
            mean = numpyro.subsample(X, 1) @ beta
            numpyro.sample("y", dist.Normal(mean), obs=numpyro.subsample(y, 0))

    params = fit(yo.YOASOVI(regression), X, y).params
    precision = X.T @ X + np.eye(8) / 100
    error = params["auto_loc"] - np.linalg.solve(precision, X.T @ y)
    factor = np.asarray(params["auto_scale_tril"], float)
    ratios = np.linalg.eigvalsh(factor.T @ precision @ factor)
    assert (error @ precision @ error + np.sum(ratios - 1 - np.log(ratios))) / 2 < 0.1


@pytest.mark.parametrize("is_large", [False, True])
def test_subsampled_local_latents(is_large, monkeypatch):
    monkeypatch.setattr(plan, "MANY_PARAMETERS", 0 if is_large else 10**6)
    size = 1000
    y = np.random.default_rng(0).normal(20, 2**0.5, size)

    def local(y):
        mu = numpyro.sample("mu", dist.Normal(0, 100))
        with numpyro.plate("rows", size, subsample_size=size // 10):
            z = numpyro.sample("z", dist.Normal(mu, 1))
            numpyro.sample("y", dist.Normal(z, 1), obs=numpyro.subsample(y, 0))

    params = fit(yo.YOASOVI(local, AutoNormal(local)), y).params
    errors = (params["z_auto_loc"] - (y + y.mean()) / 2) / 0.5**0.5
    assert np.mean(errors**2 / 2 + np.log(params["z_auto_scale"] / 0.5**0.5) ** 2) < 0.002
