"""How often the test of shift fires on clean batches, and what adapting does to ECE on corrupted sets."""

import argparse
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import calib_jax as cj

_BATCH_SIZES = (8, 32, 200, 2000)
_BATCHES_A_SIZE = 5
_FEW_LABELS = 50
_NOTICEABLE = 0.5  # points of ECE


class Corrupted(NamedTuple):
    clean_fires: bool
    fires: np.ndarray
    ece: dict[str, np.ndarray]  # by method, in percent for each set


def calibrated_rows(rng: np.random.Generator, count: int, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Log-probabilities, about calibrated at even shares, and labels. Classes and rows differ in difficulty."""
    classes = len(shares)
    labels = rng.choice(classes, count, p=shares / shares.sum())
    signal = (0.6 + np.sqrt(2 * np.log(classes))) * np.linspace(0.7, 1.3, classes) * rng.uniform(0.7, 1.3, (count, 1))
    logits = signal * (rng.normal(size=(count, classes)) + signal * (np.eye(classes)[labels] - 0.5))
    return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype(np.float32), labels


def false_alarms(classes: int, rows: int, validation_sets: int) -> float:
    """The share of clean batches, of several sizes and with class shares of 1 or 10 parts, on which the test fires."""
    rng, fired, most = np.random.default_rng(0), [], max(_BATCH_SIZES)
    for _ in range(validation_sets):
        reference = cj.shift.fit_reference(*calibrated_rows(rng, rows, np.ones(classes)))
        for size in _BATCH_SIZES * _BATCHES_A_SIZE:
            batch, _ = calibrated_rows(rng, size, np.where(rng.random(classes) < rng.random(), 10.0, 1.0))
            fired.append(reference.test(np.resize(batch, (most, classes)), weights=np.arange(most) < size).shifted)
    return float(np.mean(fired))


def on_corrupted_sets(val: Any, val_labels: Any, clean: Any, shifted: Any, labels: Any, **_: Any) -> Corrupted:
    calibrator = cj.calibrators.fit_temperature(val, val_labels)
    reference = cj.shift.fit_reference(calibrator(val), val_labels)
    shares, few = np.bincount(labels) / len(labels), np.random.default_rng(0).permutation(len(labels)) < _FEW_LABELS
    sets, ece = [calibrator(logits) for logits in shifted], {}
    for method, fit in {
        "TS": lambda z: lambda z: z,
        "adapted": reference.adapt,
        "stated shares": lambda z: reference.adapt(z, shares=shares),
        "50 labels": lambda z: reference.adapt(z, labels=labels, weights=few),
        "TS on all labels": lambda z: cj.calibrators.fit_temperature(z, labels),
    }.items():
        scored = ~few if method == "50 labels" else np.ones_like(few)
        ece[method] = np.array([100 * float(cj.metrics.ece(fit(z)(z), labels, weights=scored)) for z in sets])  # type: ignore[operator]
    fires = np.array([reference.test(z).shifted for z in sets])
    return Corrupted(bool(reference.test(calibrator(clean)).shifted), fires, ece)


def table_row(name: str, found: Corrupted) -> str:
    harm = found.ece["adapted"] - found.ece["TS"]
    cells = [name, f"{found.fires.sum()} of {len(harm)}", *(f"{x.mean():.2f}" for x in found.ece.values())]
    cells += [f"{(harm > 0.005).sum()}", f"{(harm > _NOTICEABLE).sum()}", f"{max(harm.max(), 0):.1f}"]
    return f"| {' | '.join(cells)} |" + " The test fires on clean images." * found.clean_fires


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders", type=Path, nargs="+", help="hold .npz files: val, val_labels, clean, shifted, labels"
    )
    parser.add_argument("--validation-sets", type=int, default=100, help="for false alarms; default: %(default)s")
    flags = parser.parse_args()
    warnings.simplefilter("ignore", cj.CalibrationWarning)
    print("| Network | Fires | TS | Adapted | Stated shares | 50 labels | TS on all labels | Worse | By 0.5 | Most |")
    for path in sorted(path for folder in flags.folders for path in folder.glob("*.npz")):
        print(table_row(path.stem, on_corrupted_sets(**np.load(path))), flush=True)
    for rows in (50, 500) if flags.validation_sets else ():
        rates = (f"{false_alarms(classes, rows, flags.validation_sets):.1%}" for classes in (2, 10, 100))
        print(f"False alarms at 2, 10 and 100 classes, from {rows} validation rows: {', '.join(rates)}", flush=True)


if __name__ == "__main__":
    main()
