"""A model with its arguments, and plain runs of it."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.infer import init_to_uniform

from numpyro_yoaso.core import keys
from numpyro_yoaso.core.compat import Message, active_handlers
from numpyro_yoaso.core.layout import Args, Kwargs
from numpyro_yoaso.density.sites import (
    Trace,
    is_discrete_latent,
    log_prob,
    observe_numbers,
    sample_sites,
    use_rows,
)

_START_ATTEMPTS = 10
CONDITIONING = (handlers.condition, handlers.do)
# Gives a site its value, or None to leave that to the model.
Strategy = Callable[[Message], ArrayLike | None]

# Where an exp of an unscaled covariate is far from overflow.
init_near_zero = init_to_uniform(radius=1e-6)


@dataclasses.dataclass(frozen=True)
class ModelRun:
    """The model on given data. The handlers around a call see nothing of its runs.

    Attributes:
        rows: The indices of some of its plates.
        fixed: Values for its parameters and mutable state.
    """

    model: Callable
    args: Args
    kwargs: Kwargs
    rows: Mapping[str, ArrayLike] = dataclasses.field(default_factory=dict)
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def here(cls, model: Callable, args: Args, kwargs: Kwargs) -> ModelRun:
        """With the observations that handlers around this call supply."""
        for handler in reversed(active_handlers()):
            if isinstance(handler, CONDITIONING):
                model, inner = copy.copy(handler), model
                model.fn = inner
        return cls(observe_numbers(model), args, kwargs)

    def but(self, **changes: Any) -> ModelRun:
        return dataclasses.replace(self, **changes)

    def trace(self, key: jax.Array, strategy: Strategy = lambda _: None) -> Trace:
        # A model writes to its mutable state in place, so it gets a copy.
        fixed = jax.tree.map(lambda leaf: leaf, dict(self.fixed))
        model = handlers.substitute(use_rows(self.model, self.rows), fixed)
        model = keys.accept_point_keys(model) if keys.is_point_key(key) else model
        model = handlers.substitute(handlers.seed(model, key), substitute_fn=strategy)
        with handlers.block():
            return handlers.trace(model).get_trace(*self.args, **self.kwargs)

    def trace_from(self, key: jax.Array, init_loc_fn: Strategy) -> Trace:
        """A run with continuous latents from an init strategy, and the rest from their priors."""
        return self.trace(key, lambda site: None if is_discrete_latent(site) else init_loc_fn(site))

    def find_start(self, init_loc_fn: Strategy, key: jax.Array) -> Trace:
        """A trace at latents from `init_loc_fn` where the density is finite."""
        strategies = [init_loc_fn] * _START_ATTEMPTS
        if init_loc_fn is init_to_uniform:
            strategies += [init_near_zero]
        for attempt, strategy in enumerate(strategies):
            try:
                trace = self.trace_from(jax.random.fold_in(key, attempt), strategy)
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
