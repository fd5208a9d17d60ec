"""The form of a Gaussian's precision matrix: as much of a Hessian as is affordable.

Most latents form a sparse block. The *border* is the few that touch all the others, or all of them
if the Hessian is dense.
"""

import dataclasses
import functools

import numpy as np
import scipy.sparse as sp

from numpyro_yoaso.laplace.cholesky import Elimination
from numpyro_yoaso.laplace.colouring import Colouring
from numpyro_yoaso.laplace.pattern import Constraint, Pattern, in_small_sites

# The entries of a sparse factor: for any model, or for each latent of a large one.
_ENTRIES, _ENTRIES_A_LATENT = 500_000, 25
MOST_DENSE = 3000  # latents
_PROBES = 32  # products that estimate the diagonal of a dense site past that size


@dataclasses.dataclass(frozen=True)
class Form:
    """Which entries a precision has, and how they are read and factored.

    Attributes:
        order: The latents as a precision has them: the sparse block as it is eliminated, then the
            border.
        elimination: That of the sparse block, like the next two.
        cut: The sites between which, or within which, entries are left out.
    """

    order: np.ndarray
    elimination: Elimination
    colouring: Colouring
    constraints: tuple[Constraint, ...]
    cut: tuple[int, ...] = ()

    @classmethod
    def of(cls, pattern: Pattern, site: np.ndarray, cheap_size: int) -> Form:
        """`site` numbers each latent's site. Up to `cheap_size`, a dense form costs little."""
        size = len(site)
        limit = max(_ENTRIES, _ENTRIES_A_LATENT * size)
        is_border = pattern.is_dense | (np.diff(pattern.graph.indptr) > size / 2)
        if is_border.sum() * size <= max(limit, MOST_DENSE**2):
            form = cls._around(is_border, pattern, limit)
            # A dense matrix is read in whitened directions, which no conditioning upsets.
            if form and size <= min(
                (5 if size <= cheap_size else 2) * form.num_products, MOST_DENSE
            ):
                form = cls._around(np.ones(size, bool), pattern, limit)
            if form:
                return form

        # Crossed effects cost too much together. Each site then keeps its own entries, if it can.
        is_border = in_small_sites(site)
        rows, columns = pattern.graph.tocoo().coords
        is_within = (
            (site[rows] == site[columns]) & ~pattern.is_dense[rows] & ~pattern.is_dense[columns]
        )
        for is_kept, is_probed in (is_within, pattern.is_tangled), (False, ~is_border):
            own = is_kept | (rows == columns)
            graph = sp.csr_array((own[own], (rows[own], columns[own])), pattern.graph.shape)
            kinds = _PROBES * site + is_probed * (np.arange(size) % _PROBES)
            if form := cls._around(is_border, pattern._replace(graph=graph), limit, kinds):
                break
        assert form
        return dataclasses.replace(form, cut=tuple(np.unique(site[~is_border])))

    @classmethod
    def _around(
        cls, is_border: np.ndarray, pattern: Pattern, limit: int, kinds: np.ndarray | None = None
    ) -> Form | None:
        sparse = np.flatnonzero(~is_border)
        if (elimination := Elimination.of(pattern.among(sparse).graph, limit)) is None:
            return None
        sparse = sparse[elimination.order]
        block = pattern.among(sparse)
        elimination = dataclasses.replace(
            elimination, pattern=block.graph, order=np.arange(len(sparse))
        )
        colouring = Colouring.of(block.graph, None if kinds is None else kinds[sparse])
        order = np.concatenate([sparse, np.flatnonzero(is_border)])
        return cls(order, elimination, colouring, block.constraints)

    @property
    def num_sparse(self) -> int:
        return len(self.colouring.colours)

    @property
    def num_border(self) -> int:
        return len(self.order) - self.num_sparse

    @property
    def num_products(self) -> int:
        """For one Hessian."""
        return len(self._nudges) + self.num_border

    @property
    def num_correlations(self) -> int:
        border = self.num_border
        return len(self.elimination.later) + border * self.num_sparse + border * (border - 1) // 2

    @functools.cached_property
    def _nudges(self) -> np.ndarray:
        """A row for each colour and each constraint. The signs keep a sum from piling up."""
        colours, size = self.colouring.colours, self.num_sparse
        signs = np.random.default_rng(0).choice([-1.0, 1], size)
        single = np.array([constraint.column for constraint in self.constraints], int)
        by_colour = signs * (colours == np.arange(colours.max(initial=-1) + 1)[:, None])
        return np.concatenate([by_colour, np.arange(size) == single[:, None]])

    @functools.cached_property
    def is_diagonal(self) -> np.ndarray:
        """For each of a sparse block's values: its entries, then its constraints' weights."""
        rows, columns = self.elimination.pattern.tocoo().coords
        return np.append(rows == columns, np.zeros(len(self.constraints), bool))

    def directions(self, values: np.ndarray) -> np.ndarray:
        """The nudges, each of a conditional sd, whose products give the sparse block's values."""
        return self._nudges / np.sqrt(values[self.is_diagonal])

    def read(self, directions: np.ndarray, products: np.ndarray) -> np.ndarray:
        weights = np.zeros(len(self.constraints))
        for i, constraint in enumerate(self.constraints):
            row, along = len(products) - len(weights) + i, directions @ constraint.vector
            weights[i] = constraint.multiples(products[row : row + 1])[0] / along[row]
            products = products - np.outer(weights[i] * along, constraint.vector)
        columns, rows = self.colouring.read_at
        colours = self.colouring.colours[columns]
        values = np.append(products[colours, rows] / directions[colours, columns], weights)
        # Entries that are left out leak into a diagonal.
        return np.where(self.is_diagonal, np.abs(values), values) if self.cut else values
