"""Sparse Cholesky factors, ordered so that a solve takes few parallel stages."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.linalg import splu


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
    def of(cls, pattern: sp.csr_array, rank: np.ndarray, limit: int) -> "Elimination | None":
        """Minimum degree, many nodes a round. Ties go by `rank`. None past `limit` entries."""
        size, rng = pattern.shape[0], np.random.default_rng(0)
        graph, nodes, entries = pattern, np.arange(size), []
        order: list[np.ndarray] = []
        while graph.nnz < len(nodes) ** 2:
            degree = np.diff(graph.indptr)
            priority = np.argsort(np.lexsort((rng.random(len(nodes)), rank[nodes], degree)))
            goes = np.minimum.reduceat(priority[graph.indices], graph.indptr[:-1]) == priority
            goes &= degree <= max(1.5 * degree.min(), np.median(degree))
            links, rest = graph[goes][:, ~goes], nodes[~goes]
            first, second = links.tocoo().coords
            entries.append((nodes[goes][first], rest[second], np.full(len(first), len(order))))
            order.append(nodes[goes])
            graph, nodes = (graph[~goes][:, ~goes] + links.T @ links).tocsr(), rest
            if sum(len(each[0]) for each in entries) + graph.nnz // 2 > limit:
                return None
        nodes = nodes[np.argsort(rank[nodes], kind="stable")]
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

    def factor(self, values: np.ndarray) -> "Factor | None":
        """Of the matrix with these entries. None unless it is positive definite."""
        ordered, size = self._ordered, len(self.order)
        if not np.isfinite(values).all():
            return None
        parts = values[ordered.data - 1], ordered.indices, ordered.indptr
        matrix = sp.csc_array(parts, ordered.shape)
        try:
            if size**2 <= max(8 * len(self.later), 10_000):
                root = np.linalg.cholesky(matrix.toarray())
                solve = functools.partial(scipy.linalg.cho_solve, (root, True), check_finite=False)
                return Factor(self, root / root.diagonal(), root.diagonal() ** 2, solve)
            lu = splu(matrix, "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
        except (np.linalg.LinAlgError, RuntimeError):
            return None
        pivots = lu.U.diagonal()
        is_definite = (pivots > 0).all() and (lu.perm_r == np.arange(size)).all()
        return Factor(self, sp.csc_array(lu.L), pivots, lu.solve) if is_definite else None

    @functools.cached_property
    def stages(self) -> np.ndarray:
        """The entries in rows of one width, the last round first. -1 pads a round's last row."""
        by_round = np.argsort(-self.rounds, kind="stable")
        counts = np.unique(-self.rounds, return_counts=True)[1]
        if not len(counts):
            return np.zeros((0, 0), int)
        # A stage costs about as much as a few dozen entries.
        widths = np.unique(np.ceil(counts.max() / 1.3 ** np.arange(60)).astype(int))
        width = min(widths, key=lambda width: (-(-counts // width)).sum() * (width + 24))
        parts = np.split(by_round, np.cumsum(counts)[:-1])
        padded = [np.pad(part, (0, -len(part) % width), constant_values=-1) for part in parts]
        return np.concatenate(padded).reshape(-1, width)


@dataclasses.dataclass(frozen=True)
class Factor:
    """A precision matrix as `lower @ diag(pivots) @ lower.T`, in the elimination's order."""

    elimination: Elimination
    lower: np.ndarray | sp.csc_array
    pivots: np.ndarray
    _solve: Callable[[np.ndarray], np.ndarray]

    def _in_place(self, ordered: np.ndarray) -> np.ndarray:
        result = np.empty_like(ordered)
        result[self.elimination.order] = ordered
        return result.T

    def solve(self, rows: np.ndarray) -> np.ndarray:
        return self._in_place(self._solve(rows.T[self.elimination.order]))

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """Draws with this precision, from rows of standard normal noise."""
        scaled = noise[:, self.elimination.order] * np.sqrt(self.pivots)
        return self._in_place(self._solve(self.lower @ scaled.T))

    def from_gradients(self, grads: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Stein's estimate of a dense precision, from gradients at the draws of `colour(noise)`.

        It equals this one exactly when no change of factor would improve the ELBO on those draws.
        """
        order, root = self.elimination.order, self.lower * np.sqrt(self.pivots)
        noise = noise[:, order]
        pulled = scipy.linalg.solve_triangular(root, grads.T[order], lower=True, check_finite=False)
        whitened = np.eye(len(order)) - (pulled + noise.T) @ noise / len(noise)
        ordered = root @ (np.triu(whitened) + np.triu(whitened, 1).T) @ root.T
        return self._in_place(self._in_place(ordered))

    @property
    def weights(self) -> np.ndarray:
        """Each earlier node's regression on the later ones, entry by entry."""
        if not len(self.elimination.later):
            return np.zeros(0)
        return -np.ravel(self.lower[self.elimination.later, self.elimination.earlier])
