"""Which calibrator should one use? Test NLL over temperature scaling's, on random validation sets of real logits."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import calib_jax as cj

DRAWS = {50: 100, 200: 20, 2000: 5}  # validation rows: draws. The rest of a file is its test set.
HARM = 1.05  # of the NLL without calibration
_NAMED = ("structured-matrix", "vector", "ensemble-temperature", "venn-abers", "temperature+isotonic")
FITS: dict[str, Any] = {
    "TS": cj.calibrators.fit_temperature,
    "uncalibrated": cj.calibrators.fit_identity,
    "Bayesian": cj.calibrators.fit_bayesian,
    "Bayesian, top class kept": functools.partial(cj.calibrators.fit_bayesian, keep_top_class=True),
    "auto": lambda logits, labels: cj.selection.select_calibrator(logits, labels).fitted,
} | {cj.calibrators.METHODS[name].label: cj.calibrators.METHODS[name].fit for name in _NAMED}


def measure(path: Path, fits: dict[str, Any], draws: dict[int, int]) -> pd.DataFrame:
    """For each size and method: mean NLL over TS's, and the share of draws that did harm."""
    with np.load(path) as file:
        logits, labels = file["logits"], file["labels"]
    records = []
    for size in (size for size in draws if size < len(labels)):
        rows = cj.compare(fits, logits, labels, sizes=[size], draws=draws[size], metrics=["nll"]).rows
        nll = {row.method: row.values for row in rows}
        records += [
            (path.stem, size, method, x.mean() / nll["TS"].mean(), np.mean(x > HARM * nll["uncalibrated"]))
            for method, x in nll.items()
        ]
    return pd.DataFrame(records, columns=["set", "size", "method", "ratio", "harm"])


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    """By method and size: the geometric mean and the worst of the sets' ratios, and the share of harmful draws."""
    return results.groupby(["method", "size"], sort=False).agg(
        mean=("ratio", lambda x: np.exp(np.log(x).mean())), worst=("ratio", "max"), harm=("harm", "mean")
    )


def _print_table(title: str, cells: pd.DataFrame) -> None:
    lines = [(title, *cells.columns), ("---",) * (1 + cells.shape[1]), *cells.fillna("").itertuples()]
    print(*("| " + " | ".join(map(str, line)) + " |" for line in lines), "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds .npz files of logits [N, C] and labels [N]")
    if not (paths := sorted(parser.parse_args().folder.glob("*.npz"))):
        parser.error("the folder holds no .npz file")
    parts = []
    for path in paths:
        parts.append(measure(path, FITS, DRAWS))
        jax.clear_caches()  # each file has shapes of its own
    results = pd.concat(parts)
    summary = summarise(results)
    cells = summary.apply(lambda row: f"{row['mean']:.3f} ({row['worst']:.2f})", axis=1).unstack()
    cells[f"Harm at {min(DRAWS)}"] = summary.harm.xs(min(DRAWS), level="size").map("{:.1%}".format)
    _print_table("Method", cells.loc[list(FITS)])
    shown = results[results.method.isin(["Bayesian", "auto", "SMS"])]
    by_set = shown.groupby(["set", "method"], sort=False).ratio.agg(lambda x: " / ".join(map("{:.2f}".format, x)))
    _print_table("Set", by_set.unstack())


if __name__ == "__main__":
    main()
