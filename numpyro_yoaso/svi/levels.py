"""Moves of whole sites, along valleys that no diagonal curvature can see.

Group effects trade their common level against an intercept, their spread against their scale, and
in a factorization one factor's spread against the other's.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

from numpyro_yoaso.core.keys import MIRRORED_DRAWS
from numpyro_yoaso.svi.geometry import Geometry
from numpyro_yoaso.svi.preconditioner import Array
from numpyro_yoaso.svi.stopping import Estimator

_FEW_ENTRIES = 24  # of a site, which then move one by one
_NUDGE, _DAMPING, _EVALUATIONS = 0.01, 1e-4, 24
_ROUNDING = 1e-5  # a share of the loss


def _widths(geometry: Geometry) -> list[int]:
    """How many moves each location has: its entries, or a shift and a dilation."""
    sizes = (int(geometry.layout.entries({name}).sum()) for name in geometry.locations)
    return [size if size <= _FEW_ENTRIES else 2 for size in sizes]


def _moved(geometry: Geometry, x: jax.Array, moves: jax.Array) -> jax.Array:
    params, scales = geometry.layout.unflatten(x), {scale.loc: scale for scale in geometry.scales}
    parts = jnp.split(moves, np.cumsum(_widths(geometry))[:-1])
    for name, own in zip(geometry.locations, parts, strict=True):
        if (loc := params[name]).size <= _FEW_ENTRIES:
            params[name] = loc + own.reshape(loc.shape)
            continue
        params[name] = loc + own[0] + jnp.expm1(own[1]) * (loc - loc.mean())
        if scale := scales.get(name):
            sds = scale.transform(params[scale.name])
            params[scale.name] = scale.transform.inv(jnp.exp(own[1]) * sds)
    return geometry.layout.flatten(params)


def _moved_and_pulled(
    geometry: Geometry, x: jax.Array, moves: jax.Array, gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    point, pull = jax.vjp(lambda moves: _moved(geometry, x, moves), moves)
    return point, pull(gradient)[0]


def gain_in_levels(estimator: Estimator, x: Array) -> tuple[float, Array]:
    """What such moves gain on fresh draws, and the point that they lead to."""
    geometry, seed = estimator.fixed.preconditioner.geometry, estimator.new_seed()

    def along(moves: np.ndarray, gradient: Array) -> tuple[np.ndarray, np.ndarray]:
        given = geometry, x, moves.astype(x.dtype), gradient
        return jax.device_get(estimator.loop.call(_moved_and_pulled, *given, work=0))

    def loss(moves: np.ndarray) -> tuple[float, np.ndarray]:
        found = estimator.at(along(moves, x)[0], MIRRORED_DRAWS, seed=seed, is_searching=True)
        return float(found.loss), along(moves, found.gradient)[1].astype(float)

    better = along(_minimum(loss, sum(_widths(geometry))), x)[0]
    return estimator.difference(x, better, 2 * MIRRORED_DRAWS), better


def _minimum(loss: Callable[[np.ndarray], tuple[float, np.ndarray]], size: int) -> np.ndarray:
    """By L-BFGS, in the frame of a Hessian from differences, whose flattest directions are off."""
    first, slope = loss(zeros := np.zeros(size))
    changes = np.array([loss(move)[1] - slope for move in _NUDGE * np.eye(size)]) / _NUDGE
    values, vectors = np.linalg.eigh(np.nan_to_num((changes + changes.T) / 2, posinf=0, neginf=0))
    frame = vectors / np.sqrt(np.abs(values) + _DAMPING * np.median(np.abs(values)) + 1e-30)
    # SciPy's first step has length 1, which is then Newton's, or an e-fold at the most.
    newton = slope @ frame
    frame *= (length := np.linalg.norm(newton) / max(np.abs(frame @ newton).max(), 1))

    best = 0.0, zeros, slope @ frame

    def whitened(u: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        value, gradient = loss(frame @ u) if u.any() else (first, slope)
        if not np.isfinite(value + gradient.sum()):
            return 1 + length**2, zeros
        height, gradient = value - first, gradient @ frame
        # Rounding hides a small change in the loss, but not its slopes.
        if abs(height - best[0]) < _ROUNDING * abs(first):
            height = best[0] + (gradient + best[2]) @ (u - best[1]) / 2
        best = min(best, (height, u.copy(), gradient), key=lambda each: each[0])
        return height, gradient

    if not length > 0:
        return zeros
    options = {"maxfun": _EVALUATIONS, "maxls": 5, "maxcor": 2 * size, "ftol": 1e-6}
    return frame @ minimize(whitened, zeros, jac=True, method="L-BFGS-B", options=options).x
