"""NLL against cost, and the answers to the two questions. Bars are 95% intervals over seeds."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.baselines.presets import NAMES, Preset
from experiments.common.cache import Run
from experiments.common.drawing import panels, with_legend
from experiments.common.results import Row, Tables, column, distinct, where

_SETS = {"nll": "clean images", "corrupted_nll": "corrupted images"}
_STYLES = {
    name: {"color": colour, "marker": marker}
    for name, colour, marker in zip(NAMES.values(), ["k", *(f"C{i}" for i in range(7))], "osDv^PXh", strict=True)
}


def _reach(rows: list[Row], name: str) -> np.ndarray:
    return np.array([row.get(f"{name}_high", np.nan) - row[name] for row in rows])


def nll_against_cost(rows: list[Row]) -> Figure:
    figure, axes = panels(2, 2, width=5.2, height=3.7, sharey="row", width_ratios=(3, 2))
    methods = distinct(rows, "method")
    for (by_passes, by_training), (name, title) in zip(axes, _SETS.items(), strict=True):
        for index, method in enumerate(methods):
            own, style = where(rows, method=method), _STYLES[method] | {"markersize": 5, "linewidth": 1.2}
            members, views = where(own, views=1), where(own, members=own[-1]["members"])
            by_passes.plot(column(members, "passes"), column(members, name), label=method, **style)
            by_passes.plot(column(views, "passes"), column(views, name), linestyle=":", fillstyle="none", **style)
            whole, aside = members[-1:], 0.12 * (index - 2.5) * (members[-1]["training_runs"] == 1)
            by_training.errorbar(
                column(whole, "training_runs") + aside, column(whole, name), _reach(whole, name), **style
            )
        by_passes.plot([], [], "-", color="0.4", label="adding members")
        by_passes.plot([], [], ":", color="0.4", label="then adding views")
        by_passes.set_xscale("log", base=2)
        by_passes.xaxis.set_major_formatter("{x:.0f}")
        by_passes.set(xlabel="Passes an image", ylabel=f"Calibrated NLL, {title}")
        by_training.set(xlabel="Training runs (all members, no views)", xticks=distinct(rows, "training_runs"))
    return with_legend(figure, columns=5)


def differences(rows: list[Row], series: str, label: str, meaning: str) -> Figure:
    """`label` is filled in from a row, for each value of the column `series`."""
    methods = distinct(rows, "method")
    figure, axes = panels(1, 2, width=4.8, height=3.2, sharey=True)
    for ax, (name, title) in zip(axes[0], _SETS.items(), strict=True):
        for index, value in enumerate(distinct(rows, series)):
            own = where(rows, **{series: value})
            places = [methods.index(row["method"]) + 0.25 * index - 0.12 for row in own]
            ax.errorbar(column(own, name), places, xerr=_reach(own, name), fmt="o", label=label.format(**own[0]))
        ax.axvline(0, color="0.3", linewidth=1)
        ax.set(title=f"Change in NLL, {title}", xlabel=meaning, yticks=range(len(methods)), yticklabels=methods)
        ax.locator_params("x", nbins=5)
    axes[0, 0].invert_yaxis()
    return with_legend(figure)


def all_figures(run: Run, preset: Preset, logits: Any, tables: Tables) -> dict[str, Figure]:
    rows = {name: where(table, dataset=preset.tasks[0].data.dataset) for name, table in tables.items()}
    questions = {
        "order": ("views: {views}", "Below 0, pooling first is better"),
        "budget": ("members x views: {members} x {views}", "Below 0, views beat as many passes of members"),
    }
    drawn = {name: differences(rows[name], "views", *words) for name, words in questions.items() if rows[name]}
    return {"costs": nll_against_cost(rows["costs"])} | drawn
