"""From a start to a mode of the hyperparameters' marginal density, and its curvature there."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numpyro_yoaso.density.gradients import LANES
from numpyro_yoaso.laplace.coordinates import tame
from numpyro_yoaso.laplace.slices import Slice, Slices

_ITERATIONS, _FIRST_ITERATIONS = 60, 40
_VALLEY, _SMALL_GAIN = 2.0, 0.3  # nats
_BISECTIONS = 5
_TOO_LONG = 6.0  # sds, for a difference of gradients
_LONGEST_STEP = 2.0  # on the unconstrained scale, where it is a factor of 7 for a scale


class Mode(NamedTuple):
    """A point, its curvature and its mass.

    Attributes:
        axes: The Cholesky factor of the covariance of the model's parameters and hyperparameters.
        mean: Of all the entries of the density, like `sd`.
    """

    at: Slice
    axes: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    log_mass: float


class Climber(NamedTuple):
    """The first `num_parameters` of the hyperparameters are a model's `param` sites."""

    slices: Slices
    num_parameters: int

    def __call__(self, point: np.ndarray, known: Sequence[Mode] = ()) -> Mode | None:
        """The mode that `point` leads to, which may be a `known` one. None if it is not finite."""
        if (tamed := tame(self.slices.coordinates.gradients, point)) is None:
            return None
        return self._from(self.slices.start(*tamed, _FIRST_ITERATIONS), known)

    def resume(self, at: Slice) -> Mode | None:
        """The same, from a fit that was begun."""
        return self._from(self.slices.fit(at.hyper, at, _FIRST_ITERATIONS), ())

    def beside(self, mode: Mode, point: np.ndarray, known: Sequence[Mode]) -> Mode | None:
        """The same, from a point whose curvature may be like that of `mode`."""
        coordinates, count = self.slices.coordinates, len(mode.at.hyper)
        hyper, scales = np.split(point[coordinates.given], [count])
        # A small Gaussian starts narrow, or it would slide off a peak that is narrower than this.
        mean, by = coordinates.totals(point), 5 if len(coordinates.rest) <= LANES else 1
        sides = tuple(
            s._replace(mean=mean, precision=s.precision.narrowed(by)) for s in mode.at.sides
        )
        start = mode.at._replace(sides=sides, scale_mean=scales)
        return self._from(self.slices.fit(hyper, start, _FIRST_ITERATIONS), known)

    def _from(self, at: Slice, known: Sequence[Mode]) -> Mode | None:
        if not np.isfinite(at.elbo):
            return None
        # A log scale's curvature is about as large as its gradient, when it is far off.
        found = self.climb(at, np.diag(np.maximum(np.abs(at.hyper_grad), 4) ** -0.5), known)
        is_new = not any(found is mode for mode in known)
        return next((m for m in known if is_new and self._leads_to(found.at, m)), found)

    def calibrated(self, at: Slice, is_a_mode: bool = False) -> Climber:
        """With as many draws as the density calls for there."""
        inner = self.slices.inner.calibrated(at.sides[0], is_a_mode)
        return (
            self
            if inner is self.slices.inner
            else self._replace(slices=Slices(inner, len(at.scale_sd)))
        )

    def climb(self, at: Slice, axes: np.ndarray, known: Sequence[Mode] = ()) -> Mode:
        """By BFGS, and by Newton's method whenever that stalls."""
        is_measured, tries = False, 0
        for _ in range(_ITERATIONS if len(at.hyper) else 0):
            if same := [m for m in known if _is_near(at, m) and self._leads_to(at, m)]:
                return same[0]
            before, at = at, self._line_search(at, axes)
            if at.elbo - before.elbo >= _SMALL_GAIN:
                axes, is_measured = _learned(axes, before, at), False
            elif is_measured:
                break
            else:
                # Steps that were far too long tell the curvature only roughly.
                steps, axes, tries = axes, self._measured(at, axes), tries + 1
                is_measured = (
                    tries > 2 or float(np.linalg.norm(np.linalg.solve(axes, steps), 2)) < _TOO_LONG
                )
        own = np.linalg.qr(axes.T).R.T
        return self._mode(at, own * np.sign(own.diagonal()))

    def _mode(self, at: Slice, axes: np.ndarray) -> Mode:
        sd = self.slices.sds(at)
        sd[self.slices.coordinates.given[: len(axes)]] = np.linalg.norm(axes, axis=1)
        log_mass = at.elbo + np.log(axes.diagonal()[self.num_parameters :]).sum()
        return Mode(at, axes, self.slices.point(at), sd, log_mass)

    def _leads_to(self, at: Slice, mode: Mode) -> bool:
        """Whether no valley lies on the straight way to the mode, and that way ends at it."""
        if at.elbo > mode.at.elbo + _VALLEY:  # A narrow peak may stand on a wide mode's slope.
            return False
        floor, start, way = min(at.elbo, mode.at.elbo) - _VALLEY, at.hyper, mode.at.hyper - at.hyper
        shares = (0.5, 1.0) if _is_near(at, mode) else (0.25, 0.5, 0.75, 1.0)
        for share in shares if len(start) else ():
            before, at = at, self.slices.fit(start + share * way, at)
            if (share < 1 and at.elbo < floor) or self._dips(before, at, floor):
                return False
        distance = np.abs(self.slices.point(at) - mode.mean)
        return not (distance > 2 * (mode.sd + self.slices.sds(at))).any()

    def _dips(self, left: Slice, right: Slice, floor: float) -> bool:
        """A narrow valley between two points shows only in their slopes, so it is bisected."""
        for _ in range(_BISECTIONS):
            way = right.hyper - left.hyper
            first, last, gain = (
                left.hyper_grad @ way,
                right.hyper_grad @ way,
                right.elbo - left.elbo,
            )
            is_concave = first + _SMALL_GAIN > gain > last - _SMALL_GAIN
            if is_concave or not (first < _SMALL_GAIN and last > -_SMALL_GAIN):
                break
            if (middle := self.slices.fit(left.hyper + way / 2, left)).elbo < floor:
                return True
            left, right = (left, middle) if middle.hyper_grad @ way > 0 else (middle, right)
        return False

    def _measured(self, at: Slice, axes: np.ndarray) -> np.ndarray:
        """New axes, from the change in the gradient along the old ones."""
        lengths = np.abs(axes / (1 + np.abs(at.hyper)[:, None] / 10)).max(0)
        steps = axes / np.maximum(lengths / 0.5, 1)
        moved = [self.slices.fit(at.hyper + step, at, 4) for step in steps.T]
        changes = np.array([at.hyper_grad - other.hyper_grad for other in moved]) @ steps
        is_finite = np.isfinite([other.elbo for other in moved])
        changes = np.where(is_finite & is_finite[:, None], changes, 16 * np.eye(len(steps)))
        # Far from the mode the curvature may have any sign, or none.
        values, vectors = np.linalg.eigh((changes + changes.T) / 2)
        # The asymmetry shows how far off the differences are. A curvature below that is unknown.
        errors = np.linalg.norm((changes - changes.T) @ vectors, axis=0) / 2
        return steps @ vectors / np.sqrt(np.clip(np.hypot(values, errors), 0.02, 1e8))

    def _line_search(self, at: Slice, axes: np.ndarray) -> Slice:
        """A better point, within ever smaller trust regions, or else `at`."""
        reach = _LONGEST_STEP + np.abs(at.hyper) / 2
        # A hyperparameter is centred again as its axis is traced, but a parameter stays here.
        least = 1e-4 if self.num_parameters else 0.05
        for attempt in range(4):  # noqa: B007
            if at.hyper_grad @ (step := _damped(at.hyper_grad, axes, reach)) < least:
                return at
            if (best := self.slices.fit(at.hyper + step, at)).elbo > at.elbo:
                break
            reach = reach * 0.3 * np.abs(step / reach).max()
        else:
            return at
        # Newton's steps are too short on an exponential wall, as for a scale that starts too small.
        length = 1
        for _ in range(0 if attempt else 20):
            if not best.hyper_grad @ step > max(0.2 * at.hyper_grad @ step, 1):
                break
            if not (further := self.slices.fit(best.hyper + length * step, best)).elbo > best.elbo:
                break
            best = further
            length *= 2 if np.abs(length * step).max() < _LONGEST_STEP / 2 else 1
        return best


def _damped(grad: np.ndarray, axes: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """The longest of Levenberg's steps that is within `reach`. Flat directions give way first."""
    vectors, sds, _ = np.linalg.svd(axes / reach[:, None])
    dampings = np.append(0, np.geomspace(1e-3, 1e3, 40) * np.abs(grad * reach).max())[:, None]
    steps = ((grad * reach) @ vectors / (sds**-2 + dampings)) @ vectors.T
    return reach * steps[np.argmax(np.abs(steps).max(1) <= 1)]


def _is_near(at: Slice, mode: Mode) -> bool:
    return np.abs(np.linalg.solve(mode.axes, at.hyper - mode.at.hyper)).max(initial=0) < 3


def _learned(axes: np.ndarray, before: Slice, after: Slice) -> np.ndarray:
    """The BFGS update, on a square root of the inverse Hessian."""
    step, change = after.hyper - before.hyper, before.hyper_grad - after.hyper_grad
    if not (product := step @ change) > 0:
        return 1.5 * axes
    whitened = np.linalg.solve(axes, step)
    along = whitened * np.sqrt(product / (whitened @ whitened))
    return axes + np.outer(step, along - axes.T @ change) / product
