"""Starts that lie where the priors do."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro.distributions import biject_to, constraints

from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.density.sites import base_distribution, is_latent


def prior_start(run: ModelRun, noise: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Unconstrained latents, each `noise` away from the middle of its prior given the earlier ones.

    That is a draw for a Normal prior. It needs no sampler, which would be slow to compile and which
    a flat prior lacks.
    """

    def place(site: dict) -> Any:
        if not is_latent(site):
            return None
        fn, own = site["fn"], noise[site["name"]]
        if (index := site["infer"].get("_scan_current_index")) is not None:
            own = own[index]
        base, transform, middle, spread = base_distribution(fn), biject_to(fn.support), 0.0, 1.0
        if base.support is constraints.real and hasattr(base, "loc"):
            middle, spread = base.loc, getattr(base, "scale", 1.0)
        else:
            with contextlib.suppress(NotImplementedError, AttributeError):
                middle = transform.inv(jnp.broadcast_to(base.mean, fn.shape()))
        return transform(jnp.nan_to_num(middle, nan=0, posinf=0, neginf=0) + spread * own)

    with numpyro.validation_enabled(False):
        trace = run.trace_with(place)
    return {name: biject_to(trace[name]["fn"].support).inv(trace[name]["value"]) for name in noise}
