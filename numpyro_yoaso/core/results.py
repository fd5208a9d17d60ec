"""What `run` and `fit` return."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.infer.svi import SVIRunResult

from numpyro_yoaso.core.layout import Params


class Trace(NamedTuple):
    """What each step did. In a result, every field has one entry a step.

    Attributes:
        accepted: Whether the step was applied.
        acceptance: The probability that it had of being applied.
        step_size: The multiplier on the optimizer's step, or the self-tuned rate.
        shrinkage: The James-Stein factor; 1 means none.
        skipped: Whether the loss or the gradient was not finite. Such a step is never applied.
    """

    accepted: jax.Array
    acceptance: jax.Array
    step_size: jax.Array
    shrinkage: jax.Array
    skipped: jax.Array


class Stage(NamedTuple):
    """A part of building the default guide's map, such as one start.

    Attributes:
        name: As the progress bar shows it.
        gradients: How many had been taken at each iteration.
        elbos: That of its Gaussian given the hyperparameters, up to a constant.
    """

    name: str
    gradients: tuple[int, ...]
    elbos: tuple[float, ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Rivals:
    """The sites in which a fit's modes differ, as its state keeps them."""

    names: tuple[str, ...] = ()


class Failure(enum.Enum):
    """Why a fit cannot end well, however many steps it takes."""

    DIVERGED = "the parameters grow without bound"
    TOO_COARSE = "the floats cannot resolve the posterior"


@jax.tree_util.register_pytree_node_class
class Result(SVIRunResult):
    """The outcome of `run` or `fit`. It unpacks as `params, state, losses`.

    Attributes:
        params: The fitted parameters, equal to `kernel.get_params(state)`.
        state: Pass it as `init_state` to go on.
        losses: Each step's loss on a fresh draw; NaN where that was not finite.
        trace: The per-step `Trace`.
        converged: The verdict of `fit`. None after `run`, which does not test.
        status: `"converged"`, or why not and what to do.
        gap: The last estimate of the nats left to gain, or None if there is none.
        num_steps: How many steps were taken.
        num_skipped: How many of them were not finite.
        num_evaluations: How many single draws of the loss `fit` evaluated, in all its phases.
        data_shapes: The shape of each array that was fitted, by argument name.
        rivals: The sites in which `fit` found another mode of comparable mass. Empty if none.
        failure: What no further steps could mend, if anything.
        stages: How the default guide's map was built, before the steps. `plot_fit` shows them.
    """

    def __new__(cls, params: Params, state: Any, losses: jax.Array, *_: Any, **__: Any) -> Result:
        return super().__new__(cls, params, state, losses)

    def __init__(
        self,
        params: Params,
        state: Any,
        losses: jax.Array,
        trace: Trace,
        converged: bool | None,
        status: str,
        gap: float | None,
        data_shapes: dict[str, tuple[int, ...]],
        num_evaluations: int | None = None,
        rivals: tuple[str, ...] = (),
        failure: Failure | None = None,
        stages: tuple[Stage, ...] = (),
    ) -> None:
        self.trace = trace
        self.converged = converged
        self.status = status
        self.gap = gap
        self.data_shapes = data_shapes
        self.num_evaluations = num_evaluations
        self.rivals = rivals
        self.failure = failure
        self.stages = stages

    @property
    def num_steps(self) -> int:
        return np.shape(self.losses)[-1]

    @property
    def num_skipped(self) -> jax.Array:
        return self.trace.skipped.sum(-1)

    def _replace(self, **changes: Any) -> Result:
        return Result(**{**self._asdict(), **vars(self), **changes})

    def __repr__(self) -> str:
        return f"Result(status={self.status!r}, num_steps={self.num_steps})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        shapes = tuple(self.data_shapes.items())
        verdict = (self.converged, self.status, self.gap, shapes, self.num_evaluations, self.rivals)
        return (*self, self.trace), (*verdict, self.failure, self.stages)

    @classmethod
    def tree_unflatten(cls, verdict: tuple[Any, ...], arrays: tuple[Any, ...]) -> Result:
        params, state, losses, trace = arrays
        converged, status, gap, shapes, *rest = verdict
        return cls(params, state, losses, trace, converged, status, gap, dict(shapes), *rest)
