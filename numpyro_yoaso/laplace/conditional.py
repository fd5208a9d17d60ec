"""The best Gaussian for the latents given the hyperparameters: the one Newton iteration.

Its precision is the Hessian averaged over its own draws (Opper and Archambeau, 2009), which avoids
much of the bias of a Laplace approximation at the mode. The draws are fixed, so its ELBO is a
smooth function of the hyperparameters, and stands in for their log marginal density.
"""

import copy
import functools
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from numpyro_yoaso.density.gradients import LANES
from numpyro_yoaso.laplace.coordinates import Coordinates
from numpyro_yoaso.laplace.form import Form
from numpyro_yoaso.laplace.journal import Journal
from numpyro_yoaso.laplace.precision import Curvature, Precision

_RATES = 1.0, 0.5, 0.2, 0.05, 0.01, 1e-3
_PRODUCTS = 64  # for one Hessian, as far as its draws can be chosen
_MOST_DIVERGENCE = 0.05  # nats a latent
_SMALL_GAIN = 0.2  # nats
_CENTRINGS, _CENTRED, _STEADY = 4, 1e-6, 0.3  # steps; nats; a hyperparameter's gradient
_EXACT = 0.004  # a misfit that leaves every sd within 3%
# Twice as many pairs as latents keep a dense precision from overfitting its draws.
_DRAWS_A_LATENT = 4
_TIME_FOR_DRAWS = 2e7  # nanoseconds for one ELBO, going by the trace
_TIME_FOR_PROFILES = 3e8
_ROUGH = 0.2
_TRAVELLING = 0.05  # a misfit, for each latent
_WILD = 1e4  # a misfit, for each latent


class Conditional(NamedTuple):
    """A Gaussian at given hyperparameters, and the density's gradients averaged over it.

    Attributes:
        shortfall: The nats that a Newton step on the mean would gain.
        misfit: The squared whitened size of the Hessian less the precision.
        roughness: That of the Hessian's change between draws.
        stiffness: The multiple of the precision that is nearest to the Hessian, and its misfit.
        stein: The Hessian by Stein's lemma, if the draws are enough for that.
    """

    hyper: np.ndarray
    mean: np.ndarray
    precision: Precision
    elbo: float
    grad: np.ndarray
    hyper_grad: np.ndarray
    shortfall: float
    misfit: float
    roughness: float
    stiffness: tuple[float, float] = 1.0, np.inf
    stein: Curvature | None = None

    @property
    def best_mean(self) -> np.ndarray:
        """After one more Newton step, if it is so short that it needs no test."""
        return self.mean + (self.shortfall < 1) * self.precision.solve(self.grad[None])[0]

    @property
    def is_wild(self) -> bool:
        """Whether the Hessian changes so much that a few draws say little of its mean."""
        return self.roughness > _ROUGH * len(self.mean)

    @property
    def divergence(self) -> float:
        """Half the log weights' variance from the third and fourth derivatives."""
        return self.roughness / 6 + self.misfit / 8

    @property
    def log_marginal(self) -> float:
        """The divergence holds for many small faults. One gross fault would pass for a peak."""
        most = 1 + _MOST_DIVERGENCE * len(self.mean)
        return self.elbo + min(self.shortfall, 1) + min(self.divergence, most)


def most_for_stein(cost: float) -> int:
    """The most latents whose dense precision can be read from draws, at this cost of a gradient."""
    return int(_TIME_FOR_DRAWS / cost / _DRAWS_A_LATENT)


