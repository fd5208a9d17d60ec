"""A fit's posterior: its draws, their statistics and a verdict. It is made once for each result."""

import dataclasses
import hashlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.infer.svi import SVIRunResult
from scipy.special import softmax
from tqdm import tqdm

from numpyro_yoaso.analysis.comparison import GOOD_ERRORS, Comparison, SiteReport, Verdict
from numpyro_yoaso.analysis.doubts import Doubt, doubts_about
from numpyro_yoaso.analysis.draws import GuideDraws
from numpyro_yoaso.analysis.fitted import Fitted
from numpyro_yoaso.analysis.importance import Weights, weigh
from numpyro_yoaso.analysis.refinement import NoChains, Refinement, joint_for_chains
from numpyro_yoaso.analysis.survey import Survey, survey
from numpyro_yoaso.analysis.vouching import compare
from numpyro_yoaso.chains.mixing import MOST_DIVERGENT
from numpyro_yoaso.chains.pooling import Chains, divergent
from numpyro_yoaso.chains.rounds import BUDGET, USUAL_GRADIENTS, Budget, glance
from numpyro_yoaso.chains.sampler import Sampler
from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.layout import Packing
from numpyro_yoaso.laplace.build import on_the_host

# Limits on KL(guide || posterior). A mean that is off by d standard deviations costs d² / 2 nats.
GOOD_KL, ROUGH_KL = 0.125, 1.0
_GLANCES = 4  # at the guide, that take as long as chains do to mix


@dataclasses.dataclass(frozen=True)
class Posterior:
    """`diagnose` and `to_arviz` are two views of it.

    Attributes:
        weights: Those of the guide's draws.
        comparisons: By continuous site, the guide's draws against better ones.
        rivals: The sites in which another mode differs.
        survey: Where the mass lies, if that was looked into.
        doubts: By site, why the draws may miss some of the mass, or what else they cannot mend.
        chains: If set, their draws are the posterior's, and lie as in `packing`.
        samplers: The lanes as far as they got, also if they only measured the guide.
        num_gradients: Theirs, with all the tuning.
        no_chains: Why none can run or did, if they might have been expected.
        seconds_needed: Roughly, for chains that the budget cut short or left out. Otherwise 0.
    """

    verdict: Verdict
    weights: Weights
    sites: dict[str, SiteReport]
    comparisons: dict[str, Comparison]
    rivals: tuple[str, ...]
    survey: Survey | None = None
    doubts: dict[str, Doubt] = dataclasses.field(default_factory=dict)
    chains: Chains | None = None
    packing: Packing | None = None
    samplers: tuple[Sampler, ...] = ()
    num_gradients: int = 0
    no_chains: str = ""
    seconds_needed: float = 0.0

    def but(self, **changes: Any) -> Posterior:
        return dataclasses.replace(self, **changes)


class Request(NamedTuple):
    """The options of `diagnose`, and what the fit found."""

    rng_key: jax.Array
    rivals: tuple[str, ...]
    is_converged: bool | None
    refine: bool | None
    num_samples: int | None
    max_seconds: float | None

    @classmethod
    def of(
        cls,
        result: SVIRunResult,
        rng_key: jax.Array,
        refine: bool | None,
        num_samples: int | None,
        max_seconds: float | None,
    ) -> Request:
        # The state keeps the rivals, so they are known without the rest of a result.
        frame, converged = getattr(result.state, "frame", None), getattr(result, "converged", None)
        rivals = frame.rivals.names if frame else ()
        return cls(rng_key, rivals, converged, refine, num_samples, max_seconds)


