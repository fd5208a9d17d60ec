"""Which chains to run, and for how long: until an export of their draws would pass."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from numpyro_yoaso.chains.masses import mass_of
from numpyro_yoaso.chains.mixing import NUM_DRAWS, Mixing, thinning_for
from numpyro_yoaso.chains.pooling import Chains, pooled
from numpyro_yoaso.chains.sampler import Sampler
from numpyro_yoaso.density.gradients import LANES
from numpyro_yoaso.laplace.build import on_the_host

_WARM_UP, _PILOT = 8 * LANES, 32 * LANES  # transitions
# The default budget, in nanoseconds going by the trace, so that a result repeats.
BUDGET = 6e10
USUAL_GRADIENTS = 8000  # under a good map
_WORTH_A_TRIAL = 6  # times its cost, in work that is left
_WORTH_COMPILING = 75_000  # steps
_CLEAR_GAIN = 1.2
_COSTLY_MAP = 4  # times the model's own gradient
_HOPELESS = 5  # budgets
_DEALS = 4  # of the modes' draws among the chains

# From the latents of an export, to how well each site has mixed.
Judge = Callable[[np.ndarray], dict[str, Mixing]]


@dataclasses.dataclass
class Budget:
    """Until `deadline` by the clock if there is one, and otherwise `work` by the trace."""

    bar: tqdm
    work: float
    deadline: float | None = None
    num_gradients: int = 0
    spent: float = 0.0

    def __call__(self, num_gradients: int, work: float) -> bool:
        self.num_gradients, self.spent = self.num_gradients + num_gradients, self.spent + work
        self.bar.update(num_gradients)
        return time.monotonic() < self.deadline if self.deadline else self.spent < self.work


class _Forecast(NamedTuple):
    """How many transitions chains need in all."""

    sampler: Sampler
    needed: float
    learned_at: float = -math.inf  # the budget that was spent when its metric was last tried anew

    @property
    def work(self) -> float:
        """The nanoseconds that are left, going by the trace."""
        done = max(sum(self.sampler.counts), 1)
        return (self.needed / done - 1) * max(self.sampler.num_steps, 1) * self.sampler.cost


def _may_do_without_map(sampler: Sampler, compiles: bool) -> bool:
    """A map must pay for itself. A cheap one guards against funnels that no pilot shows.

    Chains that are worth compiling have shown that it does not spare them much.
    """
    gradients, host_map, _ = sampler.target
    if host_map is None or sampler.reaches:
        return False
    k, g, n = host_map.transport.sizes
    return not (n and k + g) or host_map.cost > (1 if compiles else _COSTLY_MAP) * gradients.cost


def glance(sampler: Sampler, budget: Budget) -> None:
    """The fewest transitions that can measure a guide."""
    sampler.warm_up(_WARM_UP // 3, budget)
    sampler.forget()
    sampler.sample(_PILOT * 3 // 8, budget)


class Rounds(NamedTuple):
    """`watched` has the latents by which the work that is left is foreseen."""

    judge: Judge
    watched: np.ndarray
    budget: Budget

    def _forecast(self, sampler: Sampler) -> _Forecast:
        if min(map(len, sampler.kept)) < 5:
            return _Forecast(sampler, math.inf)
        lanes = [np.array([k.place[self.watched] for k in own], float) for own in sampler.kept]
        return _Forecast(sampler, NUM_DRAWS * max(thinning_for(lanes) * sampler.stride, 1.1))

    def _pilot(self, sampler: Sampler) -> _Forecast:
        sampler.warm_up(_WARM_UP, self.budget)
        sampler.forget()
        sampler.sample(_PILOT, self.budget)
        return self._forecast(sampler)

    def _relearned(self, now: _Forecast) -> _Forecast:
        """The chains that have the least work left, of these and some with a new metric."""
        # A pilot is too short to show the rare slow spells that longer chains have had time for.
        gain = _CLEAR_GAIN if sum(now.sampler.counts) < 2 * _PILOT else 2 * _CLEAR_GAIN
        compiles = self.budget.num_gradients + now.work / now.sampler.cost > _WORTH_COMPILING
        # Chains that have long fallen short will probably do so for as long again.
        least = now.sampler.num_steps * now.sampler.cost
        # The random walk of a slow entry shortens with the square of a path's length.
        for has_map in [False] * _may_do_without_map(now.sampler, compiles) + [True]:
            sampler = now.sampler
            trial = self._pilot(sampler.relearned(has_map, 2, compiles))
            # Slowness shows with time, so both are judged after the same work.
            ratio = (
                trial.sampler.num_steps * trial.sampler.cost / (sampler.num_steps * sampler.cost)
            )
            if ratio > 1.5 and gain * trial.work > now.work:
                sampler.sample(min(ratio * sum(sampler.counts), now.needed), self.budget)
                now = now._replace(needed=max(now.needed, self._forecast(sampler).needed))
            if gain * trial.work < max(now.work, gain * least):
                return trial
        return now

    def _begun(self, start: Sampler) -> _Forecast:
        if (now := self._forecast(sampler := start.copy())).needed < math.inf:
            return now
        sampler.warm_up(_WARM_UP, self.budget)
        return self._pilot(sampler.relearned()) if self.budget(0, 0) else now

    def _advanced(self, now: _Forecast) -> _Forecast:
        """Until it has the transitions that it needs, or no hope of them."""
        budget = self.budget
        while budget(0, 0) and (done := sum(now.sampler.counts)) < now.needed:
            is_slow = now.needed - done > max(_WORTH_A_TRIAL * (_WARM_UP + _PILOT), done / 2)
            if is_slow and budget.spent > 2 * now.learned_at:
                now = self._relearned(now)._replace(learned_at=budget.spent)
            elif now.work > _HOPELESS * budget.work and not budget.deadline:
                break
            elif now.needed > 6 * done:
                now.sampler.sample(4 * done, budget)
                now = now._replace(needed=self._forecast(now.sampler).needed)
            else:
                now = now._replace(
                    needed=min(now.needed, max(2.5 * done, self._forecast(now.sampler).needed))
                )
                now.sampler.sample(now.needed, budget)
        return now

    def _judged(self, parts: list[_Forecast]) -> Chains:
        samplers, work = tuple(now.sampler for now in parts), sum(max(now.work, 0) for now in parts)
        if not all(min(map(len, sampler.kept)) for sampler in samplers):
            return Chains(samplers, (), None, {}, work)
        rng = np.random.default_rng(sum(samplers[0].counts))
        masses = tuple(mass_of(sampler, rng) for sampler in samplers if len(samplers) > 1)
        # Which draws are of which mode is chance, and so is any R-hat that it alone brings.
        for _ in range(_DEALS if masses else 1):
            mixing = self.judge((draws := pooled(samplers, masses, NUM_DRAWS, rng)).latents)
            if (chains := Chains(samplers, masses, draws, mixing, work)).have_mixed:
                break
        return chains

    @on_the_host()
    def __call__(self, starts: Sequence[Sampler]) -> Chains:
        """From each mode's new lanes, or from where earlier ones ended, which stay as they are."""
        parts, most = [*map(self._begun, starts)], 1.0
        while True:
            chains = self._judged(parts := [*map(self._advanced, parts)])
            is_short = any(sum(now.sampler.counts) < now.needed for now in parts)
            if chains.have_mixed or is_short or not (chains.draws and self.budget(0, 0)):
                return chains
            more = 1 + np.clip(max(site.lack for site in chains.mixing.values()), 0.1, most)
            most = min(3 * most, 9)  # One slow spell may be all that is wrong with the first draws.
            parts = [now._replace(needed=more * sum(now.sampler.counts)) for now in parts]
            self.budget.bar.set_postfix_str(
                f"R-hat {max(m.rhat for m in chains.mixing.values()):.3f}"
            )
