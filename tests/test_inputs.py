"""A pipeline takes any inputs, and PyTorch as it is used."""

import collections
import types
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import calib_jax as cj
from support import succeeds, synthetic

LOGITS, LABELS = synthetic()
fit = partial(cj.fit_pipeline, fit=cj.calibrators.fit_temperature, batch_size=50)
Pair = collections.namedtuple("Pair", "left right")
KINDS = {
    "array": (LOGITS, lambda x: x),
    "three axes": (LOGITS[:, None], lambda x: x[:, 0].tolist()),
    "frame": (pd.DataFrame(LOGITS, index=np.arange(120)[::-1]).assign(note="a"), lambda x: x.drop(columns="note")),
    "texts": ([" ".join(map(str, row)) for row in LOGITS], lambda x: np.float32([text.split() for text in x])),
    "ragged": ([[i] * (1 + i % 3) for i in range(120)], lambda x: LOGITS[[row[0] for row in x]]),
    "sparse": (sparse.coo_matrix(LOGITS), lambda x: x.toarray()),
    "pytree": (
        collections.UserDict(a=Pair(LOGITS[:, :1], LOGITS[:, 1:]), b=["text"] * 120),
        lambda x: {"logits": np.hstack(x["a"])},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_rows_go_to_the_model_in_batches_and_without_views(kind):
    (inputs, function), sizes = KINDS[kind], []

    def predict(batch):
        output = function(batch)
        sizes.append(len(output["logits"] if isinstance(output, dict) else output))
        return output

    pipeline = fit(predict, inputs, LABELS)
    assert sizes[-3:] == [50, 50, 20] and max(sizes) == 50 and pipeline.views == ()
    assert_allclose(pipeline(predict, inputs), cj.calibrators.fit_temperature(LOGITS, LABELS)(LOGITS), atol=1e-5)


def test_an_array_of_four_axes_can_be_said_to_be_no_images(tmp_path):
    inputs, predict = LOGITS[:, None, None], lambda x: x[:, 0, 0]
    with pytest.raises(ValueError, match=r"views=\(\)"):
        fit(predict, inputs, LABELS)
    cj.save(tmp_path / "a.npz", fit(predict, inputs, LABELS, views=()))
    assert_allclose(cj.load(tmp_path / "a.npz")(predict, inputs), fit(None, LOGITS, LABELS)(None, LOGITS), atol=1e-5)


@pytest.mark.slow
def test_rows_under_jit_and_exported():
    pipeline = fit(lambda x: x, LOGITS, LABELS)
    traced = jax.jit(lambda pipeline, rows: pipeline(lambda x: x["z"], rows))(pipeline, {"z": LOGITS})
    assert_allclose([traced, pipeline.export(lambda x: x, (4,)).call(LOGITS)], [pipeline(None, LOGITS)] * 2, atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"a": LOGITS, "b": LOGITS[:5]}, {}, r"unequal lengths: inputs\['a'\] has 120, inputs\['b'\] has 5. Pass"),
        (LOGITS[:5], {}, r"labels must have shape \[5\]"),
        (LOGITS, {"views": cj.augment.flips()}, r"Views are for images.*Pass views=\(\)"),
        (["a"] * 120, {"views": cj.augment.flips()}, "are a list"),
        ("one text", {}, "Pass an array"),
        ([], {}, "must not be empty"),
        (iter(()), {}, "gave no batch"),
        (LOGITS, {"labels": None}, "Pass labels"),
        (iter([(LOGITS, LABELS, LABELS)]), {}, "not clear which holds the labels"),
        (LOGITS[:, 0], {}, "from_binary_logits"),
    ],
)
def test_mistakes_say_what_to_pass(inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(lambda x: np.zeros((len(x), 4)) if isinstance(x, list) else x, inputs, **{"labels": LABELS} | options)


RNG = np.random.default_rng(0)
CLASSES = RNG.integers(3, size=240)
IMAGES = np.float32(0.8 * RNG.random((240, 8, 8, 3)) + 0.2 * np.eye(3)[CLASSES][:, None, None])


def on_images(images):
    return 8 * np.asarray(images)[:, 1:7:3, 1:4:2].sum(axis=(1, 2))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def module(torch):
    class Network(torch.nn.Module):
        """`on_images`, for normalised tensors with their channels first. It is that in eval mode only."""

        def __init__(self):
            super().__init__()
            self.norm, self.drop, self.frozen = (
                torch.nn.BatchNorm2d(3, eps=1e-12),
                torch.nn.Dropout(),
                torch.nn.Dropout(),
            )
            self.frozen.eval()

        def forward(self, x):
            assert torch.is_inference_mode_enabled() and x.shape[1] == 3
            x = self.drop(self.norm(x.mul_(0.2).add_(0.5)))
            return types.SimpleNamespace(logits=8 * x[:, :, 1:7:3, 1:4:2].sum(dim=(2, 3)))

    return Network()


@pytest.fixture
def tensor(torch):
    return (torch.from_numpy(IMAGES).permute(0, 3, 1, 2) - 0.5) / 0.2


@pytest.mark.slow
def test_a_module_gives_what_its_function_gives_and_is_left_as_found(torch, module, tensor):
    reference = fit(on_images, IMAGES, CLASSES)
    expected, before = reference(on_images, IMAGES), tensor.clone()
    dataset = torch.utils.data.TensorDataset(tensor, torch.from_numpy(CLASSES))
    shuffled = torch.utils.data.DataLoader(dataset, batch_size=50, shuffle=True, drop_last=True)
    for arguments in ((tensor, torch.from_numpy(CLASSES)), (shuffled,), (tensor.numpy(), CLASSES)):
        pipeline = fit(module, *arguments)
        assert pipeline.view_weights == reference.view_weights and pipeline.num_passes == 5
        assert_allclose(pipeline(module, arguments[0]), expected, atol=1e-3)
    for labels, from_loader in ((None, None), (CLASSES, True)):
        ours = pipeline.adapt(module, shuffled, labels=from_loader)
        assert_allclose(
            ours.adaptation.bias, reference.adapt(on_images, IMAGES, labels=labels).adaptation.bias, atol=1e-2
        )
    with pytest.raises(AssertionError):
        pipeline(module, tensor[:, :2])
    assert (module.training, module.drop.training, module.frozen.training) == (True, True, False)
    assert module.norm.num_batches_tracked == 0 and torch.equal(tensor, before)


@pytest.mark.release
def test_random_views_of_normalised_tensors_keep_their_scale(module, tensor):
    warps = cj.augment.HeklerPolicy(brightness_prob=0, contrast_prob=0)
    ours, reference = fit(module, tensor, CLASSES, views=warps), fit(on_images, IMAGES, CLASSES, views=warps)
    assert (
        ours.num_passes > 1
        and np.abs(np.exp(ours(module, tensor)) - np.exp(reference(on_images, IMAGES))).mean() < 0.01
    )


def rows_of(torch):
    return torch.utils.data.TensorDataset(torch.from_numpy(LOGITS), torch.from_numpy(LABELS))


@pytest.mark.slow
def test_a_loader_keeps_its_class_and_no_sampler_scrambles_its_rows(torch):
    data, pipeline = torch.utils.data, fit(None, LOGITS, LABELS)
    order = np.random.default_rng(0).permutation(120).tolist()

    class Doubling(data.DataLoader):
        def __iter__(self):
            return ((2 * x, y) for x, y in super().__iter__())

    for options in (
        {"batch_size": 50, "shuffle": True, "drop_last": True},
        {"batch_size": 50, "drop_last": True},
        {"batch_size": 50, "sampler": data.SubsetRandomSampler(order)},
        {"batch_sampler": [order[:50], order[50:100], order[100:]]},
        {"batch_size": None, "sampler": data.BatchSampler(data.RandomSampler(order), 50, True)},
    ):
        loader = Doubling(rows_of(torch), **options)
        before = dict(vars(loader))
        assert_allclose(pipeline(lambda x: x / 2, loader), pipeline(None, LOGITS), atol=1e-5)
        assert vars(loader) == before
    part = data.DataLoader(rows_of(torch), 50, sampler=data.SubsetRandomSampler(range(50, 100)))
    assert_allclose(pipeline(lambda x: x, part), pipeline(None, LOGITS)[50:100], atol=1e-5)


@pytest.mark.slow
def test_a_sampler_that_repeats_or_picks_cases_stops(torch):
    data, balancing = torch.utils.data, 1 / np.bincount(LABELS)[LABELS]
    for sampler in (
        data.WeightedRandomSampler(balancing, 120),
        data.WeightedRandomSampler(balancing, 60, replacement=False),
        data.RandomSampler(range(120), replacement=True),
        [*range(120), 3],
    ):
        loader = data.DataLoader(rows_of(torch), 50, sampler=sampler)
        with pytest.raises(ValueError, match=r"repeats cases.*DataLoader\(loader.dataset"):
            fit(lambda x: x, loader)
    advised = fit(lambda x: x, data.DataLoader(loader.dataset, batch_size=64))
    assert_allclose(advised.calibrator.temperature, fit(None, LOGITS, LABELS).calibrator.temperature, 1e-5)


@pytest.mark.slow
def test_rows_in_an_unknown_order_take_no_separate_labels(torch):
    data = torch.utils.data
    part = data.DataLoader(rows_of(torch), 50, sampler=data.SubsetRandomSampler(range(119, 0, -1)))
    assert fit(lambda x: x, part).num_images == 119
    for options in ({"labels": LABELS[1:]}, {"groups": np.arange(119)}):
        with pytest.raises(ValueError, match="order of its own"):
            fit(lambda x: x, part, **options)

    class Wrapping(data.DataLoader):
        def __iter__(self):
            return iter(data.DataLoader(self.dataset, 50, shuffle=True))

    with pytest.raises(ValueError, match="cannot be put in the order"):
        fit(lambda x: x, Wrapping(rows_of(torch), 50, shuffle=True), LABELS)


@pytest.mark.slow
def test_half_precision_and_several_inputs(torch):
    class Sum(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones((), dtype=torch.bfloat16))

        def forward(self, first, second):
            assert first.dtype == torch.bfloat16
            return self.scale * first + second

    half, labels = torch.from_numpy(LOGITS).bfloat16(), torch.from_numpy(LABELS)
    expected = fit(None, half, labels)(None, half.float().numpy())
    rows = [{"first": row, "second": 0 * row, "labels": label} for row, label in zip(half, labels, strict=True)]
    for arguments in (
        ({"second": 0 * LOGITS, "first": LOGITS}, LABELS),
        (torch.utils.data.DataLoader(rows, 50),),
        (torch.utils.data.DataLoader(torch.utils.data.TensorDataset(half, 0 * half, labels), 50),),
    ):
        assert_allclose(fit(Sum(), *arguments)(Sum(), arguments[0]), expected, atol=1e-5)


@pytest.mark.slow
def test_a_function_may_return_a_tensor(torch):
    def predict(images):
        return torch.tensor(on_images(images), requires_grad=True).bfloat16()

    assert np.exp(fit(predict, IMAGES, CLASSES)(predict, IMAGES)).argmax(axis=1).tolist().count(0) > 50


@pytest.mark.slow
def test_the_library_does_not_import_torch():
    script = "import sys, calib_jax as cj; cj.fit_pipeline(lambda x: x, [[2.0, 0.0]] * 9, [0, 0, 1] * 3, method='none')"
    assert succeeds("-c", f"{script}; print('torch' in sys.modules)").strip() == "False"
