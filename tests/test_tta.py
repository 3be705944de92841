import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import calib_jax as cj
from support import compilations, import_nnx

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).random((11, 8, 8, 3), np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(3, 192, 4)).astype(np.float32)
# The default policy takes seconds to compile for each shape, and most tests do not depend on it.
view_logits = functools.partial(cj.tta.view_logits, augment=cj.augment.CropAndFlip(pad=1))


def apply(weights, images):
    return images.reshape(len(images), -1) @ weights


def predict(images):
    return apply(WEIGHTS[0], images)


@pytest.mark.slow
def test_views_follow_the_documented_keys():
    logits = cj.tta.view_logits(KEY, predict, IMAGES)
    view = cj.augment.HeklerPolicy()(jax.random.fold_in(jax.random.fold_in(KEY, 7), 3), IMAGES[7])
    assert logits.shape == (5, 11, 4)
    assert_allclose(logits[0], predict(IMAGES), atol=1e-4)
    assert_allclose(logits[3, 7], predict(view[None])[0], atol=1e-4)


@pytest.mark.slow
def test_batches_parts_and_transformations_change_nothing():
    expected = view_logits(KEY, predict, IMAGES)
    for batch_size in (1, 4):
        assert_allclose(view_logits(KEY, predict, IMAGES, batch_size=batch_size), expected, atol=1e-4)
    assert_allclose(view_logits(KEY, predict, IMAGES[7:], first_index=7), expected[:, 7:], atol=1e-4)
    assert_allclose(jax.jit(lambda x: view_logits(KEY, predict, x, batch_size=4))(IMAGES), expected, atol=1e-4)
    per_member = jax.jit(jax.vmap(lambda w: view_logits(KEY, lambda x: apply(w, x), IMAGES, batch_size=4)))(WEIGHTS)
    assert_allclose(per_member[0], expected, atol=1e-4)
    for strategy in ("loop", "vmap"):
        ensemble = cj.parallel.ensemble_predictor(apply, WEIGHTS, strategy=strategy)
        assert_allclose(view_logits(KEY, ensemble, IMAGES, batch_size=4), per_member.swapaxes(0, 1), atol=1e-4)


@pytest.mark.slow
def test_zero_magnitude_equals_the_plain_model():
    still = cj.augment.HeklerPolicy(flip_prob=0, rotation=0, zoom=0, warp=0, brightness=0, contrast=0)
    logits = view_logits(KEY, predict, IMAGES, augment=still)
    assert_array_equal(logits, np.stack([logits[0]] * 5))


@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox", "numpy"])
def test_a_model_is_a_function(framework):
    dense = {
        "linen": lambda: nn.Dense(4).bind(nn.Dense(4).init(KEY, jnp.ones((1, 192)))),
        "nnx": lambda: import_nnx().Linear(192, 4, rngs=import_nnx().Rngs(0)),
        "equinox": lambda: jax.vmap(eqx.nn.Linear(192, 4, key=KEY)),
        "numpy": lambda: lambda x: np.dot(np.asarray(x), WEIGHTS[0]),
    }[framework]()
    logits = view_logits(KEY, lambda images: dense(images.reshape(len(images), -1)), IMAGES, batch_size=4)
    assert_allclose(logits[0], dense(IMAGES.reshape(11, -1)), atol=1e-4)
    assert not np.allclose(logits[1], logits[0])


def test_bytes_are_scaled_and_mistakes_are_named():
    as_bytes = (IMAGES * 255).astype(np.uint8)
    assert_allclose(view_logits(KEY, predict, as_bytes)[0], predict(as_bytes / 255), atol=1e-4)
    with pytest.raises(ValueError, match="Divide by 255"):
        view_logits(KEY, predict, IMAGES * 255)
    assert np.isnan(jax.jit(lambda x: view_logits(KEY, predict, x, num_augmentations=0))(IMAGES * 255)).all()
    with pytest.raises(ValueError, match="Grey images"):
        view_logits(KEY, predict, IMAGES[..., 0])
    with pytest.raises(ValueError, match="predict must return"):
        view_logits(KEY, lambda x: predict(x)[:, 0], IMAGES)


