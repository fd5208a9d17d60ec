"""A transport map from a density's curvature, after INLA (Rue, Martino and Chopin, 2009).

Newton's method finds the mode of the hyperparameters' marginal density. That is then traced along
each axis, and the Gaussians met on the way are interpolated.
"""

from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline, make_interp_spline
from scipy.linalg import solve_triangular
from scipy.optimize import lsq_linear
from scipy.special import ndtr, softmax

from numpyro_yoaso.laplace.conditional import Conditional, Conditionals, mirrored_noise
from numpyro_yoaso.laplace.transport import KNOTS, Transport, warp_basis

_NEWTON_ITERATIONS, _FIRST_ITERATIONS = 30, 12
_VALLEY, _UNSETTLED, _UNSETTLED_A_LATENT = 2.0, 0.3, 0.001  # nats
_LONGEST_STEP = 2.0  # on the unconstrained scale, where it is a factor of 7 for a scale
_PROFILE_END, _PROFILE_POINTS = 3.2, 9  # in normal standard deviations; on each side


class NotNested(Exception):
    """Given the hyperparameters, the other latents are far from Gaussian."""


class Mode(NamedTuple):
    """`axes` is the Cholesky factor of the hyperparameters' covariance."""

    at: Conditional
    axes: np.ndarray

    @property
    def log_mass(self) -> float:
        return self.at.elbo + np.log(self.axes.diagonal()).sum()

    def is_near(self, hyper: np.ndarray) -> bool:
        return np.abs(np.linalg.solve(self.axes, hyper - self.at.hyper)).max(initial=0) < 3

    def holds(self, other: Conditional, inner: Conditionals) -> bool:
        """Whether `other` leads here: no valley lies on the straight way, and it ends at this."""
        floor, start = min(other.elbo, self.at.elbo) - _VALLEY, other.hyper
        shares = (1.0,) if self.is_near(start) else (0.25, 0.5, 0.75, 1.0)
        for share in shares if len(start) else ():
            other = inner.fit(start + share * (self.at.hyper - start), other)
            if share < 1 and other.elbo < floor:
                return False
        return not self.differs_from(other, inner).any()

    def differs_from(self, other: Conditional, inner: Conditionals) -> np.ndarray:
        """Which of the other latents are far apart."""
        sds = self.sds(inner) + self._replace(at=other).sds(inner)
        return np.abs(other.mean - self.at.mean) > 2 * sds

    def sds(self, inner: Conditionals) -> np.ndarray:
        """Roughly, of the other latents given the hyperparameters."""
        return self.at.precision.colour(mirrored_noise(64, len(inner.rest))).std(0)


def find_mode(inner: Conditionals, point: np.ndarray, known: list[Mode]) -> Mode | None:
    """The mode that `point` leads to, which may be a `known` one. None if it is not finite."""
    if (at := inner.start(point)) is None:
        return None
    # Far from the mode one cheap Hessian will do.
    inner.reset()
    at = _settle(inner, at, 3, len(inner.rest))
    inner.calibrate(at)
    roughness = at.roughness
    near = _UNSETTLED + _UNSETTLED_A_LATENT * len(inner.rest)
    at = _settle(inner, at, _FIRST_ITERATIONS, near)
    if not np.isfinite(at.elbo):
        return None
    if at.shortfall > near and not len(inner.hyper):
        return Mode(inner.anneal(at), np.zeros((0, 0)))
    # A joint Gaussian would let a large hierarchy's scales collapse, so only a small one gives up.
    if at.shortfall > near and inner.form.hessian_pattern is not None:
        raise NotNested
    size = len(inner.hyper)
    axes = np.diag([inner.conditional_sd(at, axis) for axis in range(size)])
    for _ in range(_NEWTON_ITERATIONS):
        if same := [mode for mode in known if mode.is_near(at.hyper) and mode.holds(at, inner)]:
            return same[0]
        if not size:
            break
        # The first Gaussian may have been too narrow to show how rough the density is.
        if at.roughness > 2 * roughness and inner.calibrate(at):
            at, roughness = inner.fit(at.hyper, at), at.roughness
        axes = _curvature_axes(inner, at, np.nan_to_num(axes, nan=0.5))
        at, gain = _line_search(inner, at, axes @ (axes.T @ at.hyper_grad))
        if gain < 0.3:
            break
    inner.calibrate(at)
    return Mode(inner.fit(at.hyper, at, _FIRST_ITERATIONS), axes)


