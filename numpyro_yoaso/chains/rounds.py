"""Which chains to run, and for how long: until an export of their draws would pass."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from numpyro_yoaso.chains.mixing import MOST_DIVERGENT, NUM_DRAWS, Mixing, thinning_for
from numpyro_yoaso.chains.sampler import Draws, Sampler
from numpyro_yoaso.density.gradients import LANES
from numpyro_yoaso.laplace.build import on_the_host

_WARM_UP, _PILOT = 8 * LANES, 32 * LANES  # transitions
# The default budget, in nanoseconds going by the trace, so that a result repeats.
BUDGET = 6e10
USUAL_GRADIENTS = 8000  # under a good map
_WORTH_A_TRIAL = 6  # times its cost, in work that is left
_CLEAR_GAIN = 1.2  # A pilot is too short to show all that is slow about new chains.
_COSTLY_MAP = 4  # times the model's own gradient
_HOPELESS = 5  # budgets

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


@dataclasses.dataclass(frozen=True)
class Chains:
    """Chains as far as they got.

    Attributes:
        draws: Those of an export of the default size. None if the budget ended before any.
        mixing: That of each site in them.
        work_left: Roughly, the nanoseconds that they would need in order to mix.
    """

    draws: Draws | None
    mixing: dict[str, Mixing]
    work_left: float
    sampler: Sampler

    @property
    def is_calm(self) -> bool:
        shown = self.draws.statistics["diverging"].mean() if self.draws else 0
        return max(shown, self.sampler.divergent) <= MOST_DIVERGENT

    @property
    def have_mixed(self) -> bool:
        return bool(self.draws) and all(site.suffices for site in self.mixing.values())

    def take(self, count: int, bar: tqdm) -> Draws:
        """A copy of chains that have mixed goes on, if they have fewer draws than that."""
        sampler = self.sampler
        if count > NUM_DRAWS and self.have_mixed:
            sampler, budget = sampler.copy(), Budget(bar, math.inf)
            sampler.most_kept += count
            with on_the_host():
                while (short := count / LANES / min(map(len, sampler.kept))) > 1:
                    sampler.sample(short * sum(sampler.counts), budget)
        return sampler.take(count)


class _Forecast(NamedTuple):
    """How many transitions chains need in all."""

    sampler: Sampler
    needed: float

    @property
    def work(self) -> float:
        """The nanoseconds that are left, going by the trace."""
        done = max(sum(self.sampler.counts), 1)
        return (self.needed / done - 1) * max(self.sampler.num_steps, 1) * self.sampler.cost


def _may_do_without_map(sampler: Sampler) -> bool:
    """A map must pay for itself. But a cheap one guards against funnels that a pilot cannot show."""
    gradients, host_map = sampler.target
    if host_map is None:
        return False
    k, g, n = host_map.transport.sizes
    return not (n and k + g) or host_map.cost > _COSTLY_MAP * gradients.cost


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
        lanes = [np.array([place[self.watched] for place, _ in own], float) for own in sampler.kept]
        return _Forecast(sampler, NUM_DRAWS * max(thinning_for(lanes) * sampler.stride, 1.1))

    def _pilot(self, sampler: Sampler) -> _Forecast:
        sampler.warm_up(_WARM_UP, self.budget)
        sampler.forget()
        sampler.sample(_PILOT, self.budget)
        return self._forecast(sampler)

    def _relearned(self, now: _Forecast) -> _Forecast:
        """The chains that have the least work left, of these and some with a new metric."""
        sampler = now.sampler
        # The random walk of a slow entry shortens with the square of a path's length.
        if _may_do_without_map(sampler):
            plain = self._pilot(sampler.relearned(has_map=False, least_length=2))
            if _CLEAR_GAIN * plain.work < now.work:
                return plain
        trial = self._pilot(sampler.relearned(least_length=2))
        return trial if _CLEAR_GAIN * trial.work < now.work else now

    @on_the_host()
    def __call__(self, start: Sampler) -> Chains:
        """From new lanes, or from where earlier ones ended, which stay as they are."""
        budget, mixing, draws, sampler = self.budget, {}, None, start.copy()
        now, learned_at = self._forecast(sampler), -math.inf
        if now.needed == math.inf:
            sampler.warm_up(_WARM_UP, budget)
            now = self._pilot(sampler.relearned()) if budget(0, 0) else now
        while budget(0, 0):
            sampler, done = now.sampler, sum(now.sampler.counts)
            is_slow = now.needed - done > max(_WORTH_A_TRIAL * (_WARM_UP + _PILOT), done)
            if is_slow and budget.spent > 3 * learned_at:
                now, learned_at = self._relearned(now), budget.spent
            elif now.work > _HOPELESS * budget.work and not budget.deadline:
                break
            elif now.needed > 6 * done:
                sampler.sample(4 * done, budget)
                now = self._forecast(sampler)
            else:
                sampler.sample(now.needed, budget)
                mixing = self.judge((draws := sampler.take(NUM_DRAWS)).latents)
                if all(site.suffices for site in mixing.values()):
                    break
                more = np.clip(max(site.lack for site in mixing.values()), 0.1, 1.5)
                needed, draws = sum(sampler.counts) * (1 + more), None
                now = self._forecast(sampler)._replace(needed=needed)
                budget.bar.set_postfix_str(f"R-hat {max(m.rhat for m in mixing.values()):.3f}")
        if draws is None and min(now.sampler.counts):
            mixing = self.judge((draws := now.sampler.take(NUM_DRAWS)).latents)
        return Chains(draws, mixing, now.work, now.sampler)
