"""Fourteen hierarchical, time-series and spatial posteriors, written as their users write them.

Each loader takes a folder that holds `posteriordb/` and `rdatasets/`.
"""

import json

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import factor, plate, sample


def posteriordb(name, folder):
    raw = json.loads((folder / "posteriordb" / f"{name}.json").read_text())
    return {k: np.asarray(v) for k, v in raw.items()}


def table(name, folder):
    return pd.read_csv(folder / "rdatasets" / f"{name}.csv")


def codes(column):
    return pd.factorize(column, sort=True)[0]


def design(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns]).astype(float)


def coefficients(X, sd):
    return X @ sample("beta", dist.Normal(0, sd).expand([X.shape[1]]).to_event(1))


def centred(name, size, prior, loc=0.0):
    sd = sample(f"sd_{name}", prior)
    with plate(f"{name}s", size):
        return sample(name, dist.Normal(loc, sd))


def noncentred(name, size, prior):
    sd = sample(f"sd_{name}", prior)
    with plate(f"{name}s", size):
        return sd * sample(f"raw_{name}", dist.Normal())


def observe(fn, y):
    with plate("rows", len(y)):
        sample("y", fn, obs=y)


def schools(folder):
    def model(se, y):
        effect = centred("school", 8, dist.HalfCauchy(5), sample("mu", dist.Normal(0, 5)))
        observe(dist.Normal(effect, se), y)

    d = posteriordb("eight_schools", folder)
    return model, (d["sigma"] * 1.0, d["y"] * 1.0)


def seeds(folder):
    def model(X, total, y):
        logits = coefficients(X, 5) + centred("dish", 21, dist.HalfNormal(1))
        observe(dist.Binomial(total, logits=logits), y)

    d = posteriordb("seeds_data", folder)
    return model, (design(d["x1"], d["x2"], d["x1"] * d["x2"]), d["N"], d["n"])


def sleepstudy(folder):
    def model(subject, day, y):
        mean = sample("mean", dist.Normal(jnp.array([250.0, 0.0]), 100).to_event(1))
        sds = sample("sds", dist.HalfNormal(50).expand([2]).to_event(1))
        corr = sample("corr", dist.LKJCholesky(2, 2.0))
        with plate("subjects", 18):
            line = sample("line", dist.MultivariateNormal(mean, scale_tril=sds[:, None] * corr))
        sigma = sample("sigma", dist.HalfNormal(50))
        observe(dist.Normal(line[subject, 0] + line[subject, 1] * day, sigma), y)

    d = table("sleepstudy", folder)
    return model, (codes(d.Subject), d.Days * 1.0, d.Reaction)


def gp_poisson(folder):
    def model(x, y):
        rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
        cov = alpha**2 * (jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + 1e-4 * jnp.eye(11))
        raw = sample("raw", dist.Normal().expand([11]).to_event(1))
        observe(dist.Poisson(jnp.exp(jnp.linalg.cholesky(cov) @ raw)), y)

    d = posteriordb("gp_pois_regr", folder)
    return model, (d["x"] * 1.0, d["k"])


def mcycle(folder):
    def curve(name, basis, frequency, scale):
        sd = sample(f"sd_{name}", dist.HalfNormal(scale))
        length = sample(f"length_{name}", dist.LogNormal(-2.3, 0.5))
        raw = sample(f"raw_{name}", dist.Normal().expand([len(frequency)]).to_event(1))
        return basis @ (
            raw * sd * (2.5066 * length) ** 0.5 * jnp.exp(-((length * frequency) ** 2) / 4)
        )

    def model(basis, frequency, y):
        mean = sample("level", dist.Normal(0, 50)) + curve("mean", basis, frequency, 50)
        noise = sample("log_noise", dist.Normal(3, 1)) + curve(
            "noise", basis[:, :20], frequency[:20], 1
        )
        observe(dist.Normal(mean, jnp.exp(noise)), y)

    d = posteriordb("mcycle_gp", folder)
    return model, (d["Xgp_1"], d["slambda_1"][:, 0], d["Y"])


def election(folder):
    sizes = {"age": 4, "edu": 4, "age_edu": 16, "state": 51, "region_full": 5}

    def model(X, groups, y):
        effects = (
            centred(g, n, dist.HalfNormal(1))[groups[:, i]]
            for i, (g, n) in enumerate(sizes.items())
        )
        observe(dist.Bernoulli(logits=coefficients(X, 5) + sum(effects)), y)

    d = posteriordb("election88", folder)
    X = design(d["black"], d["female"], d["black"] * d["female"], d["v_prev_full"])
    return model, (X, np.column_stack([d[g] - 1 for g in sizes]), d["y"])


