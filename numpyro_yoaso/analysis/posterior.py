"""A fit's posterior: its draws, their statistics and a verdict. It is made once for each result."""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax
from tqdm import tqdm

from numpyro_yoaso.analysis.comparison import GOOD_ERRORS, Comparison, SiteReport, Verdict
from numpyro_yoaso.analysis.draws import MappedDraws
from numpyro_yoaso.analysis.fitted import Fitted
from numpyro_yoaso.analysis.importance import Weights, weigh
from numpyro_yoaso.chains.mixing import MOST_DIVERGENT
from numpyro_yoaso.chains.rounds import LEAST_GRADIENTS, MOST_TIME, Chains, run_chains
from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.layout import Packing
from numpyro_yoaso.density.density import trace_density
from numpyro_yoaso.density.gradients import Flat, Gradients
from numpyro_yoaso.density.joint import Joint
from numpyro_yoaso.laplace.build import Builder, NoMap, on_the_host
from numpyro_yoaso.laplace.pullback import HostMap
from numpyro_yoaso.laplace.starts import Starts, from_priors
from numpyro_yoaso.laplace.target import Target
from numpyro_yoaso.laplace.transport import Transport

# Limits on KL(guide || posterior). A mean that is off by d standard deviations costs d² / 2 nats.
GOOD_KL, ROUGH_KL = 0.125, 1.0


@dataclasses.dataclass(frozen=True)
class Posterior:
    """`diagnose` and `to_arviz` are two views of it.

    Attributes:
        weights: Those of the guide's draws.
        comparisons: By continuous site, the guide's draws against better ones.
        chains: If they ran, they are the posterior's draws, and lie as in `packing`.
        no_chains: Why they did not, if they might have been expected.
        rivals: The sites in which another mode of comparable mass differs.
    """

    verdict: Verdict
    weights: Weights
    sites: dict[str, SiteReport]
    comparisons: dict[str, Comparison]
    rivals: tuple[str, ...]
    chains: Chains | None = None
    packing: Packing | None = None
    no_chains: str = ""


class _NoChains(Exception):
    """The message says why."""


class _Prepared(NamedTuple):
    """What the chains need. The map is made only once they are sure to run."""

    gradients: Gradients
    packing: Packing
    make_map: Callable[[], tuple[HostMap, tuple[str, ...]]]


def assess(
    fitted: Fitted,
    rivals: tuple[str, ...],
    refine: bool | None,
    rng_key: jax.Array,
    num_samples: int | None,
    bar: tqdm,
) -> Posterior:
    """Weigh the guide's draws, and correct them if that is wanted, needed and affordable."""
    if not isinstance(refine, bool | None):
        raise ValueError(f"refine must be True, False or None, not {refine!r}.")
    key = _digest(fitted.draws.identity), rivals, tuple(words_of(rng_key)), num_samples, refine
    if key not in (memo := fitted.call.memo):
        memo.clear()
        with on_the_host():
            memo[key] = _assess(fitted, rivals, refine, rng_key, num_samples, bar)
    return memo[key]


def _assess(
    fitted: Fitted,
    rivals: tuple[str, ...],
    refine: bool | None,
    rng_key: jax.Array,
    num_samples: int | None,
    bar: tqdm,
) -> Posterior:
    draws, prepared, reason = fitted.draws, None, ""
    try:
        if refine or (refine is None and fitted.wants_chains):
            prepared = _prepare(fitted, rng_key, is_forced=bool(refine))
    except _NoChains as error:
        if refine:
            raise ValueError(f"These draws cannot be refined: {error}.") from None
        reason = str(error)

    bar.set_description_str("weighing the guide's draws")
    weights = weigh(draws, rng_key, num_samples, can_correct=prepared is not None)
    sites, comparisons = dict.fromkeys(draws.tracked, SiteReport(Verdict.POOR)), {}
    verdict = Verdict.POOR
    if weights.khat < weights.threshold and weights.kl < ROUGH_KL:
        shares = softmax(np.nan_to_num(weights.log_weights, nan=-np.inf))
        comparisons = {name: Comparison(free, free, shares) for name, free in weights.free.items()}
        sites = {name: each.report(1 / np.sum(shares**2)) for name, each in comparisons.items()}
        is_close = weights.kl < GOOD_KL and all(s.is_within(GOOD_ERRORS) for s in sites.values())
        verdict = Verdict.GOOD if is_close else Verdict.ROUGH
    found = Posterior(verdict, weights, sites, comparisons, rivals)

    if prepared and (refine or verdict != Verdict.GOOD):
        bar.set_description_str("chains")
        host_map, more = prepared.make_map()
        target = Target(prepared.gradients, host_map)
        rng = np.random.default_rng([*words_of(rng_key), 2])
        if chains := run_chains(target, prepared.packing, draws.tracked, rng, bar):
            found = _corrected(found, chains, prepared.packing, draws.tracked)
            found = dataclasses.replace(found, rivals=tuple(dict.fromkeys(rivals + more)))
        else:
            reason = "none of the map's draws has a finite density"
    found = dataclasses.replace(found, no_chains="" if verdict == Verdict.GOOD else reason)
    return _with_discrete_sites(found, fitted)


