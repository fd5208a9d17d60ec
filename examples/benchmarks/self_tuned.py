"""`fit` with no optimizer, its parts turned off in turn, and the peers."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.optim import Adam

import numpyro_yoaso as yo
from common import KERNELS, make_judge, table, timed
from drop_in import ADAM, KEY
from peers import Peers

ADAMS = {f"SVI, Adam {rate:g}": rate for rate in (1e-4, 1e-3, 1e-2)}
STOCK = [*ADAMS, "SVI, DoWG", "SVI, L-BFGS on 64 draws"]
WITHOUT = {
    "warm-up": {"warm_up": False},
    "curvature": {"curvature": False},
    "acceptance": {"acceptance": None},
    "averaging": {"average": False},
}
JUDGED = "YOASOVI, stopped as the peers are"
BEST, NUTS = "SVI, best of these five", "NUTS, 4 chains"


def ours(peers, kind, max_steps=None, **options):
    model, args = peers.posterior.model, peers.posterior.args
    kernel = kind(model, AutoNormal(model), **options)

    def run(seed):
        start = {"init_params": peers.start(seed), "num_starts": 4, "max_steps": max_steps}
        result, seconds = timed(
            kernel.fit, jax.random.key(seed), *args, progress_bar=False, **start
        )
        outcome = result.num_evaluations, seconds, result.converged
        return peers.scored(peers.judge.moments(result.params), *outcome)

    return run


def errors(draws, reference):
    """The worst mean, in reference sds, and the worst sd, relative."""
    if not reference:
        return np.nan, np.nan
    values = np.hstack(
        [np.reshape(draws[site], (len(draws[site]), -1)) for site in reference]
    ).astype(float)
    means, sds = np.hstack(list(reference.values()))
    with np.errstate(all="ignore"):
        found = np.abs(values.mean(0) - means) / sds, np.abs(values.std(0) / sds - 1)
    return tuple(np.nan_to_num(error, nan=np.inf).max() for error in found)


def measure(setting, name):
    """By method, rows of gap, two errors, evaluations, seconds and verdict, one for each seed."""
    posterior = setting.posterior(name)
    judge = make_judge(posterior)
    peers = Peers(posterior, judge, 2000 if setting.quick else 200_000)
    for seed in setting.seeds(5):
        peers.start(seed)
    svi = SVI(posterior.model, AutoNormal(posterior.model), Adam(0.01), Trace_ELBO())
    _, stock_seconds = timed(svi.run, KEY, 20_000, *posterior.args, progress_bar=False)
    methods = {kind.__name__: (ours(peers, kind), 5) for kind in KERNELS}
    methods |= {
        f"YOASOVI, no {part}": (ours(peers, yo.YOASOVI, max_steps=10_000, **off), 3)
        for part, off in WITHOUT.items()
    }
    methods[JUDGED] = peers.stock(None, kind=yo.YOASOVI), 5
    methods |= {label: (peers.stock(ADAM, rate), 3) for label, rate in ADAMS.items()}
    methods |= {
        STOCK[3]: (peers.stock(optax.contrib.dowg()), 3),
        STOCK[4]: (peers.lbfgs(), 3),
        "BlackJAX mean-field": (peers.blackjax_mean_field(), 3),
        "BlackJAX Pathfinder": (peers.pathfinder(), 3),
        NUTS: (peers.nuts(100 if setting.quick else 1000), 2),
    }
    rows = {}
    for label, (run, seeds) in methods.items():
        runs = [run(seed) for seed in setting.seeds(seeds)]
        rows[label] = np.array(
            [(r.gap, *errors(r.draws, posterior.reference), *r[2:]) for r in runs], float
        )
    rows[JUDGED][:, 3] = np.nan  # `update` does not count the warm-up's evaluations
    rows[BEST] = min(
        (rows[label] for label in STOCK),
        key=lambda r: (max(np.median(r[:, 0]), judge.tolerance), repeat_seconds(r)),
    )
    print(f"measured {name}", flush=True)
    return {"rows": rows, "tolerance": judge.tolerance, "stock": stock_seconds}


def repeat_seconds(rows):
    return np.median(rows[1:, 4])


def seconds_to_tolerance(found):
    """The best Adam rate's. If none gets there, all count at their full length."""
    return min(repeat_seconds(found["rows"][label]) for label in ADAMS)


