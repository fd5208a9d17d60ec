"""The peers of the scoreboard. Each takes a model and its arguments from start to finish.

They return draws of the latents, one chain after another, and the number of chains.
"""

import functools

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import nutpie
import optax
from blackjax.adaptation.base import get_filter_adapt_info_fn
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from numpyro.infer.util import initialize_model
from numpyro.optim import ClippedAdam
from nutpie.compiled_pyfunc import from_pyfunc

KEY = jax.random.key(0)
SVI_STEPS, PATHS, MANY_CHAINS = 20_000, 4, 16


def numpyro_nuts(model, args, draws, method):
    mcmc = MCMC(
        NUTS(model),
        num_warmup=draws,
        num_samples=draws,
        num_chains=4,
        chain_method=method,
        progress_bar=False,
    )
    mcmc.run(KEY, *args)
    return mcmc.get_samples(), 4


def flattened(model, args):
    """NumPyro's start, the log density, and the map from rows of points to the latents."""
    info = initialize_model(KEY, model, model_args=args)
    start, unravel = ravel_pytree(info.param_info.z)
    constrain = jax.jit(jax.vmap(lambda z: info.postprocess_fn(unravel(z))))
    return start, lambda z: -info.potential_fn(unravel(z)), constrain


def chees(model, args, draws):
    """ChEES-HMC with a learned diagonal mass. Its chains start near where Adam leads them."""
    start, log_density, constrain = flattened(model, args)
    adam = optax.chain(optax.zero_nans(), optax.adam(0.05))
    warm_up = blackjax.chees_adaptation(
        log_density,
        MANY_CHAINS,
        max_leapfrog_steps=256,
        mass_matrix_estimation="diagonal",
        adaptation_info_fn=get_filter_adapt_info_fn(),
    )

    def climb(carry, _):
        step, state = adam.update(-jax.vmap(jax.grad(log_density))(carry[0]), carry[1])
        return (carry[0] + step, state), None

    @jax.jit
    def run(key):
        first, second, third = jax.random.split(key, 3)
        points = jax.random.uniform(first, (MANY_CHAINS, start.size), minval=-1, maxval=1)
        points = jax.lax.scan(climb, (points, adam.init(points)), length=100)[0][0]
        optim = optax.adam(0.05, b1=0, b2=0.95)
        (states, tuned), _ = warm_up.run(second, points, 0.01, optim, draws // 2)
        step = jax.vmap(blackjax.dhmc(log_density, **tuned).step)

        def advance(states, keys):
            states, _ = step(keys, states)
            return states, states.position

        return jax.lax.scan(advance, states, jax.random.split(third, (draws // 4, MANY_CHAINS)))[1]

    return constrain(jnp.concatenate(run(KEY).swapaxes(0, 1))), MANY_CHAINS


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
    return constrain(points), 4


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
    return constrain(max(paths, key=lambda each: np.nan_to_num(each[0], nan=-np.inf))[1]), 1


def stock_svi(family, model, args, draws):
    """Adam at a rate that falls from 0.05 to 0.0005."""
    guide, steps = family(model), SVI_STEPS * draws // 1000
    svi = SVI(model, guide, ClippedAdam(lambda i: 0.05 * 0.01 ** (i / steps)), Trace_ELBO())
    params = svi.run(KEY, steps, *args, progress_bar=False, stable_update=True).params
    return guide.sample_posterior(KEY, params, sample_shape=(draws,)), 1


OTHERS = {
    "nutpie": nutpie_nuts,
    "Pathfinder": pathfinder,
    "AutoNormal": functools.partial(stock_svi, AutoNormal),
    "AutoMultivariateNormal": functools.partial(stock_svi, AutoMultivariateNormal),
}
