"""Which sites hold data, and which factors are a part of their rows' likelihood."""

import functools
import operator
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.density import Density, Outputs, Quantity, Traced
from numpyro_yoaso.density.description import Description

# By factor: the observed site whose rows it adds to, True for rows of its own, or False.
Factors = Mapping[str, str | bool]


class Observation(NamedTuple):
    """An observed site, or a factor that stands for rows of data.

    Attributes:
        terms: The sites that add up to its rows' log likelihood.
        value: The data. None for a factor.
        kept: Over its batch axes, which rows are not masked. None if all are kept.
    """

    terms: tuple[str, ...]
    value: np.ndarray | None
    kept: np.ndarray | None

    def unmasked(self, draws: np.ndarray) -> np.ndarray:
        """Each draw's entries that are kept; if any is not, along one flattened axis."""
        return draws if self.kept is None else draws[:, self.kept]


def likelihood_terms(
    description: Description, given: Factors, is_strict: bool
) -> dict[str, tuple[str, ...]]:
    """By observed site, or factor with rows of its own, the sites that add up to its rows."""
    factors, observed = description.of_kind("factor"), description.of_kind("observed")
    if unknown := [name for name in given if name not in factors]:
        raise ValueError(f"factors has {unknown}, but the model's factors are {[*factors]}.")
    latent_plates = [site.plates for site in description.latents.values()]
    terms: dict[str, tuple[str, ...]] = {name: (name,) for name in observed}
    unclear = []
    for name, factor in factors.items():
        plates, shape = factor.plates, factor.batch_shape
        alike = [n for n, site in observed.items() if site.batch_shape == shape]
        within = [n for n in alike if plates and observed[n].plates == plates]
        owner = given.get(name, within[0] if len(within) == 1 else None)
        if owner is None:
            # It is a penalty if it is one number, or lies with latents and no data.
            has_data = any(plates and plates <= site.plates for site in observed.values())
            is_penalty = not shape or (not has_data and plates in latent_plates and plates)
            unclear += [name] * bool(observed and not is_penalty and (plates or alike))
        elif isinstance(owner, str) and owner not in alike:
            raise ValueError(f"Factor {name!r} has shape {shape}, and no observed {owner!r} has.")
        elif owner:
            own = owner if isinstance(owner, str) else name
            terms[own] = (*terms.get(own, ()), name)
    if unclear and is_strict:
        raise ValueError(
            f"It is unclear whether the factors {unclear} are a part of the likelihood. Say "
            f"which, as in factors={{{unclear[0]!r}: ...}}: the name of the observed site whose "
            "rows it adds to, True if it has rows of its own, or False if it is a penalty."
        )
    return terms


def with_data(traced: Traced, terms: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """Observing a function of the latents, as in a soft sum-to-zero constraint, is a penalty."""
    causes = traced.density.causes("value")
    return {name: own for name, own in terms.items() if not causes.get(name)}


def read_observations(
    call: Compiler, traced: Traced, factors: Factors, is_strict: bool
) -> dict[str, Observation]:
    description, density = traced.description, traced.density
    terms = with_data(traced, likelihood_terms(description, factors, is_strict))
    observed = terms.keys() & description.of_kind("observed").keys()

    def constants(quantity: Quantity, names: set[str]) -> dict[str, np.ndarray]:
        known, causes = traced.known[quantity], density.causes(quantity)
        wanted = [name for name in causes if name in names - known.keys() and not causes[name]]
        found = (
            call(_at_zero, density.only(quantity, of=wanted), work=0)[quantity] if wanted else {}
        )
        return known | jax.device_get(found)

    values = constants("value", observed)
    masks = constants("mask", {term for own in terms.values() for term in own})
    observations = {}
    for name, own in terms.items():
        site = description.sites[name]
        # A censored row is masked in its site, and counts through a factor.
        kept = functools.reduce(operator.or_, (np.asarray(masks.get(term, True)) for term in own))
        if (kept := np.broadcast_to(kept, site.batch_shape)).any():
            value = (
                np.broadcast_to(values[name], site.broadcast_shape).copy()
                if name in observed
                else None
            )
            observations[name] = Observation(own, value, None if kept.all() else kept)
    return observations


def _at_zero(density: Density) -> Outputs:
    return density({})
