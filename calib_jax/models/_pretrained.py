"""ImageNet weights from safetensors files, without PyTorch."""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from calib_jax._core.atomic import PathLike
from calib_jax.models._catalogue import FAMILY_OF, Classifier

_STORED_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


def load_pretrained(model: nn.Module, source: PathLike | None = None, *, keep_head: bool = False) -> dict[str, Any]:
    """Variables for `model` with pretrained weights in the backbone and a new head of zeros.

    Args:
        model: a ResNet, DenseNet, VGG or ViT from `create`.
        source: a local .safetensors file or a Hugging Face repository. The default is timm's ImageNet
            repository for the network, such as "timm/resnet18.a1_in1k", or "google/vit-base-patch16-224".
        keep_head: load the file's head as well. The model must have its number of classes.

    Returns:
        One network's variables, for `model.apply` or as the `initial` of `training.train_ensemble`.

    Raises:
        ValueError: naming the first tensor that is missing, left over or of another shape.
    """
    if not isinstance(model, Classifier):
        raise TypeError(f"model must come from calib_jax.models.create, got {type(model).__name__}.")
    family = FAMILY_OF[model.architecture]
    if family.repository is None or model.small_stem:
        raise ValueError(
            "Pretrained weights exist for ResNet, DenseNet, VGG and ViT with their ImageNet stem. "
            "For small images, create one of those with resize instead of small_stem."
        )
    source, head = source or family.repository.format(model.architecture), family.stored_head
    tensors = _read(source)
    mismatch = f"{source} does not fit {model.architecture}: tensor"
    variables = {}
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    for path, expected in traverse_util.flatten_dict(shapes).items():
        _, part, *layers, leaf = path
        if part == "head" and not keep_head:
            variables[path] = jnp.zeros(expected.shape, jnp.float32)
            continue
        name = ".".join([*([*family.stored_backbone, *layers] if layers else [head]), _STORED_NAMES.get(leaf, leaf)])
        if name not in tensors:
            raise ValueError(f"{mismatch} {name} is missing.")
        tensor = tensors.pop(name)
        ours = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T if tensor.ndim == 2 else tensor
        if ours.shape != expected.shape:
            wanted = (*expected.shape[::-1][:2], *expected.shape[:-2]) if leaf == "kernel" else expected.shape
            raise ValueError(f"{mismatch} {name} has shape {tensor.shape}, expected {wanted}.")
        variables[path] = jnp.asarray(ours, jnp.float32)
    for name in sorted(tensors):
        if not name.startswith(f"{head}.") and not name.endswith("num_batches_tracked"):
            raise ValueError(f"{mismatch} {name} has no place in it.")
    return traverse_util.unflatten_dict(variables)


def _read(source: PathLike) -> dict[str, np.ndarray]:
    import safetensors.numpy

    path = Path(source)
    if path.is_dir():
        path /= "model.safetensors"
    if not path.is_file():
        if not isinstance(source, str) or source.count("/") != 1 or path.suffix == ".safetensors":
            raise FileNotFoundError(f"{path} does not exist. Give a .safetensors file or a hub repository.")
        path = _download(source)
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off or is not a safetensors file: {error}") from error


def _download(repository: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub's error classes differ between its versions
        raise OSError(
            f"Could not download {repository} from the Hugging Face hub ({type(error).__name__}). "
            "Check the name and the connection, or pass the path of a local .safetensors file."
        ) from error
