"""Does `--method auto` do as well as temperature scaling? Mean test NLL over random validation draws."""

import argparse
import warnings
from collections import Counter
from pathlib import Path

import jax
import numpy as np

import calib_jax as cj

DRAWS = {50: 100, 500: 20, 5000: 5}  # validation rows: draws. The rest of a file is its test set.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds .npz files of logits and labels")
    warnings.simplefilter("ignore", cj.CalibrationWarning)
    print("| File | Rows | Left alone | TS | auto | auto / TS | Chosen |\n" + "|---" * 7 + "|")
    for path in sorted(parser.parse_args().folder.glob("*.npz")):
        file = cj.predictions.read(path)
        logits, labels, rng = file.logits, np.asarray(file.labels), np.random.default_rng(0)
        for size, draws in DRAWS.items():
            if size >= len(labels):
                continue
            losses, chosen = [], Counter[str]()
            for _ in range(draws):
                validation, test = np.split(rng.permutation(len(labels)), [size])
                fits = [
                    cj.selection.select_calibrator(logits[..., validation, :], labels[validation], method=name)
                    for name in ("none", "temperature", "auto")
                ]
                losses.append([cj.metrics.nll(fit.fitted(logits[..., test, :]), labels[test]) for fit in fits])
                chosen[fits[-1].name.removesuffix(", pool-then-calibrate").replace("temperature", "TS")] += 1
            alone, scaled, auto = np.mean(jax.device_get(losses), axis=0)
            choices = "; ".join(f"{name} {count}" for name, count in chosen.most_common())
            print(
                f"| {path.stem} | {size:,} | {alone:.4f} | {scaled:.4f} | {auto:.4f} | {auto / scaled:.3f} | "
                f"{choices} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
