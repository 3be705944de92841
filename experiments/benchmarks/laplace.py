"""The time and memory of a Kronecker Laplace fit on made-up features, and its agreement with laplace-torch.

Each library runs in a process of its own. The peer needs `pip install laplace-torch`, in any environment. laplax
0.0.2 has no Kronecker structure, so it is left out.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

LARGE, SMALL = (50_000, 512, 100), (2_000, 20, 5)  # rows, features, classes
STRUCTURES = {"kronecker": "kron", "full": "full", "diagonal": "diag"}  # with the peer's names
BACKENDS = ("CurvlinopsGGN", "BackPackGGN")
Predict = Callable[[np.ndarray], np.ndarray]


def problem(rows: int, width: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Features as after a ReLU, and a kernel. There is no bias, which the peer would give a block of its own."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((rows, width), np.float32)
    return features.clip(0, out=features), rng.standard_normal((width, classes), np.float32) * np.float32(
        4 / width**0.5
    )


def ours(features: np.ndarray, kernel: np.ndarray, structure: Any, prior: float | None) -> Predict:
    import jax

    import calib_jax as cj

    fit = cj.posterior.fit_laplace(features, kernel, None, structure=structure, prior_precision=prior)
    jax.block_until_ready(fit)
    return lambda new: np.exp(fit(new))


def peer(backend: str, features: np.ndarray, kernel: np.ndarray, structure: str) -> Predict:
    import laplace
    import torch

    layer = torch.nn.Linear(kernel.shape[0], kernel.shape[1], bias=False)
    layer.weight.data = torch.from_numpy(kernel.T.copy())
    rows = torch.utils.data.TensorDataset(torch.from_numpy(features), torch.zeros(len(features), dtype=torch.long))
    batches = torch.utils.data.BatchSampler(range(len(rows)), 1000, drop_last=False)  # each fetched as one slice
    options = {"hessian_structure": STRUCTURES[structure], "backend": getattr(laplace.curvature, backend)}
    network = torch.nn.Sequential(torch.nn.Identity(), layer)
    fit = laplace.Laplace(network, "classification", "last_layer", prior_precision=1.0, **options)
    fit.fit(torch.utils.data.DataLoader(rows, batch_size=None, sampler=batches))
    return lambda new: fit(torch.from_numpy(new), link_approx="probit").numpy()


def measure(who: str) -> dict[str, Any]:
    """Ours also finds the prior precision while it is timed, and the peer does not."""

    def fit(features: np.ndarray, kernel: np.ndarray, structure: str, prior: float | None) -> Predict:
        return (
            ours(features, kernel, structure, prior) if who == "calib_jax" else peer(who, features, kernel, structure)
        )

    large, seconds = problem(*LARGE), []
    for _ in range(3):  # the first is cold
        start = np.array([time.perf_counter(), time.process_time()])
        fit(*large, "kronecker", None)
        seconds.append([time.perf_counter(), time.process_time()] - start)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000
    features, kernel = problem(*SMALL)
    probs = [fit(features, kernel, structure, 1.0)(3 * features[:50]).tolist() for structure in STRUCTURES]
    return {"cold": seconds[0][0], "warm": np.min(seconds[1:], axis=0).tolist(), "peak": peak, "probs": probs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="an interpreter that has laplace-torch; without one, only ours runs")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.worker:
        print(json.dumps(measure(flags.worker)))
        return
    print("| Fit | Cold (s) | Warm (s) | Warm (CPU s) | Peak (MB) | Largest difference in a probability |")
    print("|---" * 6 + "|")
    first = None
    for who, python in {"calib_jax": sys.executable, **dict.fromkeys(BACKENDS, flags.peer_python)}.items():
        if python:
            command = [python, "-m", "experiments.benchmarks.laplace", "--worker", who]
            found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
            first = first or found
            gaps = np.abs(np.subtract(found["probs"], first["probs"])).max(axis=(1, 2))
            agreement = ", ".join(f"{name} {gap:.0e}" for name, gap in zip(STRUCTURES, gaps, strict=True))
            cells = [f"{x:.2f}" for x in (found["cold"], *found["warm"])] + [f"{found['peak']:.0f}"]
            print("| " + " | ".join([who, *cells, "" if found is first else agreement]) + " |", flush=True)


if __name__ == "__main__":
    main()
