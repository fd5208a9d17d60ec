"""Checks on the options that users pass."""

import annotationlib
import inspect
import math
import numbers
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from numpyro_yoaso.core.layout import Args, Kwargs


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")


def check_positive(name: str, value: Any) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0 < value < math.inf):
        raise ValueError(f"{name} must be a positive number, not {value!r}.")


def deadline_after(max_seconds: float | None) -> float | None:
    """As a `time.monotonic()`."""
    if max_seconds is None:
        return None
    check_positive("max_seconds", max_seconds)
    if jax.process_count() > 1:
        raise ValueError("max_seconds needs one process, as the clocks of several would disagree.")
    return time.monotonic() + max_seconds


def check_choice(name: str, value: object, choices: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, not {value!r}.")


def is_key(value: object) -> bool:
    dtype: Any = getattr(value, "dtype", None)
    is_jax = isinstance(value, jax.Array)
    return dtype == np.uint32 or (is_jax and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def check_start(rng_key: object, init_state: object = None) -> None:
    if init_state is not None:
        if not hasattr(init_state, "rng_key"):
            raise TypeError(f"init_state must be result.state, not a {type(init_state).__name__}.")
        return
    if not is_key(rng_key):
        raise TypeError(
            "The first argument must be a JAX key such as jax.random.key(0), not this "
            f"{type(rng_key).__name__}."
        )


def signature_of(model: Callable, follow_wrapped: bool = True) -> inspect.Signature:
    """Its annotations are left unevaluated, as they may name what only a type checker imports."""
    as_text = annotationlib.Format.STRING
    return inspect.signature(model, follow_wrapped=follow_wrapped, annotation_format=as_text)


def check_fit_arguments(model: Callable, args: Args, kwargs: Kwargs) -> None:
    try:
        signature_of(model, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"The model cannot take these arguments: {error}. Unlike run, fit takes no number of "
            "steps, only a limit, max_steps."
        ) from None


def check_no_collision(model: Callable, options: Iterable[str], owner: str) -> None:
    """Refuse a keyword that could be meant for the model as well as for `owner`."""
    parameters = signature_of(model).parameters
    for name in options:
        if name in parameters:
            raise TypeError(
                f"{name!r} is both an option of {owner} and a parameter of the model. Pass the "
                "model's value by position, bind it with functools.partial under another name, or "
                "rename the parameter."
            )


def check_fit_options(model: Callable, options: dict[str, Any], is_resuming: bool) -> None:
    given = {name: value for name, value in options.items() if value is not None}
    check_no_collision(model, given, "fit")
    for name, value in given.items():
        (check_positive if name in ("tolerance", "max_seconds") else check_count)(name, value)
    if is_resuming and given.get("num_starts", 1) > 1:
        raise ValueError("init_state goes on from one start, so num_starts cannot be above 1.")
