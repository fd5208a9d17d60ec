"""Which latents are hyperparameters, which are groups' own scales, and which are Gaussian."""

import math
from typing import NamedTuple

import numpy as np
from numpyro.distributions import constraints

from numpyro_yoaso.core.layout import Packing
from numpyro_yoaso.density.description import Description
from numpyro_yoaso.density.structure import Structure
from numpyro_yoaso.laplace.mixtures import component_sites
from numpyro_yoaso.laplace.pattern import Pattern

# Each one costs a few Hessians at every stage of a warm-up.
MOST_HYPERPARAMETERS = 24
_SMALL_SITE = 4


class Roles(NamedTuple):
    """The sites that are not in the Gaussian.

    Attributes:
        owners: By site of group scales, the entry of it that each latent follows, or -1.
    """

    hyperparameters: list[str]
    owners: dict[str, np.ndarray]


def candidates(description: Description, structure: Structure) -> list[str]:
    """The sites that may be treated apart, the smallest first."""
    sites, components = description.of_kind("continuous"), component_sites(description).keys()
    sizes = {name: math.prod(site.free_shape) for name, site in sites.items()}
    found = []
    for name, site in sites.items():
        is_real, scales = site.is_on(constraints.real), structure.scaled[name] - components
        if components:  # A mixture's rows pin down all but the scales of other latents.
            is_apart = bool(scales) and name not in components
        else:  # Unless it scales others, a larger site is a group's own effects, as a rule.
            is_apart = sum([not is_real, bool(scales), sizes[name] <= _SMALL_SITE]) >= 2
        is_apart |= is_real and any(sizes[other] > sizes[name] for other in scales)
        if is_apart and sizes[name] and not site.is_on(constraints.circular):
            found.append(name)
    found = [name for name in found if name not in structure.walks]
    return sorted(found, key=lambda name: (sizes[name], sites[name].is_on(constraints.real)))


def surely_shared(names: list[str], packing: Packing) -> list[str]:
    """The candidates that are too small to be groups' own scales."""
    return _first_few([name for name in names if packing.sizes[name] <= _SMALL_SITE], packing)


def _first_few(names: list[str], packing: Packing) -> list[str]:
    totals = np.cumsum([packing.sizes[name] for name in names])
    return [
        name for name, total in zip(names, totals, strict=True) if total <= MOST_HYPERPARAMETERS
    ]


def assign_roles(
    description: Description, names: list[str], packing: Packing, pattern: Pattern, rest: np.ndarray
) -> Roles:
    """`pattern` is that of the positions `rest`, which hold all but the `surely_shared`."""
    shared, owners = surely_shared(names, packing), {}
    for name in (name for name in names if packing.sizes[name] > _SMALL_SITE):
        own = np.searchsorted(rest, packing.entries[name].ravel())
        if (found := _owners(pattern, own)) is not None:
            owners[name] = np.full(packing.size, -1)
            owners[name][rest] = found
        elif not description.sites[name].is_on(constraints.real):
            shared.append(name)
    return Roles(_first_few(shared, packing), owners)


def _owners(pattern: Pattern, own: np.ndarray) -> np.ndarray | None:
    """None unless these scales leave each other alone, and most of what they touch is their own."""
    links = pattern.graph[:, own].tocsr()
    counts = np.diff(links.indptr)
    is_owned = counts == 1
    is_owned[own] = False
    if pattern.is_dense[own].any() or (counts[own] > 1).any():
        return None
    if is_owned.sum() < max(len(own) / 2, 2 * np.sum(counts > 1)):
        return None
    return np.where(is_owned, links.indices[np.minimum(links.indptr[:-1], links.nnz - 1)], -1)
