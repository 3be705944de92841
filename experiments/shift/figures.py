"""The paper's Figures 2 to 5. Dashed lines and pale bars are without TTA."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.common.drawing import line_with_band, panels, spread, with_legend
from experiments.common.results import LABELS, Row, column, distinct, where
from experiments.shift.hekler import CLEAN

_FLOOR = {"color": "black", "label": "ECE's floor"}


def _by_network(rows: list[Row]) -> dict[str, list[Row]]:
    pairs = sorted({(row["dataset"], row["network"]) for row in rows})
    return {f"{dataset}, {network}": where(rows, dataset=dataset, network=network) for dataset, network in pairs}


def _series(rows: list[Row]) -> list[tuple[list[Row], int, dict[str, Any]]]:
    return [
        (where(rows, method=method, tta=tta), tta, {"color": f"C{index}", "label": method + " + TTA" * tta})
        for index, method in enumerate(distinct(rows, "method"))
        for tta in (0, 1)
    ]


def _floor(rows: list[Row], x: str) -> list[float]:
    return [column(where(rows, **{x: place}), "ece_floor").mean() for place in distinct(rows, x)]


def _bars(ax: Any, rows: list[Row], metric: str) -> None:
    series, places = _series(rows), np.arange(len(distinct(rows, "set")))
    width = 0.85 / len(series)
    for index, (bars, tta, style) in enumerate(series):
        offset, errors = (index - (len(series) - 1) / 2) * width, spread(bars, metric)
        options = {"yerr": errors, "error_kw": {"linewidth": 0.6}} if np.isfinite(errors).any() else {}
        ax.bar(places + offset, column(bars, metric), width, alpha=1 if tta else 0.4, **style, **options)
    if metric == "ece":
        ax.hlines(_floor(rows, "set"), places - 0.45, places + 0.45, linestyles=":", **_FLOOR)
    ax.set(xticks=places, xticklabels=distinct(rows, "set"), ylabel=LABELS[metric])


def by_severity(rows: list[Row], gains: list[Row]) -> Figure:
    networks, gains_of = _by_network(rows), _by_network(gains)
    figure, axes = panels(len(networks), 3, width=4, height=3.2)
    for (*row_axes, last), (name, own) in zip(axes, networks.items(), strict=True):
        for ax, metric in zip(row_axes, ("accuracy", "ece"), strict=True):
            for line, tta, style in _series(own):
                line_with_band(ax, line, "severity", metric, "o-" if tta else "--", **style)
            ax.set(xlabel="Severity", ylabel=LABELS[metric], title=name)
        row_axes[1].plot(distinct(own, "severity"), _floor(own, "severity"), ":", **_FLOOR)
        for index, method in enumerate(distinct(own, "method")):
            line_with_band(last, where(gains_of[name], method=method), "severity", "brier_change", color=f"C{index}")
        last.axhline(0, color="0.5", linewidth=1)
        last.set(xlabel="Severity", ylabel="Change in Brier with TTA", title=name)
    return with_legend(figure)


def by_corruption(rows: list[Row]) -> Figure:
    networks = _by_network(rows)
    figure, axes = panels(len(networks), 1, width=14, height=3.4)
    for ax, (name, own) in zip(axes[:, 0], networks.items(), strict=True):
        # An ECE that its floor nearly fills shows only noise.
        _bars(ax, own, "ece" if column(own, "ece_floor").mean() < 0.75 * column(own, "ece").mean() else "brier")
        ax.set(title=f"{name}: mean over severities", xmargin=0.01)
        ax.set_xticklabels([label.get_text().replace("_", "\n") for label in ax.get_xticklabels()], fontsize=8)
    return with_legend(figure)


def by_site(rows: list[Row]) -> Figure:
    networks = _by_network([row | {"set": "Home"} if row["set"] == CLEAN else row for row in rows])
    figure, axes = panels(len(networks), 4, width=3.6, height=3.6)
    for row_axes, (name, own) in zip(axes, networks.items(), strict=True):
        for ax, metric in zip(row_axes, ("brier", "nll", "ece", "balanced_accuracy"), strict=True):
            _bars(ax, own, metric)
            ax.set_title(name)
    return with_legend(figure)


def by_validation_size(rows: list[Row]) -> Figure:
    networks = _by_network(rows)
    figure, axes = panels(1, len(networks), width=3.8, height=3.8)
    for ax, (name, own) in zip(axes[0], networks.items(), strict=True):
        for line, tta, style in _series(own):
            line_with_band(ax, line, "percent", "brier", "o-" if tta else "--", **style)
        ax.set(xlabel="Share of the validation set (%)", ylabel="Brier", title=name)
    return with_legend(figure)
