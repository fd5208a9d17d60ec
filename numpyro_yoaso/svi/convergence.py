"""`fit`'s outer loop: step, test, and say how it ended."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from numpyro_yoaso.core.layout import Params
from numpyro_yoaso.core.results import Failure
from numpyro_yoaso.svi.loop import Loop
from numpyro_yoaso.svi.preconditioner import MAX_SCALE, Array
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.stopping import Estimator

_FIRST_TEST = 400
_GROWTH = 1.5
_MOST_IMPOSSIBLE = 0.05


class Outcome(NamedTuple):
    converged: bool | None
    status: str
    gap: float | None
    failure: Failure | None = None


RUNAWAY = Outcome(
    False,
    "diverged: the parameters grow without bound, so the posterior is probably improper. Give "
    "every latent a proper prior, and check for separable or collinear data.",
    None,
    failure=Failure.DIVERGED,
)


CONVERGED = Outcome(True, "converged", None)
UNTESTED = Outcome(
    None, "not tested: run takes a fixed number of steps. fit tests convergence.", None
)
INTERRUPTED = Outcome(False, "interrupted: go on with init_state=result.state.", None)
OUT_OF_TIME = Outcome(
    False,
    "not converged: max_seconds ran out. Go on with init_state=result.state, or raise max_seconds.",
    None,
)


class Goal(NamedTuple):
    """When `fit` stops."""

    max_steps: int
    tolerance: float
    patience: int | None  # the published rule's
    params: Callable[[State], Params]  # the constrained parameters


def test_times(taken: int, max_steps: int, steps: int = _FIRST_TEST) -> Iterator[int]:
    """The step counts at which to test, for a state that has `taken` steps behind it."""
    while steps < max_steps:
        yield steps
        steps = round((taken + steps) * _GROWTH) - taken
    yield max_steps


def out_of_steps(max_steps: int, gap: float, tolerance: float) -> Outcome:
    status = (
        f"not converged: after max_steps={max_steps} the gap is about {gap:.2g} nats, and not "
        f"surely within the tolerance of {tolerance:.2g}. Go on with init_state=result.state, or "
        "raise max_steps."
    )
    return Outcome(False, status, gap)


def impossible_draws(loop: Loop, draws_in_a_step: int = 1) -> Outcome | None:
    """The outcome, if the guide has come to rest with much of its mass where the model has none."""
    skipped = np.concatenate(loop.progress.records)[loop.progress.num_steps // 2 :, -1]
    share = 1 - (1 - skipped.mean()) ** (1 / draws_in_a_step)
    if share <= _MOST_IMPOSSIBLE:
        return None
    status = (
        f"not converged: about {share:.0%} of the guide's draws are impossible under the model. If "
        "the data bound a latent, as Uniform(0, theta) does, give its prior that bound too."
    )
    return Outcome(False, status, None)


@dataclasses.dataclass
class Drift:
    """Tells whether mutable state, such as a running mean, is still on its way."""

    history: list[tuple[int, list[np.ndarray]]] = dataclasses.field(default_factory=list)

    def goes_on(self, state: State) -> bool:
        arrays = jax.tree.leaves(state.mutable_state)
        floats = [
            np.asarray(a, float) for a in arrays if jax.dtypes.issubdtype(a.dtype, np.floating)
        ]
        self.history.append((int(state.step), floats))
        if len(self.history) < 3:
            return bool(floats)
        (t0, first), (t1, second), (t2, third) = self.history[-3:]
        for a, b, c in zip(first, second, third, strict=True):
            before, now = np.ravel(b - a) / max(t1 - t0, 1), np.ravel(c - b) / max(t2 - t1, 1)
            # Noise turns back, and a counter does not slow down.
            is_slowing = before @ now > 0 and now @ now < 0.98 * (before @ before)
            if is_slowing and np.abs(c - b).max() > 1e-3 * np.abs(c).max():
                return True
        return False


def has_run_away(loop: Loop, goal: Goal) -> bool:
    leaves = jax.device_get(jax.tree.leaves(goal.params(loop.state)))
    return not all((np.abs(leaf) < MAX_SCALE / 10).all() for leaf in leaves)


def out_of_patience(gap: float) -> Outcome:
    status = (
        f"not converged: the published rule ran out of patience about {gap:.2g} nats short. "
        'Use the default, acceptance="paired".'
    )
    return Outcome(False, status, gap)


def fit_with_optimizer(
    estimator: Estimator, reference_fit: Callable[[State, Goal], tuple[Array, Outcome]], goal: Goal
) -> Outcome:
    """Once the user's optimizer stalls, measure its gap to a self-tuned fit from that point."""
    loop = estimator.loop
    max_steps, tolerance, patience, *_ = goal
    before, is_optimum, drift = loop.state.average, False, Drift()
    optimum: Array = before
    drift.goes_on(loop.state)
    for steps in test_times(int(loop.state.step) - loop.progress.num_steps, max_steps):
        is_patient = loop.advance_to(steps, patience)
        if has_run_away(loop, goal):
            return RUNAWAY
        x, num_draws = loop.state.average, max(256, steps // 8)
        gap = estimator.difference(before, x, num_draws)
        before = x
        is_drifting = drift.goes_on(loop.state)
        if (gap > tolerance or is_drifting) and is_patient and steps < max_steps:
            continue
        if is_optimum:
            gap = estimator.difference(x, optimum, num_draws)
        # Beating the optimum means that the optimizer has found another.
        if not is_optimum or gap < -tolerance:
            limit = max(steps, 10 * _FIRST_TEST)
            strict = goal._replace(max_steps=limit, tolerance=tolerance / 2, patience=None)
            optimum, outcome = reference_fit(loop.state, strict)
            if outcome is RUNAWAY:
                return outcome
            is_optimum, gap = bool(outcome.converged), estimator.difference(x, optimum, num_draws)
        if is_optimum and gap <= tolerance / 2 and not is_drifting:
            return impossible_draws(loop) or CONVERGED._replace(gap=max(gap, 0.0))
        if not is_patient:
            return out_of_patience(gap)
    outcome = out_of_steps(max_steps, max(gap, 0.0), tolerance)
    return outcome._replace(
        status=f"{outcome.status} Or leave out optim, and the kernel tunes itself."
    )
