"""A finished comparison, as tables and a plot."""

import dataclasses
import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from calib_jax.metrics import METRICS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"} | {x: f"\\{x}" for x in "&%$#_{}"}


class Row(NamedTuple):
    size: int
    method: str
    metric: str
    mean: float
    change: float
    low: float
    high: float
    values: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` returns. Printing it gives the Markdown table.

    Attributes:
        rows: for each `.size`, `.method` and `.metric`: the `.mean` of the draws' `.values`, and its `.change` from the
            baseline with the interval `.low` to `.high`. `pandas.DataFrame(rows)` makes a table of them.
        baseline: its name.
        confidence: the intervals' level.
    """

    rows: tuple[Row, ...]
    baseline: str
    confidence: float

    def to_markdown(self) -> str:
        """A table of each mean, and in brackets its change from the baseline with the interval."""
        header, *body = ("| " + " | ".join(map(_markdown, cells)) + " |" for cells in self._table())
        rule = "|---" * len(self._table()[0]) + "|"
        return "\n".join([header, rule, *body, "", _markdown(self._caption())])

    def to_latex(self) -> str:
        """The same table as a `tabular`, which needs no package."""
        table = self._table()
        header, *body = (" & ".join(map(_latex, cells)) + r" \\" for cells in table)
        body = [re.sub(r"(?<=[( \[])-(?=\d|inf)", "$-$", line) for line in body]
        begin = r"\begin{tabular}{r" + "l" * (len(table[0]) - 1) + "}"
        lines = [
            f"% {_latex(self._caption())}",
            begin,
            r"\hline",
            header,
            r"\hline",
            *body,
            r"\hline",
            r"\end{tabular}",
        ]
        return "\n".join(lines)

    def plot(self, ax: "Axes | None" = None, *, metric: str | None = None) -> "Axes":
        """Each method's change from the baseline by size, in the first metric or in `metric`. Save `.figure`."""
        from calib_jax.plots._figures import panels

        metric = self.rows[0].metric if metric is None else metric
        if not (shown := sorted((row for row in self.rows if row.metric == metric), key=lambda row: row.size)):
            raise ValueError(f"metric must be one of {sorted({row.metric for row in self.rows})}, got {metric!r}.")
        ax = panels(1, 1, width=6.5, height=3.8)[1][0, 0] if ax is None else ax
        others = [name for name in dict.fromkeys(row.method for row in shown) if name != self.baseline]
        handles: list = [ax.axhline(0, color="0.4", linewidth=1)]
        for number, method in enumerate(others):
            size, change, high = np.array([(x.size, x.change, x.high) for x in shown if x.method == method]).T
            beside = 1.04 ** (number - (len(others) - 1) / 2)  # so that the bars do not hide each other
            handles.append(ax.errorbar(size * beside, change, high - change, marker="o", markersize=4, capsize=2))
        sizes = sorted({row.size for row in shown})
        ax.set(xscale="log", xlabel="Validation rows", ylabel=_plain(f"Change in {_label(metric)}"))
        ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
        ax.minorticks_off()
        ax.legend(
            handles,
            [_plain(name) for name in (self.baseline, *others)],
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
        lines: dict[tuple[int, str], list[str]] = {}
        for row in self.rows:
            interval = f" [{row.low:+.4f}, {row.high:+.4f}]" if np.isfinite(row.low) else ""
            change = "" if row.method == self.baseline or np.isnan(row.change) else f" ({row.change:+.4f}{interval})"
            lines.setdefault((row.size, row.method), [f"{row.size:,}", str(row.method)]).append(
                f"{row.mean:.4f}{change}"
            )
        return [["Rows", "Method", *map(_label, dict.fromkeys(row.metric for row in self.rows))], *lines.values()]

    def _caption(self) -> str:
        return (
            f"Means of {len(self.rows[0].values)} draws. In brackets: the change from {self.baseline}, with its paired "
            f"{100 * self.confidence:g}% interval."
        )


def _label(metric: str) -> str:
    return METRICS[metric].label if metric in METRICS else str(metric)


def _markdown(text: str) -> str:
    return re.sub(r"[\\|*`<$~&]|\b_|_\b|(?<=\])\(", r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))  # type: ignore[arg-type]


def _plain(text: str) -> str:
    return str(text).replace("$", r"\$")
