"""One picture of the summary: how each remedy changes NLL."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.common.drawing import panels, with_legend
from experiments.common.results import Row, Tables, column, where
from experiments.shift.sites.analysis import METHODS
from experiments.shift.sites.presets import HOSPITALS

_MOST_SHOWN = 40  # percent; plain re-estimation goes far beyond


def all_figures(run: Any, preset: Any, logits: Any, tables: Tables) -> dict[str, Figure]:
    rows = tables["summary"]
    kinds = {
        "Corrupted and clean images": [row for row in rows if row["dataset"] not in HOSPITALS],
        "Hospitals": [row for row in rows if row["dataset"] in HOSPITALS],
    }
    kinds = {title: chosen for title, chosen in kinds.items() if chosen}
    figure, axes = panels(1, len(kinds), width=6.5, height=8)
    for ax, (title, chosen) in zip(axes[0], kinds.items(), strict=True):
        _draw(ax, chosen)
        ax.set(title=title, xlabel="change in NLL from TS alone (%); lower is better")
    return {"summary": with_legend(figure, 1 + len(kinds))}


def _draw(ax: Any, rows: list[Row]) -> None:
    names = [_name(row) for row in where(rows, method=METHODS[0])]
    for index, method in enumerate(METHODS[1:]):
        own = where(rows, method=method)
        change, low, high = (column(own, f"nll_change_percent{end}") for end in ("", "_low", "_high"))
        places, colour, is_shown = np.arange(len(own)) + (index - 2) / 7, f"C{index}", change <= _MOST_SHOWN
        ax.hlines(places[is_shown], low[is_shown], np.minimum(high, _MOST_SHOWN)[is_shown], colour, lw=1)
        ax.plot(change[is_shown], places[is_shown], "o", color=colour, markersize=4, label=method)
        for place, beyond in zip(places[~is_shown], change[~is_shown], strict=True):
            ax.text(_MOST_SHOWN, place, f"{beyond:+.0f}% →", color=colour, ha="right", va="center", fontsize=8)
    ax.axvline(0, color="black", lw=0.8)
    ax.set_yticks(range(len(names)), names)
    ax.set_yticks(np.arange(len(names)) + 0.5, minor=True)
    ax.grid(False, axis="y")
    ax.grid(True, "minor", axis="y")
    ax.set(xlim=(None, _MOST_SHOWN + 1), ylim=(len(names) - 0.5, -0.5))


def _name(row: Row) -> str:
    if row["dataset"] not in HOSPITALS:
        return f"{row['network']}, {row['set']},\n{row['shares']}"
    return f"{row['set']}, at home" if row["dataset"] == row["set"] else f"{row['dataset']} to\n{row['set']}"