def _prepare(fitted: Fitted, rng_key: jax.Array, is_forced: bool) -> _Prepared:
    """The chains get their map from the density, whoever fitted the guide."""
    draws, sites = fitted.draws, fitted.traced.description.of_kind("continuous")
    if not draws.tracked:
        raise _NoChains("the model has no continuous latents")
    if isinstance(draws, MappedDraws):
        gradients, packing, own = draws.gradients, draws.packing, draws.map
    else:
        try:
            joint: Joint | None = None if draws.mean_field else fitted.retraced()[1]
        except ValueError:  # Their values cannot be listed.
            joint = None
        if joint is None or joint.treatment.mean_field:
            raise _NoChains("some discrete latents cannot be summed out")
        packing, own = Packing.of({name: site.free_shape for name, site in sites.items()}), None
        gradients = Gradients(fitted.call, Flat(joint, {}, packing))
    if (excess := LEAST_GRADIENTS * gradients.cost / MOST_TIME) > 1 and not is_forced:
        raise _NoChains(
            f"they would take {LEAST_GRADIENTS:,} gradients or more on all the data, "
            f"{excess:.2g} times the budget; refine=True runs them"
        )

    def make_map() -> tuple[HostMap, tuple[str, ...]]:
        if own:
            return own, ()
        mean, sd = draws.moments(rng_key, packing)
        density = trace_density(fitted.traced.run, places=True).density
        place = from_priors(fitted.call, density, packing)
        starts = Starts(density.description, packing, place, mean, words_of(rng_key), gradients)
        try:
            built = Builder(density, gradients, starts, lambda _: None)(None, 0)
        except NoMap:
            return HostMap(Transport.diagonal(mean, sd)), ()
        return HostMap(built.transport), built.rivals

    return _Prepared(gradients, packing, make_map)


def _corrected(
    found: Posterior, chains: Chains, packing: Packing, tracked: dict[str, np.ndarray]
) -> Posterior:
    sites, comparisons = {}, {}
    for name, free in found.weights.free.items():
        better = chains.draws.latents[..., packing.entries[name].ravel()[tracked[name]]]
        better, mixing = better.reshape(-1, free.shape[1]).astype(float), chains.mixing[name]
        comparisons[name] = Comparison(free, better, np.full(len(better), 1 / len(better)))
        site = comparisons[name].report(mixing.ess)
        verdict = Verdict.GOOD if site.verdict == Verdict.GOOD else Verdict.CORRECTED
        if not mixing.suffices or chains.divergent > MOST_DIVERGENT:
            verdict = Verdict.POOR
        sites[name] = dataclasses.replace(site, verdict=verdict, ess=mixing.ess, rhat=mixing.rhat)
    verdict = Verdict.worst([Verdict.CORRECTED, *(site.verdict for site in sites.values())])
    return Posterior(verdict, found.weights, sites, comparisons, found.rivals, chains, packing)


def _with_discrete_sites(found: Posterior, fitted: Fitted) -> Posterior:
    """And with the sites that no statistic of the draws can clear."""
    # A discrete latent that is drawn exactly is as good as those that it is drawn given.
    worst = Verdict.worst([Verdict.GOOD, *(site.verdict for site in found.sites.values())])
    sites = found.sites | dict.fromkeys(
        fitted.traced.description.of_kind("discrete"), SiteReport(worst)
    )
    doubtful = *found.rivals, *fitted.draws.mean_field
    for name in doubtful:
        sites[name] = dataclasses.replace(sites.get(name, SiteReport(worst)), verdict=Verdict.POOR)
    return dataclasses.replace(
        found, sites=sites, verdict=Verdict.POOR if doubtful else found.verdict
    )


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
