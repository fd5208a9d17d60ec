"""Predictions from a saved fit."""

import inspect
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray
from numpyro import handlers
from tqdm import tqdm

from numpyro_yoaso.analysis.batches import check_memory, collect, each_draw, seeds
from numpyro_yoaso.analysis.bearing import check_what_bears
from numpyro_yoaso.analysis.checks import as_key
from numpyro_yoaso.analysis.fates import Fates
from numpyro_yoaso.analysis.labels import SAMPLE_DIMS, Labels, axis_names, select, storable
from numpyro_yoaso.analysis.observations import Factors
from numpyro_yoaso.analysis.placement import Matching
from numpyro_yoaso.analysis.prediction_plan import Prediction
from numpyro_yoaso.analysis.record import ATTRIBUTE, Record, checksum
from numpyro_yoaso.analysis.saved import params_from
from numpyro_yoaso.core.errors import warn_of_draws
from numpyro_yoaso.core.layout import Args, Kwargs, Params
from numpyro_yoaso.core.options import check_no_collision, is_key
from numpyro_yoaso.core.staging import Compiler, Staged, shapes_of, stage
from numpyro_yoaso.density.arguments import adapt_arguments, model_call, named_leaves
from numpyro_yoaso.density.density import Arrays, Traced, trace_density
from numpyro_yoaso.density.description import Site
from numpyro_yoaso.density.replicas import warn_of_unsampled
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.density.slips import check_model

Groups = dict[str, xarray.Dataset]
_DRAWS_TO_SEARCH = 64  # for the rows that have failed
_DENSITIES = "predictions_log_likelihood"
_HOW_TO_ASK_FOR_LESS = (
    "Keep {count} draws or fewer, as with data.isel(draw=slice(n)), predict for fewer rows at a "
    "time, or choose sites with var_names."
)


