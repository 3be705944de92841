"""The one place that chooses by backend."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from calib_jax._core import backend
from support import lowered_for


def which(x):
    return backend.by_backend(x, cpu=jnp.sin, accelerator=jnp.cos)


def test_a_forced_choice_gets_past_the_caches_of_jit():
    inner = jax.jit(which)
    outer = jax.jit(lambda x: inner(x))
    assert outer(0.0) == 0 and backend.runs_on_cpu(np.ones(2))
    with backend.choosing("accelerator"):
        assert outer(0.0) == 1 and not backend.runs_on_cpu(np.ones(2))
        with backend.choosing("cpu"):
            assert outer(0.0) == 0
    assert outer(0.0) == 0


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_the_choice_follows_the_platform_that_is_lowered_for(platform):
    text = lowered_for(platform, which, 0.0)
    assert ("stablehlo.sine" in text, "stablehlo.cosine" in text) == (platform == "cpu", platform != "cpu")


@pytest.mark.parametrize(("at_once", "loops"), [(7, 0), (3, 1), (0.5, 1)])
def test_items_go_in_batches_within_the_budget(at_once, loops):
    def doubled(items):
        return backend.map_items(lambda x: 2 * x, items, entries=int(backend.BUDGET / at_once))

    items = np.arange(7.0)
    assert lowered_for("cuda", doubled, items).count("stablehlo.while") == loops
    assert lowered_for("cpu", doubled, items).count("stablehlo.while") == 1
    with backend.choosing("accelerator"):
        np.testing.assert_array_equal(jax.jit(doubled)(items), 2 * items)
