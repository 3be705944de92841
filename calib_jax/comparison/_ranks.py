"""Ranks of methods over data sets, their tests, and the diagram of Demšar (2006).

Losses are [data sets, methods], and lower is better.
"""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import stats

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class PairedTest(NamedTuple):
    first: str
    second: str
    wins: int
    losses: int
    p_value: float
    adjusted_p_value: float


def are_tied(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether two metrics differ by no more than float32's rounding."""
    return np.isclose(np.minimum(first, second), np.maximum(first, second), rtol=1e-6, atol=0)


def ranks(losses: np.ndarray) -> np.ndarray:
    """From 1 for the best. Tied methods share the mean of their ranks."""
    own, other = losses[:, :, None], losses[:, None, :]
    return 0.5 + np.where(are_tied(own, other), 0.5, other < own).sum(axis=2)


def paired_tests(losses: np.ndarray, methods: Sequence[str]) -> tuple[PairedTest, ...]:
    """Wilcoxon's signed-rank test of each pair, without the data sets on which it is tied, and Holm's adjustment."""
    found = []
    for (first, own), (second, other) in itertools.combinations(zip(methods, losses.T, strict=True), 2):
        differs = ~are_tied(own, other)
        gains = np.sign(other[differs] - own[differs]) * stats.rankdata(np.abs(other[differs] - own[differs]))
        p_value = float(stats.wilcoxon(gains).pvalue) if len(gains) > 1 else 1.0
        found.append((first, second, int((gains > 0).sum()), int((gains < 0).sum()), p_value))
    p_values = np.array([pair[-1] for pair in found])
    order, adjusted = np.argsort(p_values), np.empty(len(found))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(found), 0, -1)).clip(None, 1)
    return tuple(PairedTest(*pair, float(p_value)) for pair, p_value in zip(found, adjusted, strict=True))


def critical_difference(datasets: int, methods: int, confidence: float) -> float:
    """Nemenyi's least significant difference between two mean ranks."""
    if methods == 2:  # then this is the sign test, which the normal approximation makes far too bold on few data sets
        wins = stats.binom.ppf((1 + confidence) / 2, datasets, 0.5) + 1
        return float(2 * wins / datasets - 1)
    reach = stats.studentized_range.ppf(confidence, methods, np.inf)
    return float(reach * math.sqrt(methods * (methods + 1) / (12 * datasets)))


def alike(ordered: Sequence[float], critical: float) -> list[tuple[int, int]]:
    """The first and last place of each longest run of rising mean ranks that differ by less than `critical`."""
    ends = [int(np.searchsorted(ordered, rank + critical - 1e-9)) - 1 for rank in ordered]
    return [(start, end) for start, end in enumerate(ends) if end > max([start, *ends[:start]])]


def draw_diagram(ax: "Axes", names: Sequence[str], mean_ranks: Sequence[float], critical: float) -> None:
    """With the best method first in `names`, and on the left. Heights are in lines of text below the axis."""
    count, runs = len(names), alike(mean_ranks, critical)
    left, first_line = -(-count // 2), 1 + 0.4 * len(runs)
    for place, (name, rank) in enumerate(zip(names, mean_ranks, strict=True)):
        side, edge, line = (-1, 0.9, place) if place < left else (1, count + 0.1, count - 1 - place)
        ax.plot([rank, rank, edge], [0, first_line + line, first_line + line], color="0.35", lw=0.9)
        where = {"xytext": (4 * side, 0), "textcoords": "offset points", "annotation_clip": False}
        align = "right" if side < 0 else "left"
        ax.annotate(f"{name} ({rank:.2f})", (edge, first_line + line), ha=align, va="center", **where)  # type: ignore[arg-type]
    for line, (start, end) in enumerate(runs):
        ax.plot([mean_ranks[start], mean_ranks[end]], [0.5 + 0.4 * line] * 2, color="black", lw=3.5)
    fits = critical <= count - 1
    if fits:
        ax.plot([1, 1 + critical], [-1.6, -1.6], "|-", color="black", lw=1)
    words = f"CD = {critical:.2f}" + ("" if fits else ", more than any ranks can differ")
    ax.text(1 + min(critical, count - 1) / 2, -1.9, words, ha="center", va="bottom")
    ax.set(xlim=(1, count), ylim=(first_line + left - 0.5, -2.9), xticks=range(1, count + 1), yticks=[])
    for line2d in ax.lines:
        line2d.set_clip_on(False)
    ax.grid(False)
    ax.xaxis.tick_top()
    ax.spines[["left", "right", "bottom"]].set_visible(False)
    ax.spines["top"].set(visible=True, position=("data", 0))
