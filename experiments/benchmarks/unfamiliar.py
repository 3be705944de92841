"""How well each score tells CIFAR-100 images from CIFAR-10's, for five small networks."""

import argparse
from pathlib import Path

import jax
import numpy as np

import calib_jax as cj
from experiments.benchmarks import small_ensemble


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds cifar10/ and cifar100/, each with train.npz and test.npz")
    parser.add_argument("--out", type=Path, required=True, help="for checkpoints, which main_job shares; resumes")
    flags = parser.parse_args()
    train, _, familiar = small_ensemble.sides(flags.data / "cifar10")
    other = cj.data.load_npz(flags.data / "cifar100/test.npz")
    predict = small_ensemble.trained(train, flags.out, members=5)
    logits = [
        np.asarray(cj.tta.view_logits(jax.random.key(0), predict, part.images, views=(), batch_size=100)[0])
        for part in (familiar, other)
    ]

    def detection(score: str, members: slice) -> tuple:
        return cj.uncertainty.detection(
            *(cj.uncertainty.unfamiliarity(x[members], score=score, members=True) for x in logits)
        )[:2]

    print("| Score | One network: AUROC | FPR at 95% TPR | Five: AUROC | FPR at 95% TPR |\n" + "|---" * 5 + "|")
    for score in ("confidence", "entropy", "energy", "disagreement"):
        alone = np.mean([detection(score, slice(k, k + 1)) for k in range(5)], axis=0)
        cells = ["", ""] if score == "disagreement" else [f"{x:.3f}" for x in alone]
        print("| " + " | ".join([score, *cells, *(f"{x:.3f}" for x in detection(score, slice(None)))]) + " |")


if __name__ == "__main__":
    main()
