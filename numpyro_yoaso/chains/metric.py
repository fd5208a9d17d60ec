"""A mass matrix from draws and their gradients, after Seyboldt, Carlson and Carpenter's nutpie.

Draws show the wide directions and gradients the narrow ones. The geometric mean of the two
estimates is exact for a Gaussian, from far fewer draws than either needs alone. An entry with a
long tail, which a path of any one length crosses slowly, is first bent toward a normal shape.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from numpyro_yoaso.core.layout import namespace
from numpyro_yoaso.laplace.curves import KNOTS, warp
from numpyro_yoaso.laplace.target import Evaluator
from numpyro_yoaso.laplace.transport import Table

_FEW_DIRECTIONS, _MOST_DIRECTIONS, _MOST_BENDS = 16, 96, 6
_NOTABLE = np.log(1.3)  # a factor on an sd
_LONG_TAIL = 1.8  # times as wide as the middle
_DRAWS_TO_BEND = 400


class Bends(NamedTuple):
    """These entries are their medians plus a monotone curve of a normal variable."""

    entries: np.ndarray
    medians: np.ndarray
    slopes: np.ndarray

    @classmethod
    def learn(cls, draws: np.ndarray, straight: np.ndarray) -> Bends | None:
        if len(draws) < _DRAWS_TO_BEND:
            return None
        quantiles = np.sort(draws, 0)[(ndtr(KNOTS[1:] - 0.5) * len(draws)).astype(int)]
        slopes = np.diff(quantiles, axis=0).T
        slopes = np.maximum(slopes, slopes[:, 2:3] / 3)
        tails = np.nan_to_num(slopes[:, [0, -1]].max(1) / slopes[:, 2], posinf=0)
        # A bend shortens the steps, so only the slowest entries get one.
        jumps = np.square(np.diff(draws, axis=0)).mean(0) / draws.var(0)
        tails[straight] = 0
        slowest = np.argsort(jumps)[:_MOST_BENDS]
        entries = slowest[(tails[slowest] > _LONG_TAIL) & (jumps[slowest] < 0.7 * np.median(jumps))]
        # The draws seldom show all of a tail, so it is taken to go on widening.
        slopes = slopes[entries]
        ends = slopes[:, [0, -1]] * (slopes[:, [0, -1]] / slopes[:, [1, -2]]).clip(1, 4)
        slopes = np.hstack([ends[:, :1], slopes, ends[:, 1:]])
        return cls(entries, np.median(draws[:, entries], 0), slopes) if len(entries) else None

    def undo(self, draws: np.ndarray, grads: np.ndarray) -> None:
        """In place, and near enough to learn from and to start at."""
        grid = np.linspace(-12, 12, 241)
        curves = self.medians + warp(grid[:, None], self.slopes)[0]
        for entry, curve in zip(self.entries, curves.T, strict=True):
            draws[:, entry] = np.interp(draws[:, entry], curve, grid)
        _, slope, bend = warp(draws[:, self.entries], self.slopes)
        grads[:, self.entries] = grads[:, self.entries] * slope + bend / slope


class Metric(NamedTuple):
    """From noise to positions: some directions are stretched, each entry scaled, a few bent."""

    centre: np.ndarray
    scale: np.ndarray
    directions: np.ndarray
    stretches: np.ndarray  # less 1
    bends: Bends | None = None

    @classmethod
    def unit(cls, size: int, dtype: np.dtype) -> Metric:
        zeros = np.zeros(size, dtype)
        return cls(zeros, zeros + 1, np.zeros((0, size), dtype), zeros[:0])

    @classmethod
    def learn(
        cls, draws: np.ndarray, grads: np.ndarray, straight: Sequence[int] = ()
    ) -> tuple[Metric, np.ndarray]:
        """With the noise that it takes to those draws. The entries `straight` get no bend."""
        dtype, bends = draws.dtype, Bends.learn(draws, np.array(straight, int))
        draws, grads = draws.astype(float), np.nan_to_num(grads.astype(float), posinf=0, neginf=0)
        if bends:
            bends.undo(draws, grads)
        centre, slope = draws.mean(0), grads.mean(0)
        found = centre, *_geometric_mean(draws - centre, grads - slope)
        centre, scale, directions, stretches = (np.ascontiguousarray(a, dtype) for a in found)
        metric = cls(centre, scale, directions, stretches)
        # The gradients' mean would be 0 but for the same noise as is in the draws'.
        shift = metric._stretch(metric.scale * slope, metric.stretches).clip(-1, 1)
        metric = metric._replace(centre=metric._unbent(shift).astype(dtype), bends=bends)
        noise = metric._stretch(
            (draws - metric.centre) / metric.scale, 1 / (1 + metric.stretches) - 1
        )
        return metric, noise.astype(dtype)

    @property
    def volume(self) -> float:
        """The log determinant, but for the bends'."""
        return float(np.log(self.scale, dtype=float).sum() + np.log1p(self.stretches).sum())

    def axis(self, entry: int) -> tuple[np.ndarray, np.ndarray]:
        """The row that takes noise to a centred entry, and the noise that adds 1 to it alone."""
        unit = (np.arange(len(self.scale)) == entry).astype(self.scale.dtype)
        inverse = self._stretch(unit / self.scale, 1 / (1 + self.stretches) - 1)
        return self._stretch(unit * self.scale, self.stretches), inverse

    def _stretch(self, rows: np.ndarray, by: np.ndarray) -> np.ndarray:
        return rows + (rows @ self.directions.T * by) @ self.directions if len(by) else rows

    def _unbent(self, noise: np.ndarray) -> np.ndarray:
        return self.centre + self.scale * self._stretch(noise, self.stretches)

    def positions(self, noise: np.ndarray) -> np.ndarray:
        positions = self._unbent(noise)
        if self.bends:
            entries, medians, slopes = self.bends
            positions[:, entries] = medians + warp(positions[:, entries], slopes)[0]
        return positions

    def padded(self) -> Metric:
        """The same, in one of two sets of shapes, so that few programs are compiled."""
        size, dtype = len(self.scale), self.scale.dtype
        count = _FEW_DIRECTIONS if len(self.stretches) <= _FEW_DIRECTIONS else _MOST_DIRECTIONS
        more = 0, min(size, count) - len(self.stretches)
        entries, medians, slopes = self.bends or (np.zeros(0, int), [], np.zeros((0, len(KNOTS))))
        straight = 0, _MOST_BENDS - len(entries)
        bends = Bends(
            np.pad(entries, straight, constant_values=size),
            np.pad(medians, straight).astype(dtype),
            np.pad(slopes, (straight, (0, 0)), constant_values=1).astype(dtype),
        )
        directions = np.pad(self.directions, (more, (0, 0)))
        return Metric(self.centre, self.scale, directions, np.pad(self.stretches, more), bends)

    def evaluate(self, target: Evaluator, noise: Table) -> tuple[Table, Table]:
        """The potential energy in the noise, and the force that a standard normal leaves over."""
        positions = self._unbent(noise)
        if self.bends:
            entries, medians, slopes = self.bends
            moves, slope, bend = warp(positions[:, entries], slopes)
            positions = _with_columns(positions, entries, medians + moves)
        *_, potential, grad = target(positions)
        if self.bends:
            potential = potential - namespace(noise).log(slope).sum(1)
            grad = _with_columns(grad, entries, grad[:, entries] * slope + bend / slope)
        return potential, self._stretch(self.scale * grad, self.stretches) + noise