def summary(results):
    lines = []
    for label in results[0]["rows"]:
        rows = [found["rows"][label] for found in results if label in found["rows"]]
        medians = np.array([np.median(r, 0) for r in rows])
        within = sum(m[0] <= found["tolerance"] for m, found in zip(medians, results, strict=False))
        with_reference = medians[~np.isnan(medians[:, 1])]
        lines.append(
            [
                label,
                "-" if np.isnan(medians[0, 0]) else f"{within} of {len(rows)}",
                np.median(medians[:, 0]),
                *(np.median(with_reference[:, 1:3], 0) if len(with_reference) else (None, None)),
                np.median(medians[:, 3]),
                np.median([r[0, 4] for r in rows]),
                np.median([repeat_seconds(r) for r in rows]),
            ]
        )
    return table(
        [
            "Method",
            "Within tolerance",
            "Gap",
            "Mean error",
            "Sd error",
            "Evaluations",
            "First, s",
            "Repeat, s",
        ],
        lines,
    )


def accuracy(names, results):
    lines = []
    for name, found in zip(names, results, strict=True):
        rows = found["rows"]
        verdicts = np.concatenate([rows[label][:, 5] for label in (k.__name__ for k in KERNELS)])
        worst = [rows[kind.__name__][:, 0].max() for kind in KERNELS]
        lines.append(
            [
                name,
                found["tolerance"],
                *worst,
                np.median(rows[BEST][:, 0]),
                f"{verdicts.sum():.0f} of {len(verdicts)}",
            ]
        )
    header = [
        "Posterior",
        "Tolerance",
        *(k.__name__ for k in KERNELS),
        "Best SVI, median",
        "Converged",
    ]
    return table(header, lines)


def speed(names, results):
    ratios = []
    for found in results:
        own, stock = found["rows"]["YOASOVI"], found["stock"]
        refit = repeat_seconds(own)
        ratios.append(
            [
                refit,
                own[0, 4] / stock,
                refit / stock,
                seconds_to_tolerance(found) / repeat_seconds(found["rows"][JUDGED]),
                seconds_to_tolerance(found) / refit,
                repeat_seconds(found["rows"][NUTS]) / refit,
            ]
        )
    lines = [
        [name, *row]
        for name, row in zip([*names, "**Median**"], [*ratios, np.median(ratios, 0)], strict=True)
    ]
    return table(
        [
            "Posterior",
            "Refit, s",
            "First fit / stock run",
            "Refit / stock run",
            "Best Adam / ours, to tolerance",
            "Best Adam / refit",
            "NUTS / refit",
        ],
        lines,
    )


def plot(results, path):
    figure, axes = plt.subplots(figsize=(7.5, 4.5), layout="constrained")
    for label, marker in zip(["YOASOVI", *STOCK[1:], "BlackJAX mean-field"], "osD^vP", strict=True):
        points = [
            (repeat_seconds(f["rows"][label]), np.median(f["rows"][label][:, 0]) / f["tolerance"])
            for f in results
        ]
        x, y = np.transpose(points)
        axes.loglog(x, np.clip(y, 1e-2, 1e5), marker, label=label, alpha=0.75)
    axes.axhline(1, color="gray", linestyle="--")
    axes.set(
        xlabel="seconds, once compiled",
        ylabel="gap / tolerance, cut off at 1e5",
        title="One point for each posterior",
    )
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=110)


def report(setting):
    names = [p.name for p in setting.posteriors()]
    results = setting.map(measure, names)
    plot(results, setting.out / "peers.png")
    return {
        "methods": summary(results),
        "accuracy": accuracy(names, results),
        "speed": speed(names, results),
    }