def horseshoe(folder):
    def model(X, y):
        tau = sample("tau", dist.HalfCauchy(0.1))
        with plate("features", X.shape[1]):
            beta = tau * sample("lam", dist.HalfCauchy(1)) * sample("raw", dist.Normal())
        observe(dist.Normal(X @ beta, sample("sigma", dist.HalfNormal(1))), y)

    from sklearn.datasets import load_diabetes
    from sklearn.preprocessing import PolynomialFeatures, scale

    X, y = load_diabetes(return_X_y=True)
    pairs = PolynomialFeatures(interaction_only=True, include_bias=False)
    return model, (scale(pairs.fit_transform(scale(X))), scale(y))


def irt(folder):
    def model(y):
        ability = centred("ability", y.shape[1], dist.HalfCauchy(2))
        slope = jnp.exp(centred("log_slope", y.shape[0], dist.HalfCauchy(2)))
        level = centred("level", y.shape[0], dist.HalfCauchy(2), sample("mu", dist.Normal(0, 5)))
        sample(
            "y",
            dist.Bernoulli(logits=slope[:, None] * (ability - level[:, None])).to_event(2),
            obs=y,
        )

    return model, (posteriordb("irt_2pl", folder)["y"],)


def epilepsy(folder):
    def model(X, patient, y):
        effects = noncentred("patient", 59, dist.HalfNormal(1))[patient]
        effects += noncentred("visit", len(y), dist.HalfNormal(1))
        observe(dist.Poisson(jnp.exp(coefficients(X, 5) + effects)), y)

    d = table("epil", folder)
    treated = d.trt != "placebo"
    return model, (design(d.lbase, treated, d.lbase * treated, d.lage, d.V4), codes(d.subject), d.y)


def radon(folder):
    def model(county, floor, y):
        a = centred("level", 386, dist.HalfNormal(1), sample("mu_level", dist.Normal(0, 10)))
        b = centred("slope", 386, dist.HalfNormal(1), sample("mu_slope", dist.Normal(0, 10)))
        observe(dist.Normal(a[county] + b[county] * floor, sample("sigma", dist.HalfNormal(1))), y)

    d = posteriordb("radon_all", folder)
    return model, (d["county_idx"] - 1, d["floor_measure"] * 1.0, d["log_radon"])


def immunization(folder):
    def model(X, mother, village, y):
        effects = noncentred("mother", 1595, dist.HalfNormal(2))[mother]
        effects += noncentred("village", 161, dist.HalfNormal(2))[village]
        observe(dist.Bernoulli(logits=coefficients(X, 5) + effects), y)

    d = table("guImmun", folder)
    X = design(d.kid2p == "Y", d.mom25p == "Y", d.rural == "Y", d.pcInd81)
    return model, (X, codes(d.mom), codes(d.comm), (d.immun == "Y") * 1)


def volatility(folder):
    def model(y):
        step = sample("step", dist.Exponential(50.0))
        log_sd = sample("log_sd", dist.GaussianRandomWalk(step, len(y)))
        observe(dist.StudentT(sample("nu", dist.Exponential(0.1)), 0.0, jnp.exp(log_sd)), y)

    return model, (table("SP500", folder).dat,)


def traffic(folder):
    def model(left, right, log_exposure, y):
        sd, share = sample("sd", dist.HalfNormal(1)), sample("share", dist.Beta(0.5, 0.5))
        with plate("tracts", len(y)):
            own = sample("own", dist.Normal())
            field = sample("field", dist.ImproperUniform(dist.constraints.real, (), ()))
        factor("neighbours", -0.5 * ((field[left] - field[right]) ** 2).sum())
        factor("centring", dist.Normal(0, 0.001 * len(y)).log_prob(field.sum()))
        effect = sd * (jnp.sqrt(1 - share) * own + jnp.sqrt(share / 0.7137) * field)
        observe(
            dist.Poisson(jnp.exp(log_exposure + sample("level", dist.Normal(0, 5)) + effect)), y
        )

    d = posteriordb("traffic_accident_nyc", folder)
    return model, (d["node1"] - 1, d["node2"] - 1, np.log(d["E"]), d["y"])


def lecturers(folder):
    sizes = {"student": 2972, "lecturer": 1128, "department": 14}

    def model(X, groups, y):
        effects = (
            centred(g, n, dist.HalfNormal(1))[groups[:, i]]
            for i, (g, n) in enumerate(sizes.items())
        )
        observe(
            dist.Normal(coefficients(X, 5) + sum(effects), sample("sigma", dist.HalfNormal(2))), y
        )

    d = table("InstEval", folder)
    return model, (
        design(d.service),
        np.column_stack([codes(d.s), codes(d.d), codes(d.dept)]),
        d.y * 1.0,
    )


LOADERS = {
    f.__name__: f
    for f in (
        schools,
        seeds,
        sleepstudy,
        gp_poisson,
        mcycle,
        election,
        horseshoe,
        irt,
        epilepsy,
        radon,
        immunization,
        volatility,
        traffic,
        lecturers,
    )
}
