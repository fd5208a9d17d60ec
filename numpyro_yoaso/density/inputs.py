"""A handler that makes a model's latents the inputs of its trace, as the model comes to them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpy.typing import DTypeLike
from numpyro.distributions import biject_to, constraints
from numpyro.infer.util import helpful_support_errors
from numpyro.primitives import Messenger

from numpyro_yoaso.core.compat import Message, is_stacked
from numpyro_yoaso.core.layout import Shape
from numpyro_yoaso.density.arguments import is_float_array
from numpyro_yoaso.density.description import Frame
from numpyro_yoaso.density.sites import (
    base_distribution,
    base_support,
    is_discrete_latent,
    is_latent,
    turned,
)

# The key of `infer` under which a site notes which input is its own.
INPUT = "_yoaso_input"
# A `param` of up to this many entries can be searched for along with the hyperparameters.
SMALL_PARAMETER = 24


def turn_of(name: str) -> str:
    """The input that says where a circular latent's circle is cut."""
    return f"{name}$turn"


class Inputs:
    """Arrays that stand for the inputs during a trace, and are then taken out of its constants.

    No earlier run has to find their shapes.

    Attributes:
        given: The latents whose values are inputs as they are, by shape and type. For any other
            continuous latent, the input is unconstrained.
        frees_parameters: Whether small `param` sites are inputs too, unconstrained.
        takes_all_rows: Whether subsampling is lifted.
        parameters: For each such site, the unconstrained value that it had, and its new value.
        batches: The plates whose subsampling was lifted.
    """

    def __init__(
        self, given: Mapping[str, jax.ShapeDtypeStruct], frees_parameters: bool, all_rows: bool
    ) -> None:
        self.given, self.frees_parameters, self.takes_all_rows = given, frees_parameters, all_rows
        self.stand_ins: dict[str, jax.Array] = {}
        self.shapes: dict[str, jax.ShapeDtypeStruct] = {}
        self.parameters: dict[str, tuple[jax.Array, jax.Array]] = {}
        self.batches: dict[str, Frame] = {}

    def take(self, name: str, shape: Shape = (), dtype: DTypeLike = float) -> jax.Array:
        """The input of that name. The first call says what it is like."""
        if name not in self.stand_ins:
            self.shapes[name] = jax.ShapeDtypeStruct(shape, jnp.result_type(dtype))
            # A scalar would be written into the trace, and not kept among its constants.
            with jax.ensure_compile_time_eval():
                self.stand_ins[name] = jax.device_put(np.zeros(shape or 1, self.shapes[name].dtype))
        stand_in = self.stand_ins[name]
        return jnp.copy(stand_in) if self.shapes[name].shape else jnp.squeeze(stand_in)


class from_inputs(Messenger):
    """`steps` has the length and the index of each `scan` around the function."""

    def __init__(
        self, fn: Callable, inputs: Inputs, steps: tuple[tuple[int, jax.Array], ...] = ()
    ) -> None:
        super().__init__(fn)
        self.inputs, self.steps = inputs, steps

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            msg["args"] = self._within(msg)
        elif msg["type"] == "plate" and not self.steps:
            self._lift_subsampling(msg)
        elif is_latent(msg) and not is_stacked(msg):
            msg["infer"] = {**msg["infer"], INPUT: msg["name"]}
            if self.steps and msg["kwargs"]["rng_key"] is None:
                # A `condition` around the scan may yet observe it, and draw any later steps.
                msg["kwargs"]["rng_key"] = numpyro.prng_key()
            msg["value"] = self._latent(msg)

    def postprocess_message(self, msg: Message) -> None:
        inputs, name, value = self.inputs, msg.get("name", ""), msg["value"]
        if msg["type"] != "param" or not inputs.frees_parameters or self.steps or is_stacked(msg):
            return
        is_plain = isinstance(value, float) or is_float_array(value)
        if is_plain and np.size(value) <= SMALL_PARAMETER:
            transform = biject_to(msg["kwargs"].get("constraint", constraints.real))
            start = transform.inv(jnp.asarray(value))
            msg["value"] = transform(inputs.take(name, jnp.shape(start)))
            inputs.parameters.setdefault(name, (start, msg["value"]))

    def _within(self, msg: Message) -> tuple[object, ...]:
        """The arguments of a `scan` or a `cond`, whose bodies no outer handler sees."""
        wrap = functools.partial(from_inputs, inputs=self.inputs)
        if "history" not in msg["kwargs"]:
            return tuple(wrap(a, steps=self.steps) if callable(a) else a for a in msg["args"])
        body, first, xs, length, reverse = msg["args"]
        count = len(jax.tree.leaves(xs)[0]) if length is None else int(length)

        def step(carry: Any, indexed: tuple[jax.Array, Any]) -> Any:
            return wrap(body, steps=(*self.steps, (count, indexed[0])))(carry, indexed[1])

        # NumPyro stacks sites in the order of the steps, whichever way they pass through `xs`.
        steps = jax.lax.iota(np.int32, count)
        return step, first, (steps[::-1] if reverse else steps, xs), count, reverse

    def _lift_subsampling(self, msg: Message) -> None:
        size, batch = msg["args"]
        if self.inputs.takes_all_rows and batch is not None and batch != size:
            self.inputs.batches[msg["name"]] = Frame(msg["name"], int(size), int(batch), 0)
            msg["args"], msg["value"] = (size, size), jnp.arange(size)

    def _take(self, name: str, shape: Shape, dtype: DTypeLike = float) -> jax.Array:
        lengths = tuple(length for length, _ in self.steps)
        value = self.inputs.take(name, tuple(map(int, lengths + shape)), dtype)
        for _, index in self.steps:
            value = jax.lax.dynamic_index_in_dim(
                value, index, keepdims=False, allow_negative_indices=False
            )
        return value

    def _latent(self, site: Message) -> jax.Array:
        name, fn = site["name"], site["fn"]
        shape = fn.shape(site["kwargs"]["sample_shape"])
        if (like := self.inputs.given.get(name)) is not None:
            return self._take(name, like.shape[len(self.steps) :], like.dtype)
        if is_discrete_latent(site):
            is_count = isinstance(base_distribution(fn).support, _COUNTS)
            return self._take(name, shape, int if is_count else float)
        with helpful_support_errors(site):
            transform = biject_to(fn.support)
        value = transform(self._take(name, tuple(transform.inverse_shape(shape))))
        if isinstance(base_support(fn.support), type(constraints.circular)):
            return turned(value, self._take(turn_of(name), shape))
        return value


_COUNTS = (
    type(constraints.boolean),
    constraints.integer_interval,
    constraints.integer_greater_than,
    constraints.multinomial,
)
