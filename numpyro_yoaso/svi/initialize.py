"""The first state and the plan, for any guide."""

import contextlib
import dataclasses
import functools

import jax
import numpy as np
import numpyro

from numpyro_yoaso.core.chunks import chunk_size_for
from numpyro_yoaso.core.layout import Layout
from numpyro_yoaso.density import faults
from numpyro_yoaso.density.arguments import is_array, named_arrays
from numpyro_yoaso.density.description import describe_trace, takes_all_rows
from numpyro_yoaso.density.sites import observe_numbers, sample_sites
from numpyro_yoaso.guides import AutoMixed
from numpyro_yoaso.guides.components import Components, marginals
from numpyro_yoaso.guides.stock import geometry_of, starting_near_zero
from numpyro_yoaso.guides.transported import is_transport_name
from numpyro_yoaso.svi.general import Assembly, Setup
from numpyro_yoaso.svi.initialization import Initialization
from numpyro_yoaso.svi.parts import Parts
from numpyro_yoaso.svi.plan import Plan, Problem
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.step import Step


def initialize(
    parts: Parts, rng_key: jax.Array, init_params: dict | None, chooses_loss: bool, obstacle: str
) -> tuple[Assembly, State]:
    """NumPyro's own initialization, tried again where it refuses a model that can be fitted.

    `obstacle` is what kept the guide from having a transport map, if anything did.
    """
    attempt = functools.partial(_initialize, rng_key, init_params, chooses_loss, obstacle)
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
        args, kwargs = jax.tree.map(faults.fill_in, (parts.args, parts.kwargs))
        with contextlib.suppress(RuntimeError, ValueError):
            fault.state = attempt(parts.but(args=args, kwargs=kwargs))[1]
        raise fault from error


def _initialize(
    rng_key: jax.Array, init_params: dict | None, chooses_loss: bool, obstacle: str, parts: Parts
) -> tuple[Assembly, State]:
    model, guide = observe_numbers(parts.model), parts.guide
    found = Initialization.run(
        model, guide, parts.loss, rng_key, init_params, parts.args, parts.kwargs
    )
    if chooses_loss and type(loss := found.default_loss()) is not type(parts.loss):
        parts = parts.but(loss=loss)
    found.check(parts.loss)
    fixed = {name: v for name, v in found.params.items() if is_transport_name(name)}
    params = {name: v for name, v in found.params.items() if name not in fixed}
    geometry = geometry_of(guide, params, found.transforms, found.subsampled)
    description = describe_trace(found.model_trace)
    reading = guide.reading if isinstance(guide, AutoMixed) else None
    drawn = sum(np.size(site["value"]) for site in sample_sites(found.guide_trace))
    values = reading.values_per_draw if reading else description.num_values + drawn
    problem = Problem(
        guide=reading.summary if reading else getattr(guide, "__name__", type(guide).__name__),
        geometry=geometry,
        num_weights=Layout.of({n: v for n, v in params.items() if not is_array(v)}).size,
        num_values=description.num_values,
        values_per_draw=max(values, 1),
        num_data=sum(a.size for a in named_arrays(parts.model, parts.args, parts.kwargs).values()),
        plates=found.random_plates,
        takes_all_rows=bool(found.subsampled) and takes_all_rows(parts.run, found.subsampled),
        is_smooth=found.is_smooth(parts.loss),
        is_mixture=bool(description.component_counts),
    )
    plan = Plan.of(problem)
    if obstacle:
        plan = dataclasses.replace(plan, guide=f"{plan.guide}; no transport map, as {obstacle}")
    if parts.optim is not None:
        plan = dataclasses.replace(plan, leniency=1.0)
    setup = Setup(geometry, found.constrain_fn, fixed, plan, chunk_size_for(values))
    assembly = Assembly(parts, setup)
    assembly.marginals = [*marginals(guide, found.model_trace, params)]
    if counts := description.component_counts:
        num_rows = parts.count_rows(description)
        assembly.components = Components(geometry.layout, assembly.marginals, counts, num_rows)
    x = parts.call(Layout.flatten, geometry.layout, params)
    return assembly, parts.call(Step.start_at, assembly.step, x, found.mutable_state, found.rng_key)
