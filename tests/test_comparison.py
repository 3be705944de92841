import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

import calib_jax as cj
from calib_jax.calibrators import fit_identity, fit_temperature
from support import best_temperature, nll, synthetic

LOGITS, LABELS = synthetic(rows=600)


def in_numpy(logits, labels):
    temperature = best_temperature(lambda t: nll(logits / t, labels))
    return lambda new: log_softmax(new / temperature, axis=1)


def compare(fits, **options):
    return cj.compare(fits, LOGITS, LABELS, **{"sizes": [120], "draws": 5, "metrics": ["nll"]} | options)


def test_jax_numpy_and_sklearn_fits_are_scored_on_the_documented_draws():
    traced = []

    def ours(logits, labels):
        traced.append(isinstance(logits, jax.core.Tracer))
        return fit_temperature(logits, labels)

    fits = {"none": fit_identity, "TS": ours, "NumPy": in_numpy, "sklearn": LogisticRegression()}
    none, scaled, by_numpy, by_sklearn = compare(fits).rows
    fitted, rest = np.split(np.random.default_rng(3).permutation(600), [120])
    logistic = LogisticRegression().fit(LOGITS[fitted], LABELS[fitted]).predict_log_proba(LOGITS[rest])
    assert_allclose(
        [none.values[3], by_sklearn.values[3]], [nll(x, LABELS[rest]) for x in (LOGITS[rest], logistic)], 1e-5
    )
    assert_allclose(scaled.values, by_numpy.values, rtol=1e-4)
    assert traced == [True] and none.change == none.high == 0
    assert scaled.low < scaled.change == pytest.approx(scaled.mean - none.mean) and scaled.high < 0


def test_no_patient_is_both_fitted_and_scored():
    def memorise(logits, _):
        return lambda new: np.where(
            np.isin(new[:, :1], np.asarray(logits)[:, 0]), [[0, -99, -99, -99]], np.full((1, 4), -1.0)
        )

    twice = LOGITS[:300].repeat(2, axis=0), np.zeros(600, int)
    for groups, leaks in ((None, True), (np.arange(600) // 2, False)):
        (row,) = cj.compare({"memory": memorise}, *twice, sizes=[120], draws=3, metrics=["nll"], groups=groups).rows
        assert (row.mean < np.log(4) - 1e-4) == leaks


@pytest.mark.slow
def test_intervals_cover_the_true_change():
    def halving(*_):
        return lambda logits: log_softmax(logits / 2, axis=1)

    logits, labels = synthetic(99, rows=400_000)
    truth, fits = nll(logits / 2, labels) - nll(logits, labels), {"none": fit_identity, "half": halving}
    rows = [
        cj.compare(fits, *synthetic(seed, 600), sizes=[120], draws=5, metrics=["nll"]).rows[1] for seed in range(100)
    ]
    assert np.mean([row.low < truth < row.high for row in rows]) >= 0.9


def test_names_stay_text_in_tables_and_plots(tmp_path):
    assert r"\~\~a\&amp;" in compare({"~~a&amp;": fit_identity}).to_markdown()
    result = compare({"a|b": fit_identity, "$_50% & <i>": fit_temperature})
    assert r"| a\|b |" in result.to_markdown() and "<i>" not in result.to_markdown().replace(r"\<", "")
    assert r"\$\_50\% \& \textless{}i" in result.to_latex() and f"{result.rows[1].mean:.4f}" in result.to_latex()
    ax = result.plot()
    ax.figure.savefig(tmp_path / "a.png")
    assert len(ax.get_legend().get_texts()) == 2


@pytest.mark.parametrize(
    ("fits", "options", "message"),
    [
        ([fit_identity], {}, "map names to fits"),
        ({"a": fit_identity}, {"baseline": "b"}, "baseline must"),
        ({"a": fit_identity}, {"sizes": [598]}, "smaller sizes"),
        ({"a": fit_identity}, {"metrics": ["f1"]}, "metrics must"),
        ({"a": lambda *_: lambda z: z[:, :2]}, {}, "'a' must give"),
        ({"a": lambda *_: lambda z: np.nan * z}, {}, "output of 'a'"),
    ],
)
def test_mistakes_are_named(fits, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(fits, **options)
