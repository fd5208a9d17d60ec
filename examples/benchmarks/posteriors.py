"""The benchmark posteriors, on data from posteriordb (stan-dev/posteriordb, BSD-3).

Covariates stay unscaled, as published, which is what makes these hard.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import plate, sample
from numpyro.distributions import constraints


class Posterior(NamedTuple):
    name: str
    model: Callable
    args: tuple


def flat(*shape, support=constraints.real):
    return dist.ImproperUniform(support, (), shape)


def regression(coefficients, noise):
    def model(X, y):
        beta = sample("beta", coefficients(X.shape[1]))
        sigma = sample("sigma", noise())
        with plate("rows", len(X)):
            sample("y", dist.Normal(X @ beta, sigma), obs=y)

    return model


def eight_schools(sigma, y):
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    with plate("schools", len(y)):
        theta = numpyro.deterministic("theta", mu + tau * sample("offset", dist.Normal()))
        sample("y", dist.Normal(theta, sigma), obs=y)


def radon(county, floor, num_counties, y):
    mean, slope = sample("mean", dist.Normal(0, 10)), sample("slope", dist.Normal(0, 10))
    spread, sigma = sample("spread", dist.HalfNormal(1)), sample("sigma", dist.HalfNormal(1))
    with plate("counties", num_counties):
        intercept = mean + spread * sample("offset", dist.Normal())
    with plate("homes", len(y)):
        sample("y", dist.Normal(intercept[county] + slope * floor, sigma), obs=y)


def wells(X, y):
    beta = sample("beta", flat(X.shape[1]))
    with plate("homes", len(y)):
        sample("y", dist.Bernoulli(logits=X @ beta), obs=y)


def gp_regr(x, y):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    sigma = sample("sigma", dist.HalfNormal(1))
    kernel = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    sample("y", dist.MultivariateNormal(0 * x, kernel + sigma * jnp.eye(len(x))), obs=y)


def garch(y):
    mu, alpha0 = sample("mu", flat()), sample("alpha0", flat(support=constraints.positive))
    alpha1, share = sample("alpha1", dist.Uniform()), sample("share", dist.Uniform())
    beta1 = numpyro.deterministic("beta1", share * (1 - alpha1))
    numpyro.factor("flat_in_beta1", jnp.log1p(-alpha1))

    def advance(variance, value):
        return alpha0 + alpha1 * (value - mu) ** 2 + beta1 * variance, variance

    _, variances = jax.lax.scan(advance, jnp.asarray(0.25), y)
    with plate("times", len(y)):
        sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def diamonds(X, y):
    b = sample("b", dist.Normal().expand([X.shape[1]]).to_event())
    intercept = sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    with plate("rows", len(y)):
        sample("y", dist.Normal(intercept + X @ b, sigma), obs=y)


def irt_2pl(y):
    s1, s2, s3 = (sample(name, dist.HalfCauchy(2)) for name in ("s1", "s2", "s3"))
    m = sample("m", dist.Normal(0, 5))
    items, people = plate("items", y.shape[0], dim=-2), plate("people", y.shape[1], dim=-1)
    with people:
        theta = sample("theta", dist.Normal(0, s1))
    with items:
        a, b = sample("a", dist.LogNormal(0, s2)), sample("b", dist.Normal(m, s3))
    with items, people:
        sample("y", dist.Bernoulli(logits=a * (theta - b)), obs=y)


def design(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def load(folder: Path) -> list[Posterior]:
    """The twelve posteriors, from a folder that holds `posteriordb/`."""
    folder = Path(folder) / "posteriordb"

    def read(name):
        return {
            k: np.array(v) for k, v in json.loads((folder / f"{name}.json").read_text()).items()
        }

    def wide(size):
        return dist.Normal(0, 10).expand([size]).to_event()

    all_flat = regression(flat, lambda: flat(support=constraints.positive))
    schools, homes, well, kids = map(read, ("eight_schools", "radon_mn", "wells_data", "kidiq"))
    bush, blr, ar, gp = map(read, ("mesquite", "sblrc", "arK", "gp_pois_regr"))
    gems, earn = read("diamonds"), read("earnings")
    sizes = ("diam1", "diam2", "canopy_height", "total_height", "density")
    lags = [ar["y"][5 - lag : -lag] for lag in range(1, 6)]
    return [
        Posterior("eight_schools", eight_schools, (schools["sigma"], schools["y"])),
        Posterior(
            "radon",
            radon,
            (homes["county_idx"] - 1, homes["floor_measure"], int(homes["J"]), homes["log_radon"]),
        ),
        Posterior(
            "wells",
            wells,
            (design(well["dist"] / 100, well["arsenic"], well["educ"] / 4), well["switched"]),
        ),
        Posterior(
            "kidiq",
            regression(flat, lambda: dist.HalfCauchy(2.5)),
            (
                design(kids["mom_hs"], kids["mom_iq"], kids["mom_hs"] * kids["mom_iq"]),
                kids["kid_score"],
            ),
        ),
        Posterior(
            "logmesquite",
            all_flat,
            (
                design(*(np.log(bush[size]) for size in sizes), bush["group"]),
                np.log(bush["weight"]),
            ),
        ),
        Posterior("sblrc", regression(wide, lambda: dist.HalfNormal(10)), (blr["X"], blr["y"])),
        Posterior(
            "arK", regression(wide, lambda: dist.HalfCauchy(2.5)), (design(*lags), ar["y"][5:])
        ),
        Posterior("gp_regr", gp_regr, (gp["x"].astype(float), gp["y"])),
        Posterior("garch", garch, (read("garch")["y"],)),
        Posterior("diamonds", diamonds, (gems["X"][:, 1:] - gems["X"][:, 1:].mean(0), gems["Y"])),
        Posterior("irt_2pl", irt_2pl, (read("irt_2pl")["y"],)),
        Posterior("earn_height", all_flat, (design(earn["height"]), earn["earn"])),
    ]


def simulated() -> list[Posterior]:
    """A stand-in that needs no data folder."""
    rng = np.random.default_rng(0)
    X = design(rng.normal(50, 10, 200))
    model = regression(flat, lambda: dist.HalfCauchy(2.5))
    return [Posterior("simulated", model, (X, X @ [20.0, 0.5] + rng.normal(0, 3, 200)))]
