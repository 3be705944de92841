"""Any image file as upright 8-bit RGB."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from calib_jax._core.checks import check_count
from calib_jax.data._image_set import StreamedImages

_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_KIND, _BITS, _PHOTOMETRIC, _FORMAT, _SIGNED = 254, 258, 262, 339, 2  # TIFF's numbers; photometric 0 makes 0 white
MAX_PIXELS = 80_000_000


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


def streamed_files(paths: Sequence[Path], size: int | None, bits: int | None = None) -> StreamedImages:
    return StreamedImages(functools.partial(decode, size=size, bits=bits), np.array([str(path) for path in paths]))


def decode(source: Any, size: int | None, name: str | None = None, bits: int | None = None) -> np.ndarray:
    """Read a path or a binary file. With `size`, keep the central square and scale it to that side."""
    if size is not None:
        check_count("size", size)
    try:
        with Image.open(source) as file:
            if size is not None:
                file.draft(None, (2 * size, 2 * size))  # large JPEGs decode at a fraction of the cost
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"It is beyond the limit of {MAX_PIXELS:,} pixels. Scale it down, or cut it in tiles")
            _check_one_page(file)
            return fit(_as_rgb(_upright_in_eight_bits(file, bits)), size)
    except FileNotFoundError:
        raise
    except (OSError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"Cannot read the image {name or source}: {error}. Replace or remove it.") from error
    except ValueError as error:
        raise ValueError(f"Cannot read the image {name or source}. {str(error).rstrip('.')}.") from error


def fit(image: Image.Image, size: int | None) -> np.ndarray:
    return np.asarray(image if size is None else ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC))


def _check_one_page(file: Image.Image) -> None:
    """A second picture in a camera's JPEG, or a page that a TIFF file marks as a smaller copy, is only a preview."""
    if file.format == "MPO" or not getattr(file, "is_animated", False):
        return
    for page in itertools.islice(ImageSequence.Iterator(file), 1, None):
        if not getattr(page, "tag_v2", {}).get(_KIND, 0) & 1:
            raise ValueError("It has several pages or frames. Save each that you want as a file of its own")
    file.seek(0)


def _upright_in_eight_bits(file: Image.Image, bits: int | None) -> Image.Image:
    tags = dict(getattr(file, "tag_v2", {}))
    is_deep = file.format != "BMP" and any(";16" in str(tile.args) for tile in getattr(file, "tile", ()))
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        stored = min(tags.get(_BITS, (16,))[0] - (tags.get(_FORMAT) == (_SIGNED,)), 16)
        levels = in_eight_bits(np.asarray(image), stored, bits)
        return Image.fromarray(255 - levels if tags.get(_PHOTOMETRIC) == 0 else levels)
    if is_deep and bits != 16 and (bits or np.asarray(image.convert("RGB")).max() < 66):  # Pillow keeps the high bytes
        raise ValueError(
            "It has 16 bits a colour but uses a quarter of their range or less, so it would come out dark and coarse. "
            "Scale it to the full range: for 12 bits, multiply by 16. If it is just dark, pass bits=16"
        )
    return image


def in_eight_bits(values: np.ndarray, stored: int, bits: int | None) -> np.ndarray:
    """Scale floats from 0 to 1, or whole numbers that use `bits` of the `stored` bits, to uint8."""
    if bits is not None and bits not in range(1, 17):
        raise ValueError(f"bits must be 1 to 16, got {bits!r}.")
    top, brightest = 1 if values.dtype.kind == "f" else 2 ** (bits or stored) - 1, values.max(initial=0)
    if not 0 <= values.min(initial=0) <= brightest <= top:
        raise ValueError(f"Its values must lie from 0 to {top}, but run from {values.min()} to {brightest}.")
    if bits is None and top > 1 and 0 < brightest < 0.26 * top:
        raise ValueError(
            f"Its brightest value is {brightest} of {top}, as when 10 to 14 bits are stored in 16, so it would be "
            f"dark and coarse. Say how many bits the device uses, such as bits=12, or bits={stored} if it is just dark."
        )
    if values.dtype.kind == "f":
        return np.round(255 * values).astype(np.uint8)
    return np.round(np.linspace(0, 255, top + 1)).astype(np.uint8)[values]


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
