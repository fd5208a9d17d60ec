"""The one search for modes: several starts, whatever climbs from them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from numpyro_yoaso.laplace.starts import Starts

# A mode this near the best has a thousandth of its mass or more: a draw of an export.
RIVAL_NATS = 7.0
MOST_MODES = 8
CLEAR_GAP = 3.0  # nats
_MOST_ROUNDS = 6  # of splitting each of a mixture's components


class Peak(Protocol):
    """Where a start ended, with the latents flat and unconstrained."""

    @property
    def mean(self) -> np.ndarray: ...
    @property
    def sd(self) -> np.ndarray: ...
    @property
    def log_mass(self) -> float: ...


class Record(NamedTuple):
    """What a search found, as the default guide's parameters keep it.

    Attributes:
        rivals: A row with the mean of each other mode that matters.
        gaps: How many nats of mass each other mode is below the best, also one that does not.
        is_settled: False if more starts would probably find more modes.
    """

    rivals: np.ndarray
    gaps: np.ndarray
    num_starts: int
    is_settled: bool

    @classmethod
    def none(cls, size: int) -> Record:
        return cls(np.zeros((0, size)), np.zeros(0), 0, True)


class Found[P: Peak](NamedTuple):
    """The best mode, and the sites in which the rivals differ from it."""

    best: P
    rivals: tuple[str, ...]
    record: Record

    @classmethod
    def among(cls, starts: Starts, modes: list[P], hits: list[int], num_starts: int) -> Found[P]:
        """`hits` counts the starts that led to each mode."""
        distinct: dict[int, int] = {}
        for i in np.argsort([-mode.log_mass for mode in modes]).tolist():
            same = next((j for j in distinct if not starts.differing(modes[j], modes[i])), i)
            distinct[same] = distinct.get(same, 0) + hits[i]
        best, *others = (modes[i] for i in distinct)
        gaps = np.array([best.log_mass - mode.log_mass for mode in others])
        rivals = others[: int(np.sum(gaps < RIVAL_NATS))]
        disputed = {name for mode in rivals for name in starts.differing(best, mode)}
        # Modes that were met but once speak of others that never were (Good, 1953).
        once = [count == 1 for count in distinct.values()][: 1 + len(rivals)]
        is_settled = len(rivals) < MOST_MODES and not (len(rivals) > 1 and np.mean(once) > 0.5)
        means = np.array([mode.mean for mode in (best, *rivals)])[1:MOST_MODES]
        names = tuple(name for name in starts.packing.shapes if name in disputed)
        return cls(best, names, Record(means, gaps, num_starts, is_settled))


def search[P: Peak](
    starts: Starts,
    climb: Callable[[np.ndarray, Sequence[P]], P | None],
    count: int,
    is_spent: Callable[[], bool] | None,
    announce: Callable[[str], None],
) -> tuple[list[P], list[int]]:
    """The modes, and how many starts led to each.

    Args:
        starts: Proposes them.
        climb: Takes a start and the modes so far. It gives a new mode, one of those, or None.
        count: How many starts to make.
        is_spent: If given, the count only guides. Starts end early once this is true, and go on
            while they disagree, or until each of a mixture's components was split in vain.
        announce: Shows the progress.
    """
    modes: list[P] = []
    ends: list[P] = []
    mixture, turn, fresh = starts.mixture, 0, 0
    turns = mixture.most_components if mixture and is_spent else 0

    def is_unsettled() -> bool:
        """Whether the best was found only once, while other starts ended elsewhere."""
        if mixture:
            return turn < turns
        heights = [mode.log_mass for mode in ends]
        return len(modes) > 1 and sum(height > max(heights) - 1 for height in heights) < 2

    for number in range(max(4 * count, 8, count + _MOST_ROUNDS * turns) if is_spent else count):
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
        if mode.log_mass > max((known.log_mass for known in modes), default=-np.inf) + CLEAR_GAP:
            turn = 0
        ends.append(mode)
        modes += [mode] * all(mode is not known for known in modes)
    return modes, [sum(end is mode for end in ends) for mode in modes]
