"""What one call of a kernel has to work with."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.core.staging import Compiler, stage
from numpyro_yoaso.density import faults
from numpyro_yoaso.density.arguments import check_integers, named_arrays
from numpyro_yoaso.density.description import Description, describe
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.density.sites import observe_numbers
from numpyro_yoaso.guides import AutoMixed
from numpyro_yoaso.guides.reading import Reading
from numpyro_yoaso.guides.stock import blocks_of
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
    guide: Any
    optim: Any
    loss: Any
    settings: Settings
    args: tuple
    kwargs: dict[str, Any]
    forward_mode: bool
    call: Compiler

    @property
    def reading(self) -> Reading:
        """That of the default guide."""
        assert isinstance(self.guide, AutoMixed) and self.guide.reading
        return self.guide.reading

    def but(self, **changes: Any) -> "Parts":
        return dataclasses.replace(self, **changes)

    @property
    def run(self) -> ModelRun:
        return ModelRun.here(self.model, self.args, self.kwargs)

    def check_integers(self, program: Any) -> None:
        check_integers(self.model, self.args, self.kwargs, jax.tree.leaves(program))

    def count_rows(self, description: Description) -> int:
        arrays = named_arrays(self.model, self.args, self.kwargs).values()
        shapes = [*map(np.shape, arrays), *(site.shape for site in description.sites.values())]
        return max((shape[0] for shape in shapes if shape), default=1)

    def explain(self, params: dict, state: State) -> Exception:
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


def with_cause(outcome: Outcome, parts: Parts, params: dict[str, Any]) -> Outcome:
    """`outcome`, with what the model and the fitted parameters say of it."""
    if outcome.status.startswith("diverged"):
        return outcome
    for block in (block for block in blocks_of(parts.guide, params) if block.scale):
        loc, scale = np.ravel(params[block.loc]), np.asarray(params[block.scale])  # type: ignore[index]
        sds = np.linalg.norm(scale.astype(float), axis=1) if block.is_full_rank else scale.ravel()
        is_lost = sds < 2 * np.spacing(np.abs(loc))
        if names := [name for name, entries in block.entries.items() if is_lost[entries].any()]:
            way_out = "Call numpyro.enable_x64(), or centre" if loc.itemsize < 8 else "Centre"
            status = (
                f"not converged: the posterior of {', '.join(names)} is narrower than {loc.dtype} "
                f"can resolve at its size. {way_out} the data."
            )
            return outcome._replace(converged=False, status=status)
    sites = {} if outcome.converged else describe(parts.run).latents
    if flat := ", ".join(name for name, site in sites.items() if site.is_flat):
        hint = (
            f"If the gap does not fall, the flat prior on {flat} may leave the posterior improper."
        )
        return outcome._replace(status=f"{outcome.status} {hint}")
    return outcome
