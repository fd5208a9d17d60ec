"""A Gaussian's spread, and how it learns from a density's curvature."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack

from numpyro_yoaso.laplace.cholesky import Factor
from numpyro_yoaso.laplace.form import Form
from numpyro_yoaso.laplace.pattern import Product

_CG_ITERATIONS, _CG_SHARE = 30, 3e-3
_MISSED = 0.1  # of a product. Differences of gradients explain less.


class Squeeze(NamedTuple):
    """Multiplies a draw's product with `vector` by `share`, by moving it along `response`."""

    vector: np.ndarray
    response: np.ndarray
    share: float

    def __call__(self, rows: np.ndarray, power: int = 1) -> np.ndarray:
        return rows - np.outer(rows @ self.vector, (1 - self.share**power) * self.response)


class Curvature(NamedTuple):
    """A Hessian as a form reads it: the sparse block's values, and its products with `sweeps`."""

    values: np.ndarray
    images: np.ndarray
    is_from_draws: bool = False


@dataclasses.dataclass(frozen=True)
class Precision:
    """A draw is the sparse block's own, plus the border's noise times `sweeps`.

    Attributes:
        values: Those of the sparse block, which `factor` and `squeezes` hold in other ways.
        sweeps: For each latent of the border, how all the latents move with an sd of its noise.
            The Hessian is read along these, so a flat valley is measured, and not left over
            from the difference of steep walls.
    """

    form: Form
    values: np.ndarray
    factor: Factor
    squeezes: tuple[Squeeze, ...]
    sweeps: np.ndarray

    @classmethod
    def diagonal(cls, form: Form, sds: np.ndarray) -> Precision:
        values, size = np.zeros(len(form.is_diagonal)), form.num_sparse
        values[form.is_diagonal] = sds[:size] ** -2
        found = cls._of(form, values, np.eye(form.num_border, len(sds), size) * sds)
        assert found
        return found

    @classmethod
    def _of(cls, form: Form, values: np.ndarray, sweeps: np.ndarray) -> Precision | None:
        count = len(values) - len(form.constraints)
        if (factor := form.elimination.factor(values[:count])) is None:
            return None
        found = cls(form, values, factor, (), sweeps)
        for weight, (vector, _) in zip(values[count:], form.constraints, strict=True):
            (response,) = found._solve_sparse(vector[None])
            if not (gain := 1 + weight * (vector @ response)) > 0:
                return None
            squeeze = Squeeze(vector, response / (vector @ response), gain**-0.5)
            found = dataclasses.replace(found, squeezes=(*found.squeezes, squeeze))
        return found

    def narrowed(self, by: float) -> Precision:
        factor = self.factor._replace(pivots=self.factor.pivots * by**2)
        return Precision(self.form, self.values * by**2, factor, self.squeezes, self.sweeps / by)

    @functools.cached_property
    def volume(self) -> float:
        """The log determinant of `colour`."""
        shares = sum(np.log(squeeze.share) for squeeze in self.squeezes)
        border = np.log(self.sweeps.diagonal(self.form.num_sparse)).sum()
        return shares + border - np.log(self.factor.pivots).sum() / 2

    def _solve_sparse(self, rows: np.ndarray) -> np.ndarray:
        return functools.reduce(lambda x, by: by(x, 2), self.squeezes, self.factor.solve(rows))

    def solve(self, rows: np.ndarray) -> np.ndarray:
        found, size = rows @ self.sweeps.T @ self.sweeps, self.form.num_sparse
        found[:, :size] += self._solve_sparse(rows[:, :size])
        return found

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """Draws with this precision, from rows of standard normal noise."""
        size = self.form.num_sparse
        draws, own = noise[:, size:] @ self.sweeps, self.factor.colour(noise[:, :size])
        draws[:, :size] += functools.reduce(lambda x, by: by(x), self.squeezes, own)
        return draws

    def read(self, product: Product) -> Curvature:
        own, size = self.form.directions(self.values), self.form.num_sparse
        directions = np.zeros((len(own) + len(self.sweeps), self.sweeps.shape[1]))
        directions[: len(own), :size], directions[len(own) :] = own, self.sweeps
        products = product(directions)
        return Curvature(self.form.read(own, products[: len(own), :size]), products[len(own) :])

    def misses_entries(self, product: Product) -> bool:
        """Whether the sparse block, as it is read, fails to give another product with it."""
        form, size, values = self.form, self.form.num_sparse, self.read(product).values
        pattern, sds = form.elimination.pattern, self.values[form.is_diagonal] ** -0.5
        row = np.zeros(len(form.order))
        # Short, so that the Hessian changes little along it.
        row[:size] = 0.3 * sds * np.random.default_rng(0).normal(size=size)
        found = (
            sp.csr_array((values[: pattern.nnz], pattern.indices, pattern.indptr), pattern.shape)
            @ row[:size]
        )
        for weight, (vector, _) in zip(values[pattern.nnz :], form.constraints, strict=True):
            found += weight * (vector @ row[:size]) * vector
        true = product(row[None])[0, :size]
        return bool(np.linalg.norm(sds * (found - true)) > _MISSED * np.linalg.norm(sds * true))

    def toward(self, target: Curvature, rate: float, product: Product) -> Precision | None:
        """That share of the way to the Hessian. None if its sparse block is not definite there."""
        moved = self._of(self.form, self.values + rate * (target.values - self.values), self.sweeps)
        if moved is None or not np.isfinite(target.images).all():
            return None
        if not len(self.sweeps):
            return moved
        sweeps, size = self.sweeps.copy(), self.form.num_sparse
        if size:
            levels = np.sum(sweeps * target.images, 1)
            sweeps[:, :size] -= rate * moved._respond(target.images[:, :size], levels, product)
        # The border's own precision, with the sparse block summed out, in the old sweeps' units.
        marginal = sweeps @ target.images.T
        # The best triangular factor for some draws leaves one triangle of their estimate at 0.
        upper = np.triu(marginal if target.is_from_draws else (marginal + marginal.T) / 2)
        marginal = rate * (upper + np.triu(upper, 1).T) + (1 - rate) * np.eye(len(marginal))
        root, failed = lapack.dpotrf(marginal, lower=True)
        if failed:
            if not np.isfinite(marginal).all():
                return None
            # At a saddle, Newton's method would head for it, and this heads away.
            values, vectors = np.linalg.eigh(marginal)
            values = np.where(values > 0, np.maximum(values, 1e-6), 1 - values)
            root = lapack.dpotrf(vectors * values @ vectors.T, lower=True)[0]
        return dataclasses.replace(moved, sweeps=lapack.dtrtrs(root, sweeps, lower=True)[0])

    def newton_step(self, grad: np.ndarray, product: Product) -> np.ndarray:
        step, size = self.sweeps @ grad @ self.sweeps, self.form.num_sparse
        step[:size] += self._respond(grad[None, :size], None, product)[0]
        return step

    def _respond(self, rows: np.ndarray, levels: np.ndarray | None, product: Product) -> np.ndarray:
        """The sparse block's inverse times `rows`: by conjugate gradients if entries were cut.

        They stop once little is left to gain, beside what remains of `levels`, or beside a nat.
        """
        if not self.form.cut:
            return self._solve_sparse(rows)
        found, residual, size = np.zeros_like(rows), rows, self.form.num_sparse
        direction = np.zeros((len(rows), self.sweeps.shape[1]))
        before = np.full((len(rows), 1), np.inf)
        for _ in range(_CG_ITERATIONS):
            descent = self._solve_sparse(residual)
            power, gained = _dots(descent, residual), _dots(found, rows)
            left = 1 + 0.03 * gained if levels is None else levels[:, None] - gained
            if not (power > _CG_SHARE * left).any():
                break
            direction[:, :size] = descent + power / before * direction[:, :size]
            before = power + 1e-300
            # Differences of gradients need steps of about an sd.
            response = (product(direction / np.sqrt(before)) * np.sqrt(before))[:, :size]
            length = np.maximum(power / (_dots(direction[:, :size], response) + 1e-300), 0)
            found, residual = found + length * direction[:, :size], residual - length * response
        return found


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sum(a * b, 1, keepdims=True)
