"""Settings as JSON values, for the record and as keys of the cache."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import calib_jax as cj

# The fields that keys held in release 0.1. Never add to this: a later field enters a key only when it asks for
# something new, so that it orphans nothing.
_FIRST_FIELDS = {
    "Recipe": "epochs batch_size learning_rate warmup weight_decay optimizer mixup augment frozen",
    "CropAndFlip": "pad flip_prob",
    "RahamanPolicy": "pad flip_prob cutout gamma channel_scale channel_shift",
    "RandomResizedCrop": "min_area flip_prob",
    "SimCLRPolicy": "min_area flip_prob strength",
    "HeklerPolicy": "flip_prob rotation rotation_prob zoom zoom_prob warp warp_prob brightness brightness_prob "
    "contrast contrast_prob",
    "_Composition": "steps",
    "_Sometimes": "augment probability",
    "Network": "architecture recipe members pretrained resize members_at_once",
    "Split": "dataset train_size validation_size pool_size image_size test_size",
    "Corrupted": "dataset train_size test_size corrupted_size corruptions severities",
    "Skin": "source image_size shares most_images dataset",
}


def plain(value: Any, counts: Callable[[Any, dataclasses.Field], bool] = lambda *_: True) -> Any:
    """Settings as JSON values, with the fields that `counts`. A function stands as its name and a hash."""
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if counts(value, field)]
        return {"type": type(value).__name__} | {name: plain(getattr(value, name), counts) for name in fields}
    if isinstance(value, Mapping):
        return {name: plain(x, counts) for name, x in value.items()}
    if isinstance(value, tuple | list):
        return [plain(x, counts) for x in value]
    return value if isinstance(value, bool | int | float | str | None) else cj.storage.identify(value)


def _is_as_before(owner: Any, field: dataclasses.Field) -> bool:
    """Whether a field asks for what was done before it was added."""
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return plain(getattr(owner, field.name)) == plain(field.metadata.get("formerly", default))


def identifying(settings: Any) -> Any:
    """What a key of the cache holds."""

    def counts(owner: Any, field: dataclasses.Field) -> bool:
        first = _FIRST_FIELDS.get(type(owner).__name__)
        return first is None or field.name in first.split() or not _is_as_before(owner, field)

    return plain(settings, counts)
