import argparse
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import jax

import calib_jax as cj
from experiments import accelerator
from experiments.accelerator import report, speed
from experiments.accelerator.agreement import agreement
from experiments.accelerator.enrolled import ENTRIES
from experiments.accelerator.estimates import estimates
from experiments.common.files import write_json, write_text
from experiments.common.provenance import hardware, versions

_SMALL = speed.Case("rahaman_cnn", side=32, batch_size=500, steps=60, members=4)
_LARGE = speed.Case("resnet34", side=224, batch_size=64, steps=60)
_FULL = [
    _SMALL,
    replace(_SMALL, strategy="vmap"),
    replace(_SMALL, dtype="bfloat16"),
    _LARGE,
    replace(_LARGE, dtype="bfloat16"),
]
_TINY = speed.Case("small_cnn", side=16, batch_size=8, steps=4, members=2)
_REDUCED = [_TINY, replace(_TINY, strategy="vmap", dtype="bfloat16")]
_REDUCED_ENTRIES = ("fit_temperature", "fit_vector", "reliability", "mean_pool", "certify", "conformal")


def main() -> int:
    parser = argparse.ArgumentParser(description=accelerator.__doc__)
    parser.add_argument("--out", type=Path, default=Path("accelerator-report"), help="default: %(default)s")
    parser.add_argument("--reduced", action="store_true", help="a few functions and a tiny network; suits a CPU")
    flags, start = parser.parse_args(), time.monotonic()
    if jax.default_backend() == "cpu" and not flags.reduced:
        parser.error(
            'JAX finds no accelerator. Install it for yours, as in pip install "jax[cuda13]", or pass --reduced.'
        )
    flags.out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", cj.CalibrationWarning)
    results = {
        "backend": jax.default_backend(),
        "hardware": hardware(),
        "versions": versions(),
        "reduced": flags.reduced,
    }
    results["agreement"] = agreement([each for each in ENTRIES if each.name in _REDUCED_ENTRIES or not flags.reduced])
    results["networks"] = networks = list(speed.networks(_REDUCED if flags.reduced else _FULL))
    methods, rows, classes = (
        (["temperature"], 120, 4) if flags.reduced else (["temperature", "isotonic", "bayesian"], 10_000, 100)
    )
    results |= {"fits": list(speed.fits(methods, rows, classes)), "estimates": list(estimates(networks))}
    results["seconds"] = time.monotonic() - start
    write_json(flags.out / "report.json", results)
    write_text(flags.out / "report.md", report.markdown(results))
    print(f"{len(report.failures(results))} checks failed. The report is {flags.out / 'report.md'}")
    return int(bool(report.failures(results)))


if __name__ == "__main__":
    sys.exit(main())
