"""Many cheap starts at once, of which only those that end somewhere new get a full climb.

A scout is one lane of L-BFGS on the density. With the large sites moved by a fixed draw of a mode's
Gaussian, and its mirror image, that density does not rise without end in a funnel.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from numpyro_yoaso.density.gradients import LANES
from numpyro_yoaso.laplace.modes import Climber, Mode
from numpyro_yoaso.laplace.search import CLEAR_GAP
from numpyro_yoaso.laplace.starts import Starts

_ITERATIONS, _HISTORY = 100, 8
_AN_ITERATION, _A_ROUND = 5e5, 3e8  # nanoseconds: on the host; for all the lanes, at the most
_SCREENING = 1e7  # nanoseconds
_SETTLED = 0.02  # nats
_SMALL_SITE = 4
_MOST_OF_THE_WAY = 0.2  # what is left of it
_HOME = 3.0  # sds from a known mode
# How far below the best mode a scout may end and still lead to mass: nats, and more for each latent
# that is moved, whose spread may be quite another there.
_SLACK = 14.0, 0.1
# After so many climbs that find nothing, and nanoseconds, the lower scouts of a round get none.
_IDLE_CLIMBS, _FEW_CLIMBS = 2, 3e7

Objective = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def ascend(
    objective: Objective,
    points: np.ndarray,
    covariance: Callable[[np.ndarray], np.ndarray],
    reach: Callable[[np.ndarray], np.ndarray],
    is_home: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """L-BFGS from each row, in steps within `reach`: the ends, their heights, which settled."""
    x, (height, grad) = points.copy(), objective(points)
    step, natural = np.zeros_like(x), covariance(np.nan_to_num(grad))
    # For each recent step: itself, the gradient's fall, and the latter times the covariance.
    history = np.zeros((len(x), _HISTORY, 3, x.shape[1]))
    moved = np.flatnonzero(is_running := np.isfinite(height + grad.sum(1)))
    is_settled, boost = np.zeros(len(x), bool), np.ones((len(x), 1))
    for iteration in range(_ITERATIONS):
        step[moved] = boost[moved] * _direction(history[moved], grad[moved], natural[moved])
        step[moved] /= np.abs(step[moved] / reach(x[moved])).max(1, keepdims=True, initial=1)
        least = _SETTLED if iteration > 4 else _SETTLED * (len(x) == 1) / 10
        is_settled |= is_running & ~(np.einsum("ij,ij->i", step, grad) > least) & (least > 0)
        is_running &= ~is_settled
        is_running[moved] &= ~is_home(x[moved])
        if not len(lanes := np.flatnonzero(is_running)):
            break
        heights, grads = objective(x[lanes] + step[lanes])
        gains = (heights > height[lanes]) & np.isfinite(grads).all(1)
        moved, own = lanes[gains], covariance(grads[gains])
        latest = np.stack([step[moved], grad[moved] - grads[gains], natural[moved] - own], 1)
        is_curved = np.einsum("ij,ij->i", latest[:, 0], latest[:, 1]) > 0
        curved = moved[is_curved]
        history[curved, 1:], history[curved, 0] = history[curved, :-1], latest[is_curved]
        # Where the density is not concave, the next step is longer.
        boost[moved] = np.where(is_curved[:, None], 1, 4 * boost[moved])
        x[moved], height[moved] = x[moved] + step[moved], heights[gains]
        grad[moved], natural[moved] = grads[gains], own
        step[lanes[~gains]] /= 4
    return x, np.nan_to_num(height, nan=-np.inf, neginf=-np.inf), is_settled


def _direction(history: np.ndarray, grad: np.ndarray, natural: np.ndarray) -> np.ndarray:
    """The two-loop recursion, worked on the vectors' products with each other."""
    steps, falls, natural_falls = np.moveaxis(history, 2, 0)
    products = steps @ falls.mT
    curvatures = np.einsum("lii->li", products)
    lower = (
        np.tril(products, -1) + np.eye(_HISTORY) * np.where(curvatures > 0, curvatures, 1)[:, None]
    )
    first = np.linalg.solve(lower, steps @ grad[..., None])
    scale = curvatures[:, 0] / np.einsum("ij,ij->i", falls[:, 0], natural_falls[:, 0])
    base = np.nan_to_num(scale, nan=1)[:, None] * (natural - (first.mT @ natural_falls)[:, 0])
    second = np.linalg.solve(lower.mT, curvatures[..., None] * first - falls @ base[..., None])
    return base + (second.mT @ steps)[:, 0]


