"""Time and peak memory on large problems, each in a process of its own."""

import resource

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import scipy.sparse as sp
from numpyro.infer.util import log_density
from scipy.sparse.linalg import cg
from scipy.special import expit, softmax

import numpyro_yoaso as yo
from common import fastest, table, timed

KEY = jax.random.key(0)
COLUMNS, PRIOR_SD = 100, 5.0


def logistic(X, y):
    beta = numpyro.sample("beta", dist.Normal().expand([X.shape[1]]).to_event())
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)


def mixture(X, K):
    mu = numpyro.sample("mu", dist.Normal(0, PRIOR_SD).expand([K, X.shape[1]]).to_event())
    with numpyro.plate("points", len(X)):
        z = numpyro.sample("z", dist.Categorical(jnp.ones(K) / K))
        numpyro.sample("x", dist.Normal(mu[z], 1).to_event(1), obs=X)


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def crossed(X, first, second, y, sizes):
    mean = X @ numpyro.sample("beta", dist.Normal(0, PRIOR_SD).expand([X.shape[1]]).to_event())
    for name, group, size in zip(("first", "second"), (first, second), sizes, strict=True):
        sd = numpyro.sample(f"sd_{name}", dist.HalfNormal(2))
        with numpyro.plate(f"{name}s", size):
            mean += numpyro.sample(name, dist.Normal(0, sd))[group]
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("sd", dist.HalfNormal(2))), obs=y)


# Each case gives a model, its arguments, and a function from draws to a site's draws with their
# exact mean and sd.


def logistic_case(rng, rows):
    X = rng.standard_normal((rows, COLUMNS), np.float32)
    y = rng.logistic(size=rows) < X @ rng.normal(0, 0.1, COLUMNS).astype(np.float32)

    def exact(draws):
        """Laplace's approximation, whose error is negligible with so many rows."""
        start = draws["beta"].mean(0)
        p = expit(X @ start)
        covariance = np.linalg.inv((X.T * (p * (1 - p))) @ X + np.eye(COLUMNS))
        mode = start + covariance @ (X.T @ (y - p) - start)
        return draws["beta"], mode, covariance.diagonal() ** 0.5

    return logistic, (X, y), exact


def mixture_case(rng, rows):
    centres = np.array([[-3.0, 0], [0, 4], [3, 0]])
    X = centres[rng.integers(3, size=rows)] + rng.normal(size=(rows, 2))

    def exact(draws):
        """The mode by EM, and the sds from the rows' scores."""
        mode = centres
        for _ in range(10):
            shares = softmax(-np.square(X[:, None] - mode).sum(-1) / 2, 1)
            mode = shares.T @ X / shares.sum(0)[:, None]
        scores = (shares[..., None] * (X[:, None] - mode)).reshape(rows, -1)
        found = draws["mu"][:, np.argsort(draws["mu"][0, :, 0])].reshape(-1, mode.size)
        return found, mode.ravel(), np.linalg.inv(scores.T @ scores).diagonal() ** 0.5

    return mixture, (X.astype(np.float32), 3), exact


def crossed_case(rng, rows):
    sizes = rows // 25, rows // 100
    groups = [rng.integers(size, size=rows) for size in sizes]
    traits, effects = ([rng.normal(size=g.max() + 1)[g] for g in groups] for _ in range(2))
    X = np.column_stack([np.ones(rows), rng.normal(size=rows), *traits])
    y = X @ [1, 0.5, -0.3, 0.2] + 0.7 * effects[0] + 0.4 * effects[1] + rng.normal(size=rows)

    def exact(draws):
        """The fixed effects given the scales, by conjugate gradients."""
        *sds, noise = (draws[name].mean() for name in ("sd_first", "sd_second", "sd"))
        ones = (sp.eye_array(size, format="csr")[g] for size, g in zip(sizes, groups, strict=True))
        Z = sp.hstack([sp.csr_array(X), *ones]) / noise
        precision = Z.T @ Z + sp.diags_array(np.repeat([PRIOR_SD, *sds], [4, *sizes]) ** -2.0)
        jacobi, sides = sp.diags_array(1 / precision.diagonal()), np.eye(4, Z.shape[1])
        columns = np.array([cg(precision, side, M=jacobi, rtol=1e-10)[0] for side in sides])
        return draws["beta"], columns @ (Z.T @ y) / noise, columns.diagonal() ** 0.5

    return crossed, (X, *groups, y, sizes), exact


CASES = {
    "logistic": logistic_case,
    "mixture": mixture_case,
    "crossed": crossed_case,
}


def gradient_seconds(X, y):
    gradient = jax.grad(lambda beta, *data: log_density(logistic, data, {}, beta)[0])
    inputs = jax.device_put(({"beta": np.zeros(COLUMNS)}, X, y))
    return fastest(jax.jit(gradient), *inputs, repeats=10)


def large_fit(setting, kind, rows):
    model, args, exact = CASES[kind](np.random.default_rng(0), rows)
    kernel = yo.YOASOVI(model)
    result, seconds = timed(kernel.fit, KEY, *args, progress_bar=False)
    report, checking = timed(yo.diagnose, kernel, result, *args, progress_bar=False)
    peak = peak_gib()

    def small_sites(key):
        draws = kernel.guide.sample_posterior(key, result.params)
        return {name: draw for name, draw in draws.items() if draw.size <= COLUMNS}

    draws = jax.jit(lambda keys: jax.lax.map(small_sites, keys))(jax.random.split(KEY, 2000))
    found, mean, sd = exact(jax.device_get(draws))
    errors = np.abs([(found.mean(0) - mean) / sd, np.log(found.std(0) / sd)]).max(1)
    gradients = seconds / gradient_seconds(*args) if model is logistic else None
    verdict = report.verdict if result.converged else "not converged"
    pair = f"{errors[0]:.2f}, {np.exp(errors[1]):.2f}"
    return [kind, rows, seconds, gradients, checking, verdict, pair, peak]


def tall(setting):
    sizes = (2000,) if setting.quick else (100_000, 1_000_000)
    header = ["Model", "Rows", "Fit, s", "In gradients", "Diagnose, s", "Verdict", "Error"]
    rows = [setting.alone(large_fit, kind, rows) for kind in CASES for rows in sizes]
    return {"tall": table([*header, "Peak GiB"], rows)}
