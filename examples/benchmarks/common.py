"""Timing, tables and worker processes."""

import importlib
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import arviz  # noqa: F401  (imported before any clock starts)
import jax
import numpy as np
from numpyro.infer.autoguide import AutoNormal

import numpyro_yoaso as yo
import posteriors
from judge import Judge

warnings.simplefilter("ignore", yo.ConvergenceWarning)  # the tables report it
KERNELS = (yo.YOASOVI, yo.QMCSVI, yo.JamesSteinSVI)


@dataclass(frozen=True)
class Setting:
    data: Path | None
    out: Path
    quick: bool
    jobs: int
    references: Path | None = None

    def posteriors(self):
        return posteriors.simulated() if self.quick else posteriors.load(self.data)

    def posterior(self, name):
        return next((p for p in self.posteriors() if p.name == name), self.posteriors()[0])

    def seeds(self, count):
        return range(2 if self.quick else count)

    def alone(self, function, *args, limit=None):
        """`function(self, *args)` in a new process. None if it takes over `limit` seconds."""
        if self.quick:
            return function(self, *args)
        os.environ.pop("PJRT_NPROC", None)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(preload, [function.__module__])
            try:
                return pool.apply_async(function, (self, *args)).get(limit)
            except multiprocessing.TimeoutError:
                return None

    def map(self, function, items):
        """`function(self, item)` for each item, each in a fresh process unless the run is quick."""
        if self.quick:
            return [function(self, item) for item in items]
        # One thread each. With more, jaxlib can deadlock in Pathfinder's linear algebra.
        os.environ["PJRT_NPROC"] = "1"
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(self.jobs, context, max_tasks_per_child=1) as pool:
            return list(pool.map(function, [self] * len(items), items))


def preload(module):
    importlib.import_module(module)


def timed(function, *args, **kwargs):
    began = time.perf_counter()
    value = jax.block_until_ready(function(*args, **kwargs))
    return value, time.perf_counter() - began


def fastest(function, *args, repeats=3, **kwargs):
    """The least time of a few calls, after one that compiles."""
    return min([timed(function, *args, **kwargs)[1] for _ in range(repeats + 1)][1:])


def starting_params(posterior, seed):
    """NumPyro's default start for an `AutoNormal`, which every method is given."""
    kernel = yo.QMCSVI(posterior.model, AutoNormal(posterior.model))
    return kernel.get_params(kernel.init(jax.random.key(seed), *posterior.args))


def make_judge(posterior):
    """A judge that has found the optimum, by its own search from a fit."""
    judge, kernel = Judge(posterior), yo.QMCSVI(posterior.model, AutoNormal(posterior.model))
    params = kernel.fit(jax.random.key(99), *posterior.args, progress_bar=False).params
    return judge.find_best(*judge.moments(params))


def cell(value):
    if isinstance(value, str):
        return value
    if value is None or np.isnan(value):
        return "-"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 or isinstance(value, int) else f"{value:.2g}"


def table(header, rows):
    lines = [
        header,
        ["---"] + ["---:"] * (len(header) - 1),
        *([cell(v) for v in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
