"""Labelled image sets from TensorFlow Datasets, folders, NumPy files and label tables."""

from calib_jax.data._files import load_corrupted, load_folder, load_npz
from calib_jax.data._image_set import ImageSet, balanced_subset, split
from calib_jax.data._tables import load_retinopathy, load_skin_lesions, load_table
from calib_jax.data._tfds import load_tfds

__all__ = [
    "ImageSet",
    "balanced_subset",
    "load_corrupted",
    "load_folder",
    "load_npz",
    "load_retinopathy",
    "load_skin_lesions",
    "load_table",
    "load_tfds",
    "split",
]
