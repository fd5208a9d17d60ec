"""A fitted model and guide, run on all the rows of their data."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoGuide, AutoLaplaceApproximation
from numpyro.infer.svi import SVIRunResult
from numpyro.primitives import Messenger

from numpyro_yoaso.analysis import checks
from numpyro_yoaso.core import keys
from numpyro_yoaso.core.compat import latent_site_name
from numpyro_yoaso.core.results import Result
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.arguments import adapt_arguments, array_shapes
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.density.sites import observe_numbers
from numpyro_yoaso.guides import AutoMixed
from numpyro_yoaso.guides.stock import parts_of


class _AfterFit(Messenger):
    """Lift subsampling, and check each parameter against its fitted value."""

    def __init__(self, fn: Callable, fitted: "Fitted") -> None:
        self.fitted = fitted
        super().__init__(fn)

    def process_message(self, msg: dict) -> None:
        if msg["type"] == "plate":
            size = msg["args"][0]
            msg["args"], msg["value"] = (size, size), jax.numpy.arange(size)
        elif msg["type"] == "param":
            checks.check_param(msg, self.fitted.params)
        elif msg["type"] == "sample":
            msg["fn"] = self.fitted.posteriors.get(msg["name"], msg["fn"])


@dataclasses.dataclass(frozen=True)
class Fitted:
    """A model and its guide, with everything that they read.

    Attributes:
        params: The fitted parameters and mutable state.
        posteriors: By site, distributions that a guide uses only after the fit.
        call: Where compiled code is kept.
    """

    model: Callable
    guide: Callable
    args: tuple
    kwargs: dict[str, Any]
    params: dict[str, Any]
    posteriors: dict[str, Any]
    call: Compiler

    def bind(self, program: Callable, rng_key: jax.Array) -> Callable[[], Any]:
        """`program` with its arguments, its fitted parameters, a seed, and no subsampling."""
        # A program writes to its mutable state in place, so it gets a copy.
        params = jax.tree.map(lambda leaf: leaf, self.params)
        with_params = handlers.substitute(keys.accept_point_keys(observe_numbers(program)), params)
        seeded = handlers.seed(_AfterFit(with_params, self), rng_key)
        return lambda: seeded(*self.args, **self.kwargs)

    def trace_guide(self, rng_key: jax.Array) -> dict:
        return handlers.trace(self.bind(self.guide, rng_key)).get_trace()

    def trace_model(self, rng_key: jax.Array, latents: dict[str, Any]) -> dict:
        model = handlers.substitute(self.bind(self.model, rng_key), latents)
        return handlers.trace(model).get_trace()


def restore(kernel: SVI, result: SVIRunResult, args: tuple, kwargs: dict) -> Fitted:
    """Join a kernel, its result and the data, once the data prove to be those that were fitted.

    The kernel and its guide stay as they are.
    """
    if np.ndim(result.losses) != 1:
        raise ValueError("This result holds a batch of fits. Pass one of them.")
    if getattr(kernel.loss, "multi_sample_guide", False):
        raise NotImplementedError("A multi_sample_guide has no single draw to export or weigh.")
    model, guide = kernel.model, kernel.guide
    args, kwargs = adapt_arguments(model, args, dict(**kwargs, **kernel.static_kwargs))
    params = {**result.params, **(getattr(result.state, "mutable_state", None) or {})}
    if isinstance(result, Result):
        checks.check_argument_shapes(result.data_shapes, array_shapes(model, args, kwargs))

    if isinstance(guide, AutoMixed):
        reading = guide.read(args, kwargs)
        if not reading.gaussian.fits(params):
            raise ValueError(
                "The model has other latents on these arguments than were fitted, as happens when "
                f"data are missing. {checks.PASS_THE_DATA}"
            )
        guide = guide.on(reading)
    elif isinstance(guide, AutoGuide) and guide.prototype_trace:
        run, prototype = ModelRun.here(model, args, kwargs), guide.prototype_trace
        with numpyro.validation_enabled(False):
            jax.eval_shape(lambda: checks.check_against_prototype(prototype, run.trace_at_zero()))
    elif any(part.prototype_trace is None for part in parts_of(guide)):
        # An autoguide keeps the first data that it sees.
        guide = copy.deepcopy(guide)
        handlers.seed(guide, 0)(*args, **kwargs)

    # Called as a guide, AutoLaplaceApproximation yields only its mode.
    posteriors = {
        latent_site_name(part): part.get_posterior(result.params)
        for part in parts_of(guide)
        if isinstance(part, AutoLaplaceApproximation)
    }
    return Fitted(model, guide, args, kwargs, params, posteriors, Compiler.of(kernel))
