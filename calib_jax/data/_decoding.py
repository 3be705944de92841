"""Any image file as upright 8-bit RGB."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from calib_jax._core.checks import check_count, warn
from calib_jax.data._image_set import StreamedImages

_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_BITS, _PHOTOMETRIC, _FORMAT, _SIGNED = 258, 262, 339, 2  # TIFF's numbers; photometric 0 means that 0 is white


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
            where = "the data set" if name else Path(source).parent
            return fit(_as_rgb(_in_eight_bits(file, where)), size)
    except FileNotFoundError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {name or source}: {error}. Replace or remove it.") from error


def fit(image: Image.Image, size: int | None) -> np.ndarray:
    return np.asarray(image if size is None else ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC))


def _in_eight_bits(file: Image.Image, where: object) -> Image.Image:
    """The upright image. Warnings name its folder, so that a whole set gives few."""
    tags = dict(getattr(file, "tag_v2", {}))
    deep_colour = any(";16" in str(tile.args) for tile in getattr(file, "tile", ()))  # Pillow keeps the high bytes
    if file.format == "TIFF" and getattr(file, "n_frames", 1) > 1:
        warn(f"A TIFF file in {where} has several pages, and only the first is read. Save each as a file.")
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        bits = min(tags.get(_BITS, (16,))[0] - (tags.get(_FORMAT) == (_SIGNED,)), 16)
        levels = np.asarray(image) / (1 if image.mode == "F" else 2**bits - 1)
        if not 0 <= levels.min() <= levels.max() <= 1:
            raise ValueError("its values are negative, or exceed 16 bits, or 0 to 1 for floats")
        if image.mode != "F":
            warn_if_dark(levels.max(), where)
        return Image.fromarray(np.round(255 * (1 - levels if tags.get(_PHOTOMETRIC) == 0 else levels)).astype(np.uint8))
    if deep_colour:
        warn_if_dark(np.asarray(image.convert("RGB")).max() / 255, where)
    return image


def warn_if_dark(brightest: float, where: object) -> None:
    if 0 < brightest < 0.26:
        warn(
            f"An image in {where} uses a quarter of its range or less, as 10 to 14 bits stored in 16 do, so it comes "
            "out dark and coarse in 8 bits. Scale it to the full range first: for 12 bits, multiply by 16."
        )


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
