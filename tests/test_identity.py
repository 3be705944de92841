import dataclasses
import functools
import types

import jax
import numpy as np
import pytest

import calib_jax as cj
from calib_jax._core.identity import hidden_digest
from support import succeeds


class Scaling:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, key, image):
        return self.factor * image


def scale(key, image, factor):
    return factor * image


def reading(value):
    return eval("lambda key, image: settings.factor * image", {"settings": value})


def in_a_module(factor):
    module = types.ModuleType("settings")
    module.factor = factor
    return reading(module)


WAYS = {
    "cell": lambda x: lambda key, image: x * image,
    "default": lambda x: lambda key, image, factor=x: factor * image,
    "constant": lambda x: eval(f"lambda key, image: {x} * image"),
    "global object": lambda x: reading(types.SimpleNamespace(factor=x)),
    "module": in_a_module,
    "class": lambda x: reading(type("Settings", (), {"factor": x})),
    "partial": lambda x: functools.partial(scale, factor=x),
    "object": Scaling,
    "method": lambda x: Scaling(x).__call__,
    "middle of an array": lambda x: Scaling(np.insert(np.zeros(5000), 2500, x)),
    "jitted": lambda x: jax.jit(lambda key, image: x * image),
    "nested": lambda x: cj.augment.sometimes(cj.augment.compose(Scaling(x)), 0.5),
}


@pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)
def test_functions_are_equal_only_if_what_they_read_is(make):
    assert hidden_digest(make(0.5)) == hidden_digest(make(0.5)) != hidden_digest(make(0.6))


def test_functions_on_one_line_differ_by_their_code():
    assert hidden_digest(lambda x, y: x + y) != hidden_digest(lambda x, y: x - y)


@pytest.mark.slow
def test_another_process_agrees():
    script = "import test_identity as t; print([t.hidden_digest(make(0.5)) for make in t.WAYS.values()])"
    assert succeeds("-c", script, PYTHONHASHSEED="1") == succeeds("-c", script, PYTHONHASHSEED="2")


def test_a_record_that_refers_to_itself_has_a_digest():
    @dataclasses.dataclass
    class Node:
        method: object = None

    def digest_with(size):
        node = Node()
        node.method = lambda: (node, size)
        return hidden_digest(node.method)

    assert digest_with(1) == digest_with(1) != digest_with(2)
