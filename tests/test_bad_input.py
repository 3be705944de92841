import jax
import jax.numpy as jnp
import numpy as np
import optax
import own
import pytest

import calib_jax as cj
from support import FITS, QUICK_FITS, in_tiers, members, synthetic

LOGITS, LABELS = synthetic()
ON_LABELS = {name: metric.function for name, metric in cj.metrics.METRICS.items()} | FITS
ON_LABELS |= {"reliability": cj.metrics.reliability, "risks": cj.metrics.risk_coverage, "own": own.fit_flattening}


def changed(array, value, row=7):
    array = array.astype(np.result_type(array, np.int64) if isinstance(value, int) else array.dtype)
    array[row] = value
    return array


BAD_VALUES = [
    ({"logits": changed(LOGITS, [0, np.nan, 1, 2])}, "logits.*row 7"),
    ({"logits": changed(LOGITS, [0, 1, np.inf, 2])}, "logits.*row 7"),
    ({"logits": changed(LOGITS, -np.inf)}, "logits.*row 7"),
    ({"labels": changed(LABELS, 4)}, "labels.*row 7"),
    ({"labels": changed(LABELS, -1)}, "labels.*row 7"),
    ({"weights": changed(np.ones(120, np.float32), -1.0)}, "weights.*row 7"),
    ({"weights": np.zeros(120, np.float32)}, "weights.*all are 0"),
]
BAD_FORMS = [
    ({"logits": LOGITS[:0], "labels": LABELS[:0]}, "empty"),
    ({"logits": LOGITS[:, 0]}, "from_binary_logits"),
    ({"logits": LOGITS[:, :1]}, "at least 2 classes"),
    ({"logits": LOGITS.astype(str)}, "real numbers"),
    ({"labels": LABELS[:5]}, r"labels must have shape \[120\]"),
    ({"labels": LABELS / 2}, "labels must be integers"),
    ({"weights": np.ones(3)}, "weights must have shape"),
]


@pytest.mark.parametrize("name", in_tiers(ON_LABELS, quick=["accuracy", "nll", "ece", "auroc", "own", *QUICK_FITS]))
def test_mistakes_are_named(name):
    for mistake, message in BAD_VALUES + BAD_FORMS:
        with pytest.raises((ValueError, TypeError), match=message):
            ON_LABELS[name](**{"logits": LOGITS, "labels": LABELS, "weights": np.ones(120, np.float32)} | mistake)


def test_wide_labels_do_not_wrap_round():
    with pytest.raises(ValueError, match="row 7"):
        cj.metrics.accuracy(LOGITS, changed(LABELS, 2**32))


@pytest.mark.parametrize("shape", [(3, 2), (5000, 10), (300, 1000)])
def test_nan_is_found_wherever_it_lies(shape):
    for column in (0, shape[1] // 2, shape[1] - 1):
        logits = np.zeros(shape, np.float32)
        logits[-1, column] = np.nan
        with pytest.raises(ValueError, match=f"row {shape[0] - 1}"):
            cj.metrics.accuracy(logits, np.zeros(shape[0], int))


@pytest.mark.parametrize("name", in_tiers(["accuracy", "temperature", "isotonic"], quick=["accuracy"]))
def test_bad_values_give_nan_under_jit(name):
    @jax.jit
    def run(**arguments):
        return FITS[name](**arguments)(LOGITS) if name in FITS else cj.metrics.accuracy(**arguments)

    for mistake, _ in BAD_VALUES:
        assert np.isnan(
            run(**{"logits": LOGITS, "labels": LABELS, "weights": np.ones(120, np.float32)} | mistake)
        ).all()


@pytest.mark.parametrize("name", in_tiers(["nll", "brier", "temperature"], quick=["nll"]))
def test_an_optimiser_sees_bad_values_in_the_gradient(name):
    optimiser = optax.apply_if_finite(optax.sgd(0.1), max_consecutive_errors=3)

    def loss(scale, logits, **others):
        if name in FITS:
            return FITS[name](scale * logits, **others).temperature
        return getattr(cj.metrics, name)(scale * logits, **others)

    @jax.jit
    def is_accepted(**arguments):
        return optimiser.update(jax.grad(loss)(1.0, **arguments), optimiser.init(1.0))[1].last_finite

    sound = {"logits": LOGITS, "labels": LABELS, "weights": np.ones(120, np.float32)}
    ignored = {"labels": changed(LABELS, -100)}
    assert is_accepted(**sound)
    assert is_accepted(**sound | ignored | {"weights": changed(sound["weights"], 0.0)})
    for mistake in [ignored, *(mistake for mistake, _ in BAD_VALUES)]:
        assert not is_accepted(**sound | mistake)


def test_a_bad_row_spoils_only_itself_under_jit():
    bad, stacked = changed(LOGITS, [0, np.nan, 1, 2]), members()[0]
    stacked[2] = bad
    for function, logits in ((FITS["histogram"](LOGITS, LABELS), bad), (cj.ensembles.median_pool, stacked)):
        assert np.flatnonzero(np.isnan(jax.jit(lambda z, f=function: f(z))(logits)).any(axis=1)).tolist() == [7]
        with pytest.raises(ValueError, match="row 7"):
            function(logits)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_promoted(dtype):
    half = jnp.asarray(LOGITS, dtype)
    assert cj.metrics.nll(half, LABELS) == pytest.approx(float(cj.metrics.nll(half.astype(jnp.float32), LABELS)))
    assert FITS["temperature"](half, LABELS)(half).dtype == jnp.float32


def test_a_batch_of_fits_says_how_to_apply_it():
    fits = jax.vmap(FITS["temperature"], (0, None))(members(count=4)[0], LABELS)
    with pytest.raises(ValueError, match="vmap"):
        fits(LOGITS)
