"""Loads a structured posterior, and scores draws against its reference."""

import json

import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import init_to_feasible

import structured_models

REGRESSIONS = "kidiq", "arK", "sblrc"
NEAR, RIGHT, WRONG = (0.5, 1.5), (0.2, 1.2), (0.35, 1.35)


def load(setting, name):
    """A model, its arguments, and the reference's moments on the unconstrained scale."""
    if setting.quick or name in REGRESSIONS:
        _, model, args, _ = setting.posterior(name)
        return model, args, None
    reference = json.loads((setting.references / f"{name}.json").read_text())["sites"]
    return *structured_models.load(name, setting.data), reference


def unconstrained(model, args, draws):
    """Each latent's draws on that scale, one in a row."""
    start = handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_feasible)
    found = {}
    for name, site in handlers.trace(start).get_trace(*args).items():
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


def within(found, limits):
    return found[0] <= limits[0] and found[1] <= limits[1]


def flat_draws(data):
    return {name: v.values.reshape(-1, *v.shape[2:]) for name, v in data.posterior.items()}
