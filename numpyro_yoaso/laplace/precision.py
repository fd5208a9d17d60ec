"""The form of a Gaussian's precision matrix: as much of a Hessian as is affordable."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from numpyro_yoaso.laplace.cholesky import Elimination, Factor
from numpyro_yoaso.laplace.pattern import (
    MOST_HUBS,
    Colouring,
    Product,
    columns_of,
    find_pattern,
    graph_of,
    unit_vectors,
)

_BORDER = 256  # latents of the smallest sites, which may touch all the others
_ALWAYS_DENSE = 40  # latents; their form then does not depend on the data
_MOST_DENSE = 400  # latents, if their pattern is nearly as costly to read
_ENTRIES, _ENTRIES_A_LATENT = MOST_HUBS**2 // 2, 25  # in a factor
_REGRESSION_ITERATIONS, _KRYLOV_ROUNDS = 30, 6


class Constraint(NamedTuple):
    """A dense term `weight * outer(vector, vector)`, as from a soft sum to zero.

    Its weight shows in the Hessian's entry at `row` and `column`, which nothing else touches.
    """

    vector: np.ndarray
    row: int
    column: int


@dataclasses.dataclass(frozen=True)
class Form:
    """A sparse pattern, plus constraints.

    Attributes:
        border: If the pattern leaves entries out, the latents on which the others' regression is
            exact all the same. Otherwise None.
        cut: The sites between which entries are left out, and which latents are theirs.
        hessian_pattern: If the form is dense, which of its entries the Hessian has.
    """

    elimination: Elimination
    colouring: Colouring
    constraints: tuple[Constraint, ...]
    border: np.ndarray | None = None
    cut: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    hessian_pattern: np.ndarray | None = None

    @classmethod
    def find(cls, product: Product, site: np.ndarray) -> "Form | None":
        """`site` numbers each latent's site. None if even one site's entries cost too much."""
        size, sizes = len(site), np.bincount(site)
        every, rank = np.arange(size), -sizes[site]
        limit = max(_ENTRIES, _ENTRIES_A_LATENT * size)
        if size <= _ALWAYS_DENSE:
            return cls.dense(sp.csr_array(np.ones((size, size), bool)), rank)
        by_size = np.argsort(sizes, kind="stable")
        large = by_size[np.cumsum(sizes[by_size]) > _BORDER]
        found = (_find_constraint(product, every[site == s], size) for s in large)
        constraints = tuple(filter(None, found))
        product = functools.partial(_without, product, constraints)
        is_large = np.isin(site, large)
        border, rest = every[~is_large], every[is_large]
        edge = graph_of(*columns_of(product, border, size, every), size)
        inner = find_pattern(product, rest, size)
        if inner is not None:
            pattern = (edge + inner).tocsr()
            pattern.sort_indices()
            if elimination := Elimination.of(pattern, rank, limit):
                form = cls(elimination, Colouring.of(pattern), constraints)
                is_dense = size <= min(_MOST_DENSE, 5 * len(form.directions)) and not constraints
                return cls.dense(pattern, rank) if is_dense else form
        # Crossed effects cost too much together. Each site then keeps its own entries.
        pattern = graph_of(np.repeat(border, size), np.tile(every, len(border)), size)
        for own in (every[site == s] for s in large):
            block = find_pattern(product, own, size)
            if block is None or not Elimination.of(block, rank, limit):
                return None
            pattern = (pattern + block).tocsr()
        pattern.sort_indices()
        elimination = Elimination.of(pattern, rank + size * ~is_large, size**2)
        # The border's own columns come with its regression.
        colouring = Colouring.of(pattern, site).without(border)
        return cls(elimination, colouring, constraints, border, {s: site == s for s in large})  # type: ignore[arg-type]

    @classmethod
    def dense(cls, pattern: sp.csr_array, rank: np.ndarray) -> "Form":
        full = sp.csr_array(np.ones(pattern.shape, bool))
        elimination = Elimination.of(full, rank, full.nnz)
        assert elimination
        return cls(
            elimination, Colouring.of(pattern), (), hessian_pattern=pattern.toarray().ravel()
        )

    @functools.cached_property
    def directions(self) -> np.ndarray:
        """The Hessian's products with these rows give all its entries."""
        columns = np.array([constraint.column for constraint in self.constraints], int)
        size = len(self.colouring.colours)
        return np.concatenate([self.colouring.directions, unit_vectors(columns, size)])

    @functools.cached_property
    def _coords(self) -> tuple[np.ndarray, np.ndarray]:
        return self.elimination.pattern.tocoo().coords

    def diagonal(self, entries: np.ndarray) -> np.ndarray:
        """`read`'s form of a diagonal matrix."""
        rows, columns = self._coords
        return np.append(np.where(rows == columns, entries[rows], 0), [0] * len(self.constraints))

    def diagonal_of(self, values: np.ndarray) -> np.ndarray:
        rows, columns = self._coords
        return values[: len(rows)][rows == columns]

    def read(self, product: Product, regression: np.ndarray | None) -> tuple:
        """The pattern's entries and the constraints' weights in one vector, and the regression.

        `regression` is an earlier one on the border, to start from.
        """
        products = product(self.directions)
        weights: list[float] = []
        for vector, row, column in self.constraints:
            number = len(products) - len(self.constraints) + len(weights)
            weights.append(products[number, row] / (vector[row] * vector[column]))
            products -= weights[-1] * np.outer(self.directions @ vector, vector)
        values = products[self.colouring.read_at]
        if self.hessian_pattern is not None:
            values, found = np.zeros(len(self.hessian_pattern)), values
            values[self.hessian_pattern] = found
        if self.border is not None and len(self.border):
            values, regression = self._regress(product, values, weights, regression)
        return np.append(values, weights), regression

    def misses_entries(self, product: Product) -> bool:
        """Whether this Hessian has entries that vanished where the pattern was found."""
        if self.cut or len(self.directions) == len(self.colouring.colours):
            return False
        pattern, values = self.elimination.pattern, self.read(product, None)[0]
        scale = (np.abs(self.diagonal_of(values)) + 1e-30) ** -0.5
        row = scale * np.random.default_rng(0).normal(size=len(scale))
        values, weights = np.split(values, [pattern.nnz])
        found = sp.csr_array((values, pattern.indices, pattern.indptr), pattern.shape) @ row
        for weight, (vector, _, _) in zip(weights, self.constraints, strict=True):
            found += weight * (vector @ row) * vector
        true = product(row[None])[0]
        return bool(np.linalg.norm(scale * (found - true)) > 0.01 * np.linalg.norm(scale * true))

    def _regress(
        self, product: Product, values: np.ndarray, weights: list, start: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Change the border's entries so that its marginal, and the regression on it, are exact.

        The plain entries would not even be positive definite, once those between sites are gone.
        """
        border, (rows, columns) = self.border, self._coords
        assert border is not None
        size, pattern = len(self.colouring.colours), self.elimination.pattern
        is_inner = ~np.isin(np.arange(size), border)
        blocks = np.where(is_inner[rows] & is_inner[columns], values, rows == columns)
        if (factor := self.elimination.factor(blocks)) is None:
            return values * np.nan, start

        def sparse_part(rows: np.ndarray) -> np.ndarray:
            terms = zip(weights, self.constraints, strict=True)
            return product(rows) - sum(w * np.outer(rows @ c.vector, c.vector) for w, c in terms)

        basis = unit_vectors(border, size) if start is None else start
        basis, images = _minimize_over(sparse_part, factor, basis, is_inner)
        inner = basis * is_inner
        pulled = inner @ sp.csr_array((blocks, pattern.indices, pattern.indptr), pattern.shape)
        edge, marginal = -pulled, basis @ images.T
        edge[:, border] = (marginal + marginal.T) / 2 + pulled @ inner.T
        number = np.cumsum(~is_inner) - 1
        values = np.where(is_inner[rows], values, edge[number[rows], columns])
        return np.where(is_inner[columns], values, edge[number[columns], rows]), basis

    def newton_step(self, product: Product, precision: "Precision", grad: np.ndarray) -> np.ndarray:
        """Where entries are left out, the best step among a few directions for each site."""
        step = precision.solve(grad)
        if not self.cut:
            return step
        # Crossed sites trade their levels against each other, which their own entries cannot show.
        masks = np.array([*self.cut.values()], float)
        rows, images, new = (
            np.zeros((0, len(grad))),
            np.zeros((0, len(grad))),
            precision.solve(masks),
        )
        new = np.concatenate([masks, new * masks, new])
        for _ in range(_KRYLOV_ROUNDS):
            new = np.concatenate([new, step * masks, step[None]])
            new /= np.linalg.norm(new, axis=1, keepdims=True) + 1e-300
            rows, images = np.concatenate([rows, new]), np.concatenate([images, product(new)])
            gram = rows @ images.T
            scale = 1 / np.sqrt(np.abs(gram.diagonal()) + 1e-300)
            inverse = np.linalg.pinv(scale[:, None] * gram * scale, 1e-5, hermitian=True)
            weights = scale * (inverse @ (scale * (rows @ grad)))
            residual = grad - weights @ images
            step, new = precision.solve(residual), new[:0]
            if residual @ step < 0.01:
                break
        return weights @ rows

    def factor(self, values: np.ndarray) -> "Precision | None":
        """None unless `values`, as from `read`, are positive definite."""
        values, weights = np.split(values, [self.elimination.pattern.nnz])
        if (factor := self.elimination.factor(values)) is None:
            return None
        precision = Precision(factor, ())
        for weight, (vector, _, _) in zip(weights, self.constraints, strict=True):
            response = precision.solve(vector)
            variance = vector @ response
            if not (gain := 1 + weight * variance) > 0:
                return None
            squeeze = Squeeze(vector, response / variance, gain**-0.5)
            precision = Precision(factor, (*precision.squeezes, squeeze))
        return precision


class Squeeze(NamedTuple):
    """Multiplies a draw's product with `vector` by `share`, by moving it along `response`."""

    vector: np.ndarray
    response: np.ndarray
    share: float

    def __call__(self, rows: np.ndarray, power: int = 1) -> np.ndarray:
        return rows - np.multiply.outer(rows @ self.vector, (1 - self.share**power) * self.response)


class Precision(NamedTuple):
    factor: Factor
    squeezes: tuple[Squeeze, ...]

    def solve(self, rows: np.ndarray) -> np.ndarray:
        return functools.reduce(lambda x, by: by(x, 2), self.squeezes, self.factor.solve(rows))

    def colour(self, noise: np.ndarray) -> np.ndarray:
        return functools.reduce(lambda x, by: by(x), self.squeezes, self.factor.colour(noise))

    @property
    def volume(self) -> float:
        """The log determinant of `colour`."""
        shares = sum(np.log(squeeze.share) for squeeze in self.squeezes)
        return shares - np.log(self.factor.pivots).sum() / 2


def _minimize_over(
    product: Product, preconditioner: Factor, rows: np.ndarray, is_free: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Conjugate gradients on each row's quadratic form. Returns the rows and their products."""

    def dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.sum(a * b, 1, keepdims=True)

    images, direction, before = product(rows), 0.0, np.inf
    for _ in range(_REGRESSION_ITERATIONS):
        descent = -preconditioner.solve(images * is_free)
        power = -dots(descent, images)
        if not (power > 3e-3 * dots(rows, images)).any():
            break
        direction, before = descent + power / before * direction, power + 1e-300
        response = product(direction)
        length = power / (dots(direction, response) + 1e-300)
        rows, images = rows + length * direction, images + length * response
    return rows, images


def _find_constraint(product: Product, own: np.ndarray, size: int) -> Constraint | None:
    """A site's dense term shows as columns that are proportional almost everywhere."""
    chosen = own[np.linspace(0, len(own) - 1, 5).astype(int)]
    columns = product(unit_vectors(chosen, size))[:, own]
    scales = np.median(columns, 1, keepdims=True)
    if not (np.isfinite(columns).all() and scales.all()):
        return None
    shape = np.median(columns / scales, 0)
    agrees = np.isclose(columns / scales, shape, rtol=1e-4, atol=0)
    if agrees.mean() < 0.9:
        return None
    vector = np.zeros(size)
    vector[own] = shape
    return Constraint(vector, own[np.argmax(agrees.all(0) * np.abs(shape))], chosen[0])


def _without(product: Product, constraints: tuple[Constraint, ...], rows: np.ndarray) -> np.ndarray:
    """The product less the constraints, with exact zeros where only rounding is left."""
    if not constraints:
        return product(rows)
    columns = np.array([constraint.column for constraint in constraints])
    products = product(np.concatenate([unit_vectors(columns, rows.shape[1]), rows]))
    known, products = np.split(products, [len(constraints)])
    for (vector, row, column), response in zip(constraints, known, strict=True):
        term = np.outer(rows @ vector, vector) * response[row] / (vector[row] * vector[column])
        products = np.where(np.abs(products - term) > 1e-5 * np.abs(term), products - term, 0)
    return products