def _settle(inner: Conditionals, at: Conditional, iterations: int, near: float) -> Conditional:
    """Fit at the same hyperparameters until the mean is `near` its best, or stops nearing it."""
    before = np.inf
    while True:
        at = inner.fit(at.hyper, at, iterations)
        if not near < at.shortfall < before / 4:
            return at
        before = at.shortfall


def _curvature_axes(inner: Conditionals, at: Conditional, axes: np.ndarray) -> np.ndarray:
    """New axes, from the change in the gradient along the old ones."""
    lengths = np.abs(axes / (1 + np.abs(at.hyper)[:, None] / 10)).max(0)
    steps = axes / np.maximum(lengths / 0.5, 1)
    moved = [inner.fit(at.hyper + step, at, 4) for step in steps.T]
    changes = np.array([at.hyper_grad - other.hyper_grad for other in moved]) @ steps
    is_finite = np.isfinite([other.elbo for other in moved])
    changes = np.where(is_finite & is_finite[:, None], changes, 16 * np.eye(len(steps)))
    # Far from the mode the curvature may have any sign, or none.
    values, vectors = np.linalg.eigh((changes + changes.T) / 2)
    # The asymmetry shows how far off the differences are. A curvature below that is unknown.
    errors = np.linalg.norm((changes - changes.T) @ vectors, axis=0) / 2
    root = steps @ vectors / np.sqrt(np.clip(np.hypot(values, errors), 0.02, 1e8))
    lower = np.linalg.qr(root.T).R.T
    return lower * np.sign(lower.diagonal())


def _line_search(inner: Conditionals, at: Conditional, step: np.ndarray) -> tuple:
    """A better point along `step`, and the gain."""
    if at.hyper_grad @ step < 0.05:
        return at, 0.0
    step = step / max(np.abs(step / (_LONGEST_STEP + np.abs(at.hyper) / 2)).max(), 1)
    for length in 1, 0.3, 0.1:
        best = inner.fit(at.hyper + length * step, at)
        if best.elbo > at.elbo:
            break
    else:
        return at, 0.0
    # Newton's steps are too short on an exponential wall, as for a scale that starts too small.
    while length >= 1 and best.hyper_grad @ step > max(0.2 * at.hyper_grad @ step, 1):
        further = inner.fit(best.hyper + length * step, best)
        if not further.elbo > best.elbo:
            break
        best = further
        length *= 2 if np.abs(length * step).max() < _LONGEST_STEP / 2 else 1
    return best, best.elbo - at.elbo


def _profile(inner: Conditionals, mode: Mode, axis: int) -> dict[float, Conditional]:
    """Gaussians along an axis, by distance, out to where the density has fallen off."""
    found, centre, sd = {0.0: mode.at}, mode.at, np.abs(mode.axes[:, axis]).max()
    # Little changes across a narrow posterior, so fewer points will do.
    pace = 1.8 if sd < 0.1 else 1.2
    for sign in -1, 1:
        place, depth, last = 0.0, 0.0, centre
        stride = min(pace, 1 / sd)
        for _ in range(_PROFILE_POINTS):
            new = inner.fit(centre.hyper + sign * (place + stride) * mode.axes[:, axis], last)
            peak = max(each.log_marginal for each in found.values())
            deeper = np.sqrt(2 * max(peak - new.log_marginal, 0))
            if deeper > depth + 2.5 * pace:
                stride /= 2
                continue
            place, last = place + stride, new
            found[sign * place] = new
            if deeper > _PROFILE_END:
                break
            stride *= np.clip(pace / max(deeper - depth, 1e-3), 0.5, 2)
            depth = deeper
    return dict(sorted(found.items()))


