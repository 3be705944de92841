"""Everything gives the eager answer inside a user's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from enrolled import check
from jax.sharding import AxisType
from numpy.testing import assert_allclose

from experiments.accelerator.enrolled import LOOSE
from support import compilations

slow = pytest.mark.slow


def is_undecided(decisions):
    return not decisions.any() or (decisions == -1).all()


def test_an_equal_second_call_compiles_nothing(entry):
    entry.answer(*entry.inputs(0))
    with compilations() as compiled:
        entry.answer(*entry.inputs(1))
    assert compiled == []


@slow
def test_inside_jit_after_the_users_arithmetic_with_a_thousand_classes(entry):
    logits, labels = entry.inputs(rows=40, classes=1000)

    def arithmetic(x):
        return 0.7 * x + x * x / 144

    expected = entry.answer(np.asarray(jax.jit(arithmetic)(logits)), labels)
    check(entry, jax.jit(lambda x: entry.answer(arithmetic(x), labels))(logits), expected)


@slow
def test_on_pixels_under_vmap_in_scan_in_shard_map(entry):
    """Nested, because one compilation then serves all. One lane has a NaN, which must spoil it and no other."""
    inputs = [entry.inputs(seed) for seed in range(8)]
    expected = [entry.answer(*each) for each in inputs]
    logits, labels = map(np.stack, zip(*inputs, strict=True))
    logits[7, ..., 5, 1] = np.nan

    def on_pixels(logits, labels):
        return entry.answer(logits.reshape(*logits.shape[:-2], 2, 6, 10, 4), labels.reshape(2, 6, 10))

    @jax.jit
    @jax.shard_map(mesh=jax.make_mesh((2,), ("d",), (AxisType.Auto,)), in_specs=jax.P("d"), out_specs=jax.P("d"))
    def on_shards(*arrays):
        return jax.lax.scan(lambda _, lanes: (None, jax.vmap(on_pixels)(*lanes)), None, arrays)[1]

    results = jax.device_get(on_shards(*(x.reshape(4, 2, *x.shape[1:]) for x in (logits, labels))))
    lanes = [
        jax.tree.map(lambda x, like, i=i: x[i // 2, i % 2].reshape(like.shape), results, expected[0]) for i in range(8)
    ]
    check(entry, lanes[:7], expected[:7])
    for spoilt in jax.tree.leaves(lanes[7]):
        if "labels" in entry.parameters:
            assert np.isnan(spoilt).all() or (entry.name.startswith(("certify", "conformal")) and is_undecided(spoilt))
        else:
            assert np.flatnonzero(np.isnan(spoilt).any(axis=-1)).tolist() == [5]


@slow
def test_two_classes_on_a_mesh_with_an_explicit_and_an_automatic_axis(entry):
    logits, labels = entry.inputs(classes=2)
    expected = entry.answer(logits, labels)
    mesh = jax.make_mesh((2, 2), ("e", "a"), (AxisType.Explicit, AxisType.Auto))
    logits = jax.device_put(logits, jax.NamedSharding(mesh, jax.P(*[None] * entry.takes_members, ("e", "a"))))
    labels = jax.device_put(labels, jax.NamedSharding(mesh, jax.P(("e", "a"))))
    check(entry, entry.answer(logits, labels), expected)
    with jax.set_mesh(mesh):  # tracing is where a mesh's types can fail
        assert jax.tree.map(np.shape, jax.eval_shape(entry.answer, logits, labels)) == jax.tree.map(np.shape, expected)


@slow
def test_gradients_match_finite_differences(entry):
    logits, labels = entry.inputs()
    rng = np.random.default_rng(1)
    along_logits, along_weights = rng.normal(size=logits.shape), rng.normal(size=labels.shape)
    weights = rng.uniform(1, 3, labels.shape)  # equal ones make ties, where there is no derivative

    def value(step):
        options = {"weights": weights + step * along_weights} if "weights" in entry.parameters else {}
        leaves = jax.tree.leaves(entry.answer(logits + step * along_logits, labels, **options))
        return sum(jnp.sum(jnp.nan_to_num(x) * np.cos(np.arange(x.size)).reshape(x.shape)) for x in leaves)

    # A solver's last digits would swamp a smaller step, and a larger one crosses the edges of bins.
    step = 1e-3 if entry.name in LOOSE else 1e-6
    with jax.enable_x64():
        (below, _), (_, slope), (above, _) = map(jax.jit(jax.value_and_grad(value)), (-step, 0.0, step))
        assert_allclose(slope, (above - below) / (2 * step), rtol=2e-3, atol=1e-5)
