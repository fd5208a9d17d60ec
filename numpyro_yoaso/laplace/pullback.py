"""A transport map on the host, with its derivative.

In NumPy it needs no compiling, whatever pattern the data give it, and the model's one compiled
gradient serves under any map.
"""

import numpy as np
import scipy.sparse as sp

from numpyro_yoaso.core.layout import floats
from numpyro_yoaso.laplace.cholesky import Triangle
from numpyro_yoaso.laplace.curves import KNOTS
from numpyro_yoaso.laplace.transport import INDICES, Pass, Transport, push

_A_CALL, _A_VALUE = 20_000, 8  # nanoseconds, there and back


class HostMap:
    """A map on rows of noise.

    Attributes:
        cost: About how many nanoseconds a draw and its gradient take.
    """

    def __init__(self, transport: Transport) -> None:
        t = Transport(*(np.asarray(array, floats().dtype) for array in transport))
        t = t._replace(
            **{n: np.asarray(getattr(transport, n)).round().astype(int) for n in INDICES}
        )
        (k, g, n), rows = t.sizes, t.rows.ravel()
        # Without the padding, and in the order that a solve takes them.
        real = np.flatnonzero(rows < n)
        real = real[np.argsort(-rows[real], kind="stable")]
        varying = real[: t.num_varying]
        kept = np.r_[:n, n + varying, n + t.num_varying : len(t.fields)]
        own = kept[: 2 * n + len(varying)]
        self.transport = t = t._replace(
            anchors=t.anchors[np.r_[:n, n + real]],
            fields=np.asfortranarray(t.fields[kept]),
            rows=rows[real],
            columns=t.columns.ravel()[real],
        )
        self._triangle = Triangle(t.rows, t.columns, n)
        self._anchors = sp.csr_array((t.anchors[n:], (t.rows, t.columns)), (n, n))
        if g:
            width, values = len(KNOTS) - 1, t.group_fields[:, own]
            columns = width * t.group_owners[:, own, None] + np.arange(width)
            places = (
                np.broadcast_to(np.arange(len(own))[:, None], columns.shape).ravel(),
                columns.ravel(),
            )
            self._by_group = sp.csr_array((values.ravel(), places), (len(own), width * g))
            self._by_group_transposed = self._by_group.T.tocsr()
        varies = 1 + bool(k + g) * (1 + k / 20 + len(t.group_owners))
        self.cost = _A_CALL + _A_VALUE / 2 * varies * len(t.fields) + len(real) + t.mixing.size / 20

    def __call__(self, noise: np.ndarray) -> Pass:
        def by_group(features: np.ndarray) -> np.ndarray:
            return (self._by_group @ features.reshape(len(features), -1).T).T

        return push(self.transport, noise, self._triangle.solve, by_group)

    def pull(self, done: Pass, grads: np.ndarray) -> np.ndarray:
        """The gradient in the noise of the log determinant, plus a density that has `grads`."""
        t, (k, g, n), (e_h, e_s, e_x) = self.transport, self.transport.sizes, done.noise
        others, ordered = done.others, grads.take(t.order, 1)
        of_h, of_s, of_y = ordered[:, :k], ordered[:, k : k + g], ordered[:, k + g :]
        if len(t.previous):
            steps = np.flatnonzero(t.previous < n)
            of_y[:, t.previous[steps]] -= of_y[:, steps]

        of_others: list[np.ndarray] = []
        for i, vector in reversed([*enumerate(t.constraints)]):
            response, log_share, target = np.split(
                others[:, i * (n + 2) :][:, : n + 2], [n, n + 1], 1
            )
            excess, change = (done.stages[i + 1] @ vector)[:, None] - target, np.expm1(log_share)
            along = np.sum(of_y * response, 1, keepdims=True)
            of_share = along * excess * (change + 1) + 1
            of_others[:0] = of_y * change * excess, of_share, -along * change
            of_y = of_y + along * change * vector
        of_y = of_y @ t.mixing if len(t.mixing) else of_y
        if t.rows.size:
            of_y = self._triangle.solve_transposed(done.weights, of_y)
        of_noise = [of_h, of_s, of_y * done.scale]

        of_fields: list[np.ndarray] = []
        if k + g:
            y, of_weights = done.stages[0], of_y[:, :0]
            if t.num_varying:
                of_weights = of_noise[2].take(t.rows, 1, mode="wrap")
                of_weights *= y.take(t.columns, 1, mode="wrap")
                # The rest of each row is proportional to its scale.
                of_log_scale = of_y * (y - t.anchors[:n] - (self._anchors @ y.T).T) + 1
            else:
                of_log_scale = of_noise[2] * (done.offset + e_x) + 1
            of_fields = [of_noise[2], of_weights, of_log_scale, *of_others]
        if g:
            (_, slope, bend), u = done.curves[1], done.ratio * e_s
            of_features = (self._by_group_transposed @ np.hstack(of_fields[:3]).T).T.reshape(
                *u.shape, -1
            )
            of_u = of_s * slope + bend / slope + np.sum(of_features * done.spline_slopes[1], -1)
            of_noise[1] = of_u * done.ratio
            of_fields += [of_s, of_u * u + 1]
        if k:
            ends = np.cumsum([each.shape[1] for each in of_fields])
            blocks = np.split(t.fields[:, 1:], ends[:-1])
            of_features = np.sum([*map(np.matmul, of_fields, blocks, strict=True)], 0)
            through = np.sum(of_features.reshape(*e_h.shape, -1) * done.spline_slopes[0], -1)
            _, slope, bend = done.curves[0]
            of_noise[0] = of_h @ t.axes * slope + bend / slope + through
        pulled = np.empty_like(grads)
        pulled[:, t.order] = np.concatenate(of_noise, 1)
        return pulled
