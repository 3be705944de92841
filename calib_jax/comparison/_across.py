"""A comparison on several data sets, as a paper reports it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from calib_jax._core.progress import progress_bar
from calib_jax._core.types import Array
from calib_jax.comparison import _ranks
from calib_jax.comparison._compare import checked_baseline, checked_rows, compare, metric_functions, named, named_sets
from calib_jax.comparison._result import (
    Comparison,
    as_latex,
    as_markdown,
    as_plot_text,
    check_among,
    markdown_table,
    metric_label,
    paired_change,
)
from calib_jax.metrics import METRICS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Best = Literal["lowest", "highest", "nearest 0"]
_AS_LOSS: dict[str, Callable] = {"lowest": np.positive, "highest": np.negative, "nearest 0": np.abs}
_BEST: dict[str, Best] = {
    **dict.fromkeys(("nll", "brier", "aurc", "mce"), "lowest"),
    **dict.fromkeys(("ece", "classwise_ece", "equal_mass_ece", "debiased_ece", "smooth_ece"), "lowest"),
    **dict.fromkeys(("accuracy", "balanced_accuracy", "auroc", "failure_auroc"), "highest"),
    **dict.fromkeys(("signed_ece", "deviation_from_calibration"), "nearest 0"),
}
_MOST_DECIMALS = 6


class _Cell(NamedTuple):
    text: str
    is_bold: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Ranking:
    """What `compare_across` returns. Printing it gives the Markdown tables.

    Ranks and tests take one number from each data set, the mean over its draws. So more draws never count as more
    data sets. `size` may be left out where there is only one.

    Attributes:
        comparisons: each data set's `Comparison`, by name.
        best: for each metric, whether its best value is the "lowest", the "highest" or the one "nearest 0".
        confidence: the level of the ties and of the critical difference.

    References:
        Demšar, Statistical comparisons of classifiers over multiple data sets, 2006.
    """

    comparisons: Mapping[str, Comparison]
    best: Mapping[str, Best]
    confidence: float

    def mean_ranks(self, metric: str | None = None, size: int | None = None) -> dict[str, float]:
        """Rank the methods on each data set from 1, in the first metric or in `metric`. Ties share their mean rank.

        Returns:
            Each method's mean rank by name, in the order of `fits`.
        """
        ranks = _ranks.ranks(self._losses(*self._one(metric, size)))
        return dict(zip(self._methods, ranks.mean(axis=0).tolist(), strict=True))

    def paired_tests(self, metric: str | None = None, size: int | None = None) -> tuple[_ranks.PairedTest, ...]:
        """Test each pair of methods over the data sets, by Wilcoxon's two-sided signed-rank test.

        Under six data sets, no p-value can fall below 0.05.

        Returns:
            For each `.first` and `.second` method: on how many data sets the first `.wins` and has `.losses`, the
            `.p_value`, and the `.adjusted_p_value`, which allows for the number of pairs by Holm's method.
        """
        return _ranks.paired_tests(self._losses(*self._one(metric, size)), self._methods)

    @property
    def critical_difference(self) -> float:
        """By how much two mean ranks must differ, by Nemenyi's test, or for two methods by the sign test."""
        return _ranks.critical_difference(len(self.comparisons), len(self._methods), self.confidence)

    def plot(self, ax: "Axes | None" = None, *, metric: str | None = None, size: int | None = None) -> "Axes":
        """Draw the critical-difference diagram. A bar joins methods whose mean ranks are not shown to differ.

        It shows the first metric and the first size, unless you name others.

        Returns:
            The axes. Save their `.figure`.
        """
        from calib_jax.plots._figures import panels

        metric, size = self._chosen(metric, size)[0]
        names, ranks = zip(*sorted(self.mean_ranks(metric, size).items(), key=lambda pair: pair[1]), strict=True)
        width = 4.5 + 0.17 * max(len(str(name)) for name in names)
        ax = panels(1, 1, width=width, height=1.5 + 0.2 * len(names))[1][0, 0] if ax is None else ax
        _ranks.draw_diagram(ax, list(map(as_plot_text, names)), ranks, self.critical_difference)
        about = f"{len(self.comparisons)} data set{'s' * (len(self.comparisons) > 1)}, {size:,} validation rows"
        ax.set_xlabel(as_plot_text(f"Mean rank in {metric_label(metric)}: {about}"))
        return ax

    def to_markdown(self, metric: str | None = None, size: int | None = None) -> str:
        """A row for each data set and a column for each method, with the best and its ties in bold.

        Returns:
            A Markdown table with its caption for each metric and size, or for those that you name.
        """

        def written(cell: _Cell) -> str:
            return f"**{as_markdown(cell.text)}**" if cell.is_bold else as_markdown(cell.text)

        return "\n\n".join(
            markdown_table([list(map(written, line)) for line in self._table(*chosen)], self._caption(*chosen))
            for chosen in self._chosen(metric, size)
        )

    def to_latex(self, metric: str | None = None, size: int | None = None) -> str:
        """The tables of `to_markdown`, for a paper.

        Returns:
            LaTeX `table` environments, which need the package booktabs.
        """
        return "\n\n".join(
            _booktabs(self._table(*chosen), self._caption(*chosen)) for chosen in self._chosen(metric, size)
        )

    def __str__(self) -> str:
        return self.to_markdown()

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    @property
    def _methods(self) -> list[str]:
        return list(dict.fromkeys(row.method for row in next(iter(self.comparisons.values())).rows))

    def _chosen(self, metric: str | None, size: int | None) -> list[tuple[str, int]]:
        all_sizes = list(dict.fromkeys(row.size for row in next(iter(self.comparisons.values())).rows))
        metrics, sizes = list(self.best) if metric is None else [metric], all_sizes if size is None else [size]
        check_among("metric", metrics[0], self.best)
        check_among("size", sizes[0], all_sizes)
        return list(itertools.product(metrics, sizes))

    def _one(self, metric: str | None, size: int | None) -> tuple[str, int]:
        chosen = self._chosen(metric, size)
        if len(sizes := sorted({size for _, size in chosen})) > 1:
            raise ValueError(f"Ranks are for one size. Pass size=, one of {sizes}.")
        return chosen[0]

    def _scores(self, metric: str, size: int) -> list[np.ndarray]:
        """For each data set, [methods, draws, 1 + parts]."""
        keys = [(None, size, method, metric) for method in self._methods]
        return [np.array([each._scores[key] for key in keys]) for each in self.comparisons.values()]

    def _losses(self, metric: str, size: int) -> np.ndarray:
        means = np.array([scores[..., 0].mean(axis=1) for scores in self._scores(metric, size)])
        if np.isnan(means).any():
            dataset, method = np.argwhere(np.isnan(means))[0]
            raise ValueError(
                f"{metric} is NaN for {self._methods[method]!r} on {list(self.comparisons)[dataset]!r}, so it has no "
                "rank. Leave out that metric or that data set."
            )
        return _AS_LOSS[self.best[metric]](means)

    def _table(self, metric: str, size: int) -> list[list[_Cell]]:
        lines = [list(map(_Cell, ["Data set", *map(str, self._methods)]))]
        all_scores, all_losses = self._scores(metric, size), self._losses(metric, size)
        for name, scores, losses in zip(self.comparisons, all_scores, all_losses, strict=True):
            # The same decimals throughout, unless a data set's figures are so small that they need more.
            decimals = max(min(_decimals(all_losses, digits=4), 3), _decimals(losses, digits=2))
            texts = [f"{mean:z.{decimals}f}" for mean in scores[..., 0].mean(axis=1)]
            bold = {texts[place] for place in self._best_and_ties(scores, losses, self.best[metric])}
            lines.append([_Cell(str(name)), *(_Cell(text, text in bold) for text in texts)])
        ranks, tests = self.mean_ranks(metric, size), self.paired_tests(metric, size)
        leader = min(ranks, key=ranks.__getitem__)
        against = {frozenset(test[:2]): test.adjusted_p_value for test in tests}
        p_values = (_p_value(against[frozenset((leader, name))]) if name != leader else "" for name in ranks)
        return [
            *lines,
            [_Cell("Mean rank"), *(_Cell(f"{rank:.2f}", rank == ranks[leader]) for rank in ranks.values())],
            list(map(_Cell, ["Adjusted p", *p_values])),
        ]

    def _best_and_ties(self, scores: np.ndarray, losses: np.ndarray, best: Best) -> list[int]:
        """On one data set. They end at the first method that is clearly worse, or mere noise would earn a tie."""
        if best == "nearest 0":
            scores = scores * np.sign(scores[..., :1].mean(axis=1, keepdims=True))
        winner, *rivals = np.argsort(losses).tolist()
        level = 1 - (1 - self.confidence) / len(rivals)  # Bonferroni's

        def is_tied(rival: int) -> bool:
            _, low, high = paired_change(scores[rival], scores[winner], level)
            return low <= 0 <= high

        return [winner, *itertools.takewhile(is_tied, rivals)]

    def _caption(self, metric: str, size: int) -> str:
        return (
            f"{metric_label(metric)} ({self.best[metric]} is best) with {size:,} validation rows, as the mean of "
            f"{self._scores(metric, size)[0].shape[1]} draws. In bold: the best, and the runners-up that paired "
            f"intervals at a joint level of {100 * self.confidence:g}% do not separate from it. Last row: Wilcoxon's "
            "test over the data sets against the method with the best mean rank, with Holm's adjustment for all pairs."
        )


