"""The stopping test for the steps on a map's noise, where every direction has its scale."""

import numpy as np

from numpyro_yoaso.density.gradients import LANES
from numpyro_yoaso.laplace.target import Target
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
from numpyro_yoaso.svi.natural import draws_at, evaluations, units_at
from numpyro_yoaso.svi.plan import tolerance_for
from numpyro_yoaso.svi.stopping import GROUPS, Gap

_EARLY_TEST, _FIRST_TEST = 2, 24
_WORTH_SAVING = 1e8  # nanoseconds, going by the trace
_NO_NOISE = 0.005  # the squared length of a whitened gradient
# However many latents there are, each of the few that the rest hang on must be this near its best.
_NATS_A_GLOBAL = 0.02


def _gap(
    target: Target, x: np.ndarray, is_free: np.ndarray, num_draws: int, rng: np.random.Generator
) -> Gap | None:
    """None if every batch has a draw without a density."""
    groups, unit = [], units_at(x, is_free)
    for _ in range(-(-num_draws // LANES)):
        half = rng.standard_normal((LANES // 2, len(is_free)), x.dtype)
        point = target(draws_at(x, noise := np.concatenate([half, -half])))
        losses, grads = evaluations(x, noise, point.energy, point.grad)
        if np.isfinite(losses).all() and np.isfinite(grads).all():
            # Pairs are independent of each other, so each adds to its own group.
            groups.append(grads.reshape(2, GROUPS, -1).mean(0) * unit)
    return Gap.of(np.mean(groups, 0, dtype=float)) if groups else None


def converge_on_a_map(
    loop: Loop,
    goal: Goal,
    target: Target,
    is_free: np.ndarray,
    is_global: np.ndarray,
    rng: np.random.Generator,
) -> Outcome:
    """The steps move the latents that are free. The others hang on those that are global."""
    estimate, taken = np.inf, int(loop.state.step) - loop.progress.num_steps
    strict = min(_NATS_A_GLOBAL * max(is_global.sum(), 1), goal.tolerance)
    # Unless the tolerance was eased, as it is for a guide that stays far from the posterior.
    strict = max(strict, goal.tolerance / 2 - tolerance_for(2 * len(is_free)))
    is_costly = _FIRST_TEST * LANES * target.cost > _WORTH_SAVING
    early = [_EARLY_TEST] * (is_costly and goal.max_steps > _EARLY_TEST)
    for steps in (*early, *test_times(taken, goal.max_steps, _FIRST_TEST)):
        is_patient = loop.advance_to(steps, goal.patience)
        # A path derivative has no noise where the guide is exact.
        if steps in early and not np.sum(np.asarray(loop.state.optim_state.noise)) < _NO_NOISE:
            continue
        if impossible := impossible_draws(loop, loop.step.draws.num_particles):
            return impossible
        loop.announce("testing convergence")
        loop.evaluations += (num_draws := LANES if steps in early else max(64, 2 * (taken + steps)))
        if (
            gap := _gap(target, np.asarray(loop.state.average), is_free, num_draws, rng)
        ) is not None:
            estimate = gap.estimate
            is_near = estimate <= goal.tolerance / 2 and gap.bound <= goal.tolerance
            if is_near and gap.part(np.tile(is_global, 3)) <= strict:
                return CONVERGED._replace(gap=estimate)
        if not is_patient:
            return out_of_patience(estimate)
    return out_of_steps(goal.max_steps, estimate, goal.tolerance)
