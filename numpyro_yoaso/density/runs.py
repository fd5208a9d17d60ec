"""Runs of a model at given latents."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import init_to_uniform
from numpyro.infer.util import helpful_support_errors

from numpyro_yoaso.core import keys
from numpyro_yoaso.core.compat import active_handlers
from numpyro_yoaso.density.sites import (
    effective_mask,
    is_discrete_latent,
    is_latent,
    log_prob,
    log_prob_or_impossible,
    observe_numbers,
    sample_sites,
    scaled,
    use_rows,
)

_START_ATTEMPTS = 10
CONDITIONING = (handlers.condition, handlers.do)


@dataclasses.dataclass(frozen=True)
class ModelRun:
    """The model on given data and rows. Outer handlers see only its `param` sites."""

    model: Callable
    args: tuple
    kwargs: dict
    rows: dict[str, Any] = dataclasses.field(default_factory=dict)
    fixed: dict[str, Any] = dataclasses.field(default_factory=dict)  # for sites not given values
    key: jax.Array | None = None

    @classmethod
    def here(cls, model: Callable, args: tuple, kwargs: dict) -> "ModelRun":
        """With the observations that handlers around this call supply."""
        for handler in reversed(active_handlers()):
            if isinstance(handler, CONDITIONING):
                model, inner = copy.copy(handler), model
                model.fn = inner
        return cls(observe_numbers(model), args, kwargs)

    def but(self, **changes: Any) -> "ModelRun":
        return dataclasses.replace(self, **changes)

    def _trace(self, values: dict[str, Any], wrap: Callable, exposed: list[str]) -> dict:
        model = handlers.substitute(use_rows(self.model, self.rows), self.fixed | values)
        model = wrap(handlers.seed(model, keys.constant_key() if self.key is None else self.key))
        with handlers.block(hide_fn=lambda msg: msg["type"] not in exposed):
            return handlers.trace(model).get_trace(*self.args, **self.kwargs)

    def trace(self, values: dict[str, Any], unconstrained: dict[str, Any] | None = None) -> dict:
        def constrain(site: dict) -> Any:
            if unconstrained and site["type"] == "sample" and site["name"] in unconstrained:
                return biject_to(site["fn"].support)(unconstrained[site["name"]])
            return None

        wrap = functools.partial(handlers.substitute, substitute_fn=constrain)
        return self._trace(values, wrap, ["param"])

    def trace_with(self, strategy: Callable) -> dict:
        """A run with continuous latents from an init strategy, and the rest from their priors."""
        return self.trace_with_values(lambda s: None if is_discrete_latent(s) else strategy(s))

    def trace_with_values(self, value_of: Callable[[dict], Any]) -> dict:
        """A run in which `value_of` sees each site with its key, and may give it a value."""
        return self._trace({}, functools.partial(handlers.substitute, substitute_fn=value_of), [])

    def trace_at_zero(self) -> dict:
        """A run for its shapes, at latents that cost nothing to trace."""

        def zero(site: dict) -> Any:
            if not is_latent(site):
                return None
            with helpful_support_errors(site):
                transform = biject_to(site["fn"].support)
            shape = site["fn"].shape(site["kwargs"]["sample_shape"])
            return transform(jnp.zeros(transform.inverse_shape(shape)))

        return self.trace_with(zero)

    def densities(self, values: dict[str, Any], unconstrained: Any = None) -> dict[str, jax.Array]:
        sites = sample_sites(self.trace(values, unconstrained))
        return {site["name"]: scaled(site, log_prob_or_impossible(site)) for site in sites}

    def ignores_masked_entries(self, site: dict) -> bool:
        """Whether a latent has masked entries that nothing uses, as with `obs_mask`."""
        mask, name = effective_mask(site["fn"]), site["name"]
        transform = biject_to(site["fn"].support)
        is_kept = jnp.reshape(mask, jnp.shape(mask) + (1,) * site["fn"].event_dim)
        moved = jnp.where(is_kept, site["value"], transform(transform.inv(site["value"]) + 0.5))
        before, after = self.densities({name: site["value"]}), self.densities({name: moved})
        same = jnp.array(
            [jnp.array_equal(before[n], after[n], equal_nan=True) for n in before]
        ).all()
        return isinstance(same, jax.core.Tracer) or bool(same)

    def find_start(self, init_loc_fn: Callable, key: jax.Array) -> dict:
        """A trace at latents from `init_loc_fn` where the density is finite."""
        strategies = [init_loc_fn] * _START_ATTEMPTS
        if init_loc_fn is init_to_uniform:
            strategies += [init_near_zero]
        for attempt, strategy in enumerate(strategies):
            try:
                trace = self.but(key=jax.random.fold_in(key, attempt)).trace_with(strategy)
            except ValueError as error:
                if "got invalid" not in str(error):
                    raise
                continue
            # Discrete latents are drawn from their prior here, and may well be impossible.
            has_discrete = any(map(is_discrete_latent, trace.values()))
            total = sum(jnp.sum(log_prob(site)) for site in sample_sites(trace))
            if (
                isinstance(total, jax.core.Tracer)
                or jnp.isfinite(total)
                or (has_discrete and total < 0)
            ):
                return trace
        raise RuntimeError(
            "Cannot find valid initial parameters: the model's density is not finite."
        )


# Where an exp of an unscaled covariate is far from overflow.
init_near_zero = init_to_uniform(radius=1e-6)
