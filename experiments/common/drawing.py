"""What the studies' figures share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

import calib_jax as cj
from experiments.common.results import Row, column

_STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25}


def panels(rows: int, columns: int, width: float = 3.6, height: float = 3.0, **options: Any) -> tuple[Figure, Any]:
    with matplotlib.rc_context(_STYLE | {"axes.axisbelow": True}):
        figure = Figure((width * columns, height * rows), layout="constrained")
        return figure, figure.subplots(rows, columns, squeeze=False, **options)


def with_legend(figure: Figure, columns: int = 6) -> Figure:
    entries: dict[str, Any] = {}
    for ax in figure.axes:
        entries |= {label: handle for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}
    figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=columns, frameon=False)
    return figure


def spread(rows: Sequence[Row], name: str) -> np.ndarray:
    """Between seeds if there are several, and otherwise whatever the table gives."""
    return np.array([row.get(f"{name}_seed_sd", row.get(f"{name}_sd", np.nan)) for row in rows])


def line_with_band(ax: Any, rows: Sequence[Row], x: str, y: str, marks: str = "o-", **style: Any) -> None:
    places, values = column(rows, x).astype(float), column(rows, y)
    (line,) = ax.plot(places, values, marks, markersize=3, **style)
    ax.fill_between(
        places, values - spread(rows, y), values + spread(rows, y), color=line.get_color(), alpha=0.15, lw=0
    )


def save_figure(figure: Figure, stem: Path) -> list[Path]:
    """As a picture for pages, and as a vector file for papers."""
    paths = [stem.with_suffix(".png"), stem.with_suffix(".pdf")]
    for path, metadata in zip(paths, ({}, {"CreationDate": None}), strict=True):
        with cj.storage.atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=90, metadata=metadata)
    return paths