def test_an_augmentation_or_a_model_that_reads_a_variable_is_read_anew():
    factor = 0.5

    def dim(_, image):
        return factor * image

    def scaled(weights, images):
        return factor * apply(weights, images)

    def results():
        views = view_logits(KEY, predict, IMAGES, num_augmentations=1, augment=cj.augment.compose(dim))
        return views[1], cj.parallel.ensemble_predictor(scaled, WEIGHTS)(IMAGES)[0]

    assert_allclose(results(), [0.5 * predict(IMAGES)] * 2, atol=1e-4)
    with compilations() as compiled:
        results()
    factor = 0.25
    assert_allclose(results(), [0.25 * predict(IMAGES)] * 2, atol=1e-4)
    assert compiled == []


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.slow
def test_any_mesh_spreads_the_batches(kind):
    mesh, expected = jax.make_mesh((4,), ("d",), (kind,)), view_logits(KEY, predict, IMAGES[:8], num_augmentations=1)
    images = jax.device_put(IMAGES[:8], jax.NamedSharding(mesh, jax.P("d")))
    weights = jax.device_put(WEIGHTS[0], jax.NamedSharding(mesh, jax.P()))

    def logits(images):
        return view_logits(KEY, lambda x: apply(weights, x), images, num_augmentations=1, batch_size=3, mesh=mesh)

    assert_allclose([logits(IMAGES[:8]), logits(images), jax.jit(logits)(images)], [expected] * 3, atol=1e-4)


def test_channels_first_is_refused_only_where_images_are_warped():
    images = np.zeros((5, 3, 12, 20), np.float32)
    with pytest.raises(ValueError, match=r"transpose\(0, 2, 3, 1\)"):
        view_logits(KEY, lambda x: x.mean(axis=(2, 3)), images)
    assert view_logits(KEY, lambda x: x.mean(axis=(2, 3)), images, num_augmentations=0).shape == (1, 5, 3)


@pytest.mark.parametrize("batch_size", [3, 8])
@pytest.mark.parametrize("segment", [lambda x: x, lambda x: x[..., 0], lambda x: jnp.stack([x, x])])
def test_a_logit_for_each_pixel_is_refused_unless_dense(segment, batch_size):
    with pytest.raises(ValueError, match="dense=True"):
        view_logits(KEY, segment, IMAGES, batch_size=batch_size)


def test_as_many_members_as_images_in_a_batch():
    ensemble = cj.parallel.ensemble_predictor(apply, WEIGHTS)
    assert_allclose(view_logits(KEY, ensemble, IMAGES, batch_size=3)[0, 0], predict(IMAGES), atol=1e-4)


@pytest.mark.parametrize(
    ("segment", "views"),
    [
        (lambda x: x, cj.augment.symmetries()[3:6] + cj.augment.flips_and_shifts()[1::2]),
        (lambda x: jnp.stack([x.reshape(-1, 4, 2, 4, 2, 3).mean(axis=(2, 4))] * 3), cj.augment.symmetries()[4:5]),
    ],
    ids=["each pixel", "members at half the resolution"],
)
def test_dense_views_of_a_local_model_come_back_unchanged(segment, views):
    logits = view_logits(KEY, segment, IMAGES, views=views, dense=True, batch_size=8)
    assert_allclose(logits, np.stack([segment(IMAGES)] * (1 + len(views))), atol=1e-6)


@pytest.mark.parametrize("classes", [3, 8], ids=["told by the shape", "as many classes as columns"])
def test_dense_logits_with_their_classes_first_are_refused(classes):
    def segment(images):
        return np.einsum("bhwi,ic->bchw", images, np.random.default_rng(0).normal(size=(3, classes)))

    options = {"views": cj.augment.symmetries()[4:5], "dense": True, "batch_size": 8}
    with pytest.raises(ValueError, match=r"classes first. Return jnp.moveaxis\(logits, -3, -1\)"):
        view_logits(KEY, segment, IMAGES, **options)
    logits = view_logits(KEY, lambda x: jnp.moveaxis(segment(x), -3, -1), IMAGES, **options)
    assert_allclose(logits[1], logits[0], atol=1e-5)


@pytest.mark.release
def test_dense_warps_are_undone():
    ramps = np.float32(np.stack(np.mgrid[:24, :32], axis=-1) / 32)[None].repeat(3, axis=0)
    policy = cj.augment.HeklerPolicy(brightness=0, contrast=0)
    augment = cj.augment.compose(policy, cj.augment.sometimes(cj.augment.FixedView(upside_down=True), 0.5))
    # The model adds what it sees in the middle, which shows that the views differ and are used.
    logits = jax.jit(
        lambda x: view_logits(
            KEY, lambda x: jnp.concatenate([x, 0 * x + x[:, 6:7, 6:7]], -1), x, augment=augment, dense=True
        )
    )(ramps)
    assert np.abs(logits[..., :2] - ramps[None]).max() < 0.03 and np.abs(logits[..., :2] - ramps[None]).mean() < 1e-3
    assert np.abs(logits[1:, :, 12, 16, 2:] - logits[:1, :, 12, 16, 2:]).max() > 0.3
    with pytest.raises(TypeError, match="where each pixel went"):
        view_logits(KEY, lambda x: x, ramps, augment=lambda _, image: image[::-1], dense=True)
