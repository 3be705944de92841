"""Augmentations for test time, which can say where each pixel went: fixed views, Hekler et al.'s policy, and chains."""

import dataclasses
import functools
import itertools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.checks import check_count, check_range
from calib_jax._core.frozen import added, settings
from calib_jax._core.images import Points, as_image, bilinear, cubic, nan_where_out_of_range, pixel_grid
from calib_jax.base import Augment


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


@settings("hekler_policy")
@dataclasses.dataclass(frozen=True, kw_only=True)
class HeklerPolicy:
    """Flip, rotation, zoom, perspective warp, brightness and contrast, with the paper's settings.

    The four geometric transforms form one homography, so an image is resampled once, with a mirrored
    border. Each transform has a probability and a largest magnitude. With `flip_prob` and every
    magnitude at 0, images pass unchanged.

    Attributes:
        rotation: degrees either way.
        zoom: enlarges by 1 to 1 + zoom, with the window placed at random.
        warp: how far the corners move, as a share of half the side, drawn for each axis.
        brightness: adds logit(u) to logit(pixel), u uniform in 0.5 +- brightness.
        contrast: multiplies logit(pixel) by a log-uniform factor from 1 - contrast to its inverse. It is
            in the authors' code but not in their paper.
        interpolation: "cubic" is a spline, which keeps edges sharp. "bilinear" is quicker, but on small images
            it blurs away the gain of TTA.
        resize: scale images to this side before warping, as the authors do. Give it the network's `resize`;
            training does so by itself.

    Examples:
        >>> augment = cj.augment.HeklerPolicy(flip_prob=0.0, rotation=5.0)
        >>> augment(jax.random.key(0), jnp.ones((8, 8, 1))).shape
        (8, 8, 1)
    """

    flip_prob: float = 0.5
    rotation: float = 10.0
    rotation_prob: float = 0.75
    zoom: float = 0.1
    zoom_prob: float = 0.75
    warp: float = 0.2
    warp_prob: float = 0.75
    brightness: float = 0.1
    brightness_prob: float = 0.75
    contrast: float = 0.2
    contrast_prob: float = 0.75
    interpolation: Literal["cubic", "bilinear"] = added(default="cubic", formerly="bilinear")
    resize: int | None = None

    def __post_init__(self) -> None:
        limits = {"rotation": 180, "zoom": 10, "warp": 0.3, "brightness": 0.49, "contrast": 0.99}
        for name, value in vars(self).items():
            if name not in ("interpolation", "resize"):
                check_range(name, value, 0, limits.get(name, 1))
        if self.interpolation not in ("cubic", "bilinear"):
            raise ValueError(f"interpolation must be 'cubic' or 'bilinear', got {self.interpolation!r}.")
        if self.resize is not None:
            check_count("resize", self.resize)

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        return _augment(self, key, as_image(image))

    def _carry(self, key: jax.Array, points: Points, size: tuple[int, ...]) -> Points:
        height, width = size if self.resize is None else (self.resize,) * 2
        forward = jnp.linalg.inv(_draw(self, key, (height, width)).matrix)
        x, y, scale = (m[0] * (points.x - 0.5) * width + m[1] * (points.y - 0.5) * height + m[2] for m in forward)
        return Points(y / scale / height + 0.5, x / scale / width + 0.5)


class _Draw(NamedTuple):
    matrix: jax.Array
    shift: jax.Array
    factor: jax.Array


@functools.partial(jax.jit, static_argnums=0)
def _augment(policy: HeklerPolicy, key: jax.Array, image: jax.Array) -> jax.Array:
    if policy.resize is not None:
        image = jax.image.resize(image, (policy.resize, policy.resize, image.shape[-1]), "bilinear")
    draw = _draw(policy, key, image.shape[:2])
    sampled = resample(image, draw.matrix, policy.interpolation)
    within_range = sampled.clip(0, 1) if policy.interpolation == "cubic" else sampled  # a spline overshoots at edges
    return nan_where_out_of_range(sampled, relight(within_range, draw.shift, draw.factor))


def _draw(policy: HeklerPolicy, key: jax.Array, size: tuple[int, ...]) -> _Draw:
    coins, draws = jax.random.uniform(key, (2, 9), jnp.float32)
    signed = 2 * draws - 1
    matrix = homography(
        size,
        flip=coins[0] < policy.flip_prob,
        angle=(coins[1] < policy.rotation_prob) * signed[1] * jnp.deg2rad(policy.rotation),
        zoom=1 + (coins[2] < policy.zoom_prob) * draws[2] * policy.zoom,
        window=signed[3:5],
        warp=(coins[5:7] < policy.warp_prob) * signed[5:7] * policy.warp,
    )
    shift = jax.scipy.special.logit(0.5 + (coins[7] < policy.brightness_prob) * signed[7] * policy.brightness)
    factor = (1 - policy.contrast) ** ((coins[8] < policy.contrast_prob) * signed[8])
    return _Draw(matrix, shift, factor)


