"""How closely ONNX Runtime repeats each method's probabilities and decisions, on files of labelled predictions."""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
from tqdm import tqdm

import calib_jax as cj

# Apart, because a referral is refused beside a triage that rules out nothing, as after a coarse calibrator.
GOALS: list[dict[str, Any]] = [{"min_sensitivity": 0.9, "min_specificity": 0.9}, {"max_risk": 0.05, "coverage": 0.9}]


def measure(predictions: cj.predictions.Predictions, method: str, goals: dict[str, Any]) -> dict[str, float]:
    """On the rows that the model was fitted on, which include those that lie on its thresholds."""
    model: Any = cj.predictions.fit(predictions, method=method, positive=predictions.class_names[1], **goals)[0]
    with tempfile.TemporaryDirectory() as folder:
        cj.export_onnx(path := Path(folder) / "model.onnx", model)
        probs, *decided = onnxruntime.InferenceSession(path).run(None, {"logits": predictions.logits})
    log_probs = np.asarray(model(predictions.logits))
    # Each is positive where the graph is bolder than the library, and negative where it is more cautious.
    if model.triage is not None:
        changes = 1 * (decided[0] != 1) - (np.asarray(model.triage.decide(log_probs)) != 1)
    else:
        accepted = 1 * decided[0] - np.asarray(model.certificate.accepts(log_probs))
        changes = np.concatenate([accepted, (1 * np.asarray(model.sets(log_probs)) - decided[1]).sum(axis=1)])
    gap = np.abs(probs - np.exp(log_probs)).max()
    return {
        "largest gap": gap,
        "decisions": len(changes),
        "cautious": np.sum(changes < 0),
        "bolder": np.sum(changes > 0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help=".npz files of logits [N, C] and labels [N]")
    records = []
    for path in parser.parse_args().files:
        predictions = cj.predictions.read(path)
        with warnings.catch_warnings(action="ignore", category=cj.CalibrationWarning):
            methods = tqdm(cj.calibrators.METHODS, path.name, disable=None)
            records += [{"method": each} | measure(predictions, each, goals) for each in methods for goals in GOALS]
    totals = {"largest gap": "max", "decisions": "sum", "cautious": "sum", "bolder": "sum"}
    print(pd.DataFrame(records).groupby("method", sort=False).agg(totals).to_string(float_format="{:.1e}".format))


if __name__ == "__main__":
    main()
