"""The loss and its gradient at a flat parameter vector, on a given draw."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import ELBO, Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO

from numpyro_yoaso.core import chunks, keys
from numpyro_yoaso.core.compat import full_precision
from numpyro_yoaso.core.layout import Args, Kwargs, Layout, MutableState, Params
from numpyro_yoaso.core.staging import Staged, shapes_of, stage
from numpyro_yoaso.density.sites import use_rows
from numpyro_yoaso.svi.objective import Draws, Evaluation
from numpyro_yoaso.svi.path_derivative import path_derivative
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.sweep import Sweep

_STOCK_MEANS = (Trace_ELBO, TraceMeanField_ELBO, TraceGraph_ELBO, TraceEnum_ELBO)


def is_plain_mean(loss: ELBO) -> bool:
    """Whether `loss` only averages its particles, so that they can be evaluated apart."""
    if callable(getattr(loss, "vectorize_particles", None)):
        return False
    return type(loss) in _STOCK_MEANS or getattr(loss, "is_plain_mean", False)


@dataclasses.dataclass(frozen=True)
class Loss:
    """A NumPyro loss on a model, a guide and their arguments, as a function of flat parameters."""

    model: Callable
    guide: Callable
    loss: ELBO
    args: Args
    kwargs: Kwargs
    constrain: Callable[[Params], Params]
    layout: Layout
    chunk_size: int
    forward_mode: bool
    path_derivative: bool
    frozen: np.ndarray | None = None  # which entries get no gradient

    @full_precision()
    def stage_step(self, draws: Draws, needs_variance: bool, state: State) -> Staged:
        """The `Objective` of a step."""
        x, mutable = shapes_of((state.anchor, state.mutable_state))
        evaluate = functools.partial(self._evaluate, needs_variance)
        return stage(evaluate, x, jax.eval_shape(draws.keys, state)[1], mutable)

    @full_precision()
    def stage_draw(self, sweep: Sweep, state: State) -> Staged:
        """The loss and gradient on one of a seed's mirrored draws, and its batch of the sweep.

        It takes parameters, mutable state, the seed, the draw's number, and how much of the path
        derivative to use.
        """

        def draw(
            x: jax.Array, mutable: MutableState, seed: jax.Array, i: jax.Array, weight: jax.Array
        ) -> Evaluation:
            block = keys.reseed(seed, i // keys.MIRRORED_DRAWS)
            key = keys.point_key(block, i % keys.MIRRORED_DRAWS, "mirrored")
            rows = sweep.rows(seed, i // 2)
            found = self._differentiate(lambda x: self._of_draw(x, key, mutable, weight, rows), x)
            return Evaluation(found.loss, found.grad)

        examples = shapes_of((state.anchor, state.mutable_state, state.point_seed, state.step))
        return stage(draw, *examples, jax.ShapeDtypeStruct((), self.layout.dtype))

    def _of_draw(
        self,
        x: jax.Array,
        key: jax.Array,
        mutable: MutableState,
        path_weight: jax.Array | float = 1.0,
        rows: dict[str, jax.Array] | None = None,
    ) -> tuple[jax.Array, Any]:
        args, kwargs = self.args, self.kwargs
        if self.frozen is not None and self.frozen.any():
            x = jnp.where(self.frozen, jax.lax.stop_gradient(x), x)
        params = self.constrain(self.layout.unflatten(x))
        model, guide, loss = self.model, self.guide, copy.copy(self.loss)
        if is_plain_mean(loss):
            # NumPyro adds the sites up in an order that varies by process; they must agree.
            loss.num_particles, loss.sum_sites = 1, False
        elif getattr(loss, "vectorize_particles", None) is True:
            loss.vectorize_particles_fn = functools.partial(
                chunks.map_in_chunks, chunk_size=self.chunk_size
            )
        if rows:
            model, guide = use_rows(model, rows), use_rows(guide, rows)
        guide = path_derivative(guide, path_weight if self.path_derivative else None)
        if keys.is_point_key(key):
            model, guide = keys.accept_point_keys(model), keys.accept_point_keys(guide)
        if not jax.tree.leaves(mutable):
            value = loss.loss(key, params, model, guide, *args, **kwargs)
        else:
            # Sites write into the containers, so each draw needs its own.
            params |= jax.lax.stop_gradient(mutable or {})
            out = loss.loss_with_mutable_state(key, params, model, guide, *args, **kwargs)
            value = out["loss"]
            mutable = jax.tree.map(
                lambda a, b: jnp.asarray(a, b.dtype), out["mutable_state"], mutable
            )
        return jnp.asarray(sum(jax.tree.leaves(value)), x.dtype), mutable

    def _differentiate(
        self, fn: Callable[[jax.Array], tuple[jax.Array, Any]], x: jax.Array
    ) -> Evaluation:
        """Evaluate a function that returns a loss and a mutable state."""
        if self.forward_mode and x.size:
            grad, (loss, mutable) = jax.jacfwd(lambda x: ((out := fn(x))[0], out), has_aux=True)(x)
        else:
            (loss, mutable), grad = jax.value_and_grad(fn, has_aux=True)(x)
        return Evaluation(loss, grad, mutable)

    def _evaluate(
        self, needs_variance: bool, x: jax.Array, draws: jax.Array, mutable: MutableState
    ) -> Evaluation:
        def of_chunk(chunk: jax.Array) -> Evaluation:
            return self._differentiate(
                lambda x: chunks.mean_over(lambda key: self._of_draw(x, key, mutable), chunk), x
            )

        def with_square(key: jax.Array) -> Evaluation:
            single = of_chunk(key[None])
            return single._replace(variance=single.grad**2)

        if not needs_variance:
            return chunks.mean_over_chunks(of_chunk, draws, self.chunk_size)
        mean = chunks.mean_over_chunks(
            functools.partial(chunks.mean_over, with_square), draws, self.chunk_size
        )
        variance = jnp.maximum(mean.variance - mean.grad**2, 0) / (len(draws) - 1)
        return mean._replace(variance=variance)