def _home(mode: Mode) -> np.ndarray:
    """A Gaussian that misses many latents' density wildly is far too narrow, and has near twins."""
    gaussian = mode.at.sides[0]
    return _HOME * mode.sd * (5 if gaussian.is_wild and len(gaussian.mean) > 32 else 1)


@dataclasses.dataclass
class Scouts:
    """Rounds of them.

    Attributes:
        modes: All that are known. It grows.
        hits: How many starts have led to each.
        count: How many scouts have gone out.
        work: The nanoseconds that they and their climbs took, going by the trace.
    """

    climber: Climber
    starts: Starts
    modes: list[Mode]
    hits: list[int]
    count: int = 0
    work: float = 0.0

    def __post_init__(self) -> None:
        sizes = np.array([*self.starts.packing.sizes.values()])
        self._is_moved = np.repeat(sizes > _SMALL_SITE, sizes)
        self._rng = np.random.default_rng([*self.starts.seed, 1, 0])
        # Where scouts have ended, and the number of the mode that such an end stands for, or -1.
        self._ends: list[tuple[np.ndarray, int]] = [(m.mean, i) for i, m in enumerate(self.modes)]

    def _points(self, best: Mode, count: int) -> np.ndarray:
        """Draws from the priors. Some keep the best mode's hyperparameters, or later any part."""
        noise = self._rng.normal(size=(count // 2, len(best.mean)))
        noise *= np.where(self._is_moved, 0.5, self._rng.choice([1, 2], (len(noise), 1)))
        points = np.array([*map(self.starts.place, np.vstack([noise, -noise]))])
        given, rest = (coordinates := self.climber.slices.coordinates).given, coordinates.rest
        if self.count:
            near = best.mean + best.sd * self._rng.normal(0, 8, points[::2].shape) * ~self._is_moved
            points[::2] = np.where(self._rng.random(near.shape) < 0.7, near, points[::2])
        elif len(rest):
            points[::4, given] = best.mean[given]
        for _ in range(4):  # Those without a density move toward the mode.
            heights, grads = coordinates.gradients(points)
            if not (is_lost := ~np.isfinite(heights + grads.sum(1))).any():
                break
            points[is_lost] = (points[is_lost] + best.mean) / 2
        return points

    def _overlooked(self, best: Mode, spread: np.ndarray, count: int) -> np.ndarray:
        """Of many moves of the small sites, a few whose density the known modes do not explain.

        They reach from a few sds to the priors' `spread`.
        """
        gradients, is_free = self.climber.slices.coordinates.gradients, ~self._is_moved
        tries = int(min(_SCREENING / gradients.cost, 1024)) * bool(is_free.any())
        sizes = 3 * np.fmax(spread / best.sd, 4) ** np.sqrt(self._rng.random((tries, 1))) / 2
        # A few entries at a time.
        moves = self._rng.random((tries, len(is_free))) < 2 / max(int(is_free.sum()), 1)
        noise = self._rng.normal(size=moves.shape) * sizes * moves * is_free
        heights = gradients(points := np.vstack([best.mean, best.mean + best.sd * noise]))[0]
        is_left = (heights > heights[0] - _SLACK[0]) & (self._known(points) < 0)
        is_left |= heights > heights[0] + CLEAR_GAP
        distances = [np.square((points - m.mean) / m.sd)[:, is_free].sum(1) for m in self.modes]
        surprise = heights + np.minimum(np.min(distances, 0) / 2, _SLACK[0])
        chosen: list[np.ndarray] = []
        while is_left.any() and len(chosen) < count:
            chosen.append(points[np.argmax(np.where(is_left, surprise, -np.inf))])
            is_left &= (np.abs(points - chosen[-1]) > _HOME * best.sd).any(1)
        return np.reshape(chosen, (-1, len(is_free)))

    def _known(self, points: np.ndarray, sd: np.ndarray | None = None) -> np.ndarray:
        """The place in `_ends` that each point is near, or -1. Without `sd`, only a mode's."""
        found = np.full(len(points), -1)
        for place, (end, number) in enumerate(self._ends):
            if number >= 0 or sd is not None:
                radius = _home(self.modes[number]) if sd is None or number >= 0 else _HOME * sd
                found[(found < 0) & (np.abs(points - end) < radius).all(1)] = place
        return found

    def round(self) -> bool:
        """Whether any scout settled somewhere new."""
        best, slices = max(self.modes, key=lambda mode: mode.log_mass), self.climber.slices
        coordinates, precision = slices.coordinates, best.at.sides[0].precision
        gradients, noise = coordinates.gradients, slices.inner.noise(2)[:1]
        before_round = gradients.count
        move = coordinates.join(0.0, precision.colour(noise))[0] * self._is_moved
        moves = np.array([move, -move] if move.any() else [move])[:, None]

        def objective(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            self.work += _AN_ITERATION
            heights, grads = gradients((points + moves).reshape(-1, len(move)))
            return heights.reshape(len(moves), -1).mean(0), grads.reshape(-1, *points.shape).mean(
                0, float
            )

        def covariance(grads: np.ndarray) -> np.ndarray:
            given = grads[:, coordinates.given]
            hyper, scales = np.split(given, [slices.num_hyper], 1)
            given = np.hstack([hyper @ best.axes @ best.axes.T, scales * best.at.scale_sd**2])
            return coordinates.join(given, precision.solve(coordinates.pull(grads)))

        def climbed(points: np.ndarray, is_home: Callable) -> tuple[np.ndarray, ...]:
            return ascend(
                objective, points, covariance, lambda x: 1 + np.abs(x - best.mean), is_home
            )

        # The moves shift the peak a little.
        (peak,), (height,), _ = climbed(best.mean[None], lambda x: np.zeros(len(x), bool))
        if self._known(peak[None])[0] < 0:
            self._ends.append((peak, self._number(best)))
        affordable = _A_ROUND / (_ITERATIONS / 2 * len(moves) * gradients.cost)
        points = self._points(best, 2 ** int(np.log2(np.clip(affordable, 4, LANES))))
        overlooked = self._overlooked(best, points.std(0), len(points) // 4)
        points[1::4][: len(overlooked)] = overlooked
        self.count += len(points)
        # Where each step is costly, a scout that has come most of the way is taken to arrive.
        near = _MOST_OF_THE_WAY * np.abs(points - best.mean).mean(0) * (affordable < 4)

        def arrives(x: np.ndarray) -> np.ndarray:
            return (np.abs(x - best.mean) < np.maximum(near, _home(best))).all(1) & near.any()

        ends, heights, is_settled = climbed(points, lambda x: arrives(x) | (self._known(x) >= 0))
        ends[arrives(ends)] = best.mean
        slack = _SLACK[0] + _SLACK[1] * np.count_nonzero(move)
        floor = height - slack
        is_new, idle, before_climbs = False, 0, gradients.count
        for lane in np.argsort(-heights):
            known = self._known(ends[lane, None], best.sd)[0]
            # A lesser mode may be so wide that it covers a higher peak.
            is_lesser = (number := self._ends[known][1]) not in (-1, self._number(best))
            if known >= 0 and not (is_lesser and heights[lane] > height + CLEAR_GAP):
                if number >= 0:
                    self.hits[number] += 1
            elif heights[lane] > floor + slack * (not is_settled[lane]) and (
                idle < _IDLE_CLIMBS
                or (gradients.count - before_climbs) * gradients.cost < _FEW_CLIMBS
            ):
                before, mode = len(self.modes), self.climber.beside(best, ends[lane], self.modes)
                self._ends.append((ends[lane], self._tell(mode)))
                is_new, idle = (
                    is_new or len(self.modes) > before,
                    idle + (len(self.modes) == before),
                )
                if mode and mode.log_mass > best.log_mass:
                    height = max(height, heights[lane])
                    floor = height - slack
            elif is_settled[lane]:
                # Among many latents, a scout may as well have stalled.
                is_new |= not move.any() or heights[lane] > floor - slack
                self._ends.append((ends[lane], -1))
        self.work += (gradients.count - before_round) * gradients.cost
        return is_new

    def _tell(self, mode: Mode | None) -> int:
        if mode is None:
            return -1
        if all(mode is not known for known in self.modes):
            self._ends.append((mode.mean, len(self.modes)))
            self.modes, self.hits = [*self.modes, mode], [*self.hits, 0]
        self.hits[number := self._number(mode)] += 1
        return number

    def _number(self, mode: Mode) -> int:
        return next(i for i, known in enumerate(self.modes) if known is mode)
