"""Refusing a call whose data or options are not those of the fit."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpyro.infer.svi import SVIRunResult

from numpyro_yoaso.analysis.sites import latent_sites, samples_by_name
from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.options import check_no_collision, is_key
from numpyro_yoaso.density.arguments import model_call

Function = TypeVar("Function", bound=Callable)

PASS_THE_DATA = "Pass the kernel that made this result, and the arguments that were fitted."


def takes_a_fit(function: Function) -> Function:
    """Let `function(kernel, result, *args, ...)` take a state too, and check its arguments."""
    parameters = inspect.signature(function).parameters.values()
    options = {p.name for p in parameters if p.kind == p.KEYWORD_ONLY}

    @functools.wraps(function)
    def checked(kernel: Any, result: Any, /, *args: Any, **kwargs: Any) -> Any:
        if hasattr(kernel, "get_params") and hasattr(result, "optim_state"):
            result = SVIRunResult(kernel.get_params(result), result, np.zeros(0))
        if not hasattr(kernel, "static_kwargs") or not hasattr(result, "losses"):
            raise TypeError(
                f"{function.__name__} takes a kernel and the result of its run or fit, "
                f"not {type(kernel).__name__} and {type(result).__name__}."
            )
        signature = inspect.signature(kernel.model)
        given = {*signature.bind_partial(*args).arguments, *kernel.static_kwargs}
        check_no_collision(kernel.model, sorted(options & kwargs.keys() - given), function.__name__)
        with model_call(kernel.model, args, kwargs | kernel.static_kwargs):
            return function(kernel, result, *args, **kwargs)

    return cast(Function, checked)


def as_key(rng_key: Any) -> Any:
    """Either kind of JAX key. None gives a fixed one."""
    if rng_key is None:
        return np.zeros(2, np.uint32)
    if not (is_key(rng_key) and np.ndim(words_of(rng_key)) == 1):
        raise TypeError(f"rng_key must be one JAX key, as from jax.random.key, not {rng_key!r}.")
    return rng_key


def check_argument_shapes(fitted: dict[str, tuple], given: dict[str, tuple]) -> None:
    """Compare the arrays that were passed with those that a `Result` records."""
    for name in {**fitted, **given}:
        if name not in given:
            problem = f"was fitted with shape {fitted[name]}, but is missing"
        elif name not in fitted:
            problem = "was not part of the fit"
        elif fitted[name] != given[name]:
            problem = f"was fitted with shape {fitted[name]}, but has shape {given[name]}"
        else:
            continue
        raise ValueError(f"Argument {name} {problem}. {PASS_THE_DATA}")


def check_against_prototype(prototype: dict, trace: dict) -> None:
    """Compare a trace of the model with the one that an autoguide kept from the fit."""
    sizes = {name: site["args"][0] for name, site in prototype.items() if site["type"] == "plate"}
    for name, site in samples_by_name(prototype).items():
        # An enumerated site has extra axes in the prototype.
        if name not in trace or not (site["is_observed"] or not site["fn"].support.is_discrete):
            continue
        if site["is_observed"] and not trace[name].get("is_observed"):
            raise ValueError(
                f"Site {name!r} was observed in the fit, but its data are missing. {PASS_THE_DATA}"
            )
        fitted, given = np.shape(site["value"]), np.shape(trace[name]["value"])
        if given not in (fitted, _shape_without_subsampling(site, sizes)):
            raise ValueError(
                f"Site {name!r} was fitted with shape {fitted}, but has shape {given}. "
                + PASS_THE_DATA
            )
    for name, size in sizes.items():
        if name in trace and trace[name]["args"][0] != size:
            raise ValueError(
                f"Plate {name!r} was fitted with shape ({size},), but has shape "
                f"({trace[name]['args'][0]},). {PASS_THE_DATA}"
            )


def _shape_without_subsampling(site: dict, sizes: dict[str, int]) -> tuple[int, ...]:
    shape = list(np.shape(site["value"]))
    for frame in site["cond_indep_stack"]:
        axis = len(shape) - site["fn"].event_dim + frame.dim
        if axis >= 0:
            shape[axis] = sizes.get(frame.name, shape[axis])
    return tuple(shape)


def check_param(site: dict, params: dict[str, Any]) -> None:
    """Compare a `param` statement with the fitted value that is about to replace it."""
    name = site["name"]
    if name not in params:
        raise ValueError(
            f"Parameter {name!r} was not fitted, as happens when data are missing. {PASS_THE_DATA}"
        )
    initial = site["args"][0] if site["args"] else None
    needed, fitted = getattr(initial, "shape", ()), getattr(params[name], "shape", ())
    # init_params may have replaced a scalar initial value with an array.
    if needed and needed != fitted:
        raise ValueError(
            f"Parameter {name!r} was fitted with shape {fitted}, but these arguments need shape "
            f"{needed}: data are missing or have changed. {PASS_THE_DATA}"
        )


def check_sites(model_trace: dict, guide_trace: dict, enumerated: tuple[str, ...]) -> None:
    """Every site of the model must be exactly one of observed, guided and enumerated."""
    guided, sites = latent_sites(guide_trace), samples_by_name(model_trace)
    has_data = any(site["is_observed"] for site in sites.values())
    for name, site in sites.items():
        if site["is_observed"] and name in guided:
            raise ValueError(f"Site {name!r} was latent in the fit, but has data. {PASS_THE_DATA}")
    for name in reversed(latent_sites(model_trace)):
        if name not in guided and not (name in enumerated and has_data):
            raise ValueError(
                f"Site {name!r} is not drawn by the guide, and its data are missing. "
                f"{PASS_THE_DATA} If it is a latent, add it to the guide."
            )
