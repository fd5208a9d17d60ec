"""The curves of one variable from which a transport map is made. They take NumPy or JAX arrays."""

import numpy as np

from numpyro_yoaso.core.layout import Array, namespace

# Where each hyperparameter's noise is tabulated.
KNOTS: np.ndarray = np.arange(-3.0, 4.0, dtype=np.float32)
_BEND, _MEAN_ROOT = 1.5, 1.7718  # the mean of sqrt(_BEND**2 + x**2)
_MOST_SKEW = 0.9
# From a slope at each knot to the change in its own slope there.
_KINKS = np.diff(np.pad(np.eye(len(KNOTS), dtype=np.float32), ((0, 0), (1, 1)), "edge"), 2)


def skewed(x: Array, skew: Array) -> tuple[Array, Array]:
    """A monotone bend that leaves a standard normal's mean where it is, and its log slope."""
    xp = namespace(x, skew)
    root, amount = xp.sqrt(_BEND**2 + x**2), _MOST_SKEW * xp.tanh(skew)
    return x + amount * (root - _MEAN_ROOT), xp.log1p(amount * x / root)


def skew_derivatives(x: Array, skew: Array) -> tuple[Array, Array, Array]:
    """Those of the bend in `x` and in `skew`, and that of its log slope in `x`."""
    xp = namespace(x, skew)
    root, share = xp.sqrt(_BEND**2 + x**2), xp.tanh(skew)
    slope = 1 + _MOST_SKEW * share * x / root
    in_skew = _MOST_SKEW * (1 - share**2) * (root - _MEAN_ROOT)
    return slope, in_skew, _MOST_SKEW * share * _BEND**2 / root**3 / slope


def warp(e: Array, slopes: Array) -> tuple[Array, Array, Array]:
    """A curve through 0 and its first two derivatives. Its slope is linear between the knots."""
    xp, kinks = namespace(e, slopes), slopes @ _KINKS
    past = xp.maximum(e[..., None] - KNOTS, 0)
    area = (kinks * (past**2 - np.maximum(-KNOTS, 0) ** 2)).sum(-1) / 2
    first = slopes[..., 0]
    return first * e + area, first + (kinks * past).sum(-1), (kinks * (past > 0)).sum(-1)


def _spline_matrix() -> np.ndarray:
    """From `|e - knot|^3`, 1 and `e` to the natural cubic splines that are 1 at one knot."""
    line = np.stack([KNOTS**0, KNOTS], 1).astype(float)
    system = np.block([[np.abs(KNOTS[:, None] - KNOTS) ** 3, line], [line.T, np.zeros((2, 2))]])
    return np.linalg.inv(system)[:, np.flatnonzero(KNOTS)].astype(np.float32)


_SPLINES = _spline_matrix()


def splines(e: Array) -> tuple[Array, Array]:
    """A spline for each knot but 0, along a new axis, and its slope.

    All are 0 there, and straight at the ends.
    """
    xp = namespace(e)
    inside = xp.minimum(xp.maximum(e, KNOTS[0]), KNOTS[-1]).reshape(-1, 1)
    squares = (offsets := inside - KNOTS) * xp.abs(offsets)
    slopes = 3 * squares @ _SPLINES[:-2] + _SPLINES[-1]
    values = (squares * offsets) @ _SPLINES[:-2] + _SPLINES[-2] + inside * _SPLINES[-1]
    values = values + (e.reshape(-1, 1) - inside) * slopes
    return values.reshape(*e.shape, -1), slopes.reshape(*e.shape, -1)
