"""An applied workflow on scikit-learn's diabetes data: fit, diagnose, check, and compare by LOO.

The outcome is how far the disease has progressed after a year: positive, and more spread out
where it is high. A normal and a gamma regression on the same ten measurements compete for it.
"""

import argparse
from pathlib import Path

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.autoguide import AutoNormal
from sklearn.datasets import load_diabetes

import numpyro_yoaso as yo


def linear_predictor(x: jax.Array, centre: float, scale: float) -> jax.Array:
    intercept = numpyro.sample("intercept", dist.Normal(centre, scale))
    with numpyro.plate("feature", x.shape[1]):
        effect = numpyro.sample("effect", dist.Normal(0.0, scale / 2))
    return intercept + x @ effect


def normal_regression(x: jax.Array, y: jax.Array) -> None:
    mean = linear_predictor(x, centre=150.0, scale=100.0)
    sigma = numpyro.sample("sigma", dist.HalfNormal(100.0))
    with numpyro.plate("patient", len(x)):
        numpyro.sample("progression", dist.Normal(mean, sigma), obs=y)


def gamma_regression(x: jax.Array, y: jax.Array) -> None:
    mean = jnp.exp(linear_predictor(x, centre=5.0, scale=0.7))
    shape = numpyro.sample("shape", dist.LogNormal(2.0, 1.0))
    with numpyro.plate("patient", len(x)):
        numpyro.sample("progression", dist.Gamma(shape, shape / mean), obs=y)


def plot_predictive_check(exports: dict, path: Path) -> None:
    """The observed histogram against the band that holds 90% of the replicated ones."""
    figure, axes = plt.subplots(
        1, len(exports), figsize=(9, 3.4), sharey=True, layout="constrained"
    )
    edges = np.arange(-100, 501, 25)
    for ax, (name, data) in zip(axes, exports.items(), strict=True):
        replicated = np.concatenate(data.posterior_predictive["progression"].values)
        low, high = np.quantile([np.histogram(y, edges)[0] for y in replicated], [0.05, 0.95], 0)
        observed = np.histogram(data.observed_data["progression"], edges)[0]
        ax.stairs(high, edges, baseline=low, fill=True, alpha=0.4, label="90% of replicates")
        ax.stairs(observed, edges, color="black", label="observed")
        ax.set(title=f"{name} regression", xlabel="progression after a year")
    axes[0].set_ylabel("patients")
    axes[-1].legend()
    figure.savefig(path, dpi=110)


def plot_effects(exports: dict, path: Path) -> None:
    """Each effect's median and 90% interval, side by side for several guides."""
    figure, ax = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for i, (name, data) in enumerate(exports.items()):
        effect = data.posterior["effect"]
        low, median, high = effect.quantile([0.05, 0.5, 0.95], ("chain", "draw")).values
        label = f"{name}: k-hat {data.attrs['khat']:.2f}, {data.attrs['verdict']}"
        rows = np.arange(len(median))
        ax.errorbar(
            median, rows + 0.3 * i, xerr=(median - low, high - median), fmt="o", label=label
        )
    ax.axvline(0, color="grey", linewidth=0.8)
    ax.set_yticks(rows + 0.15, effect["feature"].values)
    ax.invert_yaxis()
    ax.set_xlabel("change in progression for one standard deviation (90% interval)")
    ax.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output"), help="where pictures go")
    parser.add_argument("--quick", action="store_true", help="fewer draws, no mean-field fit")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    diabetes = load_diabetes(scaled=False)
    x, y = (diabetes.data - diabetes.data.mean(0)) / diabetes.data.std(0), diabetes.target
    kernels = {"normal": yo.YOASOVI(normal_regression), "gamma": yo.YOASOVI(gamma_regression)}
    if not options.quick:
        # The blood measurements are strongly correlated, which this guide cannot represent.
        kernels["normal, mean-field"] = yo.YOASOVI(normal_regression, AutoNormal(normal_regression))

    results, exports = {}, {}
    for name, kernel in kernels.items():
        results[name] = kernel.fit(jax.random.key(0), x, y, progress_bar=False)
        print(f"\n== {name} ==\n{yo.diagnose(kernel, results[name], x, y)}")
        exports[name] = yo.to_arviz(
            kernel,
            results[name],
            x,
            y,
            num_samples=500 if options.quick else 4000,
            coords={"feature": diabetes.feature_names},
        )
    models = {name: exports[name] for name in ("normal", "gamma")}

    print(f"\n== The normal model's posterior ==\n{az.summary(models['normal'], kind='stats')}")
    print("\n== Predictive check: the lowest outcome, observed and in 90% of replicates ==")
    for name, data in models.items():
        lowest = data.posterior_predictive["progression"].min("patient")
        low, high = np.quantile(lowest, [0.05, 0.95])
        print(f"{name}: {y.min():.0f} against {low:.0f} to {high:.0f}")
    print(f"\n== Leave-one-out comparison ==\n{az.compare(models).to_string()}")

    yo.plot_fit(results).savefig(options.out / "workflow_fit.png", dpi=110)
    plot_predictive_check(models, options.out / "workflow_check.png")
    guides = {name: data for name, data in exports.items() if name.startswith("normal")}
    plot_effects(guides, options.out / "workflow_effects.png")
    print(f"\nThe pictures are in {options.out}.")


if __name__ == "__main__":
    main()
