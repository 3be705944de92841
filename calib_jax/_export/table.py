"""A lookup table from a model's single raw score to its risk and decisions, with test cases."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np

from calib_jax._core.atomic import Kind, PathLike, atomic_write, check_output
from calib_jax._core.formats import write_table
from calib_jax._core.tables import TEXT
from calib_jax._export.description import promise_of, risk_class, unused_name
from calib_jax.predictions._cutoffs import Cutoff, RawScale, cutoffs, cutoffs_in_words, has_claims

TABLE = Kind("a lookup table", rb"(\xef\xbb\xbf)?score_from,score_below,risk,largest_error,")
TESTS = Kind("a lookup table's test cases", rb"(\xef\xbb\xbf)?score,risk,([a-z_0-9]+,)*case\r?\n")
_ROUNDING = 2e-6  # of a risk, in float32 and in its six decimals
_CELLS_A_ROW = 8  # at least, so that a row can use most of the error that it is allowed
_SPREAD_OF_TESTS = 12


class NoTableError(ValueError):
    pass


@dataclasses.dataclass(frozen=True)
class Table:
    """Row i serves the scores from `edges[i]` to below `edges[i + 1]`."""

    scale: RawScale
    edges: np.ndarray
    risks: np.ndarray
    errors: np.ndarray
    rules: list[tuple[Any, list[Cutoff | None]]]  # each decision with its cut-offs

    def notes(self) -> list[str]:
        model = self.scale.model
        rules = (cutoffs_in_words(self.scale, *rule) for rule in self.rules)
        return [
            f"Look {self.scale.name} up unrounded, in the row where score_from <= score < score_below.",
            f"The risk is that of {model.class_names[risk_class(model)]}, as a fraction. It differs from the model's "
            f"by at most {self.errors.max():.6f}.",
            "A score that is missing, or that no row holds, has no risk: refer that case.",
            *filter(None, rules),
            f"The model's fingerprint is {model._fingerprint()}.",
            *(f"Promise: {line}" for line in promise_of(model, model.class_names).splitlines()),
        ]

    def decided(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """The columns that `write_calibrated` gives, by the stated cut-offs. NaN is referred."""
        columns, names = dict[str, np.ndarray](), self.scale.model.class_names
        for decision, found in self.rules:
            first, second = (np.zeros(len(scores), bool) if x is None else x.holds(scores) for x in found)
            for name, cells in decision._columns_of_claims(first, second, names).items():
                columns[unused_name("referral" if name == "decision" in columns else name, columns)] = cells
        return {name: cells.astype(TEXT) for name, cells in columns.items()}

    def columns(self) -> dict[str, np.ndarray]:
        rows, notes = len(self.risks), self.notes()
        # With fewer rows than notes, the last row takes the rest.
        notes = [*notes[: rows - 1], " ".join(notes[rows - 1 :]), *[""] * rows][:rows]
        ends = {"score_from": _exactly(self.edges[:-1]), "score_below": _exactly(self.edges[1:])}
        risks = {"risk": _in_decimals(self.risks), "largest_error": _in_decimals(self.errors)}
        return ends | risks | self.decided(self.edges[:-1]) | {"note": np.array(notes, TEXT)}

    def test_cases(self) -> dict[str, np.ndarray]:
        """What a correct lookup gives on and beside each cut-off, across the table, and for scores that it lacks."""
        starts = self.edges[:-1]
        spread = starts[np.linspace(0, len(starts) - 1, _SPREAD_OF_TESTS).astype(int)]
        cases = dict.fromkeys(spread.tolist(), "the start of a row")
        for edge in _stated_edges(self.rules):
            cases |= {_just_below(edge): "just below a cut-off", edge: "exactly on a cut-off"}
        inside = sorted(score for score in cases if self.edges[0] <= score < self.edges[-1])
        outside = {self.edges[0] - 1: "below the table", 2 * self.edges[-1]: "above the table", math.nan: "missing"}
        scores, absent = np.array(inside), np.full(len(outside), np.nan)
        risks = self.risks[np.searchsorted(self.edges, scores, side="right") - 1]
        return {
            "score": _exactly(np.array([*inside, *outside])),
            "risk": _in_decimals(np.concatenate([risks, absent])),
            **self.decided(np.concatenate([scores, absent])),
            "case": np.array([*map(cases.get, inside), *outside.values()], TEXT),
        }


def tabulate(model: Any, max_error: float) -> Table:
    """Raises NoTableError, or AmbiguousCutoffError if the map makes a cut-off ambiguous."""
    scale = RawScale.of(model)
    if scale is None:
        raise NoTableError("A table needs a model that was fitted on one binary score, in a single column.")
    own = [type(decision).__name__ for decision in model.decisions if not has_claims(decision)]
    if own:
        raise NoTableError(f"A table cannot state the cut-offs of a {own[0]}.")
    rules = [(decision, cutoffs(scale, decision)) for decision in model.decisions]
    lowest, highest = scale.grid()[[0, -1]]
    forced = [edge for edge in _stated_edges(rules) if lowest < edge <= highest or edge == scale.certainty]
    widest = 2 * (max_error - 2 * _ROUNDING)
    cells, low, high = _cells(scale, forced, widest / _CELLS_A_ROW)
    starts = _row_starts(low, high, np.isin(cells[:-1], forced), widest)
    low, high = np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)
    errors = np.ceil(((high - low) / 2 + _ROUNDING) * 1e6) / 1e6
    return Table(scale, cells[[*starts, -1]], ((low + high) / 2).round(6), errors, rules)


def tests_path(path: PathLike) -> Path:
    return Path(path).with_suffix(f".tests{Path(path).suffix}")


def write(path: PathLike, table: Table) -> None:
    check_output(path, kind=TABLE)
    check_output(tests_path(path), kind=TESTS)
    with atomic_write(path) as file, atomic_write(tests_path(path)) as tests:
        write_table(file, table.columns(), ",")
        write_table(tests, table.test_cases(), ",")


def _stated_edges(rules: list[tuple[Any, list[Cutoff | None]]]) -> list[float]:
    stated = (cutoff.stated for _, found in rules for cutoff in found if cutoff is not None)
    return [edge for edge in stated if edge is not None and math.isfinite(edge)]


def _cells(scale: RawScale, forced: list[float], widest: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split the scale until the risks within each cell differ by `widest` at most.

    Returns the cells' edges, which have few digits, and the lowest and the highest risk of each cell.
    """

    def risk(scores: np.ndarray) -> np.ndarray:
        return scale.through(lambda log_probs: np.exp(log_probs[:, risk_class(scale.model)], dtype=float), scores)

    grid = scale.grid()
    if math.isfinite(scale.certainty):  # each extreme is a cell of its own
        ends = [0, grid[0], scale.certainty, 1.000001 * scale.certainty]
    else:
        ends = [grid[0], grid[-1]]
    edges = np.unique([*ends, *forced, *map(_shortest_between, grid[:-2], grid[1:-1])])
    lasts = np.minimum(np.nextafter(edges[1:], -np.inf), scale.certainty)
    lasts[0] = 0 if edges[0] == 0 else lasts[0]
    starts, found = edges[:-1], []
    while len(starts):  # a jump of the map is followed down to the very float at which it lies
        low, high = np.sort(risk(np.concatenate([starts, lasts])).reshape(2, -1), axis=0)
        done = high - low <= widest
        found.append(np.stack([starts, low, high])[:, done])
        starts, lasts = starts[~done], lasts[~done]
        middles = np.array(
            [_shortest_between(0.75 * a + 0.25 * b, 0.25 * a + 0.75 * b) for a, b in zip(starts, lasts, strict=True)]
        )
        middles = middles.clip(np.nextafter(starts, np.inf), lasts)
        starts, lasts = np.concatenate([starts, middles]), np.concatenate([np.nextafter(middles, -np.inf), lasts])
    cells = np.concatenate(found, axis=1)
    starts, low, high = cells[:, cells[0].argsort()]
    return np.append(starts, edges[-1]), low, high


