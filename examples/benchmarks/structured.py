"""The default path from a new process, beside NUTS, and how far its verdict can be trusted."""

import json
import multiprocessing
import time

import arviz  # noqa: F401  (imported before any clock starts)
import jax
import matplotlib.pyplot as plt
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import MCMC, NUTS, init_to_feasible
from numpyro.infer.autoguide import AutoNormal

import numpyro_yoaso as yo
import structured_models
from common import table

QUIET = {"progress_bar": False}
REGRESSIONS = "kidiq", "arK", "sblrc"
# Vectorized chains wait for the longest path among them, which costs most on these.
SEQUENTIAL = "election", "volatility", "traffic", "lecturers"
CHEAP = "schools", "seeds", "sleepstudy", "gp_poisson", "epilepsy", "radon", "volatility"
NEAR, RIGHT, WRONG = (0.5, 1.5), (0.2, 1.2), (0.35, 1.35)


def load(setting, name):
    """A model, its arguments, and the reference's moments on the unconstrained scale."""
    if setting.quick or name in REGRESSIONS:
        _, model, args, _ = setting.posterior(name)
        return model, args, None
    reference = json.loads((setting.references / f"{name}.json").read_text())["sites"]
    return *structured_models.load(name, setting.data), reference


def errors(model, args, draws, reference):
    """The worst site's root mean square error of the mean, in sds, and of the sd, as a factor."""
    if reference is None:
        return np.nan, np.nan
    start = handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_feasible)
    trace, found = handlers.trace(start).get_trace(*args), []
    for name, site in reference.items():
        free = np.asarray(biject_to(trace[name]["fn"].support).inv(draws[name]), float)
        free = free.reshape(len(free), -1)
        both = (free.mean(0) - site["mean"]) / site["sd"], np.log(free.std(0) / site["sd"])
        found.append(np.nan_to_num(np.sqrt(np.mean(np.square(both), 1)), nan=np.inf))
    mean, spread = np.max(found, 0)
    return mean, np.exp(spread)


def within(found, limits):
    return found[0] <= limits[0] and found[1] <= limits[1]


def exported(kernel, result, args, **options):
    options |= {"log_likelihood": False, "posterior_predictive": False}
    posterior = yo.to_arviz(kernel, result, *args, **options, **QUIET).posterior
    return {name: v.values.reshape(-1, *v.shape[2:]) for name, v in posterior.data_vars.items()}


def ours(setting, name, seed):
    model, args, reference = load(setting, name)
    began, kernel = time.perf_counter(), yo.YOASOVI(model)
    result = kernel.fit(jax.random.key(seed), *args, **QUIET)
    fitted = time.perf_counter() - began
    report = yo.diagnose(kernel, result, *args, **QUIET)
    posterior = yo.to_arviz(kernel, result, *args, **QUIET).posterior
    seconds = time.perf_counter() - began
    draws = {n: v.values.reshape(-1, *v.shape[2:]) for n, v in posterior.data_vars.items()}
    own = exported(kernel, result, args, refine=False, num_samples=2000)
    return {
        "guide": errors(model, args, own, reference),
        "export": errors(model, args, draws, reference),
        "trusted": result.converged and report.ok,
        "gradients": (result.num_evaluations, report.num_gradients),
        "seconds": (fitted, seconds),
    }


def nuts(setting, name):
    model, args, reference = load(setting, name)
    began, draws = time.perf_counter(), 100 if setting.quick else 1000
    method = "sequential" if name in SEQUENTIAL else "vectorized"
    mcmc = MCMC(
        NUTS(model), num_warmup=draws, num_samples=draws, num_chains=4, chain_method=method, **QUIET
    )
    mcmc.run(jax.random.key(0), *args)
    found = jax.block_until_ready(mcmc.get_samples())
    return time.perf_counter() - began, errors(model, args, found, reference)


def in_a_new_process(setting, function, *args, limit=None):
    """Alone on the machine. None if it takes more than `limit` seconds."""
    if setting.quick:
        return function(setting, *args)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(ready)
        try:
            return pool.apply_async(function, (setting, *args)).get(limit)
        except multiprocessing.TimeoutError:
            return None


def ready():
    """Makes a worker import this module."""


def pair(found):
    return "-" if np.isnan(found[0]) else f"{found[0]:.2f}, {found[1]:.2f}"


