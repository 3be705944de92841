import argparse
import dataclasses
import os
import sys
import warnings
from pathlib import Path

import jax

import calib_jax as cj
from experiments import accelerator
from experiments.accelerator import peers, sizes, speed
from experiments.accelerator.agreement import agreement
from experiments.accelerator.estimates import estimates
from experiments.accelerator.jobs import rows_of
from experiments.accelerator.mixup import with_and_without_mixup
from experiments.accelerator.quick import quick_training
from experiments.accelerator.report import Report, failures, headline
from experiments.common import datasets
from experiments.common.cache import Run

_PARTS = ("peers", "networks", "fits", "agreement", "quick", "mixup")
_WITH_DATA = {"quick", "mixup"}
_SHARE_FOR_STARTING = 0.9  # of the time allowed; the rest lets the rows under way finish


def _flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=accelerator.__doc__)
    parser.add_argument("--out", type=Path, default=Path("accelerator-report"), help="default: %(default)s")
    parser.add_argument("--reduced", action="store_true", help="a few functions and tiny batches; suits a CPU")
    parser.add_argument("--minutes", type=float, default=8, help="for the parts without --data; default: %(default)s")
    parser.add_argument(
        "--data", type=Path, help="a folder of data sets that holds CIFAR-10, for the parts quick and mixup"
    )
    parser.add_argument("--only", choices=_PARTS, nargs="+", help="run these parts alone")
    flags = parser.parse_args()
    if jax.default_backend() == "cpu" and not flags.reduced:
        parser.error(
            'JAX finds no accelerator. Install it for yours, as in pip install "jax[cuda13]", or pass --reduced.'
        )
    flags.only = flags.only or [part for part in _PARTS if part not in _WITH_DATA or flags.data]
    if _WITH_DATA & set(flags.only):
        if flags.data is None:
            parser.error("The parts quick and mixup need --data.")
        try:  # now, and not after the other parts have run
            datasets.train_and_test(flags.data, "cifar10", None, seed=0)
        except (OSError, ValueError) as error:
            parser.error(str(error))
    return flags


def main() -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # which leaves memory for PyTorch
    warnings.simplefilter("ignore", cj.CalibrationWarning)
    flags = _flags()
    size, report = sizes.REDUCED if flags.reduced else sizes.FULL, Report(flags.out, reduced=flags.reduced)
    deadline = report.start + 60 * flags.minutes * _SHARE_FOR_STARTING
    if "peers" in flags.only:
        pytorch, note = peers.find_pytorch()
        contest = peers.Contest(pytorch, size.rows, size.classes, dataclasses.replace(size.networks[0], members=1))
        report.add("peers", rows_of(contest.jobs(), deadline), note)
    if "networks" in flags.only:
        report.add("networks", rows_of(speed.networks(size.networks), deadline))
        report.add("estimates", estimates(report.results["networks"]))
    if "fits" in flags.only:
        report.add("fits", rows_of(speed.fits(size.methods, size.rows, size.classes), deadline))
    if "agreement" in flags.only:
        # Nearly all of its time is compiling, which threads can share.
        report.add("agreement", rows_of(agreement(size.entries), deadline, threads=min(os.cpu_count() or 1, 16)))
    if "quick" in flags.only:
        report.add("quick", quick_training(flags.data, size.quick, size.quick_images))
    if "mixup" in flags.only:
        report.add("mixup", with_and_without_mixup(Run(flags.data, flags.out / "mixup", seed=0), size.mixup))
    report.finish()
    print(f"{headline(report.results)} The report is {flags.out / 'report.md'}")
    return int(bool(failures(report.results)))


if __name__ == "__main__":
    sys.exit(main())