def _warp(places: np.ndarray, log_densities: np.ndarray) -> tuple[float, np.ndarray]:
    """The median, and the slopes of the curve that takes normal quantiles to this density's."""
    if len(places) < 3:
        return 0.0, np.full(len(KNOTS), 0.1)
    grid = np.linspace(places[0], places[-1], 512)
    # A spline can swing past its points, far down a steep side.
    heights = CubicSpline(places, log_densities)(grid)
    straight = np.interp(grid, places, log_densities)
    density = np.exp(np.clip(heights, straight - 1, straight + 1) - log_densities.max())
    mass = np.cumsum(density) - density / 2
    noise = np.linspace(-2.6, 2.6, 27)
    quantiles = np.interp(ndtr(noise), mass / density.sum(), grid)
    median, least = quantiles[len(noise) // 2], np.diff(quantiles).min() / 0.2
    ramps, smoothness = warp_basis(noise[:, None])[1], 0.1 * np.diff(np.eye(len(KNOTS)), 2, 0)
    target = np.append(quantiles - median, np.zeros(len(smoothness)))
    return median, lsq_linear(np.vstack([ramps, smoothness]), target, (least / 2, np.inf)).x


def _fields(at: Conditional, centre: np.ndarray) -> np.ndarray:
    """A Gaussian in the form of a `Transport`: offsets and weights, then the other fields."""
    factor, squeezes = at.precision
    order, shift = factor.elimination.order, at.mean - centre
    return np.concatenate(
        [
            factor.lower.T @ shift[order],
            factor.weights,
            -np.log(factor.pivots) / 2,
            *([*s.response[order], np.log(s.share), s.vector @ shift] for s in squeezes),
        ]
    )


def build_transport(inner: Conditionals, mode: Mode) -> tuple[Transport, np.ndarray, np.ndarray]:
    """The map, the latents' mean, and how far they move for an sd along each axis."""
    elimination, centre, size = inner.form.elimination, mode.at.mean, len(inner.rest)
    profiles = [_profile(inner, mode, axis) for axis in range(len(inner.hyper))]
    base = _fields(mode.at, centre)
    tables = [np.array([_fields(at, centre) for at in each.values()]) for each in profiles]

    # In a funnel, errors must shrink with the latent's scale. So its offset and weights are
    # measured from their values where that scale is least, in units of the scale.
    owner = np.concatenate([np.arange(size), elimination.earlier])
    scaled, log_scales = slice(len(owner)), slice(len(owner), len(owner) + size)
    anchors, least = base[scaled].copy(), base[log_scales].copy()
    for row in (row for table in tables for row in table):
        anchors = np.where((row[log_scales] < least)[owner], row[scaled], anchors)
        least = np.minimum(least, row[log_scales])
    for table in (base[None], *tables):
        table[:, scaled] = (table[:, scaled] - anchors) * np.exp(-table[:, log_scales])[:, owner]

    hyper, slopes, changes, sweeps = mode.at.hyper.copy(), [], [], []
    middle, peak = base.copy(), inner.join(hyper, centre[None])[0]
    mean, weights = peak.copy(), softmax(-(KNOTS**2) / 2)
    for axis, (profile, table) in enumerate(zip(profiles, tables, strict=True)):
        places = np.array([*profile])
        median, slope = _warp(places, np.array([at.log_marginal for at in profile.values()]))
        knots = np.clip(median + warp_basis(KNOTS[:, None])[1] @ slope, places[0], places[-1])
        mix = make_interp_spline(places, np.eye(len(places)), min(3, len(places) - 1))(knots)
        at_knots, is_middle = mix @ table, KNOTS == 0
        points = mix @ np.array([inner.join(at.hyper, at.mean[None])[0] for at in profile.values()])
        middle += at_knots[is_middle][0] - base
        hyper += median * mode.axes[:, axis]
        mean += weights @ points - peak
        slopes.append(slope)
        changes.append(at_knots[~is_middle] - at_knots[is_middle])
        sweeps.append((points[KNOTS == 1] - points[KNOTS == -1])[0] / 2)

    stages, order = elimination.stages, elimination.order
    mixing = np.zeros((0, 0))
    if not len(hyper) and isinstance(lower := mode.at.precision.factor.lower, np.ndarray):
        stages, mixing = stages[:0], solve_triangular(lower.T, np.eye(size))
    # Padding reads a column of zeros, and adds to a row past the end.
    columns = np.r_[:size, np.where(stages < 0, -1, size + stages).ravel(), len(owner) : len(base)]
    position = np.append(np.argsort(order), size)
    transport = Transport(
        order=np.concatenate([inner.hyper, inner.rest[order]]),
        centre=np.concatenate([hyper, centre[order]]),
        axes=mode.axes,
        slopes=np.reshape(slopes, (len(hyper), len(KNOTS))),
        anchors=np.append(anchors, 0)[columns[: size + stages.size]],
        fields=np.pad(np.vstack([middle, *changes]), ((0, 0), (0, 1))).T[columns],
        rows=np.append(elimination.earlier, size)[stages],
        columns=np.append(elimination.later, size)[stages],
        mixing=mixing,
        constraints=np.reshape(
            [c.vector[order] for c in inner.form.constraints], (len(inner.form.constraints), size)
        ),
        previous=position[inner.previous[order]] if (inner.previous >= 0).any() else np.zeros(0),
    )
    return transport, mean, np.reshape(sweeps, (len(hyper), inner.probe.size))
