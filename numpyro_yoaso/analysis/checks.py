"""Refusing a call whose data or options are not those of the fit."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import jax
import numpy as np
from numpyro.infer.svi import SVIRunResult
from numpyro.primitives import Messenger

from numpyro_yoaso.core.compat import Message
from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.layout import Shape
from numpyro_yoaso.core.options import check_no_collision, is_key, signature_of
from numpyro_yoaso.density.arguments import model_call
from numpyro_yoaso.density.density import Traced
from numpyro_yoaso.density.description import Description, describe
from numpyro_yoaso.density.sites import Trace

PASS_THE_DATA = "Pass the kernel that made this result, and the arguments that were fitted."


def takes_a_fit[Function: Callable](function: Function) -> Function:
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
        signature = signature_of(kernel.model)
        given = {*signature.bind_partial(*args).arguments, *kernel.static_kwargs}
        check_no_collision(kernel.model, sorted(options & kwargs.keys() - given), function.__name__)
        with model_call(kernel.model, args, kwargs | kernel.static_kwargs):
            return function(kernel, result, *args, **kwargs)

    return cast(Function, checked)


def as_key(rng_key: jax.Array | None) -> jax.Array:
    """Either kind of JAX key. None gives a fixed one."""
    if rng_key is None:
        return jax.device_put(np.zeros(2, np.uint32))
    if not (is_key(rng_key) and np.ndim(words_of(rng_key)) == 1):
        raise TypeError(f"rng_key must be one JAX key, as from jax.random.key, not {rng_key!r}.")
    return rng_key


def check_argument_shapes(fitted: dict[str, Shape], given: dict[str, Shape]) -> None:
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


def check_against_prototype(prototype: Trace, description: Description) -> None:
    """Compare the model's sites with those that an autoguide kept from the fit."""
    for name, old in describe(prototype).of_kind("observed", "continuous").items():
        if (new := description.sites.get(name)) is None:
            continue
        if old.kind == "observed" and new.kind != "observed":
            raise ValueError(
                f"Site {name!r} was observed in the fit, but its data are missing. {PASS_THE_DATA}"
            )
        for before, now in zip(old.frames, new.frames, strict=False):
            if before.batch < before.size != now.size:
                raise ValueError(
                    f"Plate {now.name!r} was fitted with shape ({before.size},), but has shape "
                    f"({now.size},). {PASS_THE_DATA}"
                )
        if new.broadcast_shape != old.on_all_rows(old.broadcast_shape):
            raise ValueError(
                f"Site {name!r} was fitted with shape {old.shape}, but has shape {new.shape}. "
                + PASS_THE_DATA
            )


class with_fitted_params(Messenger):
    """Compares each `param` statement with the fitted value that is about to replace it."""

    def __init__(self, fn: Callable, params: Mapping[str, Any]) -> None:
        super().__init__(fn)
        self.params = params

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "param":
            return
        if (name := msg["name"]) not in self.params:
            raise ValueError(
                f"Parameter {name!r} was not fitted, as happens when data are missing. "
                + PASS_THE_DATA
            )
        initial = msg["args"][0] if msg["args"] else None
        needed, fitted = getattr(initial, "shape", ()), getattr(self.params[name], "shape", ())
        # init_params may have replaced a scalar initial value with an array.
        if needed and needed != fitted:
            raise ValueError(
                f"Parameter {name!r} was fitted with shape {fitted}, but these arguments need "
                f"shape {needed}: data are missing or have changed. {PASS_THE_DATA}"
            )


def on_all_rows(traced: Traced) -> Traced:
    if not traced.has_all_rows:
        raise ValueError(
            f"The model runs only on a minibatch of {', '.join(traced.description.subsampled)}. "
            "Pass all the rows, and let the plate take them with numpyro.subsample."
        )
    return traced


def check_sites(description: Description, guided: Collection[str]) -> None:
    """Every site of the model must be exactly one of observed, guided and enumerated."""
    observed = description.of_kind("observed", "factor")
    for name in observed.keys() & guided:
        raise ValueError(f"Site {name!r} was latent in the fit, but has data. {PASS_THE_DATA}")
    for name, site in reversed(description.latents.items()):
        if name not in guided and not (site.is_enumerated and observed):
            raise ValueError(
                f"Site {name!r} is not drawn by the guide, and its data are missing. "
                f"{PASS_THE_DATA} If it is a latent, add it to the guide."
            )
