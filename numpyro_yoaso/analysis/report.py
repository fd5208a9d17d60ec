"""The measurements of a fit, and the verdict that follows from them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpyro.infer.svi import SVIRunResult
from scipy.special import logsumexp, softmax

from numpyro_yoaso.analysis import wording
from numpyro_yoaso.analysis.comparison import TOLERABLE_ERRORS, Comparison, SiteReport, Verdict
from numpyro_yoaso.analysis.doubts import Doubt, where_it_diverged
from numpyro_yoaso.analysis.draws import GuideDraws
from numpyro_yoaso.analysis.posterior import Posterior
from numpyro_yoaso.chains.masses import proportions
from numpyro_yoaso.core.results import Failure, Result
from numpyro_yoaso.laplace.search import Record


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Print it for a summary.

    Attributes:
        verdict: `"good"`, `"rough"` or `"poor"` for the guide's draws; `"corrected"` for the
            chains'. A low k-hat is not enough, since a guide that is far too wide has one.
        converged: The verdict of `fit`. None after `run`, which does not test.
        status: The result's status.
        failure: What no further steps could mend, if anything.
        still_improving: Whether the loss of an unconverged fit was clearly falling at the end.
        num_steps: How many steps were taken.
        acceptance_rate: The fraction of them that were applied. None for NumPyro's `SVI`.
        num_skipped: How many of them were not finite.
        elbo: The guide's ELBO on fresh draws and all the data.
        elbo_se: Its Monte Carlo standard error.
        log_evidence: The importance-sampling estimate of log p(data). It tends to be too low when
            `khat` is above its threshold.
        log_evidence_se: Its standard error, with what the weights' tail may hide.
        khat: The Pareto shape of the importance weights, averaged over the repeats.
        khat_sd: Its standard deviation over the repeats.
        khat_threshold: The highest `khat` at which the weights can be trusted.
        num_repeats: How many times k-hat was estimated.
        num_draws: How many draws were made in all.
        num_invalid: How many of them had a log density that was not finite.
        point_masses: Latents that the guide holds at one value. With any, `khat` is infinite and
            `elbo` is no bound on the evidence.
        approximated_discrete: The discrete latents that are not summed out exactly.
        sites: A `SiteReport` for each latent site, and for a deterministic one that has not mixed.
        rivals: The sites in which the modes differ.
        mean_field: The discrete latents that the default guide could not sum out.
        doubts: By site, a fault that no statistic of the draws can show.
        num_starts: How many starts looked for modes. 0 if none did.
        mode_gaps: For each other mode that they found, how many nats of mass it is below the best.
        mode_masses: The share of each mode in the export, if it covers several.
        num_gradients: How many the chains took. 0 if they did not run.
        num_transitions: How many they made after their tuning.
        num_divergent: How many of those diverged somewhere along their path.
        divergence: Why and where, if they are too many.
        no_chains: Why they did not run or could not, if the guide needed them.
        seconds_needed: Roughly, for chains that the budget cut short or left out. Otherwise 0.
        comparisons: The draws behind `sites`, for `plot_sites`.
    """

    verdict: Verdict
    converged: bool | None
    status: str
    failure: Failure | None
    still_improving: bool
    num_steps: int
    acceptance_rate: float | None
    num_skipped: int
    elbo: float
    elbo_se: float
    log_evidence: float
    log_evidence_se: float
    khat: float
    khat_sd: float
    khat_threshold: float
    num_repeats: int
    num_draws: int
    num_invalid: int
    point_masses: tuple[str, ...]
    approximated_discrete: tuple[str, ...]
    sites: dict[str, SiteReport]
    rivals: tuple[str, ...]
    mean_field: tuple[str, ...]
    doubts: dict[str, Doubt]
    num_starts: int
    mode_gaps: tuple[float, ...]
    mode_masses: tuple[float, ...]
    num_gradients: int
    num_transitions: int
    num_divergent: int
    divergence: str
    no_chains: str
    seconds_needed: float
    comparisons: dict[str, Comparison] = dataclasses.field(compare=False)
    _deviance: Callable[[], tuple[float, float]] = dataclasses.field(compare=False)

    @classmethod
    def of(
        cls,
        posterior: Posterior,
        draws: GuideDraws,
        result: SVIRunResult,
        deviance: Callable[[], tuple[float, float]],
    ) -> Diagnosis:
        """Put the record of a fit and its posterior together."""
        weights, samplers = posterior.weights, posterior.samplers
        record = posterior.survey.record if posterior.survey else Record.none(0)
        evidence, masses = weights.log_evidence, posterior.chains.masses if posterior.chains else ()
        if masses:  # The guide's weights see only its own mode.
            logs, errors = np.transpose(masses)
            evidence = float(logsumexp(logs)), float(np.linalg.norm(errors * softmax(logs)))
        losses, is_ours = np.asarray(result.losses, np.float64), isinstance(result, Result)
        converged = result.converged if is_ours else None
        accepted = np.asarray(result.trace.accepted) if is_ours else ()
        skipped = np.asarray(result.trace.skipped) if is_ours else ~np.isfinite(losses)
        return cls(
            verdict=posterior.verdict,
            converged=None if converged is None else bool(converged),
            status=result.status if is_ours else "not tested",
            failure=result.failure if is_ours else None,
            still_improving=not converged and _is_falling(losses),
            num_steps=len(losses),
            acceptance_rate=float(np.mean(accepted)) if len(accepted) else None,
            num_skipped=int(skipped.sum()),
            elbo=weights.elbo[0],
            elbo_se=weights.elbo[1],
            log_evidence=evidence[0],
            log_evidence_se=evidence[1],
            khat=weights.khat,
            khat_sd=weights.khat_sd,
            khat_threshold=weights.threshold,
            num_repeats=len(weights.khats),
            num_draws=len(weights.log_weights),
            num_invalid=int(np.sum(~np.isfinite(weights.log_weights))),
            point_masses=draws.point_masses,
            approximated_discrete=draws.approximated,
            sites=dict(posterior.sites),
            rivals=posterior.rivals,
            mean_field=draws.mean_field,
            doubts=posterior.doubts,
            num_starts=record.num_starts,
            mode_gaps=tuple(map(float, record.gaps)),
            mode_masses=tuple(proportions(masses)[0].tolist()) if masses else (),
            num_gradients=posterior.num_gradients,
            num_transitions=sum(sum(sampler.counts) for sampler in samplers),
            num_divergent=sum(sampler.num_divergent for sampler in samplers),
            seconds_needed=posterior.seconds_needed,
            divergence=where_it_diverged(posterior),
            no_chains=posterior.no_chains,
            comparisons=dict(posterior.comparisons),
            _deviance=functools.cache(deviance),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_deviance": functools.partial(tuple, self._deviance())}

    @property
    def dic(self) -> float:
        """The deviance information criterion; lower is better. It is worked out when first read."""
        return self._deviance()[0]

    @property
    def p_dic(self) -> float:
        """Its effective number of parameters. Both are NaN without observations."""
        return self._deviance()[1]

    @property
    def kl(self) -> float:
        """The log evidence less the ELBO, which estimates KL(guide || posterior) in nats."""
        return self.log_evidence - self.elbo

    @property
    def divergent(self) -> float:
        """The share of the chains' transitions that diverged."""
        return self.num_divergent / max(self.num_transitions, 1)

    @property
    def ok(self) -> bool:
        """Whether the draws that `to_arviz` gives with the same options can be trusted."""
        if self.verdict == Verdict.CORRECTED:
            # Chains that mix mend a fit that was cut short, but not one that could not end.
            return self.failure is None
        measured = [site for site in self.sites.values() if not math.isnan(site.mean_error)]
        is_near = all(
            site.is_within(TOLERABLE_ERRORS, bool(self.num_transitions)) for site in measured
        )
        has_settled = self.converged is not False and not self.still_improving
        return self.verdict != Verdict.POOR and is_near and has_settled

    @property
    def advice(self) -> tuple[str, ...]:
        """What to try next, most urgent first. Empty if there is nothing to improve."""
        return wording.advice(self)

    @property
    def finding(self) -> str:
        """The reason for the verdict."""
        return wording.finding(self)

    def __repr__(self) -> str:
        return wording.summary(self)


def _is_falling(losses: np.ndarray) -> bool:
    """Whether the last fifth of the losses is clearly below the fifth before."""
    finite = losses[np.isfinite(losses)]
    window = len(finite) // 5
    if window < 5:
        return False
    earlier, later = finite[-2 * window : -window], finite[-window:]
    error = math.sqrt((earlier.var() + later.var()) / window)
    return bool(earlier.mean() - later.mean() > max(4 * error, 0.5))
