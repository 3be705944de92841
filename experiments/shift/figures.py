"""The paper's Figures 2 to 5. Dashed lines and pale bars are without TTA."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from calib_jax.plots._figures import panels
from experiments.common.results import LABELS, column, distinct, where
from experiments.shift.hekler import CLEAN, FITS, Row


def _style(method: str, tta: int) -> dict[str, Any]:
    return {"color": f"C{list(FITS).index(method)}", "label": method + " + TTA" * tta}


def _lines(ax: Any, rows: Any, x: str, metric: str) -> None:
    for method in distinct(rows, "method"):
        for tta in (0, 1):
            line = where(rows, method=method, tta=tta)
            ax.plot(column(line, x), column(line, metric), "o-" if tta else "--", markersize=3, **_style(method, tta))


def _bars(ax: Any, rows: Any, metric: str) -> None:
    for index, (method, tta) in enumerate((method, tta) for method in FITS for tta in (0, 1)):
        bars = where(rows, method=method, tta=tta)
        ax.bar(
            np.arange(len(bars)) + (index - 4.5) * 0.085,
            column(bars, metric),
            0.085,
            alpha=1 if tta else 0.4,
            **_style(method, tta),
        )
    ax.set(xticks=range(len(bars)), xticklabels=column(bars, "set"), ylabel=LABELS[metric])


def _with_legend(figure: Figure) -> Figure:
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(FITS), frameon=False
    )
    return figure


def by_severity(rows: list[Row]) -> Figure:
    datasets = distinct(rows, "dataset")
    figure, axes = panels(len(datasets), 3, width=4, height=3.4)
    for row_axes, dataset in zip(axes, datasets, strict=True):
        for ax, metric in zip(row_axes, ("accuracy", "ece", "brier"), strict=True):
            _lines(ax, where(rows, dataset=dataset), "severity", metric)
            ax.set(xlabel="Severity", title=f"{dataset}: {LABELS[metric]}")
    return _with_legend(figure)


def by_corruption(rows: list[Row]) -> Figure:
    datasets = distinct(rows, "dataset")
    figure, axes = panels(len(datasets), 1, width=14, height=3.8)
    for ax, dataset in zip(axes[:, 0], datasets, strict=True):
        _bars(ax, where(rows, dataset=dataset), "ece")
        ax.set(title=f"{dataset}: mean over severities and networks", xmargin=0.01)
        ax.set_xticklabels([label.get_text().replace("_", "\n") for label in ax.get_xticklabels()], fontsize=8)
    return _with_legend(figure)


def by_site(rows: list[Row]) -> Figure:
    figure, axes = panels(2, 3, width=4)
    named = [row | {"set": "In-distribution"} if row["set"] == CLEAN else row for row in rows]
    for ax, metric in zip(axes.flat, ("brier", "nll", "ece", "accuracy", "balanced_accuracy", "auroc"), strict=True):
        _bars(ax, named, metric)
    return _with_legend(figure)


def by_validation_size(rows: list[Row]) -> Figure:
    datasets = distinct(rows, "dataset")
    figure, axes = panels(1, len(datasets), width=4.2, height=3.8)
    for ax, dataset in zip(axes[0], datasets, strict=True):
        _lines(ax, where(rows, dataset=dataset), "percent", "brier")
        ax.set(xlabel="Share of the validation set (%)", ylabel="Brier", title=dataset)
    return _with_legend(figure)
