"""One draw from a fitted guide, and what the model makes of it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from numpyro_yoaso.analysis import sites
from numpyro_yoaso.analysis.batches import keys_of
from numpyro_yoaso.analysis.fitted import Fitted
from numpyro_yoaso.analysis.roles import Roles, guided_values
from numpyro_yoaso.analysis.row_sums import summed_log_likelihood
from numpyro_yoaso.core.chunks import block_sums
from numpyro_yoaso.core.keys import ordinary_key
from numpyro_yoaso.density.sites import base_distribution, batch_shape, effective_mask
from numpyro_yoaso.guides.reading import turned


class Draw:
    """The quantities of one draw, each computed when it is first read.

    Args:
        fitted: The model and guide.
        roles: Their sites.
        seed: Decides the draw.
        given: The latents' values, if the guide is not to draw them.
    """

    def __init__(self, fitted: Fitted, roles: Roles, seed: jax.Array, given: dict | None = None):
        self.fitted, self.roles = fitted, roles
        guide_key, self.model_key, self.discrete_key = keys_of(seed, 3)
        self.guide_trace = fitted.trace_guide(guide_key) if given is None else {}
        values = guided_values(self.guide_trace) if given is None else given
        self.guided = {name: v for name, v in values.items() if name in roles.guided}

    @cached_property
    def _summation(self) -> Any:
        """The sums over enumerated sites. Imported here, since only they need funsor."""
        from numpyro_yoaso.analysis.enumeration import Enumeration
        from numpyro_yoaso.analysis.markov import MarkovChain

        is_chain = set(self.roles.enumerated) & set(self.roles.scanned)
        model = handlers.condition(self.fitted.bind(self.fitted.model, self.model_key), self.guided)
        return (MarkovChain if is_chain else Enumeration)(model, self.roles)

    @cached_property
    def _enumerated(self) -> dict[str, jax.Array]:
        return (
            self._summation.sample(ordinary_key(self.discrete_key)) if self.roles.enumerated else {}
        )

    @cached_property
    def model_trace(self) -> dict:
        return self._trace_given(self._enumerated)

    def _trace_given(self, discrete: dict[str, jax.Array]) -> dict:
        return self.fitted.trace_model(self.model_key, {**self.guided, **discrete})

    def unconstrained(self, name: str) -> jax.Array:
        """A continuous latent on the scale that the guide and the chains work on."""
        site, reading = self.model_trace[name], getattr(self.fitted.guide, "reading", None)
        value = jnp.asarray(site["value"])
        if reading and name in (turns := reading.with_turns(self.fitted.params).turns):
            value = turned(value, -turns[name])
        return dist.biject_to(site["fn"].support).inv(value)

    @cached_property
    def _common_scale(self) -> Any:
        """A scale on the whole guide, such as 1/N, sets the units of the loss and nothing else."""
        scales = [site["scale"] for site in sites.samples_by_name(self.guide_trace).values()]
        is_common = scales and all(s is not None and jnp.ndim(s) == 0 for s in scales)
        return scales[0] if is_common else 1.0

    def _scaled_log_prob(self, site: dict) -> jax.Array:
        scale = 1.0 if site["scale"] is None else site["scale"]
        return sites.log_prob(site) * (scale / self._common_scale)

    def log_p_terms(self) -> jax.Array:
        """Terms that sum to the log joint density, with enumerated sites summed out."""
        if self.roles.enumerated:
            return self._summation.log_density(1 / self._common_scale).reshape(1)
        model_sites = sites.samples_by_name(self.model_trace).values()
        return block_sums([self._scaled_log_prob(site) for site in model_sites])

    def log_q_terms(self) -> jax.Array:
        """Terms that sum to the log density of the guide."""
        return block_sums(
            [
                jnp.where(self._is_in_model(site), self._scaled_log_prob(site), 0.0)
                for site in sites.samples_by_name(self.guide_trace).values()
            ]
        )

    def _is_in_model(self, site: dict) -> Any:
        """False where the model masks a latent that the guide draws anyway, as `obs_mask` does."""
        model_site = self.model_trace.get(site["name"])
        if model_site is None or isinstance(base_distribution(site["fn"]), dist.Delta):
            return True
        mask = effective_mask(model_site["fn"])
        # A scalar mask(False) marks a flat prior, whose latent does count.
        is_padding = jnp.ndim(mask) and batch_shape(site) == batch_shape(model_site)
        return mask if is_padding else True

    def log_likelihood(self) -> dict[str, jax.Array]:
        """The log density of each unmasked observation."""
        summed = self._summation.log_likelihood(self._enumerated) if self.roles.enumerated else {}
        roles, trace = self.roles, self.model_trace
        for name in summed:
            summed[name] += sum(sites.log_prob(trace[term]) for term in roles.terms[name][1:])
        batches = {name: site.shape[: site.batch_ndim] for name, site in roles.observations.items()}
        for group in roles.exact_groups:
            shapes = {s.name: roles.variables[s.name].shape[: len(s.shape)] for s in group.sites}
            whole = group.resized({name: np.broadcast_to(0, s) for name, s in shapes.items()})
            summed |= summed_log_likelihood(whole, batches, roles.terms, self._trace_given)
        plain = {n: sum(sites.log_prob(trace[term]) for term in roles.terms[n]) for n in batches}
        return {n: site.unmasked((plain | summed)[n]) for n, site in roles.observations.items()}


def variable_values(trace: dict, roles: Roles) -> dict[str, Any]:
    return {name: jnp.asarray(trace[name]["value"]) for name in roles.variables}


def replicated_data(trace: dict, roles: Roles, rng_key: jax.Array) -> dict[str, jax.Array]:
    """A new value for each unmasked observation, given the draw in `trace`."""
    keys = jax.random.split(ordinary_key(rng_key), len(roles.observations))
    return {
        name: observation.unmasked(sites.replicate(trace[name], key))
        for key, (name, observation) in zip(keys, roles.observations.items(), strict=True)
        if observation.can_sample
    }


def trace_prior(fitted: Fitted, rng_key: jax.Array) -> dict:
    """A run of the model that draws its own latents."""
    model: Callable = fitted.bind(fitted.model, rng_key)
    try:
        return handlers.trace(model).get_trace()
    except NotImplementedError as error:
        raise ValueError(
            "The prior cannot be drawn from, as when it is improper. Leave out prior=True."
        ) from error
