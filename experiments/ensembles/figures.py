"""The paper's seven figures."""

from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import calib_jax as cj
from experiments.common.drawing import line_with_band, panels, spread, with_legend
from experiments.common.results import LABELS, MAIN_METRICS, Row, column, distinct, where
from experiments.ensembles.methods import FITS, Ensemble


def _curve(ax: Any, logits: Any, labels: np.ndarray, **style: Any) -> None:
    # Fewer bins than the tables use, and none with under 0.5% of the rows, so that curves are legible.
    cj.plots.reliability(ax, logits, labels, num_bins=12, gap=True, min_count=len(labels) / 200, **style)


def _members(ax: Any, logits: Any, labels: np.ndarray, color: str, label: str) -> None:
    for index, member in enumerate(logits):
        _curve(ax, member, labels, color=color, alpha=0.3, marker="", linewidth=1, label=None if index else label)


def members_and_pool(ensembles: dict[str, Ensemble]) -> Figure:
    figure, axes = panels(1, len(ensembles), sharey=True)
    for ax, (title, ensemble) in zip(axes[0], ensembles.items(), strict=True):
        _members(ax, ensemble.test, ensemble.labels, "C0", "members")
        _curve(ax, cj.ensembles.mean_pool(ensemble.test), ensemble.labels, color="C3", label="mean pool")
        ax.set_title(title)
    return with_legend(figure)


def by_distance(rows: list[Row]) -> Figure:
    """Without signed ECE, whose tenths scatter by as much as they rise."""
    figure, axes = panels(2, 3, width=3.4, height=2.7, sharey="col")
    for row_axes, method in zip(axes, "AB", strict=True):
        for ax, name in zip(row_axes, ("nll", "entropy", "error"), strict=True):
            for alpha in distinct(rows, "mixup"):
                line_with_band(ax, where(rows, method=method, mixup=alpha), "quantile", name, label=f"mixup {alpha}")
            ax.set(xlabel="Quantile of distance", title=f"{LABELS.get(name, 'Error')}, method {method}")
    return with_legend(figure)


def single_networks(datasets: dict[str, dict[float, Ensemble]]) -> Figure:
    figure, axes = panels(1, len(datasets), width=5, height=3.6, sharey=True)
    for ax, (dataset, by_mixup) in zip(axes[0], datasets.items(), strict=True):
        for index, (alpha, arm) in enumerate(by_mixup.items()):
            _members(ax, arm.test[1:], arm.labels, f"C{index}", "")
            _curve(ax, arm.test[0], arm.labels, color=f"C{index}", label=f"mixup {alpha:g}")
        ax.set_title(f"{dataset}: single networks")
    return with_legend(figure)


def own_and_shared_temperatures(ensembles: dict[str, Ensemble]) -> Figure:
    """Each member's temperature, and the shared one, is its median over the draws."""
    figure, axes = panels(1, len(ensembles), width=4, sharey=True)
    for ax, (dataset, ensemble) in zip(axes[0], ensembles.items(), strict=True):
        own, shared = (
            jax.tree.map(lambda x: np.median(x, axis=0).astype(x.dtype), ensemble.fits(method)) for method in "BC"
        )
        scaled = ensemble.test / own.calibrators.temperature[:, None, None]
        _members(ax, scaled, ensemble.labels, "C0", "members, own temperatures")
        _members(ax, ensemble.test / shared.temperature, ensemble.labels, "C1", "members, shared temperature")
        _curve(ax, own(ensemble.test), ensemble.labels, color="navy", label="method B")
        _curve(ax, shared(ensemble.test), ensemble.labels, color="C3", label="method C")
        ax.set_title(dataset)
    return with_legend(figure)


def methods(rows: list[Row]) -> Figure:
    datasets, pools = distinct(rows, "dataset"), list(filter(None, distinct(rows, "pool")))
    figure, axes = panels(len(datasets), 4, width=3.2, height=2.5)
    for row_axes, dataset in zip(axes, datasets, strict=True):
        for ax, name in zip(row_axes, MAIN_METRICS, strict=True):
            for index, pool in enumerate(pools):
                line = where(rows, dataset=dataset, pool=pool)
                ax.errorbar(
                    np.arange(4) + (index - (len(pools) - 1) / 2) * 0.6 / len(pools),
                    column(line, name),
                    spread(line, name),
                    fmt="o",
                    markersize=4,
                    label=f"{pool} pool",
                )
            ax.axhline(
                where(rows, dataset=dataset, pool="")[0][name], color="C3", linestyle="--", label="single model with TS"
            )
            ax.set(xticks=range(4), xticklabels=["A", *FITS], title=f"{dataset}: {LABELS[name]}")
    return with_legend(figure)


def mixup_ratios(rows: list[Row]) -> Figure:
    """Without ECE, whose ratio varies between draws by more than its size."""
    figure, axes = panels(1, 3, width=3.2)
    for ax, name in zip(axes[0], ("accuracy", "nll", "brier"), strict=True):
        line_with_band(ax, rows, "mixup", name)
        ax.axhline(1, color="0.5", linestyle=":")
        ax.set(xlabel="Mixup alpha", title=f"{LABELS[name]}, ratio to no mixup")
    return figure


def by_size(rows: list[Row]) -> Figure:
    figure, axes = panels(1, 4, width=3)
    for ax, name in zip(axes[0], MAIN_METRICS, strict=True):
        for method in FITS:
            line_with_band(ax, where(rows, method=method), "members", name, label=f"method {method}")
        ax.set(xlabel="Members", xticks=distinct(rows, "members"), title=LABELS[name])
    return with_legend(figure)
