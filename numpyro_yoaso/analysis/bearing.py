"""Fresh latents are drawn from their own distributions, so nothing else may bear on them."""

import warnings
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.analysis.prediction_plan import Prediction
from numpyro_yoaso.core.staging import Compiler, Staged, stage
from numpyro_yoaso.density.density import Arrays
from numpyro_yoaso.density.sites import log_prob

_TRIALS = 16


def check_what_bears(call: Compiler, plan: Prediction, stored: Arrays) -> None:
    """`stored` is one draw. Outcomes that are all given are scored, and bear on nothing."""
    fates, description = plan.fates, plan.traced.description
    causes, sites = plan.traced.density.causes("log_prob"), description.sites
    for name in fates.kept:
        if parents := sorted(causes[name] & {*fates.redrawn}):
            raise ValueError(
                f"Latent {name!r} keeps its fitted draws, but depends on {parents}, which is "
                f"redrawn. Name {name!r} in redraw too."
            )
    grown = {name for name, own in fates.kept.items() if own.grows}
    predicted = [name for name in fates.outcomes if name in description.latents]
    # The density of a longer walk or process cannot be told apart into old and new entries.
    others = description.samples.keys() - {n for n in grown if sites[n].event_dim}
    fresh = {
        name: sorted(causes[name] & {*fates.redrawn, *grown} - {name})
        for name in sites
        if name in others - {*predicted, *fates.redrawn}
    }
    # Beside rows of data, an observed number is a soft constraint.
    has_rows = any(sites[name].broadcast_shape for name in fates.outcomes)
    data = [own for n, own in plan.terms.items() if sites[n].broadcast_shape or not has_rows]
    is_scored = not predicted and sum(any(fresh[term] for term in own) for own in data) < 2
    terms = {term for own in data for term in own}
    suspects = [name for name, own in fresh.items() if own and not (is_scored and name in terms)]
    for name in _moved(call, plan, stored, suspects):
        what = f"the fresh entries of {fresh[name]}"
        if name not in terms:
            raise ValueError(
                f"Site {name!r} bears on {what}, but predict draws those from their own "
                "distribution alone. Write it as their distribution, or fit with those entries in "
                "place. If it is a factor of new outcomes, say so in factors."
            )
        if predicted:
            raise ValueError(
                f"The data in {name!r} tell of {what}, but predict draws those from their prior. "
                f"Fit these rows too, with {predicted} masked."
            )
        warnings.warn(
            f"Several outcomes share {what}. {name!r} is predicted and scored without the others' "
            "values, and only the sum of their log densities is the joint one.",
            stacklevel=3,
        )


def _moved(call: Compiler, plan: Prediction, stored: Arrays, names: Collection[str]) -> list[str]:
    """The sites whose log density really changes with those entries, and not just with old ones."""
    is_old = {name: own.is_old for name, own in plan.fates.kept.items() if own.grows}

    def changes(seeds: jax.Array, stored: Arrays) -> Arrays:
        def densities(own: jax.Array) -> Arrays:
            trace = plan.trace(own, stored)
            return {n: jnp.where(is_old.get(n, True), log_prob(trace[n]), 0) for n in names}

        found = jax.lax.map(densities, seeds).items()
        return {n: ~jnp.isclose(own, own[0], atol=1e-5, equal_nan=True).all() for n, own in found}

    if not names:
        return []
    seeds = np.arange(4 * _TRIALS, dtype=np.uint32).reshape(-1, 2, 2)
    found = call(Staged.__call__, stage(changes, seeds, stored), seeds, stored, work=0)
    return [name for name in names if found[name]]
