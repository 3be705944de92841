"""The results as JSON and as a Markdown page, both written anew whenever a row arrives."""

import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from experiments.common.files import write_json, write_text
from experiments.common.provenance import hardware, versions
from experiments.common.results import Row

SECTIONS = {
    "peers": (
        "Beside PyTorch",
        "Warm times in milliseconds. `speed_ratio` is their time over ours, so above 1 we are quicker. The goals apply "
        "to a GPU alone. `gap` is the difference between the two answers, as a share. Sets are fitted and then made "
        "for the same rows. The network is `rahaman_cnn`. Our training time also covers the first weights and the "
        "final pass for BatchNorm's statistics. PyTorch runs in eager mode.",
    ),
    "networks": (
        "Members together or in turn",
        "Warm images a second, summed over members. `training` times whole calls of `train_ensemble`, and `tta` counts "
        "each view. The ratios compare them with that architecture's first row: `vmap` is the right default where they "
        "are above 1. `gap` is the largest difference from that row's logits, with the same weights, as a share of the "
        "largest logit.",
    ),
    "estimates": (
        "Estimates for the `paper` presets",
        "On one device, scaled from the rows above by each network's multiplications. Decoding, compiling and the "
        "analysis come on top, so read them as orders of magnitude. A reduced run is too small to time by.",
    ),
    "fits": ("Fitting", "Warm calls, with the logits on the device."),
    "agreement": (
        "Agreement with the CPU",
        "The largest difference in any probability, metric or decision, with matrix products at the device's default "
        "precision and at bfloat16.",
    ),
    "quick": (
        "A network in few epochs",
        "One warm call of `train_ensemble` for `quick_cnn`, and its test accuracy alone and over five views. The goal "
        "is 94% with views in under 10 seconds, on a GPU and all 50,000 images. A reduced run tells nothing.",
    ),
    "mixup": (
        "CIFAR-10 with and without mixup",
        "The ensemble study's task, scored on its test images. `_sd` is the standard deviation over validation draws, "
        "or over members for single networks. If mixup helps the calibrated ensemble, the last row has an accuracy "
        "above 1 and an NLL below 1. A reduced run trains for one epoch on 60 images, and so settles nothing.",
    ),
}


class Report:
    def __init__(self, folder: Path, *, reduced: bool) -> None:
        self.folder, self.start = folder, time.monotonic()
        self.results: dict[str, Any] = {
            "backend": jax.default_backend(),
            "hardware": hardware(),
            "versions": versions(),
            "reduced": reduced,
            "finished": False,
            "notes": {},
        }
        self._write()

    def add(self, section: str, rows: Iterable[Row], note: str = "") -> None:
        print(f"{time.monotonic() - self.start:4.0f} s  {SECTIONS[section][0]}", flush=True)
        self.results[section], self.results["notes"][section] = [], note
        for row in rows:
            self.results[section].append(row)
            self._write()

    def finish(self) -> None:
        self.results["finished"] = True
        self._write()

    def _write(self) -> None:
        self.results["seconds"] = time.monotonic() - self.start
        write_json(self.folder / "report.json", self.results)
        write_text(self.folder / "report.md", markdown(self.results))


def _rows(results: dict[str, Any]) -> list[Row]:
    return [row for name in SECTIONS for row in results.get(name, [])]


def failures(results: dict[str, Any]) -> list[Row]:
    return [row for row in _rows(results) if not row.get("passed", True)]


def headline(results: dict[str, Any]) -> str:
    failed, skipped = len(failures(results)), sum("skipped" in row for row in _rows(results))
    problems = {
        f"{failed} checks failed.": failed,
        f"{skipped} rows were skipped for lack of time: allow more with --minutes.": skipped,
        "The run has not finished.": not results["finished"],
    }
    return " ".join(text for text, applies in problems.items() if applies) or "All checks passed."


def markdown(results: dict[str, Any]) -> str:
    machine = results["hardware"]
    lines = [f"# calib_jax on {machine['devices'][0]}", f"**{headline(results)}**"]
    if results["backend"] == "cpu":
        lines.append("**No accelerator was used.** The CPU is compared with itself, and the timings are its own.")
    lines.append(
        f"The {'reduced' if results['reduced'] else 'full'} run took {results['seconds']:.0f} s. Its checks use the "
        f"first of {len(machine['devices'])} devices. The host has {machine['cores']} cores of {machine['cpu']}. "
        f"Versions: {', '.join(f'{name} {version}' for name, version in results['versions'].items())}."
    )
    for name, (title, method) in SECTIONS.items():
        rows = results.get(name)
        lines.append(f"## {title}")
        lines += [f"{method} {results['notes'][name]}".strip(), _table(rows)] if rows else ["Not run."]
    return "\n\n".join(lines) + "\n"


def _table(rows: list[Row]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "**no**"
        if isinstance(value, float) and math.isfinite(value):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return str(value).replace("|", "\\|")

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([cell(row.get(name, "")) for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
