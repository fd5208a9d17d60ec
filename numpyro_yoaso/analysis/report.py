"""The measurements of a fit, the verdict that follows from them, and its wording."""

import dataclasses
import functools
import math
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
from numpyro.infer.svi import SVIRunResult

from numpyro_yoaso.analysis.comparison import TOLERABLE_ERRORS, Comparison, SiteReport, Verdict
from numpyro_yoaso.analysis.draws import GuideDraws
from numpyro_yoaso.analysis.posterior import Posterior
from numpyro_yoaso.core.results import Failure, Result

_ROWS = 12  # of the table of sites
_WORDS = {Verdict.GOOD: "good as it is", Verdict.POOR: "not to be trusted"}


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
        log_evidence_se: Its Monte Carlo standard error, too low in the same case.
        khat: The Pareto shape of the importance weights, averaged over the repeats.
        khat_sd: Its standard deviation over the repeats.
        khat_threshold: The highest `khat` at which the weights can be trusted.
        num_repeats: How many times k-hat was estimated.
        num_draws: How many draws were made in all.
        num_invalid: How many of them had a log density that was not finite.
        point_masses: Latents that the guide holds at one value. With any, `khat` is infinite and
            `elbo` is no bound on the evidence.
        approximated_discrete: The discrete latents that are not summed out exactly.
        sites: A `SiteReport` for each latent site.
        rivals: The sites in which `fit` found another mode of comparable mass.
        mean_field: The discrete latents that the default guide could not sum out.
        num_gradients: How many the chains took. 0 if they did not run.
        divergent: The share of their transitions that diverged.
        no_chains: Why they did not run, if the guide needed them.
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
    num_gradients: int
    divergent: float
    no_chains: str
    comparisons: dict[str, Comparison] = dataclasses.field(compare=False)
    _deviance: Callable[[], tuple[float, float]] = dataclasses.field(compare=False)

    @classmethod
    def of(
        cls,
        posterior: Posterior,
        draws: GuideDraws,
        result: SVIRunResult,
        deviance: Callable[[], tuple[float, float]],
    ) -> "Diagnosis":
        """Put the record of a fit and its posterior together."""
        weights, chains = posterior.weights, posterior.chains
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
            log_evidence=weights.log_evidence[0],
            log_evidence_se=weights.log_evidence[1],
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
            num_gradients=chains.num_gradients if chains else 0,
            divergent=chains.divergent if chains else 0.0,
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

    def _sites_that_are(self, verdict: Verdict) -> tuple[str, ...]:
        return tuple(name for name, site in self.sites.items() if site.verdict == verdict)

    @property
    def ok(self) -> bool:
        """Whether the draws that `to_arviz` gives with the same options can be trusted."""
        if self.verdict == Verdict.CORRECTED:
            # Chains that mix mend a fit that was cut short, but not one that could not end.
            return self.failure is None
        measured = [site for site in self.sites.values() if not math.isnan(site.mean_error)]
        is_near = all(site.is_within(TOLERABLE_ERRORS) for site in measured)
        has_settled = self.converged is not False and not self.still_improving
        return self.verdict != Verdict.POOR and is_near and has_settled

    @property
    def advice(self) -> tuple[str, ...]:
        """What to try next, most urgent first. Empty if there is nothing to improve."""
        if self.verdict == Verdict.CORRECTED and self.ok:
            return ()
        steps = []
        if self.converged is False:
            steps.append("Get the fit to converge first.")
        elif self.still_improving:
            steps.append("Run more steps: the loss was still falling.")
        if self.num_skipped > 0.01 * self.num_steps or self.num_invalid:
            steps.append(
                "Find what is not finite: look for NaN in the data, for overflow, and for a latent "
                "whose prior allows values that the data rule out."
            )
        if self.rivals:
            steps.append(
                f"Rule out all modes but one by a prior or a constraint on {_names(self.rivals)}, "
                "or fit each from its own init_params."
            )
        if self.mean_field:
            steps.append(
                f"Sum {_names(self.mean_field)} out in the model, or use DiscreteHMCGibbs."
            )
        if self.point_masses:
            steps.append("Use a guide with a spread, such as AutoMixed or AutoNormal.")
        elif self.num_gradients and not self.rivals and self.verdict == Verdict.POOR:
            steps.append(
                f"Give {_names(self._sites_that_are(Verdict.POOR))} a tighter prior or another "
                "parameterization, or run NUTS for longer than its default."
            )
        elif self.verdict == Verdict.ROUGH and not self.num_invalid:
            steps.append("Correct the draws with to_arviz(..., refine=True) or resample=True.")
        elif self.verdict == Verdict.POOR and not (self.rivals or self.mean_field):
            steps.append("Pass refine=True, to measure each site's error and correct it.")
        return tuple(steps)

    def _finding(self) -> str:
        if self.rivals:
            return f"another mode of comparable mass differs in {_names(self.rivals)}"
        if self.mean_field:
            return f"{_names(self.mean_field)} is mean-field, which can miss other combinations"
        if self.verdict == Verdict.CORRECTED:
            return "chains from the guide's draws have mixed, and to_arviz gives theirs"
        if self.num_gradients:
            return (
                f"the chains are not to be trusted for {_names(self._sites_that_are(Verdict.POOR))}"
            )
        if self.num_invalid:
            return f"{self.num_invalid} of {self.num_draws} draws have no finite log density"
        if self.point_masses:
            return f"the guide is a point estimate of {_names(self.point_masses)}"
        if self.khat >= self.khat_threshold:
            return "the importance weights cannot clear the guide: it may be off, or too narrow"
        if self.verdict == Verdict.GOOD:
            return "the guide is close to the posterior"
        return f"the guide covers the posterior, but is {self.kl:.2f} nats from it"

    def _table(self) -> list[str]:
        """The sites, or the worst of them."""
        order = [*reversed(Verdict)]
        worst = sorted(self.sites, key=lambda name: order.index(self.sites[name].verdict))[:_ROWS]
        width = max([12, *map(len, worst)]) + 2
        lines = [f"{'Site':<{width}}{'Draws':<19}{'Mean error':>11}{'Sd ratio':>10}{'ESS':>7}"]
        for name in (name for name in self.sites if name in worst):
            site = self.sites[name]
            figures = f"{site.mean_error:>11.2f}{site.sd_ratio:>10.2f}{site.ess:>7.0f}"
            verdict = _WORDS.get(site.verdict, site.verdict)
            lines.append(f"{name:<{width}}{verdict:<19}{figures.replace('nan', '  -')}")
        return lines + [f"and {len(self.sites) - _ROWS} more"] * (len(self.sites) > _ROWS)

    def _progress(self) -> str:
        if self.converged is None:
            return "not tested" + ("; the loss was still falling" if self.still_improving else "")
        return "yes" if self.converged else f"no: {self.status}"

    def __repr__(self) -> str:
        rate = self.acceptance_rate
        accepted = "" if rate is None else f"{rate:.0%} accepted, "
        evidence = _with_error(self.log_evidence, self.log_evidence_se)
        if self.khat >= self.khat_threshold and math.isfinite(self.log_evidence):
            evidence += ", probably too low"
        khat = f"{self.khat:.2f}"
        if math.isfinite(self.khat_sd):
            khat += f" (sd {self.khat_sd:.2f} over {self.num_repeats} repeats)"
        chains = f"left out: {self.no_chains}" if self.no_chains else ""
        if self.num_gradients:
            chains = f"{self.num_gradients:,} gradients, {self.divergent:.1%} divergent"
        rows = [
            ("Verdict", f"{self.verdict}: {self._finding()}"),
            ("Converged", self._progress()),
            ("Steps", f"{self.num_steps:,} ({accepted}{self.num_skipped:,} not finite)"),
            ("Chains", chains),
            ("ELBO", _with_error(self.elbo, self.elbo_se)),
            ("Log evidence", evidence),
            ("Pareto k-hat", f"{khat}; should be below {self.khat_threshold:.2f}"),
            ("Next", " ".join(self.advice) or "Check the model against the data."),
        ]
        summary = "\n".join(
            textwrap.fill(text, 96, initial_indent=f"{label:<14}", subsequent_indent=" " * 14)
            for label, text in rows
            if text
        )
        return "\n".join([summary, "", *self._table()]) if self.sites else summary


def _with_error(value: float, error: float) -> str:
    return f"{value:.3f} (se {error:.3f})" if math.isfinite(value) else f"{value}"


def _names(names: tuple[str, ...]) -> str:
    return ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")


def _is_falling(losses: np.ndarray) -> bool:
    """Whether the last fifth of the losses is clearly below the fifth before."""
    finite = losses[np.isfinite(losses)]
    window = len(finite) // 5
    if window < 5:
        return False
    earlier, later = finite[-2 * window : -window], finite[-window:]
    error = math.sqrt((earlier.var() + later.var()) / window)
    return bool(earlier.mean() - later.mean() > max(4 * error, 0.5))
