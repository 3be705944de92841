"""Time calib_jax and its peers side by side on the CPU, and check that their answers agree."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from experiments.benchmarks.cases import CASES
from experiments.benchmarks.worker import IN_OUR_ENVIRONMENT
from experiments.common.files import write_text
from experiments.common.provenance import hardware, versions

_PEER_VERSIONS = (
    "import importlib.metadata as m, json; print(json.dumps({each.name: each.version for each in m.distributions()}))"
)


def _json_from(python: str, *arguments: str) -> Any:
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    output = subprocess.run([python, *arguments], env=environment, stdout=subprocess.PIPE, check=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def _run_round(key: str, peer_python: str, scaled: bool) -> dict[str, Any]:
    def measure(name: str, scale: int = 1) -> Any:
        python = sys.executable if name in IN_OUR_ENVIRONMENT else peer_python
        return _json_from(python, "-m", "experiments.benchmarks.worker", key, name, str(scale))

    case = CASES[key]
    results = {name: measure(name) for name in ("ours", *case.peers)}
    ours = np.array(results["ours"].pop("answer"))
    for name in case.peers:
        results[name]["difference"] = float(np.abs(np.array(results[name].pop("answer")) - ours).max())
    return results | ({"ours_x10": measure("ours", 10)} if scaled and case.scales else {})


def _medians(rounds: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        name: {field: float(np.median([results[name][field] for results in rounds])) for field in measured}
        for name, measured in rounds[0].items()
    }


def _row(key: str, rounds: list[dict[str, Any]]) -> str:
    results = _medians(rounds)
    case, ours = CASES[key], results["ours"]
    cells = [
        case.title,
        f"{1e3 * ours['warm']:.1f}",
        f"{1e3 * ours['from_numpy']:.1f}",
        f"{ours['first']:.2f}",
        f"{ours['megabytes']:.0f}",
    ]
    if not case.peers:
        return "| " + " | ".join(cells + [""] * 5) + " |"
    agreeing = [name for name in case.peers if results[name]["difference"] <= case.tolerance]
    rivals = [name for name in case.peers if name != "float64"]
    name = min([name for name in rivals if name in agreeing] or rivals, key=lambda name: results[name]["warm"])
    peer, speed = results[name], results[name]["warm"] / ours["warm"]
    difference = results.get("float64", peer)["difference"]
    cells += [f"{name} {1e3 * peer['warm']:.1f}", f"{peer['first']:.2f}", f"{peer['megabytes']:.0f}"]
    speeds = [each[name]["warm"] / each["ours"]["warm"] for each in rounds]
    cells += [
        f"{speed:.3g} ({min(speeds):.3g} to {max(speeds):.3g})",
        f"{difference:.0e}" + ("" if agreeing else ", DISAGREES"),
    ]
    return "| " + " | ".join(cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, metavar="PYTHON", help="the interpreter of the peers' environment")
    parser.add_argument("--out", type=Path, help="write every measurement here as JSON")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", action="store_true", help="also run our side at ten times the size")
    parser.add_argument("--rounds", type=int, default=3, help="how often the contenders take turns; default: 3")
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    record = {
        "hardware": hardware(),
        "versions": versions() | _json_from(flags.peers, "-c", _PEER_VERSIONS),
        "cases": {},
    }
    print("| Work | Warm, ms | From NumPy, ms | First, s | MB | Peer, ms | First, s | MB | Speed-up | Difference |")
    print("|---" * 10 + "|")
    for key in flags.only:
        record["cases"][key] = [_run_round(key, flags.peers, flags.scale) for _ in range(flags.rounds)]
        print(_row(key, record["cases"][key]), flush=True)
        if flags.out:
            write_text(flags.out, json.dumps(record, indent=1) + "\n")
    if flags.scale:
        print("\n| Work | Time at ten times the size | MB | MB at ten times |\n|---|---|---|---|")
    for key, rounds in record["cases"].items():
        results = _medians(rounds)
        if large := results.get("ours_x10"):
            small = results["ours"]
            print(
                f"| {CASES[key].title} | {large['warm'] / small['warm']:.1f}x | {small['megabytes']:.0f} | "
                f"{large['megabytes']:.0f} |"
            )


if __name__ == "__main__":
    main()
