"""The best Gaussian for the latents given the hyperparameters, by natural gradients.

Its precision is the Hessian averaged over its own draws (Opper and Archambeau, 2009), which avoids
much of the bias of a Laplace approximation at the mode. The draws are fixed, so its ELBO is a
smooth function of the hyperparameters, and stands in for their log marginal density.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from numpyro_yoaso.laplace.precision import Form, Precision
from numpyro_yoaso.laplace.probe import LANES, Probe

_RATES = 1.0, 0.5, 0.2, 0.05, 0.01, 1e-3, 1e-5
_PRODUCTS = 128  # for one Hessian, as far as its draws can be chosen
_STEIN_RATES, _PRICE_RATES = np.geomspace(0.2, 0.01, 400), np.geomspace(0.5, 0.05, 60)
_MOST_DIVERGENCE = 0.05  # nats a latent
_SMALL_GAIN = 0.2  # nats
_CENTRINGS, _CENTRED = 3, 1e-3  # steps; nats
_EXACT = 0.004  # a misfit that leaves every sd within 3%


class Conditional(NamedTuple):
    """A Gaussian at given hyperparameters, and the density's gradients averaged over it."""

    hyper: np.ndarray
    mean: np.ndarray
    values: np.ndarray  # of the precision
    precision: Precision
    elbo: float
    grad: np.ndarray
    hyper_grad: np.ndarray
    regression: np.ndarray | None
    stein: np.ndarray | None = None  # the Hessian by Stein's lemma, if that is in use
    log_marginal: float = -np.inf  # the ELBO, with an estimate of what it falls short by
    # The squared whitened size of the Hessian less the precision, and of its change between draws.
    misfit: float = np.inf
    roughness: float = np.inf

    @property
    def shortfall(self) -> float:
        """The nats that a Newton step on the mean would gain."""
        return self.grad @ self.precision.solve(self.grad) / 2


def _departures(
    precision: Precision, noise: np.ndarray, moves: np.ndarray, grads: np.ndarray
) -> tuple:
    """The misfit and the roughness, from the odd and even parts of gradients at mirrored draws."""
    there, back = np.split(grads - grads.mean(0), 2)
    parts, pairs = np.concatenate([there - back, there + back]) / 2, len(there)
    odd, even = np.split(np.sum(parts * precision.solve(parts), 1), 2)
    odd += np.sum(2 * parts[:pairs] * moves[:pairs] + noise[:pairs] ** 2, 1)
    return tuple(np.nan_to_num([odd.mean(), even.mean()], nan=np.inf))


def mirrored_noise(count: int, size: int) -> np.ndarray:
    """Draws in opposite pairs, stratified, with each entry's variance exactly 1."""
    if count == 1:
        return np.zeros((1, size))
    rng, pairs = np.random.default_rng(count), count // 2
    lengths = np.tile(ndtri(0.5 + (np.arange(pairs) + 0.5) / count)[:, None], size)
    half = rng.permuted(lengths, axis=0) * rng.choice([-1, 1], (pairs, size))
    if 1 < size <= pairs:  # There is room to leave no correlation either.
        half = np.linalg.qr(half + 1e-3 * rng.normal(size=half.shape))[0]
    half /= np.sqrt(np.mean(half**2, 0))
    return np.concatenate([half, -half])


