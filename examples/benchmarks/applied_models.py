"""Seventeen posteriors from applied work that are not plain latent Gaussian models.

They are written as their users write them, and loaded as in `structured_models.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan

from structured_models import (
    centred,
    codes,
    coefficients,
    design,
    noncentred,
    observe,
    posteriordb,
    table,
)


def standard(x):
    x = np.asarray(x, float)
    return (x - np.nanmean(x, 0)) / np.nanstd(x, 0)


def vector(name, prior, *shape):
    return sample(name, prior.expand(shape).to_event(len(shape)))


def lynx(folder):
    """Predator and prey, by an adaptive solver that has no forward-mode derivative."""

    def change(z, t, rates):
        return jnp.stack([(rates[0] - rates[1] * z[1]) * z[0], (rates[3] * z[0] - rates[2]) * z[1]])

    def model(y):
        start = vector("start", dist.LogNormal(jnp.log(10), 1), 2)
        loc, scale = jnp.array([1, 0.05, 1, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])
        rates = sample("rates", dist.TruncatedNormal(loc, scale, low=0.0).to_event(1))
        z = odeint(
            change, start, jnp.arange(len(y), dtype=float), rates, rtol=1e-6, atol=1e-5, mxstep=1000
        )
        sample(
            "y",
            dist.LogNormal(jnp.log(z), vector("sigma", dist.LogNormal(-1, 1), 2)).to_event(2),
            obs=y,
        )

    d = posteriordb("hudson_lynx_hare", folder)
    return model, (np.vstack([d["y_init"], d["y"]]) * 1.0,)


def theophylline(folder):
    """A drug's absorption and clearance in twelve people."""

    def model(person, dose, hours, y):
        means = {"absorption": 0.5, "elimination": -2.5, "volume": -0.7}
        ka, ke, volume = (
            jnp.exp(
                sample(f"mu_{name}", dist.Normal(loc, 0.7))
                + noncentred(name, 12, dist.HalfNormal(0.5))
            )[person]
            for name, loc in means.items()
        )
        level = dose * ka / (volume * (ka - ke)) * (jnp.exp(-ke * hours) - jnp.exp(-ka * hours))
        noise = jnp.hypot(
            sample("added", dist.HalfNormal(1)), sample("relative", dist.HalfNormal(0.3)) * level
        )
        observe(dist.Normal(level, noise), y)

    d = table("Theoph", folder).query("Time > 0")
    return model, (codes(d.Subject), d.Dose, d.Time, d.conc)


def presidents(folder):
    """Gaussian processes for regions and states, which share a variance by a simplex."""

    def paths(name, count, sd_long, sd_short):
        gaps = (jnp.arange(11.0)[:, None] - jnp.arange(11.0)) ** 2
        long, short = (
            sample(f"long_{name}", dist.Weibull(8.0, 30.0)),
            sample(f"short_{name}", dist.Weibull(3.0, 30.0)),
        )
        cov = sd_long**2 * jnp.exp(-gaps / (2 * long**2)) + sd_short**2 * jnp.exp(
            -gaps / (2 * short**2)
        )
        return jnp.linalg.cholesky(cov + 1e-6 * jnp.eye(11)) @ vector(
            f"raw_path_{name}", dist.Normal(), 11, count
        )

    def model(region_of, state, year, y):
        sds = jnp.sqrt(
            17
            * sample("variance", dist.Gamma(3, 3))
            * sample("shares", dist.Dirichlet(2 * jnp.ones(17)))
        )
        region = region_of[state]
        mean = (
            sample("mu", dist.Normal(0.5, 0.5))
            + sds[0] * vector("raw_year", dist.Normal(), 11)[year]
        )
        mean += sds[1] * vector("raw_region", dist.Normal(), 10)[region]
        mean += (sds[2:12][region_of] * vector("raw_state", dist.Normal(), 50))[state]
        mean += (
            paths("region", 10, sds[12], sds[14])[year, region]
            + paths("state", 50, sds[13], sds[15])[year, state]
        )
        observe(dist.Normal(mean, sds[16]), y)

    d = posteriordb("state_wide_presidential_votes", folder)
    return model, (d["state_region_ind"] - 1, d["state_ind"] - 1, d["year_ind"] - 1, d["y"])


