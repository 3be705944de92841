"""Conformal sets."""

from typing import TYPE_CHECKING, Any

import numpy as np

from calib_jax import conformal
from calib_jax._core.numerics import at_label
from calib_jax._core.types import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def set_sizes(ax: "Axes", sets: ArrayLike, labels: ArrayLike, **style: Any) -> "Axes":
    """Draw the share of `sets`, booleans [N, C], of each size, split by whether they hold the label [N].

    Returns:
        `ax`, with the bars and a legend on it.
    """
    covered = float(conformal.coverage(sets, labels))
    sizes = np.sum(sets, axis=-1).ravel()
    hits = np.ravel(at_label(np.asarray(sets), np.asarray(labels, int)))  # type: ignore[arg-type]
    held, missed = (np.bincount(sizes, x) / len(sizes) for x in (hits, ~hits))
    ax.bar(range(len(held)), held, **{"label": f"holds the true class ({covered:.1%})", **style})
    ax.bar(range(len(held)), missed, bottom=held, color="#c05621", hatch="///", edgecolor="white", label="misses it")
    ax.set(xlabel="Classes in the set", ylabel="Share of rows", ylim=(0, 1.25 * (held + missed).max()))
    ax.locator_params(axis="x", integer=True)
    ax.legend(frameon=False)
    return ax
