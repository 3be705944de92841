"""Figures that never touch pyplot's global state or need a screen."""

from typing import Any

from matplotlib.figure import Figure

from calib_jax._core.atomic import PICTURE, PathLike, atomic_write, check_output


def panels(rows: int, columns: int, *, width: float = 3.6, height: float = 3.0, **options: Any) -> tuple[Figure, Any]:
    """A figure and its [rows, columns] array of axes."""
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
        ax.set_axisbelow(True)
    return figure, axes


def save_png(figure: Figure, path: PathLike) -> None:
    check_output(path, kind=PICTURE)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=90)