def drivers(folder):
    """A damped level and a drifting season, scanned over standard normal noise."""

    def model(X, y):
        drift, wobble = (
            sample("drift", dist.HalfNormal(0.1)),
            sample("wobble", dist.HalfNormal(0.02)),
        )
        damping, sigma = sample("damping", dist.Beta(8, 2)), sample("sigma", dist.HalfNormal(0.2))

        def month(state, row):
            level = damping * state[0] + drift * sample("level_shock", dist.Normal())
            season = wobble * sample("season_shock", dist.Normal()) - state[1].sum()
            sample("y", dist.Normal(row[0] + level + season, sigma), obs=row[1])
            return (level, jnp.append(state[1][1:], season)), None

        scan(month, (0.0, vector("season", dist.Normal(0, 0.2), 11)), (coefficients(X, 10), y))

    d = posteriordb("uk_drivers", folder)
    return model, (design(d["x"] - d["x"].mean(), d["w"]), d["y"])


def downloads(folder):
    """A trend whose changes of slope have a Laplace prior, and a season that multiplies it."""

    def model(t, changes, X, y):
        bends = jnp.maximum(t[:, None] - changes, 0) @ vector(
            "delta", dist.Laplace(0, 0.05), len(changes)
        )
        trend = sample("offset", dist.Normal(0, 5)) + sample("slope", dist.Normal(0, 5)) * t + bends
        observe(
            dist.Normal(trend * (1 + coefficients(X, 10)), sample("sigma", dist.HalfNormal(0.5))), y
        )

    d = posteriordb("rstan_downloads", folder)
    return model, (d["t"], d["t_change"], d["X"], d["y"])


def ovarian(folder):
    """A regularized horseshoe on far more genes than patients."""

    def model(X, y):
        tau, slab = (
            sample("tau", dist.HalfCauchy(0.005)),
            4 * sample("slab", dist.InverseGamma(10, 10)),
        )
        with plate("genes", X.shape[1]):
            scale = tau * sample("lam", dist.HalfCauchy(1))
            beta = scale / jnp.sqrt(1 + scale**2 / slab) * sample("raw", dist.Normal())
        observe(dist.Bernoulli(logits=sample("level", dist.Normal(0, 5)) + X @ beta), y)

    d = posteriordb("ovarian", folder)
    return model, (standard(d["x"][:, -400:]), d["y"])


def attitudes(folder):
    """Graded responses: ordered cut points and a positive slope for each of seven items."""

    def model(item, person, y):
        with plate("items", 7):
            slope = sample("slope", dist.LogNormal(0, 0.7))
            steps = dist.Normal(0, 3).expand([3]).to_event(1)
            cuts = sample(
                "cuts", dist.TransformedDistribution(steps, dist.transforms.OrderedTransform())
            )
        with plate("people", 392):
            attitude = sample("attitude", dist.Normal())
        observe(dist.OrderedLogistic(slope[item] * attitude[person], cuts[item]), y)

    d = posteriordb("science_irt", folder)
    return model, (d["ii"] - 1, d["jj"] - 1, d["y"] - d["y"].min())


def butterflies(folder):
    """Occupancy and detection of species, some never seen, with presence summed out by hand."""

    def model(seen):
        share = sample("share", dist.Beta(2, 2))
        tril = vector("sds", dist.HalfCauchy(2.5), 2)[:, None] * sample(
            "corr", dist.LKJCholesky(2, 2.0)
        )
        with plate("species", len(seen)):
            logits = sample("logits", dist.MultivariateNormal(jnp.zeros(2), scale_tril=tril))
        occupancy, detection = (logits + vector("mean", dist.Cauchy(0, 2.5), 2)).T[..., None]
        there = jax.nn.log_sigmoid(occupancy) + dist.Binomial(18, logits=detection).log_prob(seen)
        sites = jnp.where(
            seen > 0, there, jnp.logaddexp(there, jax.nn.log_sigmoid(-occupancy))
        ).sum(1) + jnp.log(share)
        factor(
            "y", jnp.where(seen.sum(1) > 0, sites, jnp.logaddexp(sites, jnp.log1p(-share))).sum()
        )

    return model, (np.vstack([posteriordb("butterfly", folder)["X"], np.zeros((22, 20), int)]),)


