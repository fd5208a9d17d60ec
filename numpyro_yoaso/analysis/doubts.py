"""Faults that no statistic of the draws can show."""

import enum
from typing import TYPE_CHECKING

import jax
import numpy as np

from numpyro_yoaso.analysis.comparison import Verdict
from numpyro_yoaso.analysis.fitted import Fitted
from numpyro_yoaso.analysis.parameters import are_at_their_best
from numpyro_yoaso.chains.masses import proportions

if TYPE_CHECKING:
    from numpyro_yoaso.analysis.posterior import Posterior


class Doubt(enum.Enum):
    """Each has what was found in some sites, and what to try."""

    UNBOUNDED = (
        "the posterior's mass reaches without end, or along many entries, far from the peak in {}",
        "Give {} a proper prior, or one that is less wide.",
    )
    MANY_MODES = (
        "there seem to be more modes than were found, which differ in {}",
        "Rule out some modes by a prior or a constraint on {}, or pass num_starts to fit.",
    )
    UNWEIGHED = (
        "the masses of the modes, which differ in {}, could not be settled",
        "Rule out all modes but one by a prior or a constraint on {}.",
    )
    RIVALS = "another mode differs in {}, and these draws do not cover it", ""
    SHELF = "{} has mass far from the peak, which these draws do not cover", ""
    MEAN_FIELD = (
        "{} is mean-field, which can miss other combinations",
        "Sum {} out in the model, or use DiscreteHMCGibbs.",
    )
    NOISE = (
        "the model draws noise of its own, so no draws of {} can be checked",
        "Make that noise a latent, with numpyro.sample.",
    )
    PARAMETERS = (
        "the fit left {} short of the best value, which no chains can mend",
        "Fit until it converges: call fit, with more steps or without an optimizer.",
    )


def where_it_diverged(found: Posterior) -> str:
    """If that was for want of a gradient or a density: in which sites, and near what values."""
    if not found.chains or found.chains.is_calm or not found.packing:
        return ""
    sampler = max(found.samplers, key=lambda each: each.num_divergent)
    assert sampler.last_divergence
    (density,), (grad,) = sampler.target.gradients(
        latents := sampler.latents([sampler.last_divergence])
    )
    values, grads = found.packing.split(latents[0]), found.packing.split(grad)
    blind = [name for name, own in grads.items() if not np.isfinite(own).all()]
    what = (
        f"the gradient in {', '.join(blind)} is not finite" if blind else "the density is too steep"
    )
    shown = sorted(blind or values, key=lambda name: values[name].size)[:4]
    near = (
        f"{n} = {np.array2string(values[n], precision=2, threshold=4, edgeitems=2)}" for n in shown
    )
    what = "the density is NaN" if np.isnan(density) else what
    return f"{what} near {', '.join(near)}, on the unconstrained scale"


def doubts_about(
    fitted: Fitted, found: Posterior, is_converged: bool | None, rng_key: jax.Array
) -> dict[str, Doubt]:
    """By site, the first that applies."""
    where, chains, description = found.survey, found.chains, fitted.traced.description
    shelves = where.shelves if where else []
    is_covered = chains and len(chains.samplers) > 1
    sites: dict[Doubt, tuple[str, ...]] = {
        Doubt.UNBOUNDED: tuple(name for each in shelves for name in each.unbounded),
        Doubt.MANY_MODES: found.rivals if where and not where.is_complete else (),
        Doubt.UNWEIGHED: found.rivals if chains and not proportions(chains.masses)[1] else (),
        Doubt.RIVALS: () if is_covered else found.rivals,
        Doubt.SHELF: () if chains else tuple(name for each in shelves for name in each.sites),
        Doubt.MEAN_FIELD: fitted.draws.mean_field,
    }
    if found.verdict == Verdict.POOR and fitted.traced.density.is_noisy:
        sites[Doubt.NOISE] = tuple(fitted.draws.tracked)
    if (names := description.names_of("param")) and found.verdict != Verdict.POOR:
        is_best = (
            are_at_their_best(fitted, found, rng_key) if is_converged is None else is_converged
        )
        sites[Doubt.PARAMETERS] = () if is_best else tuple(names)
    return {name: doubt for doubt, names in reversed(sites.items()) for name in names}
