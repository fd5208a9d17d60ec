"""How far `diagnose(...).ok` can be trusted, on good fits and on spoiled ones."""

import jax
import numpy as np
from numpyro.infer.autoguide import AutoNormal

import numpyro_yoaso as yo
import random_models
from common import table
from scoring import RIGHT, WRONG, errors, flat_draws, load, within

QUIET = {"progress_bar": False}
CHEAP = "schools", "seeds", "sleepstudy", "gp_poisson", "epilepsy", "radon", "volatility"


def exported(kernel, result, args, **options):
    options |= {"log_likelihood": False, "posterior_predictive": False}
    return flat_draws(yo.to_arviz(kernel, result, *args, **options, **QUIET))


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


def report(setting):
    found = setting.map(verdicts, ["simulated"] if setting.quick else CHEAP)
    cases = {}
    for label, has_chains, *outcome in (row for rows in found for row in rows):
        cases.setdefault((label, "allowed" if has_chains else "off"), []).append(outcome)
    rows = [
        [
            *case,
            len(outcomes),
            sum(ok for ok, _ in outcomes),
            sum(bool(ok and np.greater(found, WRONG).any()) for ok, found in outcomes),
            sum(bool(not ok and within(found, RIGHT)) for ok, found in outcomes),
        ]
        for case, outcomes in cases.items()
    ]
    rows.append(["**All**", "", *map(int, np.sum([row[2:] for row in rows], 0))])
    return {"trust": table(["Fit", "Chains", "Reports", "ok", "False trust", "False alarm"], rows)}


def random_row(setting, name):
    found = [*random_models.trials(name, range(200, 201 if setting.quick else 250))]
    counts = [
        (
            1,
            ok,
            ok and not within(ours, WRONG),
            not ok and within(ours, RIGHT),
            not within(exact, WRONG),
        )
        for ok, ours, exact in found
    ]
    return [name, *map(int, np.sum(counts, 0))]


def on_random_models(setting):
    rows = setting.map(random_row, [*random_models.KINDS][: 2 if setting.quick else None])
    rows.append(["**All**", *map(int, np.sum([row[1:] for row in rows], 0))])
    header = ["Kind", "Models", "ok", "False trust", "False alarm", "Exact draws miss"]
    return {"random": table(header, rows)}
