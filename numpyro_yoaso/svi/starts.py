"""The search for modes, for any guide: each start is warmed up, and scored on fresh draws."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.layout import Params
from numpyro_yoaso.guides.stock import Marginals
from numpyro_yoaso.laplace.search import CLEAR_GAP, Found, search
from numpyro_yoaso.laplace.starts import Starts, from_priors
from numpyro_yoaso.svi.convergence import Goal
from numpyro_yoaso.svi.loop import NoProgress, Progress
from numpyro_yoaso.svi.parts import Parts
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.step import Step
from numpyro_yoaso.svi.stopping import Estimator
from numpyro_yoaso.svi.warm_up import FRESH_DRAWS, warm_up

_TRIAL_STEPS = 300


@dataclasses.dataclass
class _End:
    """Where a start led. A better start in the same basin takes its place."""

    progress: Progress
    mean: np.ndarray
    sd: np.ndarray
    log_mass: float


class Climber:
    """Climbs from each start, on an estimator whose loop is at a fresh state.

    `method` is the warm-up, if any. `frozen` has the entries that the user's optimizer never moves.
    """

    def __init__(
        self,
        estimator: Estimator,
        goal: Goal,
        parts: Parts,
        params: Callable[[np.ndarray], Params],
        method: str | None,
        frozen: np.ndarray,
    ) -> None:
        self.estimator, self.goal, self.parts, self.params = estimator, goal, parts, params
        self.method, self.frozen, self.fresh = method, frozen, estimator.loop.state
        self.geometry = estimator.fixed.preconditioner.geometry
        self.x = np.asarray(self.fresh.average)
        self.marginals = Marginals.of(parts.guide, params(self.x))
        self.places = self.marginals.places(self.geometry.layout)
        self.seed, self.number, self.needs_trial = estimator.new_seed(), 0, False

    def choose_start(self, count: int, adapts: bool) -> tuple[str, ...]:
        """Leave the loop at the best start. Returns the sites in which a rival differs."""
        loop, packing, parts = self.estimator.loop, self.marginals.packing, self.parts
        if count == 1:
            loop.place(self._warmed_up(self.fresh))
            return ()
        self.needs_trial = self.method != "L-BFGS" or bool(self.geometry.logits)
        place = functools.cache(lambda: from_priors(parts.call, parts.traced.density, packing))
        starts = Starts(
            parts.traced.description,
            packing,
            lambda noise: place()(noise) if packing.size else noise,
            self.x[self.places],
            words_of(self.fresh.rng_key),
        )
        # Only a mixture's starts are worth going on with.
        is_spent = (lambda: False) if adapts and starts.mixture else None
        modes, hits = search(starts, self._climb, count, is_spent, loop.announce)
        found = Found.among(starts, modes, hits, sum(hits))
        loop.progress = found.best.progress
        loop.bar.n = loop.progress.num_steps
        return found.rivals

    def _start_at(self, point: np.ndarray) -> np.ndarray:
        """Later starts also redraw the locations without a scale, and move other free entries."""
        self.number += 1
        if self.number == 1:
            return self.x
        redrawn, free = map(
            self.geometry.layout.entries, (self.geometry.locations, self.geometry.free)
        )
        # The second is near 0, where an exp is far from overflow.
        noise = self.estimator.rng.uniform(-2, 2, self.x.shape) * (0.01 if self.number == 2 else 1)
        moved = np.where(redrawn, noise, self.x + free * noise)
        moved[self.places] = np.nan_to_num(point)
        return np.where(self.frozen, self.x, moved).astype(self.x.dtype)

    def _elbo(self, x: np.ndarray) -> float:
        return np.nan_to_num(
            -float(self.estimator.at(x, FRESH_DRAWS, seed=self.seed).loss),
            nan=-np.inf,
            neginf=-np.inf,
        )

    def _warmed_up(self, state: State) -> State:
        loop, fixed = self.estimator.loop, self.estimator.fixed
        if not self.method:
            return state
        loop.announce("warm-up")
        return warm_up(loop.call, self.method, fixed, loop.step.optimizer, state)

    def _climb(self, point: np.ndarray, known: Sequence[_End]) -> _End:
        loop, fresh = self.estimator.loop, self.fresh
        state = loop.call(
            Step.start_at, loop.step, self._start_at(point), fresh.mutable_state, fresh.rng_key
        )
        loop.progress = Progress(self._warmed_up(state))
        if self.needs_trial:
            with contextlib.suppress(NoProgress):
                loop.advance_to(min(_TRIAL_STEPS, self.goal.max_steps), self.goal.patience)
        x = np.asarray(loop.state.average)
        mean, sd = self.marginals.moments(self.params(x))
        end = _End(loop.progress, mean.astype(float), sd, self._elbo(x))
        for other in known:
            floor = min(end.log_mass, other.log_mass) - CLEAR_GAP
            is_close = abs(end.log_mass - other.log_mass) < CLEAR_GAP
            if is_close and self._elbo((x + np.asarray(other.progress.state.average)) / 2) > floor:
                vars(other).update(vars(end) if end.log_mass > other.log_mass else {})
                end = other
                break
        # Ctrl-C keeps the best so far.
        loop.progress = max([*known, end], key=lambda each: each.log_mass).progress
        return end
