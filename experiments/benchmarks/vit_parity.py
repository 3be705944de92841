"""Check the ViT's logits against its source's: python -m experiments.benchmarks.vit_parity PEER_PYTHON"""

import json
import subprocess
import sys

import numpy as np

from experiments.benchmarks.timm_parity import TOLERANCE

IMAGES = np.random.default_rng(0).random((2, 224, 224, 3), np.float32)


def print_theirs() -> None:
    """In the peers' environment."""
    import torch
    import transformers

    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    print(model(torch.from_numpy(2 * IMAGES - 1).permute(0, 3, 1, 2)).logits.tolist())


def check(peer_python: str) -> bool:
    import jax

    import calib_jax as cj

    expected = np.array(json.loads(subprocess.check_output([peer_python, "-m", __spec__.name, "--theirs"])))
    model = cj.models.create("vit_b16", 1000)
    with jax.default_matmul_precision("highest"):
        error = np.abs(jax.jit(model.apply)(cj.models.load_pretrained(model, keep_head=True), IMAGES) - expected).max()
    print(f"largest difference {error:.1e}; the logits' deviation is {expected.std():.2f}")
    return bool(error < TOLERANCE)


if __name__ == "__main__":
    if sys.argv[1:] == ["--theirs"]:
        print_theirs()
    else:
        sys.exit(__doc__ if len(sys.argv) < 2 else not check(sys.argv[1]))