def predict(
    model: Callable,
    data: xarray.DataTree,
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
) -> xarray.DataTree:
    """Run the model on new inputs, once for each draw of a saved fit.

    It needs no kernel, no guide and no training data. If the new inputs include outcomes, the group
    `predictions_log_likelihood` holds their pointwise log density. A mixture's labels are then
    summed out of it, and drawn given those outcomes.

    Args:
        model: The model that was fitted.
        data: What `to_arviz` returned, or its netCDF file read back.
        *args: The model's new arguments.
        extend: Plates or sites with added entries, which are drawn from the model given the fitted
            ones: new groups, or the next steps of a series. Without labels, the fitted come first.
        redraw: Plates or sites that are drawn afresh, such as a latent of each row.
        rng_key: Decides the draws. Calls on other arguments have other noise, with any key.
        coords: Labels, by dimension. Where the fit has labels too, entries are matched by label.
        dims: By site, names for its axes, as in `to_arviz`.
        factors: Which factors are a part of the likelihood.
        var_names: The sites to keep. By default the outcomes, the deterministic sites, and the
            latents that were extended or redrawn.
        progress_bar: Whether to show progress.
        **kwargs: The model's new keyword arguments.

    Returns:
        A copy of `data` with the group `predictions`, paired draw by draw with `posterior`.

    Raises:
        ValueError: If a latent or parameter is missing from `data`, or a table's columns have
            changed. If a latent may not be the fitted one, and is in neither `extend` nor `redraw`.
            If more than its prior bears on a fresh latent. If a prediction cannot be computed.
        IndexError: If an index is past the end of what it indexes, or a code is negative.
        MemoryError: Before any draw is made, if the output would not fit in memory.
    """
    if not (callable(model) and isinstance(data, xarray.DataTree) and "posterior" in data.children):
        raise TypeError("predict takes the model, then what to_arviz returned, then new arguments.")
    groups = {name: node.to_dataset() for name, node in data.children.items()}
    options = {"coords": coords, "dims": dims, "var_names": var_names, "rng_key": rng_key}
    check_no_collision(model, [name for name, v in options.items() if v is not None], "predict")
    extend, redraw = ([names] if isinstance(names, str) else names for names in (extend, redraw))
    if not data.attrs.get("ok", True):
        warn_of_draws(f"their verdict was {data.attrs.get('verdict')!r}. diagnose says why.", 3)
    posterior, coords = groups["posterior"].transpose(*SAMPLE_DIMS, ...), coords or {}
    # An instance need not be hashable.
    call = Compiler.of(model if inspect.isroutine(model) else type(model))
    count = (chains := posterior.sizes["chain"]) * posterior.sizes["draw"]

    with model_call(model, args, kwargs), tqdm(total=count, disable=not progress_bar) as bar:
        traced = _traced(model, args, kwargs, groups)
        dims = _all_dims(sites := traced.description.sites, posterior, dims or {})
        fates = _fates(traced, groups, coords, dims, extend, redraw)
        plan = Prediction.plan(call, traced, fates, factors or {})
        check_model(call, traced, "For a new group, enlarge its plate and name that in extend.")
        shown = {name: site for name, site in sites.items() if site.kind != "factor"}
        shown = {name: site for name, site in shown.items() if name not in traced.unsampled}
        warn_of_unsampled(traced.unsampled)
        chosen = [n for n in shown if n not in fates.kept or n in fates.extended]
        names = select(shown, chosen if var_names is None else var_names)
        labels = Labels(sites, {}, _fitted_coords(fates, posterior) | dict(coords), dims)
        stored = {name: posterior[storable(name)].values for name in fates.kept}
        stored = {name: values.reshape(count, *values.shape[2:]) for name, values in stored.items()}
        inputs = _seeds(as_key(rng_key), posterior, traced, coords), stored
        first = jax.tree.map(lambda rows: rows[0], inputs)
        check_what_bears(call, plan, first[1])

        checked: list[str] = []

        def per_draw(seeds: jax.Array, stored: Arrays) -> dict[str, Arrays]:
            values, densities, faults = plan.draw(seeds, stored)
            faults = {f"site {n!r}": v for n, v in faults.items() if n in (*names, *fates.outcomes)}
            faults |= {f"the log density of {n!r}": jnp.isnan(v) for n, v in densities.items()}
            # In the model's order, so that the first to fail is named.
            checked.extend(faults)
            return {
                "predictions": {name: values[name] for name in names},
                _DENSITIES: densities,
                "faults": faults,
                "has_failed": {name: own.any() for name, own in faults.items()},
            }

        whole = stage(per_draw, *shapes_of(first))
        program = whole.only(lambda outputs: {n: v for n, v in outputs.items() if n != "faults"})
        check_memory(program.shapes, count, _HOW_TO_ASK_FOR_LESS)
        arrays = collect(each_draw(call, program, program.width, [inputs]), count, bar)
        has_failed = arrays.pop("has_failed")
        if failed := next((name for name in checked if has_failed[name].any()), None):
            faults = whole.only(lambda outputs: outputs["faults"][failed])
            raise _failure(call, faults, failed, has_failed[failed], inputs)

    groups.pop(_DENSITIES, None)
    samples = {dim: posterior[dim].values for dim in SAMPLE_DIMS}
    for name, own in arrays.items():
        if own:
            groups[name] = labels.dataset(own, chains).assign_coords(samples)
    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=data.attrs), **groups})


def _traced(model: Callable, args: Args, kwargs: Kwargs, groups: Groups) -> Traced:
    params = params_from(groups["params"]) if "params" in groups else {}
    run = ModelRun.here(model, *adapt_arguments(model, args, kwargs))
    traced = trace_density(run.but(fixed=params | _bound_values(model)), replicates=True)
    names = traced.description.names_of("param", "mutable")
    if missing := [name for name in names if name not in traced.run.fixed]:
        raise ValueError(
            f"The saved fit lacks the model's parameters {missing}. Export it again with "
            "to_arviz, or bind them with numpyro.handlers.substitute(model, result.params)."
        )
    return traced


