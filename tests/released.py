"""An evaluation that has every key of the command's JSON."""

import contextlib
import io
import json

import numpy as np
import pandas as pd

from calib_jax.cli import main
from support import synthetic


def full_summary(folder):
    logits, labels = synthetic(rows=400, classes=2)
    table = pd.DataFrame(logits, columns=["a", "b"]).assign(label=labels, site="A", patient=np.arange(400))
    table.to_csv(file := str(folder / "a.csv"), index=False)
    model, shared = str(folder / "model.npz"), ["--positive", "b", "--group", "patient"]
    goals = ["--max-risk", "0.4", "--min-sensitivity", "0.8", "--min-specificity", "0.8", "--coverage", "0.9"]
    assert main(["fit", file, "-o", model, "--method", "temperature", "--ignore", "site", *goals, *shared]) == 0
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["evaluate", file, "--model", model, "--subgroup", "site", "--json", *shared]) == 0
    return json.loads(printed.getvalue())


def key_paths(value, path=""):
    """Such as "positive.before.auroc". A list counts as its first item."""
    if isinstance(value, list) and value:
        return key_paths(value[0], path)
    if not isinstance(value, dict):
        return {path}
    return set().union(*(key_paths(item, f"{path}.{key}".lstrip(".")) for key, item in value.items()))
