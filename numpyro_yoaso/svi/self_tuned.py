"""`fit` without an optimizer or a map: when to test, and what to do with the gap."""

import dataclasses

import jax
import numpy as np

from numpyro_yoaso.svi.convergence import (
    CONVERGED,
    RUNAWAY,
    Drift,
    Goal,
    Outcome,
    has_run_away,
    impossible_draws,
    out_of_patience,
    out_of_steps,
    test_times,
)
from numpyro_yoaso.svi.levels import gain_in_levels
from numpyro_yoaso.svi.loop import NoProgress
from numpyro_yoaso.svi.preconditioner import Array, Factor
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.stopping import Estimator, Gap
from numpyro_yoaso.svi.tuner import TunerState

_CORRECTIONS = 8
_LEVEL_GAIN = 1.0  # nats, however many latents there are
_LONG_RUN = 10_000
_IDLE, _FIRST_IDLE = 30, 3000  # tolerances; steps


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


def _jump(state: State, x: jax.Array) -> State:
    """A self-tuned `state`, moved to a better point with what it has learned."""
    tuner = state.optim_state
    tuner = tuner._replace(position=x, settled=tuner.settled / 2, clock=tuner.clock / 2)
    return state._replace(optim_state=tuner, anchor=x, average=x)


@dataclasses.dataclass
class _Gains:
    """What a network gains from one test to the next. Its gradient alone can look settled."""

    tolerance: float
    before: float = 0.0
    last: float = 0.0

    def add(self, gain: float) -> None:
        self.before, self.last = self.last, gain

    @property
    def are_slight(self) -> bool:
        """Whether they fall, and are far below what its weights overfit."""
        are_falling = self.last < max(self.before, self.tolerance)
        return are_falling and max(self.before, self.last) < _IDLE * self.tolerance


@dataclasses.dataclass
class _Judge:
    """Measures how far the point `x` of a self-tuned fit is from its best, and moves it nearer."""

    estimator: Estimator
    goal: Goal
    is_smooth: bool
    x: Array
    gap: float = np.inf
    _level_gain: float = np.inf
    _is_sharp: bool = True

    def _jump_to(self, x: Array) -> None:
        loop, self.x = self.estimator.loop, x
        loop.place(loop.call(_jump, loop.state, x, work=0))

    def is_level(self, aim: float, looks_again: bool = False) -> bool:
        """Whether moves of whole sites gain little. Any that gain are made."""
        preconditioner = self.estimator.fixed.preconditioner
        has_levels = preconditioner.has_diagonal_part and preconditioner.geometry.locations
        if not (has_levels and (looks_again or self._level_gain > aim)):
            return True
        gain, better = gain_in_levels(self.estimator, self.x)
        self._level_gain = gain if gain > 0 else 0.0
        if self._level_gain:
            self._jump_to(better)
        if self._level_gain <= max(_LEVEL_GAIN, aim):
            return True
        self.gap = gain
        return False

    def _measure(self, factor: Factor, aim: float, taken: int) -> tuple[Gap, int]:
        """Among many parameters, the fewest draws measure the gap well enough."""
        estimator = self.estimator
        counts = {estimator.draws_for_a_test(n) for n in (taken * (not self._is_sharp), taken)}
        for num_draws in sorted(counts):
            gap = estimator.gap(self.x, factor, num_draws)
            self._is_sharp = gap.error < aim / 10 and not estimator.fixed.sweep.plates
            if self._is_sharp:
                break
        return gap, num_draws

    def is_close(self, tuner: TunerState, earlier: Array, aim: float, is_last: bool) -> bool:
        estimator, tolerance, loop = self.estimator, self.goal.tolerance, self.estimator.loop
        loop.announce("testing convergence")
        gap, num_draws = self._measure(factor := tuner.factor, aim, int(tuner.steps))
        if loop.step.average and self.goal.patience is None:
            self.x, gap = _correct(estimator, self.x, factor, gap, aim, tolerance, num_draws)
            loop.place(loop.state._replace(average=jax.device_put(self.x)))
        self.gap, is_close = gap.estimate, _is_within(gap, aim, tolerance)
        if is_close:
            gain, better = (
                estimator.hidden_gain(self.x, factor, gap, num_draws // 4)
                if self.is_smooth
                else estimator.gain_ahead(self.x, earlier, num_draws // 4)
            )
            self.gap, is_close = max(self.gap, gain), not gain > max(aim, tolerance / 4)
            if not (is_close or is_last):
                self._jump_to(better)
        return (is_close or is_last) and self.is_level(aim, looks_again=True) and is_close


def fit_self_tuned(estimator: Estimator, goal: Goal, is_smooth: bool) -> Outcome:
    loop, geometry = estimator.loop, estimator.fixed.preconditioner.geometry
    max_steps, tolerance, patience, *_ = goal
    judge = _Judge(estimator, goal, is_smooth, np.asarray(loop.state.average))
    drift, gains = Drift(), _Gains(tolerance)
    drift.goes_on(loop.state)
    for steps in test_times(int(loop.state.step) - loop.progress.num_steps, max_steps):
        try:
            is_patient = loop.advance_to(steps, patience)
        except NoProgress:
            if has_run_away(loop, goal):
                return RUNAWAY
            raise
        if has_run_away(loop, goal):
            return RUNAWAY
        if steps >= _LONG_RUN and (impossible := impossible_draws(loop)):
            return impossible
        earlier = judge.x
        judge.x, tuner = jax.device_get((loop.state.average, loop.state.optim_state))
        taken, is_last = int(tuner.steps), steps == max_steps or not is_patient
        # The estimate can miss slow directions, less so in a long run.
        aim = tolerance * (0.6 if is_last or taken >= _LONG_RUN else 0.2)
        is_drifting, is_idle = drift.goes_on(loop.state), False
        if geometry.weights:
            gains.add(estimator.difference(earlier, judge.x, estimator.draws_for_a_test(taken)))
            is_idle = gains.are_slight and taken >= _FIRST_IDLE and not is_drifting
        if not judge.is_level(aim):
            continue
        is_moving = is_drifting or gains.last > tolerance
        # The error of an average of so few noisy steps would fail the test.
        is_noisy = np.sum(tuner.noise / (tuner.visits + 1)) > 4 * aim and taken < _LONG_RUN
        is_early = is_moving or (is_noisy and not estimator.can_sweep(taken))
        if is_early and not (is_last or is_idle):
            continue
        if judge.is_close(tuner, earlier, aim, is_last or is_idle) and not is_moving:
            return impossible_draws(loop) or CONVERGED._replace(gap=judge.gap)
        if is_idle:
            return _idle(gains.last / geometry.num_weights, taken)
        if not is_patient:
            return out_of_patience(judge.gap)
    return impossible_draws(loop) or out_of_steps(max_steps, judge.gap, tolerance)


def _idle(gain: float, steps: int) -> Outcome:
    status = (
        f"stopped: further steps buy next to nothing. The last third of {steps:,} gained "
        f"{max(gain, 0):.2g} nats for each of the network's weights, which are at no exact "
        "optimum. To go on, pass init_state=result.state and a smaller tolerance."
    )
    return Outcome(False, status, None)
