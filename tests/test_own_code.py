"""A user's calibrators, pools and fits are treated as ours are."""

import dataclasses
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import own
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import calib_jax as cj
from support import compilations, members, probs, python, synthetic

LOGITS, LABELS = synthetic()
MEMBERS, _ = members()


def test_it_is_a_frozen_pytree_whose_inputs_are_checked():
    fitted = own.fit_flattening(LOGITS, labels=LABELS)
    assert isinstance(fitted, cj.Calibrator) and fitted.status == cj.Status.CONVERGED
    assert_allclose(np.exp(fitted(LOGITS)), (1 - fitted.share) * probs(LOGITS) + fitted.share / 4, atol=1e-6)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fitted.share = 0
    for logits, message in ((LOGITS[:, :3], "4 classes"), (np.nan * LOGITS, "row 0")):
        with pytest.raises(ValueError, match=message):
            fitted(logits)
    with pytest.raises(ValueError, match="vmap"):
        jax.vmap(own.fit_flattening, (0, None))(MEMBERS[:4], LABELS)(LOGITS)


@pytest.mark.slow
def test_it_is_saved_within_chains_and_pools_and_loading_says_what_to_import(tmp_path):
    chain = functools.partial(cj.calibrators.fit_chain, fits=[own.fit_flattening, cj.calibrators.fit_temperature])
    fitted = cj.ensembles.fit_calibrate_then_pool(MEMBERS, LABELS, fit=chain)
    cj.save(tmp_path / "a.npz", fitted)
    assert_array_equal(cj.load(tmp_path / "a.npz")(MEMBERS), fitted(MEMBERS))
    elsewhere = python("-c", "import sys, calib_jax; calib_jax.load(sys.argv[1])", tmp_path / "a.npz")
    assert "'tests.flattening', which is not registered. Run `import own`" in elsewhere.stderr


@pytest.mark.slow
def test_it_is_selected_only_where_it_wins():
    class Mirror(cj.Calibrator):
        def apply(self, logits):
            return jax.nn.log_softmax(logits[..., ::-1] / 2)

    fits = {"mirror": lambda logits, labels, *, weights: Mirror()}
    select = functools.partial(cj.selection.select_calibrator, fits=fits)
    logits, labels = synthetic(rows=6000, classes=2)
    usual = select(logits, labels)
    assert usual.name == "temperature" and "mirror" in str(usual)
    assert isinstance(select(logits, labels, method="mirror").fitted, Mirror)
    logits, labels = synthetic(rows=100, classes=20)
    assert select(logits[:, ::-1], labels).name == "mirror"
    with pytest.raises(ValueError, match="one of ours"):
        select(logits, labels, fits={"temperature": own.fit_flattening})


def test_a_name_is_taken_once():
    for name, replace in (("tests.flattening", False), ("temperature", False), ("temperature", True)):
        with pytest.raises(ValueError, match="is taken"):
            cj.register(name, replace=replace)(type("Other", (cj.Calibrator,), {}))
    with pytest.raises(TypeError, match="needs a name"):
        cj.register(own.Flattening)


def test_a_fit_without_labels_that_returns_sets(tmp_path):
    padded, weights = np.concatenate([LOGITS, np.nan * LOGITS]).reshape(2, 120, 4), np.arange(240).reshape(2, 120) < 120
    rule = own.fit_shortlist(padded, weights=weights, share=0.25)
    assert rule.rows == 120 and rule.lowest == pytest.approx(probs(LOGITS).max(axis=1).mean() / 4)
    cj.save(tmp_path / "a.npz", rule)
    assert_array_equal(cj.load(tmp_path / "a.npz").sets(LOGITS), probs(LOGITS) >= rule.lowest)
    with pytest.raises(ValueError, match=r"index \[1, 0\]"):
        own.fit_shortlist(padded)
    spoilt = jax.jit(own.fit_shortlist)(padded)
    assert np.isnan(spoilt.lowest) and spoilt.rows == -1
    with pytest.raises(TypeError, match="weights"):
        cj.guarded(lambda logits, labels: 0)


