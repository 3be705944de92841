"""Check every network's logits against timm's: python -m experiments.benchmarks.timm_parity PEER_PYTHON"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

IMAGES = np.random.default_rng(0).random((2, 96, 96, 3), np.float32)
PRETRAINED = ("resnet18", "resnet50")
TOLERANCE = 1e-3


def export(folder: Path, names: list[str]) -> None:
    """In the peers' environment: write each network's weights and logits."""
    import timm
    import torch
    from safetensors.torch import save_file

    from experiments.benchmarks.peers import normalised

    torch.manual_seed(0)
    for name in names:
        model, inputs = timm.create_model(name, pretrained=name in PRETRAINED), normalised(torch.from_numpy(IMAGES))
        with torch.no_grad():
            if name not in PRETRAINED:
                # Fresh networks have zeros and ones that would hide a misplaced tensor.
                for tensor_name, tensor in model.named_parameters():
                    if tensor.ndim == 1:
                        tensor.uniform_(*((0.2, 0.6) if tensor_name.endswith("weight") else (-0.1, 0.1)))
                    else:
                        torch.nn.init.kaiming_normal_(tensor)
                model.train()(inputs)
            np.save(folder / f"{name}.npy", model.eval()(inputs).numpy())
        save_file({key: x.contiguous() for key, x in model.state_dict().items()}, folder / f"{name}.safetensors")


def check(peer_python: str) -> bool:
    import jax

    import calib_jax as cj

    names, worst = [name for name in cj.models.NAMES if name.startswith(("resnet", "densenet", "vgg"))], 0.0
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([peer_python, "-m", "experiments.benchmarks.timm_parity", folder, *names], check=True)
        for name in names:
            model, expected = cj.models.create(name, 1000), np.load(f"{folder}/{name}.npy")
            variables = cj.models.load_pretrained(model, f"{folder}/{name}.safetensors", keep_head=True)
            with jax.default_matmul_precision("highest"):
                error = np.abs(jax.jit(model.apply)(variables, IMAGES) - expected).max()
            print(
                f"{name:12} largest difference {error:.1e}; the logits' deviation is {expected.std():.2f}", flush=True
            )
            worst = np.maximum(worst, error)
    return bool(worst < TOLERANCE)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        export(Path(sys.argv[1]), sys.argv[2:])
    else:
        sys.exit(__doc__ if len(sys.argv) < 2 else not check(sys.argv[1]))