def assess(fitted: Fitted, request: Request, deadline: float | None, bar: tqdm) -> Posterior:
    """Weigh the guide's draws, and correct them if that is wanted, needed and affordable.

    Without `max_seconds`, which end at `deadline`, neither the clock nor earlier calls matter.
    """
    rng_key, *options, _ = request
    if not isinstance(request.refine, bool | None):
        raise ValueError(f"refine must be True, False or None, not {request.refine!r}.")
    key, seconds = (
        (_digest(fitted.draws.identity), *words_of(rng_key), *options),
        request.max_seconds or 0,
    )
    if key not in (memo := fitted.call.memo):
        memo.clear()
    # That of the default, under 0, and that of the most seconds so far.
    known: dict[float, Posterior] = memo.setdefault(key, {})
    earlier = known[max(known)] if seconds and known else None
    if earlier and (seconds <= max(known) or not earlier.seconds_needed):
        return earlier
    if seconds not in known:
        with on_the_host():
            known[seconds] = _assess(fitted, request, Budget(bar, BUDGET, deadline), earlier)
        for shorter in [each for each in known if 0 < each < seconds]:
            del known[shorter]
    return known[seconds]


def _assess(
    fitted: Fitted, request: Request, budget: Budget, earlier: Posterior | None
) -> Posterior:
    refinement, reason = None, ""
    try:
        if request.refine or (request.refine is None and fitted.wants_chains):
            refinement = Refinement.of(fitted)
        else:
            joint_for_chains(fitted)  # The advice must not name chains that cannot run.
    except NoChains as error:
        if request.refine:
            raise ValueError(f"These draws cannot be refined: {error}.") from None
        reason = str(error)
    budget.bar.set_description_str("weighing the guide's draws")
    given = fitted.draws, request.rng_key, request.num_samples, refinement is not None
    found = _weighed(fitted.draws, earlier.weights if earlier else weigh(*given), request.rivals)
    found = found.but(no_chains=reason * (found.verdict != Verdict.GOOD))
    if earlier and earlier.survey and earlier.survey.is_complete:
        found = found.but(survey=earlier.survey, samplers=earlier.samplers)
        budget.num_gradients = earlier.num_gradients
    # Even weights prove nothing of where the guide never draws.
    if not reason and (refinement or found.verdict != Verdict.POOR):
        found = _explored(
            found, refinement or Refinement.of(fitted), request, budget, bool(refinement)
        )
    found = found.but(num_gradients=budget.num_gradients)
    return _with_doubts(
        found, doubts_about(fitted, found, request.is_converged, request.rng_key), fitted
    )


def _explored(
    found: Posterior, refinement: Refinement, request: Request, budget: Budget, may_refine: bool
) -> Posterior:
    usual = USUAL_GRADIENTS * refinement.gradients.cost
    if usual > _GLANCES * budget.work and not (
        request.refine or budget.deadline or refinement.has_own_map
    ):
        return _too_costly(found, usual) if found.verdict != Verdict.GOOD else found
    budget.bar.set_description_str("looking beyond the peak")
    where = found.survey or survey(refinement, request.rng_key, budget.deadline)
    found = found.but(survey=where, rivals=tuple(dict.fromkeys(found.rivals + where.rivals)))
    is_clear = found.verdict == Verdict.GOOD and where.is_simple and not request.refine
    if is_clear or not may_refine or any(shelves.unbounded for shelves in where.shelves):
        return found
    return _refined(found, refinement, request, budget)


def _too_costly(found: Posterior, work: float) -> Posterior:
    seconds = work / 1e9
    return found.but(
        no_chains=f"they would take about {seconds:,.0f} seconds", seconds_needed=seconds
    )


def _weighed(draws: GuideDraws, weights: Weights, rivals: tuple[str, ...]) -> Posterior:
    sites, comparisons = dict.fromkeys(weights.free, SiteReport(Verdict.POOR)), {}
    verdict = Verdict.POOR
    if weights.khat < weights.threshold and weights.kl < ROUGH_KL:
        shares = softmax(np.nan_to_num(weights.log_weights, nan=-np.inf))
        comparisons = {
            name: draws.comparison(name, free, free, shares) for name, free in weights.free.items()
        }
        sites = {name: each.report(1 / np.sum(shares**2)) for name, each in comparisons.items()}
        is_close = weights.kl < GOOD_KL and all(s.is_within(GOOD_ERRORS) for s in sites.values())
        verdict = Verdict.GOOD if is_close else Verdict.ROUGH
    return Posterior(verdict, weights, sites, comparisons, rivals)