def personality(folder):
    """Confirmatory factor analysis: 25 loadings and 25 noise scales, on five correlated traits."""

    def model(trait, y):
        corr = sample("corr", dist.LKJCholesky(5, 2.0))
        with plate("questions", 25):
            loading, noise = (
                sample("loading", dist.HalfNormal(1)),
                sample("noise", dist.HalfNormal(1)),
            )
        with plate("people", len(y)):
            scores = sample("scores", dist.MultivariateNormal(jnp.zeros(5), scale_tril=corr))
            sample("y", dist.Normal(loading * scores[:, trait], noise).to_event(1), obs=y)

    d = table("bfi", folder)
    signs = [-1 if name in ("A1", "C4", "C5", "E1", "E2", "O2", "O5") else 1 for name in d.columns]
    return model, (np.arange(25) // 5, standard(d) * signs)


def airline(folder):
    """Holt-Winters smoothing: few latents, and a long scan."""

    def model(y):
        rates, sigma = vector("rates", dist.Beta(2, 2), 3), sample("sigma", dist.HalfNormal(0.1))

        def month(state, value):
            level, trend, season = state
            error = (
                sample("y", dist.Normal(level + trend + season[0], sigma), obs=value)
                - level
                - trend
                - season[0]
            )
            renewed = jnp.append(season[1:], season[0] + rates[2] * (1 - rates[0]) * error)
            return (
                level + trend + rates[0] * error,
                trend + rates[0] * rates[1] * error,
                renewed,
            ), None

        start = sample("level", dist.Normal(5, 1)), sample("trend", dist.Normal(0, 0.1))
        scan(month, (*start, vector("season", dist.Normal(0, 0.3), 12)), y)

    return model, (np.log(table("AirPassengers", folder).value),)


def economy(folder):
    """A vector autoregression of six series, with a full covariance and heavy tails."""

    def model(lags, y):
        shrink = vector("shrink", dist.HalfNormal(0.3), 2)
        weights = sample(
            "weights", dist.Normal(0, jnp.repeat(shrink, 6)[:, None] * jnp.ones(6)).to_event(2)
        )
        tril = vector("sds", dist.HalfNormal(1), 6)[:, None] * sample(
            "corr", dist.LKJCholesky(6, 2.0)
        )
        mean = vector("level", dist.Normal(), 6) + lags @ weights
        observe(dist.MultivariateStudentT(2 + sample("nu", dist.Gamma(2, 0.2)), mean, tril), y)

    y = standard(
        np.diff(
            np.log(
                table("USMacroG", folder)[
                    ["gdp", "consumption", "invest", "government", "cpi", "m1"]
                ]
            ),
            axis=0,
        )
    )
    return model, (np.hstack([y[1:-1], y[:-2]]), y[2:])


def marketing(folder):
    """A media mix: carry-over and saturation of four channels, in eight simulated regions."""

    def response(spend, decay, half, steep):
        weights = decay ** jnp.arange(8)[:, None]
        stock = sum(w * jnp.roll(spend, lag, 0) for lag, w in enumerate(weights)) / weights.sum(0)
        return 1 / (1 + (half / (stock + 1e-3)) ** steep)

    def model(spend, y):
        with plate("channels", 4):
            shape = (
                sample("decay", dist.Beta(2, 2)),
                sample("half", dist.Gamma(4, 4)),
                sample("steep", dist.Gamma(6, 4)),
            )
            typical, spread = (
                sample("typical", dist.Normal(-1, 1)),
                sample("spread", dist.HalfNormal(0.5)),
            )
            with plate("regions", 8):
                effect = sample("effect", dist.LogNormal(typical, spread))
        mean = centred("base", 8, dist.HalfNormal(1), sample("mu", dist.Normal(0, 2))) + (
            effect * response(spend, *shape)
        ).sum(-1)
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(1))).to_event(2), obs=y)

    rng = np.random.default_rng(0)
    spend = rng.gamma(1.0, 1.5, (104, 8, 4)) * (rng.random((104, 1, 4)) < 0.7)
    shape = np.array([[0.2, 0.4, 0.6, 0.7], [0.8, 1.2, 0.6, 1.5], [1.2, 2.0, 1.5, 1.0]])
    sales = (
        rng.lognormal([-0.3, -0.7, -1.0, -2.0], 0.3, (8, 4)) * np.asarray(response(spend, *shape))
    ).sum(-1)
    return model, (spend, rng.normal(1, 0.4, 8) + sales + rng.normal(0, 0.2, (104, 8)))


def football(folder):
    """Attack and defence that sum to zero, and drift over ten seasons."""

    def strength(name, teams):
        start = sample(
            name, dist.ZeroSumNormal(sample(f"sd_{name}", dist.HalfNormal(0.5)), (teams,))
        )
        with plate(f"seasons_{name}", 10):
            steps = sample(f"steps_{name}", dist.ZeroSumNormal(1.0, (teams,)))
        return start + sample(f"drift_{name}", dist.HalfNormal(0.2)) * steps.cumsum(0)

    def model(season, home, away, goals):
        attack, defence = strength("attack", teams), strength("defence", teams)
        edge = jnp.stack(
            [
                attack[season, home] - defence[season, away],
                attack[season, away] - defence[season, home],
            ],
            1,
        )
        observe(dist.Poisson(jnp.exp(vector("level", dist.Normal(), 2) + edge)).to_event(1), goals)

    d = table("Bundesliga", folder)
    sides = codes(np.concatenate([d.HomeTeam, d.AwayTeam]))
    teams = int(sides.max()) + 1
    return model, (codes(d.Year), *sides.reshape(2, -1), d[["HomeGoals", "AwayGoals"]])


