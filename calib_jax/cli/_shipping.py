"""The commands `show` and `export`. They import the library only when they run, so that help comes at once."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import calib_jax as cj

EXAMPLES = {
    "show": ["model.npz", "model.npz --json"],
    "export": ["model.npz -o model.onnx", "model.npz -o table.csv --max-error 0.005"],
}
_MAX_ERROR = 0.001


def add_commands(command: Callable[[str, str], argparse.ArgumentParser]) -> None:
    show = command("show", "Say what a stored file is: its data, method, formula, thresholds and promise.")
    show.add_argument("model", type=Path)
    show.add_argument("--json", action="store_true", help="print the same as JSON")

    export = command("export", "Write a stored file as an ONNX graph, or for one binary score as a lookup table.")
    export.add_argument("model", type=Path)
    export.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help=".onnx, or .csv for a table")
    export.add_argument("--max-error", type=float, help=f"of a table's risks (default: {_MAX_ERROR})")
    export.add_argument("--float64", action="store_true", help="make the graph's input float64, not float32")


def show(flags: argparse.Namespace) -> None:
    from calib_jax._export.description import describe, in_words

    description = describe(cj.load(flags.model))
    print(json.dumps(description, indent=2, allow_nan=False) if flags.json else in_words(description))


def export(flags: argparse.Namespace) -> None:
    from calib_jax._core.atomic import check_output

    check_output(flags.output, [flags.model])
    suffix = flags.output.suffix.lower()
    if suffix not in (".onnx", ".csv"):
        raise ValueError(f"Cannot write {flags.output}. End the name with .onnx for a graph, or with .csv for a table.")
    if flags.float64 if suffix == ".csv" else flags.max_error is not None:
        raise ValueError("--max-error is for a .csv table, and --float64 for an .onnx graph. Leave the other out.")
    (_export_table if suffix == ".csv" else _export_graph)(flags)


def _export_graph(flags: argparse.Namespace) -> None:
    from calib_jax._export.export import write_onnx

    try:
        about = write_onnx(flags.output, cj.load(flags.model), None, "float64" if flags.float64 else "float32")
    except ModuleNotFoundError as error:
        raise ValueError(str(error)) from error
    print(f"Input logits {about['input']}.")
    for name, meaning in about["outputs"].items():
        print(f"Output {name}: {meaning}.")
    print(f"Promise: {about['promise']}\nWrote {flags.output}")


def _export_table(flags: argparse.Namespace) -> None:
    from calib_jax._core.atomic import check_output
    from calib_jax._export import table
    from calib_jax.predictions._cutoffs import AmbiguousCutoffError

    max_error = _MAX_ERROR if flags.max_error is None else flags.max_error
    if not 1e-5 <= max_error <= 0.1:
        raise ValueError(f"--max-error is a fraction from 0.00001 to 0.1, got {max_error}.")
    tests = table.tests_path(flags.output)
    check_output(tests, [flags.model])
    model = cj.load(flags.model)
    try:
        found = table.tabulate(model, max_error)
    except AmbiguousCutoffError as error:
        raise ValueError(f"{error} Fit again with --method platt, or export it with -o model.onnx.") from error
    except table.NoTableError as error:
        raise ValueError(f"{error} Export this one with -o model.onnx.") from error
    table.write(flags.output, found)
    print(*found.notes(), f"Wrote {flags.output} ({len(found.risks):,} rows), and test cases in {tests}", sep="\n")