@dataclasses.dataclass
class Conditionals:
    """Fits a probe's other latents, given its hyperparameters.

    Attributes:
        previous: For each of the rest, the one that it is a step from, or -1. Such a latent is
            fitted as its running total, in which the Hessian of a random walk is sparse.
    """

    probe: Probe
    previous: np.ndarray
    form: Form = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.hyper, self.rest = self.probe.hyper, self.probe.rest
        self._noise = functools.cache(functools.partial(mirrored_noise, size=len(self.rest)))
        self._steps = np.flatnonzero(self.previous >= 0)
        self.reset()

    def reset(self) -> None:
        """Take the Hessian at the mean alone, until `calibrate` says otherwise."""
        self._num_draws, self._num_hessian_draws, self._uses_stein = LANES, 1, False

    def join(self, hyper: np.ndarray | float, rows: np.ndarray) -> np.ndarray:
        """Points of the density, from the hyperparameters and rows of the rest."""
        points = np.empty((len(rows), self.probe.size))
        points[:, self.hyper], points[:, self.rest] = hyper, rows
        points[:, self.rest[self._steps]] -= rows[:, self.previous[self._steps]]
        return points

    def pull(self, grads: np.ndarray) -> np.ndarray:
        """The transpose of `join`."""
        pulled = grads[:, self.rest]
        pulled[:, self.previous[self._steps]] -= grads[:, self.rest[self._steps]]
        return pulled

    def totals(self, point: np.ndarray) -> np.ndarray:
        """The inverse of `join`."""
        totals = point[self.rest]
        for entry in self._steps:
            totals[entry] += totals[self.previous[entry]]
        return totals

    def product_at(self, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.pull(self.probe.curvature(points, self.join(0.0, rows)))

    def _hessian(self, at: Conditional, noise: np.ndarray) -> tuple:
        points = self.join(at.hyper, at.mean + at.precision.colour(noise))
        return self.form.read(functools.partial(self.product_at, points), at.regression)

    def _evaluate(self, at: Conditional, noise: Any = None, **changes: Any) -> Conditional:
        at = at._replace(**changes)
        noise = self._noise(self._num_draws) if noise is None else noise
        moves = at.precision.colour(noise)
        densities, grads = self.probe(self.join(at.hyper, at.mean + moves))
        pulled, mean = self.pull(grads), grads.mean(0)
        if self._uses_stein:
            at = at._replace(stein=at.precision.factor.from_gradients(pulled, noise).ravel())
        misfit, roughness = _departures(at.precision, noise, moves, pulled)
        elbo = densities.mean() + at.precision.volume
        elbo = elbo if np.isfinite(elbo) and np.isfinite(mean).all() else -np.inf
        # Half the log weights' variance, from the third and fourth derivatives. That holds for many
        # small faults. One gross fault would pass for a peak.
        shortfall = min(roughness / 6 + misfit / 8, 1 + _MOST_DIVERGENCE * len(self.rest))
        at = at._replace(log_marginal=elbo + shortfall, misfit=misfit, roughness=roughness)
        return at._replace(elbo=elbo, grad=pulled.mean(0), hyper_grad=mean[self.hyper])

    def start(self, point: np.ndarray) -> Conditional | None:
        """A narrow Gaussian at a point of the density."""
        values, _ = self.form.read(functools.partial(self.product_at, point[None]), None)
        values = self.form.diagonal(4 * np.nan_to_num(np.abs(self.form.diagonal_of(values))) + 1)
        if (precision := self.form.factor(values)) is None:
            return None
        mean, hyper = self.totals(point), point[self.hyper]
        return Conditional(hyper, mean, values, precision, -np.inf, 0 * mean, 0 * hyper, None)

    def conditional_sd(self, at: Conditional, axis: int) -> float:
        """A first scale for a hyperparameter: roughly twice its sd if the rest stood still."""
        step = 1e-3 * (1 + abs(at.hyper[axis]))
        while step > 1e-9:
            moved = self._evaluate(at, hyper=at.hyper + step * (np.arange(len(at.hyper)) == axis))
            change = abs(moved.hyper_grad[axis] - at.hyper_grad[axis])
            if change * step < 10:
                return min(2 * np.sqrt(step / (change + 1e-30)), 0.5)
            step /= 100
        return step

    def calibrate(self, at: Conditional) -> bool:
        """Average the Hessian over as many draws as its changes call for. True if that is more."""
        if not len(self.rest):
            return False
        before = self._num_hessian_draws
        size, colours = len(self.rest), len(self.form.directions)
        wanted = 2 ** int(np.log2(np.clip(20 * at.roughness, 1, LANES)))
        # Twice as many pairs as latents keep a dense precision from overfitting its draws.
        enough = max(-(-4 * size // LANES), 4) * LANES
        self._uses_stein = self.form.hessian_pattern is not None and 2 * colours * wanted > min(
            enough, 4 * size
        )
        self._num_hessian_draws = min(wanted, 2 ** int(np.log2(max(_PRODUCTS / colours, 2))))
        self._num_draws = enough if self._uses_stein else max(LANES, 4 * self._num_hessian_draws)
        return self._num_hessian_draws > before

    def fit(self, hyper: np.ndarray, start: Conditional, max_iterations: int = 8) -> Conditional:
        """Its ELBO is -inf if nothing finite was found."""
        now = self._evaluate(start, hyper=hyper)
        for _ in range(max_iterations if len(self.rest) else 0):
            before, now = now, self._improve(now)
            is_exact = self._num_hessian_draws == 1 and now.shortfall < 1e-2
            if (
                now is before
                or is_exact
                or max(now.elbo - before.elbo, 10 * now.shortfall) < _SMALL_GAIN
            ):
                break
        return now

    def _improve(self, now: Conditional) -> Conditional:
        is_finite = np.isfinite(now.elbo)
        if self._uses_stein and is_finite:
            hessian, regression = now.stein, None
        elif is_finite and now.misfit < _EXACT:
            hessian, regression = now.values, now.regression
        else:
            noise = self._noise(self._num_hessian_draws if is_finite else 1)
            hessian, regression = self._hessian(now, noise)
        grad = now.grad if is_finite else np.zeros_like(now.mean)
        # The Hessian's draws are not the ELBO's, so a good step can seem to lose a little.
        floor = now.elbo - _SMALL_GAIN * (not self._uses_stein) - 1e-6 * abs(now.elbo)
        for rate in _RATES:
            values = now.values + rate * (hessian - now.values)
            if (precision := self.form.factor(values)) is not None:
                product = functools.partial(self.product_at, self.join(now.hyper, now.mean[None]))
                mean = now.mean + rate * self.form.newton_step(product, precision, grad)
                new = self._evaluate(
                    now, mean=mean, values=values, precision=precision, regression=regression
                )
                # Newton's steps are too short down an exponential wall, as from a log link.
                while new.elbo > floor and new.grad @ (step := new.mean - now.mean) > len(step):
                    further = self._evaluate(new, mean=new.mean + step)
                    if not further.elbo > new.elbo:
                        break
                    new = further
                if new.elbo + new.shortfall > floor and (new := self._centred(new)).elbo > floor:
                    return new
        return now

    def _centred(self, at: Conditional) -> Conditional:
        """After Newton steps on the mean alone, which a new precision has left behind.

        In a non-centred model, the least error there swamps the hyperparameters' gradient.
        """
        is_needed = len(self.hyper) and not (self._uses_stein or self.form.cut)
        for _ in range(_CENTRINGS if is_needed else 0):
            if not at.shortfall > _CENTRED:
                break
            nearer = self._evaluate(at, mean=at.mean + at.precision.solve(at.grad))
            if not (nearer.shortfall < at.shortfall and nearer.elbo > at.elbo - _SMALL_GAIN):
                break
            at = nearer
        return at

    def anneal(self, at: Conditional) -> Conditional:
        """Small steps on fresh draws, where the density is so odd that fixed ones mislead."""
        rng, size = np.random.default_rng(0), len(self.rest)
        self._uses_stein = self.form.hessian_pattern is not None
        pairs, rates = (2 * LANES, _STEIN_RATES) if self._uses_stein else (LANES // 2, _PRICE_RATES)
        safe = at
        for rate in rates:
            half = rng.standard_normal((pairs, size))
            noise = np.concatenate([half, -half])
            at = self._evaluate(at, noise)
            if not at.elbo > safe.elbo - size:
                at, rate = self._evaluate(safe, noise), rate / 10
            if not np.isfinite(at.elbo):
                continue
            hessian, regression = (
                (at.stein, None) if self._uses_stein else self._hessian(at, noise[::pairs])
            )
            for length in rate * np.array(_RATES):
                # Twice the step must be definite too, so that no variance more than doubles.
                if self.form.factor(at.values + 2 * length * (hessian - at.values)):
                    safe, values = at, at.values + length * (hessian - at.values)
                    precision = self.form.factor(values)
                    assert precision
                    mean = at.mean + length * precision.solve(at.grad)
                    at = at._replace(
                        mean=mean, values=values, precision=precision, regression=regression
                    )
                    break
        return self._evaluate(at)
