"""The measurements that `diagnose` and `to_arviz` share, made once for each result."""

import dataclasses
import hashlib
import math
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from numpyro.infer.svi import SVIRunResult
from scipy.special import softmax
from tqdm import tqdm

from numpyro_yoaso.analysis.errors import GOOD_ERRORS, Comparison, SiteReport
from numpyro_yoaso.analysis.fitted import Fitted
from numpyro_yoaso.analysis.importance import (
    DRAWS_PER_REPEAT,
    WeightedDraws,
    estimate_elbo,
    estimate_log_evidence,
    khat_threshold,
)
from numpyro_yoaso.analysis.report import GOOD_KL, ROUGH_KL, Diagnosis
from numpyro_yoaso.analysis.roles import Roles
from numpyro_yoaso.chains.hamiltonian import LEAST_GRADIENTS, MOST_DIVERGENT, Chains
from numpyro_yoaso.chains.target import NotRefinable, Target
from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.results import Result

# The chains' budget: gradients, and gradients times the values that each touches.
MOST_GRADIENTS, MOST_WORK = 1_000_000, 4e9
# Values that one estimate of k-hat may touch by default.
_WEIGHING_WORK = 2**25


@dataclasses.dataclass
class Assessment:
    """A guide's weighted draws, and the chains if they ran.

    Attributes:
        no_chains: Why they did not, if they might have been expected.
    """

    roles: Roles
    draws: WeightedDraws
    khats: np.ndarray
    comparisons: dict[str, Comparison] = dataclasses.field(default_factory=dict)
    sites: dict[str, SiteReport] = dataclasses.field(default_factory=dict)
    chains: Chains | None = None
    no_chains: str = ""
    num_gradients: int = 0
    divergent: float = 0.0

    def __post_init__(self) -> None:
        # An export may add draws, and the report must not change with it.
        self.log_weights = self.draws.record.log_weights
        self.evidence = estimate_log_evidence(self.log_weights)
        self.threshold = khat_threshold(len(self.draws) // len(self.khats))
        if self.roles.point_masses:
            # A point mass has no density, so its weights look perfect and mean nothing.
            self.khats, self.evidence = np.full_like(self.khats, np.inf), (math.nan, math.nan)
        self.kl = self.evidence[0] - estimate_elbo(self.log_weights)[0]
        is_reliable = self.khats.mean() < self.threshold and self.kl < ROUGH_KL
        for name, free in self.draws.tracked_draws().items():
            self.sites[name] = SiteReport("poor")
            if is_reliable:
                weights = softmax(self.log_weights)
                self.comparisons[name] = Comparison(free, free, weights)
                self.sites[name] = self.comparisons[name].report(1 / np.sum(weights**2))

    @property
    def needs_chains(self) -> bool:
        is_close = self.khats.mean() < self.threshold and self.kl < GOOD_KL
        return not (is_close and all(site.is_within(GOOD_ERRORS) for site in self.sites.values()))

    def correct(self, chains: Chains) -> None:
        self.chains, entries = chains, chains.target.entries
        self.num_gradients, self.divergent = chains.num_gradients, chains.divergent
        for name, free in self.draws.tracked_draws().items():
            mixing = chains.mixing[name]
            better = chains.draws.latents[..., entries[name][chains.tracked[name]]]
            better = better.reshape(-1, better.shape[-1]).astype(float)
            self.comparisons[name] = Comparison(free, better, np.full(len(better), 1 / len(better)))
            found = self.comparisons[name].report(mixing.ess)
            verdict = "good" if found.verdict == "good" else "corrected"
            if not mixing.suffices or chains.divergent > MOST_DIVERGENT:
                verdict = "poor"
            changes = {"verdict": verdict, "ess": mixing.ess, "rhat": float(mixing.rhat)}
            self.sites[name] = dataclasses.replace(found, **changes)  # type: ignore[arg-type]

    def report(self, result: SVIRunResult, dic: tuple = (math.nan, math.nan)) -> Diagnosis:
        """Put the record of a fit and these measurements together."""
        roles, khats = self.roles, self.khats
        losses, is_ours = np.asarray(result.losses, np.float64), isinstance(result, Result)
        converged, rivals = (result.converged, result.rivals) if is_ours else (None, ())
        exact = {site.name for group in roles.exact_groups for site in group.sites}
        elbo, elbo_se = estimate_elbo(self.log_weights)
        sites = dict(self.sites)
        # A discrete latent that is drawn exactly is as good as those that it is drawn given.
        verdicts = [site.verdict for site in sites.values()]
        worst = next((v for v in ("poor", "rough", "corrected") if v in verdicts), "good")
        sites |= {name: SiteReport(worst) for name in (*roles.guided_discrete, *roles.enumerated)}
        for name in (*rivals, *roles.mean_field):
            sites[name] = dataclasses.replace(sites.get(name, SiteReport("")), verdict="poor")
        accepted = np.asarray(result.trace.accepted) if is_ours else ()
        return Diagnosis(
            converged=None if converged is None else bool(converged),
            status=result.status if is_ours else "not tested",
            still_improving=not converged and _is_falling(losses),
            num_steps=len(losses),
            acceptance_rate=float(np.mean(accepted)) if len(accepted) else None,
            num_skipped=int(
                np.sum(np.asarray(result.trace.skipped) if is_ours else ~np.isfinite(losses))
            ),
            elbo=elbo,
            elbo_se=elbo_se,
            log_evidence=self.evidence[0],
            log_evidence_se=self.evidence[1],
            khat=float(khats.mean()),
            khat_sd=float(khats.std(ddof=1))
            if len(khats) > 1 and khats.max() < np.inf
            else math.nan,
            khat_threshold=self.threshold,
            num_repeats=len(khats),
            num_draws=len(self.log_weights),
            num_invalid=int(np.sum(~np.isfinite(self.log_weights))),
            dic=dic[0],
            p_dic=dic[1],
            point_masses=roles.point_masses,
            approximated_discrete=tuple(n for n in roles.guided_discrete if n not in exact),
            sites=sites,
            rivals=rivals,
            mean_field=roles.mean_field,
            num_gradients=self.num_gradients,
            divergent=self.divergent,
            no_chains=self.no_chains,
            comparisons=self.comparisons,
        )


def assess(
    fitted: Fitted,
    roles: Roles,
    refine: bool | None,
    chose_guide: bool,
    rng_key: Any,
    num_samples: int | None,
    bar: tqdm,
) -> Assessment:
    """Weigh the guide's draws, and correct them if that is wanted, needed and affordable."""
    if not isinstance(refine, bool | None):
        raise ValueError(f"refine must be True, False or None, not {refine!r}.")
    bar.set_description_str("weighing the guide's draws")
    wants_chains = refine or (refine is None and chose_guide)
    draws = WeightedDraws(fitted, roles, rng_key)
    key = _identity(draws.program.one), tuple(words_of(rng_key)), num_samples, refine
    if key == fitted.call.memo.get("key"):
        return fitted.call.memo["assessment"]
    target, reason = None, ""
    try:
        target = Target.of(fitted, roles) if wants_chains else None
    except NotRefinable as error:
        if refine:
            raise ValueError(f"These draws cannot be refined: {error}.") from None
        reason = str(error)
    if target and not refine and LEAST_GRADIENTS * target.work > MOST_WORK:
        reason = (
            f"they would take {LEAST_GRADIENTS:,} gradients or more on all the data, "
            f"{LEAST_GRADIENTS * target.work / MOST_WORK:.2g} times the budget; "
            "refine=True runs them"
        )
        target = None
    affordable = int(np.clip(_WEIGHING_WORK / draws.program.one.width, 128, DRAWS_PER_REPEAT))
    khats = draws.repeat_khat(num_samples or affordable, stops_early=target is not None)
    found = Assessment(roles, draws, khats)
    if target and (refine or found.needs_chains):
        bar.set_description_str("chains")
        rng = np.random.default_rng([*words_of(rng_key), 2])
        chains = Chains(target, draws.tracked, rng)
        if chains.run(np.clip(MOST_WORK / target.work, 3 * LEAST_GRADIENTS, MOST_GRADIENTS), bar):
            found.correct(chains)
        else:
            reason = "none of the guide's draws has a finite density"
    found.no_chains = reason if found.needs_chains else ""
    fitted.call.memo.update(key=key, assessment=found)
    return found


def _identity(program: Any) -> Hashable:
    """Equal for the same computation on the same data and parameters."""
    constants, structure = jax.tree.flatten(program)
    digest = hashlib.blake2b()
    for constant in constants:
        is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
        for shard in (jax.random.key_data(constant) if is_key else constant).addressable_shards:
            digest.update(np.ascontiguousarray(shard.data).data)
    return structure, digest.digest()


def _is_falling(losses: np.ndarray) -> bool:
    """Whether the last fifth of the losses is clearly below the fifth before."""
    finite = losses[np.isfinite(losses)]
    window = len(finite) // 5
    if window < 5:
        return False
    earlier, later = finite[-2 * window : -window], finite[-window:]
    error = math.sqrt((earlier.var() + later.var()) / window)
    return bool(earlier.mean() - later.mean() > max(4 * error, 0.5))
