"""A density as a function of some latents given the others, with random walks as their totals."""

import dataclasses
import functools

import numpy as np
from scipy.optimize import minimize

from numpyro_yoaso.density.gradients import Gradients

_NUDGE = 0.3  # of a direction, for a difference of gradients
_WILD_GRADIENT = 1e13
_APPROACH = 30  # iterations
Guess = tuple[np.ndarray, np.ndarray]  # a point, and its sds


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """A split of the entries of a density.

    Attributes:
        given: The positions of the entries that are held still.
        rest: Those of the others.
        previous: For each entry, the one that it is a step from, or -1. Such a latent is taken as
            its running total, in which the Hessian of a random walk is sparse.
    """

    gradients: Gradients
    given: np.ndarray
    rest: np.ndarray
    previous: np.ndarray

    @functools.cached_property
    def _walk(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        steps = np.flatnonzero(self.previous >= 0)
        return steps, self.previous[steps], np.argsort(np.concatenate([self.given, self.rest]))

    def join(self, given: np.ndarray | float, rows: np.ndarray) -> np.ndarray:
        """Points of the density, from the given entries and rows of the rest."""
        steps, before, order = self._walk
        points = np.empty((len(rows), len(order)))
        points[:, : len(self.given)], points[:, len(self.given) :] = given, rows
        points = points.take(order, 1)
        if len(steps):
            points[:, steps] -= points[:, before]
        return points

    def pull(self, grads: np.ndarray) -> np.ndarray:
        """The transpose of `join`, for the rest."""
        steps, before, _ = self._walk
        grads = grads.astype(float)
        if len(steps):
            grads[:, before] -= grads[:, steps]
        return grads.take(self.rest, 1)

    def totals(self, point: np.ndarray) -> np.ndarray:
        """The inverse of `join`, for the rest."""
        totals = point.copy()
        for entry, before in zip(*self._walk[:2], strict=True):
            totals[entry] += totals[before]
        return totals[self.rest]

    def products(self, given: np.ndarray, bases: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Minus the Hessian, averaged over the `bases` where it is finite, times each direction.

        They are differences of gradients, so any model that has a gradient has these too.
        Directions must be about an sd long. From every other base they run backward.
        """
        nudges = _NUDGE * np.concatenate([0 * directions[:1], directions])
        signs = (-1.0) ** np.arange(len(bases))[:, None, None]
        rows = (bases[:, None] + signs * nudges).reshape(-1, len(self.rest))
        grads = self.pull(self.gradients(self.join(given, rows))[1]).reshape(
            len(bases), len(nudges), -1
        )
        changes = (grads[:, :1] - grads[:, 1:]) * (signs / _NUDGE)
        if not (is_finite := np.isfinite(changes).all((1, 2))).all() and is_finite.any():
            changes = changes[is_finite]
        return changes.mean(0)

    def approach(self, point: np.ndarray, sds: np.ndarray) -> np.ndarray:
        """`point` with the rest moved uphill by L-BFGS, which needs no Hessian."""
        given, first, unit = point[self.given], self.totals(point), sds[self.rest]

        def loss(u: np.ndarray) -> tuple[float, np.ndarray]:
            (density,), grads = self.gradients(self.join(given, (first + unit * u)[None]))
            grad = unit * self.pull(grads)[0]
            return (-density, -grad) if np.isfinite(density + grad.sum()) else (wall, 0 * u)

        # SciPy's line search backs away from a high wall, but gives up at an infinite one.
        wall = 1 + 2 * abs(self.gradients(point[None])[0][0])
        options = {"maxiter": _APPROACH, "maxfun": 2 * _APPROACH, "ftol": 1e-8}
        found = minimize(loss, 0 * first, jac=True, method="L-BFGS-B", options=options)
        return self.join(given, (first + unit * found.x)[None])[0]


def tame(gradients: Gradients, point: np.ndarray) -> Guess | None:
    """`point`, scaled toward zero while the density overflows, and a first guess at sds."""
    found, point = None, np.nan_to_num(point, posinf=0, neginf=0)
    for powers in np.split(np.arange(12.0), 3):
        points = point * 10 ** -powers[:, None]
        for shrunk, density, grad in zip(points, *gradients(points), strict=True):
            if np.isfinite(density) and np.isfinite(grad).all():
                # As if the mode lay about as far off as 0 does.
                reach = 1 + np.abs(shrunk)
                here = shrunk, np.minimum(0.1 * reach, np.sqrt(reach / np.abs(grad)))
                if np.abs(grad).max() < _WILD_GRADIENT:
                    return here
                found = found or here
    return found
