"""All the other latents at given hyperparameters, with any groups' own scales summed out.

A scale in the Gaussian would come out far too narrow, as its group could not follow it. But it
touches that group alone. So two Gaussians, with every such scale an sd above or below its mean,
measure all their marginal densities at once.
"""

from typing import NamedTuple

import numpy as np

from numpyro_yoaso.laplace.conditional import Conditional, Conditionals
from numpyro_yoaso.laplace.precision import Precision

_FIRST_SD, _WIDEST_SD, _LONGEST_STEP = 0.2, 1.5, 1.0  # on the unconstrained scale
_SETTLED = 0.05, 0.003  # nats, and more for each scale
ITERATIONS = 8


class Slice(NamedTuple):
    """`sides` has one Gaussian, or two if there are group scales."""

    hyper: np.ndarray
    sides: tuple[Conditional, ...]
    scale_mean: np.ndarray
    scale_sd: np.ndarray

    def _mean_of(self, field: str) -> np.ndarray:
        return np.mean([getattr(side, field) for side in self.sides], 0)

    @property
    def elbo(self) -> float:
        return float(self._mean_of("elbo") + np.log(self.scale_sd).sum())

    @property
    def log_marginal(self) -> float:
        return float(self._mean_of("log_marginal") + np.log(self.scale_sd).sum())

    @property
    def hyper_grad(self) -> np.ndarray:
        return self._mean_of("hyper_grad")[: len(self.hyper)]

    @property
    def mean(self) -> np.ndarray:
        return self._mean_of("mean")


class Slices:
    """The given entries of `inner` are the hyperparameters, then `num_scales` group scales.

    Attributes:
        signs: Which way each group scale moves on the first side. They vary, so that a level
            which the scales share stays where it is.
    """

    def __init__(self, inner: Conditionals, num_scales: int) -> None:
        self.inner, self.coordinates = inner, inner.coordinates
        self.num_hyper = len(inner.coordinates.given) - num_scales
        self.signs = np.random.default_rng(0).permutation((-1.0) ** np.arange(num_scales))

    def start(self, point: np.ndarray, sds: np.ndarray, iterations: int) -> Slice:
        """From a point of the density, and a guess at its sds."""
        coordinates, given = self.coordinates, point[self.coordinates.given]
        if coordinates.gradients.lanes == 1:  # Draws then cost their full number in gradients.
            point = coordinates.approach(point, sds)
        spread = Precision.diagonal(self.inner.form, sds[coordinates.rest])
        first = self.inner.fit(given, coordinates.totals(point), spread, iterations)
        hyper, scales = np.split(given, [self.num_hyper])
        at = Slice(
            hyper, (first,) * (1 + bool(len(scales))), scales, np.full(len(scales), _FIRST_SD)
        )
        return self.fit(hyper, at, iterations) if len(scales) else at

    def given(self, hyper: np.ndarray, scales: np.ndarray, start: Conditional) -> Conditional:
        return self.inner.fit(np.append(hyper, scales), start.mean, start.precision, ITERATIONS)

    def fit(self, hyper: np.ndarray, start: Slice, iterations: int = ITERATIONS) -> Slice:
        if not len(self.signs):
            _, mean, precision, *_ = start.sides[0]
            return start._replace(
                hyper=hyper, sides=(self.inner.fit(hyper, mean, precision, iterations),)
            )
        at, mean, sd = start, start.scale_mean, start.scale_sd
        for _ in range(iterations):
            moves = zip((1, -1), at.sides, strict=True)
            sides = tuple(
                self.given(hyper, mean + way * self.signs * sd, side) for way, side in moves
            )
            at = Slice(hyper, sides, mean, sd)
            if not np.isfinite(at.elbo):
                break
            there, back = (side.hyper_grad[len(hyper) :] for side in sides)
            # As a share of the precision so far, and bounded, since it is a secant.
            change = np.clip((back - there) * self.signs * sd / 2, 0.25, 100)
            new_sd = np.minimum(sd / np.sqrt(change), _WIDEST_SD)
            step = np.clip((there + back) / 2 * sd**2 / change, -_LONGEST_STEP, _LONGEST_STEP)
            if np.sum((step / new_sd) ** 2 / 2 + np.log(new_sd / sd) ** 2) < np.dot(
                _SETTLED, [1, len(sd)]
            ):
                break
            mean, sd = mean + step, new_sd
        return at

    def for_profiles(self, at: Slice) -> Slices:
        """Group scales are fitted and traced by their gradients, and so need those too."""
        if len(self.signs):
            return self
        return Slices(self.inner.for_profiles(at.sides[0], 6 * max(len(at.hyper), 1)), 0)

    def centre(self, at: Slice) -> Conditional:
        """The Gaussian with the group scales at their mean."""
        return self.given(at.hyper, at.scale_mean, at.sides[0]) if len(self.signs) else at.sides[0]

    def point(self, at: Slice) -> np.ndarray:
        return self.coordinates.join(np.append(at.hyper, at.scale_mean), at.mean[None])[0]

    def sds(self, at: Slice, count: int = 32) -> np.ndarray:
        """Roughly, of each entry of `point`; 0 for the hyperparameters."""
        coordinates = self.coordinates
        sds = coordinates.join(0.0, at.sides[0].precision.colour(self.inner.noise(count))).std(0)
        sds[coordinates.given[self.num_hyper :]] = at.scale_sd
        return sds
