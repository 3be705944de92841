"""Fixed views, which move whole pixels and so blur nothing."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp

from calib_jax._core.checks import check_range
from calib_jax._core.frozen import settings
from calib_jax._core.images import Points, as_image, nan_where_out_of_range


@settings("fixed_view")
@dataclasses.dataclass(frozen=True, kw_only=True)
class FixedView:
    """One view that needs no randomness: a transposition, then flips, then a shift with a mirrored border.

    Attributes:
        transpose: swap rows and columns, which needs a square image.
        flip: left to right.
        upside_down: top to bottom.
        down: the shift as a share of the height, rounded to whole pixels but not to 0.
        right: likewise, of the width.

    Examples:
        >>> cj.augment.FixedView(flip=True)(jax.random.key(0), jnp.array([[[0.0], [1.0]]])).tolist()
        [[[1.0], [0.0]]]
    """

    transpose: bool = False
    flip: bool = False
    upside_down: bool = False
    down: float = 0.0
    right: float = 0.0

    def __post_init__(self) -> None:
        check_range("down", self.down, -0.5, 0.5)
        check_range("right", self.right, -0.5, 0.5)

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        image = as_image(image)
        height, width, _ = image.shape
        if self.transpose and height != width:
            raise ValueError(
                f"A view that transposes needs square images, got {image.shape}. Use flips(vertical=True)."
            )
        image = image.swapaxes(0, 1) if self.transpose else image
        image = jnp.flip(image, (0,) * self.upside_down + (1,) * self.flip)
        down, right = _pixels(self.down, height), _pixels(self.right, width)
        padded = jnp.pad(image, ((abs(down),) * 2, (abs(right),) * 2, (0, 0)), mode="reflect")
        top, left = abs(down) - down, abs(right) - right
        return nan_where_out_of_range(padded[top : top + height, left : left + width])

    def _carry(self, key: jax.Array, points: Points, size: tuple[int, ...]) -> Points:
        y, x = points[::-1] if self.transpose else points
        y, x = 1 - y if self.upside_down else y, 1 - x if self.flip else x
        return Points(y + _pixels(self.down, size[0]) / size[0], x + _pixels(self.right, size[1]) / size[1])

    def __str__(self) -> str:
        words = [name.replace("_", " ") for name in ("transpose", "flip", "upside_down") if getattr(self, name)]
        for share, ways in ((self.down, ("up", "down")), (self.right, ("left", "right"))):
            words += [f"{abs(share):.0%} {ways[share > 0]}"] if share else []
        return ", ".join(words) or "unchanged"


def _pixels(share: float, side: int) -> int:
    return 0 if share == 0 else max(round(abs(share) * side), 1) * (1 if share > 0 else -1)


def flips(*, vertical: bool = False) -> tuple[FixedView, ...]:
    """The mirror image, or with `vertical` all three flips. Join sets of views with `+`.

    Returns:
        One view, or three.

    Examples:
        >>> [str(view) for view in cj.augment.flips(vertical=True)]
        ['flip', 'upside down', 'flip, upside down']
    """
    others = (FixedView(upside_down=True), FixedView(flip=True, upside_down=True))
    return (FixedView(flip=True), *(others if vertical else ()))


def shifts(share: float = 1 / 32) -> tuple[FixedView, ...]:
    """Four shifts by `share` of the side: down, right, and up to either side. They suit digits and text.

    Returns:
        The four views.
    """
    check_range("share", share, 1e-6, 0.5)
    return tuple(FixedView(down=y * share, right=x * share) for y, x in ((1, 0), (0, 1), (-1, -1), (-1, 1)))


def flips_and_shifts(share: float = 1 / 32) -> tuple[FixedView, ...]:
    """Four shifts for photographs, two of them mirrored and one twice as long: the default of `fit_pipeline`.

    Returns:
        The four views.
    """
    check_range("share", share, 1e-6, 0.25)
    return (
        FixedView(down=-share),
        FixedView(right=share),
        FixedView(flip=True, down=share),
        FixedView(flip=True, down=-2 * share, right=-2 * share),
    )


def symmetries() -> tuple[FixedView, ...]:
    """With the original, the eight turns and flips of a square: for skin and microscopy, which have no up.

    Returns:
        Seven views.
    """
    ways = list(itertools.product((False, True), repeat=3))[1:]
    return tuple(FixedView(transpose=a, upside_down=b, flip=c) for a, b, c in ways)
