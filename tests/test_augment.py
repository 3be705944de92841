import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy import ndimage
from scipy.special import logit

import calib_jax as cj
from calib_jax import augment
from calib_jax._core.images import bilinear, cubic
from calib_jax.augment._views import homography, resample
from support import in_tiers

IMAGE = np.random.default_rng(0).random((20, 28, 3), np.float32)
KEYS = jax.random.split(jax.random.key(0), 1000)
NOTHING = {"flip_prob": 0, "rotation": 0, "zoom": 0, "warp": 0, "brightness": 0, "contrast": 0}
STILL = {"flip": False, "angle": 0.0, "zoom": 1.0, "window": jnp.zeros(2), "warp": jnp.zeros(2)}


def many(policy, image=IMAGE):
    return np.asarray(jax.jit(jax.vmap(policy, (0, None)))(KEYS, image))


POLICIES = ["CropAndFlip", "HeklerPolicy", "RahamanPolicy", "RandomResizedCrop", "SimCLRPolicy"]


@pytest.mark.parametrize("name", in_tiers(POLICIES, slow=POLICIES[:2]))
def test_policies_stay_in_range_and_agree_under_jit_and_vmap(name):
    policy = getattr(augment, name)()
    views = many(policy)
    assert views.shape[1:] == IMAGE.shape and views.min() >= 0 and views.max() <= 1
    assert not np.allclose(views[0], views[1])
    assert_allclose(policy(KEYS[3], IMAGE), views[3], atol=1e-4)


def test_warp_moves_the_corners_as_fastai_does():
    a, b, half = 0.15, -0.2, np.array([14, 10])
    corners = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]]) * half
    moved = np.array([[-1 - b, -1 - a], [-1 + b, 1 + a], [1 + b, -1 + a], [1 - b, 1 - a]]) * half
    ours = homography((20, 28), **STILL | {"warp": jnp.array([a, b])})
    assert_allclose(ours / ours[2, 2], cv2.getPerspectiveTransform(np.float32(moved), np.float32(corners)), atol=1e-5)


def test_rotation_and_zoom_match_scipy():
    turned = resample(jnp.asarray(IMAGE), homography((20, 28), **STILL | {"angle": np.deg2rad(10)}), "bilinear")
    assert_allclose(turned, ndimage.rotate(IMAGE, -10, reshape=False, order=1, mode="mirror"), atol=1e-5)
    corner = resample(
        jnp.asarray(IMAGE), homography((20, 28), **STILL | {"zoom": 2.0, "window": -jnp.ones(2)}), "bilinear"
    )
    assert_allclose(corner, ndimage.zoom(IMAGE, (2, 2, 1), order=1, mode="mirror", grid_mode=True)[:20, :28], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "magnitude", "share"),
    [("flip_prob", 0.5, 0.5), ("rotation", 10, 0.75), ("zoom", 0.1, 0.75), ("warp", 0.2, 1 - 0.25**2)],
)
@pytest.mark.release
def test_each_transform_has_its_probability(name, magnitude, share):
    changed = (many(augment.HeklerPolicy(**NOTHING | {name: magnitude})) != IMAGE).any(axis=(1, 2, 3))
    assert changed.mean() == approx(share, abs=0.05)


@pytest.mark.release
def test_lighting_ranges():
    brighter = many(augment.HeklerPolicy(**NOTHING | {"brightness": 0.1}), np.full((1, 1, 1), 0.5, np.float32))
    assert [brighter.min(), brighter.max(), (brighter == 0.5).mean()] == approx([0.4, 0.6, 0.25], abs=0.03)
    factors = logit(
        many(augment.HeklerPolicy(**NOTHING | {"contrast": 0.2}), np.full((1, 1, 1), 0.9, np.float32))
    ) / logit(0.9)
    assert [factors.min(), factors.max()] == approx([0.8, 1.25], abs=0.01)


def test_crops_are_windows_of_the_padded_image_and_cutout_has_its_size():
    padded = np.pad(IMAGE, ((1, 1), (1, 1), (0, 0)), "edge")
    windows = {
        padded[i : i + 20, j : j + 28][:, ::step].tobytes() for i in range(3) for j in range(3) for step in (1, -1)
    }
    assert {view.tobytes() for view in many(augment.CropAndFlip(pad=1))} == windows
    assert ((many(augment.RahamanPolicy()) == 0.5).all(axis=-1).sum(axis=(1, 2)) == 144).all()


def test_composition():
    policy = augment.compose(lambda _, x: x / 2, augment.sometimes(lambda _, x: x + 0.5, 0.2))
    views = many(policy, np.full((1, 1, 1), 0.5, np.float32))
    assert set(views.ravel()) == {0.25, 0.75} and (views == 0.75).mean() == approx(0.2, abs=0.04)
    with pytest.raises(ValueError, match="flip_prob"):
        augment.HeklerPolicy(flip_prob=50)


def test_mixup_blends_images_and_targets_alike_with_a_beta_share_for_each():
    identity = np.eye(1000, dtype=np.float32)
    images, targets = augment.mixup(KEYS[0], identity, identity, alpha=0.4)
    assert_allclose(images, targets)
    assert_allclose(targets.sum(axis=1), 1, atol=1e-6)
    assert np.diag(targets).var() == approx(1 / (4 * (2 * 0.4 + 1)), rel=0.1)
    assert_array_equal(augment.mixup(KEYS[0], identity, identity, alpha=0)[0], identity)