def homography(
    size: tuple[int, ...],
    *,
    flip: jax.Array,
    angle: jax.Array,
    zoom: jax.Array,
    window: jax.Array,
    warp: jax.Array,
) -> jax.Array:
    """The 3x3 map from output to source positions (x, y, 1), in pixels from the centre."""
    half_height, half_width = size[0] / 2, size[1] / 2
    cos, sin, slack, (a, b) = jnp.cos(angle), jnp.sin(angle), 1 - 1 / zoom, warp
    mirror = jnp.where(flip, -1.0, 1.0)
    turn = jnp.array([[mirror * cos, mirror * sin, 0], [-sin, cos, 0], [0, 0, 1]])
    crop = jnp.array(
        [
            [1 / zoom, 0, slack * window[0] * half_width],
            [0, 1 / zoom, slack * window[1] * half_height],
            [0, 0, 1],
        ]
    )
    # The warp moves corner (x, y) of the square [-1, 1]^2 to (x - bxy, y - axy). This is its inverse.
    both = a * a + b * b
    unwarp = jnp.array(
        [
            [1 - both, 2 * a * b, -a * (1 - a * a + b * b) * half_width],
            [2 * a * b, 1 - both, -b * (1 + a * a - b * b) * half_height],
            [-a * (1 - a * a + b * b) / half_width, -b * (1 + a * a - b * b) / half_height, 1 - both],
        ]
    )
    unwarp = unwarp.at[0, 1].multiply(half_width / half_height).at[1, 0].multiply(half_height / half_width)
    product = functools.partial(jnp.matmul, precision="highest")
    return product(product(turn, crop), unwarp)


def resample(image: jax.Array, matrix: jax.Array, interpolation: str) -> jax.Array:
    height, width, _ = image.shape
    rows, columns = pixel_grid(height, width)
    middle_row, middle_column = (height - 1) / 2, (width - 1) / 2
    x, y, scale = (m[0] * (columns - middle_column) + m[1] * (rows - middle_row) + m[2] for m in matrix)
    positions = y / scale + middle_row, x / scale + middle_column
    if interpolation == "bilinear":
        return bilinear(image, *positions)
    # A spline meets the pixels only up to rounding.
    return jnp.where((matrix == jnp.eye(3)).all(), image, cubic(image, *positions))


def relight(image: jax.Array, shift: jax.Array, factor: jax.Array) -> jax.Array:
    """sigmoid(factor * (logit(image) + shift)), exactly the image when there is nothing to do."""
    inside = jnp.clip(image, 1e-7, 1 - 1e-7)
    lit = jax.nn.sigmoid(factor * (jnp.log(inside / (1 - inside)) + shift))
    return jnp.where((shift == 0) & (factor == 1), image, lit.astype(image.dtype))


# Frozen dataclasses compare by value, so equal augmentations share one compilation.
@settings("composition")
@dataclasses.dataclass(frozen=True)
class _Composition:
    steps: tuple[Augment, ...]

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        for index, step in enumerate(self.steps):
            image = step(jax.random.fold_in(key, index), image)
        return image

    def _carry(self, key: jax.Array, points: Points, size: tuple[int, ...]) -> Points:
        for index, step in enumerate(self.steps):
            points = carry(step, jax.random.fold_in(key, index), points, size)
            # What a step cuts off stays lost, even if a later one moves its place back into the picture.
            inside = points.inside()
            points = Points(*(jnp.where(inside, share, jnp.nan) for share in points))
            size = jax.eval_shape(step, key, jax.ShapeDtypeStruct((*size, 1), jnp.float32)).shape[:2]
        return points


@settings("sometimes")
@dataclasses.dataclass(frozen=True)
class _Sometimes:
    augment: Augment
    probability: float

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        coin, key = jax.random.split(key)
        return jnp.where(jax.random.bernoulli(coin, self.probability), self.augment(key, image), image)

    def _carry(self, key: jax.Array, points: Points, size: tuple[int, ...]) -> Points:
        coin, key = jax.random.split(key)
        chosen, moved = jax.random.bernoulli(coin, self.probability), carry(self.augment, key, points, size)
        return jax.tree.map(lambda new, old: jnp.where(chosen, new, old), moved, points)


def carry(augment: Augment, key: jax.Array, points: Points, size: tuple[int, ...]) -> Points:
    """Where an augmentation takes `points` of an image whose height and width are `size`."""
    if not hasattr(augment, "_carry"):
        raise TypeError(
            f"dense=True must know where each pixel went, and cannot for {augment!r}. "
            "Use fixed views or HeklerPolicy, alone or in compose and sometimes."
        )
    return augment._carry(key, points, size)


def compose(*augments: Augment) -> Augment:
    """Apply `augments` in order, each with its own key. With none, images pass unchanged.

    Returns:
        One `augment(key, image) -> image`.

    Examples:
        >>> invert = lambda key, image: 1 - image
        >>> augment = cj.augment.compose(cj.augment.HeklerPolicy(), cj.augment.sometimes(invert, 0.2))
        >>> augment(jax.random.key(0), jnp.ones((8, 8, 3))).shape
        (8, 8, 3)
    """
    if not all(map(callable, augments)):
        raise TypeError("compose takes functions augment(key, image) as separate arguments.")
    return _Composition(augments)


def sometimes(augment: Augment, probability: float) -> Augment:
    """Apply `augment` to each image with the given probability.

    Returns:
        An `augment(key, image) -> image`.
    """
    check_range("probability", probability, 0, 1)
    return _Sometimes(augment, probability)
