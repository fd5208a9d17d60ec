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


class Transport(NamedTuple):
    """With `k` hyperparameters, `n` other latents, and `e` the noise:

        h = centre + axes @ warp(e_h)
        y = offset(e_h) + scale(e_h) * e_x + weights(e_h) @ y,    x = mean + y

    Attributes:
        order: The flat latents' positions, the hyperparameters first.
        centre: The hyperparameters at `e_h = 0`, then the others' `mean`.
        axes: `(k, k)`.
        slopes: `(k, knots)`, of each axis's curve.
        fields: The offsets, log scales and weights, side by side. Row 0 is their value at the
            centre, and the others are their changes at each axis's knots.
        rows: `(stages, width)`: which entry of `y` each weight adds to. `n` marks padding.
        columns: Which entry each multiplies. It is complete by that stage.
    """

    order: Any
    centre: Any
    axes: Any
    slopes: Any
    fields: Any
    rows: Any
    columns: Any

    @full_precision()
    def __call__(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The latents and the log determinant. Both have the draws along their last axis."""
        order, rows, columns = (jnp.asarray(a, int) for a in (self.order, self.rows, self.columns))
        k, n = len(self.axes), len(order) - len(self.axes)
        e_h, e_x = jnp.split(noise[order], [k])
        hats, ramps = warp_basis(e_h[..., None], jnp)
        slope, warped = (jnp.sum(basis * self.slopes[:, None], -1) for basis in (hats, ramps))
        features = spline_basis(e_h[..., None], jnp).transpose(0, 2, 1).reshape(-1, e_h.shape[1])
        fields = jnp.asarray(self.fields)
        values = fields[0][:, None] + (fields[1:].T @ features if k else 0.0)
        offset, log_scale, weights = jnp.split(values, [n, 2 * n])
        weights = weights.reshape(*rows.shape, weights.shape[-1])
        y = offset + jnp.exp(log_scale) * e_x
        y = _autoregress(weights, y, rows, columns) if rows.size else y
        z = jnp.concatenate([self.axes @ warped, y]) + self.centre[:, None]
        volume = jnp.log(slope).sum(0) + log_scale.sum(0) + jnp.log(jnp.diag(self.axes)).sum()
        return jnp.empty_like(z).at[order].set(z, unique_indices=True), volume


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
        return y.at[to].add(weights * x.at[of].get(mode="promise_in_bounds"), mode="clip")

    def substitute(b: jax.Array, to: jax.Array, of: jax.Array, reverse: bool) -> jax.Array:
        stages = weights, to, of
        return jax.lax.scan(lambda y, s: (add(y, y, *s), None), b, stages, reverse=reverse)[0]

    padded = jnp.concatenate([b, jnp.zeros_like(b[:1])])
    return jax.lax.custom_linear_solve(
        lambda y: add(y, y, -weights, rows, columns),
        padded,
        lambda _, b: substitute(b, rows, columns, False),
        lambda _, b: substitute(b, columns, rows, True),
    )[:-1]
