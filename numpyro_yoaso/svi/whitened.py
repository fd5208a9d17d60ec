"""The nested Laplace warm-up from several starts, and the stopping test for the steps after it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from numpyro_yoaso.laplace.conditional import Conditionals
from numpyro_yoaso.laplace.nested import Mode, NotNested, find_mode
from numpyro_yoaso.laplace.probe import LANES, Dynamics, Probe
from numpyro_yoaso.svi.convergence import (
    CONVERGED,
    Goal,
    Outcome,
    impossible_draws,
    out_of_patience,
    out_of_steps,
    test_times,
)
from numpyro_yoaso.svi.loop import Loop
from numpyro_yoaso.svi.natural import draws_at, evaluations, units_at, work_of
from numpyro_yoaso.svi.starts import RIVAL_NATS, more_starts_needed
from numpyro_yoaso.svi.stopping import GROUPS, Gap

_EARLY_TEST, _FIRST_TEST = 2, 24
_NO_NOISE = 0.005  # the squared length of a whitened gradient
_START_EVALUATIONS = 12_000  # past which no start is added unless the earlier ones disagree
_FEW_LATENTS = 8  # whose evaluations cost next to nothing
_WILD_GRADIENT = 1e13
# However many latents there are, each of the few that the rest hang on must be this near its best.
_NATS_A_GLOBAL = 0.02


class Modes(NamedTuple):
    """The best mode, and the latents in which another of comparable mass differs from it."""

    best: Mode
    disputed: np.ndarray


def tame(probe: Probe, point: np.ndarray) -> np.ndarray | None:
    """`point`, scaled toward zero for as long as the density overflows there."""
    finite = None
    for shrunk in np.nan_to_num(point, posinf=0, neginf=0) * 10.0 ** -np.arange(12)[:, None]:
        density, grad = probe(shrunk[None])
        if np.isfinite(density).all() and np.isfinite(grad).all():
            if np.abs(grad).max() < _WILD_GRADIENT:
                return shrunk
            finite = shrunk if finite is None else finite
    return finite


def find_modes(
    inner: Conditionals,
    starts: Callable[[int], np.ndarray],
    num_starts: int,
    may_add_starts: bool,
    announce: Callable[[str], None],
) -> Modes | None:
    modes: list[Mode] = []
    hits: list[int] = []

    def is_unsettled() -> bool:
        return more_starts_needed([mode.log_mass for mode in modes], hits)

    for number in range(num_starts * (4 if may_add_starts else 1)):
        is_costly = inner.probe.size > _FEW_LATENTS and inner.probe.evaluations > _START_EVALUATIONS
        if (
            modes
            and (number >= num_starts or (may_add_starts and is_costly))
            and not is_unsettled()
        ):
            break
        announce(f"start {number + 1}")
        point = tame(inner.probe, starts(number))
        try:
            mode = None if point is None else find_mode(inner, point, modes)
        except NotNested:
            if not modes:
                raise
            continue
        if mode:
            same = [
                i for i, known in enumerate(modes) if known is mode or known.holds(mode.at, inner)
            ]
            if same:
                hits[same[0]] += 1
                modes[same[0]] = max(modes[same[0]], mode, key=lambda each: each.at.elbo)
            else:
                modes.append(mode)
                hits.append(1)
    if not modes:
        return None
    best = max(modes, key=lambda mode: mode.log_mass)
    disputed = np.zeros(inner.probe.size, bool)
    # If no two of many starts agree on the best, a better one may be left.
    is_doubtful = may_add_starts and is_unsettled()
    for mode in modes:
        if mode is not best and (is_doubtful or mode.log_mass > best.log_mass - RIVAL_NATS):
            sds = np.linalg.norm(mode.axes, axis=1) + np.linalg.norm(best.axes, axis=1)
            disputed[inner.hyper] |= np.abs(mode.at.hyper - best.at.hyper) > 2 * sds
            disputed[inner.rest] |= best.differs_from(mode.at, inner)
    inner.calibrate(best.at)
    return Modes(best, disputed)


@dataclasses.dataclass
class WhitenedTest:
    """Estimates the gap of a mean-field Gaussian on whitened noise.

    Attributes:
        is_free: Which latents the steps move.
        is_global: Which the others hang on.
    """

    loop: Loop
    dynamics: Dynamics
    is_free: np.ndarray
    is_global: np.ndarray
    rng: np.random.Generator

    def gap(self, x: np.ndarray, num_draws: int) -> Gap | None:
        """None if every batch has a draw without a density."""
        call = functools.partial(self.loop.call, work=work_of(x))
        groups, unit = [], units_at(x, self.is_free, np)
        for _ in range(-(-num_draws // LANES)):
            half = self.rng.standard_normal((len(x) // 3, LANES // 2), x.dtype)
            noise = np.concatenate([half, -half], 1)
            phase = self.dynamics.at(call(draws_at, x, noise))
            losses, grads = jax.device_get(call(evaluations, x, noise, phase.terms, phase.grad))
            self.loop.evaluations += LANES
            if np.isfinite(losses).all() and np.isfinite(grads).all():
                # Pairs are independent of each other, so each adds to its own group.
                groups.append(grads.reshape(-1, 2, GROUPS).mean(1).T * unit)
        return Gap.of(np.mean(groups, 0, dtype=float)) if groups else None

    def converge(self, goal: Goal, may_stop_at_once: bool) -> Outcome:
        loop, estimate = self.loop, np.inf
        entries = np.tile(self.is_global, 3)
        taken = int(loop.state.step) - loop.progress.num_steps
        early = [_EARLY_TEST] * (may_stop_at_once and goal.max_steps > _EARLY_TEST)
        for steps in (*early, *test_times(taken, goal.max_steps, _FIRST_TEST)):
            is_patient = loop.advance_to(steps, goal.patience)
            # A path derivative has no noise where the guide is exact.
            if steps in early and np.sum(np.asarray(loop.state.optim_state.noise)) > _NO_NOISE:
                continue
            if impossible := impossible_draws(loop, self.loop.step.draws.num_particles):
                return impossible
            loop.announce("testing convergence")
            gap = self.gap(np.asarray(loop.state.average), max(64, 2 * (taken + steps)))
            if gap is not None:
                estimate = gap.estimate
                strict = min(_NATS_A_GLOBAL * max(self.is_global.sum(), 1), goal.tolerance)
                is_near = estimate <= goal.tolerance / 2 and gap.bound <= goal.tolerance
                if is_near and gap.part(entries) <= strict:
                    return CONVERGED._replace(gap=estimate)
            if not is_patient:
                return out_of_patience(estimate)
        return out_of_steps(goal.max_steps, estimate, goal.tolerance)
