import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import calib_jax as cj
from calib_jax.models._layers import Conv
from support import in_tiers

PUBLISHED_PARAMETERS = {  # from torchvision's model table
    "resnet18": 11_689_512,
    "resnet34": 21_797_672,
    "resnet50": 25_557_032,
    "resnet101": 44_549_160,
    "resnet152": 60_192_808,
    "densenet121": 7_978_856,
    "densenet169": 14_149_480,
    "vgg16": 138_357_544,
    "vgg19": 143_667_240,
    "vgg16_bn": 138_365_992,
    "vgg19_bn": 143_678_248,
    "vit_b16": 86_567_656,
}
IMAGENETTE_IN_IMAGENET = [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]


def count(model, size):
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, size, size, 3)))
    return sum(leaf.size for leaf in jax.tree.leaves(shapes["params"]))


@pytest.mark.parametrize(
    "name", in_tiers(PUBLISHED_PARAMETERS, quick=["vgg16"], slow=["resnet18", "resnet50", "densenet121", "vit_b16"])
)
def test_parameter_counts(name):
    assert count(cj.models.create(name, 1000), 64) == PUBLISHED_PARAMETERS[name]


@pytest.mark.slow
def test_networks_for_32_pixels():
    assert count(cj.models.create("resnet18", 10, small_stem=True), 32) == 11_173_962
    layers = [(3, 3, 64), (5, 64, 128), *[(3, 128, 128)] * 2, (3, 128, 256), *[(3, 256, 256)] * 2, (3, 256, 128)]
    assert count(cj.models.create("rahaman_cnn", 10), 32) == sum(k * k * a * b + 2 * b for k, a, b in layers) + 1280


@pytest.mark.slow
def test_a_resnet_can_start_as_torchvisions_does():
    model = cj.models.create("resnet18", 1000, torchvision_init=True)

    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def some_weights(key):
        params = model.init(key, jnp.zeros((1, 32, 32, 3)))["params"]
        return params["backbone"]["layer3.0"]["conv1"], params["backbone"]["layer3.0"]["bn2"], params["head"]

    convolution, norm, head = jax.device_get(some_weights(jax.random.key(0)))
    assert convolution["kernel"].shape == (3, 3, 128, 256) and (norm["scale"] == 1).all()
    assert convolution["kernel"].std() == pytest.approx((2 / (9 * 256)) ** 0.5, rel=0.01)
    assert_allclose([np.abs(x).max() for x in head.values()], 512**-0.5, rtol=0.01)


@pytest.mark.parametrize(
    ("shape", "size", "stride", "even"),
    [
        ((2, 3, 4, 3), 3, 1, False),  # as patches
        ((2, 5, 6, 3), 1, 2, False),
        ((7, 19, 20, 3), 3, 1, True),  # a gradient in three pieces, of which the last is padded
        ((6, 33, 30, 3), 5, 2, False),
    ],
)
def test_a_convolution_and_both_its_derivatives_are_xlas(shape, size, stride, even):
    rng = np.random.default_rng(0)
    inputs = np.float32(rng.normal(size=shape)), np.float32(rng.normal(0, 0.2, (size, size, 3, 4)))

    def ours(x, kernel):
        return Conv(4, size, stride, even=even).apply({"params": {"kernel": kernel}}, x)

    def xlas(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, [(size // 2,) * 2] * 2, dimension_numbers=layout)
        return y[:, :18] if even else y

    def derivatives(function, *inputs):
        output, backward = jax.vjp(function, *inputs)
        return output, backward(output), jax.jvp(function, inputs, tuple(map(jnp.cos, inputs)))[1]

    found, expected = (jax.jit(functools.partial(derivatives, function))(*inputs) for function in (ours, xlas))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5 * np.abs(b).max()), found, expected)


def test_a_convolutions_gradient_in_a_loop_has_the_layout_that_a_cpu_runs_quickly():
    def descend(_, x):
        return x - jax.grad(lambda x: (Conv(4).apply({"params": {"kernel": jnp.ones((3, 3, 3, 4))}}, x) ** 2).sum())(x)

    program = jax.jit(lambda x, steps: jax.lax.fori_loop(0, steps, descend, x)).trace(np.ones((2, 8, 8, 3), "f"), 2)
    text = program.lower(lowering_platforms=("cpu",)).as_text(dialect="hlo")
    assert re.findall(r"dim_labels=([\w>-]+)", text) == ["b01f_01io->b01f"] * 2


@pytest.mark.release
def test_pretrained_resnet18_recognises_imagenette(shared):
    dataset, model = cj.data.load_folder(shared / "imagenette" / "val", size=160), cj.models.create("resnet18", 1000)
    variables = jax.tree.map(lambda x: x[None], cj.models.load_pretrained(model, keep_head=True))
    predict = cj.parallel.ensemble_predictor(model.apply, variables)
    logits = cj.tta.view_logits(jax.random.key(0), predict, dataset.images, num_augmentations=0, batch_size=50)[0, 0]
    assert cj.metrics.accuracy(logits[:, np.array(IMAGENETTE_IN_IMAGENET)], dataset.labels) >= 0.88


@pytest.mark.slow
@pytest.mark.usefixtures("shared")  # runs that have the data also reach the hub
def test_local_files_new_heads_and_mismatches(tmp_path):
    from huggingface_hub import hf_hub_download

    path, model = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), cj.models.create("resnet18", 3)
    assert cj.models.load_pretrained(model, path)["params"]["head"]["kernel"].shape == (512, 3)
    with pytest.raises(ValueError, match=r"fc\.\w+ has shape"):
        cj.models.load_pretrained(model, path, keep_head=True)
    with pytest.raises(ValueError, match=r"layer1\.2\.\S+ is missing"):
        cj.models.load_pretrained(cj.models.create("resnet34", 3), path)
    save_file(load_file(path) | {"extra.weight": np.zeros(1)}, tmp_path / "more.safetensors")
    with pytest.raises(ValueError, match=r"extra\.weight has no place"):
        cj.models.load_pretrained(model, tmp_path / "more.safetensors")


@pytest.mark.release
@pytest.mark.usefixtures("shared")
def test_the_vit_gives_the_logits_of_its_source():
    # Every 125th, from transformers 5.27.1 on PyTorch. experiments/benchmarks/vit_parity.py compares them all.
    expected = [-1.12058, -0.27093, -1.41114, -1.05064, 0.11093, 0.23009, 3.19251, -0.11000]
    model, image = cj.models.create("vit_b16", 1000), np.random.default_rng(0).random((1, 224, 224, 3), np.float32)
    logits = jax.jit(model.apply)(cj.models.load_pretrained(model, keep_head=True), image)
    assert_allclose(logits[0, ::125], expected, atol=1e-4)
    with pytest.raises(ValueError, match="resize=224"):
        count(model, 40)


def test_unusable_files_are_named(tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(b"\x10\0\0")
    for name, message in (("cut.safetensors", "cut off"), ("absent.safetensors", "does not exist")):
        with pytest.raises((ValueError, FileNotFoundError), match=f"{name}.*{message}"):
            cj.models.load_pretrained(cj.models.create("resnet18", 3), tmp_path / name)
