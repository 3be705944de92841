import importlib.util
import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from calib_jax import data

tfds = pytest.importorskip("tensorflow_datasets", reason="needs the tfds extra")
IMAGES = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


class Squares(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(8, 8, 3)),
            "pixels": tfds.features.Tensor(shape=(8, 8, 3), dtype=np.uint8),
            "label": tfds.features.ClassLabel(names=list("abcdef")),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for label, image in enumerate(IMAGES):
            Image.fromarray(image).save(png := io.BytesIO(), "png")
            yield label, {"image": io.BytesIO(png.getvalue()), "pixels": image, "label": label}


@pytest.mark.parametrize("feature", ["image", "pixels"])
def test_a_real_data_set_is_prepared_and_read(tmp_path, feature):
    dataset = data.load_tfds("squares", "train", data_dir=tmp_path, image_key=feature)
    assert dataset.class_names == tuple("abcdef") and sorted(dataset.labels) == list(range(6))
    assert_array_equal(dataset.images[:], IMAGES[dataset.labels])
    assert data.load_tfds("squares", "train[:2]", data_dir=tmp_path, size=4).images.shape == (2, 4, 4, 3)
    with pytest.raises(ValueError, match="label_key"):
        data.load_tfds("squares", "train", data_dir=tmp_path, label_key="digit")


class NeedsTensorflow(Squares):
    def _generate_examples(self):
        import tensorflow  # noqa: F401


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="TensorFlow is installed")
def test_a_first_download_names_the_extra(tmp_path):
    with pytest.raises(ImportError, match="tfds-download"):
        data.load_tfds("needs_tensorflow", "train", data_dir=tmp_path)


def test_a_set_stored_as_tfrecord_says_how_to_convert_it(tmp_path):
    data.load_tfds("squares", "train", data_dir=tmp_path)
    (info,) = tmp_path.rglob("dataset_info.json")
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    with pytest.raises(ValueError, match=r"TFRecord.*--file_format array_record"):
        data.load_tfds("squares", "train", data_dir=tmp_path)


class SquaresCorrupted(Squares):
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in ("elastic_1", "frosted_glass_blur_1"))


@pytest.mark.parametrize(("ours", "theirs"), [("elastic_transform", "elastic"), ("glass_blur", "frosted_glass_blur")])
def test_a_corruption_answers_to_both_its_names(tmp_path, ours, theirs):
    np.save(tmp_path / f"{ours}.npy", IMAGES[:5])
    np.save(tmp_path / "labels.npy", np.arange(5))
    for name in (ours, theirs):
        assert len(data.load_tfds(f"squares_corrupted/{name}_1", "train", data_dir=tmp_path)) == 6
        assert_array_equal(data.load_corrupted(tmp_path, name, 2).images, IMAGES[1:2])
