"""The kernels around a user's optimizer, beside stock SVI."""

import contextlib
import io

import jax
import jax.numpy as jnp
import numpy as np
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
    loop, tuned, gaps = stock_loop(stock, args, steps), yo.YOASOVI(model, AutoNormal(model)), []
    for seed in setting.seeds(3):
        key, start, fits = jax.random.key(seed), starting_params(posterior, seed), []
        for rate in RATES:
            first, second = (
                with_rate(k.init(key, *args, init_params=start), rate) for k in (stock, ours)
            )
            result = ours.run(key, steps, *args, init_state=second, progress_bar=False)
            fits += [stock.get_params(loop(first)[0]), result.params]
        fits.append(tuned.fit(key, *args, init_params=start, progress_bar=False).params)
        gaps.append([judge.gap(*judge.moments(params)) for params in fits])
    return [name, *np.median(gaps, 0)]


def rates(setting):
    rows = setting.map(rates_row, [p.name for p in setting.posteriors()])
    header = [f"{who} {rate:g}" for rate in RATES for who in ("SVI", "YOASOVI")]
    return table(["Posterior", *header, "No optimizer"], rows)


def costs_row(setting, name):
    """For each kernel, over stock SVI's: a step of `run`, one of a scan, and a first `update`."""
    _, model, args = setting.posterior(name)
    steps, found = 100 if setting.quick else 10_000, []
    for kind in SVI, *KERNELS:
        jax.clear_caches()
        kernel = kind(model, AutoNormal(model), Adam(0.01), Trace_ELBO())
        state, first = timed(kernel.init, KEY, *args)
        first += timed(jax.jit(kernel.update), state, *args)[1]
        scan = run = fastest(stock_loop(kernel, args, steps), state, repeats=5)
        if kind is not SVI:
            options = {"init_state": state, "progress_bar": False}
            # Half a second of steps, since a call's own time varies by hundredths.
            count = steps if setting.quick else int(0.5 * steps / scan)
            short, long = (fastest(kernel.run, KEY, n, *args, **options) for n in (1, 1 + count))
            run = (long - short) * steps / count
        found.append([run, scan, first])
    return np.divide(found[1:], found[0])


def costs(setting):
    found = [setting.alone(costs_row, p.name) for p in setting.posteriors()[::2]]
    rows = [
        [kind.__name__, *(f"{np.median(own):.2f} ({own.max():.2f})" for own in ratios.T)]
        for kind, ratios in zip(KERNELS, np.swapaxes(found, 0, 1), strict=True)
    ]
    return table(
        ["Kernel", "A step of `run`", "In a scan of `update`", "`init` and a first `update`"], rows
    )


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
    results, loops = [], []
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
        results.append((optimum, start))
        loops.append((stock_loop(svi, args, 100), states[0]))
    # In turns, as the machine's own speed drifts.
    times = np.median([[timed(*loop)[1] for loop in loops] for _ in range(15)], 0)
    iid, rows = results[0], []
    for name, (optimum, start), cost in [*zip(losses, results, times / times[0], strict=True)][1:]:
        z = (start.mean(0) - iid[1].mean(0)) / np.sqrt((start.var(0) + iid[1].var(0)) / len(start))
        ratios = [
            theirs.var(0).sum() / ours.var(0).sum()
            for theirs, ours in zip(iid, (optimum, start), strict=False)
        ]
        rows.append([name, *ratios, np.abs(z).max(), f"{cost:.2f}"])
    header = [
        "Points",
        "Variance cut at the optimum",
        "At the start",
        "Largest z of the mean against iid",
        "Step cost",
    ]
    return table(header, rows)
