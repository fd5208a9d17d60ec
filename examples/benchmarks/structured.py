"""The scoreboard: the default path from a new process, beside its peers."""

import functools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np

import numpyro_yoaso as yo
import samplers
import structured_models
from common import table
from scoring import NEAR, REGRESSIONS, RIGHT, errors, flat_draws, load, within

QUIET = {"progress_bar": False}
# Vectorized chains wait for the longest path among them, which costs most on these.
SEQUENTIAL = "election", "volatility", "traffic", "lecturers"
GUIDE, EXPORT, NUTS = "Our guide", "Our export", "NUTS"
NUTS_LIMIT, PEER_LIMIT = 12, 4  # times our seconds


class Score(NamedTuple):
    """The errors are NaN if there is no reference, or if the run was stopped at its limit."""

    seconds: float
    mean_error: float = np.nan
    sd_error: float = np.nan
    gradients: float = np.nan
    is_trusted: bool = False
    was_stopped: bool = False

    @property
    def errors(self):
        return self.mean_error, self.sd_error

    def __str__(self):
        if self.was_stopped:
            return f"over {self.seconds:.0f} s"
        parts = [f"{self.seconds:.{int(self.seconds < 10)}f} s"]
        if not np.isnan(self.mean_error):
            parts.append(", ".join(f"{e:.2f}" if e < 10 else f"{e:.2g}" for e in self.errors))
        if not np.isnan(self.gradients):
            parts.append(f"{self.gradients / 1000:,.{int(self.gradients < 1e4)}f}k")
        return "; ".join(parts)


def ours(setting, name, seed):
    model, args, reference = load(setting, name)
    began, kernel = time.perf_counter(), yo.YOASOVI(model)
    result = kernel.fit(jax.random.key(seed), *args, **QUIET)
    fitted = time.perf_counter() - began
    report = yo.diagnose(kernel, result, *args, **QUIET)
    data = yo.to_arviz(kernel, result, *args, **QUIET)
    seconds = time.perf_counter() - began
    own = kernel.guide.sample_posterior(jax.random.key(1), result.params, sample_shape=(2000,))
    guide, export = (errors(model, args, draws, reference) for draws in (own, flat_draws(data)))
    gradients = result.num_evaluations
    return (
        Score(fitted, *guide, gradients, result.converged),
        Score(seconds, *export, gradients + report.num_gradients, result.converged and report.ok),
    )


def peer(setting, name, method):
    model, args, reference = load(setting, name)
    began = time.perf_counter()
    draws, gradients = jax.block_until_ready(method(model, args, 100 if setting.quick else 1000))
    seconds = time.perf_counter() - began
    return Score(seconds, *errors(model, args, draws, reference), float(gradients or np.nan))


def over_seeds(scores):
    """The median cost, and the worst outcome."""
    median, worst = np.median(scores, 0).tolist(), np.max(scores, 0).tolist()
    return Score(median[0], *worst[1:3], median[3], all(s.is_trusted for s in scores))


def measure(setting, name):
    seeds = range(1 if setting.quick else 3)
    runs = [setting.alone(ours, name, seed) for seed in seeds]
    row = dict(zip((GUIDE, EXPORT), map(over_seeds, zip(*runs, strict=True)), strict=True))
    chains = "sequential" if name in SEQUENTIAL else "vectorized"

    def score(method, factor=PEER_LIMIT):
        limit = factor * row[EXPORT].seconds
        return setting.alone(peer, name, method, limit=limit) or Score(limit, was_stopped=True)

    row[NUTS] = score(functools.partial(samplers.numpyro_nuts, method=chains), NUTS_LIMIT)
    if name not in REGRESSIONS:
        with ThreadPoolExecutor(1 if setting.quick else setting.jobs) as pool:
            row |= zip(samplers.PEERS, pool.map(score, samplers.PEERS.values()), strict=True)
    print(name, *(f"{label}: {score}" for label, score in row.items()), sep=" | ", flush=True)
    return row


def lead(row):
    return row[NUTS].seconds / row[EXPORT].seconds


def report(setting):
    names = ["simulated"] if setting.quick else [*structured_models.LOADERS, *REGRESSIONS]
    rows = {}
    for name in names:
        rows[name] = measure(setting, name)
        (setting.out / "structured.json").write_text(json.dumps(rows))
    return tables(rows, setting.out)


def tables(rows, out):
    structured = [row for name, row in rows.items() if name not in REGRESSIONS]
    by_method = {label: [row[label] for row in structured] for label in structured[0]}
    plot(by_method, out / "structured.png")
    lines = [
        [name, *(str(row.get(label, "")) for label in by_method)] for name, row in rows.items()
    ]
    for line, row in zip(lines, rows.values(), strict=True):
        line[2] += "" if row[EXPORT].is_trusted else "; not `ok`"
        line.insert(4, f"{'over ' * row[NUTS].was_stopped}{lead(row):.1f}")
    header = ["Posterior", *by_method]
    header.insert(4, "Ours is sooner by")
    summary = [
        [
            label,
            *(sum(bool(within(s.errors, limits)) for s in scores) for limits in (NEAR, RIGHT)),
            sum(score.was_stopped for score in scores),
            np.median([score.seconds for score in scores]),
        ]
        for label, scores in by_method.items()
    ]
    median = np.median([*map(lead, structured)])
    return {
        "standings": table(["Method", "Near", "Right", "Stopped", "Median seconds"], summary)
        + f"\n\nIn the median, our export comes {median:.1f} times sooner than NUTS.",
        "structured": table(header, lines),
    }


def plot(by_method, path):
    figure, axes = plt.subplots(figsize=(8, 4.6), layout="constrained")
    for (label, scores), marker in zip(by_method.items(), "^osDx+1", strict=True):
        points = [(s.seconds, np.clip(s.mean_error, 0.01, 100)) for s in scores]
        axes.plot(*np.transpose(points), marker, label=label, alpha=0.85)
    axes.axhline(RIGHT[0], color="gray", linestyle="--", linewidth=0.8)
    axes.set(xscale="log", yscale="log", xlim=(1, 500), ylim=(0.008, 130))
    axes.set(xlabel="seconds from a new process", ylabel="worst site's error of the mean, in sds")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