def mirrored_noise(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Draws in opposite pairs, stratified, with each entry's variance exactly 1."""
    pairs = count // 2
    lengths = np.tile(ndtri(0.5 + (np.arange(pairs) + 0.5) / count)[:, None], size)
    half = rng.permuted(lengths, axis=0) * rng.choice([-1, 1], (pairs, size))
    if 1 < size <= pairs:  # There is room to leave no correlation either.
        half = np.linalg.qr(half + 1e-3 * rng.normal(size=half.shape))[0]
    half /= np.sqrt(np.mean(half**2, 0))
    return np.stack([half, -half], 1).reshape(count, size)


class Conditionals:
    """Fits the rest of some coordinates, which are in the order of `form`, on fixed draws."""

    def __init__(
        self, coordinates: Coordinates, form: Form, num_draws: int, seed: int, journal: Journal
    ) -> None:
        self._journal = journal
        self.coordinates, self.form, self.size = coordinates, form, len(form.order)
        self._seed, self.wants_gradient = seed, True
        self.noise = functools.cache(
            lambda count: mirrored_noise(count, self.size, np.random.default_rng([seed, count]))
        )
        self._draws = self.noise(num_draws if self.size else 2)
        self.uses_stein = not form.num_sparse and num_draws >= _DRAWS_A_LATENT * self.size

    def calibrated(self, at: Conditional, is_a_mode: bool) -> Conditionals:
        """With enough draws to read a dense precision from, if it is rough there or they are cheap.

        On those draws the fit is then exact, and so is the hyperparameters' gradient. Otherwise a
        gross misfit at a mode shows that a few draws were overfitted, and they are doubled.
        """
        cost = self.coordinates.gradients.cost * (1 if at.roughness > _ROUGH else 40)
        if self.form.num_sparse or self.size > most_for_stein(cost):
            # With entries cut, a misfit stays in any case.
            is_gross = at.misfit > self.size / 2 and not self.form.cut
            is_overfitted = is_a_mode and len(at.hyper) and is_gross
            return self._with(2 * LANES) if is_overfitted else self
        return self._with(max(_DRAWS_A_LATENT * self.size, 4 * LANES * (at.roughness > _ROUGH)))

    def for_profiles(self, at: Conditional, num_points: int) -> Conditionals:
        """For fits of which only the height is wanted: with more draws, if it is rough there."""
        affordable = _TIME_FOR_PROFILES / (3 * num_points * self.coordinates.gradients.cost)
        found = copy.copy(self._with(min(affordable, 4 * LANES, LANES * at.roughness / _ROUGH)))
        found.wants_gradient = False
        return found

    def _with(self, num_draws: float) -> Conditionals:
        count = int(-(-num_draws // LANES) * LANES)
        return (
            Conditionals(self.coordinates, self.form, count, self._seed, self._journal)
            if count > len(self._draws)
            else self
        )

    def evaluate(self, hyper: np.ndarray, mean: np.ndarray, precision: Precision) -> Conditional:
        coordinates, moves = self.coordinates, precision.colour(self._draws)
        densities, grads = coordinates.gradients(coordinates.join(hyper, mean + moves))
        pulled = coordinates.pull(grads)
        hyper_grad = grads[:, coordinates.given].mean(0, dtype=float)
        # The odd part of the gradients shows the Hessian, and the even part how it changes.
        grad, there, back = pulled.mean(0), pulled[::2], pulled[1::2]
        parts = np.concatenate([grad[None], (there - back) / 2, (there + back) / 2 - grad])
        squares, pairs = np.sum(parts * precision.solve(parts), 1), len(there)
        odd, even = squares[1 : 1 + pairs], squares[1 + pairs :]
        along = -np.vdot(parts[1 : 1 + pairs], moves[::2]) / pairs
        misfit = odd.mean() - 2 * along + self.size
        elbo = densities.mean() + precision.volume
        if not np.isfinite(elbo + squares.sum() + hyper_grad.sum()):
            return Conditional(
                hyper, mean, precision, -np.inf, grad, hyper_grad, np.inf, np.inf, np.inf
            )
        found = grad, hyper_grad, squares[0] / 2, misfit, even.mean()
        stiffness = odd.mean() / along, self.size - along**2 / odd.mean()
        images = -self._draws.T @ pulled / len(pulled) if self.uses_stein else None
        stein = None if images is None else Curvature(precision.values, images, is_from_draws=True)
        return Conditional(hyper, mean, precision, elbo, *found, stiffness, stein)

    def _narrowed(self, at: Conditional) -> Conditional:
        """Narrow enough to have a density, and for its differences to mean something."""
        for _ in range(12 if self.size else 0):
            if at.misfit + at.roughness < _WILD * self.size:
                break
            at = self.evaluate(at.hyper, at.mean, at.precision.narrowed(5))
        return at

    def fit(
        self, hyper: np.ndarray, mean: np.ndarray, spread: Precision, iterations: int
    ) -> Conditional:
        """From a first mean and precision. Its ELBO is -inf if nothing finite was found."""
        now, rate = self._narrowed(self.evaluate(hyper, mean, spread)), 1.0
        self._journal.note(self, now)
        for _ in range(iterations if self.size and np.isfinite(now.elbo) else 0):
            before, (now, rate) = now, self._improve(now, rate)
            self._journal.note(self, now)
            # With entries cut, a misfit stays. But one whole step fits a quadratic density.
            is_whole = self.form.cut and rate == 1 and now.roughness < _EXACT
            is_exact = (is_whole or now.misfit < _EXACT) and now.shortfall < 1e-2
            is_lax = not (self.wants_gradient or self.uses_stein)
            if is_lax:  # The Hessian's changes leave some misfit in any case.
                is_exact |= now.misfit < now.roughness / 4 and now.shortfall < _SMALL_GAIN
            # Steps this short will not make up the shortfall either.
            left = (1 if is_lax else 10) * now.shortfall * (rate > _RATES[-3])
            is_slow = max(now.elbo - before.elbo, left) < _SMALL_GAIN
            if now is before or is_exact or is_slow:
                break
        return now

    def _bases(self, at: Conditional) -> np.ndarray:
        """Where to read the Hessian: at as many draws as its changes call for."""
        affordable = _PRODUCTS / (self.form.num_products + 1)
        wanted, most = (
            20 * at.roughness * min(affordable, 1),
            np.clip(affordable, 2, len(self._draws)),
        )
        count = 2 ** int(np.log2(np.clip(wanted, 1, most)))
        return at.mean + at.precision.colour(self.noise(count)) if count > 1 else at.mean[None]

    def _improve(self, now: Conditional, last_rate: float) -> tuple[Conditional, float]:
        """A step, at the highest rate that gains."""
        products = functools.partial(self.coordinates.products, now.hyper)
        at_the_mean, curvature = functools.partial(products, now.mean[None]), now.stein
        # A multiple of the precision will do if it is exact, or near enough while the mean travels.
        by, left = now.stiffness
        near_enough = _EXACT + _TRAVELLING * min(self.size, max(now.shortfall - self.size, 0) / 10)
        is_a_multiple = self.form.num_products > LANES and by > 0 and left < near_enough
        start = now.precision
        if is_a_multiple and not curvature and last_rate == 1 and now.misfit > _EXACT:
            start = now.precision.narrowed(by**0.5)
        elif now.misfit > _EXACT and not curvature:
            curvature = now.precision.read(functools.partial(products, self._bases(now)))
        if not curvature and start is now.precision and now.shortfall < _CENTRED:
            return now, 0.0
        # The Hessian's draws are not the ELBO's, so a good step can seem to lose a little.
        floor = now.elbo - _SMALL_GAIN * (not self.uses_stein) - 1e-6 * abs(now.elbo)
        for rate in (rate for rate in _RATES if rate <= 5 * last_rate):
            precision = now.precision.toward(curvature, rate, at_the_mean) if curvature else start
            if precision is None:
                continue
            step = rate * precision.newton_step(now.grad, at_the_mean)
            new = self.evaluate(now.hyper, now.mean + step, precision)
            # Newton's steps are too short down an exponential wall, as from a log link.
            for _ in range(20):
                if not (new.elbo > floor and new.grad @ step > self.size):
                    break
                if (
                    not (further := self.evaluate(now.hyper, new.mean + step, precision)).elbo
                    > new.elbo
                ):
                    break
                new, step = further, 2 * step
            if new.elbo + new.shortfall > floor and (new := self._centred(new)).elbo > floor:
                return new, rate
        return now, 0.0

    def _centred(self, at: Conditional) -> Conditional:
        """After Newton steps on the mean alone, which a new precision has left behind.

        In a non-centred model, the least error there swamps the hyperparameters' gradient.
        """
        for _ in range(
            _CENTRINGS * bool(len(at.hyper) and self.wants_gradient and not self.form.cut)
        ):
            if not at.shortfall > _CENTRED:
                break
            mean = at.mean + at.precision.solve(at.grad[None])[0]
            nearer = self.evaluate(at.hyper, mean, at.precision)
            if not (nearer.shortfall < at.shortfall and nearer.elbo > at.elbo - _SMALL_GAIN):
                break
            at, change = nearer, np.abs(nearer.hyper_grad - at.hyper_grad).max()
            if change < _STEADY and at.shortfall < 1e-2:
                break
        return at