def chicks(folder):
    """Heavy-tailed growth curves, and a noise scale for each of fifty chicks."""

    def model(chick, day, y):
        means, sds = vector("means", dist.Normal(0, 3), 3), vector("sds", dist.HalfNormal(0.5), 3)
        typical, shape = (
            sample("typical", dist.HalfNormal(0.2)),
            sample("shape", dist.Gamma(3, 0.5)),
        )
        with plate("chicks", 50):
            curve = sample("curve", dist.StudentT(4, means, sds).to_event(1))[chick]
            noise = sample("noise", dist.Gamma(shape, shape / typical))[chick]
        observe(dist.Normal(curve[:, 0] + curve[:, 1] * day + curve[:, 2] * day**2, noise), y)

    d = table("ChickWeight", folder)
    return model, (codes(d.Chick), d.Time / 10 - 1, np.log(d.weight))


def ozone(folder):
    """A gamma regression with missing outcomes and covariates, which are imputed."""

    def model(X, sun, y):
        level, spread = sample("sun_level", dist.Normal()), sample("sun_spread", dist.HalfNormal(2))
        sun = sun.at[no_sun].set(vector("sun_missing", dist.Normal(level, spread), len(no_sun)))
        sample(
            "sun", dist.Normal(level, spread).expand([len(has_sun)]).to_event(1), obs=sun[has_sun]
        )
        mean = jnp.exp(coefficients(X, 5) + sample("sun_slope", dist.Normal()) * sun)
        shape = sample("shape", dist.Gamma(2, 0.2))
        sample("y_missing", dist.Gamma(shape, shape / mean[no_y]).to_event(1))
        sample("y", dist.Gamma(shape, shape / mean[has_y]).to_event(1), obs=y[has_y])

    d = table("airquality", folder)
    no_sun, has_sun, no_y, has_y = (
        np.flatnonzero(c.isna() == gone) for c in (d["Solar.R"], d.Ozone) for gone in (True, False)
    )
    return model, (
        design(standard(d.Wind), standard(d.Temp)),
        np.nan_to_num(standard(d["Solar.R"])),
        d.Ozone.fillna(1),
    )


def quakes(folder):
    """An exact Gaussian process on 250 points: five latents, and a costly density."""

    def model(place, y):
        scaled = place / vector("length", dist.InverseGamma(4, 3), 2)
        distance = jnp.sqrt(3 * ((scaled[:, None] - scaled) ** 2).sum(-1) + 1e-9)
        cov = sample("sd", dist.HalfNormal(2)) ** 2 * (1 + distance) * jnp.exp(-distance)
        cov += sample("sigma", dist.LogNormal(-1, 1)) ** 2 * jnp.eye(len(y))
        sample(
            "y",
            dist.MultivariateNormal(sample("level", dist.Normal()) * jnp.ones(len(y)), cov),
            obs=y,
        )

    d = table("quakes", folder)[:250]
    return model, (standard(d[["lat", "long"]]), standard(d.depth))


def retail(folder):
    """Thirty simulated series of counts. Each has a level that walks at its own pace."""

    def model(y):
        typical, spread = (
            sample("typical", dist.Normal(-2, 1)),
            sample("spread", dist.HalfNormal(0.5)),
        )
        with plate("series", 30):
            pace, start = (
                sample("pace", dist.LogNormal(typical, spread)),
                sample("start", dist.Normal(3, 1)),
            )

        def week(previous, _):
            with plate("series", 30):
                level = sample("level", dist.Normal(previous, pace))
            return level, level

        mean = jnp.exp(scan(week, start, None, length=len(y))[1])
        sample(
            "y",
            dist.NegativeBinomial2(mean, sample("dispersion", dist.Gamma(2, 0.1))).to_event(2),
            obs=y,
        )

    rng = np.random.default_rng(0)
    level = rng.normal(3, 1, 30) + rng.normal(0, rng.lognormal(-2.3, 0.5, 30), (52, 30)).cumsum(0)
    return model, (rng.negative_binomial(20, 20 / (20 + np.exp(level))),)


LOADERS = {
    f.__name__: f
    for f in (
        lynx,
        theophylline,
        presidents,
        drivers,
        downloads,
        ovarian,
        attitudes,
        butterflies,
        personality,
        airline,
        economy,
        marketing,
        football,
        chicks,
        ozone,
        quakes,
        retail,
    )
}
