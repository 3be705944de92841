"""Several findings a case: the shared fit against Platt scaling, sets against MAPIE's, and the fit at scale."""

import argparse
import importlib.util
import resource
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

import calib_jax as cj

DRAWS, FEW, MANY = 20, 100, 400
MAX_MISSED = 0.1
# Each has its number of draws. MAPIE's time grows with its grid.
MAPIE_GRIDS = {"MAPIE's default grid": (np.arange(0, 1, 0.01), 200), "a fine grid": (np.arange(0, 0.1, 0.0001), 5)}


def nll(odds: Any, labels: np.ndarray) -> float:
    return float(np.logaddexp(0, np.where(labels == 1, -1, 1) * np.asarray(odds, float)).mean())


def platt(odds: np.ndarray, labels: np.ndarray, new: np.ndarray) -> np.ndarray:
    fitted = cj.calibrators.fit_platt(cj.from_binary_logits(odds.ravel()), labels.ravel())
    return np.diff(fitted(cj.from_binary_logits(new)))[..., 0]


def platt_for_each(odds: np.ndarray, labels: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.stack([platt(*columns) for columns in zip(odds.T, labels.T, new.T, strict=True)], axis=1)


def drawn(patients: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Random rows to label, and the rows of all other patients."""
    rows = np.random.default_rng(seed).permutation(len(patients))[:count]
    return rows, ~np.isin(patients, patients[rows])


def calibration(odds: np.ndarray, labels: np.ndarray, patients: np.ndarray, seed: int) -> dict[str, float]:
    many, test = drawn(patients, MANY, seed)
    few, new = many[:FEW], odds[test]
    outputs = {
        "raw": new,
        f"Platt for each, {FEW}": platt_for_each(odds[few], labels[few], new),
        f"one Platt, {FEW}": platt(odds[few], labels[few], new),
        f"shared, {FEW}": cj.multilabel.fit(odds[few], labels[few])(new),
        f"Platt for each, {MANY}": platt_for_each(odds[many], labels[many], new),
        f"shared, {MANY}": cj.multilabel.fit(odds[many], labels[many])(new),
    }
    return {name: nll(output, labels[test]) for name, output in outputs.items()}


def mapie_sets(odds: np.ndarray, labels: np.ndarray, new: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    from mapie.risk_control import MultiLabelClassificationController

    controller = MultiLabelClassificationController(
        lambda z: expit(np.asarray(z, float)), "recall", "crc", 1 - MAX_MISSED, predict_params=thresholds
    )
    return np.asarray(controller.calibrate(odds, labels).predict(new))[..., 0]


def sets(odds: np.ndarray, labels: np.ndarray, seed: int, grid: np.ndarray | None) -> dict[str, float]:
    """`grid` has the probabilities that MAPIE tries as thresholds, or is None to leave MAPIE out."""
    rows, test = np.split(np.random.default_rng(seed).permutation(len(odds))[: MANY + 2000], [MANY])
    flagged = {"ours": np.asarray(cj.multilabel.fit_sets(odds[rows], labels[rows], max_missed=MAX_MISSED)(odds[test]))}
    found = {}
    if grid is not None:
        flagged["MAPIE"] = mapie_sets(odds[rows], labels[rows], odds[test], grid)
        found["flags that agree"] = np.mean(flagged["ours"] == flagged["MAPIE"])
    for name, flags in flagged.items():
        found[f"{name}: missed"] = np.mean((labels[test] * ~flags).sum(axis=1) / labels[test].sum(axis=1))
        found[f"{name}: flagged a case"] = flags.sum(axis=1).mean()
    return found


def at_scale() -> None:
    rng = np.random.default_rng(0)
    truth = 1.5 * rng.standard_normal((10_000, 1000), np.float32) - 3
    labels = rng.random(truth.shape, np.float32) < expit(truth)
    odds = 1.5 * truth + rng.standard_normal(1000, np.float32)
    start = time.process_time()
    calibrated = np.asarray(cj.multilabel.fit(odds, labels)(odds))
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"10,000 cases by 1,000 findings: {seconds:.0f} CPU seconds, and {peak:.2f} GiB for the whole process.")
    print(f"NLL: raw {nll(odds, labels):.4f}, calibrated {nll(calibrated, labels):.4f}, true {nll(truth, labels):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="an .npz with logits and labels [N, L], and patient [N]")
    with np.load(parser.parse_args().file) as file:
        odds, labels, patients = file["logits"].astype(np.float32), file["labels"].astype(int), file["patient"]
    warnings.simplefilter("ignore", cj.CalibrationWarning)  # of rare findings, which are the point
    at_scale()
    from_the_model = (np.random.default_rng(0).random(odds.shape) < expit(odds)).astype(int)
    settings = {
        "as it is": (odds, labels),
        "class weights": (np.float32(odds - logit(labels.mean(axis=0))), labels),
        "1.8 z + 0.8": (1.8 * odds + 0.8, labels),
        "labels drawn from the model": (odds, from_the_model),
    }
    table = {
        name: pd.DataFrame(calibration(*setting, patients, seed) for seed in range(DRAWS)).mean()
        for name, setting in settings.items()
    }
    print(f"\nMean NLL a finding, over {DRAWS} draws\n{pd.DataFrame(table).T.round(4).to_string()}", flush=True)
    ill, with_mapie = labels.any(axis=1), importlib.util.find_spec("mapie") is not None
    for name, (grid, count) in MAPIE_GRIDS.items():
        draws = pd.DataFrame(sets(odds[ill], labels[ill], seed, grid if with_mapie else None) for seed in range(count))
        print(f"\nSets that may miss {MAX_MISSED:.0%}, from {MANY} cases, over {count} draws, with {name}")
        print(draws.agg(["mean", "sem"]).T.round(4))


if __name__ == "__main__":
    main()
