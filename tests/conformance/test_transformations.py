"""Everything gives the eager answer inside a user's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from enrolled import ENTRIES, FAMILIES, WAYS_THROUGH_THE_GUARD, check, families
from jax.sharding import AxisType
from numpy.testing import assert_allclose

from experiments.accelerator.enrolled import LOOSE
from support import allows, compilations

slow = pytest.mark.slow


def is_undecided(decisions):
    return not decisions.any() or (decisions == -1).all()


@families(quick=WAYS_THROUGH_THE_GUARD)
def test_an_equal_second_call_compiles_nothing(family):
    family.answers(*family.inputs(0))
    with compilations() as compiled:
        family.answers(*family.inputs(1))
    assert compiled == []


@families(slow=WAYS_THROUGH_THE_GUARD)
@allows("too few rows a class", "every set holds")
def test_inside_jit_after_the_users_arithmetic_with_a_thousand_classes(family):
    logits, labels = family.inputs(rows=40, classes=1000)

    def arithmetic(x):
        return 0.7 * x + x * x / 144

    expected = family.answers(np.asarray(jax.jit(arithmetic)(logits)), labels)
    family.check(jax.jit(lambda x: family.answers(arithmetic(x), labels))(logits), expected)


@families()
def test_on_pixels_under_vmap_in_scan_in_shard_map(family):
    """Nested, because one compilation then serves all. One lane has a NaN, which must spoil it and no other."""
    inputs = [family.inputs(seed) for seed in range(8)]
    expected = [family.answers(*each) for each in inputs]
    logits, labels = map(np.stack, zip(*inputs, strict=True))
    logits[7, ..., 5, 1] = np.nan

    def on_pixels(logits, labels):
        return family.answers(logits.reshape(*logits.shape[:-2], 2, 6, 10, 4), labels.reshape(2, 6, 10))

    @jax.jit
    @jax.shard_map(mesh=jax.make_mesh((2,), ("d",), (AxisType.Auto,)), in_specs=jax.P("d"), out_specs=jax.P("d"))
    def on_shards(*arrays):
        return jax.lax.scan(lambda _, lanes: (None, jax.vmap(on_pixels)(*lanes)), None, arrays)[1]

    results = jax.device_get(on_shards(*(x.reshape(4, 2, *x.shape[1:]) for x in (logits, labels))))
    *sound, spoilt = (
        jax.tree.map(lambda x, like, i=i: x[i // 2, i % 2].reshape(like.shape), results, expected[0]) for i in range(8)
    )
    for lane, eager in zip(sound, expected[:7], strict=True):
        family.check(lane, eager)
    for entry in family.entries:
        for leaf in jax.tree.leaves(spoilt[entry.name]):
            if "labels" in entry.parameters:
                assert np.isnan(leaf).all() or (family.name == "decisions" and is_undecided(leaf)), entry.name
            else:
                assert np.flatnonzero(np.isnan(leaf).any(axis=-1)).tolist() == [5], entry.name


def on_a_mesh(logits, labels):
    """A mesh with an explicit and an automatic axis, and the rows spread over both."""
    mesh = jax.make_mesh((2, 2), ("e", "a"), (AxisType.Explicit, AxisType.Auto))
    by_row = jax.P(*[None] * (logits.ndim - 2), ("e", "a")), jax.P(("e", "a"))
    return mesh, *jax.device_put((logits, labels), tuple(jax.NamedSharding(mesh, spec) for spec in by_row))


@families(slow=WAYS_THROUGH_THE_GUARD)
def test_two_classes_on_a_mesh_with_an_explicit_and_an_automatic_axis(family):
    inputs = family.inputs(classes=2)
    expected, (mesh, logits, labels) = family.answers(*inputs), on_a_mesh(*inputs)
    family.check(jax.jit(family.answers)(logits, labels), expected)
    with jax.set_mesh(mesh):  # tracing is where a mesh's types can fail
        shapes = jax.eval_shape(family.answers, logits, labels)
    assert jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, expected)


@slow
@pytest.mark.parametrize("name", ["ece", "fit_temperature", "mean_pool", "certify", "conformal", "own_calibrator"])
def test_arrays_on_a_mesh_need_no_jit(name):
    """One entry for each way through the guard."""
    (entry,) = (entry for entry in ENTRIES if entry.name == name)
    inputs = entry.inputs(classes=2)
    check(entry, entry.answer(*on_a_mesh(*inputs)[1:]), entry.answer(*inputs))


@families(but="decisions", slow=(*WAYS_THROUGH_THE_GUARD, "metrics", "sigmoids"))
def test_gradients_match_finite_differences(family):
    logits, labels = family.inputs()
    rng = np.random.default_rng(1)
    along_logits, along_weights = rng.normal(size=logits.shape), rng.normal(size=labels.shape)
    weights = rng.uniform(1, 3, labels.shape)  # equal ones make ties, where there is no derivative

    def value(entry, step):
        options = {"weights": weights + step * along_weights} if "weights" in entry.parameters else {}
        leaves = jax.tree.leaves(entry.answer(logits + step * along_logits, labels, **options))
        return sum(jnp.sum(jnp.nan_to_num(x) * np.cos(np.arange(x.size)).reshape(x.shape)) for x in leaves)

    @jax.jit
    @jax.value_and_grad
    def at(step, chosen):
        return jnp.stack([value(entry, step) for entry in family.entries]) @ chosen

    for entry, chosen in zip(family.entries, np.eye(len(family.entries)), strict=True):
        # A solver's last digits would swamp a smaller step, and a larger one crosses the edges of bins.
        step = 1e-3 if entry.name in LOOSE else 1e-6
        with jax.enable_x64():
            (below, _), (_, slope), (above, _) = (jax.device_get(at(x, chosen)) for x in (-step, 0.0, step))
        assert slope != 0, entry.name
        assert_allclose(slope, (above - below) / (2 * step), rtol=2e-3, atol=1e-5, err_msg=entry.name)


@slow
def test_decisions_can_stand_inside_a_gradient():
    """They are steps, with no slope to compare, so tracing them is enough."""
    (family,) = (family for family in FAMILIES if family.name == "decisions")
    logits, labels = family.inputs()

    def total(logits):
        return sum(map(jnp.sum, jax.tree.leaves(family.answers(logits, labels))))

    assert jax.eval_shape(jax.grad(total), logits).shape == logits.shape
