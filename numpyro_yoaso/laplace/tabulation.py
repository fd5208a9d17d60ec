"""A transport map from a mode, after INLA (Rue, Martino and Chopin, 2009).

The Gaussians that are met along each axis are written as autoregressions, and interpolated.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from numpyro_yoaso.laplace.cholesky import in_stages
from numpyro_yoaso.laplace.conditional import Conditional
from numpyro_yoaso.laplace.curves import KNOTS, warp
from numpyro_yoaso.laplace.fields import Autoregression, Whitened
from numpyro_yoaso.laplace.modes import Mode
from numpyro_yoaso.laplace.profile import Profile, trace_profile
from numpyro_yoaso.laplace.slices import Slice, Slices
from numpyro_yoaso.laplace.transport import Transport, padded

_MIDDLE = KNOTS == 0
# The nats that constant weights may lose: in any case, and at the most, up to this many fields.
_NEGLIGIBLE, _MOST_LOSS, _MOST_FIELDS = 0.03, 2.0, 2**23
_A_MAP, _A_WEIGHT = 40_000, 8  # nanoseconds for a draw and its gradient


class Tabulated(NamedTuple):
    """The map, the latents' mean, and how far they move for an sd along each axis."""

    transport: Transport
    mean: np.ndarray
    sweeps: np.ndarray


def _cheapest_form(
    slices: Slices, centre: Conditional, profiles: list[Profile[Conditional]]
) -> Autoregression | Whitened:
    """Weights that vary can cost far more than the model. They stay if they pay for that."""
    fixed, noise = Autoregression(centre, varies=False), slices.inner.noise(4)[::2]
    shares = [softmax(profile.heights.mean(0)) for profile in profiles]
    others = [
        pair
        for own, p in zip(shares, profiles, strict=True)
        for pair in zip(own, p.fits, strict=True)
    ]
    most = _MOST_FIELDS // (len(KNOTS) - 1) // max(len(profiles), 1)
    # Chains slow down with about the root of the loss, and little if the guide misses by more.
    saving = _A_WEIGHT * len(fixed.rows) / (slices.coordinates.gradients.cost + _A_MAP)
    room = min(_NEGLIGIBLE + min(saving, 1) * centre.divergence / 4, _MOST_LOSS)
    if others and saving > 0.5 and not (centre.precision.form.num_sparse or len(slices.signs)):
        return Whitened(centre, others, min(room, 0.2), most)
    room = min(room + (saving / 3) ** 2, _MOST_LOSS)
    losses = itertools.accumulate(share * fixed.loss(at, noise) for share, at in others)
    is_steady = len(fixed.rows) > most or all(loss < room for loss in losses)
    return fixed if is_steady else Autoregression(centre, varies=True)


def _along_an_axis(slices: Slices, at: Slice, axis: np.ndarray) -> Profile[Slice]:
    def visit(place: np.ndarray, _: np.ndarray, last: Slice) -> tuple[Slice, np.ndarray]:
        new = slices.fit(at.hyper + place * axis, last)
        return new, np.array([new.log_marginal - last.log_marginal])

    return trace_profile(at, visit, np.abs(axis).max(keepdims=True))


def _along_scales(
    slices: Slices, at: Slice, centre: Conditional, own: slice
) -> Profile[Conditional]:
    """Each scale's density is the integral of its gradient, as the others leave it alone."""
    sds, entries = at.scale_sd[own], np.arange(len(at.scale_sd))[own]

    def visit(
        place: np.ndarray, before: np.ndarray, last: Conditional
    ) -> tuple[Conditional, np.ndarray]:
        scales = at.scale_mean.copy()
        scales[own] += place * sds
        new = slices.given(at.hyper, scales, last)
        slopes = (new.hyper_grad + last.hyper_grad)[len(at.hyper) + entries] / 2
        return new, slopes * (place - before) * sds + 0 * new.elbo

    return trace_profile(centre, visit, sds * slices.signs[own])


