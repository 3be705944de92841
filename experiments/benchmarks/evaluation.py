"""The time and the peak memory of a whole `calib-jax evaluate --model` process, reading the file included."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from experiments.benchmarks.cases import Case

_SHAPES = ((10_000, 100), (50_000, 1000))


def measure(rows: int, classes: int) -> dict[str, float]:
    """Call it once a process: the peak is that of the largest child so far."""
    logits, labels = Case("", "evaluate", (rows, classes), ()).inputs()
    command = [sys.executable, "-m", "calib_jax"]
    with tempfile.TemporaryDirectory() as folder:
        validation, test, model = (Path(folder) / f"{name}.npz" for name in ("validation", "test", "model"))
        np.savez(validation, logits=logits[:200], labels=labels[:200])
        np.savez(test, logits=logits, labels=labels)
        subprocess.run(
            [*command, "fit", validation, "-o", model, "--method", "temperature"], check=True, capture_output=True
        )
        start = time.perf_counter()
        subprocess.run([*command, "evaluate", test, "--model", model], check=True, capture_output=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return {
        "rows": rows,
        "classes": classes,
        "seconds": round(time.perf_counter() - start, 1),
        "megabytes": round(peak),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=2, type=int, metavar=("ROWS", "CLASSES"))
    if shape := parser.parse_args().only:
        print(json.dumps(measure(*shape)))
        return
    for rows, classes in _SHAPES:
        subprocess.run([sys.executable, "-m", __spec__.name, "--only", str(rows), str(classes)], check=True)


if __name__ == "__main__":
    main()
