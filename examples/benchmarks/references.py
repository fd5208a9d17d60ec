"""Rebuilds the scoreboard's references with long runs of NUTS in float64.

python examples/benchmarks/references.py --data DIR --out REFERENCES [NAME ...]
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_median
from numpyro.infer.reparam import LocScaleReparam, Reparam

from scoring import LOADERS, model_and_data, unconstrained

# The sites about which the data say so little that NUTS needs them non-centred.
FUNNELS = {"school", "dish", "age", "edu", "age_edu", "region_full", "log_slope", "department"}


class UnitSteps(Reparam):
    def __call__(self, name, fn, obs):
        steps = numpyro.sample(f"{name}_steps", dist.Normal().expand(fn.event_shape).to_event())
        return None, fn.scale * jnp.cumsum(steps)


def non_centred(site):
    if isinstance(site["fn"], dist.GaussianRandomWalk):
        return UnitSteps()
    return LocScaleReparam(0) if site["name"] in FUNNELS else None


def reference(model, args, draws):
    kernel = NUTS(
        handlers.reparam(model, non_centred), target_accept_prob=0.98, init_strategy=init_to_median
    )
    mcmc = MCMC(kernel, num_warmup=1500, num_samples=draws, num_chains=4, progress_bar=False)
    mcmc.run(jax.random.key(0), *args)
    free = unconstrained(model, args, mcmc.get_samples())
    sizes = (effective_sample_size(z.reshape(4, draws, -1)).min() for z in free.values())
    return {
        "least_ess": int(min(sizes)),
        "divergences": int(np.sum(mcmc.get_extra_fields()["diverging"])),
        "sites": {
            n: {"mean": z.mean(0).tolist(), "sd": z.std(0).tolist()} for n, z in free.items()
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*LOADERS])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=4000, help="of each of four chains")
    options = parser.parse_args()
    numpyro.enable_x64()
    numpyro.set_host_device_count(4)
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        found = reference(*model_and_data(name, options.data), options.draws)
        (options.out / f"{name}.json").write_text(json.dumps(found))
        print(
            name, f"least ESS {found['least_ess']}, {found['divergences']} divergences", flush=True
        )
