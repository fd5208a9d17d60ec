"""Several starts, of which the best on fresh draws is kept."""

import contextlib
from collections.abc import Callable

import numpy as np

from numpyro_yoaso.svi.loop import NoProgress, Progress
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.step import Step
from numpyro_yoaso.svi.stopping import Estimator
from numpyro_yoaso.svi.warm_up import FRESH_DRAWS, warm_up

_TRIAL_STEPS = 300
# An optimum this near the best has a twentieth of its mass or more.
RIVAL_NATS = 3.0


def more_starts_needed(heights: list[float], hits: list[int]) -> bool:
    """Whether the best optimum was found only once, while other starts ended elsewhere."""
    return (
        len(heights) > 1
        and sum(n for h, n in zip(heights, hits, strict=True) if h > max(heights) - 1) < 2
    )


def choose_start(
    estimator: Estimator,
    starts: Callable[[int, State], np.ndarray],
    num_starts: int,
    method: str | None,
    max_steps: int,
    patience: int | None,
) -> list[np.ndarray]:
    """Leave the loop at the best start, after its warm-up or some trial steps.

    `starts` takes a start's number and the best state so far. Returns where other starts ended
    that are nearly as good, and that a valley parts from the best.
    """
    loop, fixed = estimator.loop, estimator.fixed
    needs_trial = num_starts > 1 and (method != "L-BFGS" or fixed.preconditioner.geometry.logits)
    fresh, seed = loop.state, estimator.new_seed()
    best, best_loss, ends = loop.progress, np.inf, []
    for number in range(num_starts):
        loop.announce(f"start {number + 1} of {num_starts}")
        x = starts(number, best.state)
        state = loop.call(Step.start_at, loop.step, x, fresh.mutable_state, fresh.rng_key)
        if method:
            state = warm_up(loop.call, method, fixed, loop.step.optimizer, state)
        loop.progress = Progress(state)
        if needs_trial:
            with contextlib.suppress(NoProgress):
                loop.advance_to(min(_TRIAL_STEPS, max_steps), patience)
        loss = float(estimator.at(loop.state.average, FRESH_DRAWS, seed=seed).loss)
        ends.append((loss, np.asarray(loop.state.average)))
        if number == 0 or loss < best_loss:
            best, best_loss = loop.progress, loss
        loop.progress = best
    loop.bar.n = loop.progress.num_steps
    x = np.asarray(loop.state.average)
    return [
        end
        for loss, end in ends
        if loss < best_loss + RIVAL_NATS
        and estimator.at((end + x) / 2, FRESH_DRAWS, seed=seed).loss > loss + RIVAL_NATS
    ]
