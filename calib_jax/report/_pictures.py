"""The pages' plots, each as the address of an image that holds its own data."""

import base64
import io
import itertools
import textwrap
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from calib_jax import plots
from calib_jax.plots._figures import panels
from calib_jax.predictions._compare import LOWER_IS_BETTER
from calib_jax.predictions._evaluate.result import Evaluation
from calib_jax.predictions._evaluate.risks import DECISION_THRESHOLDS, Curves, net_benefit_of_all
from calib_jax.predictions._evaluate.sites import MEASURES

Line = tuple[Curves, dict[str, Any]]  # with its style

_SIDES: dict[str, dict[str, Any]] = {
    "before": {"color": "#c05621", "linestyle": "--"},
    "after": {"color": "#2b6cb0", "linestyle": "-"},
}
# Okabe and Ito's colours, for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#444444")
DASHES = ("-", "--", "-.", (0, (4, 1, 1, 1, 1, 1)), (0, (6, 1)), (0, (2, 1)))
GUIDE: dict[str, Any] = {"color": "0.45", "linewidth": 1}


def address(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def top_class(evaluation: Evaluation) -> list[str]:
    """Reliability, the histogram of confidence, and risk against coverage."""
    made = [panels(1, 1, width=3.2, height=2.9) for _ in range(3)]
    reliability, histogram, risk = (axes[0, 0] for _, axes in made)
    labels, num_bins = evaluation.labels, evaluation.summary["num_bins"]
    weights = np.float32(evaluation._figures[0].weights)
    for side, logits in evaluation.logits.items():
        plots.reliability(reliability, logits, labels, num_bins=num_bins, weights=weights, label=side, **_SIDES[side])
        plots.confidence_histogram(histogram, logits, num_bins=num_bins, weights=weights, label=side, **_SIDES[side])
        plots.risk_coverage(risk, logits, labels, weights=weights, label=side, **_SIDES[side])
    referral = evaluation.summary.get("referral")
    if referral:
        risk.axhline(referral["max_risk"], linestyle=":", label="risk limit", **GUIDE)
        if referral["risk"] is not None:
            risk.plot(referral["coverage"], referral["risk"], "ko", label="threshold")
    for ax in (reliability, histogram, risk):
        ax.legend(frameon=False, loc="upper left")
    return [address(figure) for figure, _ in made]


def _sides(evaluation: Evaluation) -> list[Line]:
    names = {
        "before": "before calibration" if len(evaluation.logits) > 1 else "these risks",
        "after": "after calibration",
    }
    return [(curves, {"label": names[side], **_SIDES[side]}) for side, curves in evaluation._curves[None].items()]


def calibration(evaluation: Evaluation) -> str:
    """A panel for each side: its curve above the distribution of its risks."""
    lines = _sides(evaluation)
    figure, axes = panels(
        2, len(lines), width=4.4 if len(lines) > 1 else 5.6, height=2.0, height_ratios=(3, 1), sharex="col"
    )
    for (curves, style), (top, bottom) in zip(lines, axes.T, strict=True):
        reach = _calibration_curves(top, [(curves, style | {"linestyle": "-", "label": "smooth curve, 95% band"})])
        top.plot(*curves.tenths, "o", color=style["color"], markersize=4, label="tenths of the cases")
        top.set(title=style["label"].capitalize() if len(lines) > 1 else "", xlabel="")
        top.legend(frameon=False, loc="upper left", fontsize="small")
        for counts, sign, colour in zip(curves.histogram, (1, -1), (style["color"], "0.55"), strict=True):
            bottom.stairs(sign * counts / max(counts.max(), 1), curves.histogram_edges, fill=True, color=colour)
        bottom.set(xlabel="Predicted risk", yticks=[-0.5, 0.5], yticklabels=["negative", "positive"], xlim=(0, reach))
        bottom.grid(visible=False, axis="y")
    return address(figure)


def ranking(evaluation: Evaluation) -> str:
    """The ROC curve beside the decision curve."""
    figure, ((roc, benefit),) = panels(1, 2, width=4.4, height=3.3)
    lines, figures = _sides(evaluation), evaluation.summary["positive"][list(evaluation.logits)[-1]]
    _roc_curves(roc, lines)
    marked = {(row["specificity"], row["sensitivity"]): row["threshold"] for row in figures["thresholds"]}
    for (specificity, sensitivity), threshold in marked.items() if figures["auroc"] is not None else ():
        roc.plot(1 - specificity, sensitivity, "ko", markersize=4)
        roc.annotate(f"{100 * threshold:g}%", (1 - specificity, sensitivity), (5, -11), textcoords="offset points")
    of_all = net_benefit_of_all(figures["prevalence"], DECISION_THRESHOLDS)
    benefit.plot(DECISION_THRESHOLDS, of_all, linestyle=":", label="treat all", **GUIDE)
    _decision_curves(benefit, lines, figures)
    benefit.legend(frameon=False, fontsize="small")
    return address(figure)


def by_subgroup(evaluation: Evaluation, column: str) -> str:
    """The three curves of the largest subgroups, for the last side."""
    side, parts = list(evaluation.logits)[-1], evaluation.summary["subgroups"][column]
    largest = sorted(parts, key=lambda part: -part["rows"])[: len(COLOURS)]
    names = [part["name"] for part in parts if part in largest]
    styles = ({"color": colour, "linestyle": dashes} for colour, dashes in zip(COLOURS, DASHES, strict=True))
    lines = [(evaluation._curves[column, name][side], style) for name, style in zip(names, styles, strict=False)]
    figure, ((curve, roc, benefit),) = panels(1, 3, width=3.1, height=3.2)
    _calibration_curves(curve, lines)
    _roc_curves(roc, lines)
    handles = _decision_curves(benefit, lines, evaluation.summary["positive"][side])
    texts = list(map(_short, names))
    figure.legend(handles, texts, loc="outside upper center", ncols=3 if len(names) > 4 else 4, frameon=False)
    return address(figure)


def forest(sites: dict[str, Any]) -> str:
    """A panel for each figure, with a line for each site, for their average and for a new site."""
    rows, count = sites["sites"], len(sites["sites"])
    figure, (axes,) = panels(1, len(sites["pooled"]), width=3.0, height=1.3 + 0.27 * count, sharey=True)
    for ax, (name, pooled) in zip(axes, sites["pooled"].items(), strict=True):
        values, lows, highs = np.array([[row[name], *row["intervals"][name]] for row in rows], float).T
        ax.hlines(np.arange(count), lows, highs, color=COLOURS[0])
        ax.plot(values, np.arange(count), "s", color=COLOURS[0], markersize=4)
        ideal = MEASURES[name].ideal
        if ideal is not None:
            ax.axvline(ideal, linestyle=":", **GUIDE)
        ax.margins(x=0.3)
        reach = ax.get_xlim()  # the sites set it, because with few of them a new one's range is all but endless
        if pooled["mean"] is not None:
            for height, key, colour in ((count, "interval", "k"), (count + 1, "new_site", "#c53030")):
                span = np.nan_to_num(np.array(pooled[key], float), nan=np.inf)
                ax.hlines(height, *span.clip(*reach), color=colour, linewidth=2)
                for end, marker, is_beyond in zip(reach, "<>", (span[0] < reach[0], span[1] > reach[1]), strict=True):
                    if is_beyond:
                        ax.plot(end, height, marker, color=colour, clip_on=False)
            ax.plot(pooled["mean"], count, "kD", markersize=5)
        ax.set(xlabel=MEASURES[name].label, xlim=reach, ylim=(count + 1.6, -0.6))
    axes[0].set_yticks(np.arange(count + 2), [*(_short(row["name"]) for row in rows), "Average site", "A new site"])
    return address(figure)


def differences(result: Evaluation) -> str:
    rows, curves = result.summary["figures"], result._curves
    figure, (axes,) = panels(1, 2 if curves else 1, width=4.5 if curves else 9, height=3.3 if curves else 2)
    signs = np.array([-1 if row["name"] in LOWER_IS_BETTER else 1 for row in rows])
    gains, lows, highs = signs * np.array([[row["difference"], *row["interval"]] for row in rows], float).T
    axes[0].hlines(np.arange(len(rows)), lows, highs, color=COLOURS[0])
    axes[0].plot(gains, np.arange(len(rows)), "s", color=COLOURS[0], markersize=4)
    axes[0].axvline(0, **GUIDE)
    axes[0].set(xlabel="Gain of the new model", ylim=(len(rows) - 0.5, -0.5))
    axes[0].set_yticks(np.arange(len(rows)), [row["label"] for row in rows])
    axes[0].locator_params(axis="x", nbins=5)
    if curves:
        styles = {"old": _SIDES["before"], "new": _SIDES["after"], "treat all": GUIDE | {"linestyle": ":"}}
        for name, curve in curves.items():
            axes[1].plot(DECISION_THRESHOLDS, curve, label=name, **styles[name])
        axes[1].axhline(0, label="treat none", **GUIDE)
        top = max(curves["treat all"][0], 1 / result.summary["rows"])
        reach = np.clip(max(3 * top, rows[-1]["threshold"]), 0.05, 1)
        axes[1].set(xlabel="Threshold", ylabel="Net benefit", xlim=(0, reach), ylim=(-0.35 * top, 1.08 * top))
        axes[1].xaxis.set_major_formatter(PercentFormatter(1))
        axes[1].legend(frameon=False, fontsize="small")
    return address(figure)


def _short(name: str) -> str:
    """A user's name for something, as plain text that fits."""
    name = "".join(filter(str.isprintable, name))
    return ((name if len(name) < 30 else f"{name[:27]}...") or "(blank)").replace("$", r"\$")


def _in_percent(ax: Any) -> None:
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


def _calibration_curves(ax: Any, lines: list[Line]) -> float:
    """Returns how far the axis of risk reaches."""
    ax.plot([0, 1], [0, 1], linestyle=":", **GUIDE)
    for curves, style in lines:
        smooth = curves.smooth
        if smooth:
            ax.plot(smooth.risk, smooth.observed, **style)
            if smooth.band:
                ax.fill_between(smooth.risk, *smooth.band, color=style["color"], alpha=0.3 / (1 + len(lines)), lw=0)
    reach = max(curves.histogram_edges[-1] for curves, _ in lines)
    shown = itertools.chain(*((x.tenths[1].max(), x.smooth.observed.max() if x.smooth else 0) for x, _ in lines))
    ax.set(xlabel="Predicted risk", ylabel="Observed rate", xlim=(0, reach), ylim=(0, 1.02 * max(reach, *shown)))
    _in_percent(ax)
    return reach


def _roc_curves(ax: Any, lines: list[Line]) -> None:
    ax.plot([0, 1], [0, 1], linestyle=":", **GUIDE)
    for curves, style in lines:
        if curves.roc is not None:
            ax.plot(*curves.roc, **style)
    ax.set(xlabel="1 - specificity", ylabel="Sensitivity", xlim=(-0.01, 1), ylim=(0, 1.02))
    _in_percent(ax)


def _decision_curves(ax: Any, lines: list[Line], figures: dict[str, Any]) -> list[Any]:
    ax.axhline(0, label="treat none", **GUIDE)
    handles = [ax.plot(DECISION_THRESHOLDS, curves.net_benefit, **style)[0] for curves, style in lines]
    top = max(max(curves.net_benefit.max() for curves, _ in lines), 1 / figures["rows"])
    reach = np.clip(max(3 * figures["prevalence"], figures["thresholds"][-1]["threshold"]), 0.05, 1)
    ax.set(xlabel="Threshold", ylabel="Net benefit", xlim=(0, reach), ylim=(-0.35 * top, 1.08 * top))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return handles


_ALARM: dict[str, Any] = {"color": "#c53030", "linewidth": 1.2}
_MOST_PROMISES = 4


def evidence(summary: dict[str, Any]) -> str:
    """Of the checks that came nearest to an alarm."""
    figure, ((ax,),) = panels(1, 1, width=8.8, height=3.4)
    checks, times = summary["evidence"]["checks"], _times(summary["evidence"]["dates"])
    shown = sorted(checks, key=lambda name: -max(checks[name]))[: len(COLOURS)]
    for name, colour, dashes in zip(shown, COLOURS, DASHES, strict=False):
        ax.plot(times, np.minimum(checks[name], 1e3), color=colour, linestyle=dashes, label=_label(name, 45))
    ax.axhline(1, linestyle=":", label="the level that raises an alarm", **_ALARM)
    ax.set(yscale="log", ylabel="Evidence of a fault", ylim=(None, 2e3))
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    _with_dates(ax, summary)
    return address(figure)


def rates(summary: dict[str, Any]) -> str:
    """A panel for each promise, and for what was predicted."""
    names = list(dict.fromkeys(name for period in summary["rates"] for name in period["rates"]))
    promises = [name for name in names if name in summary["evidence"]["checks"]]
    promises = sorted(promises, key=lambda name: -max(summary["evidence"]["checks"][name]))[:_MOST_PROMISES]
    names = promises + [name for name in names if name not in summary["evidence"]["checks"]]
    figure, axes = panels(len(names), 1, width=8.8, height=1.8, sharex=True)
    for ax, name in zip(axes[:, 0], names, strict=True):
        periods = [period for period in summary["rates"] if name in period["rates"]]
        times, rows = _times([period["date"] for period in periods]), [period["rates"][name] for period in periods]
        ax.vlines(times, *np.transpose([row["interval"] for row in rows]), color=COLOURS[0], alpha=0.45)
        ax.plot(times, [row["observed"] for row in rows], "o", color=COLOURS[0], markersize=4, label="observed")
        label = "allowed" if name in promises else "predicted"
        ax.plot(times, [row["expected"] for row in rows], "_-", color=COLOURS[1], label=label)
        title = f"Failures of the promised {name}" if name in promises else f"The share of {name}"
        ax.set_title(_label(title, 110), loc="left", fontsize="medium")
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
        _with_dates(ax, summary)
    return address(figure)


def drift(summary: dict[str, Any]) -> str:
    figure, ((ax,),) = panels(1, 1, width=8.8, height=2.2)
    periods = summary["drift"]
    distances = [period["statistic"] / period["limit"] for period in periods]
    ax.plot(_times([period["date"] for period in periods]), distances, "o-", color=COLOURS[0], markersize=4)
    ax.axhline(1, linestyle=":", label="the most that chance usually gives", **GUIDE)
    ax.set(ylabel="Change of pattern", ylim=(0, 1.25 * max(1, *distances)))
    ax.legend(frameon=False, fontsize="small", loc="upper left")
    _with_dates(ax, summary)
    return address(figure)


def _times(texts: list[str]) -> np.ndarray:
    return np.array(texts, "datetime64[s]")


def _label(text: str, width: int) -> str:
    return textwrap.fill("".join(filter(str.isprintable, text)), width, max_lines=2).replace("$", r"\$")


def _with_dates(ax: Any, summary: dict[str, Any]) -> None:
    for alarm in summary["alarms"][:1]:
        ax.axvline(_times([alarm["date"]])[0], **_ALARM)
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))
