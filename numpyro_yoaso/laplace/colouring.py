"""How to read a sparse Hessian from few products with it."""

import dataclasses

import numpy as np
import scipy.sparse as sp


@dataclasses.dataclass(frozen=True)
class Colouring:
    """Columns that share a product, and the column and row at which each entry is read."""

    colours: np.ndarray
    read_at: tuple[np.ndarray, np.ndarray]

    @classmethod
    def of(cls, pattern: sp.csr_array, kinds: np.ndarray | None = None) -> Colouring:
        """An entry is read in the shorter of its two rows. Different `kinds` never share."""
        size, degree = pattern.shape[0], np.diff(pattern.indptr)
        rank = np.argsort(np.argsort(degree, kind="stable"))
        rows, columns = pattern.tocoo().coords
        is_read = rank[columns] >= rank[rows]
        if pattern.nnz >= 0.9 * size**2:
            colours = np.arange(size)
        else:
            read = sp.csr_array((is_read, (rows, columns)), pattern.shape)
            read.eliminate_zeros()
            apart = read.T @ pattern
            colours = _greedy((apart + apart.T).tocsr(), np.argsort(-rank))
        if kinds is not None:
            colours = np.unique(colours * (kinds.max(initial=0) + 1) + kinds, return_inverse=True)[
                1
            ]
        row, column = np.where(is_read, rows, columns), np.where(is_read, columns, rows)
        return cls(colours, (column, row))


def _greedy(conflicts: sp.csr_array, order: np.ndarray) -> np.ndarray:
    colours, ends = np.full(len(order), -1), conflicts.indptr
    for node in order:
        taken = set(colours[conflicts.indices[ends[node] : ends[node + 1]]].tolist())
        colours[node] = next(colour for colour in range(len(order)) if colour not in taken)
    return colours
