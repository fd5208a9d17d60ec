"""What one call of a kernel has to work with."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.infer import ELBO

from numpyro_yoaso.core.errors import FitError
from numpyro_yoaso.core.layout import Args, Kwargs, Params
from numpyro_yoaso.core.results import Failure
from numpyro_yoaso.core.staging import Compiler, stage
from numpyro_yoaso.density import faults
from numpyro_yoaso.density.density import Traced, trace_density
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.density.sites import observe_numbers
from numpyro_yoaso.guides import AutoMixed
from numpyro_yoaso.guides.reading import Reading
from numpyro_yoaso.guides.stock import Marginals
from numpyro_yoaso.svi.acceptance import Acceptance
from numpyro_yoaso.svi.convergence import Outcome
from numpyro_yoaso.svi.objective import Draws, Optimizer
from numpyro_yoaso.svi.plan import Plan
from numpyro_yoaso.svi.settings import Settings
from numpyro_yoaso.svi.shrinkage import Shrinkage
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.step import Step


@dataclasses.dataclass(frozen=True)
class Parts:
    """What the user gave a kernel, and the arguments of this call."""

    model: Callable
    guide: Callable
    optim: Any
    loss: ELBO
    settings: Settings
    args: Args
    kwargs: Kwargs
    forward_mode: bool
    call: Compiler
    init_params: Params
    deadline: float | None

    @property
    def reading(self) -> Reading:
        """That of the default guide."""
        assert isinstance(self.guide, AutoMixed) and self.guide.reading
        return self.guide.reading

    def but(self, **changes: Any) -> Parts:
        return dataclasses.replace(self, **changes)

    @property
    def run(self) -> ModelRun:
        return ModelRun.here(self.model, self.args, self.kwargs)

    @functools.cached_property
    def traced(self) -> Traced:
        """The model's one trace, for its checks, its starts and its map."""
        return trace_density(
            self.run.but(fixed=self.init_params), frees_parameters=True, places=True
        )

    def explain(self, params: Params, state: State) -> FitError:
        """The error for a fit that can take no step from `state`."""
        state = state._replace(failures_in_a_row=jnp.zeros_like(state.failures_in_a_row))
        params, model = params | (state.mutable_state or {}), observe_numbers(self.model)
        return faults.explain(model, self.guide, params, self.args, self.kwargs, state)

    def step(self, draws: Draws, optimizer: Optimizer, plan: Plan) -> Step:
        settings, tempering = self.settings, self.settings.tempering
        if tempering is not None:
            schedule = tempering if callable(tempering) else lambda _, fixed=tempering: fixed
            tempering = stage(schedule, np.int32(1))
        return Step(
            draws,
            optimizer,
            Acceptance(settings.acceptance, settings.form, tempering),
            Shrinkage(settings.shrinkage, max(50 // draws.count, 10)),
            settings.average,
            plan.leniency,
        )


def with_cause(outcome: Outcome, parts: Parts, params: Params) -> Outcome:
    """`outcome`, with what the model and the fitted parameters say of it."""
    if outcome.failure:
        return outcome
    marginals = Marginals.of(parts.guide, params)
    means, sds = marginals.moments(params)
    is_lost = marginals.packing.split(sds < 2 * np.spacing(np.abs(means)))
    flat = [
        n
        for n, site in parts.traced.description.latents.items()
        if site.family == "ImproperUniform"
    ]
    if names := ", ".join(name for name, entries in is_lost.items() if entries.any()):
        way_out = "Call numpyro.enable_x64(), or centre" if means.itemsize < 8 else "Centre"
        status = (
            f"not converged: the posterior of {names} is narrower than {means.dtype} can resolve "
            f"at its size. {way_out} the data."
        )
        outcome = outcome._replace(converged=False, status=status, failure=Failure.TOO_COARSE)
    if flat and not outcome.converged:
        hint = f"The flat prior on {', '.join(flat)} may leave the posterior improper."
        return outcome._replace(status=f"{outcome.status} {hint}")
    return outcome
