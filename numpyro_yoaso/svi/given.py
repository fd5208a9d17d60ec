"""A user's optimizer as a part of the step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from numpyro_yoaso.core.layout import Layout
from numpyro_yoaso.core.staging import Compiler, Staged, stage
from numpyro_yoaso.svi.objective import Evaluation, Optimizer, parts

_TRIAL_STEPS = 64


@parts("_init", "_position", "_place", "_update")
@dataclasses.dataclass(frozen=True)
class GivenOptimizer(Optimizer):
    """An optimizer with `init`, `update` and `get_params`. Its state is what `SVI` would hold."""

    _init: Staged
    _position: Staged
    _place: Staged
    _update: Staged

    target_acceptance = 0.9
    least_shrinkage = 0.0
    learns_from_rejections = False
    may_travel = True

    @classmethod
    def of(cls, optim: Any, layout: Layout) -> GivenOptimizer:
        def position(state: Any) -> jax.Array:
            return layout.flatten(optim.get_params(state))

        def place(state: Any, x: jax.Array) -> Any:
            # Optimizers have no setter, but keep the parameters as leaves of their state.
            old = jax.tree.leaves(optim.get_params(state))
            new = dict(zip(map(id, old), jax.tree.leaves(layout.unflatten(x)), strict=True))
            return jax.tree.map(lambda leaf: new.get(id(leaf), leaf), state)

        def update(state: Any, loss: jax.Array, grad: jax.Array) -> Any:
            return optim.update(layout.unflatten(grad), state, value=loss)

        x, loss = (jax.ShapeDtypeStruct(shape, layout.dtype) for shape in ((layout.size,), ()))
        init = stage(lambda x: optim.init(layout.unflatten(x)), x)
        state = init.shapes
        try:
            updates = stage(update, state, loss, x)
        except TypeError as error:
            if "required keyword-only" not in str(error):
                raise
            raise ValueError(
                "This optimizer needs more than the gradient and the loss, as a line search does. "
                "Leave out optim: the kernel then starts with L-BFGS of its own."
            ) from error
        return cls(init, stage(position, state), stage(place, state, x), updates)

    def init(self, x: jax.Array) -> Any:
        return self._init(x)

    def position(self, state: Any) -> jax.Array:
        return self._position(state)

    def place(self, state: Any, x: jax.Array) -> Any:
        return self._place(state, x)

    def frozen(self, call: Compiler, layout: Layout) -> jax.Array:
        moves = call(GivenOptimizer._moves, self, jnp.zeros(layout.size, layout.dtype), work=0)
        # If nothing moves, a schedule has not begun yet.
        return ~moves & moves.any()

    def _moves(self, x: jax.Array) -> jax.Array:
        def push(_: int, state: Any) -> Any:
            return self._update(state, x.sum(), x + 1)

        return self.position(jax.lax.fori_loop(0, _TRIAL_STEPS, push, self.init(x))) != x

    def advance(self, state: Any, here: Evaluation, gain: jax.Array) -> tuple[Any, jax.Array]:
        x = self.position(state)
        state = self._update(state, here.loss, here.grad)
        full = self.position(state)
        moved = jnp.where(gain == 1, full, x + gain * (full - x))
        return self.place(state, moved), jnp.ones_like(gain)
