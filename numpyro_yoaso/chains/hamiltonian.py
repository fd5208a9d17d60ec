"""One lane's Hamiltonian transition, which follows an unstable path again with shorter steps.

It stays exact, since the move is made only if the way back needs steps as short (Modi, Barnett and
Carpenter, 2024; Bou-Rabee et al., 2025).
"""

import math
from typing import NamedTuple

import numpy as np

from numpyro_yoaso.chains.integrator import Lane, Path, State
from numpyro_yoaso.chains.metric import Metric

_MOST_STEPS, _MOST_REFINED = 256, 2048  # of a first path, and of any
_REFINEMENTS = 1, 3, 9, 27, 81, 243
_JITTER = 0.3  # a share of a path's length


class Tuning(NamedTuple):
    """`length` is in quarter turns, each of which gives a standard normal an independent draw."""

    step_size: float
    length: float = 1.0


class Statistics(NamedTuple):
    """Those of a transition, under ArviZ's names."""

    diverging: bool
    acceptance_rate: float
    energy: float
    step_size: float
    n_steps: int


class Transition(NamedTuple):
    """`first_chance` is what the first path would have had alone. None if no step size would do."""

    state: State
    statistics: Statistics
    first_chance: float | None
    end: State  # of the last path forward


def transition(start: State, tuning: Tuning, rng: np.random.Generator) -> Lane[Transition]:
    jitter, coin = rng.random(2).tolist()
    mean = min(tuning.length * np.pi / 2, _MOST_STEPS * tuning.step_size)
    # Past a quarter turn, lengths vary widely: a half turn would only mirror a Gaussian's draws.
    length = mean + (2 * jitter - 1) * max(_JITTER * mean, mean - np.pi / 2 * (1 - _JITTER))
    count, steps = math.ceil(length / tuning.step_size), 0
    momentum = rng.standard_normal(len(start.place), start.place.dtype)
    levels = [
        (length / (by * count), by * count) for by in _REFINEMENTS if by * count <= _MOST_REFINED
    ]
    for level, (size, number) in enumerate(levels):  # noqa: B007
        end = yield Path(start, momentum, size, number)
        steps += end.num_steps
        if end.is_stable:
            break
    chance = math.exp(-max(end.rise, 0)) if end.is_stable else 0.0
    for coarser in levels[: level * (coin < chance)]:
        back = yield Path(end.state, -end.momentum, *coarser)
        steps += back.num_steps
        if back.is_stable:
            chance = 0.0
            break
    moves = coin < chance
    # A region that the model rules out is no fault of the integrator.
    diverged = not end.is_stable and end.state.potential != np.inf
    energy = end.energy if moves else start.potential + float(momentum @ momentum) / 2
    statistics = Statistics(diverged, chance, energy, size, steps)
    first_chance = chance * (not level) if end.is_stable else None
    return Transition(end.state if moves else start, statistics, first_chance, end.state)


def leap(
    start: State, metric: Metric, entry: int, reach: float, rng: np.random.Generator
) -> Lane[State]:
    """A Metropolis move of one entry, to near 0 or to any order of magnitude out to `reach`."""
    (row, axis), spread = metric.axis(entry), math.asinh(reach)
    old = float(metric.centre[entry] + row @ start.place)
    new = rng.normal() if rng.random() < 0.5 else math.sinh(rng.uniform(-spread, spread))

    def proposal(x: float) -> float:
        far = (abs(x) <= reach) / (2 * spread * math.hypot(1, x))
        return math.exp(-x * x / 2) / math.sqrt(2 * math.pi) + far

    moved = State(start.place + (new - old) * axis, 0 * start.force, 0.0)
    end = (yield Path(moved, moved.force, 0.0, 1)).state
    odds = np.exp(start.potential - end.potential) * proposal(old) / proposal(new)
    return end if rng.random() < odds else start
