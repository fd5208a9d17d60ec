"""What a step needs of a loss and of an optimizer."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.core import keys
from numpyro_yoaso.core.layout import Layout, MutableState
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.svi.state import State

BLOCK = 256  # points in the set that one draw a step walks through


class Evaluation(NamedTuple):
    loss: jax.Array
    grad: jax.Array
    mutable_state: MutableState = None
    variance: jax.Array | None = None  # of `grad`, where the particles can tell

    @property
    def is_finite(self) -> jax.Array:
        return jnp.isfinite(self.loss) & jnp.isfinite(self.grad).all()


class Probe(NamedTuple):
    """A point whose gradient an optimizer wants, if that is due."""

    point: jax.Array
    signs: jax.Array
    is_due: jax.Array


# From flat parameters, the draws' keys and the mutable state.
Objective = Callable[[jax.Array, jax.Array, Any], Evaluation]


@dataclasses.dataclass(frozen=True)
class Draws:
    """Which keys each step gets.

    Attributes:
        sequence: The point set, or `"svi"` for the very keys that NumPyro's `SVI` would use.
        count: How many draws are averaged outside the loss.
        num_particles: How many are evaluated in all.
    """

    sequence: str
    count: int
    num_particles: int

    def keys(self, state: State) -> tuple[jax.Array, jax.Array]:
        """The key to carry on, and the keys of this step's draws."""
        if self.sequence == "svi":
            rng_key, key = jax.random.split(state.rng_key)
            return rng_key, jax.random.split(key, self.count) if self.count > 1 else key[None]
        # On a small model Threefry would cost more than the loss, twice over in a paired step.
        rng_key = keys.advance(state.rng_key, state.step)
        if self.sequence == "iid" or self.count > 1:
            return rng_key, keys.point_keys(keys.seed_of(state.rng_key), self.sequence, self.count)
        # A loss that couples its particles splits this key, which keeps them independent.
        seed = keys.reseed(state.point_seed, state.step // BLOCK)
        return rng_key, keys.point_key(seed, state.step % BLOCK, self.sequence, BLOCK)[None]


class Optimizer(abc.ABC):
    """What moves the parameters. Its state holds the point where the next gradient is taken."""

    target_acceptance: float
    least_shrinkage: float
    learns_from_rejections: bool
    may_travel: bool  # whether it can take the whole run to arrive, so that an average would lag

    @abc.abstractmethod
    def init(self, x: jax.Array) -> Any: ...

    def position(self, state: Any) -> jax.Array:
        return state.position

    def place(self, state: Any, x: jax.Array) -> Any:
        return state._replace(position=x)

    @abc.abstractmethod
    def advance(self, state: Any, here: Evaluation, gain: jax.Array) -> tuple[Any, jax.Array]:
        """Take `gain` times a step. Returns the state and the rate."""

    def average(self, state: Any, average: jax.Array, x: jax.Array, count: jax.Array) -> jax.Array:
        """Add iterate number `count` to the average, if it does not travel."""
        return x

    def probe(self, state: Any, seed: jax.Array) -> Probe | None:
        """What it wants evaluated for `learn`. None if it never learns."""
        return None

    def learn(self, state: Any, probe: Probe, here: Evaluation, probed: jax.Array) -> Any:
        return state

    def frozen(self, call: Compiler, layout: Layout) -> jax.Array | np.ndarray:
        """Which entries it never moves."""
        return np.zeros(layout.size, bool)

    def num_probes(self, state: Any) -> int:
        return 0


def parts[Class: type](*data_fields: str) -> Callable[[Class], Class]:
    """Make a dataclass a pytree with these children. Its other fields key compiled code."""

    def register(cls: Class) -> Class:
        meta = [f.name for f in dataclasses.fields(cls) if f.name not in data_fields]
        return jax.tree_util.register_dataclass(cls, data_fields, meta)

    return register
