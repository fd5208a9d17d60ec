"""The one map from standard normal noise to a posterior, in the manner of INLA.

The hyperparameters come first, each axis skewed by a monotone curve, and then any scales that
groups have for themselves. Given those, the other latents are Gaussian, written as a sparse
autoregression whose coefficients vary with both. With neither, the map is a plain Gaussian.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.core.compat import full_precision
from numpyro_yoaso.core.layout import namespace
from numpyro_yoaso.laplace.curves import KNOTS, splines, warp

# A NumPy or a JAX array. All those of one map are of one kind.
Table = Any
INDICES = "order", "rows", "columns", "previous", "group_owners"


class Transport(NamedTuple):
    """With `k` hyperparameters `h`, `g` group scales `s`, `n` other latents `x`, and noise `e`:

        h = centre + axes @ warp(e_h)
        s = centre + shift(e_h) + warp(u),  where u = ratio(e_h) * e_s
        y = offset(e_h, u) + scale(e_h, u) * e_x + weights(e_h, u) @ y
        x = centre + y

    Attributes:
        order: The flat latents' positions, in that order.
        centre: Of all of them.
        axes: `(k, k)`, lower triangular.
        slopes: `(k, knots)`, of each axis's curve.
        anchors: The offsets and weights are these plus their field times their row's scale.
        fields: Those of the offsets and weights; the log scales; each constraint's response, log
            share and target; the shifts; the log ratios. Column 0 is their value at the centre,
            and the rest are their changes at each axis's knots. Constant weights have none.
        rows: `(stages, width)`: which entry of `y` each weight adds to. `n` marks padding.
        columns: Which later entry each multiplies. It is complete by that stage.
        mixing: A dense matrix of constant weights, by which `y` is then multiplied. Or empty.
        constraints: Rows whose product with `y` is then squeezed toward a target.
        previous: Which entry of `x` is at last taken from each, or `n`. Empty if none is.
        group_slopes: `(g, knots)`, of each group scale's curve.
        group_owners: For each site of group scales, the one that each offset, weight and log
            scale follows.
        group_fields: For each such site, their changes at that scale's knots.
    """

    order: Table
    centre: Table
    axes: Table
    slopes: Table
    anchors: Table
    fields: Table
    rows: Table
    columns: Table
    mixing: Table
    constraints: Table
    previous: Table
    group_slopes: Table = np.zeros((0, len(KNOTS)), np.float32)
    group_owners: Table = np.zeros((0, 0), np.int32)
    group_fields: Table = np.zeros((0, 0, len(KNOTS) - 1), np.float32)

    @classmethod
    def diagonal(cls, mean: np.ndarray, sd: np.ndarray) -> Transport:
        """The cheapest form."""
        size, none = len(mean), np.zeros((0, 0))
        fields, slopes = np.append(0 * sd, np.log(sd))[:, None], np.zeros((0, len(KNOTS)))
        return cls(
            np.arange(size), mean, none, slopes, 0 * sd, fields, none, none, none, none, np.zeros(0)
        )

    @property
    def sizes(self) -> tuple[int, int, int]:
        """`k`, `g` and `n`."""
        k, g = len(self.axes), len(self.group_slopes)
        return k, g, len(self.order) - k - g

    @property
    def num_varying(self) -> int:
        """How many weights have a field: all of them, or none."""
        _, g, n = self.sizes
        return len(self.fields) - 2 * (n + g) - len(self.constraints) * (n + 2)

    def with_indices(self) -> Transport:
        """Params may hold the indices as floats."""
        return self._replace(**{n: getattr(self, n).round().astype(np.int32) for n in INDICES})

    @full_precision()
    def __call__(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The latents and the log determinant, for each row of noise, in JAX."""
        own = jax.tree.map(jnp.asarray, self).with_indices()

        def by_group(features: jax.Array) -> jax.Array:
            return jnp.einsum("dsrk,srk->dr", features[:, own.group_owners], own.group_fields)

        done = push(own, noise, lambda w, b: _autoregress(w, b, own.rows, own.columns), by_group)
        return done.latents, done.volume


