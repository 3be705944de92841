"""Time what a newcomer waits for: the command in a fresh process, and new row counts in a running one."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import calib_jax as cj
from experiments.common.provenance import hardware

_UNIT = ("-c", "import jax.numpy as jnp; jnp.ones(3).sum()")
_COMMAND = ("-m", "calib_jax")
_PANDAS = "import sys, pandas; pandas.read_csv(sys.argv[1]).to_csv(sys.argv[2], index=False)"
_PEAK_UNITS = 1e6 if sys.platform == "darwin" else 1e3


class Cost(NamedTuple):
    seconds: float  # of the CPU
    megabytes: float


def cost_of(*arguments: object, home: Path) -> Cost:
    """Of a fresh Python, whose user has `home` for a cache folder."""
    settings = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    settings |= {"HOME": str(home), "XDG_CACHE_HOME": str(home), "JAX_PLATFORMS": "cpu"}
    process = subprocess.Popen([sys.executable, *map(str, arguments)], env=settings, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed.")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / _PEAK_UNITS)


def commands(data: Path, folder: Path, rounds: int) -> None:
    fit = (*_COMMAND, "fit", data / "predictions" / "vienna_val.csv", "--max-risk", 0.1, "-o", folder / "model.npz")
    work = {"unit": _UNIT, "--help": (*_COMMAND, "--help"), "first fit": fit, "the same fit again": fit}
    costs = [{name: cost_of(*call, home=folder / str(i)).seconds for name, call in work.items()} for i in range(rounds)]
    for name in work:
        seconds, units = (statistics.median(each[name] / each.get(per, 1) for each in costs) for per in ("", "unit"))
        print(f"{name}: {seconds:.2f} s, {units:.2f} units", flush=True)


def million_rows(folder: Path) -> None:
    """Ten classes at 17 digits, and three other columns."""
    rng = np.random.default_rng(0)
    for name, rows in (("validation.csv", 2000), ("large.csv", 1_000_000)):
        with open(folder / name, "w") as file:
            print("id,site,label", *(f"logit_{c}" for c in range(10)), sep=",", file=file)
            for start in range(0, rows, 2000):  # in parts, since a child inherits its parent's peak memory
                for row, (logits, label) in enumerate(zip(*(x.tolist() for x in _sample(rng, 2000)), strict=True)):
                    print(f"case{start + row},north,{label}", *logits, sep=",", file=file)
    model, files = folder / "large.npz", (folder / "large.csv", folder / "out.csv")
    cost_of(*_COMMAND, "fit", folder / "validation.csv", "--method", "bayesian", "-o", model, home=folder)
    for name, call in {
        "apply": (*_COMMAND, "apply", model, files[0], "-o"),
        "pandas": ("-c", _PANDAS, files[0]),
    }.items():
        seconds, megabytes = cost_of(*call, files[1], home=folder)
        print(f"{name}, a million rows: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)


def row_counts() -> None:
    rng = np.random.default_rng(0)

    def seconds_for(counts: Iterable[int]) -> float:
        start = time.process_time()
        for rows in counts:
            logits, labels = _sample(rng, rows)
            float(cj.metrics.ece(cj.calibrators.fit_temperature(logits, labels)(logits), labels))
        return time.process_time() - start

    def megabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _PEAK_UNITS

    cj.from_probs([0.5, 0.5])  # so that the first call does not pay for starting JAX
    first = seconds_for([1000])
    print(f"TS, applying it and ECE at 1,000 rows: {first:.2f} s")
    print(f"at 1,001 to 1,030 rows, in all: {seconds_for(range(1001, 1031)) / first:.2f} times that")
    before = megabytes()
    seconds_for(range(1031, 2031))
    print(f"at 1,000 more sizes: {megabytes() - before:.0f} MB more memory")


def _sample(rng: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
    labels = rng.integers(10, size=rows)
    return 4 * (rng.standard_normal((rows, 10)) + 2.3 * np.eye(10)[labels]), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds predictions/vienna_val.csv")
    parser.add_argument("--rounds", type=int, default=3, help="of the commands; default: 3")
    flags = parser.parse_args()
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        commands(flags.data, Path(folder), flags.rounds)
        million_rows(Path(folder))
    row_counts()


if __name__ == "__main__":
    main()
