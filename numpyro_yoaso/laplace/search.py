"""The one search for modes: several starts, whatever climbs from them."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from numpyro_yoaso.laplace.starts import Starts

# A mode this near the best has a twentieth of its mass or more.
RIVAL_NATS = 3.0
_MOST_ROUNDS = 6  # of splitting each of a mixture's components


class Peak(Protocol):
    """Where a start ended, with the latents flat and unconstrained."""

    @property
    def mean(self) -> np.ndarray: ...
    @property
    def sd(self) -> np.ndarray: ...
    @property
    def log_mass(self) -> float: ...


P = TypeVar("P", bound=Peak)


class Found(NamedTuple, Generic[P]):
    """The best mode, and the sites in which another of comparable mass differs from it."""

    best: P
    rivals: tuple[str, ...]


def search(
    starts: Starts,
    climb: Callable[[np.ndarray, Sequence[P]], P | None],
    count: int,
    is_spent: Callable[[], bool] | None,
    announce: Callable[[str], None],
) -> Found[P] | None:
    """None if no start has a density.

    Args:
        starts: Proposes them.
        climb: Takes a start and the modes so far. It gives a new mode, one of those, or None.
        count: How many starts to make.
        is_spent: If given, the count only guides. Starts end early once this is true, and go on
            while they disagree, or until each of a mixture's components was split in vain.
        announce: Shows the progress.
    """
    modes: list[P] = []
    heights: list[float] = []  # where each start ended
    mixture, turn, fresh = starts.mixture, 0, 0
    turns = mixture.most_components if mixture and is_spent else 0

    def is_unsettled() -> bool:
        """Whether the best was found only once, while other starts ended elsewhere."""
        if mixture:
            return turn < turns
        return len(modes) > 1 and sum(height > max(heights) - 1 for height in heights) < 2

    for number in range(max(4 * count, count + _MOST_ROUNDS * turns) if is_spent else count):
        if modes and (number >= count or (is_spent and is_spent())) and not is_unsettled():
            break
        announce(f"start {number + 1}")
        point = None
        is_time = number > 1 or (is_spent and is_spent())
        if mixture and modes and is_time and (turn < turns or number % 2):
            best = max(modes, key=lambda mode: mode.log_mass)
            point, turn = starts.split(best.mean, best.sd, turn), turn + 1
        if point is None:
            point, fresh = starts(fresh), fresh + 1
        if (mode := climb(point, modes)) is None:
            continue
        if mode.log_mass > max(heights, default=-np.inf) + RIVAL_NATS:
            turn = 0
        heights.append(mode.log_mass)
        modes += [mode] * all(mode is not known for known in modes)
    if not modes:
        return None

    best = max(modes, key=lambda mode: mode.log_mass)
    # If the starts never settled, a better mode may be left.
    floor = -np.inf if is_spent and is_unsettled() else best.log_mass - RIVAL_NATS
    others = [mode for mode in modes if mode is not best and mode.log_mass > floor]
    disputed = {name for mode in others for name in starts.differing(best, mode)}
    return Found(best, tuple(name for name in starts.packing.shapes if name in disputed))
