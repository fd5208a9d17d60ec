"""Hamiltonian transitions of many lanes at once, which share their tuning."""

from typing import NamedTuple

import numpy as np

from numpyro_yoaso.chains.metric import Metric
from numpyro_yoaso.laplace.target import Point, Target

_MOST_LEAPFROGS, _LONGEST_STEP = 256, 1.2
_DIVERGENT_ENERGY = 1000.0  # as in Stan and NumPyro
# A quarter turn of a standard normal gives an independent draw.
_LENGTHS = 0.9, 2.6


class Tuning(NamedTuple):
    """`aim` is the acceptance rate that the step size is tuned to."""

    metric: Metric
    step_size: float
    length: float = 1.0
    aim: float = 0.8


class Transition(NamedTuple):
    point: Point
    chance: np.ndarray  # of each lane's move
    diverged: np.ndarray
    num_steps: int


def transition(target: Target, tuning: Tuning, old: Point, rng: np.random.Generator) -> Transition:
    (lanes, _), dtype, metric = old.position.shape, old.position.dtype, tuning.metric
    count = np.ceil(tuning.length * rng.uniform(*_LENGTHS) / tuning.step_size)
    count = int(np.clip(count, 1, _MOST_LEAPFROGS))
    # Now and then a much shorter step lets a chain into, and out of, a funnel's neck.
    shares = rng.uniform(0.7, 1.15, lanes) * np.where(rng.random(lanes) < 0.1, 0.3, 1)
    step = (tuning.step_size * shares[:, None]).astype(dtype)
    first = rng.standard_normal(old.position.shape, dtype)
    new, momentum = old, first + step / 2 * metric.force(old.grad)
    for left in reversed(range(count)):
        new = target(new.position + step * metric.velocity(momentum))
        momentum += (step if left else step / 2) * metric.force(new.grad)

    kinetic = np.sum((momentum - first) * (momentum + first), 1, dtype=float) / 2
    rise = np.nan_to_num(new.energy - old.energy + kinetic, nan=np.inf, neginf=np.inf)
    chance = np.exp(-np.maximum(rise, 0))
    moves = rng.random(lanes) < chance
    point = Point(*(np.where(moves, a.T, b.T).T for a, b in zip(new, old, strict=True)))
    return Transition(point, chance, rise > _DIVERGENT_ENERGY, count)


def with_step_tuned(tuning: Tuning, chance: float, count: int) -> Tuning:
    """After transition number `count` had this mean chance of acceptance."""
    change = np.exp((chance - tuning.aim) * 2 / np.sqrt(1 + count / 2))
    return tuning._replace(step_size=min(tuning.step_size * change, _LONGEST_STEP))