def tabulate(
    slices: Slices, mode: Mode, num_parameters: int, owners: list[tuple[int, np.ndarray]]
) -> Tabulated:
    """`owners` has, for each site of group scales, its size and each latent's entry in it."""
    slices = slices.for_profiles(mode.at)
    at = slices.fit(mode.at.hyper, mode.at)
    coordinates = slices.coordinates
    form = slices.inner.form
    axes, size, centre = mode.axes[:, num_parameters:], len(form.order), slices.centre(at)
    k, g = axes.shape[1], len(at.scale_sd)
    profiles = [_along_an_axis(slices, at, axis) for axis in axes.T]
    ends = np.cumsum([0, *(count for count, _ in owners)])
    by_site = [_along_scales(slices, at, centre, slice(*pair)) for pair in itertools.pairwise(ends)]
    fits = [[(each, slices.centre(each)) for each in profile.fits] for profile in profiles]
    fits += [[(at, each) for each in profile.fits] for profile in by_site]

    traces = zip([*profiles, *by_site], fits, strict=True)
    gaussians = [Profile([each for _, each in own], *trace[1:]) for trace, own in traces]
    written = _cheapest_form(slices, centre, gaussians)
    varying = written.rows[: len(written.rows) * (written.constant is None)]
    latent_of = np.r_[:size, varying, :size]  # for each field that may follow a group scale

    def row_of(each: Slice, gaussian: Conditional) -> np.ndarray:
        of_scales = each.scale_mean - at.scale_mean, np.log(each.scale_sd / at.scale_sd)
        return np.concatenate([written(gaussian), *of_scales])

    base, tables = row_of(at, centre), [np.array([row_of(*pair) for pair in own]) for own in fits]
    anchors = _anchor([base[None], *tables], latent_of[: size + len(varying)], size)

    # The hyperparameters' axes.
    hyper, middle, peak = at.hyper.copy(), base.copy(), slices.point(at)
    mean, masses = peak.copy(), softmax(-(KNOTS**2) / 2)
    slopes, changes, sweeps = np.zeros((k, len(KNOTS))), [], np.zeros((k, len(peak)))
    for axis, (profile, table) in enumerate(zip(profiles, tables, strict=False)):
        (median,), (slopes[axis],) = profile.curve()
        (mix,) = profile.weights(median + warp(KNOTS, slopes[axis])[0][None])
        at_knots, points = mix @ table, mix @ np.array([*map(slices.point, profile.fits)])
        middle += at_knots[_MIDDLE][0] - base
        changes.append(at_knots[~_MIDDLE] - at_knots[_MIDDLE])
        hyper += median * axes[:, axis]
        mean += masses @ points - peak
        sweeps[axis] = (points[KNOTS == 1] - points[KNOTS == -1])[0] / 2

    # The group scales' own.
    scales, group_slopes = at.scale_mean.copy(), np.zeros((g, len(KNOTS)))
    group_owners = np.zeros((len(owners), len(latent_of)), int)
    group_fields = np.zeros((*group_owners.shape, len(KNOTS) - 1))
    for i, (traced, table) in enumerate(zip(by_site, tables[k:], strict=True)):
        own, owner = slice(*ends[i : i + 2]), owners[i][1][coordinates.rest][latent_of]
        medians, curves = traced.curve()
        mix = traced.weights(medians[:, None] + warp(KNOTS, curves[:, None])[0])[owner]
        moved = (table - base)[:, : len(owner)] * (owner >= 0)
        at_knots = np.einsum("rkp,pr->rk", mix, moved)
        middle[: len(owner)] += at_knots[:, _MIDDLE][:, 0]
        group_fields[i] = at_knots[:, ~_MIDDLE] - at_knots[:, _MIDDLE]
        group_owners[i] = ends[i] + np.maximum(owner, 0)
        scales[own] += medians * at.scale_sd[own]
        group_slopes[own] = curves * at.scale_sd[own, None]

    stages, mixing = in_stages(written.rounds), written.mixing
    if written.constant is not None:
        anchors = np.append(anchors, written.constant)
        stages = stages if mixing is None else stages[:0]
    # Padding reads a field of zeros, and adds to a row past the end.
    weights = np.where(stages < 0, -1, size + stages).ravel()
    kept = np.r_[
        :size, weights[: weights.size * bool(len(varying))], size + len(varying) : len(base)
    ]
    of_latents = kept[: len(kept) - len(base) + len(latent_of)]
    position = np.full(len(peak) + 1, size)
    position[coordinates.rest] = np.arange(size)
    previous = coordinates.previous[coordinates.rest]
    vectors = np.zeros((len(form.constraints), size))
    for vector, constraint in zip(vectors, form.constraints, strict=True):
        vector[: form.num_sparse] = constraint.vector
    transport = Transport(
        order=np.concatenate([coordinates.given[num_parameters:], coordinates.rest]),
        centre=np.concatenate([hyper[num_parameters:], scales, centre.mean]),
        axes=axes[num_parameters:],
        slopes=slopes,
        anchors=np.append(anchors, 0)[np.r_[:size, weights]],
        fields=padded(np.vstack([middle, *changes]))[:, kept].T,
        rows=np.append(written.rows, size)[stages],
        columns=np.append(written.columns, size)[stages],
        mixing=np.zeros((0, 0)) if mixing is None else mixing,
        constraints=vectors,
        previous=position[previous] if (previous >= 0).any() else np.zeros(0, int),
        group_slopes=group_slopes,
        group_owners=padded(group_owners)[:, of_latents],
        group_fields=padded(group_fields)[:, of_latents],
    )
    return Tabulated(transport, mean, sweeps)


def _anchor(tables: list[np.ndarray], latent_of: np.ndarray, size: int) -> np.ndarray:
    """Rewrite the offsets and weights in place, and return what they are now measured from.

    In a funnel, errors must shrink with the latent's scale. So they are measured from their values
    where that scale is least, in units of the scale.
    """
    scaled, log_scales = slice(len(latent_of)), slice(len(latent_of), len(latent_of) + size)
    anchors, least = tables[0][0, scaled].copy(), tables[0][0, log_scales].copy()
    for row in (row for table in tables for row in table):
        anchors = np.where((row[log_scales] < least)[latent_of], row[scaled], anchors)
        least = np.minimum(least, row[log_scales])
    for table in tables:
        table[:, scaled] = (table[:, scaled] - anchors) * np.exp(-table[:, log_scales])[
            :, latent_of
        ]
    return anchors