@pytest.mark.parametrize(
    "kind",
    [pytest.param(float, marks=pytest.mark.release), pytest.param(np.array, marks=pytest.mark.slow)],
    ids=["number", "array"],
)
def test_a_variable_that_a_pool_a_fit_or_a_calibrator_reads_is_read_anew(kind):
    factor = kind(1.0)

    def pool(logits):
        return jax.nn.log_softmax(factor * jax.nn.relu(logits + 50)[0])

    class Scaling(cj.Calibrator):
        def apply(self, logits):
            return jax.nn.log_softmax(factor * logits)

    def temperatures():
        steps = [
            cj.guarded(lambda logits, labels, *, weights: Scaling()),
            functools.partial(cj.calibrators.fit_temperature),
        ]
        return np.array(
            [
                cj.ensembles.fit_joint(MEMBERS, LABELS, pool=lambda z: jax.nn.log_softmax(factor * z[0])).temperature,
                cj.ensembles.fit_pool_then_calibrate(MEMBERS, LABELS, pool=pool).calibrator.temperature,
                cj.calibrators.fit_chain(MEMBERS[0], LABELS, fits=steps).steps[1].temperature,
                np.diff(Scaling()(np.float32([1, 2])))[0],
            ]
        )

    first = temperatures()
    with compilations() as compiled:
        assert_array_equal(temperatures(), first)
    factor = kind(3.0)
    assert_allclose(temperatures(), 3 * first, rtol=1e-3)
    assert compiled == []


@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("in_a_branch", [False, True])
def test_an_array_that_a_function_reads_is_not_kept_alive(as_array, in_a_branch):
    def weighted_total(table):
        def total(logits, *, weights):
            if in_a_branch:
                return jax.lax.cond(weights[0] > 0, lambda: jnp.sum(table * logits), lambda: 0.0)
            return jnp.sum(table * logits)

        return cj.guarded(total)(LOGITS)

    table = as_array(LOGITS + 1)
    assert weighted_total(table) == pytest.approx(np.sum((LOGITS + 1) * LOGITS))
    alive = weakref.ref(table)
    del table
    gc.collect()
    assert alive() is None


def test_a_pool_that_returns_nan_is_reported():
    with pytest.warns(cj.CalibrationWarning, match="your own pool"):
        fitted = cj.ensembles.fit_pool_then_calibrate(MEMBERS, LABELS, pool=lambda z: jnp.log(z[0]))
    assert fitted.status == cj.Status.INVALID


def test_views_are_not_taken_for_members():
    fitted, views = cj.ensembles.fit_pool_then_calibrate(MEMBERS, LABELS), np.stack([MEMBERS] * 2)
    with pytest.raises(ValueError, match="Pool any views first"):
        fitted(views)
    assert_allclose(fitted(views.swapaxes(0, 1)), [fitted(MEMBERS)] * 2, atol=1e-6)
    with pytest.raises(ValueError, match="pool views and members first"):
        cj.metrics.nll(views, LABELS)


def test_after_a_division_in_the_users_jit():
    logits = np.random.default_rng(0).normal(size=(32, 100)).astype(np.float32)
    assert jax.jit(lambda x: cj.metrics.accuracy(x / 1.44, logits.argmax(axis=1)))(logits) == 1


def test_a_custom_derivative_that_reads_a_variable_is_read_anew():
    def slope(factor):
        scaled = jax.custom_jvp(lambda x: x)
        scaled.defjvp(lambda x, dx: (x[0], factor * dx[0]))
        total = cj.guarded(lambda logits, *, weights: scaled(jax.nn.relu(logits)).sum())
        return jax.grad(total)(np.float32([[3, 2]]))[0, 0]

    assert [slope(1.0), slope(2.0)] == [1, 2]
