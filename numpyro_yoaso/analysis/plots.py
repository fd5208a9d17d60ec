"""Pictures of how a fit went, and of how its guide compares with the posterior."""

from __future__ import annotations  # Matplotlib is imported only to draw.

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpyro.infer.svi import SVIRunResult

from numpyro_yoaso.analysis.report import Diagnosis
from numpyro_yoaso.analysis.wording import worst_first
from numpyro_yoaso.core.results import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A curve is smoothed over windows of steps, and has about this many of them.
NUM_WINDOWS, MIN_WINDOW = 100, 25
_IN_ORDER = 20  # entries of a site. More are sorted.
STOP_MARKERS = {True: ("o", "converged"), False: ("X", "not converged"), None: ("s", "stopped")}


def plot_fit(
    *results: SVIRunResult | Sequence[SVIRunResult] | Mapping[str, SVIRunResult],
) -> Figure:
    """Plot the loss, the acceptance rate and the step size, and mark where each fit stopped.

    The loss is measured from the lowest final loss, on a scale that is linear near zero and
    logarithmic beyond, so that a start at 1e9 does not hide the last nat. Results of NumPyro's
    `SVI` have only a loss. James-Stein shrinkage gets a panel if any fit used it. A default fit
    does most of its work before the steps, so a first panel shows how each of its starts climbed.

    Args:
        *results: One result or several, a list of them, or a dict from label to result.

    Returns:
        The Matplotlib figure.
    """
    import matplotlib.pyplot as plt

    labelled = _label(results)
    traces = [result.trace for result in labelled.values() if isinstance(result, Result)]
    built = {label: r for label, r in labelled.items() if isinstance(r, Result) and r.stages}
    # A few steps on a map only polish it.
    traces = traces * any(
        label not in built or len(r.losses) > 100 for label, r in labelled.items()
    )
    panels = {"accepted": "acceptance rate", "step_size": "step size"} if traces else {}
    if any(np.any(np.asarray(trace.shrinkage) < 1) for trace in traces):
        panels["shrinkage"] = "shrinkage"
    heights = [3.8] * bool(built) + [(2.4 if built else 3.8) + 1.2 * len(panels)]
    figure = plt.figure(figsize=(8, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    if built:
        _plot_stages(parts[0].subplots(), built)
    ratios = [1.6 if built else 2.6] + [1] * len(panels)
    axes = parts[-1].subplots(len(ratios), sharex=True, squeeze=False, height_ratios=ratios)[:, 0]
    _plot_losses(axes[0], labelled)
    for ax, (field, title) in zip(axes[1:], panels.items(), strict=True):
        for i, result in enumerate(labelled.values()):
            if isinstance(result, Result):
                shortest = min(MIN_WINDOW, -(-len(result.losses) // 6))
                ax.plot(*_smooth(getattr(result.trace, field), shortest), color=f"C{i}")
        low, high = ax.dataLim.intervaly
        if field == "step_size" and high > 30 * low > 0:
            ax.set(ylabel=title, yscale="log")
        else:
            ax.set(
                ylabel=title, ylim=(0, 1.05 * (high if field == "step_size" and high > 0 else 1))
            )
    lengths = [len(result.losses) for result in labelled.values()]
    for ax in axes:
        ax.grid(alpha=0.25)
        for i, length in enumerate(lengths):
            ax.axvline(length, color=f"C{i}", linestyle=":", linewidth=1)
    axes[-1].set(xlabel="step", xscale="log" if max(lengths) > 10 * min(lengths) else "linear")
    parts[-1].align_ylabels()
    return figure


def _label(results: tuple[Any, ...]) -> dict[str, Any]:
    # A result is a tuple too, so it is told from a collection by its losses.
    is_collection = len(results) == 1 and not hasattr(results[0], "losses")
    given = results[0] if is_collection and isinstance(results[0], Mapping | Sequence) else results
    if isinstance(given, Mapping):
        labelled = {str(label): result for label, result in given.items()}
    else:
        labelled = {f"fit {i + 1}" if len(given) > 1 else "fit": r for i, r in enumerate(given)}
    if not labelled:
        raise ValueError("plot_fit needs at least one result.")
    for label, result in labelled.items():
        if not hasattr(result, "losses"):
            raise TypeError(f"plot_fit takes results of run or fit, not {type(result).__name__}.")
        if np.ndim(result.losses) != 1 or not len(result.losses):
            raise ValueError(f"{label!r} must hold one fit of at least one step.")
    return labelled


def _smooth(values: Any, shortest: int) -> tuple[np.ndarray, np.ndarray]:
    """The last step and the average of each window. Early windows are short: change is fast."""
    values = np.asarray(values, np.float64)
    width = max(len(values) // NUM_WINDOWS, MIN_WINDOW)
    ends = [len(values)]
    while ends[-1] > 0:
        length = min(width, max(shortest, ends[-1] // 4))
        # A remainder that is too short joins its neighbour.
        ends.append(ends[-1] - length if ends[-1] - length >= shortest else 0)
    ends.reverse()
    windows = [window[np.isfinite(window)] for window in np.split(values, ends[1:-1])]
    return np.array(ends[1:]), np.array([w.mean() if len(w) else np.nan for w in windows])


def _plot_stages(ax: Axes, built: dict[str, Result]) -> None:
    for number, (label, result) in enumerate(built.items()):
        best = max(max(stage.elbos) for stage in result.stages)
        for i, (name, gradients, elbos) in enumerate(result.stages):
            color, gaps = f"C{number if len(built) > 1 else i}", best - np.array(elbos)
            text = name if len(built) == 1 else label if not i else None
            if name.startswith("tracing"):  # It leaves the mode on purpose.
                ax.plot(gradients, gaps, ".", color=color, markersize=3, alpha=0.5, label=text)
            else:
                gaps = np.minimum.accumulate(gaps)
                ax.plot(gradients, gaps, color=color, marker="o", markevery=[-1], label=text)
    ax.set_yscale("symlog", linthresh=1.0)
    ax.set(
        xlabel="gradients, while building the map", ylabel="nats below the best", ylim=(-0.2, None)
    )
    ax.grid(alpha=0.25)
    lines, texts = ax.get_legend_handles_labels()
    shown = [*range(len(texts))][:6] + [*range(6, len(texts))][-2:]
    lines, texts = [lines[i] for i in shown], [texts[i] for i in shown]
    ax.legend(lines, texts, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)


def _plot_losses(ax: Axes, labelled: dict[str, Any]) -> None:
    curves = [_smooth(result.losses, shortest=1) for result in labelled.values()]
    finals = [curve[np.isfinite(curve)][-1] for _, curve in curves if np.isfinite(curve).any()]
    reference = min(finals, default=0.0)
    if max(np.nanmax(curve, initial=reference) for _, curve in curves) > reference + 10:
        ax.set_yscale("symlog", linthresh=1.0)
    for i, ((label, result), (steps, curve)) in enumerate(
        zip(labelled.items(), curves, strict=True)
    ):
        losses, color = np.asarray(result.losses, np.float64) - reference, f"C{i}"
        every_step = np.arange(1, len(losses) + 1)
        marker, outcome = STOP_MARKERS[getattr(result, "converged", None)]
        text = f"{label}: {outcome} at step {len(losses):,}"
        if (is_bad := ~np.isfinite(losses)).any():
            text += f", {is_bad.sum():,} not finite"
            top = np.full(is_bad.sum(), 0.98)
            ax.plot(every_step[is_bad], top, "|", color=color, transform=ax.get_xaxis_transform())
        ax.plot(every_step, losses, color=color, alpha=0.15, linewidth=0.5, zorder=1)
        ax.plot(steps, curve - reference, color=color, marker=marker, markevery=[-1], label=text)
    ax.update_datalim([(1, -1), (1, 2)])  # Noise well within a nat looks as small as it is.
    ax.autoscale_view()
    ax.set_ylabel(f"loss above\n{reference:,.2f} (nats)")
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False)


def plot_sites(report: Diagnosis, var_names: Sequence[str] | None = None) -> Figure:
    """Plot the guide against the corrected draws, one panel a site, on the unconstrained scale.

    A site of one entry gets two histograms. A larger one gets each entry's 90% interval under the
    guide, over the band of the corrected ones, for up to 40 entries, labelled by their index.

    Args:
        report: What `diagnose` returned. Without chains, the weighted draws stand in.
        var_names: The sites to show. The default is the worst 12.

    Returns:
        The Matplotlib figure.
    """
    import matplotlib.pyplot as plt

    if not report.comparisons:
        raise ValueError("Nothing has corrected these draws. Use diagnose(..., refine=True).")
    worst = [name for name in worst_first(report) if name in report.comparisons]
    names = worst[:12] if var_names is None else [*np.atleast_1d(var_names)]
    if unknown := [name for name in names if name not in report.comparisons]:
        raise ValueError(f"var_names has {unknown}, but there are only {[*report.comparisons]}.")
    columns = min(len(names), 3)
    rows, label = -(-len(names) // columns), "chains" if report.num_gradients else "weighted"
    size = 3.6 * columns, 2.5 * rows + 0.4
    figure, axes = plt.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
    for ax in axes.flat[len(names) :]:
        ax.remove()
    for ax, name in zip(axes.flat, names, strict=False):
        (guide, better, weights, labels), site = report.comparisons[name], report.sites[name]
        if guide.shape[1] == 1:
            low, high = np.nanquantile(np.append(guide, better), [0.001, 0.999])
            edges = np.linspace(low, high, 31)
            ax.hist(better[:, 0], edges, density=True, weights=weights, alpha=0.45, label=label)
            ax.hist(guide[:, 0], edges, density=True, histtype="step", color="C1", label="guide")
            ax.set_yticks([])
            ax.locator_params("x", nbins=5)
        else:
            levels = [0.05, 0.5, 0.95]
            band = np.quantile(better, levels, 0, weights=weights, method="inverted_cdf")
            order = np.argsort(band[1]) if guide.shape[1] > _IN_ORDER else np.arange(guide.shape[1])
            shown = order[:: -(-guide.shape[1] // 40)]
            (low, _, high), x = band[:, shown], np.arange(len(shown))
            own = np.nanquantile(guide[:, shown], levels, 0)
            ax.bar(x, high - low, 0.9, low, alpha=0.45, label=label)
            ax.errorbar(x, own[1], np.diff(own, axis=0), fmt=".", color="C1", lw=1, label="guide")
            ax.use_sticky_edges = False
            ticks = slice(None, None, -(-len(shown) // 20))
            turned = 90 if sum(map(len, np.array(labels)[shown][ticks])) > 24 else 0
            ax.set_xticks(x[ticks], np.array(labels)[shown][ticks], rotation=turned, fontsize=8)
            ax.set_xlabel("entry" + ", in the order of the medians" * (guide.shape[1] > _IN_ORDER))
        errors = f"off by {site.mean_error:.2f} sd, sd ratio {site.sd_ratio:.2f}"
        ax.set_title(f"{name}: {site.verdict}\n{errors}", fontsize=10)
    figure.supxlabel("on the unconstrained scale, where a positive latent is its log", fontsize=10)
    handles = axes[0, 0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=2, frameon=False)
    return figure
