"""Which entries of a Hessian are not zero, from how the gradient answers to nudges."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

# Minus the Hessian times each row of its argument.
Product = Callable[[np.ndarray], np.ndarray]

_PROBED_SINGLY = 256  # latents
_COLOURS = 32  # of a group test. A row with more neighbours than that is a hub.
_SAMPLE = 15  # columns that tell a dense or a diagonal matrix
# A smaller share of an entry's response to all the latents may be rounding.
_NOISE = 1e-4


class Constraint(NamedTuple):
    """A dense term `weight * outer(vector, vector)`, as from a soft sum to zero.

    Its weight shows in this column of the Hessian, in all but a few of the rows.
    """

    vector: np.ndarray
    column: int

    def multiples(self, products: np.ndarray) -> np.ndarray:
        """How much of `vector` each product holds, if its sparse part is 0 in most places."""
        own = self.vector != 0
        return np.median(products[:, own] / self.vector[own], 1)


class Pattern(NamedTuple):
    """The entries of a Hessian that are not zero.

    Attributes:
        graph: The entries, apart from those of the constraints and those among the dense.
        is_dense: Which latents are taken to all touch each other.
        is_tangled: Those of them that touch others of their own site.
    """

    graph: sp.csr_array
    is_dense: np.ndarray
    is_tangled: np.ndarray
    constraints: tuple[Constraint, ...] = ()

    def among(self, latents: np.ndarray) -> Pattern:
        number = np.full(len(self.is_dense), -1)
        number[latents] = np.arange(len(latents))
        kept = (c for c in self.constraints if (number[c.vector != 0] >= 0).all())
        constraints = tuple(Constraint(c.vector[latents], number[c.column]) for c in kept)
        graph = self.graph[latents][:, latents].tocsr()
        graph.sort_indices()
        return Pattern(graph, self.is_dense[latents], self.is_tangled[latents], constraints)


def graph_of(rows: np.ndarray, columns: np.ndarray, size: int) -> sp.csr_array:
    """The symmetric pattern with these entries and a full diagonal."""
    every = np.arange(size)
    ends = np.concatenate([rows, columns, every]), np.concatenate([columns, rows, every])
    return sp.csr_array((np.ones(len(ends[0]), bool), ends), (size, size))


def unit_vectors(entries: np.ndarray, size: int) -> np.ndarray:
    return (np.arange(size) == entries[:, None]).astype(float)


def in_small_sites(site: np.ndarray) -> np.ndarray:
    """Which latents lie in the smallest sites, any of which may touch all the others."""
    sizes = np.bincount(site)
    by_size = np.argsort(sizes, kind="stable")
    return np.isin(site, by_size[np.cumsum(sizes[by_size]) <= _PROBED_SINGLY])


def find_pattern(product: Product, site: np.ndarray, sds: np.ndarray) -> Pattern:
    """`site` numbers each latent's site, and `sds` says how far each can safely be nudged."""
    size, rng, every = len(site), np.random.default_rng(0), np.arange(len(site))
    if not size:
        return Pattern(graph_of(every, every, 0), every > 0, every > 0)
    is_small, is_dense = in_small_sites(site), np.zeros(size, bool)
    floor = _NOISE * np.abs(product(sds * rng.choice([-1.0, 1], (3, size)))).max(0)
    large = np.unique(site[~is_small])
    found = (_find_constraint(product, every[site == s], sds) for s in large)
    constraints = tuple(filter(None, found))

    def touches(nudges: np.ndarray) -> np.ndarray:
        products = product(nudges * sds)
        noise = floor + np.zeros_like(products)
        for constraint in constraints:
            term = np.outer(constraint.multiples(products), constraint.vector)
            products, noise = products - term, noise + _NOISE * np.abs(term)
        return ~(np.abs(products) <= noise)

    sample = every[is_small][:: -(-is_small.sum() // _SAMPLE) or 1]
    if is_small.all() and touches(unit_vectors(sample, size)).mean() > 0.9:
        return Pattern(graph_of(every[:0], every[:0], size), ~is_dense, ~is_dense)

    entries, among = [_columns(touches, every[is_small], size)], every[~is_small]
    if len(among) and not constraints and _is_diagonal(touches, among, size, rng):
        among = among[:0]
    while len(among) > _PROBED_SINGLY:
        rows, columns, hubs = _group_test(touches, among, size, rng)
        entries.append((rows, columns))
        # A hub's entries show in its neighbours' rows, unless those are hubs too.
        if len(hubs) > 0.5 * len(among):
            is_dense[hubs], hubs = True, hubs[:0]
        among = hubs
    entries.append(_columns(touches, among, size))
    rows, columns = map(np.concatenate, zip(*entries, strict=True))
    is_tangled = is_dense.copy()
    for own in (every[site == s] for s in np.unique(site[is_dense])):
        is_tangled[own] &= not _is_diagonal(touches, own, size, rng)
    return Pattern(graph_of(rows, columns, size), is_dense, is_tangled, constraints)


def _is_diagonal(touches: Product, among: np.ndarray, size: int, rng: np.random.Generator) -> bool:
    """Whether no row answers to the random halves of the columns that it is not in."""
    nudges, shape = np.zeros((_SAMPLE, size)), (_SAMPLE, len(among))
    nudges[:, among] = rng.uniform(1, 2, shape) * rng.integers(2, size=shape)
    return not touches(nudges)[:, among][nudges[:, among] == 0].any()


def _columns(touches: Product, columns: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The entries of these columns, at a product for each."""
    found = [(columns[:0], columns[:0])]
    for start in range(0, len(columns), 2 * _COLOURS - 1):
        some = columns[start : start + 2 * _COLOURS - 1]
        column, row = np.nonzero(touches(unit_vectors(some, size)))
        found.append((row, some[column]))
    row, column = map(np.concatenate, zip(*found, strict=True))
    return row, column


def _group_test(
    touches: Product, among: np.ndarray, size: int, rng: np.random.Generator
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
        nudges = np.zeros((colours.max() + 1, size))
        nudges[colours[np.arange(count) >> shift], among] = rng.uniform(1, 2, count)
        is_kept = touches(nudges)[:, among][colours[block], row]
        is_hub |= np.bincount(row[is_kept], minlength=count) > 2 * _COLOURS
        row, block = (v[is_kept & ~is_hub[row]] for v in (row, block))
        sure += bool(not shift and is_kept.all())
    if sure < 2:
        return among[:0], among[:0], among
    return among[row], among[block], among[is_hub]


def _find_constraint(product: Product, own: np.ndarray, sds: np.ndarray) -> Constraint | None:
    """A site's dense term shows as columns that are proportional almost everywhere."""
    chosen = own[np.linspace(0, len(own) - 1, 5).astype(int)]
    columns = product(unit_vectors(chosen, len(sds)) * sds)[:, own]
    scales = np.median(columns, 1, keepdims=True)
    if not (np.isfinite(columns).all() and scales.all()):
        return None
    shape = np.median(columns / scales, 0)
    if np.isclose(columns / scales, shape, rtol=0.003, atol=0).mean() < 0.9:
        return None
    vector = np.zeros(len(sds))
    # A plain sum is by far the commonest, and so loses the rounding.
    vector[own] = 1 if np.isclose(shape, 1, rtol=0.003).mean() > 0.9 else shape
    return Constraint(vector, chosen[0])
