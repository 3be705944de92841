"""Sets from TensorFlow Datasets, read without TensorFlow."""

import contextlib
import functools
import importlib.util
import io
from typing import Any

import numpy as np
from PIL import Image

from calib_jax._core.atomic import PathLike
from calib_jax._core.progress import progress_bar
from calib_jax.data._decoding import decode, fit
from calib_jax.data._files import TFDS_NAMES
from calib_jax.data._image_set import ImageSet, StreamedImages


def load_tfds(
    name: str,
    split: str,
    *,
    data_dir: PathLike | None = None,
    size: int | None = None,
    image_key: str = "image",
    label_key: str = "label",
) -> ImageSet:
    """An image classification set from TensorFlow Datasets, in TFDS's shuffled order.

    Reading needs the `tfds` extra. A set that is not yet under `data_dir` in array_record format is
    downloaded and prepared first, which needs the `tfds-download` extra; TensorFlow is kept off the GPU.

    Args:
        name: such as "cifar10", "cifar100", "cifar10_corrupted/fog_3", "imagenette/320px-v2" or
            "diabetic_retinopathy_detection/btgraham-300" (whose groups are patients).
        split: such as "train" or "test[:500]".
        data_dir: TFDS's folder. The default is TFDS's own.
        size: crop each image to its central square and scale it to this side.
        image_key: the feature that holds the image.
        label_key: the feature that holds the class.

    Returns:
        An `ImageSet` whose uint8 images [N, H, W, 3] are decoded when indexed.
    """
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise ImportError('load_tfds needs TensorFlow Datasets. In a clone, run: pip install ".[tfds]"') from error
    for ours, theirs in TFDS_NAMES.items():
        name = name.replace(f"_corrupted/{ours}_", f"_corrupted/{theirs}_")
    builder = _prepared(tfds, name, data_dir)
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        raise ValueError(
            f"{builder.data_path} holds {name} as TFRecord, which cannot be read by index. Pass another data_dir, or "
            f"prepare it there with `tfds build {name} --file_format array_record --data_dir NEW_FOLDER`."
        )
    features = builder.info.features
    if not (image_key in features and label_key in features and hasattr(features[label_key], "names")):
        raise ValueError(f"{name} has the features {list(features.keys())}. Set image_key and label_key from them.")
    encoded = isinstance(features[image_key], tfds.features.Image)
    has_patients = name.startswith("diabetic_retinopathy")
    decoding = functools.partial(tfds.data_source, name, split=split, data_dir=data_dir, download=False)
    source = decoding(decoders={image_key: tfds.decode.SkipDecoding()} if encoded else None)
    labelled = decoding(
        decoders={key: tfds.decode.SkipDecoding() for key in set(features.keys()) - {label_key, "name"}}
    )

    def read(index: np.integer) -> np.ndarray:
        image = source[int(index)][image_key]
        if encoded:
            return decode(io.BytesIO(image), size, f"{index} of {name}")
        return fit(Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image).convert("RGB"), size)

    labels, patients = [], []
    with progress_bar("Reading labels", len(source)) as bar:
        for index in range(len(source)):
            record = labelled[index]
            labels.append(record[label_key])
            if has_patients:
                patients.append(np.array(record["name"]).astype(str).item().split("_")[0])
            bar.update()
    if min(labels) < 0:
        raise ValueError(f"The split {split!r} of {name} has no labels. Choose another.")
    images = StreamedImages(read, np.arange(len(source)))
    return ImageSet(images, np.array(labels), features[label_key].names, np.array(patients) if patients else None)


def _prepared(tfds: Any, name: str, data_dir: PathLike | None) -> Any:
    has_tensorflow = importlib.util.find_spec("tensorflow") is not None
    missing = ImportError(
        f"{name} is not prepared under {data_dir or 'the TFDS folder'}, and a first download needs TensorFlow. "
        'In a clone of calib_jax, run: pip install ".[tfds-download]". Later reads work without it.'
    )
    if has_tensorflow:
        _keep_tensorflow_off_the_gpu()
    try:
        builder = tfds.builder(name, data_dir=data_dir, try_gcs=False)
        if builder.is_prepared():
            return builder
        builder.download_and_prepare(file_format="array_record")
    except ImportError as error:
        if has_tensorflow or "tensorflow" not in str(error).lower():
            raise
        raise missing from error
    return builder


def _keep_tensorflow_off_the_gpu() -> None:
    import tensorflow as tf

    # It refuses once the caller has started TensorFlow, whose devices are then theirs to choose.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")
