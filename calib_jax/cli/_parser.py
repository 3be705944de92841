"""The command's arguments."""

import argparse
import csv
import importlib.metadata
from pathlib import Path

from calib_jax.cli import _commands
from calib_jax.selection import METHODS

_FILES = "CSV, TSV, NPZ or NPY files of scores, up to 2 GiB each; several files are members of an ensemble"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="calib-jax", description="Calibrate a classifier's confidence.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("calib_jax"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, description: str) -> argparse.ArgumentParser:
        # Abbreviations would turn every new flag into a break for someone.
        sub = commands.add_parser(name, help=description, description=description, allow_abbrev=False)
        sub.set_defaults(run=getattr(_commands, name))
        return sub

    demo = command("demo", "Train a small mixup ensemble, then fit a pipeline, predict, adapt, decide and save.")
    demo.add_argument("--data", type=Path, metavar="DIR", help="holds train.npz and test.npz (default: digits)")
    demo.add_argument("--out", type=Path, default=Path("demo-output"), metavar="DIR", help="default: %(default)s")
    demo.add_argument("--members", type=int, default=5, help="default: %(default)s")
    demo.add_argument("--epochs", type=int, default=80, help="default: %(default)s")

    fit = command("fit", "Fit a calibrator, and optionally decisions, on validation predictions.")
    fit.add_argument("files", type=Path, nargs="+", help=_FILES)
    fit.add_argument("-o", "--output", type=Path, required=True, metavar="MODEL.npz")
    fit.add_argument("--method", choices=("auto", *METHODS), default="auto", metavar="NAME", help="%(choices)s")
    goals = fit.add_argument_group("decisions with a guarantee; limits are fractions, such as 0.95")
    goals.add_argument(
        "--max-risk", type=float, help="accept or refer, with at most this error rate among the accepted"
    )
    goals.add_argument("--positive", type=_names, metavar="A,B,...", help="the classes that must not be missed")
    goals.add_argument("--min-sensitivity", type=float, help="rule out or refer, keeping this share of the positives")
    goals.add_argument("--min-specificity", type=float, help="also rule in, sparing this share of the negatives")
    goals.add_argument("--confidence", type=float, default=0.95, help="of those guarantees (default: %(default)s)")
    goals.add_argument("--coverage", type=float, help="give sets of classes that hold the true one this often")
    goals.add_argument("--coverage-by-class", action="store_true", help="and do so for each class")

    evaluate = command("evaluate", "Score labelled predictions, before and after a model.")
    evaluate.add_argument("files", type=Path, nargs="+", help=_FILES)
    evaluate.add_argument("--model", type=Path, metavar="MODEL.npz")
    evaluate.add_argument("--json", action="store_true", help="print JSON instead of a table")
    evaluate.add_argument("--html", type=Path, metavar="REPORT.html", help="also write a report")
    evaluate.add_argument("--subgroup", metavar="COLUMN", help="break the report and the JSON down by this column")
    evaluate.add_argument("--bins", type=int, default=15, help="for ECE (default: %(default)s)")

    apply = command("apply", "Calibrate new predictions with a model.")
    apply.add_argument("model", type=Path)
    apply.add_argument("files", type=Path, nargs="+", help=_FILES)
    apply.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help=".csv, .tsv or .npz")

    for sub in (demo, fit, evaluate):
        sub.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    for sub in (fit, evaluate):
        sub.add_argument("--group", metavar="COLUMN", help="names each row's patient, who is then the unit")
        sub.add_argument("--labels", type=Path, metavar="FILE", help="labels for scores that come without them")
    for sub in (fit, evaluate, apply):
        reading = sub.add_argument_group("reading the files")
        reading.add_argument("--scores", choices=("logits", "probs"), help="default: settled from the whole file")
        reading.add_argument("--classes", type=_names, metavar="A,B,...", help="the score columns or class names")
        reading.add_argument("--ignore", type=_names, default=[], metavar="A,B,...", help="columns that are not scores")
        reading.add_argument("--label-column", default="label", metavar="COLUMN", help="default: %(default)s")
        reading.add_argument("--id-column", metavar="COLUMN", help="matches the rows of several files")
    return parser


def _names(text: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([text]), [])]