def _refined(
    found: Posterior, refinement: Refinement, request: Request, budget: Budget
) -> Posterior:
    where = found.survey
    assert where
    usual = USUAL_GRADIENTS * refinement.gradients.cost * len(where.targets)
    is_affordable = usual <= budget.work or request.refine or budget.deadline
    budget.bar.set_description_str("chains")
    rounds, budget.work = refinement.rounds(budget), max(budget.work, 3 * usual)
    if not found.samplers:
        if not (samplers := where.samplers(request.rng_key)):
            return found.but(no_chains="none of the map's draws has a finite density")
        found = found.but(samplers=samplers)
        if usual > BUDGET / _GLANCES and where.is_simple and not request.refine:
            glance(samplers[0], budget)
            if min(samplers[0].counts) > 1 and divergent(samplers) <= MOST_DIVERGENT:
                sites, comparisons = compare(
                    refinement, samplers[0], found.weights.free, request.rng_key
                )
                verdict = Verdict.worst(site.verdict for site in sites.values())
                found = found.but(verdict=verdict, sites=sites, comparisons=comparisons)
                if verdict == Verdict.ROUGH:
                    return found
        if not is_affordable:
            return _too_costly(found, usual)
    chains = rounds(found.samplers)
    needed = 0 if chains.have_mixed else max(chains.work_left, usual) / 1e9
    found = found.but(samplers=chains.samplers, seconds_needed=needed)
    if chains.draws is None:
        reason = "the time ran out before they were tuned"
        return found.but(no_chains=reason, seconds_needed=usual / 1e9)
    return _corrected(found.but(chains=chains, packing=refinement.packing), chains, refinement)


def _corrected(found: Posterior, chains: Chains, refinement: Refinement) -> Posterior:
    assert chains.draws
    sites, comparisons, tracked = {}, {}, refinement.fitted.draws.tracked
    for name, mixing in chains.mixing.items():
        site = SiteReport(Verdict.CORRECTED)
        if (free := found.weights.free.get(name)) is not None:
            at = refinement.packing.entries[name].ravel()[tracked[name]]
            better = chains.draws.latents[..., at].reshape(-1, len(at)).astype(float)
            comparisons[name] = refinement.fitted.draws.comparison(name, free, better)
            site = comparisons[name].report(min(mixing.ess, len(better)))
        elif mixing.suffices:  # A deterministic site is shown only if it failed.
            continue
        verdict = Verdict.GOOD if site.verdict == Verdict.GOOD else Verdict.CORRECTED
        verdict = verdict if mixing.suffices and chains.is_calm else Verdict.POOR
        sites[name] = dataclasses.replace(
            site, verdict=verdict, ess=mixing.ess, rhat=mixing.rhat, has_mixed=mixing.suffices
        )
    verdict = Verdict.worst([Verdict.CORRECTED, *(site.verdict for site in sites.values())])
    return found.but(verdict=verdict, sites=sites, comparisons=comparisons)


def _with_doubts(found: Posterior, doubts: dict[str, Doubt], fitted: Fitted) -> Posterior:
    """And with the discrete sites."""
    # One that is drawn exactly is as good as those that it is drawn given.
    exact = Verdict.worst([Verdict.GOOD, *(site.verdict for site in found.sites.values())])
    sites = found.sites | {
        name: SiteReport(found.verdict if name in fitted.draws.approximated else exact)
        for name in fitted.traced.description.of_kind("discrete")
    }
    for name in doubts:
        sites[name] = dataclasses.replace(sites.get(name, SiteReport(exact)), verdict=Verdict.POOR)
    return found.but(sites=sites, doubts=doubts, verdict=Verdict.POOR if doubts else found.verdict)


def _digest(tree: object) -> Hashable:
    """Equal for the same computation on the same data and parameters."""
    leaves, structure = jax.tree.flatten(tree)
    digest = hashlib.sha256()
    for leaf in leaves:
        if isinstance(leaf, jax.Array):
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            shards = [
                s.data for s in (jax.random.key_data(leaf) if is_key else leaf).addressable_shards
            ]
        else:
            shards = [leaf]
        for shard in shards:
            digest.update(np.ascontiguousarray(shard).data)
    return structure, digest.digest()
