"""How often the test of shift fires on clean batches, and what adapting does on corrupted sets."""

import argparse
import itertools
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import calib_jax as cj

_BATCH_SIZES = (8, 32, 200, 1000)
_SKEWS = ("even", "half in one class", "one class")
_RARE = ((0.05, 0.3), (0.01, 1.0), (0.002, 1.0))
_REAL_ROWS, _SPLITS = 1000, 10
_FEW_LABELS = 50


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


def padded(log_probs: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """With weights that leave the added rows out, so that batches of any size share one compilation."""
    weights = np.arange(rows) < len(log_probs)
    return np.resize(log_probs, (rows, log_probs.shape[1])).astype(np.float32), weights.astype(np.float32)


def skewed_shares(rng: np.random.Generator, classes: int, skew: str) -> np.ndarray:
    """With two classes, half in one would be even, so there it is 80%."""
    one, others = {"even": (1, 1), "half in one class": (max(classes - 1, 4), 1), "one class": (1, 0)}[skew]
    return rng.permutation([one] + [others] * (classes - 1)) / (one + others * (classes - 1))


def rows_at(rng: np.random.Generator, labels: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """As many rows as can be drawn at about these class shares, shuffled."""
    chances = shares[labels] / np.bincount(labels)[labels]
    return rng.permutation(np.flatnonzero(rng.random(len(labels)) < chances / chances.max()))


def false_alarms(classes: int, rows: int, validation_sets: int) -> float:
    """The share of simulated clean batches, of several sizes and skews, on which the test fires."""
    rng, fired = np.random.default_rng(0), []
    for _ in range(validation_sets):
        validation, labels = calibrated_rows(rng, rows, np.ones(classes))
        validation, weights = padded(validation, max(rows, _REAL_ROWS))
        reference = cj.shift.fit_reference(validation, np.resize(labels, len(weights)), weights=weights)
        for size, skew in itertools.product(_BATCH_SIZES, _SKEWS):
            batch, weights = padded(calibrated_rows(rng, size, skewed_shares(rng, classes, skew))[0], _REAL_ROWS)
            fired.append(reference.test(batch, weights=weights).shifted)
    return float(np.mean(fired))


def rare_class_alarms(at_home: float, at_site: float, validation_sets: int) -> float:
    """The share of false alarms when the second of two normal classes changes its share, with 2,000 rows a side."""
    rng = np.random.default_rng(0)

    def draw(share: float) -> tuple[Any, np.ndarray]:
        labels = 1 * (rng.random(2000) < share)
        log_odds = 2 * (rng.normal(size=2000) + 2 * labels - 1) + np.log(at_home / (1 - at_home))
        return np.stack([0 * log_odds, log_odds], axis=1).astype(np.float32), labels

    references = (cj.shift.fit_reference(*draw(at_home)) for _ in range(validation_sets))
    return float(np.mean([reference.test(draw(at_site)[0]).shifted for reference in references]))


def real_false_alarms(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether the test fires on a classifier's other rows: [splits, skews, sizes]."""
    rng, fired = np.random.default_rng(0), []
    for _ in range(_SPLITS):
        home, others = np.split(rng.permutation(len(labels)), [min(_REAL_ROWS, len(labels) // 2)])
        (validation, weights), known = padded(logits[home], _REAL_ROWS), np.resize(labels[home], _REAL_ROWS)
        temperature = float(cj.calibrators.fit_temperature(validation, known, weights=weights).temperature)
        reference = cj.shift.fit_reference(validation / temperature, known, weights=weights)
        for skew, size in itertools.product(_SKEWS, _BATCH_SIZES):
            rows = others[rows_at(rng, labels[others], skewed_shares(rng, logits.shape[1], skew))[:size]]
            batch, weights = padded(logits[rows] / temperature, _REAL_ROWS)
            fired.append(reference.test(batch, weights=weights).shifted)
    return np.reshape(fired, (_SPLITS, len(_SKEWS), -1))


def with_stated_shares(val: Any, val_labels: Any, shifted: Any, labels: Any, **_: Any) -> np.ndarray:
    """NLL as a multiple of leaving alone, for three draws of each corrupted set: [skews, draws]."""
    rng, calibrator, found = np.random.default_rng(0), cj.calibrators.fit_temperature(val, val_labels), []
    reference = cj.shift.fit_reference(calibrator(val), val_labels)
    for skew, logits in itertools.product(_SKEWS[:2], [*shifted] * 3):
        shares, calibrated = skewed_shares(rng, val.shape[1], skew), calibrator(logits)
        weights = np.isin(np.arange(len(labels)), rows_at(rng, labels, shares))
        adapted = reference.adapt(calibrated, shares=shares, weights=weights)
        after, before = (cj.metrics.nll(z, labels, weights=weights) for z in (adapted(calibrated), calibrated))
        found.append(float(after / before))
    return np.reshape(found, (2, -1))


def on_corrupted_sets(val: Any, val_labels: Any, clean: Any, shifted: Any, labels: Any, **_: Any) -> Corrupted:
    calibrator = cj.calibrators.fit_temperature(val, val_labels)
    reference = cj.shift.fit_reference(calibrator(val), val_labels)
    shares, few = np.bincount(labels) / len(labels), np.random.default_rng(0).permutation(len(labels)) < _FEW_LABELS
    sets, ece = [calibrator(logits) for logits in shifted], {}
    for method, fit in {
        "TS": lambda z: lambda z: z,
        "stated shares": lambda z: reference.adapt(z, shares=shares),
        "50 labels": lambda z: reference.adapt(z, labels=labels, weights=few),
        "TS on all labels": lambda z: cj.calibrators.fit_temperature(z, labels),
    }.items():
        scored = ~few if method == "50 labels" else np.ones_like(few)
        ece[method] = np.array([100 * float(cj.metrics.ece(fit(z)(z), labels, weights=scored)) for z in sets])  # type: ignore[operator]
    fires = np.array([reference.test(z).shifted for z in sets])
    return Corrupted(bool(reference.test(calibrator(clean)).shifted), fires, ece)


def table_row(name: str, found: Corrupted) -> str:
    cells = [name, f"{found.fires.sum()} of {len(found.fires)}", *(f"{x.mean():.2f}" for x in found.ece.values())]
    return f"| {' | '.join(cells)} |" + " The test fires on clean images." * found.clean_fires


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders", type=Path, nargs="+", help="hold .npz files: val, val_labels, clean, shifted, labels"
    )
    parser.add_argument("--validation-sets", type=int, default=100, help="for false alarms; default: %(default)s")
    parser.add_argument("--classifiers", type=Path, help="for real false alarms; holds .npz files: logits, labels")
    flags = parser.parse_args()
    warnings.simplefilter("ignore", cj.CalibrationWarning)
    paths = sorted(path for folder in flags.folders for path in folder.glob("*.npz"))
    print("| Network | Fires | TS | Stated | 50 labels | All labels |")
    for path in paths:
        print(table_row(path.stem, on_corrupted_sets(**np.load(path))), flush=True)
    stated = np.concatenate([with_stated_shares(**np.load(path)) for path in paths], axis=1)
    for skew, nll in zip(_SKEWS[:2], stated, strict=True):
        print(f"Corrupted, {skew}, shares stated: NLL {nll.mean() - 1:+.1%} on average over {len(nll)} draws,")
        print(f"  over 5% worse in {(nll > 1.05).sum()}, and at worst {nll.max() - 1:+.0%}", flush=True)
    for path in sorted(flags.classifiers.glob("*.npz")) if flags.classifiers else ():
        data = np.load(path)
        fired = real_false_alarms(data["logits"], data["labels"])
        counts = ", ".join(f"{skew} {count}" for skew, count in zip(_SKEWS, fired.sum(axis=(0, 2)), strict=True))
        print(f"False alarms of {path.stem}, in {fired[:, 0].size} batches each: {counts}", flush=True)
    for at_home, at_site in _RARE if flags.validation_sets else ():
        rate = rare_class_alarms(at_home, at_site, 5 * flags.validation_sets)
        print(f"False alarms when a class goes from {at_home:.1%} to {at_site:.0%}: {rate:.1%}", flush=True)
    for rows in (50, 500) if flags.validation_sets else ():
        rates = (f"{false_alarms(classes, rows, flags.validation_sets):.1%}" for classes in (2, 10, 100))
        print(f"False alarms at 2, 10 and 100 classes, from {rows} validation rows: {', '.join(rates)}", flush=True)


if __name__ == "__main__":
    main()