@pytest.mark.slow
def test_mixup_blends_every_part_alike_and_refuses_integers():
    identity = np.eye(4, dtype=np.float32)
    parts, targets = augment.mixup(KEYS[0], {"a": identity, "b": 2 * identity}, identity, alpha=1.0)
    assert_allclose([parts["a"], parts["b"] / 2], [targets] * 2)
    assert_allclose(augment.mixup(KEYS[0], np.full((4, 1, 1, 1), 51, np.uint8), identity, alpha=0)[0], 0.2)
    for dtype in (np.uint8, np.int32):
        with pytest.raises(TypeError, match="Token ids cannot be blended"):
            augment.mixup(KEYS[0], identity.astype(dtype), identity, alpha=1.0)


@pytest.mark.parametrize("size", [(7, 5), (2, 1), (1, 4)])
@pytest.mark.parametrize(("border", "mode"), [("mirror", "mirror"), ("reflect", "reflect"), ("edge", "nearest")])
def test_resampling_matches_scipy_far_outside_the_image(size, border, mode):
    rng = np.random.default_rng(0)
    image, positions = rng.random((*size, 1), np.float32), rng.integers(-160, 160, (2, 30, 30)) / 8
    expected = ndimage.map_coordinates(image[..., 0], positions, order=1, mode=mode)
    assert_allclose(bilinear(jnp.asarray(image), *jnp.asarray(positions), border)[..., 0], expected, atol=1e-5)


@pytest.mark.parametrize("name", in_tiers(POLICIES, quick=POLICIES[:1]))
def test_images_on_another_scale_are_refused(name):
    policy, key, image = getattr(cj.augment, name)(), jax.random.key(0), np.full((8, 8, 3), 200, np.float32)
    for wrong in (image, image.astype(np.int32), -image / 200):
        with pytest.raises(ValueError, match="Divide by 255"):
            policy(key, wrong)
    assert np.isnan(jax.jit(policy)(key, image)).all()


@pytest.mark.release
def test_the_strength_of_mixup_may_be_traced():
    def mixed(alpha):
        return cj.augment.mixup(jax.random.key(0), np.eye(4), np.eye(4), alpha=alpha)[1]

    assert_allclose(
        jax.jit(jax.vmap(mixed))(np.float32([0, 0.5])), [np.eye(4), jax.jit(lambda: mixed(0.5))()], atol=1e-6
    )


@pytest.mark.parametrize("size", [(20, 28), (2, 1)])
def test_the_spline_is_scipys(size):
    image, positions = (
        IMAGE[: size[0], : size[1]],
        np.random.default_rng(0).uniform(-30, 50, (2, 200)).astype(np.float32),
    )
    expected = [ndimage.map_coordinates(image[..., c], positions, order=3, mode="mirror") for c in range(3)]
    assert_allclose(jax.jit(cubic)(image, *positions), np.transpose(expected), atol=2e-5)


@pytest.mark.release
def test_views_keep_edges_sharp():
    image = ndimage.gaussian_filter(IMAGE, (0.7, 0.7, 0))

    def edge_energy(**options):
        views = many(augment.HeklerPolicy(**NOTHING | {"rotation": 10, "rotation_prob": 1} | options), image)
        return np.mean(np.diff(views, axis=2) ** 2) / np.mean(np.diff(image, axis=1) ** 2)

    assert edge_energy() > 0.85 and edge_energy(interpolation="bilinear") < 0.75


@pytest.mark.release
def test_resizing_comes_before_warping():
    enlarged = jax.image.resize(IMAGE, (40, 40, 3), "bilinear")
    assert_allclose(
        augment.HeklerPolicy(resize=40)(KEYS[0], IMAGE), augment.HeklerPolicy()(KEYS[0], enlarged), atol=1e-4
    )


def test_fixed_views_are_numpys():
    def seen(views, image):
        return {np.asarray(view(KEYS[0], image)).tobytes() for view in views}

    square = IMAGE[:, :20]
    turns = {np.rot90(image, k).tobytes() for k in range(4) for image in (square, square[::-1])}
    assert seen(augment.symmetries(), square) == turns - {square.tobytes()}
    assert seen(augment.flips(vertical=True), IMAGE) == {np.flip(IMAGE, axes).tobytes() for axes in (0, 1, (0, 1))}
    moves = [(2, 0, 0), (0, 3, 0), (-2, -3, 0), (-2, 3, 0)]
    assert seen(augment.shifts(0.1), IMAGE) == {
        ndimage.shift(IMAGE, by, order=0, mode="mirror").tobytes() for by in moves
    }
    with pytest.raises(ValueError, match="square"):
        seen(augment.symmetries(), IMAGE)


def test_the_authors_cutout_holds_the_mean_of_its_box():
    image = np.random.default_rng(0).random((8, 8, 3), np.float32)
    still = {"pad": 0, "flip_prob": 0.0, "channel_scale": 0.0, "channel_shift": 0.0}
    policy = augment.RahamanPolicy(cutout=3, gamma=(2.0, 2.0), cutout_fill="mean", **still)
    view = np.asarray(jax.jit(policy)(jax.random.key(0), image))
    box = (np.abs(view - image**2) > 1e-6).any(axis=-1)
    assert box.sum() == 9
    assert_allclose(view[box], np.tile(image[box].mean(axis=0) ** 2, (9, 1)), atol=1e-6)
