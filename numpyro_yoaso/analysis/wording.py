"""A diagnosis in words: what was found, what to try next, and the table of sites."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from numpyro_yoaso.analysis.comparison import SiteReport, Verdict
from numpyro_yoaso.analysis.doubts import Doubt
from numpyro_yoaso.chains.mixing import ENOUGH_ESS

if TYPE_CHECKING:
    from numpyro_yoaso.analysis.report import Diagnosis

_ROWS, _NAMES = 12, 6  # of the table, unless more sites failed; in a sentence
_NEAR_RHAT = 1.05
_SOON, _MOST_SECONDS = 30, 3600  # for chains to mix: the model is not to blame; worth advising


def _names(names: Sequence[str]) -> str:
    if len(names) <= _NAMES:
        return ", ".join(names)
    return f"{len(names)} sites, which the report lists first"


def worst_first(report: Diagnosis) -> dict[str, SiteReport]:
    def badness(name: str) -> tuple[float, ...]:
        site = report.sites[name]
        figures = (
            [*Verdict].index(site.verdict),
            site.has_mixed is False,
            site.rhat,
            site.mean_error,
        )
        return tuple(0 if math.isnan(figure) else -figure for figure in figures)

    return {name: report.sites[name] for name in sorted(report.sites, key=badness)}


def _unmixed(report: Diagnosis) -> dict[str, SiteReport]:
    return {name: site for name, site in worst_first(report).items() if site.has_mixed is False}


def _is_near(site: SiteReport) -> bool:
    return site.rhat <= _NEAR_RHAT and site.ess >= ENOUGH_ESS / 4


def _doubts(report: Diagnosis) -> dict[Doubt, str]:
    """With their sites' names."""
    found = {doubt: [n for n, own in report.doubts.items() if own is doubt] for doubt in Doubt}
    return {doubt: _names(names) for doubt, names in found.items() if names}


def _starts(report: Diagnosis) -> str:
    if not report.num_starts:
        return "none looked for other modes"
    text = f"{report.num_starts:,}, which found "
    if report.mode_masses:
        return text + f"modes with {', '.join(f'{m:.1%}' for m in report.mode_masses)} of the mass"
    if not (gaps := report.mode_gaps):
        return text + "one mode"
    return text + f"{1 + len(gaps)} modes; the second is {gaps[0]:,.1f} nats below the best"


def finding(report: Diagnosis) -> str:
    if doubts := _doubts(report):
        return "; ".join(doubt.value[0].format(names) for doubt, names in doubts.items())
    if report.verdict == Verdict.CORRECTED:
        if report.failure:
            return f"the chains have mixed, but {report.failure.value}"
        return "chains from the guide's draws have mixed, and to_arviz gives theirs"
    if report.divergence:
        share = f"{report.num_divergent:,} of {report.num_transitions:,}"
        return f"{share} transitions diverged: {report.divergence}"
    if unmixed := _unmixed(report):
        if far := [name for name, site in unmixed.items() if not _is_near(site)]:
            return f"the chains are far from mixing in {_names(far)}"
        return f"the chains have nearly mixed, but fall short in {_names([*unmixed])}"
    if report.num_transitions:
        if off := [name for name, site in report.sites.items() if site.verdict == Verdict.POOR]:
            return f"short chains cannot vouch for the guide in {_names(off)}"
        return "short chains find the guide near the posterior in every site"
    if report.num_invalid:
        return f"{report.num_invalid} of {report.num_draws} draws have no finite log density"
    if report.point_masses:
        return f"the guide is a point estimate of {_names(report.point_masses)}"
    if report.khat >= report.khat_threshold:
        return "the importance weights cannot clear the guide: it may be off, or too narrow"
    if report.verdict == Verdict.GOOD:
        return "the guide is close to the posterior" + ", but has not settled" * (not report.ok)
    return f"the guide covers the posterior, but is {report.kl:.2f} nats from it"


