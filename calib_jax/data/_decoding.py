"""Any image file as upright 8-bit RGB."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from calib_jax._core.checks import check_count
from calib_jax.data._image_set import StreamedImages

_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def image_files(folder: Path) -> Iterator[Path]:
    """Image files at any depth, in name order, without hidden and system files."""
    for path in sorted(folder.iterdir()):
        if is_stray(path.name):
            continue
        if path.is_dir():
            yield from image_files(path)
        elif path.suffix.lower() in _SUFFIXES:
            yield path


def streamed_files(paths: Sequence[Path], size: int | None) -> StreamedImages:
    return StreamedImages(functools.partial(decode, size=size), np.array([str(path) for path in paths]))


def decode(source: Any, size: int | None, name: str | None = None) -> np.ndarray:
    """Read a path or a binary file. With `size`, keep the central square and scale it to that side."""
    if size is not None:
        check_count("size", size)
    try:
        with Image.open(source) as file:
            if size is not None:
                file.draft(None, (2 * size, 2 * size))  # large JPEGs decode at a fraction of the cost
            return fit(_as_rgb(ImageOps.exif_transpose(file)), size)
    except FileNotFoundError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {name or source}: {error}. Replace or remove it.") from error


def fit(image: Image.Image, size: int | None) -> np.ndarray:
    return np.asarray(image if size is None else ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        levels = np.asarray(image) / (1 if image.mode == "F" else 65535)
        if not 0 <= levels.min() <= levels.max() <= 1:
            raise ValueError("its values exceed 16 bits, or 0 to 1 for floats")
        image = Image.fromarray(np.round(levels * 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
