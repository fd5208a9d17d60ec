"""A mass matrix from draws and their gradients, after Seyboldt, Carlson and Carpenter's nutpie.

Draws show the wide directions and gradients the narrow ones. The geometric mean of the two
estimates is exact for a Gaussian, from far fewer draws than either needs alone.
"""

from typing import NamedTuple

import numpy as np

_MOST_DIRECTIONS = 96
_NOTABLE = np.log(1.3)  # a factor on an sd


class Metric(NamedTuple):
    """Takes unit momenta to velocities: some directions are stretched, then each entry scaled."""

    scale: np.ndarray
    directions: np.ndarray
    stretches: np.ndarray  # less 1

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> "Metric":
        return cls(scale, np.zeros((0, len(scale)), scale.dtype), scale[:0])

    @classmethod
    def learn(cls, draws: np.ndarray, grads: np.ndarray) -> "Metric":
        dtype, (count, size) = draws.dtype, draws.shape
        draws, grads = (a - a.mean(0, dtype=float) for a in (draws, grads))
        scale = np.nan_to_num(np.sqrt(draws.std(0) / grads.std(0)), nan=1, posinf=1).clip(
            1e-12, 1e12
        )
        sides = draws / scale, grads * scale
        basis = np.eye(size)
        if 3 * size > count:
            # Sampling noise alone spreads the eigenvalues up to the Marchenko-Pastur edge.
            edge = 1.5 * (1 + np.sqrt(size / count)) ** 2
            basis = np.linalg.qr(np.vstack([_leading(side, edge) for side in sides]).T)[0]
        wide, narrow = (
            own.T @ own / count + 1e-6 * np.eye(basis.shape[1])
            for own in (side @ basis for side in sides)
        )
        root = np.linalg.cholesky(narrow)
        values, vectors = np.linalg.eigh(root.T @ wide @ root)
        half = np.linalg.solve(root.T, vectors * np.maximum(values, 1e-12) ** 0.25)
        values, vectors = np.linalg.eigh(half @ half.T)
        logs = np.log(np.maximum(values, 1e-12)) / 2
        kept = np.argsort(-np.abs(logs))[: min(np.sum(np.abs(logs) > _NOTABLE), _MOST_DIRECTIONS)]
        found = scale, (basis @ vectors[:, kept]).T, np.expm1(logs[kept])
        return cls(*(np.ascontiguousarray(array, dtype) for array in found))

    def _stretch(self, rows: np.ndarray) -> np.ndarray:
        if not len(self.stretches):
            return rows
        return rows + (rows @ self.directions.T * self.stretches) @ self.directions

    def velocity(self, momentum: np.ndarray) -> np.ndarray:
        return self.scale * self._stretch(momentum)

    def force(self, grad: np.ndarray) -> np.ndarray:
        return self._stretch(self.scale * grad)


def _leading(rows: np.ndarray, edge: float) -> np.ndarray:
    """The principal directions of standardized rows whose variance is past `edge`."""
    standard = rows / (rows.std(0) + 1e-30)
    values, vectors = np.linalg.eigh(standard @ standard.T / len(rows))
    return vectors[:, values > edge].T[-_MOST_DIRECTIONS // 2 :] @ rows
