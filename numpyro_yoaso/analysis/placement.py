"""Where a latent's fitted entries lie among its new ones: by label, or else the first."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import xarray

from numpyro_yoaso.analysis.labels import dimension, storable
from numpyro_yoaso.core.compat import Message, scan_index
from numpyro_yoaso.density.description import Site
from numpyro_yoaso.density.sites import base_distribution


class Axis(NamedTuple):
    """`source` has, for each new place, the fitted one, or -1."""

    dim: str
    source: np.ndarray
    num_fitted: int
    is_labelled: bool

    @property
    def grows(self) -> bool:
        return bool((self.source < 0).any())

    @property
    def is_moved(self) -> bool:
        """Whether any place among the first means another entry than it did."""
        first = self.source[: self.num_fitted]
        return bool((first != np.arange(len(first))).any())


class Placement(NamedTuple):
    axes: tuple[Axis, ...]

    @property
    def is_old(self) -> np.ndarray:
        masks = np.ix_(*(np.arange(len(axis.source)) for axis in self.axes))
        own = (axis.source[at] >= 0 for axis, at in zip(self.axes, masks, strict=True))
        return functools.reduce(np.logical_and, own, np.array(True))

    @property
    def grows(self) -> bool:
        return any(axis.grows for axis in self.axes)

    def value(self, site: Message, fitted: jax.Array, key: jax.Array) -> jax.Array:
        """With the added entries drawn given the others. In a scan, that of the current step."""
        for i, axis in enumerate(self.axes):
            if axis.is_moved or len(axis.source) != axis.num_fitted:
                fitted = fitted.take(axis.source.clip(0), i)
        if not self.grows:
            return fitted
        base, is_old = base_distribution(site["fn"]), jnp.asarray(self.is_old)
        if (step := scan_index(site)) is not None:
            fitted, is_old = fitted[step], is_old[step]
        fresh = site["fn"](**site["kwargs"] | {"rng_key": key})
        event = self.axes[len(self.axes) - base.event_dim :]
        if any(axis.grows for axis in event):
            # A row that is new as a whole has nothing to follow.
            change = jnp.where(is_old, fitted - fresh, 0)
            fresh += _response(site["name"], base, event[-1], change)
        return jnp.where(is_old, fitted, fresh).astype(fresh.dtype)


def _response(name: str, base: dist.Distribution, axis: Axis, change: jax.Array) -> jax.Array:
    """How a draw's added entries move as the others move to their fitted values."""
    order, count = np.argsort(axis.source < 0, kind="stable"), int(np.sum(axis.source >= 0))
    if count < axis.num_fitted:
        raise ValueError(
            f"The added entries of {name!r} depend on all the fitted ones, and the labels of "
            f"{axis.dim!r} leave some of those out. Put them back."
        )
    if isinstance(base, dist.GaussianRandomWalk) and not axis.is_moved:
        return change[..., count - 1 : count]
    if not isinstance(base, dist.MultivariateNormal):
        raise ValueError(
            f"Site {name!r} is a longer {type(base).__name__}, whose added entries cannot be "
            "drawn given the fitted ones. Name it in redraw, or write it with scan."
        )
    root = base.scale_tril
    if (order != np.arange(len(order))).any():
        root = jnp.linalg.cholesky(base.covariance_matrix[..., order[:, None], order])
    root = jnp.broadcast_to(root, change.shape + change.shape[-1:])[..., :count]
    known = change[..., order[:count], None]
    noise = jax.scipy.linalg.solve_triangular(root[..., :count, :], known, lower=True)
    return (root @ noise)[..., np.argsort(order), 0]


class Matching(NamedTuple):
    """A saved fit's draws and labels, and those of a call.

    Attributes:
        labelled: The dimensions that were given labels, which may look like positions.
        dims: The call's, with a name for every axis.
    """

    posterior: xarray.Dataset
    labelled: Sequence[str]
    coords: Mapping[str, Any]
    dims: Mapping[str, Sequence[str]]

    @property
    def matched(self) -> dict[str, pd.Index]:
        """By dimension that has labels on both sides, the call's."""
        given = {dimension(dim): pd.Index(np.asarray(own)) for dim, own in self.coords.items()}
        return {
            dim: labels
            for dim, labels in given.items()
            if (old := self.posterior.indexes.get(dim)) is not None
            if dim in map(dimension, self.labelled) or not old.equals(pd.RangeIndex(len(old)))
        }

    def placement(self, site: Site) -> Placement:
        name, fitted, matched = site.name, self.posterior[storable(site.name)], self.matched
        if len(shape := fitted.shape[2:]) != len(site.shape):
            raise ValueError(
                f"Latent {name!r} was fitted with shape {shape}, and now has shape {site.shape}. "
                "Name it in redraw to draw it afresh."
            )
        axes, dims = [], self.dims.get(name, fitted.dims[2:])
        for dim, old, new in zip(map(dimension, map(str, dims)), shape, site.shape, strict=True):
            source = np.where(np.arange(new) < old, np.arange(new), -1)
            is_labelled = len(matched.get(dim, ())) == new and self.posterior.sizes.get(dim) == old
            if is_labelled:
                source = _sources(dim, self.posterior.indexes[dim], matched[dim])
            axes.append(Axis(dim, source, old, is_labelled))
        return Placement(tuple(axes))


def _sources(dim: str, old: pd.Index, new: pd.Index) -> np.ndarray:
    if old.equals(new):
        return np.arange(len(old))
    if not (old.is_unique and new.is_unique):
        raise ValueError(f"The labels of {dim!r} repeat, so they cannot be matched to the fit's.")
    found = old.get_indexer(new)
    if (unlike := new[(found < 0) & new.astype(str).isin(old.astype(str))]).size:
        raise ValueError(
            f"The label {unlike[0]!r} of {dim!r} was fitted as another type, {old.inferred_type}. "
            "Convert the labels."
        )
    return found
