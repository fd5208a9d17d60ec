"""The marginal density along an axis: traced out from the mode, and matched by a monotone curve.

A site of group scales is traced in one go, each along its own axis. So every array here has a row
for each of several axes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from numpyro_yoaso.laplace.curves import KNOTS, warp

_END, _MOST_POINTS = 3.4, 9  # in normal standard deviations; on each side
_HALVINGS = 20  # of a stride, which find a wall where the data bound a latent
_LEVELS = np.linspace(-2.6, 2.6, 27)


def _slope_matrix() -> np.ndarray:
    """From quantiles at the levels to smooth slopes at the knots, by least squares."""
    ramps = warp(_LEVELS[:, None], np.eye(len(KNOTS)))[0]
    smoothness = 0.1 * np.diff(np.eye(len(KNOTS)), 2, 0)
    return np.linalg.pinv(np.vstack([ramps, smoothness]))[:, : len(_LEVELS)].T


_TO_SLOPES = _slope_matrix()


class Profile[T](NamedTuple):
    """A log density at some points along each axis.

    Attributes:
        fits: What was found at each point.
        places: `(axes, points)`, in sds from the mode, rising or falling.
        heights: The log density there.
    """

    fits: list[T]
    places: np.ndarray
    heights: np.ndarray

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """The median, and the slopes of the curve that takes normal quantiles to this density's."""
        if len(self.fits) < 3:
            return np.zeros(len(self.places)), np.full((len(self.places), len(KNOTS)), 0.1)
        grid = np.linspace(self.places.min(1), self.places.max(1), 256, axis=1)
        smooth, straight = (
            np.einsum("agp,ap->ag", self.weights(grid, n), self.heights) for n in (4, 2)
        )
        # A cubic can swing past its points, far down a steep side.
        heights = np.clip(smooth, straight - 1, straight + 1)
        density = np.exp(heights - heights.max(1, keepdims=True))
        # Past an end that is no wall, the density is taken to fall as it did before it.
        ends, falls = density[:, [0, -1]], straight[:, [1, -2]] - straight[:, [0, -1]]
        tails = ends * ~(is_wall := ends > 0.01) / falls.clip(0.01)
        masses = tails[:, :1] + density.cumsum(1) - density / 2
        masses /= masses[:, -1:] + tails[:, 1:]
        quantiles = np.array(
            [np.interp(ndtr(_LEVELS), *each) for each in zip(masses, grid, strict=True)]
        )
        median, least = quantiles[:, len(_LEVELS) // 2], np.diff(quantiles).min(1) / 0.4
        slopes = np.maximum((quantiles - median[:, None]) @ _TO_SLOPES, least[:, None])
        # The last knot must stay on this side of a wall.
        limits = grid[:, [0, -1]] - warp(KNOTS[[0, -1]], slopes[:, None])[0]
        return median.clip(*np.where(is_wall, limits, [-np.inf, np.inf]).T), slopes

    def weights(self, at: np.ndarray, count: int = 4) -> np.ndarray:
        """`(axes, at, points)`: Lagrange's, on the `count` points around each place."""
        order, total = np.argsort(self.places, 1), len(self.fits)
        places, count = np.take_along_axis(self.places, order, 1), min(count, total)
        at = np.clip(at, places[:, :1], places[:, -1:])[..., None]
        first = np.clip(np.sum(places[:, None] < at, -1) - count // 2, 0, total - count)
        axis, chosen = np.arange(len(at))[:, None, None], first[..., None] + np.arange(count)
        nodes, is_own = places[axis, chosen], np.eye(count, dtype=bool)
        ratios = (at - nodes)[..., None, :] / (nodes[..., None] - nodes[..., None, :] + is_own)
        weights = np.zeros((*first.shape, total))
        np.put_along_axis(weights, order[axis, chosen], np.where(is_own, 1, ratios).prod(-1), -1)
        return weights


def trace_profile[T](
    centre: T, visit: Callable[[np.ndarray, np.ndarray, T], tuple[T, np.ndarray]], sds: np.ndarray
) -> Profile[T]:
    """Out to where the density has fallen off, on both sides.

    Args:
        centre: The fit at the mode.
        visit: From new places, the last ones and the fit there, to the new fit and its rise.
        sds: The axes' lengths on the unconstrained scale. Their signs say which way is first.
    """
    zeros = np.zeros(len(sds))
    fits, places, heights = [centre], [zeros], [zeros]
    # Little changes across a narrow posterior, so fewer points will do.
    pace = np.where(np.abs(sds) < 0.2, 1.8, 1.2)
    for sign in np.sign(sds), -np.sign(sds):
        last, place, height, depth = centre, zeros, zeros, zeros
        stride, most = np.minimum(pace, 1 / np.abs(sds)), len(fits) + _MOST_POINTS
        for _ in range(_MOST_POINTS + _HALVINGS):
            new, rise = visit(place + sign * stride, place, last)
            deeper = np.sqrt(2 * np.maximum(np.max(heights, 0) - height - rise, 0))
            if not np.median(deeper - depth - 2.5 * pace) < 0:
                stride = stride / 2
                continue
            last, place, height = new, place + sign * stride, height + rise
            fits, places, heights = [*fits, new], [*places, place], [*heights, height]
            if (deeper > _END).all() or len(fits) == most:
                break
            change = np.clip(pace / np.maximum(deeper - depth, 1e-3), 0.5, 2)
            stride, depth = stride * np.where(deeper > _END, 0.5, change), deeper
    return Profile(fits, np.transpose(places), np.transpose(heights))
