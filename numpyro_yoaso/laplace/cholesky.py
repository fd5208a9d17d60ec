"""Sparse Cholesky factors, ordered so that a solve takes few parallel stages."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from numpyro_yoaso.core.compat import substitute

_SMALL = 128  # nodes, whose dense factor is the quicker


class Triangle:
    """The places of a strictly upper triangular matrix `W`. Each solve brings its own weights.

    Solves are quickest if the places are in falling order of their rows.
    """

    def __init__(self, rows: np.ndarray, columns: np.ndarray, size: int) -> None:
        self.rows, self.columns = rows, columns
        order = np.argsort(-rows, kind="stable")
        self._order = slice(None) if (np.diff(order) > 0).all() else order
        pointers = np.searchsorted(rows[order][::-1], np.arange(size + 1)).astype(np.int32)
        columns = columns[order].astype(np.int32)
        self._back = len(rows) - pointers[::-1], size - 1 - columns
        self._forth = pointers, columns[::-1].copy()

    def solve(self, weights: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The rows `y = b + W @ y`. `weights` has a row for each, or one for all."""
        if not len(self.rows):
            return b
        return substitute("csr", *self._back, weights[:, self._order], b[:, ::-1])[:, ::-1]

    def solve_transposed(self, weights: np.ndarray, b: np.ndarray) -> np.ndarray:
        if not len(self.rows):
            return b
        return substitute("csc", *self._forth, weights[:, self._order][:, ::-1], b)


@dataclasses.dataclass(frozen=True)
class Elimination:
    """An order in which to eliminate a pattern's nodes, and the factor's pattern in that order.

    Attributes:
        order: The nodes.
        earlier: For each entry of the factor, the position of the node that goes first.
        later: That of the other.
        rounds: In which round the first goes. Nodes of one round do not touch.
    """

    pattern: sp.csr_array
    order: np.ndarray
    earlier: np.ndarray
    later: np.ndarray
    rounds: np.ndarray

    @classmethod
    def of(cls, pattern: sp.csr_array, limit: int) -> Elimination | None:
        """Minimum degree, many nodes a round. None past `limit` entries."""
        size, rng = pattern.shape[0], np.random.default_rng(0)
        graph, nodes, entries = pattern, np.arange(size), []
        order: list[np.ndarray] = []
        while graph.nnz < len(nodes) ** 2:
            degree = np.diff(graph.indptr)
            priority = np.argsort(np.lexsort((rng.random(len(nodes)), degree)))
            goes = np.minimum.reduceat(priority[graph.indices], graph.indptr[:-1]) == priority
            goes &= degree <= max(1.5 * degree.min(), np.median(degree))
            links, rest = graph[goes][:, ~goes], nodes[~goes]
            first, second = links.tocoo().coords
            entries.append((nodes[goes][first], rest[second], np.full(len(first), len(order))))
            order.append(nodes[goes])
            graph, nodes = (graph[~goes][:, ~goes] + links.T @ links).tocsr(), rest
            if sum(len(each[0]) for each in entries) + graph.nnz // 2 > limit:
                return None
        first, second = np.triu_indices(len(nodes), 1)
        entries.append((nodes[first], nodes[second], len(order) + first))
        every = np.concatenate([*order, nodes])
        earlier, later, rounds = map(np.concatenate, zip(*entries, strict=True))
        position = np.argsort(every)
        if len(rounds) > limit:
            return None
        return cls(pattern, every, position[earlier], position[later], rounds)

    @functools.cached_property
    def _ordered(self) -> sp.csc_array:
        """The pattern in this order, holding each entry's number from 1."""
        pattern = self.pattern
        numbers = np.arange(1, pattern.nnz + 1), pattern.indices, pattern.indptr
        return sp.csr_array(numbers, pattern.shape)[self.order][:, self.order].tocsc()

    @functools.cached_property
    def triangle(self) -> Triangle:
        return Triangle(self.earlier, self.later, len(self.order))

    def factor(self, values: np.ndarray) -> Factor | None:
        """Of the matrix with these entries. None unless it is positive definite."""
        ordered, size = self._ordered, len(self.order)
        values = values[ordered.data - 1]
        if not np.isfinite(values).all():
            return None
        if not len(self.later):
            return Factor(self.triangle, values[:0], values) if (values > 0).all() else None
        try:
            if size**2 <= max(8 * len(self.later), _SMALL**2):
                matrix = np.zeros((size, size))
                matrix[ordered.indices, np.repeat(np.arange(size), np.diff(ordered.indptr))] = (
                    values
                )
                root = np.linalg.cholesky(matrix)
                lower, pivots = root / root.diagonal(), root.diagonal() ** 2
            else:
                matrix = sp.csc_array((values, ordered.indices, ordered.indptr), ordered.shape)
                lu = splu(matrix, "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
                lower, pivots = sp.csc_array(lu.L), lu.U.diagonal()
                if not ((pivots > 0).all() and (lu.perm_r == np.arange(size)).all()):
                    return None
        except np.linalg.LinAlgError, RuntimeError:
            return None
        return Factor(self.triangle, -np.ravel(lower[self.later, self.earlier]), pivots)


def in_stages(rounds: np.ndarray) -> np.ndarray:
    """Entries in rows of one width, the last round first. -1 pads a round's last row."""
    by_round = np.argsort(-rounds, kind="stable")
    counts = np.unique(-rounds, return_counts=True)[1]
    if not len(counts):
        return np.zeros((0, 0), int)
    # A stage costs about as much as a few dozen entries.
    widths = np.unique(np.ceil(counts.max() / 1.3 ** np.arange(60)).astype(int))
    width = widths[np.argmin((-(-counts // widths[:, None])).sum(1) * (widths + 24))]
    room = -(-counts // width) * width
    stages = np.full(room.sum(), -1)
    stages[
        np.arange(len(rounds)) + np.repeat(np.cumsum(room - counts) - (room - counts), counts)
    ] = by_round
    return stages.reshape(-1, width)


class Factor(NamedTuple):
    """A precision matrix as an autoregression, in its elimination's order.

    Each node is its `weights` times later ones, plus noise whose precision is its pivot.
    """

    triangle: Triangle
    weights: np.ndarray
    pivots: np.ndarray

    def solve(self, rows: np.ndarray) -> np.ndarray:
        pulled = self.triangle.solve_transposed(self.weights[None], rows)
        return self.triangle.solve(self.weights[None], pulled / self.pivots)

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """Draws with this precision, from rows of standard normal noise."""
        return self.triangle.solve(self.weights[None], noise / np.sqrt(self.pivots))

    def innovations(self, rows: np.ndarray) -> np.ndarray:
        """What is left of each node once the later ones have had their say."""
        places = self.triangle.rows, self.triangle.columns
        if not len(self.weights):
            return rows
        return rows - (sp.coo_array((self.weights, places), (len(self.pivots),) * 2) @ rows.T).T
