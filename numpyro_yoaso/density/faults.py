"""The search for the site at fault when a fit cannot go on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.infer import init_to_uniform

from numpyro_yoaso.core.compat import Message
from numpyro_yoaso.core.errors import FitError
from numpyro_yoaso.core.keys import constant_key
from numpyro_yoaso.core.layout import Args, Kwargs, Params
from numpyro_yoaso.density.arguments import is_float_array, named_arrays
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.density.sites import Trace, is_latent, log_prob, sample_sites

_DRAWS_SEARCHED = 8
Fault = tuple[str, str]  # a site, and what is wrong with it


def is_about_values(error: Exception) -> bool:
    """Whether NumPyro refused to initialize because of the numbers, and not the model's form."""
    return "valid initial parameters" in str(error) or "got invalid" in str(error)


def fill_in(value: Any) -> Any:
    """`value` with 1 for each entry that is not finite."""
    return jnp.nan_to_num(value, nan=1, posinf=1, neginf=1) if is_float_array(value) else value


def _describe_data(model: Callable, args: Args, kwargs: Kwargs) -> str:
    for name, value in named_arrays(model, args, kwargs).items():
        if is_float_array(value) and not (finite := jnp.isfinite(jnp.asarray(value))).all():
            first = [int(i) for i in np.unravel_index(int(jnp.argmin(finite)), value.shape)]
            return (
                f" Argument {name!r} holds NaN or infinite values ({int((~finite).sum())}, the "
                f"first at {first}). Drop them or fill them in: a mask hides them from the loss, "
                "but not from its gradient."
            )
    return ""


def _fault_in_value(site: Message) -> str | None:
    fn, value = site["fn"], site["value"]
    is_finite = bool(jnp.isfinite(log_prob(site)).all())
    # A masked entry has a log density of 0, and its value does not matter.
    outside = ~jnp.asarray(fn.support(value)) & (log_prob(site) != 0)
    if outside.any():
        if site["is_observed"]:
            return "has observed values outside its distribution's support."
        return "gets values outside its distribution's support. Constrain the guide to match it."
    if is_finite:
        return None
    return (
        "has a log density that is not finite. Likely one of its distribution's parameters is NaN, "
        "infinite or out of range, such as a scale that is not positive."
    )


def _fault_in_gradient(model: Callable, args: Args, kwargs: Kwargs, trace: Trace) -> Fault | None:
    values = {
        n: s["value"] for n, s in trace.items() if s["type"] in ("param", "plate") or is_latent(s)
    }
    moving = {
        name: value
        for name, value in values.items()
        if all(jnp.issubdtype(jnp.result_type(v), jnp.floating) for v in jax.tree.leaves(value))
    }

    def density(moving: dict, name: str) -> jax.Array:
        fixed = handlers.substitute(handlers.seed(model, 0), values | moving)
        return log_prob(handlers.trace(fixed).get_trace(*args, **kwargs)[name]).sum()

    for site in sample_sites(trace):
        # Reverse mode is what turns a masked NaN into a NaN gradient.
        try:
            grads = jax.grad(density)(moving, site["name"])
        except ValueError:  # The model has only forward-mode derivatives.
            return None
        for name, grad in grads.items():
            if not all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(grad)):
                return site["name"], (
                    f"has a finite log density, but its gradient with respect to {name!r} is not "
                    "finite. Likely causes are a NaN in a masked row or in the unused branch of a "
                    "`where`, and a sqrt or a norm at 0."
                )
    return None


def _find_fault(
    model: Callable, guide: Callable | None, params: Params, args: Args, kwargs: Kwargs
) -> Fault | None:
    for seed in range(_DRAWS_SEARCHED if guide else 1):
        guide_trace: Trace = {}
        if guide is None:
            model_trace = ModelRun.here(model, args, kwargs).trace_from(
                constant_key(), init_to_uniform
            )
        else:
            drawn = handlers.substitute(handlers.seed(guide, seed), params)
            guide_trace = handlers.trace(drawn).get_trace(*args, **kwargs)
            replayed = handlers.replay(handlers.seed(model, seed), guide_trace)
            model_trace = handlers.trace(handlers.substitute(replayed, params)).get_trace(
                *args, **kwargs
            )
        sites = sample_sites(model_trace) + sample_sites(guide_trace)
        # A NaN draw spoils every site after it, so the guide's own sites come first then.
        drew_nan = any(jnp.isnan(s["value"]).any() for s in sample_sites(guide_trace))
        for site in sample_sites(guide_trace) if drew_nan else sites:
            if fault := _fault_in_value(site):
                return site["name"], fault
        if found := _fault_in_gradient(model, args, kwargs, model_trace):
            return found
    return None


def explain(
    model: Callable, guide: Callable | None, params: Params, args: Args, kwargs: Kwargs, state: Any
) -> FitError:
    """The error for a fit that can take no step. Without a guide, looks at random latents."""
    with numpyro.validation_enabled(False):
        site, fault = _find_fault(model, guide, params, args, kwargs) or (None, None)
    cause = (
        f"Site {site!r} {fault}"
        if site
        else "The model is finite at the last good parameters, so look at the guide's gradient, "
        "and at whether the optimizer's steps are too long."
    )
    return FitError(
        f"No finite step can be taken. {cause}{_describe_data(model, args, kwargs)}", state, site
    )