def _row_starts(low: np.ndarray, high: np.ndarray, forced: np.ndarray, widest: float) -> list[int]:
    """Each row takes cells until their risks would lie too far apart, or a cut-off comes."""
    starts, least, most = [0], low[0], high[0]
    for cell in range(1, len(low)):
        least, most = min(least, low[cell]), max(most, high[cell])
        if forced[cell] or most - least > widest:
            starts.append(cell)
            least, most = low[cell], high[cell]
    return starts


def _shortest_between(low: float, high: float) -> float:
    middle = (low + high) / 2
    roundings = (float(f"{middle:.{digits}e}") for digits in range(17))
    return next((x for x in roundings if low <= x <= high), middle)


def _just_below(edge: float) -> float:
    """Step below `edge` by an amount that a spreadsheet, with its 15 digits, still sees."""
    return float(f"{edge - 1e-13 * max(abs(edge), 1e-3 * (edge == 0)):.14e}")


def _exactly(scores: np.ndarray) -> np.ndarray:
    return np.array(["" if math.isnan(x) else repr(x) for x in scores.tolist()], TEXT)


def _in_decimals(risks: np.ndarray) -> np.ndarray:
    return np.array(["" if math.isnan(x) else f"{x:.6f}" for x in risks.tolist()], TEXT)
