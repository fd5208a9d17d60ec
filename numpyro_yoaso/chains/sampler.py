"""Lanes that share a tuning, and the draws that they have made with it."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from numpyro_yoaso.chains.compiled import can_compile, compiled_steps
from numpyro_yoaso.chains.hamiltonian import Statistics, Transition, Tuning, leap, transition
from numpyro_yoaso.chains.integrator import Lane, State, integrate, states_at, step
from numpyro_yoaso.chains.metric import Metric
from numpyro_yoaso.density.gradients import A_CALL, LANES
from numpyro_yoaso.laplace.target import Target

_AIM, _LONGEST_STEP = 0.82, 2.2  # a first path's chance; a step past any path's length
_MOST_KEPT, _FEWEST = 256, 8  # draws of a lane
_VALUES_TO_LEARN = 2**22  # a metric from
_TIME_TO_START = 3e7  # nanoseconds, going by the trace
_LONGEST_PATH = 12.0  # quarter turns
# The nanoseconds that the integrator adds to a gradient.
_A_STEP, _A_COMPILED_STEP, _AN_ENTRY = 8000, 4000, 6

# Told of the work of each transition: its gradients, and their nanoseconds. False ends the run.
Meter = Callable[[int, float], bool]


class Kept(NamedTuple):
    place: np.ndarray
    potential: float
    statistics: Statistics


@dataclasses.dataclass
class Sampler:
    """Chains on their way.

    Attributes:
        reaches: By entry of the map's noise with mass far out, how far.
        is_compiled: Whether its steps are.
        kept: For each lane, every `stride`-th draw since the warm-up.
        counts: How many transitions each has made since then.
        num_steps: Their gradients.
        num_divergent: How many of them diverged.
    """

    target: Target
    metric: Metric
    tuning: Tuning
    states: list[State]
    rng: np.random.Generator
    reaches: dict[int, float]
    is_compiled: bool = False

    def __post_init__(self) -> None:
        self.forget()
        self.most_kept, self._age = _MOST_KEPT, 0
        self.last_divergence: State | None = None

    def forget(self) -> None:
        self.kept: list[list[Kept]] = [[] for _ in self.states]
        self.counts, self.stride, self.num_steps, self.num_divergent = [0] * LANES, 1, 0, 0

    @classmethod
    def start(
        cls, target: Target, reaches: dict[int, float], rng: np.random.Generator
    ) -> Sampler | None:
        """At draws of the map that have a density. None if hardly any do.

        Half are those of most weight, so that a narrow peak within the map cannot go unnoticed.
        """
        size, dtype, states = target.gradients.size, target.gradients.dtype, []
        metric, wanted = (
            Metric.unit(size, dtype),
            np.clip(_TIME_TO_START / target.cost, LANES, 1024),
        )
        for _ in range(int(wanted) // LANES + 8):
            found = states_at(target, metric, rng.standard_normal((LANES, size), dtype))
            states += [each for each in found if np.isfinite(each.potential + each.force.sum())]
            if len(states) >= wanted:
                break
        heaviest = sorted(states[LANES // 2 :], key=lambda s: s.potential - s.place @ s.place / 2)
        states[LANES // 2 :] = heaviest
        tuning = Tuning(min(2 * size**-0.25, 1))
        return (
            cls(target, metric, tuning, (states * LANES)[:LANES], rng, reaches) if states else None
        )

    @property
    def cost(self) -> float:
        """About how many nanoseconds a step takes."""
        own = _AN_ENTRY * self.target.gradients.size + self.metric.directions.size / 8
        if self.is_compiled:
            return self.target.gradients.cost - A_CALL / LANES + own + _A_COMPILED_STEP
        return self.target.cost + _A_STEP + own

    def copy(self) -> Sampler:
        twin = copy.copy(self)
        twin.states, twin.counts, twin.kept = (
            [*self.states],
            [*self.counts],
            [*map(list, self.kept)],
        )
        twin.rng = copy.deepcopy(self.rng)
        return twin

    def _record(self, number: int, last: Transition) -> None:
        self.states[number], statistics = last.state, last.statistics
        if not self.counts[number] % self.stride:
            self.kept[number].append(Kept(last.state.place, last.state.potential, statistics))
        if sum(map(len, self.kept)) > LANES * self.most_kept:
            self.kept, self.stride = [own[::2] for own in self.kept], 2 * self.stride
        self.counts[number] += 1
        if statistics.diverging:
            self.num_divergent, self.last_divergence = self.num_divergent + 1, last.end
        if last.first_chance is not None:
            # The changes die away, so the chains stay exact in the limit.
            self._age += 1
            change = math.exp((last.first_chance - _AIM) / 6 / (1 + self._age / 48))
            step_size = min(self.tuning.step_size * change, _LONGEST_STEP)
            self.tuning = self.tuning._replace(step_size=step_size)

    def sample(self, count: float, meter: Meter) -> None:
        """Until there are this many transitions in all, and no lane is far behind."""
        cost, has_time, counts = self.cost, meter(0, 0), self.counts

        def is_one_behind() -> bool:
            # A lane in a very hard place would hold up all, where a new metric may free it.
            fewest = min(counts)
            return 3 * LANES * fewest < count and (sum(counts) < 3 * count or fewest < _FEWEST)

        def lane(number: int) -> Lane[None]:
            nonlocal has_time
            while has_time and (sum(counts) < count or is_one_behind()):
                done = yield from transition(self.states[number], self.tuning, self.rng)
                state, steps = done.state, done.statistics.n_steps + len(self.reaches)
                for entry, reach in self.reaches.items():
                    state = yield from leap(state, self.metric, entry, reach, self.rng)
                self._record(number, done._replace(state=state))
                self.num_steps, has_time = self.num_steps + steps, meter(steps, steps * cost)

        given = self.target, self.metric
        advance = compiled_steps(*given) if self.is_compiled else functools.partial(step, *given)
        integrate(advance, [*map(lane, range(LANES))])

    def warm_up(self, count: int, meter: Meter) -> None:
        """This many transitions, from which no lane is left stranded."""
        self.sample(count, meter)
        rates = np.array([sum(k.statistics.acceptance_rate for k in own[-5:]) for own in self.kept])
        # One that began at a wild draw of the map starts again from another.
        for number in np.flatnonzero(rates < 0.03 * rates.max()):
            self.states[number], self.kept[number] = self.states[np.argmax(rates)], []

    def _places(self, count: int) -> np.ndarray:
        """About that many of the kept draws, evenly spaced, and then where each lane is."""
        every = [k.place for own in self.kept for k in own[len(own) // 8 :]]
        return np.array([*every[:: 1 + len(every) // count], *(each.place for each in self.states)])

    def relearned(
        self, has_map: bool = True, least_length: float = 1, compiles: bool = False
    ) -> Sampler:
        """At the same points, with a metric that is learned from the draws so far."""
        count = int(np.clip(_VALUES_TO_LEARN // self.target.gradients.size, 128, 1200))
        target, positions = self.target, self.metric.positions(self._places(count))
        if not has_map:
            target, positions = target._replace(map=None), target.latents(positions)
        parts = np.split(positions, range(LANES, len(positions), LANES))
        metric, places = Metric.learn(
            positions, np.concatenate([target(p).grad for p in parts]), [*self.reaches]
        )
        # A path must be long enough for the widest direction, unless leaps cross that.
        widest = np.hstack([places, places @ metric.directions.T]).std(0).max() * (not self.reaches)
        length = min(max(least_length, 0.8 * widest), _LONGEST_PATH) if least_length > 1 else 1.0
        states = states_at(target, metric, places[-LANES:])
        return Sampler(
            target,
            metric,
            Tuning(self.tuning.step_size, length),
            states,
            self.rng.spawn(1)[0],
            self.reaches,
            compiles and can_compile(target, states[0]),
        )

    def spaced(self, count: int) -> list[Kept]:
        """Evenly spaced draws, one lane after another. A lane that has too few repeats some."""
        shares = np.diff(np.arange(LANES + 1) * count // LANES).tolist()
        lanes = zip(self.kept, shares, strict=True)
        return [own[-1 - i * len(own) // n] for own, n in lanes for i in reversed(range(n))]

    def latents(self, kept: Sequence[Kept | State]) -> np.ndarray:
        return self.target.latents(self.metric.positions(np.array([each.place for each in kept])))
