import corruption_references as references
import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage import data, transform

from calib_jax.corruptions import NAMES, _blur, _digital, _filters, _weather, corrupt
from calib_jax.corruptions._corrupt import LARGE, SMALL

DETERMINISTIC = ["gaussian_blur", "defocus_blur", "zoom_blur", "contrast", "brightness", "saturate", "pixelate"]
RANDOM = [name for name in NAMES if name not in (*DETERMINISTIC, "jpeg_compression", "frost")]
PHOTOS = {
    side: np.round(transform.resize(data.astronaut(), (side, side + side // 65 * 7)) * 255) / 255 for side in (32, 70)
}
SETTINGS = [(32, 2), (32, 5), (70, 3)]
KEYS = jax.random.split(jax.random.key(0), 100)


def reference(name, side, severity, seed=0):
    constants = (SMALL if side == 32 else LARGE)[name][severity - 1]
    constants = constants if isinstance(constants, tuple) else (constants,)
    return np.floor(
        getattr(references, name)(np.random.default_rng(seed), PHOTOS[side], *constants).clip(0, 1) * 255 + 1e-3
    )


def levels(name, side, severity):
    return np.round(np.asarray(corrupt(KEYS[0], PHOTOS[side], name, severity)) * 255)


@pytest.mark.parametrize(("side", "severity"), SETTINGS)
@pytest.mark.parametrize("name", DETERMINISTIC)
def test_pixels(name, side, severity):
    error = np.abs(levels(name, side, severity) - reference(name, side, severity))
    assert error.max() <= 1 and error.mean() < 0.02


@pytest.mark.parametrize(("side", "severity"), SETTINGS)
def test_jpeg_is_close_to_pillows(side, severity):
    expected = reference("jpeg_compression", side, severity)
    damage = np.abs(expected - PHOTOS[side] * 255).mean()
    assert np.abs(levels("jpeg_compression", side, severity) - expected).mean() < 0.1 * damage


@pytest.mark.parametrize(("side", "severity"), SETTINGS)
@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.slow
def test_error_statistics(name, side, severity):
    def statistics(images):
        error = np.asarray(images) - PHOTOS[side] * 255
        return np.stack([x.mean(axis=(1, 2, 3)) for x in (error, np.abs(error), np.abs(np.diff(error, axis=1)))])

    ours = statistics(jax.jit(jax.vmap(lambda key: corrupt(key, PHOTOS[side], name, severity)))(KEYS) * 255)
    theirs = statistics([reference(name, side, severity, seed) for seed in range(30)])
    noise = np.sqrt(ours.var(axis=1) / 100 + theirs.var(axis=1) / 30)
    assert (np.abs(ours.mean(axis=1) - theirs.mean(axis=1)) < 4 * noise + 0.02).all()


@pytest.mark.slow
def test_the_steps_inside_random_corruptions():
    image, rng = jnp.asarray(PHOTOS[70]), np.random.default_rng(0)
    offsets, moves = rng.integers(-3, 3, (2, 70, 77)), rng.uniform(-3, 3, (3, 2))
    copied = jax.jit(lambda x: _blur.copy_neighbours(x, offsets, 3))(image)
    assert_array_equal(copied, references.copied(np.asarray(image), offsets, 3))
    smeared = jax.jit(lambda x: _filters.smear(x, 6, 2, 25.0))(image)
    assert_allclose(smeared, references.smeared(PHOTOS[70], 6, 2, 25), atol=0.51 / 255)
    assert_allclose(jax.jit(_digital.move_anchors)(image, moves), references.affine(PHOTOS[70], moves), atol=0.02)
    grey = np.uint8(PHOTOS[70][..., :1] * 255)
    edges = jax.jit(_weather.canny)(np.float32(grey), 50, 150)
    assert_array_equal(edges[..., 0], cv2.Canny(grey, 50, 150) > 0)
    assert_allclose(jax.jit(_weather.distance_to)(edges), ndimage.distance_transform_edt(~edges).clip(0, 20), atol=1e-5)


@pytest.mark.slow
def test_frost_blends_a_photograph_or_a_generated_texture():
    photos = [np.full((200, 300, 3), value, np.uint8) for value in (100, 200)]
    results = jax.vmap(lambda key: corrupt(key, PHOTOS[32], "frost", 5, frost_photos=photos))(KEYS) * 255
    matches = [
        np.abs(results - (0.75 * 255 * PHOTOS[32] + 0.45 * value).clip(0, 255)[None]).max(axis=(1, 2, 3)) < 1.01
        for value in (100, 200)
    ]
    assert (matches[0] ^ matches[1]).all() and 30 < matches[0].sum() < 70
    texture = corrupt(KEYS[0], np.zeros((32, 32, 3), np.uint8), "frost", 5) / 0.45
    assert 0.4 < texture.mean() < 0.8 and texture.std() > 0.08


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_any_size_and_grey(name):
    image = np.float32(PHOTOS[32][:13, :21, :1])
    result = np.asarray(corrupt(KEYS[0], image, name, 4))
    assert result.shape == image.shape and 0 <= result.min() <= result.max() <= 1
    for constants in ("small", "large"):
        for severity in range(1, 6):
            assert (
                jax.eval_shape(lambda c=constants, s=severity: corrupt(KEYS[0], image, name, s, constants=c)).shape
                == image.shape
            )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PHOTOS[32], "mist", 1), "name must be"),
        ((PHOTOS[32], "fog", 6), "1 to 5"),
        ((PHOTOS[32] * 255, "fog", 1), "255"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ValueError, match=message):
        corrupt(KEYS[0], *arguments)
