"""The factors of a hidden Markov chain in a `scan`, where `infer_discrete` fails."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import funsor
import jax
import jax.numpy as jnp
from numpyro.primitives import Messenger

from numpyro_yoaso.analysis.enumeration import Enumeration, plate_dims
from numpyro_yoaso.analysis.roles import Roles
from numpyro_yoaso.core.compat import FIRST_STEP_PREFIX, is_time_dimension
from numpyro_yoaso.density import markov

UNSUPPORTED = (
    "Enumeration in a scan is supported for one enumerated site, in a forward scan with "
    "history=1, that no later site depends on. Write the chain as a loop over "
    "numpyro.contrib.funsor.markov, or let the guide draw it."
)


class _RequireFirstOrder(Messenger):
    def process_message(self, msg: dict) -> None:
        if msg["type"] == "control_flow" and "history" in msg["kwargs"]:
            *_, reverse = msg["args"]
            if reverse or msg["kwargs"]["history"] != 1:
                raise NotImplementedError(UNSUPPORTED)


class MarkovChain(Enumeration):
    """Exact inference for one enumerated site in a `scan`.

    Arrays have the axes (time, previous state, state, *plates).
    """

    def __init__(self, model: Callable[[], Any], roles: Roles) -> None:
        if len(roles.enumerated) != 1:
            raise NotImplementedError(UNSUPPORTED)
        super().__init__(_RequireFirstOrder(model), roles)
        (self.state,) = roles.enumerated

    @cached_property
    def _terms(self) -> dict[str, jax.Array]:
        """The log density of each site that depends on the chain."""
        factors, previous = self.factors(self.model), FIRST_STEP_PREFIX + self.state
        nesting = self.roles.plate_nesting
        num_states = factors[previous].inputs[previous].size
        plates: dict[str, int] = {}
        for variable in [*self.roles.variables.values(), *self.roles.observations.values()]:
            plates = {**plate_dims(variable), **plates}

        def as_array(factor: funsor.Funsor, states: dict[str, int]) -> jax.Array:
            times = {name: -nesting - 3 for name in factor.inputs if is_time_dimension(name)}
            dims = {**plates, **states, **times}
            array = funsor.to_data(factor, {name: dims[name] for name in factor.inputs})
            array = jnp.expand_dims(array, range(nesting + 3 - array.ndim))
            shape = (len(array), num_states, num_states, *array.shape[3:])
            return jnp.broadcast_to(markov.possible(array), shape)

        terms = {}
        for name, factor in factors.items():
            if name.startswith(FIRST_STEP_PREFIX) or not {self.state, previous} & {*factor.inputs}:
                continue
            if name not in self.roles.scanned:
                raise NotImplementedError(UNSUPPORTED)
            first = as_array(factors[FIRST_STEP_PREFIX + name], {previous: -nesting - 1})
            rest = as_array(factor, {previous: -nesting - 2, self.state: -nesting - 1})
            terms[name] = jnp.concatenate([first, rest])
        return terms

    @cached_property
    def _steps(self) -> jax.Array:
        """All the terms of each step, summed over the plates that share one chain."""
        chains = self._terms[self.state].shape
        shared = tuple(axis for axis in range(3, len(chains)) if chains[axis] == 1)
        return sum(term.sum(shared, keepdims=True) for term in self._terms.values())  # type: ignore[return-value]

    def sample(self, rng_key: jax.Array) -> dict[str, jax.Array]:
        levels = jax.random.uniform(rng_key, (len(self._steps), *self._steps.shape[3:]))
        states, _ = markov.draw_path(self._steps, levels)
        return {self.state: states.reshape(self.roles.variables[self.state].shape)}

    def log_likelihood(self, drawn: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """The density of each observation given all the others, with the chain summed out."""
        return {
            name: markov.left_out(self._steps, self._terms[name]).reshape(
                observation.shape[: observation.batch_ndim]
            )
            for name, observation in self.roles.observations.items()
            if name in self._terms
        }
