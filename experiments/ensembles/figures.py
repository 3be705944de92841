"""The paper's seven figures."""

from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import calib_jax as cj
from calib_jax.plots._figures import panels
from experiments.common.results import LABELS, MAIN_METRICS, column, distinct, where
from experiments.ensembles.methods import FITS, POOLS, Ensemble
from experiments.ensembles.tables import Row


def _curve(ax: Any, logits: Any, labels: np.ndarray, **style: Any) -> None:
    # Fewer bins than the tables use, and none with under 0.5% of the rows, so that curves are legible.
    cj.plots.reliability(ax, logits, labels, num_bins=12, gap=True, min_count=len(labels) / 200, **style)


def _members(ax: Any, logits: Any, labels: np.ndarray, color: str, label: str) -> None:
    for index, member in enumerate(logits):
        _curve(ax, member, labels, color=color, alpha=0.3, marker="", linewidth=1, label=None if index else label)


def _with_legend(figure: Figure, ax: Any) -> Figure:
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure


def members_and_pool(ensembles: dict[str, Ensemble]) -> Figure:
    figure, axes = panels(1, len(ensembles), sharey=True)
    for ax, (title, ensemble) in zip(axes[0], ensembles.items(), strict=True):
        _members(ax, ensemble.test, ensemble.labels, "C0", "members")
        _curve(ax, cj.ensembles.mean_pool(ensemble.test), ensemble.labels, color="C3", label="mean pool")
        ax.set_title(title)
    return _with_legend(figure, axes[0, 0])


def by_distance(rows: list[Row], distance: np.ndarray) -> Figure:
    figure, axes = panels(2, 5, width=2.9, height=2.7, sharey="col")
    for row_axes, method in zip(axes, "AB", strict=True):
        for ax, name in zip(row_axes, ("signed_ece", "nll", "entropy", "error"), strict=False):
            for alpha in distinct(rows, "mixup"):
                line = where(rows, method=method, mixup=alpha)
                ax.plot(column(line, "quantile"), column(line, name), "o-", markersize=3, label=f"mixup {alpha}")
            ax.set(xlabel="Quantile of distance", title=f"{LABELS.get(name, 'Error')}, method {method}")
    axes[0, 4].hist(distance, 40, color="0.5")
    axes[0, 4].set(xlabel="Distance to the training set", title="Test images")
    axes[1, 4].remove()
    return _with_legend(figure, axes[0, 0])


def single_networks(datasets: dict[str, dict[float, Ensemble]]) -> Figure:
    figure, axes = panels(1, len(datasets), width=5, height=3.6, sharey=True)
    for ax, (dataset, by_mixup) in zip(axes[0], datasets.items(), strict=True):
        for index, (alpha, arm) in enumerate(by_mixup.items()):
            _members(ax, arm.test[1:], arm.labels, f"C{index}", "")
            _curve(ax, arm.test[0], arm.labels, color=f"C{index}", label=f"mixup {alpha:g}")
        ax.set_title(f"{dataset}: single networks")
    return _with_legend(figure, axes[0, 0])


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
    return _with_legend(figure, axes[0, 0])


def methods(rows: list[Row]) -> Figure:
    datasets = distinct(rows, "dataset")
    figure, axes = panels(len(datasets), 4, width=3.2, height=2.5)
    for row_axes, dataset in zip(axes, datasets, strict=True):
        for ax, name in zip(row_axes, MAIN_METRICS, strict=True):
            for index, pool in enumerate(POOLS):
                line = where(rows, dataset=dataset, pool=pool)
                ax.errorbar(
                    np.arange(4) + (index - 1) * 0.2,
                    column(line, name),
                    column(line, f"{name}_sd"),
                    fmt="o",
                    markersize=4,
                    label=f"{pool} pool",
                )
            ax.axhline(
                where(rows, dataset=dataset, pool="")[0][name], color="C3", linestyle="--", label="single model with TS"
            )
            ax.set(xticks=range(4), xticklabels=["A", *FITS], title=f"{dataset}: {LABELS[name]}")
    return _with_legend(figure, axes[0, 0])


def mixup_ratios(rows: list[Row]) -> Figure:
    figure, axes = panels(1, 4, width=3)
    for ax, name in zip(axes[0], MAIN_METRICS, strict=True):
        ax.errorbar(column(rows, "mixup").astype(float), column(rows, name), column(rows, f"{name}_sd"), fmt="o-")
        ax.axhline(1, color="0.5", linestyle=":")
        ax.set(xlabel="Mixup alpha", title=f"{LABELS[name]}, ratio to no mixup")
    return figure


def by_size(rows: list[Row]) -> Figure:
    figure, axes = panels(1, 4, width=3)
    for ax, name in zip(axes[0], MAIN_METRICS, strict=True):
        for index, method in enumerate(FITS):
            line = where(rows, method=method)
            ax.errorbar(
                column(line, "members") + (index - 1) * 0.15,
                column(line, name),
                column(line, f"{name}_sd"),
                fmt="o-",
                markersize=3,
                label=f"method {method}",
            )
        ax.set(xlabel="Members", xticks=distinct(rows, "members"), title=LABELS[name])
    return _with_legend(figure, axes[0, 0])
