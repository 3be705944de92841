"""A finished comparison, as tables and a plot."""

import dataclasses
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from calib_jax.metrics import METRICS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"} | {x: f"\\{x}" for x in "&%$#_{}"}
# By test set, size, method and metric: [draws, 1 + parts], on all rows and then without each part of a jackknife.
Scores = dict[tuple[str | None, int, str, str], np.ndarray]


class Row(NamedTuple):
    size: int
    method: str
    metric: str
    mean: float
    change: float
    low: float
    high: float
    values: np.ndarray
    test: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` returns. Printing it gives the Markdown table.

    Attributes:
        rows: for each `.size`, `.method` and `.metric`: the `.mean` of the draws' `.values`, and its `.change` from the
            baseline with the interval `.low` to `.high`. `.test` is a name from `tests`, or None for the rows that a
            draw left over, which come first. `pandas.DataFrame(rows)` makes a table of them.
        baseline: its name.
        confidence: the intervals' level.
    """

    rows: tuple[Row, ...]
    baseline: str
    confidence: float
    _scores: Scores = dataclasses.field(default_factory=dict, repr=False)

    def to_markdown(self) -> str:
        """Each mean, and in brackets its change from the baseline with the interval.

        Returns:
            A Markdown table above its caption.
        """
        return markdown_table([list(map(as_markdown, cells)) for cells in self._table()], self._caption())

    def to_latex(self) -> str:
        """The table of `to_markdown`.

        Returns:
            A LaTeX `tabular`, which needs no package.
        """
        table = self._table()
        header, *body = (" & ".join(map(as_latex, cells)) + r" \\" for cells in table)
        body = [re.sub(r"(?<=[( \[])-(?=\d|inf)", "$-$", line) for line in body]
        begin = r"\begin{tabular}{r" + "l" * (len(table[0]) - 1) + "}"
        lines = [
            f"% {as_latex(self._caption())}",
            begin,
            r"\hline",
            header,
            r"\hline",
            *body,
            r"\hline",
            r"\end{tabular}",
        ]
        return "\n".join(lines)

    def plot(self, ax: "Axes | None" = None, *, metric: str | None = None, test: str | None = None) -> "Axes":
        """Draw each method's change from the baseline by size, in the first metric or in `metric`.

        `test` picks one of the further test sets.

        Returns:
            The axes. Save their `.figure`.
        """
        from calib_jax.plots._figures import panels

        metric = self.rows[0].metric if metric is None else metric
        check_among("metric", metric, (row.metric for row in self.rows))
        check_among("test", test, (row.test for row in self.rows))
        shown = sorted((row for row in self.rows if (row.metric, row.test) == (metric, test)), key=lambda row: row.size)
        ax = panels(1, 1, width=6.5, height=3.8)[1][0, 0] if ax is None else ax
        others = [name for name in dict.fromkeys(row.method for row in shown) if name != self.baseline]
        handles: list = [ax.axhline(0, color="0.4", linewidth=1)]
        for number, method in enumerate(others):
            size, change, high = np.array([(x.size, x.change, x.high) for x in shown if x.method == method]).T
            beside = 1.04 ** (number - (len(others) - 1) / 2)  # so that the bars do not hide each other
            handles.append(ax.errorbar(size * beside, change, high - change, marker="o", markersize=4, capsize=2))
        sizes = sorted({row.size for row in shown})
        ax.set(xscale="log", xlabel="Validation rows", ylabel=as_plot_text(f"Change in {metric_label(metric)}"))
        ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
        ax.minorticks_off()
        ax.legend(
            handles,
            [as_plot_text(name) for name in (self.baseline, *others)],
            frameon=False,
            loc="upper left",
            bbox_to_anchor=(1, 1),
        )
        return ax

    def __str__(self) -> str:
        return self.to_markdown()

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def _table(self) -> list[list[str]]:
        lines: dict[tuple, list[str]] = {}
        has_tests = self.rows[-1].test is not None
        for row in self.rows:
            interval = f" [{row.low:+.4f}, {row.high:+.4f}]" if np.isfinite(row.low) else ""
            change = "" if row.method == self.baseline or np.isnan(row.change) else f" ({row.change:+.4f}{interval})"
            about = [f"{row.size:,}", str(row.method)] + has_tests * ["(held out)" if row.test is None else row.test]
            lines.setdefault((row.test, row.size, row.method), about).append(f"{row.mean:.4f}{change}")
        header = ["Rows", "Method"] + has_tests * ["Test set"]
        return [[*header, *map(metric_label, dict.fromkeys(row.metric for row in self.rows))], *lines.values()]

    def _caption(self) -> str:
        return (
            f"Means of {len(self.rows[0].values)} draws. In brackets: the change from {self.baseline}, with its paired "
            f"{100 * self.confidence:g}% interval."
        )


def paired_change(scores: np.ndarray, baseline: np.ndarray, confidence: float) -> tuple[float, float, float]:
    """The mean paired difference, and Welch's interval from its two sources of noise."""
    from scipy.special import stdtrit

    with np.errstate(invalid="ignore"):  # an infinite NLL has no interval
        differences = scores - baseline
        by_draw, without_part = differences[:, 0], differences[:, 1:].mean(axis=0)
        freedom = np.array([len(by_draw), len(without_part)]) - 1
        variances = np.array([by_draw.var() / freedom[0], without_part.var() * freedom[1]])
        degrees = variances.sum() ** 2 / np.sum(variances**2 / freedom) if variances.any() else 1
        reach, change = stdtrit(degrees, (1 + confidence) / 2) * np.sqrt(variances.sum()), by_draw.mean()
        return float(change), float(change - reach), float(change + reach)


def check_among(name: str, value: Any, known: Iterable[Any]) -> None:
    if value not in (known := list(dict.fromkeys(known))):
        raise ValueError(f"{name} must be one of {known}, got {value!r}.")


def markdown_table(cells: list[list[str]], caption: str) -> str:
    """The cells are escaped already."""
    header, *body = ("| " + " | ".join(line) + " |" for line in cells)
    return "\n".join([header, "|---" * len(cells[0]) + "|", *body, "", as_markdown(caption)])


def metric_label(metric: str) -> str:
    return METRICS[metric].label if metric in METRICS else str(metric)


def as_markdown(text: str) -> str:
    return re.sub(r"[\\|*`<$~&]|\b_|_\b|(?<=\])\(", r"\\\g<0>", " ".join(text.split()))


def as_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))  # type: ignore[arg-type]


def as_plot_text(text: str) -> str:
    return str(text).replace("$", r"\$")
