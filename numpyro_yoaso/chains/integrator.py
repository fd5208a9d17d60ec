"""Hamiltonian paths of many lanes at once, each at its own pace.

The motion under the metric's own Gaussian is a rotation, and is followed exactly. Only the rest of
the density needs small steps (Shahbaba et al., 2014), and under a good map little is left of it.
"""

import math
from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from numpyro_yoaso.chains.metric import Metric
from numpyro_yoaso.laplace.target import Target

# A path ends early once its energies span more than this. The reversed path then does so too.
STABLE_RANGE = 3.0

T = TypeVar("T")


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
Lane = Generator[Path, End, T]


def states_at(target: Target, metric: Metric, places: np.ndarray) -> list[State]:
    potentials, forces = metric.evaluate(target, places)
    return [*map(State, places, forces, potentials)]


def integrate(target: Target, metric: Metric, lanes: Sequence[Lane[None]]) -> None:
    """Until every lane has ended. One that takes a long path holds up no other."""
    paths = {lane: path for lane in lanes if (path := next(lane, None))}
    lanes, count, dtype = [*paths], len(paths), target.gradients.dtype
    place, momentum = np.zeros((2, count, target.gradients.size), dtype)
    turns, books = np.zeros((3, count, 1), dtype), np.zeros((5, count))

    def begin(i: int, path: Path) -> None:
        start, step = path.start, path.step_size
        place[i], momentum[i] = start.place, path.momentum + step / 2 * start.force
        turns[:, i, 0] = step / 2, math.cos(step), math.sin(step)
        energy = start.potential + _kinetic(path.momentum)
        books[:, i] = energy, energy, energy, 0, path.num_steps

    for i, path in enumerate(paths.values()):
        begin(i, path)
    while lanes:
        (half, cos, sin), (first, lowest, highest, taken, wanted) = turns, books
        place, momentum = cos * place + sin * momentum, cos * momentum - sin * place
        potentials, force = metric.evaluate(target, place)
        whole = momentum + (kick := half * force)
        momentum, energies = whole + kick, potentials + _kinetic(whole)
        np.minimum(lowest, energies, out=lowest)
        np.maximum(highest, energies, out=highest)
        taken += 1
        is_stable, ended = highest - lowest < STABLE_RANGE, []
        for i in np.flatnonzero(~is_stable | (taken == wanted)).tolist():
            state = State(place[i].copy(), force[i].copy(), potentials[i])
            rise = energies[i] - first[i]
            try:
                begin(
                    i,
                    lanes[i].send(
                        End(state, whole[i], energies[i], rise, is_stable[i], int(taken[i]))
                    ),
                )
            except StopIteration:
                ended.append(i)
        if ended:
            lanes = [lane for i, lane in enumerate(lanes) if i not in ended]
            place, momentum = np.delete([place, momentum], ended, 1)
            turns, books = np.delete(turns, ended, 1), np.delete(books, ended, 1)


def _kinetic(momentum: np.ndarray) -> np.ndarray:
    return np.square(momentum).sum(-1, dtype=float) / 2