def _with_columns(rows: Table, columns: Table, values: Table) -> Table:
    if not isinstance(rows, np.ndarray):
        return rows.at[:, columns].set(values, mode="drop")
    (rows := rows.copy())[:, columns] = values
    return rows


def _geometric_mean(draws: np.ndarray, grads: np.ndarray) -> tuple[np.ndarray, ...]:
    """The scale, directions and stretches, from centred rows."""
    count, size = draws.shape
    # Rare steep places are left to shorter steps.
    grads = grads.clip(-(most := 3 * np.abs(grads).mean(0)), most)
    scale = np.nan_to_num(np.sqrt(draws.std(0) / grads.std(0)), nan=1, posinf=1).clip(1e-12, 1e12)
    sides, basis = (draws / scale, grads * scale), None
    if 3 * size > count:
        # Sampling noise alone spreads the eigenvalues up to the Marchenko-Pastur edge.
        edge = 1.5 * (1 + np.sqrt(size / count)) ** 2
        basis = np.linalg.qr(np.vstack([_leading(side, edge) for side in sides]).T)[0]
        sides = sides[0] @ basis, sides[1] @ basis
    wide, narrow = (own.T @ own / count + 1e-6 * np.eye(own.shape[1]) for own in sides)
    root = np.linalg.cholesky(narrow)
    values, vectors = np.linalg.eigh(root.T @ wide @ root)
    half = np.linalg.solve(root.T, vectors * np.maximum(values, 1e-12) ** 0.25)
    values, vectors = np.linalg.eigh(half @ half.T)
    logs = np.log(np.maximum(values, 1e-12)) / 2
    kept = np.argsort(-np.abs(logs))[: min(np.sum(np.abs(logs) > _NOTABLE), _MOST_DIRECTIONS)]
    directions = vectors[:, kept] if basis is None else basis @ vectors[:, kept]
    return scale, directions.T, np.expm1(logs[kept])


def _leading(rows: np.ndarray, edge: float) -> np.ndarray:
    """The principal directions of standardized rows whose variance is past `edge`."""
    standard = rows / (rows.std(0) + 1e-30)
    values, vectors = np.linalg.eigh(standard @ standard.T / len(rows))
    return vectors[:, values > edge].T[-_MOST_DIRECTIONS // 2 :] @ rows
