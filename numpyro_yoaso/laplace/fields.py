"""The Gaussians along a map's axes as rows of numbers, between which the map interpolates."""

import functools

import numpy as np
from scipy.linalg import lapack

from numpyro_yoaso.laplace.conditional import Conditional
from numpyro_yoaso.laplace.precision import Precision


class Autoregression:
    """Rows of offsets, weights, log scales and constraints' fields.

    Attributes:
        rows: The latent that each weight adds to.
        columns: The one that it multiplies.
        rounds: Weights of later rounds are applied first.
        constant: The weights, if they do not vary. Rows then leave them out.
        mixing: A dense matrix that stands in for them, if that is quicker.
    """

    def __init__(self, centre: Conditional, varies: bool) -> None:
        form = centre.precision.form
        elimination, sparse, border = form.elimination, form.num_sparse, form.num_border
        self.centre, self._upper = centre, np.triu_indices(border, 1)
        edge = np.indices((sparse, border)).reshape(2, -1)
        self.rows = np.concatenate([elimination.earlier, edge[0], sparse + self._upper[0]])
        self.columns = np.concatenate(
            [elimination.later, sparse + edge[1], sparse + self._upper[1]]
        )
        last = elimination.rounds.max(initial=0) + 1
        self.rounds = np.concatenate(
            [elimination.rounds, last + 0 * edge[0], last + 1 + self._upper[0]]
        )
        self.constant = None if varies else self._weights(centre.precision)

    @property
    def mixing(self) -> np.ndarray | None:
        if self.constant is None or 4 * len(self.rows) <= (size := len(self.centre.mean)) ** 2:
            return None
        unmixing = np.eye(size)
        unmixing[self.rows, self.columns] = -self.constant
        return lapack.dtrtri(unmixing)[0]

    def _weights(self, precision: Precision) -> np.ndarray:
        factor, sweeps, size = precision.factor, precision.sweeps, precision.form.num_sparse
        inverse = sweeps[:, size:]
        inverse = lapack.dtrtri(inverse, lower=True)[0] if len(sweeps) else inverse
        # The constraints squeeze all of a draw, the border's share too.
        regression = inverse @ sweeps[:, :size]
        regression = functools.reduce(lambda x, by: by(x, -1), precision.squeezes[::-1], regression)
        edge, among = factor.innovations(regression), inverse * sweeps.diagonal(size)
        return np.concatenate([factor.weights, edge.T.ravel(), -among.T[self._upper]])

    def _times(self, weights: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.bincount(self.rows, weights * y[self.columns], len(y))

    def loss(self, at: Conditional, noise: np.ndarray) -> float:
        """The nats by which constant weights miss this Gaussian."""
        change, scales = self._weights(at.precision) - self.constant, _scales(at.precision)
        errors = [self._times(change, y) / scales for y in at.precision.colour(noise)]
        return np.square(errors).sum() / len(noise) / 2

    def __call__(self, at: Conditional) -> np.ndarray:
        precision, shift = at.precision, at.best_mean - self.centre.mean
        weights = self._weights(precision) if self.constant is None else self.constant
        size = precision.form.num_sparse
        others = (
            [*s.response, *np.zeros(len(shift) - size), np.log(s.share), s.vector @ shift[:size]]
            for s in precision.squeezes
        )
        own = shift - self._times(weights, shift), weights[: len(weights) * (self.constant is None)]
        return np.concatenate([*own, np.log(_scales(precision)), *others])


def _scales(precision: Precision) -> np.ndarray:
    """The sd of each latent given the later ones."""
    border = precision.sweeps.diagonal(precision.form.num_sparse)
    return np.append(precision.factor.pivots**-0.5, border)


class Whitened:
    """The same for dense Gaussians, after the centre's own weights have been taken out.

    The weights that are left are 0 at the centre, and most stay so near 0 that they can be dropped.
    """

    constant = None

    def __init__(
        self, centre: Conditional, others: list[tuple[float, Conditional]], room: float, most: int
    ) -> None:
        """It keeps up to `most` weights, and loses `room` nats over these shares of fits."""
        sweeps = centre.precision.sweeps
        self.centre, self.mixing = centre, (sweeps / sweeps.diagonal()[:, None]).T
        self._unmixing = lapack.dtrtri(self.mixing)[0]
        losses = sum(
            share / 2 * np.square(np.triu(root := self._root(at), 1) / root.diagonal())
            for share, at in others
        )
        order = np.argsort(losses, None)
        count = min(int(np.sum(np.cumsum(np.ravel(losses)[order]) > room)), most)
        self.rows, self.columns = np.divmod(np.sort(order[len(order) - count :]), len(sweeps))
        self.rounds = self.rows

    def _root(self, at: Conditional) -> np.ndarray:
        """The upper triangle that takes these coordinates to noise."""
        return lapack.dtrtrs(at.precision.sweeps.T, self.mixing)[0]

    def __call__(self, at: Conditional) -> np.ndarray:
        root, shift = self._root(at), self._unmixing @ (at.best_mean - self.centre.mean)
        weights = -root[self.rows, self.columns] / root.diagonal()[self.rows]
        offsets = shift - np.bincount(self.rows, weights * shift[self.columns], len(shift))
        return np.concatenate([offsets, weights, -np.log(root.diagonal())])
