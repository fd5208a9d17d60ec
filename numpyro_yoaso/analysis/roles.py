"""What each site of a fitted model is, learned from one run."""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from numpyro_yoaso.analysis import sites
from numpyro_yoaso.analysis.batches import SEED, keys_of
from numpyro_yoaso.analysis.checks import check_sites
from numpyro_yoaso.analysis.factors import Factors, assign_factors, is_factor
from numpyro_yoaso.analysis.fitted import Fitted
from numpyro_yoaso.core.compat import is_in_scan
from numpyro_yoaso.core.staging import Staged, shapes_of, stage
from numpyro_yoaso.density.enumeration import Group
from numpyro_yoaso.density.sites import base_distribution, effective_mask, is_discrete_latent
from numpyro_yoaso.guides import AutoMixed


@dataclasses.dataclass(frozen=True)
class Roles:
    """The sites of a model, by their role.

    Attributes:
        variables: The latent and deterministic sites.
        observations: The sites that hold data.
        terms: For each of those, the sites that add up to its rows' log likelihood.
        unclear_factors: Those that may or may not belong among them.
        continuous: The names of the continuous latents.
        guided_discrete: The discrete latents that the guide draws.
        enumerated: The discrete latents that the guide leaves to be summed out.
        scanned: The sample sites inside a `scan`.
        point_masses: The continuous latents that the guide holds at one value.
        examples: The shape and type of each latent that the guide draws.
        model_params: The model's own `param` and `mutable` sites.
        unit_vectors: Those whose mean is too short to be one of their values.
        plate_nesting: How many axes the plates take.
        exact_groups: Those of the guided discrete latents that `AutoMixed` enumerates.
        mean_field: The others that `AutoMixed` draws.
    """

    variables: dict[str, sites.Variable]
    observations: dict[str, sites.Observation]
    terms: dict[str, list[str]]
    unclear_factors: tuple[str, ...]
    continuous: tuple[str, ...]
    guided_discrete: tuple[str, ...]
    enumerated: tuple[str, ...]
    scanned: tuple[str, ...]
    point_masses: tuple[str, ...]
    examples: dict[str, jax.ShapeDtypeStruct]
    model_params: tuple[str, ...]
    unit_vectors: tuple[str, ...]
    plate_nesting: int
    exact_groups: tuple[Group, ...] = ()
    mean_field: tuple[str, ...] = ()

    @property
    def guided(self) -> tuple[str, ...]:
        return self.continuous + self.guided_discrete


def guided_values(guide_trace: dict) -> dict[str, Any]:
    return {name: site["value"] for name, site in sites.latent_sites(guide_trace).items()}


def find_roles(fitted: Fitted, factors: Factors | None = None) -> Roles:
    """Run the guide and the model once, and refuse data that do not belong to the fit."""
    found: list = []

    def run(seed: jax.Array) -> dict:
        guide_key, model_key = keys_of(seed, 2)
        guide_trace = fitted.trace_guide(guide_key)
        roles = _read_traces(
            fitted.trace_model(model_key, guided_values(guide_trace)), guide_trace, factors or {}
        )
        arrays = {(name, "point"): guide_trace[name]["value"] for name in roles.point_masses}
        for name, observation in roles.observations.items():
            arrays |= {(name, "value"): observation.value, (name, "kept"): observation.kept}
        # What is not traced is the user's own, in its own precision.
        known = {key: v for key, v in arrays.items() if not isinstance(v, jax.core.Tracer)}
        found.extend([roles, known])
        return {key: value for key, value in arrays.items() if key not in known}

    traced = stage(run, SEED)
    roles, known = found
    varies = traced.varies()
    if constant := [key for key, depends in varies.items() if not depends]:
        wanted = stage(lambda: {key: traced(SEED)[key] for key in constant})
        known |= jax.device_get(fitted.call(Staged.__call__, wanted))

    observations = {}
    # Observing a function of the latents, as in a soft sum-to-zero constraint, is a penalty.
    for name, site in roles.observations.items():
        kept = np.broadcast_to(known.get((name, "kept"), True), site.shape[: site.batch_ndim])
        if (name, "value") in known and kept.any():
            value = np.broadcast_to(known[name, "value"], site.shape).copy()
            observations[name] = dataclasses.replace(
                site, value=value, kept=None if kept.all() else kept
            )
    groups = fitted.guide.groups if isinstance(fitted.guide, AutoMixed) else ()
    return dataclasses.replace(
        roles,
        observations=observations,
        point_masses=tuple(name for name in roles.point_masses if (name, "point") in known),
        exact_groups=tuple(group for group in groups if group.is_exact),
        mean_field=tuple(s.name for group in groups if not group.is_exact for s in group.sites),
    )


def _read_traces(model_trace: dict, guide_trace: dict, factors: Factors) -> Roles:
    samples, latents = sites.samples_by_name(model_trace), sites.latent_sites(model_trace)
    guided = sites.latent_sites(guide_trace)
    enumerated = tuple(n for n, site in latents.items() if n not in guided and _is_summed(site))
    check_sites(model_trace, guide_trace, enumerated)

    discrete = [name for name, site in latents.items() if is_discrete_latent(site)]
    continuous = tuple(name for name in latents if name not in discrete)
    owners, unclear = assign_factors(model_trace, factors)
    observations, terms = {}, {}
    for name, site in samples.items():
        if name in owners or (site["is_observed"] and not is_factor(site)):
            terms[name] = [*dict.fromkeys([name, *owners.get(name, ())])]
            found = sites.describe_observation(site)
            # A censored row is masked in its site, and counts through a factor.
            masks = (effective_mask(samples[term]["fn"]) for term in terms[name])
            observations[name] = dataclasses.replace(
                found, kept=functools.reduce(operator.or_, masks)
            )
    return Roles(
        variables={
            name: sites.describe_variable(site)
            for name, site in model_trace.items()
            if name in latents
            or (site["type"] == "deterministic" and sites.is_numeric(site["value"]))
        },
        observations=observations,
        terms=terms,
        unclear_factors=tuple(unclear),
        continuous=continuous,
        guided_discrete=tuple(name for name in discrete if name in guided),
        enumerated=enumerated,
        scanned=tuple(name for name, site in samples.items() if is_in_scan(site)),
        point_masses=tuple(n for n in continuous if _may_be_point_mass(guided[n], latents[n])),
        examples=shapes_of({name: guided[name]["value"] for name in latents if name in guided}),
        model_params=tuple(n for n, s in model_trace.items() if s["type"] in ("param", "mutable")),
        unit_vectors=tuple(n for n in continuous if _has_unit_rows(latents[n]["fn"].support)),
        plate_nesting=max(
            (-frame.dim for site in samples.values() for frame in site["cond_indep_stack"]),
            default=0,
        ),
    )


def _has_unit_rows(support: Any) -> bool:
    while isinstance(support, dist.constraints.independent):
        support = support.base_constraint
    return support in (dist.constraints.corr_cholesky, dist.constraints.sphere)


def _is_summed(site: dict) -> bool:
    # NumPyro enumerates inside a scan without being asked.
    is_asked = site["infer"].get("enumerate") == "parallel" or is_in_scan(site)
    return is_asked and site["fn"].has_enumerate_support


def _may_be_point_mass(guide_site: dict, model_site: dict) -> bool:
    value = guide_site["value"]
    if not isinstance(base_distribution(guide_site["fn"]), dist.Delta):
        return False
    # A simplex of one element, for one, has nothing to vary.
    free_shape = dist.biject_to(model_site["fn"].support).inverse_shape(jax.numpy.shape(value))
    return math.prod(free_shape) > 0