def _decimals(values: np.ndarray, *, digits: int) -> int:
    """Those that give the median of `values` so many significant digits."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return min(max(digits - 1 - math.floor(math.log10(np.median(sizes))), 0), _MOST_DECIMALS) if len(sizes) else 3


def _p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def _booktabs(table: list[list[_Cell]], caption: str) -> str:
    def number(cell: _Cell) -> str:
        text = cell.text.replace("-", "$-$").replace("<", "$<$").replace("inf", r"$\infty$")
        return rf"\textbf{{{text}}}" if cell.is_bold else text

    def line(cells: list[str]) -> str:
        # A bracket or a star at the start would be read as an option of the break or the rule above.
        return "{}" * cells[0].startswith(("[", "*")) + " & ".join(cells) + r" \\"

    header = line([as_latex(cell.text) for cell in table[0]])
    body = [line([as_latex(name.text), *map(number, cells)]) for name, *cells in table[1:]]
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{as_latex(caption)}}}",
            r"\medskip",
            rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *body[:-2], r"\midrule", *body[-2:], r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
        ]
    )


def compare_across(
    fits: Mapping[str, Any],
    datasets: Mapping[str, tuple],
    *,
    sizes: Sequence[int] = (50, 200),
    draws: int = 20,
    metrics: Sequence[str] | Mapping[str, Callable[..., Array]] = ("nll", "brier", "ece", "accuracy"),
    best: Mapping[str, Best] | None = None,
    baseline: str | None = None,
    confidence: float = 0.95,
    seed: int = 0,
    progress: bool = True,
) -> Ranking:
    """Run `compare` on each of several data sets, and rank the methods over them. Not for use under `jit`.

    The tests take the data sets for independent, which seeds, splits or corruptions of one data set are not.

    Args:
        fits: two or more, by name, as for `compare`.
        datasets: by name, `(logits, labels)` or `(logits, labels, groups)`, as for `compare`. Their sizes and classes
            may differ.
        sizes: numbers of validation rows.
        draws: validation sets of each size.
        metrics: names from `metrics.METRICS`, or by name a JAX function `metric(logits, labels, *, weights)`.
        best: by the name of each metric of your own, "lowest", "highest" or "nearest 0".
        baseline: the fit that each data set's `Comparison` compares the others with.
        confidence: the level of intervals, ties and the critical difference.
        seed: fixes the draws.
        progress: show a bar on long runs.

    Returns:
        A `Ranking`, with mean ranks, tests, tables and a diagram.

    Examples:
        >>> fits = {"none": cj.calibrators.fit_identity, "TS": cj.calibrators.fit_temperature}
        >>> sets = {f"gap {gap}": ([[gap, 0.0]] * 400, [0, 0, 0, 1] * 100) for gap in (4.0, 6.0)}
        >>> cj.compare_across(fits, sets, sizes=[50], metrics=["nll"]).mean_ranks("nll", size=50)
        {'none': 2.0, 'TS': 1.0}
    """
    sets, directions = named_sets("datasets", datasets), _directions(metric_functions(metrics), best or {})
    checked_baseline(fits, baseline)
    if not sets or len(fits) < 2:
        raise ValueError("A ranking needs at least one data set and two fits.")
    for name, (logits, labels, _) in sets.items():  # before any long work
        with named(f"datasets[{name!r}]"):
            checked_rows(logits, labels, fits)
    options: dict[str, Any] = {"sizes": sizes, "draws": draws, "metrics": metrics, "baseline": baseline}
    options |= {"confidence": confidence, "seed": seed, "progress": False}
    comparisons = {}
    with progress_bar("Comparing data sets", len(sets), progress) as bar:
        for name, (logits, labels, groups) in sets.items():
            with named(f"datasets[{name!r}]"):
                comparisons[name] = compare(fits, logits, labels, groups=groups, **options)
            bar.update()
    return Ranking(comparisons, directions, confidence)


def _directions(functions: Mapping[str, Callable[..., Array]], stated: Mapping[str, Best]) -> dict[str, Best]:
    known = {METRICS[name].function: best for name, best in _BEST.items() if name in METRICS}
    directions = {}
    for name, function in functions.items():
        direction = stated.get(name, known.get(getattr(function, "func", function)))  # through a partial
        if direction is None or direction not in _AS_LOSS:
            raise ValueError(
                f"Say which {name} is best: pass best={{{name!r}: 'lowest'}}, or 'highest' or 'nearest 0'."
            )
        directions[name] = direction
    return directions
