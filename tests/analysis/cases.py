"""Models with known answers, and results whose parameters are set by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.svi import SVIRunResult
from scipy import stats

from numpyro_yoaso.core.results import Result, Trace

KEY = jax.random.key(0)
Y = np.random.default_rng(0).normal(1.5, 1.0, 12)
POSTERIOR_SD = (len(Y) + 1 / 4) ** -0.5
POSTERIOR_MEAN = Y.sum() * POSTERIOR_SD**2
LOG_EVIDENCE = stats.multivariate_normal(np.zeros(len(Y)), np.eye(len(Y)) + 4).logpdf(Y)


def location_model(y=None):
    mu = numpyro.sample("mu", dist.Normal(0.0, 2.0))
    numpyro.deterministic("twice", 2 * mu)
    with numpyro.plate("row", 12 if y is None else len(y)):
        numpyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def location_guide(*args, **kwargs):
    loc, scale = numpyro.param("loc", POSTERIOR_MEAN), numpyro.param("scale", POSTERIOR_SD)
    numpyro.sample("mu", dist.Normal(loc, scale))


def fit_by_hand(model, guide, *args, params=None, loss=None, **static_kwargs):
    """A stock kernel, and a result with the guide's initial parameters or the given ones."""
    kernel = SVI(model, guide, numpyro.optim.SGD(0.1), loss or Trace_ELBO(), **static_kwargs)
    state = kernel.init(KEY, *args)
    given = {name: jnp.asarray(value, float) for name, value in (params or {}).items()}
    return kernel, SVIRunResult({**kernel.get_params(state), **given}, state, np.ones(50))


def with_trace(result, data_shapes, converged=True, status="converged", **fields):
    """The same fit as a `Result`: three steps in four are accepted."""
    count = len(result.losses)
    accepted = np.arange(count) % 4 > 0
    trace = Trace(
        accepted=accepted,
        acceptance=np.full(count, 0.75),
        step_size=1 / np.arange(1, count + 1),
        shrinkage=np.ones(count),
        skipped=~np.isfinite(result.losses),
    )
    return Result(*result, trace._replace(**fields), converged, status, None, data_shapes)


def draws(data, name, group="posterior"):
    """One variable of an export, with its chains end to end."""
    return data[group][name].values.reshape(-1, *data[group][name].shape[2:])
