"""Temperature scaling beside scikit-learn's on a file of real logits. The two take turns."""

import argparse
import timeit
from pathlib import Path

import jax
import numpy as np
from sklearn.calibration import _TemperatureScaling  # the fit inside CalibratedClassifierCV

import calib_jax as cj


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="an NPZ with the arrays logits and labels")
    with np.load(parser.parse_args().file) as file:
        logits, labels = file["logits"].astype(np.float32), file["labels"].astype(np.int32)
    placed = jax.device_put((logits, labels))
    fits = (
        lambda: float(cj.calibrators.fit_temperature(*placed).temperature),
        lambda: float(1 / _TemperatureScaling().fit(logits, labels).beta_),
    )
    print("Temperatures, ours and theirs:", *(f"{fit():.4f}" for fit in fits))
    seconds = np.array([[timeit.timeit(fit, number=3) / 3 for fit in fits] for _ in range(7)])
    (ours, theirs), ratios = 1000 * np.median(seconds, axis=0), seconds[:, 1] / seconds[:, 0]
    print(f"{ours:.1f} ms against {theirs:.0f} ms: {np.median(ratios):.1f} ({ratios.min():.1f} to {ratios.max():.1f})")


if __name__ == "__main__":
    main()
