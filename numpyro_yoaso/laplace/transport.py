"""A map from standard normal noise to a posterior, in the manner of INLA.

The hyperparameters come first, each axis skewed by a monotone curve. Given them, the other latents
are Gaussian, written as a sparse autoregression whose coefficients vary along each axis.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.core.compat import full_precision

# Where each hyperparameter's noise is tabulated.
KNOTS = np.arange(-3.0, 4.0)
_BEND, _MEAN_ROOT = 1.5, 1.7718  # the mean of sqrt(_BEND**2 + x**2)


class Transport(NamedTuple):
    """With `k` hyperparameters `h`, `n` other latents `x`, and noise `e`:

        h = centre + axes @ warp(e_h)
        y = offset(e_h) + scale(e_h) * e_x + weights(e_h) @ y,    x = mean + y

    Attributes:
        order: The flat latents' positions, the hyperparameters first.
        centre: The hyperparameters at `e_h = 0`, then the others' `mean`.
        axes: `(k, k)`, lower triangular.
        slopes: `(k, knots)`, of each axis's curve.
        anchors: The offsets and weights are these plus their field times their row's scale.
        fields: Those of the offsets and weights, the log scales, and for each constraint its
            response, log share and target. Column 0 is their value at the centre, and the rest are
            their changes at each axis's knots.
        rows: `(stages, width)`: which entry of `y` each weight adds to. `n` marks padding.
        columns: Which entry each multiplies. It is complete by that stage.
        mixing: A dense matrix that stands in for the weights, if they are constant. Or empty.
        constraints: Rows whose product with `y` is then squeezed toward a target.
        previous: Which entry of `x` is at last taken from each, or `n`. Empty if none is.
    """

    order: Any
    centre: Any
    axes: Any
    slopes: Any
    anchors: Any
    fields: Any
    rows: Any
    columns: Any
    mixing: Any
    constraints: Any
    previous: Any

    @full_precision()
    def __call__(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The latents and the log determinant. Both have the draws along their last axis."""
        # Indices are kept as floats, which is all that an optimizer can carry.
        order, rows, columns, previous = (
            jnp.round(a).astype(int) for a in (self.order, self.rows, self.columns, self.previous)
        )
        k, n, lanes = len(self.axes), len(order) - len(self.axes), noise.shape[1]
        e_h, e_x = jnp.split(_take(noise, order), [k])
        hats, ramps = warp_basis(e_h[..., None], jnp)
        slope, warped = (jnp.sum(basis * self.slopes[:, None], -1) for basis in (hats, ramps))
        features = spline_basis(e_h[..., None], jnp).transpose(0, 2, 1).reshape(-1, lanes)
        features = jnp.concatenate([jnp.ones((1, lanes)), features])
        ends = np.cumsum([n, rows.size, n])
        offset, weights, log_scale, others = jnp.split(self.fields @ features, ends)
        scale = jnp.exp(log_scale)
        y = self.anchors[:n, None] + scale * (offset + e_x)
        if rows.size:
            weights = self.anchors[n:, None] + _take(_padded(scale), rows.ravel()) * weights
            y = _autoregress(weights.reshape(*rows.shape, lanes), y, rows, columns)
        y = self.mixing @ y if len(self.mixing) else y
        volume = jnp.log(slope).sum(0) + log_scale.sum(0) + jnp.log(jnp.diag(self.axes)).sum()
        for i, vector in enumerate(self.constraints):
            response, log_share, target = jnp.split(others[i * (n + 2) :][: n + 2], [n, n + 1])
            y += response * jnp.expm1(log_share) * (vector @ y - target)
            volume += log_share[0]
        h, x = self.centre[:k, None] + self.axes @ warped, self.centre[k:, None] + y
        z = jnp.concatenate([h, x - _take(_padded(x), previous) if len(previous) else x])
        return jnp.zeros_like(z).at[order].set(z, unique_indices=True), volume


def _take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _padded(array: jax.Array) -> jax.Array:
    return jnp.pad(array, ((0, 1), (0, 0)))


def skewed(x: jax.Array, skew: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A monotone bend that leaves a standard normal's mean where it is, and its log slope."""
    root, amount = jnp.sqrt(_BEND**2 + x**2), 0.9 * jnp.tanh(skew)
    return x + amount * (root - _MEAN_ROOT), jnp.log1p(amount * x / root)


def warp_basis(e: Any, xp: Any = np) -> tuple[Any, Any]:
    """A hat at each knot, level past the ends, and the hats' integrals from 0."""

    def steps(e: Any) -> tuple[Any, Any]:
        past = e - KNOTS[:-1]
        rise = xp.clip(past, 0, 1)
        return rise, rise**2 / 2 + xp.maximum(past - 1, 0)

    def differences(first: Any, rest: Any) -> Any:
        return xp.concatenate([first, rest], -1) - xp.concatenate([rest, 0 * first], -1)

    rise, area = steps(e)
    at_zero = np.maximum(-KNOTS[:-1] - 0.5, 0)
    return differences(xp.ones_like(e), rise), differences(e, area - at_zero)


def _spline_matrix() -> np.ndarray:
    """From `|e - knot|^3`, 1 and `e` to the natural cubic splines that are 1 at one knot."""
    line = np.stack([KNOTS**0, KNOTS], 1)
    system = np.block([[np.abs(KNOTS[:, None] - KNOTS) ** 3, line], [line.T, np.zeros((2, 2))]])
    return np.linalg.inv(system)[:, np.flatnonzero(KNOTS)]


_SPLINES = _spline_matrix()


def spline_basis(e: Any, xp: Any = np) -> Any:
    """A spline for each knot but 0. All are 0 there, and straight past the ends."""
    cubes = xp.abs(e - KNOTS) ** 3
    return (cubes[..., None] * _SPLINES[:-2]).sum(-2) + _SPLINES[-2] + e * _SPLINES[-1]


def _autoregress(weights: jax.Array, b: jax.Array, rows: jax.Array, columns: jax.Array) -> Any:
    """Solve `y = b + weights @ y`, a stage at a time."""

    def add(y: jax.Array, x: jax.Array, weights: jax.Array, to: Any, of: Any) -> jax.Array:
        return y.at[to].add(
            weights * _take(x, of), mode="promise_in_bounds", wrap_negative_indices=False
        )

    def substitute(b: jax.Array, to: jax.Array, of: jax.Array, reverse: bool) -> jax.Array:
        stages = weights, to, of
        return jax.lax.scan(lambda y, s: (add(y, y, *s), None), b, stages, reverse=reverse)[0]

    return jax.lax.custom_linear_solve(
        lambda y: add(y, y, -weights, rows, columns),
        _padded(b),
        lambda _, b: substitute(b, rows, columns, False),
        lambda _, b: substitute(b, columns, rows, True),
    )[:-1]
