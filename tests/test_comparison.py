import itertools

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import log_softmax
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from statsmodels.stats.multitest import multipletests

import calib_jax as cj
from calib_jax.calibrators import fit_identity, fit_temperature
from calib_jax.comparison._ranks import alike, critical_difference
from support import best_temperature, nll, probs, synthetic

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


@pytest.mark.release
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
        ({"a": fit_identity}, {"tests": {"b": LOGITS}}, "dict from names"),
        ({"a": fit_identity}, {"tests": {"b": (LOGITS[:, :3], LABELS % 3)}}, r"tests\['b'\].*\[N, 4\]"),
        ({"a": lambda *_: lambda z: z[:, :2]}, {}, "'a' must give"),
        ({"a": lambda *_: lambda z: np.nan * z}, {}, "output of 'a'"),
    ],
)
def test_mistakes_are_named(fits, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(fits, **options)


def test_further_test_sets_are_scored_without_the_cases_that_were_fitted():
    other, ids = synthetic(1, rows=600), np.arange(600)
    tests = {"other": other, "noisy": (LOGITS / 3, LABELS), "reordered": (LOGITS[::-1] / 3, LABELS[::-1], ids[::-1])}
    result = compare({"none": fit_identity, "TS": in_numpy}, tests=tests, groups=ids)
    fitted, rest = np.split(np.random.default_rng(3).permutation(600), [120])
    scaled = in_numpy(LOGITS[fitted], LABELS[fitted])
    expected = {None: (LOGITS[rest], LABELS[rest]), "other": other}
    expected |= dict.fromkeys(("noisy", "reordered"), (LOGITS[rest] / 3, LABELS[rest]))
    assert {row.test: row.values[3] for row in result.rows if row.method == "TS"} == pytest.approx(
        {name: nll(scaled(logits), labels) for name, (logits, labels) in expected.items()}, rel=1e-4
    )
    assert result.rows[1].high < 0 < result.rows[5].low and "| 120 | TS | noisy |" in result.to_markdown()
    assert result.plot(test="noisy").containers[0].lines[0].get_ydata() == [result.rows[5].change]


def dividing(temperature):
    return lambda *_: lambda logits: log_softmax(logits / np.float32(temperature), axis=1)


TEMPERATURES = {"none": 1, "a_b & 5%": 1.9, "twin": 1.9, "near": 2.15, "far": 12}
SETS = {f"[{seed}]": synthetic(seed, rows=600) for seed in range(8)}


@pytest.fixture(scope="module")
def ranking():
    fits = {name: dividing(temperature) for name, temperature in TEMPERATURES.items()}
    return cj.compare_across(fits, SETS, sizes=[60, 120], draws=3, metrics=["nll", "accuracy"])


def test_ranks_and_tests_take_one_number_from_each_data_set(ranking):
    rests = [np.random.default_rng(draw).permutation(600)[120:] for draw in range(3)]
    means = np.array(
        [[np.mean([nll(z[x] / t, y[x]) for x in rests]) for t in TEMPERATURES.values()] for z, y in SETS.values()]
    )
    assert_allclose(list(ranking.mean_ranks("nll", size=120).values()), stats.rankdata(means, axis=1).mean(axis=0))
    assert set(ranking.mean_ranks("accuracy", size=120).values()) == {3}
    pairs = list(itertools.combinations(means.T, 2))
    raw = [stats.wilcoxon(a, b).pvalue if (a != b).any() else 1 for a, b in pairs]
    expected = [
        [(a < b).sum() for a, b in pairs],
        [(a > b).sum() for a, b in pairs],
        raw,
        multipletests(raw, method="holm")[1],
    ]
    assert_allclose([test[2:] for test in ranking.paired_tests("nll", size=120)], np.transpose(expected))
    with pytest.raises(ValueError, match="Pass size="):
        ranking.mean_ranks("nll")


def test_the_critical_difference_is_demsars(ranking):
    assert critical_difference(14, 4, 0.95) == pytest.approx(1.25, abs=0.005)  # his example
    assert ranking.critical_difference == pytest.approx(2.728 * np.sqrt(5 * 6 / (6 * 8)), rel=1e-3)
    assert critical_difference(5, 2, 0.95) > 1 == critical_difference(6, 2, 0.95)  # 5 wins in 5 have p = 0.0625
    assert alike([1, 1.5, 2.2, 2.4, 5], 1.25) == [(0, 2), (1, 3)]
    assert {text.get_text().rsplit(" (")[0] for text in ranking.plot().texts} == {*TEMPERATURES, "CD = 2.16"}


def test_the_table_has_the_best_and_its_ties_in_bold(ranking):
    lines = ranking.to_latex("nll", size=120).splitlines()
    assert r"Data set & none & a\_b \& 5\% & twin & near & far \\" in lines and r"\bottomrule" in lines
    table = [line.removesuffix(r" \\").split(" & ")[1:] for line in lines if line.startswith("{}[")]
    bold = np.char.startswith(table, r"\textbf")
    assert bold.shape == (8, 5) and not bold[:, [0, 4]].any() and (bold[:, 1] == bold[:, 2]).all()
    assert bold.any(axis=1).all() and bold[:, 1:4].all(axis=1).any()
    assert table[0][0] == f"{ranking.comparisons['[0]'].rows[10].mean:.3f}"
    assert ranking.to_markdown().count("Mean rank") == 4


def test_a_metric_of_your_own_needs_a_direction_and_an_infinite_loss_comes_last():
    def gain(logits, labels, *, weights):
        return -cj.metrics.nll(logits, labels, weights=weights)

    fits = {"sure": lambda *_: lambda z: np.where(z == z.max(axis=1, keepdims=True), 0, -np.inf), "half": dividing(2)}
    options = {"datasets": {"a": (LOGITS, LABELS)}, "sizes": [120], "draws": 2, "metrics": {"gain": gain}}
    with pytest.raises(ValueError, match="which gain is best"):
        cj.compare_across(fits, **options)
    result = cj.compare_across(fits, **options, best={"gain": "highest"})
    assert result.mean_ranks() == {"sure": 2, "half": 1} and r"a & $-$$\infty$ & \textbf{$-$" in result.to_latex()


def test_each_method_can_bring_its_own_logits():
    fits = {"one": dividing(2), "two": lambda *_: lambda members: members.mean(axis=0)}
    own = {"two": np.stack([LOGITS, 0 * LOGITS]), "one": LOGITS}
    one, two = cj.compare(fits, own, LABELS, sizes=[120], draws=5, metrics=["nll"]).rows
    assert_allclose([one.values, two.values], [compare({"one": dividing(2)}).rows[0].values] * 2, rtol=1e-6)
    with pytest.raises(ValueError, match="names of the fits"):
        cj.compare(fits, {"one": LOGITS}, LABELS)


def test_the_reliability_plot_takes_a_positive_class():
    ax = cj.plots.reliability(Figure().subplots(), LOGITS, LABELS, num_bins=5, positive_class=2)
    rate, risk = calibration_curve(LABELS == 2, probs(LOGITS)[:, 2], n_bins=5)
    assert_allclose(ax.lines[-1].get_data(), [risk, rate], atol=1e-5)
    assert ax.get_xlabel() == "Predicted risk"


def test_probabilities_need_not_sum_to_1_and_own_logits_are_needed_in_each_test_set():
    with pytest.warns(cj.CalibrationWarning, match="gave probabilities"):
        result = compare({"none": fit_identity, "halved": lambda *_: lambda new: probs(new) / 2})
    assert result.rows[1].change == pytest.approx(0, abs=1e-5)
    with pytest.raises(TypeError, match="need them here too"):
        cj.compare({"none": fit_identity}, {"none": LOGITS}, LABELS, tests={"other": (LOGITS, LABELS)})