class Pass(NamedTuple):
    """The latents and the log determinant, with what their derivative needs."""

    latents: Table
    volume: Table
    noise: list[Table]  # e_h, e_s and e_x
    curves: list[tuple[Table, Table, Table]]  # as from `warp`: of e_h, then of u
    spline_slopes: list[Table]  # at the same
    ratio: Table
    offset: Table
    others: Table  # the constraints' fields
    scale: Table
    weights: Table
    stages: list[Table]  # y after the autoregression, then before each constraint


def push(
    t: Transport,
    noise: Table,
    autoregress: Callable[[Table, Table], Table],
    by_group: Callable[[Table], Table],
) -> Pass:
    """The map on rows of noise, in NumPy or in JAX, each of which has its own sparse products."""
    xp, (k, g, n), count = namespace(noise), t.sizes, t.num_varying
    ordered = noise.take(t.order, 1)
    e_h, e_s, e_x = ordered[:, :k], ordered[:, k : k + g], ordered[:, k + g :]
    curves, fields, moves = [warp(e_h, t.slopes)], t.fields[None, :, 0], []
    volume = xp.log(curves[0][1]).sum(1) + xp.log(t.axes.diagonal()).sum()
    slopes = [None, None]
    if k:
        values, slopes[0] = splines(e_h)
        features = xp.ones_like(noise[:, :1]), values.reshape(len(noise), -1)
        fields = xp.concatenate(features, 1) @ t.fields.T
    moves.append(curves[0][0] @ t.axes.T)
    end, ratio = 2 * n + count, None
    own, others = fields[:, :end], fields[:, end : fields.shape[1] - 2 * g]
    if g:
        ratio = xp.exp(fields[:, -g:])
        curves.append(warp(ratio * e_s, t.group_slopes))
        moves.append(fields[:, -2 * g : -g] + curves[1][0])
        volume = volume + xp.log(ratio * curves[1][1]).sum(1)
        values, slopes[1] = splines(ratio * e_s)
        own = own + by_group(values)

    offset, weights, log_scale = own[:, :n], own[:, n : n + count], own[:, n + count :]
    scale, volume = xp.exp(log_scale), volume + log_scale.sum(1)
    y, actual = t.anchors[:n] + scale * (offset + e_x), t.anchors[None, n:]
    if count:
        # NumPy works these in place.
        actual = scale.take(t.rows.ravel(), 1, mode="wrap")
        actual *= weights
        actual += t.anchors[n:]
    y = autoregress(actual, y) if t.rows.size else y
    stages = [y]
    y = y @ t.mixing.T if len(t.mixing) else y
    for i, vector in enumerate(t.constraints):
        stages.append(y)
        response, log_share, target = xp.split(others[:, i * (n + 2) :][:, : n + 2], [n, n + 1], 1)
        y = y + response * xp.expm1(log_share) * ((y @ vector)[:, None] - target)
        volume = volume + log_share[:, 0]

    z = t.centre + xp.concatenate([*moves, y], 1)
    if len(t.previous):
        x = z[:, k + g :]
        z = xp.concatenate([z[:, : k + g], x - padded(x).take(t.previous, 1)], 1)
    parts = [e_h, e_s, e_x], curves, slopes, ratio, offset, others, scale
    return Pass(z.take(xp.argsort(t.order), 1), volume, *parts, actual, stages)


def padded(array: Table) -> Table:
    """With zeros after the last place on its second axis."""
    xp = namespace(array)
    return xp.concatenate([array, xp.zeros((len(array), 1, *array.shape[2:]), array.dtype)], 1)


def _autoregress(
    weights: jax.Array, b: jax.Array, rows: jax.Array, columns: jax.Array
) -> jax.Array:
    """Solve `y = b + weights @ y`, a stage at a time."""
    weights = weights.T.reshape(*rows.shape, -1)

    def add(y: jax.Array, x: jax.Array, weights: jax.Array, to: Table, of: Table) -> jax.Array:
        trusted: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        return y.at[to].add(weights * x.at[of].get(**trusted), **trusted)

    def substitute(b: jax.Array, to: jax.Array, of: jax.Array, reverse: bool) -> jax.Array:
        stages = weights, to, of
        return jax.lax.scan(lambda y, s: (add(y, y, *s), None), b, stages, reverse=reverse)[0]

    return jax.lax.custom_linear_solve(
        lambda y: add(y, y, -weights, rows, columns),
        padded(b).T,
        lambda _, b: substitute(b, rows, columns, False),
        lambda _, b: substitute(b, columns, rows, True),
    )[:-1].T
