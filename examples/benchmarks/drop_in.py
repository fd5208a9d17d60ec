"""The kernels around a user's optimizer, beside stock SVI."""

import contextlib
import io

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from jax.flatten_util import ravel_pytree
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.optim import Adam

import numpyro_yoaso as yo
from common import KERNELS, fastest, make_judge, starting_params, table, timed

RATES = (0.01, 0.1, 1.0)
KEY = jax.random.key(0)
# The rate is part of the state, so that one compiled loop serves every rate.
ADAM = optax.inject_hyperparams(optax.adam)(learning_rate=0.0)


def with_rate(state, rate):
    state.optim_state[1][1].hyperparams["learning_rate"] = jnp.float32(rate)
    return state


def stock_loop(svi, args, steps):
    """Stock SVI's own loop, kept compiled, as its `run` does not."""
    return jax.jit(
        lambda state: jax.lax.scan(lambda s, _: svi.update(s, *args), state, length=steps)
    )


def rates_row(setting, name):
    posterior, steps = setting.posterior(name), 2000 if setting.quick else 20_000
    judge, model, args = make_judge(posterior), posterior.model, posterior.args
    stock, ours = (kind(model, AutoNormal(model), ADAM, Trace_ELBO()) for kind in (SVI, yo.YOASOVI))
    loop = stock_loop(stock, args, steps)
    gaps, times = [], []
    for seed in setting.seeds(3):
        key, start = jax.random.key(seed), starting_params(posterior, seed)
        for rate in RATES:
            first, second = (
                with_rate(k.init(key, *args, init_params=start), rate) for k in (stock, ours)
            )
            (state, _), stock_time = timed(loop, first)
            result, our_time = timed(
                ours.run, key, steps, *args, init_state=second, progress_bar=False
            )
            gaps += [judge.gap(*judge.moments(p)) for p in (stock.get_params(state), result.params)]
            times.append((stock_time, our_time))
    stock_time, our_time = np.min(times, 0)
    our_time -= fastest(ours.run, key, 1, *args, init_state=second, progress_bar=False)  # tracing
    return [name, *np.median(np.reshape(gaps, (-1, 2 * len(RATES))), 0), our_time / stock_time]


def rates(setting):
    rows = setting.map(rates_row, [p.name for p in setting.posteriors()])
    header = [f"{who} {rate:g}" for rate in RATES for who in ("SVI", "YOASOVI")]
    cost = np.median([row[-1] for row in rows])
    gaps = table(["Posterior", *header, "Step cost"], rows)
    return f"{gaps}\n\nMedian step cost: {cost:.2f} stock steps."


def narrow_mean(setting):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), 1), obs=y)

    y, rows = np.random.default_rng(0).normal(3, 1, 10_000), []
    for kind in SVI, *KERNELS:
        kernel = kind(model, AutoNormal(model), Adam(0.05), Trace_ELBO())
        fits = [
            kernel.run(jax.random.key(s), 6000, y, progress_bar=False).params
            for s in setting.seeds(5)
        ]
        errors = [
            (abs(p["mu_auto_loc"] - y.mean()) / 0.01, abs(p["mu_auto_scale"] / 0.01 - 1))
            for p in fits
        ]
        rows.append([kind.__name__, *np.max(errors, 0)])
    return table(["Kernel", "Error of the mean, in sds", "Relative error of the sd"], rows)


def progress_bar(setting):
    posterior, steps = setting.posterior("radon"), 1000 if setting.quick else 10_000

    def seconds(kind, bar):
        kernel = kind(posterior.model, AutoNormal(posterior.model), Adam(0.01), Trace_ELBO())
        with contextlib.redirect_stderr(io.StringIO()):
            return timed(kernel.run, KEY, steps, *posterior.args, progress_bar=bar)[1]

    seconds(SVI, False)  # compiles the operations that every kernel's `init` shares
    cases = [(SVI, False), (SVI, True), *((kind, True) for kind in KERNELS)]
    rows = [[kind.__name__, "on" if bar else "off", seconds(kind, bar)] for kind, bar in cases]
    return table(["Kernel", "Bar", "Seconds"], rows)


def qmc(setting):
    posterior = setting.posterior("wells")
    model, args, guide = posterior.model, posterior.args, AutoNormal(posterior.model)
    best = yo.QMCSVI(model, guide).fit(KEY, *args, progress_bar=False).params
    losses = {
        "iid": Trace_ELBO(16),
        "Sobol'": yo.QMC_ELBO(16),
        "Halton": yo.QMC_ELBO(16, sequence="halton"),
    }
    results = []
    for loss in losses.values():
        svi = SVI(model, guide, Adam(1e-3), loss)
        states = [svi.init(KEY, *args, init_params=params) for params in (best, None)]

        def gradient(key, free, svi=svi):
            return ravel_pytree(
                jax.grad(lambda p: svi.loss.loss(key, svi.constrain_fn(p), model, guide, *args))(
                    free
                )
            )[0]

        sample = jax.jit(
            lambda free: jax.lax.map(lambda k: gradient(k, free), jax.random.split(KEY, 2000))
        )
        optimum, start = (
            np.asarray(sample(svi.optim.get_params(s.optim_state)), float) for s in states
        )
        results.append((optimum, start, fastest(stock_loop(svi, args, 1000), states[0])))
    iid, rows = results[0], []
    for name, (optimum, start, seconds) in list(zip(losses, results, strict=True))[1:]:
        z = (start.mean(0) - iid[1].mean(0)) / np.sqrt((start.var(0) + iid[1].var(0)) / len(start))
        ratios = [
            theirs.var(0).sum() / ours.var(0).sum()
            for theirs, ours in zip(iid, (optimum, start), strict=False)
        ]
        rows.append([name, *ratios, np.abs(z).max(), f"{seconds / iid[2]:.2f}"])
    header = [
        "Points",
        "Variance cut at the optimum",
        "At the start",
        "Largest z of the mean against iid",
        "Step cost",
    ]
    return table(header, rows)
