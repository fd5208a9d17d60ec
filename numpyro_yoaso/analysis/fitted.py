"""A fitted model and its guide, on all the rows of the data."""

import copy
import dataclasses
from collections.abc import Callable, Mapping

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoGuide
from numpyro.infer.svi import SVIRunResult

from numpyro_yoaso.analysis import checks
from numpyro_yoaso.analysis.draws import GuideDraws, MappedDraws, TracedDraws, TracedGuide
from numpyro_yoaso.core.layout import Args, Kwargs, Params
from numpyro_yoaso.core.results import Result
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.arguments import adapt_arguments, array_shapes
from numpyro_yoaso.density.density import Traced, trace_density
from numpyro_yoaso.density.joint import Joint, Treatment
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.guides import AutoMixed
from numpyro_yoaso.guides.stock import parts_of


@dataclasses.dataclass(frozen=True)
class Fitted:
    """What every view of a result starts from.

    Attributes:
        traced: The model, with the inputs that `draws` gives.
        params: The fitted parameters and mutable state.
        wants_chains: Whether they run unasked, as they do for the default guide.
    """

    traced: Traced
    draws: GuideDraws
    params: Params
    call: Compiler
    wants_chains: bool

    def retraced(
        self, given: Mapping[str, jax.ShapeDtypeStruct] | None = None, replicates: bool = False
    ) -> tuple[Traced, Joint]:
        """The model with other inputs: these latents by value, and the rest unconstrained."""
        traced = trace_density(self.traced.run, given=given, replicates=replicates)
        return traced, Joint(traced.density, Treatment.of(self.call, traced, given or ()))


def restore(
    kernel: SVI, result: SVIRunResult, args: Args, kwargs: Kwargs, replicates: bool = False
) -> Fitted:
    """Join a kernel, its result and the data, once the data prove to be those that were fitted.

    The kernel and its guide stay as they are.
    """
    if np.ndim(result.losses) != 1:
        raise ValueError("This result holds a batch of fits. Pass one of them.")
    if getattr(kernel.loss, "multi_sample_guide", False):
        raise NotImplementedError("A multi_sample_guide has no single draw to export or weigh.")
    model, guide, call = kernel.model, kernel.guide, Compiler.of(kernel)
    args, kwargs = adapt_arguments(model, args, dict(**kwargs, **kernel.static_kwargs))
    params = {**result.params, **(getattr(result.state, "mutable_state", None) or {})}
    if isinstance(result, Result):
        checks.check_argument_shapes(result.data_shapes, array_shapes(model, args, kwargs))
    run = ModelRun.here(checks.with_fitted_params(model, params), args, kwargs).but(fixed=params)

    if is_default := isinstance(guide, AutoMixed):
        traced = checks.on_all_rows(trace_density(run, replicates=replicates))
        reading = guide.reading_of(traced)
        if not reading.gaussian.fits(params):
            raise ValueError(
                "The model has other latents on these arguments than were fitted, as happens when "
                f"data are missing. {checks.PASS_THE_DATA}"
            )
        if reading.gaussian.packing.size and not reading.treatment.mean_field:
            return Fitted(traced, MappedDraws(call, traced, reading, params), params, call, True)
        guide = guide.on(reading)

    own = TracedGuide.of(call, _set_up(guide, run), run)
    if own.scale != 1:
        run = run.but(model=handlers.scale(run.model, 1 / own.scale))
    traced = trace_density(run, given=own.shapes, replicates=replicates)
    if isinstance(guide, AutoGuide) and not is_default and guide.prototype_trace:
        checks.check_against_prototype(guide.prototype_trace, traced.description)
    checks.check_sites(checks.on_all_rows(traced).description, own.shapes)
    return Fitted(traced, TracedDraws(call, traced, own), params, call, is_default)


def _set_up(guide: Callable, run: ModelRun) -> Callable:
    """An autoguide keeps the first data that it sees, so a fresh one is copied first."""
    if any(not isinstance(p, AutoMixed) and p.prototype_trace is None for p in parts_of(guide)):
        guide = copy.deepcopy(guide)
        handlers.seed(guide, 0)(*run.args, **run.kwargs)
    return guide
