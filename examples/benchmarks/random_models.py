"""Random models of two latents with modes, shelves, switches and heavy tails, against quadrature.

A kind is a likelihood of `a` and `b`, written for NumPy and for JAX, and a way to draw its numbers.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import softmax

import numpyro_yoaso as yo

QUIET = {"progress_bar": False}
# A thousand draws say little of what lies past these quantiles, however exact they are.
TAILS = 0.002, 0.998


class Kind(NamedTuple):
    """`numbers` has `a`'s prior `centre` and `spread`. `switches` gives each row a Bernoulli."""

    numbers: Callable
    rows: Callable  # the log likelihood of each
    switches: bool = False


def normal(residual, sd):
    return -((residual / sd) ** 2) / 2


def student(xp, residual, sd, freedom):
    return -(freedom + 1) / 2 * xp.log1p((residual / sd) ** 2 / freedom) - xp.log(sd)


def between(rng, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high)))


def usual(rng, y, sd=(0.1, 0.6), spread=(1, 4), **more):
    prior = {"centre": rng.normal(0, 0.7), "spread": between(rng, *spread)}
    return prior | {"y": np.atleast_1d(y), "sd": between(rng, *sd), "c": rng.uniform()} | more


def waves(rng):
    t = rng.uniform(0, rng.uniform(3, 12), 12)
    return usual(rng, rng.normal(np.sin(rng.normal(0, 2) * t), 0.3), (0.25, 0.6), (1.5, 3), t=t)


def steps(rng):
    t = np.linspace(-3, 3, 20)
    levels = rng.normal(0, 1, 3)[np.searchsorted(np.sort(rng.uniform(-2.5, 2.5, 2)), t)]
    return usual(rng, rng.normal(levels, 0.4), (0.3, 0.7), (1.5, 3), t=t)


def guessing(xp, a, b, d, _):
    chance = 0.25 + 0.74 / (1 + xp.exp(-xp.clip(a + b / 2, -40, 40)))
    return d["y"] * xp.log(chance) + (40 - d["y"]) * xp.log1p(-chance)


KINDS = {
    "Two roots": Kind(
        lambda rng: usual(rng, rng.uniform(0.5, 6)),
        lambda xp, a, b, d, _: normal(d["y"] - a * (a + d["c"]) - 0.3 * b, d["sd"]),
    ),
    "A product": Kind(
        lambda rng: usual(rng, rng.uniform(0.5, 4), (0.2, 0.8)),
        lambda xp, a, b, d, _: normal(d["y"] - a * (b + d["c"]), d["sd"]),
    ),
    "A frequency": Kind(
        waves, lambda xp, a, b, d, _: normal(d["y"] - xp.sin(a * d["t"]) - 0.3 * b, d["sd"])
    ),
    "A change point": Kind(
        steps, lambda xp, a, b, d, _: normal(d["y"] - b * xp.tanh(5 * (d["t"] - a)), d["sd"])
    ),
    "A guessing floor": Kind(lambda rng: usual(rng, rng.uniform(10, 26), spread=(3, 30)), guessing),
    "A switched effect": Kind(
        lambda rng: usual(rng, rng.uniform(0, 0.9), (0.08, 0.25), (3, 20)),
        lambda xp, a, b, d, on: normal(d["y"] - on * a - 0.05 * b, d["sd"]),
        switches=True,
    ),
    "A switch in each row": Kind(
        lambda rng: usual(rng, rng.normal(rng.choice(rng.normal(0, 2, 3), 6), 0.3), (0.3, 0.8)),
        lambda xp, a, b, d, on: normal(d["y"] - on * a - b, d["sd"]),
        switches=True,
    ),
    "Heavy-tailed rows": Kind(
        lambda rng: usual(rng, rng.normal(rng.choice(rng.normal(0, 4, 3), 6), 0.3), spread=(3, 10)),
        lambda xp, a, b, d, _: student(xp, d["y"] - a, d["sd"] * xp.exp(b / 2), 1 + 3 * d["c"]),
    ),
    "A prior in conflict": Kind(
        lambda rng: usual(rng, rng.uniform(2, 6), (0.05, 0.5), (0.7, 1.5)),
        lambda xp, a, b, d, _: student(xp, d["y"] - a - 0.1 * b, d["sd"], 1 + 3 * d["c"]),
    ),
    "A funnel": Kind(
        lambda rng: usual(rng, rng.normal(0, 2), (0.5, 3), (10, 30)),
        lambda xp, a, b, d, _: (
            normal(d["y"] - a, d["sd"]) + normal(a, xp.exp((0.5 + d["c"]) * b)) - (0.5 + d["c"]) * b
        ),
    ),
}


def model_of(kind):
    def model(d):
        a = numpyro.sample("a", dist.Normal(d["centre"], d["spread"]))
        b = numpyro.sample("b", dist.Normal())
        with numpyro.plate("rows", len(d["y"])):
            on = numpyro.sample("on", dist.Bernoulli(0.5)) if kind.switches else None
            numpyro.factor("y", kind.rows(jnp, a, b, d, on))

    return model


def marginals(kind, d):
    """The grid and the masses of `a`, then of `b`. The grid of `a` is finest near 0."""
    reach = np.arcsinh(100 * (abs(d["centre"]) + 8 * d["spread"]))
    a = np.sinh(np.linspace(-reach, reach, 4000)) / 100
    b = np.linspace(-7, 7, 200)
    given = np, a[:, None, None], b[:, None], d
    rows = (
        np.logaddexp(kind.rows(*given, 0), kind.rows(*given, 1))
        if kind.switches
        else kind.rows(*given, None)
    )
    prior = normal(a - d["centre"], d["spread"]) + np.log(np.gradient(a))
    masses = softmax(rows.sum(-1) + prior[:, None] + normal(b, 1))
    return (a, masses.sum(1)), (b, masses.sum(0))


def errors(draws, truth):
    """Of the mean in sds, and of the sd as a factor, with what lies past `TAILS` moved to them."""
    grid, masses = truth
    ends = np.interp(TAILS, masses.cumsum(), grid)
    grid, draws = grid.clip(*ends), draws.clip(*ends)
    sd = np.sqrt(masses @ (grid - masses @ grid) ** 2)
    return abs(draws.mean() - masses @ grid) / sd, max(draws.std() / sd, sd / draws.std())


def trials(name, seeds):
    """For each seed: `ok`, and the worse latent's errors in the export and in exact draws."""
    kind = KINDS[name]
    kernel = yo.YOASOVI(model_of(kind))
    for seed in seeds:
        d, key = kind.numbers(rng := np.random.default_rng(seed)), jax.random.key(seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", yo.ConvergenceWarning)
            data = yo.to_arviz(kernel, kernel.fit(key, d, **QUIET), d, rng_key=key, **QUIET)
        truths = marginals(kind, d)
        ours = [data.posterior[latent].values for latent in "ab"]
        exact = [rng.choice(grid, ours[0].size, p=masses) for grid, masses in truths]
        found = (np.max([*map(errors, each, truths, strict=True)], 0) for each in (ours, exact))
        yield bool(data.attrs["ok"]), *found
