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

GOALS: dict[str, Any] = {"min_sensitivity": 0.9, "min_specificity": 0.9, "max_risk": 0.05, "coverage": 0.9}


def measure(predictions: cj.predictions.Predictions, method: str) -> dict[str, float]:
    """On the rows that the model was fitted on, which include those that lie on its thresholds."""
    try:
        model: Any = cj.predictions.fit(predictions, method=method, positive=predictions.class_names[1], **GOALS)[0]
    except ValueError as error:  # some methods leave no case confident enough for these goals
        tqdm.write(f"{method} was refused: {error}")
        return {"largest gap": np.nan, "decisions": 0, "cautious": 0, "bolder": 0}
    with tempfile.TemporaryDirectory() as folder:
        cj.export_onnx(path := Path(folder) / "model.onnx", model)
        probs, triage, accepted, sets = onnxruntime.InferenceSession(path).run(None, {"logits": predictions.logits})
    log_probs = np.asarray(model(predictions.logits))
    # Each is positive where the graph is bolder than the library, and negative where it is more cautious.
    changes = np.concatenate(
        [
            1 * (triage != 1) - (np.asarray(model.triage.decide(log_probs)) != 1),
            1 * accepted - np.asarray(model.certificate.accepts(log_probs)),
            (1 * np.asarray(model.sets(log_probs)) - sets).sum(axis=1),
        ]
    )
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
            records += [{"method": method} | measure(predictions, method) for method in methods]
    totals = {"largest gap": "max", "decisions": "sum", "cautious": "sum", "bolder": "sum"}
    print(pd.DataFrame(records).groupby("method", sort=False).agg(totals).to_string(float_format="{:.1e}".format))


if __name__ == "__main__":
    main()
