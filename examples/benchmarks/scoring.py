"""Loads a structured posterior, and scores draws against its reference."""

import json

import jax.numpy as jnp
import numpy as np
from numpyro import handlers, validation_enabled
from numpyro.diagnostics import effective_sample_size
from numpyro.distributions import biject_to
from numpyro.infer import init_to_feasible

import applied_models
import structured_models

LOADERS = structured_models.LOADERS | applied_models.LOADERS
NEAR, RIGHT, WRONG = (0.5, 1.5), (0.2, 1.2), (0.35, 1.35)


def model_and_data(name, folder):
    model, args = LOADERS[name](folder)
    return model, tuple(jnp.asarray(np.asarray(a)) for a in args)


def load(setting, name):
    """A model, its arguments, and the reference's moments on the unconstrained scale."""
    if setting.quick:
        _, model, args = setting.posterior(name)
        return model, args, None
    reference = json.loads((setting.references / f"{name}.json").read_text())["sites"]
    return *model_and_data(name, setting.data), reference


def unconstrained(model, args, draws):
    """Each latent's draws on that scale, one in a row."""
    start = handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_feasible)
    found = {}
    with validation_enabled(False):  # Only the supports matter here.
        sites = handlers.trace(start).get_trace(*args)
    for name, site in sites.items():
        if site["type"] == "sample" and not site["is_observed"]:
            free = np.asarray(biject_to(site["fn"].support).inv(draws[name]), float)
            found[name] = free.reshape(len(free), -1)
    return found


@np.errstate(all="ignore")
def errors(model, args, draws, reference):
    """The worst site's root mean square error of the mean, in sds, and of the sd, as a factor."""
    if reference is None:
        return np.nan, np.nan
    found = []
    for name, free in unconstrained(model, args, draws).items():
        site = reference[name]
        both = (free.mean(0) - site["mean"]) / site["sd"], np.log(free.std(0) / site["sd"])
        found.append(np.nan_to_num(np.sqrt(np.mean(np.square(both), 1)), nan=np.inf))
    mean, spread = np.max(found, 0)
    return mean, np.exp(spread)


@np.errstate(all="ignore")
def least_ess(model, args, draws, num_chains):
    """Of any entry of the unconstrained latents. The draws hold one chain after another."""
    chains = (
        z.reshape(num_chains, -1, z.shape[1]) for z in unconstrained(model, args, draws).values()
    )
    return min(np.nan_to_num(effective_sample_size(z)).clip(1).min() for z in chains)


def within(found, limits):
    return found[0] <= limits[0] and found[1] <= limits[1]


def flat_draws(data):
    return {name: v.values.reshape(-1, *v.shape[2:]) for name, v in data.posterior.items()}
