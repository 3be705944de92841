"""The results as a Markdown page."""

from typing import Any

from experiments.common.results import Row

_SECTIONS = {
    "networks": (
        "Networks",
        "Warm images a second, summed over members. `training` times whole calls of `train_ensemble`, and `tta` counts "
        "each view. `gap` is the largest difference from the logits of that architecture's first row, with the same "
        "weights, as a share of the largest logit.",
    ),
    "fits": ("Fitting", "A second call, with the logits on the device."),
    "estimates": (
        "Estimates for the `paper` presets",
        "On one device, scaled from the rows above by each network's multiplications. Decoding, compiling and the "
        "analysis come on top, so read them as orders of magnitude. A reduced run's network is too small to time by.",
    ),
    "agreement": (
        "Agreement with the CPU",
        "The largest difference in any probability, metric or decision, with matrix products at the device's default "
        "precision and at bfloat16.",
    ),
}


def failures(results: dict[str, Any]) -> list[Row]:
    return [row for name in _SECTIONS for row in results[name] if not row.get("passed", True)]


def markdown(results: dict[str, Any]) -> str:
    machine, failed = results["hardware"], len(failures(results))
    lines = [
        f"# calib_jax on {machine['devices'][0]}",
        f"**{failed} checks failed.**" if failed else "All checks passed.",
    ]
    if results["backend"] == "cpu":
        lines.append("**No accelerator was used.** The CPU is compared with itself, and the timings are its own.")
    lines.append(
        f"The {'reduced' if results['reduced'] else 'full'} run took {results['seconds']:.0f} s on the first of "
        f"{len(machine['devices'])} devices. The host has {machine['cores']} cores of {machine['cpu']}. Versions: "
        f"{', '.join(f'{name} {version}' for name, version in results['versions'].items())}."
    )
    for name, (title, method) in _SECTIONS.items():
        lines += [f"## {title}", method, _table(results[name])]
    return "\n\n".join(lines) + "\n"


def _table(rows: list[Row]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "**no**"
        return (f"{value:,.0f}" if value >= 100 else f"{value:.3g}") if isinstance(value, float) else str(value)

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([cell(row.get(name, "")) for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