def advice(report: Diagnosis) -> tuple[str, ...]:
    if report.verdict == Verdict.CORRECTED and report.ok:
        return ()
    steps, unmixed = [], _unmixed(report)
    if report.failure or (report.converged is False and not unmixed):
        steps.append("Get the fit to converge first.")
    elif report.still_improving and not unmixed:
        steps.append("Run more steps: the loss was still falling.")
    if report.num_skipped > 0.01 * report.num_steps or report.num_invalid or report.divergence:
        steps.append(
            "Find what is not finite: look for NaN in the data, for overflow, and for a latent "
            "whose prior allows values that the data rule out."
        )
    own = [
        doubt.value[1].format(names) for doubt, names in _doubts(report).items() if doubt.value[1]
    ]
    steps += own
    if report.point_masses and not report.num_gradients:
        steps.append("Use a guide with a spread, such as AutoMixed or AutoNormal.")
    if own or report.failure or report.verdict == Verdict.GOOD:
        return tuple(steps)
    if 0 < (seconds := report.seconds_needed) < _MOST_SECONDS:
        enough = 60 * math.ceil(3 * seconds / 60)
        steps.append(f"Let the chains run for longer, with max_seconds={enough} or more.")
    if seconds > _SOON and (far := [name for name, site in unmixed.items() if not _is_near(site)]):
        steps.append(f"Give {_names(far)} a tighter prior or another parameterization.")
    if not (report.no_chains or report.num_gradients) or (report.num_gradients and report.ok):
        steps.append("Pass refine=True, to measure each site's error and correct it.")
    if report.verdict == Verdict.ROUGH and not (report.num_invalid or report.num_gradients):
        steps.append("Or move the draws nearer with to_arviz(..., resample=True).")
    if not steps and report.verdict == Verdict.POOR:
        steps.append("Use the default guide, or MCMC.")
    return tuple(steps)


def _word(site: SiteReport) -> str:
    if site.has_mixed is False:
        return "nearly mixed" if _is_near(site) else "far from mixed"
    words = {Verdict.GOOD: "good as it is", Verdict.POOR: "not to be trusted"}
    return words.get(site.verdict, site.verdict)


def _table(report: Diagnosis) -> list[str]:
    """Every site that failed, and the worst of the others."""
    sites = worst_first(report)
    shown = [*sites][: max(_ROWS, sum(site.verdict == Verdict.POOR for site in sites.values()))]
    width = max([12, *map(len, shown)]) + 2
    lines = [f"{'Site':<{width}}{'Draws':<18}  R-hat    ESS  Guide's error  Sd ratio"]
    for name in shown:
        site = sites[name]
        figures = f"{site.rhat:>7.3f}{site.ess:>7.0f}{site.mean_error:>15.2f}{site.sd_ratio:>10.2f}"
        lines.append(f"{name:<{width}}{_word(site):<18}{figures.replace('nan', '  -')}")
    hidden = len(sites) - len(shown)
    return lines + [f"and {hidden} more, of which none failed"] * bool(hidden)


def _with_error(value: float, error: float) -> str:
    return f"{value:.3f} (se {error:.3f})" if math.isfinite(value) else f"{value}"


def summary(report: Diagnosis) -> str:
    progress = "yes" if report.converged else f"no: {report.status.removeprefix('not converged: ')}"
    if report.converged is None:
        progress = "not tested" + "; the loss was still falling" * report.still_improving
    accepted = "" if (rate := report.acceptance_rate) is None else f"{rate:.0%} accepted, "
    evidence = _with_error(report.log_evidence, report.log_evidence_se)
    if report.khat >= report.khat_threshold and math.isfinite(report.log_evidence):
        evidence += ", probably too low"
    khat = f"{report.khat:.2f}"
    if math.isfinite(report.khat_sd):
        khat += f" (sd {report.khat_sd:.2f} over {report.num_repeats} repeats)"
    if report.verdict != Verdict.CORRECTED:
        khat += f"; below {report.khat_threshold:.2f} it can clear the guide"
    chains = f"left out: {report.no_chains}" if report.no_chains else ""
    if report.num_transitions:
        chains = (
            f"{report.num_gradients:,} gradients; {report.num_divergent:,} of "
            f"{report.num_transitions:,} transitions diverged"
        )
    rows = {
        "Verdict": f"{report.verdict}: {finding(report)}",
        "Converged": progress,
        "Steps": f"{report.num_steps:,} ({accepted}{report.num_skipped:,} not finite)",
        "Starts": _starts(report),
        "Chains": chains,
        "ELBO": _with_error(report.elbo, report.elbo_se),
        "Log evidence": evidence,
        "Pareto k-hat": khat,
        "Next": " ".join(advice(report)) or "Check the model against the data.",
    }
    text = "\n".join(
        textwrap.fill(own, 96, initial_indent=f"{label:<14}", subsequent_indent=" " * 14)
        for label, own in rows.items()
        if own
    )
    return "\n".join([text, "", *_table(report)]) if report.sites else text
