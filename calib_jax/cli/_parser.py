"""The command's arguments."""

import argparse
import csv
import re
from pathlib import Path

from calib_jax import __version__

# Spelled out, because their tables import JAX. A test keeps them equal.
METHODS = (
    *("none", "temperature", "ensemble-temperature", "bayesian", "platt", "vector", "beta", "multiclass-isotonic"),
    *("structured-matrix", "dirichlet", "matrix", "histogram", "venn-abers", "isotonic", "temperature+isotonic"),
)
KINDS = ("logits", "probs", "percent", "confidence")
ALARM, NOT_CHECKED = 3, 4  # exit statuses: 1 is for bad input, and 2 for bad usage
MAX_ERROR = 0.001
_FILES = "CSV, Excel, Parquet, JSON lines, NPZ or NPY; several files are members of an ensemble"
_EXAMPLES = {
    "demo": ["--members 3 --out results"],
    "check": ["val.csv", "submission.csv --labels truth.csv --score-column target"],
    "fit": ["val.csv -o model.npz", "val.csv -o model.npz --positive melanoma --min-sensitivity 0.95 --group patient"],
    "evaluate": ["test.csv --model model.npz --positive melanoma --subgroup site --bands age=40,60 --html report.html"],
    "compare": ["old.csv new.csv --positive melanoma --group patient --html comparison.html"],
    "monitor": ["log.csv --model model.npz --date seen_on --html monitor.html"],
    "apply": ["model.npz new.csv -o calibrated.csv"],
    "update": ["model.npz new.csv -o site.npz", "model.npz -o site.npz --prevalence melanoma=0.05"],
    "show": ["model.npz", "model.npz --json"],
    "export": ["model.npz -o model.onnx", "model.npz -o table.csv --max-error 0.005"],
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="calib-jax", description="Calibrate a classifier's confidence.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, description: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name,
            help=description,
            description=description,
            epilog="\n".join(["examples:", *(f"  calib-jax {name} {example}" for example in _EXAMPLES[name])]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # abbreviations would turn every new flag into a break for someone
        )
        sub.set_defaults(command=name, multi_label=False)
        sub._negative_number_matcher = re.compile(r"-\.?\d")  # so that a list such as -1,9 is a value, not a flag
        return sub

    demo = command("demo", "Train a small mixup ensemble, then fit a pipeline, certify, adapt, audit and save.")
    demo.add_argument("--data", type=Path, metavar="DIR", help="holds train.npz and test.npz (default: digits)")
    demo.add_argument("--out", type=Path, default=Path("demo-output"), metavar="DIR", help="default: %(default)s")
    demo.add_argument("--members", type=int, default=5, help="default: %(default)s")
    demo.add_argument("--epochs", type=int, default=80, help="default: %(default)s")

    check = command("check", "Say how a file of predictions would be read, and do nothing else.")
    check.add_argument("files", type=Path, nargs="+", help=_FILES)
    check.add_argument("--model", type=Path, metavar="MODEL.npz", help="read it as this model would")

    fit = command("fit", "Fit a calibrator, and optionally decisions, on validation predictions.")
    fit.add_argument("files", type=Path, nargs="+", help=_FILES)
    fit.add_argument("-o", "--output", type=Path, required=True, metavar="MODEL.npz")
    fit.add_argument("--method", choices=("auto", *METHODS), default="auto", metavar="NAME", help="%(choices)s")
    goals = fit.add_argument_group("decisions with a guarantee; limits are fractions, such as 0.95")
    goals.add_argument(
        "--max-risk", type=float, help="accept or refer, with at most this error rate among the accepted"
    )
    goals.add_argument("--min-sensitivity", type=float, help="rule out or refer, keeping this share of the positives")
    goals.add_argument("--min-specificity", type=float, help="also rule in, sparing this share of the negatives")
    goals.add_argument("--confidence", type=float, default=0.95, help="of those guarantees (default: %(default)s)")
    goals.add_argument("--coverage", type=float, help="give sets of classes that hold the true one this often")
    goals.add_argument("--coverage-by-class", action="store_true", help="for each class, as is done with --positive")
    goals.add_argument("--coverage-by", metavar="COLUMN", help="and within each value of a column, such as the site")
    goals.add_argument("--keep-top-class", action="store_true", help="put the top class in every set, so none is empty")

    evaluate = command("evaluate", "Score labelled predictions, before and after a model.")
    evaluate.add_argument("files", type=Path, nargs="+", help=_FILES)
    evaluate.add_argument("--model", type=Path, metavar="MODEL.npz")
    evaluate.add_argument(
        "--subgroup",
        action="append",
        default=[],
        metavar="A,B,...",
        help="columns to break the results and audits down by",
    )
    evaluate.add_argument(
        "--bands",
        type=_bands,
        action="append",
        default=[],
        metavar="COLUMN[=40,60]",
        help="likewise for a number (default: quartiles)",
    )
    evaluate.add_argument(
        "--site", metavar="COLUMN", help="compare the sites, and give the range to expect at a new one"
    )
    evaluate.add_argument("--bins", type=int, default=15, help="for ECE (default: %(default)s)")

    compare = command("compare", "Compare two models' predictions for the same cases.")
    compare.add_argument("old", type=Path, help="one model's predictions")
    compare.add_argument("new", type=Path, help="the other's, joined by id")

    statuses = f"The exit status is {ALARM} after an alarm, and {NOT_CHECKED} if it could not check."
    monitor = command("monitor", f"Replay a log of cases in time order. {statuses}")
    monitor.add_argument("files", type=Path, nargs="+", help=_FILES)
    monitor.add_argument("--model", type=Path, required=True, metavar="MODEL.npz")
    monitor.add_argument("--date", required=True, metavar="COLUMN", help="when each case was seen, as in 2026-01-31")
    monitor.add_argument(
        "--label-delay", type=float, metavar="DAYS", help="within which labels arrive (default: judged from the log)"
    )
    monitor.add_argument(
        "--confidence", type=float, default=0.95, help="of never raising a false alarm (default: %(default)s)"
    )

    apply = command("apply", f"Calibrate new predictions with a model. The exit status is {ALARM} after drift.")
    apply.add_argument("model", type=Path)
    apply.add_argument("files", type=Path, nargs="+", help=_FILES)
    apply.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help=".csv, .tsv or .npz")
    apply.add_argument("--refer-missing", action="store_true", help="keep the rows that lack a score, as referred")
    apply.add_argument(
        "--despite-drift", action="store_true", help="decide even after drift, with no promise (default: refer all)"
    )

    update = command("update", "Move a model to a new site, from its prevalence or a few labels.")
    update.add_argument("model", type=Path)
    update.add_argument("files", type=Path, nargs="*", help="the site's predictions; their labels are used, if any")
    update.add_argument("-o", "--output", type=Path, required=True, metavar="MODEL.npz")
    update.add_argument(
        "--prevalence", type=_prevalence, metavar="[CLASS=]SHARE,...", help="at the site; labels are weighted to it"
    )
    update.add_argument("--no-labels", action="store_true", help="leave the files' labels unread, and use --prevalence")

    show = command("show", "Say what a stored file is: its data, method, formula, thresholds and promise.")
    show.add_argument("model", type=Path)
    show.add_argument("--json", action="store_true", help="print the same as JSON")

    export = command("export", "Write a stored file as an ONNX graph, or for one binary score as a lookup table.")
    export.add_argument("model", type=Path)
    export.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help=".onnx, or .csv for a table")
    export.add_argument("--max-error", type=float, help=f"of a table's risks (default: {MAX_ERROR})")
    export.add_argument("--float64", action="store_true", help="make the graph's input float64, not float32")

    for sub in (check, fit, evaluate, monitor, apply):
        sub.add_argument("--multi-label", action="store_true", help="each score is a finding, with labels of its own")
    for sub in (evaluate, compare, monitor):
        sub.add_argument("--json", action="store_true", help="print JSON instead of text")
        sub.add_argument("--html", type=Path, metavar="REPORT.html", help="also write a report")
    for sub in (evaluate, compare):
        sub.add_argument(
            "--thresholds", type=_numbers, metavar="T,T,...", help="risks at which to treat (default: 0.05,0.1,0.2,0.5)"
        )
    for sub in (demo, fit, evaluate, compare, monitor, update):
        sub.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    for sub in (fit, evaluate, compare, monitor, update):
        sub.add_argument("--group", metavar="COLUMN", help="names each row's patient (default: an id that repeats)")
        sub.add_argument("--weight-column", metavar="COLUMN", help="holds 1 / each case's chance of being in the file")
    for sub in (check, fit, evaluate, compare, monitor, apply, update):
        _add_reading(sub, labelled=sub is not apply, with_model=sub not in (fit, compare))
    return parser


