"""`fit`'s outer loop: step, test, and say how it ended."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from numpyro_yoaso.core.layout import Params
from numpyro_yoaso.core.results import Failure
from numpyro_yoaso.svi.levels import gain_in_levels
from numpyro_yoaso.svi.loop import Loop, NoProgress
from numpyro_yoaso.svi.preconditioner import MAX_SCALE, Array, Factor
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.stopping import Estimator, Gap

_FIRST_TEST = 400
_GROWTH = 1.5
_CORRECTIONS = 8
_LEVEL_GAIN = 1.0  # nats, however many latents there are
_MOST_IMPOSSIBLE = 0.05
_LONG_RUN = 10_000
_IDLE, _FIRST_IDLE = 30, 3000  # tolerances; steps


class Outcome(NamedTuple):
    converged: bool | None
    status: str
    gap: float | None
    failure: Failure | None = None


_RUNAWAY = Outcome(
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


def _is_within(gap: Gap, aim: float, tolerance: float) -> bool:
    return gap.estimate <= aim and gap.bound <= min(2 * aim, tolerance)


def _correct(
    estimator: Estimator,
    x: Array,
    factor: Factor,
    gap: Gap,
    aim: float,
    tolerance: float,
    num_draws: int,
) -> tuple[Array, Gap]:
    """Newton steps on the test's gradient, while fresh draws confirm that each halves the gap.

    Mirrored draws and sweeps of the rows cancel noise that would take many steps to average away.
    """
    for _ in range(_CORRECTIONS):
        if _is_within(gap, aim, tolerance) or not np.isfinite(gap.estimate):
            break
        nearer = estimator.newton_step(x, factor, gap)
        found = estimator.gap(nearer, factor, num_draws)
        is_better = _is_within(found, aim, tolerance) or found.estimate < gap.estimate / 2
        # A smaller gradient alone could be that of a plateau.
        if not (is_better and estimator.difference(x, nearer, num_draws // 8) > -aim):
            break
        x, gap = nearer, found
    return x, gap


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
class _Drift:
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


def _has_run_away(loop: Loop, goal: Goal) -> bool:
    leaves = jax.device_get(jax.tree.leaves(goal.params(loop.state)))
    return not all((np.abs(leaf) < MAX_SCALE / 10).all() for leaf in leaves)


def _jump(state: State, x: jax.Array) -> State:
    """A self-tuned `state`, moved to a better point with what it has learned."""
    tuner = state.optim_state
    tuner = tuner._replace(position=x, settled=tuner.settled / 2, clock=tuner.clock / 2)
    return state._replace(optim_state=tuner, anchor=x, average=x)


def _levelled(estimator: Estimator, x: Array) -> tuple[float, Array]:
    """Moves the loop by whole sites, if that gains: the gain, and where it then is."""
    gain, better = gain_in_levels(estimator, x)
    if not gain > 0:
        return 0.0, x
    estimator.loop.place(estimator.loop.call(_jump, estimator.loop.state, better, work=0))
    return gain, better


def fit_self_tuned(estimator: Estimator, goal: Goal, is_smooth: bool) -> Outcome:
    loop, geometry = estimator.loop, estimator.fixed.preconditioner.geometry
    max_steps, tolerance, patience, *_ = goal
    x: Array = np.asarray(loop.state.average)
    drift, gains, is_sharp, level_gain = _Drift(), [0.0], True, np.inf
    has_levels = estimator.fixed.preconditioner.has_diagonal_part and geometry.locations
    drift.goes_on(loop.state)
    for steps in test_times(int(loop.state.step) - loop.progress.num_steps, max_steps):
        try:
            is_patient = loop.advance_to(steps, patience)
        except NoProgress:
            if _has_run_away(loop, goal):
                return _RUNAWAY
            raise
        if _has_run_away(loop, goal):
            return _RUNAWAY
        if steps >= _LONG_RUN and (impossible := impossible_draws(loop)):
            return impossible
        earlier = x
        x, tuner = jax.device_get((loop.state.average, loop.state.optim_state))
        is_last = steps == max_steps or not is_patient
        taken = int(tuner.steps)
        # The estimate can miss slow directions, less so in a long run.
        aim = tolerance * (0.6 if is_last or taken >= _LONG_RUN else 0.2)
        # The error of an average of so few noisy steps would fail the test.
        is_hopeless = np.sum(tuner.noise / (tuner.visits + 1)) > 4 * aim and taken < _LONG_RUN
        is_drifting = drift.goes_on(loop.state)
        is_idle = False
        if geometry.weights:  # A network's gradient alone can look settled.
            gains.append(estimator.difference(earlier, x, estimator.draws_for_a_test(taken)))
            is_idle = _are_slight(gains, tolerance) and taken >= _FIRST_IDLE and not is_drifting
            is_last, is_drifting = is_last or is_idle, is_drifting or gains[-1] > tolerance
        if has_levels and level_gain > aim:
            level_gain, x = _levelled(estimator, x)
            if level_gain > max(_LEVEL_GAIN, aim):
                estimate = level_gain
                continue
        if (is_drifting or (is_hopeless and not estimator.can_sweep(taken))) and not is_last:
            continue
        loop.announce("testing convergence")
        # Among many parameters, the fewest draws measure the gap well enough.
        for num_draws in sorted(
            {estimator.draws_for_a_test(n) for n in (taken * (not is_sharp), taken)}
        ):
            gap = estimator.gap(x, tuner.factor, num_draws)
            if is_sharp := gap.error < aim / 10 and not estimator.fixed.sweep.plates:
                break
        if loop.step.average and patience is None:
            x, gap = _correct(estimator, x, tuner.factor, gap, aim, tolerance, num_draws)
            loop.place(loop.state._replace(average=jax.device_put(x)))
        estimate, is_close = gap.estimate, _is_within(gap, aim, tolerance)
        if is_close:
            gain, better = (
                estimator.hidden_gain(x, tuner.factor, gap, num_draws // 4)
                if is_smooth
                else estimator.gain_ahead(x, earlier, num_draws // 4)
            )
            estimate, is_close = max(estimate, gain), not gain > max(aim, tolerance / 4)
            if not is_close and not is_last:
                loop.place(loop.call(_jump, loop.state, x := better, work=0))
        if has_levels and (is_close or is_last):
            level_gain, x = _levelled(estimator, x)
            is_close &= not level_gain > max(_LEVEL_GAIN, aim)
        if is_close and not is_drifting:
            return impossible_draws(loop) or CONVERGED._replace(gap=estimate)
        if is_idle:
            return _idle(gains[-1] / geometry.num_weights, taken)
        if not is_patient:
            return out_of_patience(estimate)
    return impossible_draws(loop) or out_of_steps(max_steps, estimate, tolerance)


def _are_slight(gains: list[float], tolerance: float) -> bool:
    """Whether a network's last gains fall, and are far below what its weights overfit."""
    return max(gains[-2:]) < _IDLE * tolerance and gains[-1] < max(gains[-2], tolerance)


def _idle(gain: float, steps: int) -> Outcome:
    status = (
        f"stopped: further steps buy next to nothing. The last third of {steps:,} gained "
        f"{max(gain, 0):.2g} nats for each of the network's weights, which are at no exact "
        "optimum. To go on, pass init_state=result.state and a smaller tolerance."
    )
    return Outcome(False, status, None)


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
    before, is_optimum, drift = loop.state.average, False, _Drift()
    optimum: Array = before
    drift.goes_on(loop.state)
    for steps in test_times(int(loop.state.step) - loop.progress.num_steps, max_steps):
        is_patient = loop.advance_to(steps, patience)
        if _has_run_away(loop, goal):
            return _RUNAWAY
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
            if outcome is _RUNAWAY:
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
