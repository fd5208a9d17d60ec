"""The scoreboard: the default path from a new process, beside its peers."""

import functools
import json
import time
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np

import numpyro_yoaso as yo
import samplers
from common import table
from scoring import LOADERS, NEAR, RIGHT, errors, flat_draws, least_ess, load, within

QUIET = {"progress_bar": False}
GUIDE, EXPORT, NUTS, CHEES = "Our guide", "Our export", "NUTS", "ChEES"
NUTS_LIMIT, PEER_LIMIT = 32, 8  # times our seconds
LEAST_LIMIT = 30  # seconds


class Score(NamedTuple):
    """The errors are NaN if there is no reference, or if the run was stopped at its limit."""

    seconds: float
    mean_error: float = np.nan
    sd_error: float = np.nan
    ess: float = np.nan
    is_trusted: bool = True
    was_stopped: bool = False

    @property
    def errors(self):
        return self.mean_error, self.sd_error

    def __str__(self):
        if self.was_stopped:
            return f"over {self.seconds:.0f}"
        pair = ", ".join(f"{e:.2f}" if e < 10 else f"{e:.2g}" for e in self.errors)
        notes = [f"{self.seconds:.{int(self.seconds < 10)}f}"]
        notes += [f"({pair})"] * (not within(self.errors, RIGHT))
        return " ".join(notes + ["not `ok`"] * (not self.is_trusted))


def ours(setting, name, seed):
    model, args, reference = load(setting, name)
    began, kernel = time.perf_counter(), yo.YOASOVI(model)
    result = kernel.fit(jax.random.key(seed), *args, **QUIET)
    fitted = time.perf_counter() - began
    report = yo.diagnose(kernel, result, *args, **QUIET)
    data = yo.to_arviz(kernel, result, *args, **QUIET)
    seconds, draws = time.perf_counter() - began, flat_draws(data)
    own = kernel.guide.sample_posterior(jax.random.key(1), result.params, sample_shape=(2000,))
    ess = least_ess(model, args, draws, data.posterior.sizes["chain"])
    return (
        Score(fitted, *errors(model, args, own, reference)),
        Score(seconds, *errors(model, args, draws, reference), ess, report.ok),
    )


def peer(setting, name, method):
    model, args, reference = load(setting, name)
    began = time.perf_counter()
    draws, num_chains = jax.block_until_ready(method(model, args, 100 if setting.quick else 1000))
    seconds, ess = time.perf_counter() - began, least_ess(model, args, draws, num_chains)
    return Score(seconds, *errors(model, args, draws, reference), ess)


def timed_peer(setting, name, method, limit):
    return setting.alone(peer, name, method, limit=limit) or Score(limit, was_stopped=True)


def over_seeds(scores):
    """The median cost, and the worst outcome."""
    median, worst = np.median(scores, 0).tolist(), np.max(scores, 0).tolist()
    return Score(median[0], *worst[1:3], median[3], all(s.is_trusted for s in scores))


def measure(setting, name):
    runs = [setting.alone(ours, name, seed) for seed in range(1 if setting.quick else 3)]
    row = dict(zip((GUIDE, EXPORT), map(over_seeds, zip(*runs, strict=True)), strict=True))
    own = row[EXPORT].seconds
    row[NUTS] = Score(max(NUTS_LIMIT * own, LEAST_LIMIT), was_stopped=True)
    for chains in "sequential", "vectorized":
        method = functools.partial(samplers.numpyro_nuts, method=chains)
        if not (found := timed_peer(setting, name, method, row[NUTS].seconds)).was_stopped:
            row[NUTS] = found
    row[CHEES] = timed_peer(setting, name, samplers.chees, max(PEER_LIMIT * own, LEAST_LIMIT))
    print(name, *(f"{label}: {score}" for label, score in row.items()), sep=" | ", flush=True)
    return row


def lead(row, label=NUTS):
    return row[label].seconds / row[EXPORT].seconds


def lead_at_equal_ess(row, label=NUTS):
    """As if all our time after the fit grew with the effective draws, up to the peer's."""
    fit, own, other = row[GUIDE].seconds, row[EXPORT], row[label]
    return other.seconds / (fit + (own.seconds - fit) * np.maximum(other.ess / own.ess, 1))


def names_for(setting):
    return ["simulated"] if setting.quick else [*LOADERS]


def report(setting):
    """Rows that an interrupted run has left in the output folder are kept."""
    path = setting.out / "unfinished.json"
    saved = json.loads(path.read_text()) if path.exists() else {}
    rows = {name: {k: Score(*v) for k, v in row.items()} for name, row in saved.items()}
    for name in names_for(setting):
        rows[name] = rows.get(name) or measure(setting, name)
        path.write_text(json.dumps(rows, default=bool))
    path.rename(setting.out / "structured.json")
    return tables(rows, setting.out)


def standings(by_method):
    lines = [
        [
            label,
            *(sum(bool(within(s.errors, limits)) for s in scores) for limits in (NEAR, RIGHT)),
            sum(score.was_stopped for score in scores),
            np.median([score.seconds for score in scores]),
        ]
        for label, scores in by_method.items()
    ]
    return table(["Method", "Near", "Right", "Stopped", "Median seconds"], lines)


def tables(rows, out):
    by_method = {
        label: [row[label] for row in rows.values()] for label in (GUIDE, EXPORT, NUTS, CHEES)
    }
    plot(by_method, out / "structured.png")
    lines = [
        [
            name,
            *(str(row[label]) for label in (EXPORT, NUTS, CHEES)),
            f"{'over ' * row[NUTS].was_stopped}{lead(row):.1f}",
            lead_at_equal_ess(row),
        ]
        for name, row in rows.items()
    ]
    medians = (
        f"In the median we are {np.median([lead(row, label) for row in rows.values()]):.1f} times "
        f"sooner than {label}, and "
        f"{np.nanmedian([lead_at_equal_ess(row, label) for row in rows.values()]):.1f} "
        "at equal ESS."
        for label in (NUTS, CHEES)
    )
    header = ["Posterior", EXPORT, NUTS, CHEES, "Sooner than NUTS by", "At equal ESS"]
    return {
        "standings": "\n\n".join([standings(by_method), "\n".join(medians)]),
        "structured": table(header, lines),
    }


def other_peers(setting):
    def scores(method):
        return [timed_peer(setting, name, method, LEAST_LIMIT) for name in names_for(setting)]

    return {"other-peers": standings({label: scores(m) for label, m in samplers.OTHERS.items()})}


def plot(by_method, path):
    figure, axes = plt.subplots(figsize=(8, 4.6), layout="constrained")
    for (label, scores), marker in zip(by_method.items(), "^osx", strict=True):
        points = [(s.seconds, np.clip(s.mean_error, 0.01, 100)) for s in scores]
        axes.plot(*np.transpose(points), marker, label=label, alpha=0.85)
    axes.axhline(RIGHT[0], color="gray", linestyle="--", linewidth=0.8)
    axes.set(xscale="log", yscale="log", xlim=(0.3, 500), ylim=(0.008, 130))
    axes.set(xlabel="seconds from a new process", ylabel="worst site's error of the mean, in sds")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
