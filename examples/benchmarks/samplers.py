"""The peers of the scoreboard. Each takes a model and its arguments from start to finish.

They return draws of the latents, and how many gradients they took.
"""

import functools

import blackjax
import jax
import numpy as np
import nutpie
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from numpyro.infer.util import initialize_model
from numpyro.optim import ClippedAdam
from nutpie.compiled_pyfunc import from_pyfunc

KEY = jax.random.key(0)
SVI_STEPS, PATHS = 20_000, 4


def numpyro_nuts(model, args, draws, method):
    mcmc = MCMC(
        NUTS(model),
        num_warmup=draws,
        num_samples=draws,
        num_chains=4,
        chain_method=method,
        progress_bar=False,
    )
    mcmc.run(KEY, *args, extra_fields=["num_steps"])
    return mcmc.get_samples(), mcmc.get_extra_fields()["num_steps"].sum()


def flattened(model, args):
    """NumPyro's start, the log density, and the map from rows of points to the latents."""
    info = initialize_model(KEY, model, model_args=args)
    start, unravel = ravel_pytree(info.param_info.z)
    constrain = jax.jit(jax.vmap(lambda z: info.postprocess_fn(unravel(z))))
    return start, lambda z: -info.potential_fn(unravel(z)), constrain


def nutpie_nuts(model, args, draws):
    start, log_density, constrain = flattened(model, args)
    both = jax.jit(jax.value_and_grad(log_density))

    def logp(z):
        value, grad = both(np.asarray(z, start.dtype))
        return float(value), np.asarray(grad, float)

    compiled = from_pyfunc(
        start.size,
        lambda: logp,
        lambda *seeds: lambda z: {"z": np.array(z)},
        [np.dtype(float)],
        [start.shape],
        ["z"],
    )
    data = nutpie.sample(compiled, draws=draws, chains=4, seed=1, progress_bar=False)
    points = data.posterior["z"].values.reshape(-1, start.size)
    return constrain(points), data.sample_stats["n_steps"].values.sum()


def pathfinder(model, args, draws):
    """The best of several paths by its ELBO."""
    start, log_density, constrain = flattened(model, args)

    @jax.jit
    def path(key):
        first, second, third = jax.random.split(key, 3)
        position = jax.random.uniform(first, start.shape, minval=-2, maxval=2)
        state, _ = blackjax.vi.pathfinder.approximate(
            second, log_density, position, 25, maxiter=200
        )
        return state.elbo, blackjax.vi.pathfinder.sample(third, state, draws)[0]

    paths = [path(key) for key in jax.random.split(KEY, PATHS)]
    return constrain(max(paths, key=lambda each: np.nan_to_num(each[0], nan=-np.inf))[1]), None


def stock_svi(family, model, args, draws):
    """Adam at a rate that falls from 0.05 to 0.0005."""
    guide, steps = family(model), SVI_STEPS * draws // 1000
    svi = SVI(model, guide, ClippedAdam(lambda i: 0.05 * 0.01 ** (i / steps)), Trace_ELBO())
    params = svi.run(KEY, steps, *args, progress_bar=False, stable_update=True).params
    return guide.sample_posterior(KEY, params, sample_shape=(draws,)), steps


PEERS = {
    "nutpie": nutpie_nuts,
    "Pathfinder": pathfinder,
    "AutoNormal": functools.partial(stock_svi, AutoNormal),
    "AutoMultivariateNormal": functools.partial(stock_svi, AutoMultivariateNormal),
}
