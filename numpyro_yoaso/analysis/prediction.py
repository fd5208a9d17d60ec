"""Predictions from a saved fit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xarray
from numpyro import handlers
from tqdm import tqdm

from numpyro_yoaso.analysis.batches import check_memory, collect, each_draw, seeds
from numpyro_yoaso.analysis.checks import as_key
from numpyro_yoaso.analysis.labels import SAMPLE_DIMS, Labels, select, storable
from numpyro_yoaso.analysis.observations import Factors
from numpyro_yoaso.analysis.prediction_plan import Prediction
from numpyro_yoaso.analysis.saved import params_from
from numpyro_yoaso.core.compat import arviz_container, arviz_groups
from numpyro_yoaso.core.errors import warn_of_draws
from numpyro_yoaso.core.layout import Params
from numpyro_yoaso.core.options import check_no_collision
from numpyro_yoaso.core.staging import Compiler, shapes_of, stage
from numpyro_yoaso.density.arguments import adapt_arguments, model_call
from numpyro_yoaso.density.density import SEED, Arrays, trace_density
from numpyro_yoaso.density.replicas import warn_of_unsampled
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.density.slips import check_model

_DENSITIES = "predictions_log_likelihood"
_HOW_TO_ASK_FOR_LESS = (
    "Keep {count} draws or fewer, as with data.isel(draw=slice(n)), predict for fewer rows at a "
    "time, or choose sites with var_names."
)


def predict(
    model: Callable,
    data: Any,
    /,
    *args: Any,
    extend: Sequence[str] = (),
    redraw: Sequence[str] = (),
    rng_key: jax.Array | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    var_names: Sequence[str] | None = None,
    factors: Factors | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> Any:
    """Run the model on new inputs, once for each draw of a saved fit.

    It needs no kernel, no guide and no training data. If the new inputs include outcomes, the group
    `predictions_log_likelihood` holds their pointwise log density. A mixture's labels are then
    summed out of it, and drawn given those outcomes.

    Args:
        model: The model that was fitted.
        data: What `to_arviz` returned, or its netCDF file read back.
        *args: The model's new arguments.
        extend: Plates or sites whose first entries are the fitted ones. Any others are drawn from
            the model given those: new groups, or the next steps of a series.
        redraw: Plates or sites that are drawn afresh, such as a latent of each row.
        rng_key: Decides the draws. The default is a fixed key.
        coords: As in `to_arviz`, like the next two.
        dims: By site, names for its axes.
        factors: Which factors are a part of the likelihood.
        var_names: The sites to keep. By default the outcomes, the deterministic sites, and the
            latents that were extended or redrawn.
        progress_bar: Whether to show progress.
        **kwargs: The model's new keyword arguments.

    Returns:
        A container like `data`, with the group `predictions`, paired draw by draw with `posterior`.

    Raises:
        ValueError: If a latent or parameter is missing from `data`. If a latent has changed shape
            or lies in the plate of the predicted rows, and is in neither `extend` nor `redraw`.
        IndexError: If an index runs past the end of what it indexes.
        MemoryError: Before any draw is made, if the output would not fit in memory.
    """
    groups = arviz_groups(data)
    if not callable(model) or "posterior" not in groups:
        raise TypeError("predict takes the model, then what to_arviz returned, then new arguments.")
    options = {"coords": coords, "dims": dims, "var_names": var_names, "rng_key": rng_key}
    check_no_collision(model, [name for name, v in options.items() if v is not None], "predict")
    extend, redraw = ([names] if isinstance(names, str) else names for names in (extend, redraw))
    if not data.attrs.get("ok", True):
        warn_of_draws(f"their verdict was {data.attrs.get('verdict')!r}. diagnose says why.", 3)
    posterior = groups["posterior"].transpose(*SAMPLE_DIMS, ...)
    outcomes = {*groups.get("observed_data", ()), *groups.get("log_likelihood", ())}
    call, chains = Compiler.of(model), posterior.sizes["chain"]
    count = chains * posterior.sizes["draw"]

    with model_call(model, args, kwargs), tqdm(total=count, disable=not progress_bar) as bar:
        params = params_from(groups["params"]) if "params" in groups else {}
        run = ModelRun.here(model, *adapt_arguments(model, args, kwargs))
        traced = trace_density(run.but(fixed=params | _bound_values(model)), replicates=True)
        plan = Prediction.plan(
            call,
            traced,
            lambda name: (
                posterior[storable(name)].shape[2:] if storable(name) in posterior else None
            ),
            lambda name: bool({storable(name), storable(f"{name}_observed")} & outcomes),
            extend,
            redraw,
            factors or {},
        )
        check_model(call, traced, "For a new group, enlarge its plate and name that in extend.")
        stored = {name: posterior[storable(name)].values for name in plan.kept}
        stored = {name: values.reshape(count, *values.shape[2:]) for name, values in stored.items()}
        examples = shapes_of({name: values[0] for name, values in stored.items()})
        variables = traced.description.sites
        shown = {name: site for name, site in variables.items() if site.kind != "factor"}
        shown = {name: site for name, site in shown.items() if name not in traced.unsampled}
        warn_of_unsampled(traced.unsampled)
        chosen = [n for n in shown if n not in plan.kept or n in plan.extended]
        names = select(shown, chosen if var_names is None else var_names)
        labels = Labels(
            variables, {}, _fitted_coords(plan, posterior, redraw) | dict(coords or {}), dims or {}
        )

        def per_draw(seed: jax.Array, stored: Arrays) -> dict[str, Arrays]:
            values, densities = plan.draw(seed, stored)
            return {"predictions": {name: values[name] for name in names}, _DENSITIES: densities}

        program = stage(per_draw, SEED, examples)
        check_memory(program.shapes, count, _HOW_TO_ASK_FOR_LESS)
        inputs = seeds(as_key(rng_key), 3, np.arange(count)), stored
        arrays = collect(each_draw(call, program, program.width, [inputs]), count, bar)

    groups.pop(_DENSITIES, None)
    samples = {dim: posterior[dim].values for dim in SAMPLE_DIMS}
    for name, own in arrays.items():
        if own:
            groups[name] = labels.dataset(own, chains).assign_coords(samples)
    return arviz_container(groups, dict(data.attrs))


def _bound_values(model: Callable) -> Params:
    """Those that `substitute` handlers around the model give it."""
    if not isinstance(model, handlers.Messenger):
        return {}
    own = model.data if isinstance(model, handlers.substitute) else None
    return _bound_values(model.fn) | (own or {})


def _fitted_coords(
    plan: Prediction, posterior: xarray.Dataset, redraw: Sequence[str]
) -> dict[str, np.ndarray]:
    """The labels of the plates whose entries are still the fitted ones."""
    sites = plan.traced.description.sites
    frames = {f.name: f.size for name in plan.kept for f in sites[name].frames}
    return {
        name: posterior[name].values
        for name, size in frames.items()
        if name in posterior.coords and posterior.sizes[name] == size and name not in redraw
    }