def _all_dims(
    sites: Mapping[str, Site], posterior: xarray.Dataset, dims: Mapping[str, Sequence[str]]
) -> dict[str, Sequence[str]]:
    """A name for every axis of the sites in `dims`, and of those that the fit had names for."""
    found: dict[str, Sequence[str]] = {}
    for name, site in sites.items():
        shape = site.broadcast_shape
        if name in dims:
            found[name] = axis_names(
                name, shape, [*map(site.plate_at, range(len(shape)))], dims[name]
            )
        elif site.kind in ("continuous", "discrete") and storable(name) in posterior:
            fitted = [*map(str, posterior[storable(name)].dims[2:])]
            found |= {name: fitted} if len(fitted) == len(shape) else {}
    return found


def _fates(
    traced: Traced,
    groups: Groups,
    coords: Mapping[str, Any],
    dims: Mapping[str, Sequence[str]],
    extend: Sequence[str],
    redraw: Sequence[str],
) -> Fates:
    posterior = groups["posterior"].transpose(*SAMPLE_DIMS, ...)
    record, observed = Record.of(traced), groups.get("observed_data", xarray.Dataset())
    known = {*observed, *groups.get("log_likelihood", ())}
    outcomes = [
        n for n in traced.description.sites if {storable(n), storable(f"{n}_observed")} & known
    ]
    fitted = Record.from_text(posterior.attrs[ATTRIBUTE]) if ATTRIBUTE in posterior.attrs else None
    matching = Matching(posterior, fitted.labelled if fitted else (), coords, dims)
    if fitted:
        fitted.check_tables(
            record, outcomes, [[*map(str, own)] for own in matching.matched.values()]
        )
        replaced = fitted.replaced(record)
    else:  # An older file has only its outcomes to go by.
        replaced = record.unlike([each.values for each in observed.values()])
    return Fates.of(traced, matching, outcomes, replaced, extend, redraw)


def _seeds(
    rng_key: jax.Array, posterior: xarray.Dataset, traced: Traced, coords: Mapping[str, Any]
) -> np.ndarray:
    """They go by a draw's labels and by the model's numbers, so each batch has its own noise."""
    pairs = pd.MultiIndex.from_product([posterior[dim].values for dim in SAMPLE_DIMS])
    ids = pd.util.hash_pandas_object(pairs).to_numpy().astype(np.uint32)
    leaves = named_leaves(traced.run.model, traced.run.args, traced.run.kwargs).values()
    labels = (pd.util.hash_pandas_object(pd.Index(np.ravel(own))) for own in coords.values())
    arrays = (a for a in traced.density.program.constants if not is_key(a))
    numbers = [*filter(np.isscalar, leaves), *map(checksum, (*arrays, *labels))]
    streams = zlib.crc32(repr(numbers).encode()), 3
    return np.stack([seeds(rng_key, stream, ids) for stream in streams], 1)


def _failure(
    call: Compiler, faults: Staged, name: str, has_failed: np.ndarray, inputs: tuple
) -> ValueError:
    some = jax.tree.map(lambda rows: rows[has_failed][:_DRAWS_TO_SEARCH], inputs)
    found = np.any([each.any(0) for each in each_draw(call, faults, faults.width, [some])], 0)
    places = np.argwhere(found) if found.ndim > 1 else np.flatnonzero(found)
    rows = " ".join(np.array2string(places, threshold=12, separator=", ").split())
    return ValueError(
        f"In {has_failed.sum():,} of {len(has_failed):,} draws, {name} cannot be computed at rows "
        f"{rows}. Look for NaN in those rows, for parameters that are not valid, and for a "
        "covariance that needs more jitter or numpyro.enable_x64()."
    )


def _bound_values(model: Callable) -> Params:
    """Those that `substitute` handlers around the model give it."""
    if not isinstance(model, handlers.Messenger):
        return {}
    own = model.data if isinstance(model, handlers.substitute) else None
    return _bound_values(model.fn) | (own or {})


def _fitted_coords(fates: Fates, posterior: xarray.Dataset) -> dict[str, np.ndarray]:
    """The labels of the dimensions whose entries are still the fitted ones."""
    axes = [axis for own in fates.kept.values() for axis in own.axes]
    return {
        axis.dim: posterior[axis.dim].values
        for axis in axes
        if axis.dim in posterior.coords and posterior.sizes[axis.dim] == len(axis.source)
    }
