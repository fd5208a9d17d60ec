"""Fit a hierarchy and save it. Then, in a new process, predict for a known group and a new one.

    python examples/hierarchy.py fit && python examples/hierarchy.py predict

On scikit-learn's diabetes data, the progression's line in body mass index varies by decade of age.
"""

import argparse
from pathlib import Path

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from sklearn.datasets import load_diabetes

import numpyro_yoaso as yo


def model(decade, num_decades, bmi, y=None):
    priors = {"level": dist.Normal(150, 100), "slope": dist.Normal(0, 20)}
    line = {}
    for name, prior in priors.items():
        mean = numpyro.sample(f"mean_{name}", prior)
        sd = numpyro.sample(f"sd_{name}", dist.HalfNormal(prior.scale / 4))
        with numpyro.plate("decade", num_decades):
            line[name] = numpyro.sample(name, dist.Normal(mean, sd))[decade]
    sigma = numpyro.sample("sigma", dist.HalfNormal(100))
    with numpyro.plate("patient", len(bmi)):
        expected = numpyro.deterministic("expected", line["level"] + line["slope"] * (bmi - 26))
        numpyro.sample("y", dist.Normal(expected, sigma), obs=y)


def fit(out: Path) -> None:
    frame = load_diabetes(as_frame=True, scaled=False).frame.query("20 <= age < 70")
    decade, labels = pd.factorize(frame["age"] // 10 * 10, sort=True)
    args = decade, len(labels), frame["bmi"], frame["target"]
    kernel = yo.YOASOVI(model)
    result = kernel.fit(jax.random.key(0), *args)
    report = yo.diagnose(kernel, result, *args, refine=True)
    print(report)
    yo.plot_sites(report).savefig(out / "hierarchy_sites.png", dpi=100)
    data = yo.to_arviz(kernel, result, *args, refine=True, coords={"decade": labels})
    data.to_netcdf(str(out / "hierarchy.nc"))


def predict(out: Path) -> None:
    data, bmi = az.from_netcdf(str(out / "hierarchy.nc")), np.linspace(18, 42, 25)
    figure, ax = plt.subplots(figsize=(6.5, 3.8), layout="constrained")
    for label, decade in ("seventies: a new group", 5), ("fifties: a fitted group", 3):
        found = yo.predict(model, data, np.full(len(bmi), decade), 6, bmi, extend=["decade"])
        low, high = found.predictions["expected"].quantile([0.05, 0.95], ("chain", "draw"))
        ax.fill_between(bmi, low, high, alpha=0.45, label=label)
    ax.set(xlabel="body mass index", ylabel="expected progression (90% interval)")
    ax.legend(loc="upper left")
    figure.savefig(out / "hierarchy_prediction.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["fit", "predict"])
    parser.add_argument("--out", type=Path, default=Path("output"), help="where files go")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    (fit if options.stage == "fit" else predict)(options.out)
