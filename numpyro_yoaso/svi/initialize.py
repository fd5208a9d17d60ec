"""The first state and the plan, for any guide."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from types import UnionType

import jax
import numpy as np
import numpyro
from numpyro.distributions.transforms import (
    ExpTransform,
    IdentityTransform,
    SoftplusTransform,
)
from numpyro.infer.autoguide import AutoLowRankMultivariateNormal

from numpyro_yoaso.core.chunks import chunk_size_for
from numpyro_yoaso.core.compat import is_transforming
from numpyro_yoaso.core.layout import Layout
from numpyro_yoaso.density import faults
from numpyro_yoaso.density.arguments import map_arguments, named_arrays
from numpyro_yoaso.density.description import describe
from numpyro_yoaso.density.sites import observe_numbers, sample_sites
from numpyro_yoaso.guides import AutoMixed
from numpyro_yoaso.guides.stock import blocks_of, parts_of, starting_near_zero
from numpyro_yoaso.svi.assembly import Assembly, ParamFrame, Setup
from numpyro_yoaso.svi.geometry import FullRank, Geometry, Scale
from numpyro_yoaso.svi.initialization import Initialization
from numpyro_yoaso.svi.parts import Parts
from numpyro_yoaso.svi.plan import Plan, Problem
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.step import Step


def initialize(
    parts: Parts, rng_key: jax.Array, chooses_loss: bool, obstacle: str
) -> tuple[Assembly, State]:
    """NumPyro's own initialization, tried again where it refuses a model that can be fitted.

    `obstacle` is what kept the guide from having a transport map, if anything did.
    """
    attempt = functools.partial(_initialize, rng_key, chooses_loss, obstacle)
    # NumPyro refuses a first draw that is out of range, though most others may be fine.
    for validation in contextlib.nullcontext(), numpyro.validation_enabled(False):
        try:
            with validation:
                return attempt(parts)
        except (RuntimeError, ValueError) as error:
            if not faults.is_about_values(error):
                raise
    try:
        with numpyro.validation_enabled(False), starting_near_zero(parts.guide):
            return attempt(parts)
    except (RuntimeError, ValueError) as error:
        fault = faults.explain(parts.model, None, {}, parts.args, parts.kwargs, None)
        if fault.site is None:
            raise
        # The state that the data would have given without their NaNs.
        args, kwargs = map_arguments(faults.fill_in, (parts.args, parts.kwargs))
        with contextlib.suppress(RuntimeError, ValueError):
            assembly, state = attempt(parts.but(args=args, kwargs=kwargs))
            fault.state = state._replace(frame=assembly.frame)
        raise fault from error


def _initialize(
    rng_key: jax.Array, chooses_loss: bool, obstacle: str, parts: Parts
) -> tuple[Assembly, State]:
    model, guide = observe_numbers(parts.model), parts.guide
    call = parts.call if isinstance(guide, AutoMixed) and not is_transforming() else None
    given = rng_key, parts.init_params or None, parts.args, parts.kwargs
    found = Initialization.run(model, guide, parts.loss, *given, call)
    if chooses_loss and type(loss := found.default_loss()) is not type(parts.loss):
        parts = parts.but(loss=loss)
    found.check(parts.loss)
    params, description = found.params, describe(found.model_trace)
    geometry = geometry_of(guide, found)
    reading = guide.reading if isinstance(guide, AutoMixed) else None
    drawn = sum(np.size(site["value"]) for site in sample_sites(found.guide_trace))
    values = (
        reading.num_runs * (description.num_values + 1)
        if reading
        else description.num_values + drawn
    )
    problem = Problem(
        guide=reading.summary if reading else getattr(guide, "__name__", type(guide).__name__),
        geometry=geometry,
        num_values=description.num_values,
        values_per_draw=max(values, 1),
        num_data=sum(a.size for a in named_arrays(parts.model, parts.args, parts.kwargs).values()),
        plates=found.random_plates,
        takes_all_rows=bool(found.subsampled) and parts.traced.has_all_rows,
        is_smooth=found.is_smooth(parts.loss),
        is_mixture=bool(description.component_counts),
    )
    plan = Plan.of(problem)
    if obstacle:
        plan = dataclasses.replace(plan, guide=f"{plan.guide}; no transport map, as {obstacle}")
    if parts.optim is not None:
        plan = dataclasses.replace(plan, leniency=1.0)
    frame = ParamFrame(geometry.layout, found.transforms)
    assembly = Assembly(parts, Setup(geometry, frame, plan, chunk_size_for(values)))
    x = parts.call(Layout.flatten, geometry.layout, params)
    return assembly, parts.call(Step.start_at, assembly.step, x, found.mutable_state, found.rng_key)


def geometry_of(guide: Callable, found: Initialization) -> Geometry:
    """The natural coordinates of the parameters."""
    params, transforms, subsampled = found.params, found.transforms, found.subsampled

    def transformed_by(kind: type | UnionType) -> tuple[str, ...]:
        return tuple(name for name in params if isinstance(transforms[name], kind))

    layout, blocks, parts = Layout.of(params), [*blocks_of(guide, params)], [*parts_of(guide)]
    positive = transformed_by(ExpTransform | SoftplusTransform)
    # A low-rank guide's scales are only a part of its standard deviations.
    low_rank = [p for p in parts if isinstance(p, AutoLowRankMultivariateNormal)]
    partial = [f"{p.prefix}_scale" for p in low_rank]
    scales = [b for b in blocks if b.scale in positive and b.scale not in partial]
    readings = [part.reading for part in parts if isinstance(part, AutoMixed) and part.reading]
    shapes = zip(layout.names, layout.shapes, strict=True)
    return Geometry(
        layout,
        tuple(FullRank(b.loc, b.scale, transforms[b.scale]) for b in blocks if b.is_full_rank),  # type: ignore[arg-type, index]
        tuple(Scale(b.scale, b.loc, transforms[b.scale]) for b in scales if b.scale),
        tuple(r.logit_name(name) for r in readings for name in r.treatment.mean_field),
        tuple(name for name, shape in shapes if {*subsampled.values()} & {*shape}),
        tuple(block.loc for block in blocks),
        transformed_by(IdentityTransform),
        positive,
        found.weights(
            {block.loc for block in blocks} | {f"{p.prefix}_cov_factor" for p in low_rank}
        ),
        bool(subsampled),
    )
