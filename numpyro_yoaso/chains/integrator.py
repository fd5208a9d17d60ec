"""Hamiltonian paths of many lanes at once, each at its own pace.

The motion under the metric's own Gaussian is a rotation, and is followed exactly. Only the rest of
the density needs small steps (Shahbaba et al., 2014), and under a good map little is left of it.
"""

import math
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np

from numpyro_yoaso.chains.metric import Metric
from numpyro_yoaso.core.layout import namespace
from numpyro_yoaso.laplace.target import Evaluator, Target
from numpyro_yoaso.laplace.transport import Table

# A path ends early once its energies span more than this. The reversed path then does so too.
STABLE_RANGE = 3.0


class State(NamedTuple):
    """Where one lane is, in the metric's noise. `force` is what a standard normal leaves over."""

    place: np.ndarray
    force: np.ndarray
    potential: float


class Path(NamedTuple):
    start: State
    momentum: np.ndarray
    step_size: float
    num_steps: int


class End(NamedTuple):
    """`rise` is that of the energy, which ends at `energy`."""

    state: State
    momentum: np.ndarray
    energy: float
    rise: float
    is_stable: bool
    num_steps: int


# Asks for one path after another, and is sent the end of each.
type Lane[T] = Generator[Path, End, T]


def states_at(target: Target, metric: Metric, places: np.ndarray) -> list[State]:
    potentials, forces = metric.evaluate(target, places)
    return [*map(State, places, forces, potentials, strict=True)]


class Flight(NamedTuple):
    """Paths on their way, a row for each lane, in NumPy or in JAX.

    Attributes:
        turns: Half the step size, and its cosine and sine.
        lowest: Of the energies so far, like `highest`.
        left: How many steps are still to be taken.
    """

    place: Table
    momentum: Table
    force: Table
    potential: Table
    turns: Table
    energy: Table
    lowest: Table
    highest: Table
    left: Table

    @property
    def is_stable(self) -> Table:
        return self.highest - self.lowest < STABLE_RANGE

    @property
    def is_on(self) -> Table:
        return self.is_stable & (self.left > 0)


def step(target: Evaluator, metric: Metric, now: Flight) -> Flight:
    xp, (half, cos, sin) = namespace(now.place), now.turns.T[..., None]
    momentum = now.momentum + half * now.force
    place, momentum = cos * now.place + sin * momentum, cos * momentum - sin * now.place
    potential, force = metric.evaluate(target, place)
    energy = potential + _kinetic(momentum := momentum + half * force)
    span = xp.minimum(now.lowest, energy), xp.maximum(now.highest, energy)
    return Flight(place, momentum, force, potential, now.turns, energy, *span, now.left - 1)


def _row_of(path: Path) -> Flight:
    (place, force, potential), momentum, size, count = path
    turns = np.array([size / 2, math.cos(size), math.sin(size)], place.dtype)
    energy = potential + _kinetic(momentum)
    return Flight(place, momentum, force, potential, turns, energy, energy, energy, count)


def integrate(advance: Callable[[Flight], Flight], lanes: Sequence[Lane[None]]) -> None:
    """Until every lane has ended. One that takes a long path holds up no other.

    `advance` takes one step or more, and none past the end of a path.
    """
    going = [(lane, path, _row_of(path)) for lane in lanes if (path := next(lane, None))]
    if not going:
        return
    now = Flight(*map(np.array, zip(*(row for *_, row in going), strict=True)))
    while going:
        now, ended = advance(now), []
        is_stable = now.is_stable
        for i in np.flatnonzero(~now.is_on).tolist():
            lane, path, first = going[i]
            state = State(now.place[i].copy(), now.force[i].copy(), float(now.potential[i]))
            energy, taken = float(now.energy[i]), path.num_steps - int(now.left[i])
            momentum, rise = now.momentum[i].copy(), energy - first.energy
            try:
                path = lane.send(End(state, momentum, energy, rise, is_stable[i], taken))
            except StopIteration:
                ended.append(i)
                continue
            going[i] = lane, path, (row := _row_of(path))
            for rows, value in zip(now, row, strict=True):
                rows[i] = value
        if ended:
            going = [each for i, each in enumerate(going) if i not in ended]
            now = Flight(*(np.delete(rows, ended, 0) for rows in now))


def _kinetic(momentum: Table) -> Table:
    return (momentum * momentum).sum(-1, dtype=float) / 2