def _add_reading(command: argparse.ArgumentParser, *, labelled: bool, with_model: bool) -> None:
    add = command.add_argument_group("reading the files").add_argument
    add("--positive", type=_names, metavar="A,B,...", help="the classes that must not be missed")
    add("--score-column", type=_names, metavar="A,B,...", help="the column or array of scores; several are members")
    add("--scores", choices=KINDS, help="what they are (default: settled from the whole file)")
    add("--classes", type=_names, metavar="A,B,...", help="the classes' columns, or NEGATIVE,POSITIVE for one score")
    add("--ignore", type=_names, default=[], metavar="A,B,...", help="columns that are not scores")
    add("--label-column", metavar="COLUMN", help="the true labels (default: label, or a name such as y_true)")
    if labelled:
        add("--labels", type=Path, metavar="FILE", help="labels, or a one-hot table, to join by id")
        add("--labels-from", type=int, choices=(0, 1), help="the number of the first class")
        add(
            "--drop-label",
            type=_names,
            action="extend",
            metavar="A,B,...",
            help="leave out and count the rows with these labels, such as -1 or pending",
        )
    add("--id-column", metavar="COLUMN", help="matches the rows of several files")
    add("--case", metavar="COLUMN", help="with one row for each member: names the case")
    add("--member-column", metavar="COLUMN", help="and names the member")
    add("--drop-missing", action="store_true", help="leave out and count the rows that lack a label or a score")
    add("--sheet", metavar="NAME", help="of a workbook with several")
    if with_model:
        add("--uncalibrated", action="store_true", help="read a file that looks like the output of apply")


def _names(text: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([text]), [])]


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} must be numbers, with decimal points and commas between") from None


def _bands(text: str) -> tuple[str, list[float] | None]:
    column, equals, edges = text.rpartition("=")
    return (column, _numbers(edges)) if equals else (text, None)


def _prevalence(text: str) -> float | dict[str, float]:
    names, _, shares = zip(*(part.rpartition("=") for part in _names(text) or [""]), strict=True)
    values = _numbers(",".join(shares))
    if names != ("",) and ("" in names or len(set(names)) < len(names)):
        raise argparse.ArgumentTypeError(
            "give one fraction, such as 0.05, or one for each class named: mel=0.05,bcc=0.1"
        )
    return values[0] if names == ("",) else dict(zip(names, values, strict=True))