def scoreboard(setting):
    names = ["simulated"] if setting.quick else [*structured_models.LOADERS, *REGRESSIONS]
    rows, points = [], []
    for name in names:
        seeds = range(1 if setting.quick or name in REGRESSIONS else 3)
        runs = [in_a_new_process(setting, ours, name, seed) for seed in seeds]
        guide, export = (np.max([run[key] for run in runs], 0) for key in ("guide", "export"))
        gradients, seconds = (
            np.median([r[key] for r in runs], 0) for key in ("gradients", "seconds")
        )
        limit = 12 * seconds[1]
        peer = in_a_new_process(setting, nuts, name, limit=limit)
        taken, theirs = peer or (limit, (np.nan, np.nan))
        over = "" if peer else "over "
        trusted = f"{sum(run['trusted'] for run in runs)} of {len(runs)}"
        times = [f"{seconds[0]:.1f}", f"{seconds[1]:.1f}", f"{over}{taken:.0f}"]
        rows.append(
            [name, pair(guide), pair(export), pair(theirs), trusted, *map(int, gradients), *times]
        )
        rows[-1].append(f"{over}{taken / seconds[1]:.1f}")
        points.append([[seconds[0], guide[0]], [seconds[1], export[0]], [taken, theirs[0]]])
        print(rows[-1], flush=True)
    plot(np.array(points), setting.out / "structured.png")
    header = ["Posterior", "Guide", "Export", "NUTS", "Converged and ok", "Fit's gradients"]
    header += ["Chains'", "Fit, s", "All, s", "NUTS, s", "Sooner by"]
    return {"structured": table(header, rows)}


def plot(points, path):
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    axes.plot(*points.T, color="lightgray", linewidth=0.7, zorder=0)
    labels = "our guide", "our export", "NumPyro's NUTS"
    for label, marker, each in zip(labels, "^os", points.swapaxes(0, 1), strict=True):
        axes.plot(*each.T, marker, label=label)
    axes.axhline(RIGHT[0], color="gray", linestyle="--")
    axes.set(xscale="log", yscale="log", xlim=(1, 500), ylim=(0.01, 20))
    axes.set(xlabel="seconds from a new process", ylabel="worst site's error of the mean, in sds")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def spoiled(result, shift, stretch):
    """With every location moved by `shift` of its sd, and every sd multiplied."""
    params = dict(result.params)
    for name in (name for name in result.params if name.endswith("auto_loc")):
        scale = name.replace("auto_loc", "auto_scale")
        scale = scale if scale in params else "auto_scale_tril"
        sds = np.linalg.norm(params[scale], axis=1) if "tril" in scale else params[scale]
        params[name], params[scale] = params[name] + shift * sds, params[scale] * stretch
    return result._replace(params=params)


def verdicts(setting, name):
    """Rows of a treatment, whether chains were allowed, `ok`, and the errors of the export."""
    model, args, reference = load(setting, name)
    kernel, plain, rows = yo.YOASOVI(model), yo.YOASOVI(model, AutoNormal(model)), []
    for seed in range(1 if setting.quick else 3):
        key = jax.random.key(10 + seed)
        result = kernel.fit(key, *args, **QUIET)
        fits = {
            "As fitted": (kernel, result),
            "Moved by 0.4 sd": (kernel, spoiled(result, 0.4, 1)),
            "Narrowed to 0.7": (kernel, spoiled(result, 0, 0.7)),
            "Widened by 1.5": (kernel, spoiled(result, 0, 1.5)),
            "Mean-field, 300 steps": (plain, plain.run(key, 300, *args, **QUIET)),
        }
        for label, fit in fits.items():
            for refine in False, (None if fit[0] is kernel else True):
                options = {"refine": refine, "rng_key": key}
                ok = yo.diagnose(*fit, *args, **options, **QUIET).ok
                found = errors(model, args, exported(*fit, args, **options), reference)
                rows.append((label, refine is not False, ok, found))
    print(f"measured {name}", flush=True)
    return rows


def trust(setting):
    found = setting.map(verdicts, ["simulated"] if setting.quick else CHEAP)
    cases = {}
    for label, has_chains, *outcome in (row for rows in found for row in rows):
        cases.setdefault((label, "allowed" if has_chains else "off"), []).append(outcome)
    rows = [
        [
            *case,
            len(outcomes),
            sum(ok for ok, _ in outcomes),
            sum(bool(ok and not within(found, WRONG)) for ok, found in outcomes),
            sum(bool(not ok and within(found, RIGHT)) for ok, found in outcomes),
        ]
        for case, outcomes in cases.items()
    ]
    rows.append(["**All**", "", *map(int, np.sum([row[2:] for row in rows], 0))])
    return {"trust": table(["Fit", "Chains", "Reports", "ok", "False trust", "False alarm"], rows)}
