"""Matching features, on one small network that is written in NumPy and in each framework."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import calib_jax as cj
from support import ROOT, allows, import_nnx

pytestmark = pytest.mark.slow

DEPTH, WIDTH, CLASSES = 8, 6, 3
COLOURS = np.float32([[0.62, 0.45, 0.45], [0.45, 0.62, 0.45], [0.45, 0.45, 0.62]])


def drawn(seed, count=300, shares=None):
    rng = np.random.default_rng(seed)
    labels = rng.choice(CLASSES, count, p=shares)
    noise = 0.06 * rng.normal(size=(count, 1, 1, 3)) + 0.03 * rng.normal(size=(count, 4, 4, 3))
    return np.float32(COLOURS[labels][:, None, None] + noise), labels


def faded(images):
    return np.float32([0.5, 0.3, 0.4]) * images + np.float32([0.4, 0.2, 0.3])


def forward(layers, images):
    """The features, and what each BatchNorm gives."""
    x, normalised = np.float64(images), []
    for kernel, mean, variance in layers:
        normalised.append((x @ kernel - mean) / np.sqrt(variance + 1e-12))
        x = np.maximum(normalised[-1], 0.5 * normalised[-1])
    return x.mean(axis=(1, 2)), normalised


@functools.cache
def weights(seed=0):
    """Its running statistics are a little off, as after real training."""
    rng, (images, labels), layers = np.random.default_rng(seed), drawn(100), []
    for depth in range(DEPTH):
        kernel = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0][: WIDTH if depth else 3]
        x = forward([*layers, (kernel, 0, 1)], images)[1][-1].reshape(-1, WIDTH)
        layers.append(tuple(map(np.float32, (kernel, x.mean(0) + 0.1 * x.std(0), 1.2 * x.var(0)))))
    features = np.column_stack([forward(layers, images)[0], np.ones(len(labels))])
    return layers, np.float32(np.linalg.lstsq(features, 6 * np.eye(CLASSES)[labels])[0])


def logits_of(images, seed=0):
    layers, head = weights(seed)
    return forward(layers, images)[0] @ head[:-1] + head[-1]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.leaky_relu(nn.BatchNorm(not train, epsilon=1e-12, name="norm")(nn.Dense(WIDTH, False)(x)), 0.5)


class Linen(nn.Module):
    names: list = dataclasses.field(default_factory=lambda: list("hgfedcba"))  # unhashable, and not in sorted order

    @nn.compact
    def __call__(self, x, train):
        for name in self.names:
            x = nn.remat(Block, static_argnums=(2,))(name=name)(x, train)
        return nn.Dense(CLASSES, name="head")(x.mean(axis=(1, 2)))


def in_linen(seed=0):
    (layers, head), model = weights(seed), Linen()
    norm = {"scale": np.ones(WIDTH, np.float32), "bias": np.zeros(WIDTH, np.float32)}
    named = dict(zip(model.names, layers, strict=True))
    return model, {
        "params": {name: {"Dense_0": {"kernel": x[0]}, "norm": norm} for name, x in named.items()}
        | {"head": {"kernel": head[:-1], "bias": head[-1]}},
        "batch_stats": {name: {"norm": {"mean": x[1], "var": x[2]}} for name, x in named.items()},
    }


@functools.cache
def in_nnx(seed=0):
    nnx = import_nnx()
    (layers, head), rngs, steps = weights(seed), nnx.Rngs(0), []
    for kernel, mean, variance in layers:
        dense, norm = nnx.Linear(*kernel.shape, rngs=rngs), nnx.BatchNorm(WIDTH, epsilon=1e-12, rngs=rngs)
        dense.kernel[...], norm.mean[...], norm.var[...] = map(jnp.asarray, (kernel, mean, variance))
        steps += [dense, norm, nnx.Dropout(0.5, rngs=rngs), leaky]
    last = nnx.Linear(WIDTH, CLASSES, rngs=rngs)
    last.kernel[...], last.bias[...] = jnp.asarray(head[:-1]), jnp.asarray(head[-1])
    return nnx.Sequential(*steps, over_pixels, last), None


def leaky(x):
    return nn.leaky_relu(x, 0.5)


def over_pixels(x):
    return x.mean(axis=(1, 2))


def in_torch(seed=0):
    torch = pytest.importorskip("torch")
    (layers, head), steps = weights(seed), []
    for kernel, mean, variance in layers:
        dense, norm = torch.nn.Conv2d(*kernel.shape, 1, bias=False), torch.nn.BatchNorm2d(WIDTH, eps=1e-12)
        dense.weight.data = torch.tensor(kernel.T[..., None, None].copy())
        norm.running_mean, norm.running_var = torch.tensor(mean), torch.tensor(variance)
        steps += [dense, norm, torch.nn.Dropout(), torch.nn.LeakyReLU(0.5, inplace=True)]
    last = torch.nn.Linear(WIDTH, CLASSES)
    last.weight.data, last.bias.data = torch.tensor(head[:-1].T.copy()), torch.tensor(head[-1])
    return torch.nn.Sequential(*steps, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), last), None


def as_tensor(images):
    return pytest.importorskip("torch").tensor(images).permute(0, 3, 1, 2)


HOME, LABELS = drawn(0)
SHARES = np.bincount(LABELS) / len(LABELS)
FRAMEWORKS = [
    pytest.param(in_linen, np.asarray, id="linen"),
    pytest.param(in_nnx, np.asarray, id="nnx"),
    pytest.param(in_torch, as_tensor, id="torch"),
]


@pytest.fixture(scope="module")
def features():
    return cj.shift.fit_feature_reference(*in_linen(), HOME, LABELS)


@pytest.fixture(scope="module")
def match(features):
    return functools.partial(features.match, *in_linen())


def nll(logits, labels):
    return -log_softmax(np.asarray(logits), axis=1)[np.arange(len(labels)), labels].mean()


def in_one_pass(matched, images):
    if matched.variables is not None:
        return matched.model.apply(matched.variables, images, train=False)
    return np.array(matched.model(images).tolist())


def after_exposure(seed=0):
    """Once the first layer is matched, the change is undone. That holds for two of the three networks."""
    return (logits_of(0.4 * HOME + 0.5, seed) + 2 * logits_of(HOME, seed)) / 3


@pytest.mark.parametrize(("build", "prepared"), FRAMEWORKS)
def test_a_change_of_exposure_is_undone_exactly_in_a_copy(build, prepared):
    network, site = build(), prepared(0.4 * HOME + 0.5)
    features = cj.shift.fit_feature_reference(*network, prepared(HOME), LABELS)
    predict = features.match(*network, site, shares=SHARES)
    assert predict.shifted and "were matched" in str(predict)
    assert_allclose(in_one_pass(predict, site), logits_of(HOME), atol=2e-3)
    assert_allclose(np.asarray(predict(site)), after_exposure(), atol=2e-3)
    assert_allclose(np.asarray(features.match(*network, site)(site)), after_exposure(), atol=0.2)
    unchanged = features.match(*network, prepared(HOME))
    assert not unchanged.shifted and "unchanged" in str(unchanged)
    assert_allclose(np.asarray(unchanged(site)), logits_of(0.4 * HOME + 0.5), atol=2e-3)
    pipeline = cj.fit_pipeline(unchanged, prepared(HOME), LABELS, views=(), fit=cj.calibrators.fit_temperature)
    found = pipeline(predict, site, check_drift=False)
    assert_allclose(found, pipeline(None, after_exposure(), check_drift=False), atol=5e-3)


@pytest.mark.parametrize(("build", "prepared"), FRAMEWORKS)
def test_a_list_of_members_is_matched_one_by_one(build, prepared):
    models, variables = zip(build(0), build(1), strict=True)
    network, site = (list(models), variables[0] and list(variables)), prepared(0.4 * HOME + 0.5)
    predict = cj.shift.fit_feature_reference(*network, prepared(HOME), LABELS).match(*network, site, shares=SHARES)
    assert_allclose(np.asarray(predict(site)), [after_exposure(0), after_exposure(1)], atol=5e-3)
    assert len(predict.model) == 2


def test_stacked_members_come_back_stacked():
    model, stacked = Linen(), jax.tree.map(lambda *x: np.stack(x), in_linen(0)[1], in_linen(1)[1])
    features, site = cj.shift.fit_feature_reference(model, stacked, HOME, LABELS), 0.4 * HOME + 0.5
    predict = features.match(model, stacked, site, shares=SHARES)
    assert jax.tree.map(np.shape, predict.variables) == jax.tree.map(np.shape, stacked)
    assert_allclose(predict(site), [after_exposure(0), after_exposure(1)], atol=5e-3)
    with pytest.raises(ValueError, match="fitted on 2 members, got 1"):
        features.match(*in_linen(), site)
    with pytest.raises(ValueError, match="another network"):
        features.match(model, jax.tree.map(lambda x: x[::-1], stacked), site)


def test_the_layers_give_what_they_gave_at_home_at_the_sites_shares(match):
    site = faded(drawn(1, shares=[1, 0, 0])[0]) ** 2
    stats = match(site, shares=[1, 0, 0]).variables["batch_stats"]
    before = weights()[0]
    after = [
        (x[0], *map(np.asarray, (stats[n]["norm"]["mean"], stats[n]["norm"]["var"])))
        for n, x in zip(Linen().names, before, strict=True)
    ]
    at_site, at_home = forward(after, site)[1], forward(before, HOME[LABELS == 0])[1]
    for moment in (np.mean, np.var):
        assert_allclose(moment(at_site, axis=(1, 2, 3)), moment(at_home, axis=(1, 2, 3)), atol=2e-3)


def test_class_shares_alone_are_no_shift(match):
    mixes = [None, [0.8, 0.1, 0.1], [0, 1, 0], [0, 0.02, 0.98]]
    fired = [
        match(drawn(seed, count, shares)[0]).shifted for seed in range(1, 6) for count in (64, 640) for shares in mixes
    ]
    assert np.mean(fired) <= 0.05


@pytest.mark.parametrize(("shares", "left"), [([1 / 3] * 3, 0.1), ([0.6, 0.3, 0.1], 0.5)])
def test_a_match_wins_back_most_of_the_loss(match, shares, left):
    """A class is a colour here, so a tint and other shares are hard to tell apart. Stating the shares settles it."""
    images, labels = drawn(2, 320, shares)
    site, clean = faded(images), nll(logits_of(images), labels)
    lost = nll(logits_of(site), labels) - clean
    assert nll(match(site)(site), labels) - clean < left * lost
    assert nll(match(site, shares=shares)(site), labels) - clean < 0.1 * lost


class Lazy:
    """Images that are read on demand, as from a folder."""

    def __init__(self, images):
        self.images, self.shape, self.dtype, self.largest = images, images.shape, images.dtype, 0

    def __getitem__(self, rows):
        self.largest = max(self.largest, len(self.images[rows]))
        return self.images[rows]


def test_batches_order_and_bytes_change_nothing(match):
    site = np.uint8(255 * faded(HOME))
    expected, by_class = match(np.float32(site / 255))(site), np.argsort(LABELS)
    home, lazy = Lazy(HOME), Lazy(site[by_class])
    streamed = cj.shift.fit_feature_reference(*in_linen(), home, LABELS)
    assert_allclose(streamed.match(*in_linen(), lazy)(site), expected, atol=2e-3)
    assert home.largest == lazy.largest == 64
    pairs = ((HOME[rows], LABELS[rows]) for rows in np.split(by_class, [64, 70, 130, 190, 250]))
    streamed = cj.shift.fit_feature_reference(*in_linen(), pairs)
    assert_allclose(streamed.match(*in_linen(), iter(np.split(site, range(64, 300, 64))))(site), expected, atol=2e-3)


def test_a_shuffled_loader_a_single_logit_and_half_precision():
    torch, (module, _) = pytest.importorskip("torch"), in_torch()
    module.append(torch.nn.Linear(CLASSES, 1, bias=False))[-1].weight.data = torch.tensor([[-1.0, 1, 0]])
    images, labels = drawn(3, shares=[0.5, 0.5, 0])
    pairs = torch.utils.data.TensorDataset(as_tensor(images), torch.tensor(labels))
    loader = torch.utils.data.DataLoader(pairs, 32, shuffle=True)
    features = cj.shift.fit_feature_reference(module, None, loader)
    assert_allclose(cj.shift.fit_feature_reference(module, None, loader, labels).mean_probs, features.mean_probs)
    assert module.training and np.trace(features.mean_probs) > 1.7
    site = as_tensor(faded(images))
    predict = features.match(module.bfloat16(), None, site)
    assert predict(site).shape == (300, 1) and predict(site).dtype == torch.float32
    assert np.mean((in_one_pass(predict, site.bfloat16())[:, 0] > 0) == labels) > 0.9


def test_it_is_saved_whole_and_does_not_grow_with_the_images(features, match, tmp_path):
    cj.save(tmp_path / "features.npz", features)
    site = faded(HOME)
    for path in (tmp_path / "features.npz", ROOT / "tests/samples/fitted_v3/feature_reference.npz"):
        assert_allclose(cj.load(path).match(*in_linen(), site)(site), match(site)(site), atol=2e-3)
    fewer = cj.shift.fit_feature_reference(*in_linen(), HOME[:64], LABELS[:64])
    assert [x.shape for x in jax.tree.leaves(fewer)] == [x.shape for x in jax.tree.leaves(features)]


def test_a_class_that_home_lacks_is_never_estimated():
    features = cj.shift.fit_feature_reference(*in_linen(), HOME[LABELS < 2], LABELS[LABELS < 2])
    predict = features.match(*in_linen(), faded(HOME[LABELS < 2]))
    assert predict.shares[2] == 0 and np.mean(predict(faded(HOME)).argmax(1) == LABELS) > 0.85


@allows("are in their set")
def test_a_decision_does_not_carry_over(match, tmp_path):
    model, variables = in_linen()
    at_home, decision = (
        functools.partial(model.apply, variables, train=False),
        functools.partial(cj.conformal.fit, alpha=0.2),
    )
    pipeline = cj.fit_pipeline(at_home, *drawn(4, 400), views=(), fit=cj.calibrators.fit_temperature, decision=decision)
    images, labels = drawn(5)
    predict, few = match(faded(images)), faded(images[:8])
    for other in (predict, predict.model.bind(predict.variables)):
        with pytest.raises(ValueError, match="another network"):
            pipeline(other, few)
    cj.save(tmp_path / "site.npz", pipeline.with_decision(decision, predict, faded(images), labels))
    at_site = cj.load(tmp_path / "site.npz")
    at_site(match(faded(images)), few)
    for other in (at_home, match(0.5 * images)):
        with pytest.raises(ValueError, match="another network"):
            at_site(other, few)


def test_few_images_get_a_warning(match):
    with pytest.warns(cj.CalibrationWarning, match="10 images are too few"):
        match(HOME[:10])


def test_bad_input_is_named(features, match):
    fit, spoilt = functools.partial(cj.shift.fit_feature_reference, *in_linen()), HOME.copy()
    spoilt[70, 0, 0, 0] = np.nan
    dense = nn.Dense(3)
    flat = HOME[:, 0, 0]
    for error, message, call in [
        (
            ValueError,
            "no BatchNorm",
            lambda: cj.shift.fit_feature_reference(dense, dense.init(jax.random.key(0), flat), flat, LABELS),
        ),
        (TypeError, "Linen, NNX or PyTorch", lambda: cj.shift.fit_feature_reference(logits_of, None, HOME, LABELS)),
        (TypeError, "all of its variables", lambda: features.match(Linen(), None, HOME)),
        (ValueError, "another network", lambda: features.match(*in_linen(1), HOME)),
        (ValueError, "Image 70 gives NaN", lambda: match(spoilt)),
        (ValueError, "Image 70 gives NaN", lambda: fit(spoilt, LABELS)),
        (ValueError, "row 299 is 3", lambda: fit(HOME, np.append(LABELS[:-1], 3))),
        (ValueError, r"shape \[300\]", lambda: fit(HOME, LABELS[1:])),
        (ValueError, r"shape \[64\]", lambda: fit(iter([HOME[:64]]), LABELS)),
        (TypeError, "Pass labels", lambda: fit(HOME)),
        (ValueError, "sum to 1", lambda: match(HOME, shares=[50, 30, 20])),
        (ValueError, "must not be empty", lambda: match(HOME[:0])),
        (ValueError, "gave no batch", lambda: match(iter([]))),
    ]:
        with pytest.raises(error, match=message):
            call()
