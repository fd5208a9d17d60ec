"""Discrete sites that the guide leaves out: summed over, and drawn given the data."""

from collections.abc import Callable
from typing import Any

import funsor
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.contrib import funsor as enumerating
from numpyro.primitives import Messenger

from numpyro_yoaso.analysis import sites
from numpyro_yoaso.analysis.roles import Roles
from numpyro_yoaso.density.sites import base_distribution


class _UnmaskLatents(Messenger):
    """Masked, a site with K values would sum to K instead of 1."""

    def process_message(self, msg: dict) -> None:
        if msg["type"] == "sample" and not msg["is_observed"]:
            fn = msg["fn"]
            if isinstance(fn, dist.MaskedDistribution | dist.ExpandedDistribution):
                msg["fn"] = base_distribution(fn).expand(fn.batch_shape)


class Enumeration:
    """Exact inference for the enumerated sites of `model`, whose other latents are given."""

    def __init__(self, model: Callable[[], Any], roles: Roles) -> None:
        self.model, self.roles = _UnmaskLatents(model), roles

    def _enumerated(self, model: Callable) -> Callable:
        return enumerating.enum(model, first_available_dim=-self.roles.plate_nesting - 1)

    def factors(self, model: Callable) -> dict[str, funsor.Funsor]:
        """Each site's log density, as a function of its plates and of the enumerated sites."""
        with enumerating.plate_to_enum_plate():
            trace = enumerating.trace(self._enumerated(model)).get_trace()
        return {
            name: funsor.to_funsor(sites.log_prob(site), funsor.Real, site["infer"]["dim_to_name"])
            for name, site in sites.samples_by_name(trace).items()
        }

    def log_density(self, scale: Any) -> jax.Array:
        """The log joint density of everything else."""
        model = self._enumerated(handlers.scale(self.model, scale))
        return enumerating.log_density(model, (), {}, {})[0]

    def sample(self, rng_key: jax.Array) -> dict[str, jax.Array]:
        """A joint draw of the enumerated sites, given everything else."""
        first_dim = -self.roles.plate_nesting - 1
        inferred = enumerating.infer_discrete(self.model, first_dim, rng_key=rng_key)
        trace = handlers.trace(inferred).get_trace()
        return {
            name: trace[name]["value"].reshape(self.roles.variables[name].shape)
            for name in self.roles.enumerated
        }

    def log_likelihood(self, drawn: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """The density of each observation given the others, with its own sites summed out.

        A site that several rows share stays at its value in `drawn`, like any other parameter.
        """
        densities: dict[str, jax.Array] = {}
        factors_given: dict[frozenset, dict] = {}
        for name, observation in self.roles.observations.items():
            rows = set(observation.plates) - {None}
            own = frozenset(z for z in drawn if rows <= set(self.roles.variables[z].plates))
            if not own or name in self.roles.scanned:
                continue
            if own not in factors_given:
                shared = {z: value for z, value in drawn.items() if z not in own}
                factors_given[own] = self.factors(handlers.condition(self.model, shared))
            linked = {n: f for n, f in factors_given[own].items() if own & set(f.inputs)}
            if name in linked:
                others = [factor for n, factor in linked.items() if n != name]
                density = _sum_out([*others, linked[name]], own, rows) - _sum_out(others, own, rows)
                batch = observation.shape[: observation.batch_ndim]
                array = funsor.to_data(density, plate_dims(observation))
                densities[name] = jnp.broadcast_to(array, batch)
        return densities


def plate_dims(variable: sites.Variable) -> dict[str, int]:
    """The negative batch axis of each of a variable's plates."""
    ndim = variable.batch_ndim if isinstance(variable, sites.Observation) else len(variable.shape)
    return {plate: axis - ndim for axis, plate in enumerate(variable.plates) if plate}


def _sum_out(factors: list, latents: frozenset, rows: set) -> funsor.Funsor:
    plates = frozenset().union(*(factor.inputs for factor in factors)) - latents
    with funsor.interpretations.lazy:
        total = funsor.sum_product.sum_product(
            funsor.ops.logaddexp, funsor.ops.add, factors, latents | (plates - rows), plates
        )
    return funsor.optimizer.apply_optimizer(total)
