"""Which entries of a Hessian are not zero, and how to read them from few products with it."""

import dataclasses
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

# Times each row of its argument.
Product = Callable[[np.ndarray], np.ndarray]

_PROBED_SINGLY = 256  # latents
_COLOURS = 32  # of a group test. A row with more neighbours than that is a hub.
MOST_HUBS = 1000  # that may all interact, each needing a product of its own


def graph_of(rows: np.ndarray, columns: np.ndarray, size: int) -> sp.csr_array:
    """The symmetric pattern with these entries and a full diagonal."""
    every = np.arange(size)
    ends = np.concatenate([rows, columns, every]), np.concatenate([columns, rows, every])
    return sp.csr_array((np.ones(len(ends[0]), bool), ends), (size, size))


def find_pattern(product: Product, among: np.ndarray, size: int) -> sp.csr_array | None:
    """The pattern of the rows and columns `among`. None if it is large and far from sparse."""
    rng, found = np.random.default_rng(0), []
    if len(among) and _is_diagonal(product, among, size, rng):
        return graph_of(among[:0], among[:0], size)
    while len(among) > _PROBED_SINGLY:
        rows, columns, hubs = _group_test(product, among, size, rng)
        found.append((rows, columns))
        # A hub's entries show in its neighbours' rows, unless those are hubs too.
        among, is_dense = hubs, len(hubs) > 0.5 * len(among)
        if is_dense and len(hubs) > MOST_HUBS:
            return None
        if is_dense:
            break
    found.append(columns_of(product, among, size, among))
    rows, columns = map(np.concatenate, zip(*found, strict=True))
    return graph_of(rows, columns, size)


def _is_diagonal(product: Product, among: np.ndarray, size: int, rng: np.random.Generator) -> bool:
    """Whether no row answers to the random halves of the columns that it is not in."""
    directions = np.zeros((16, size))
    directions[:, among] = rng.uniform(1, 2, (16, len(among))) * rng.integers(
        2, size=(16, len(among))
    )
    return not product(directions)[:, among][directions[:, among] == 0].any()


def columns_of(
    product: Product, columns: np.ndarray, size: int, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The entries of these columns and rows that are not zero, at a product for each column."""
    found = [(rows[:0], rows[:0])]
    for some in np.split(columns, range(_COLOURS, len(columns), _COLOURS)) if len(columns) else ():
        column, row = np.nonzero(product(unit_vectors(some, size))[:, rows])
        found.append((rows[row], some[column]))
    row, column = map(np.concatenate, zip(*found, strict=True))
    return row, column


def unit_vectors(entries: np.ndarray, size: int) -> np.ndarray:
    return (np.arange(size) == entries[:, None]).astype(float)


def _group_test(
    product: Product, among: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The entries in the sparse rows, and the other rows.

    Each row keeps the blocks of columns that it may touch. Blocks are given random colours, and one
    is ruled out when its colour leaves the row at zero. The rest are split, down to single columns.
    """
    count, is_hub = len(among), np.zeros(len(among), bool)
    row, block = np.arange(count), np.zeros(count, int)
    shift, sure = 2 * -(-(count - 1).bit_length() // 2), 0
    while sure < 2 and is_hub.mean() <= 0.5:
        if shift:
            shift -= 2
            row, block = np.repeat(row, 4), (4 * block[:, None] + np.arange(4)).ravel()
            row, block = (v[block <= (count - 1) >> shift] for v in (row, block))
        colours = rng.permutation(((count - 1) >> shift) + 1) % _COLOURS
        directions = np.zeros((colours.max() + 1, size))
        directions[colours[np.arange(count) >> shift], among] = rng.uniform(1, 2, count)
        touches = (product(directions)[:, among] != 0)[colours[block], row]
        is_hub |= np.bincount(row[touches], minlength=count) > 2 * _COLOURS
        row, block = (v[touches & ~is_hub[row]] for v in (row, block))
        sure += not shift and touches.all()
    if sure < 2:
        return among[:0], among[:0], among
    return among[row], among[block], among[is_hub]


@dataclasses.dataclass(frozen=True)
class Colouring:
    """Columns that share a product, and where in the products each entry of a pattern lies."""

    colours: np.ndarray
    read_at: tuple[np.ndarray, np.ndarray]

    @classmethod
    def of(cls, pattern: sp.csr_array, kinds: np.ndarray | None = None) -> "Colouring":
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
            colours = np.unique(colours * (kinds.max() + 1) + kinds, return_inverse=True)[1]
        row, column = np.where(is_read, rows, columns), np.where(is_read, columns, rows)
        return cls(colours, (colours[column], row))

    def without(self, columns: np.ndarray) -> "Colouring":
        """With no products for these columns. What is read for them is then meaningless."""
        is_kept = np.ones(self.colours.max() + 1, bool)
        is_kept[self.colours[columns]] = False
        number = np.where(is_kept, np.cumsum(is_kept) - 1, -1)
        return Colouring(number[self.colours], (number[self.read_at[0]], self.read_at[1]))

    @property
    def directions(self) -> np.ndarray:
        return (self.colours == np.arange(self.colours.max(initial=-1) + 1)[:, None]).astype(float)


def _greedy(conflicts: sp.csr_array, order: np.ndarray) -> np.ndarray:
    colours, ends = np.full(len(order), -1), conflicts.indptr
    for node in order:
        taken = set(colours[conflicts.indices[ends[node] : ends[node + 1]]].tolist())
        colours[node] = next(colour for colour in range(len(order)) if colour not in taken)
    return colours
