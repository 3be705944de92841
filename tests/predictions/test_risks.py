import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from pytest import approx
from scipy import optimize
from scipy.special import expit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import calib_jax as cj
from calib_jax.predictions._evaluate.resampling import Sample
from calib_jax.predictions._evaluate.result import as_json
from calib_jax.predictions._evaluate.risks import measure_risks
from calib_jax.predictions._evaluate.verdict import answer_on


def cases(rows=1000, seed=0, mean=-1):
    rng = np.random.default_rng(seed)
    odds = rng.normal(mean, 1.5, rows)
    return odds, rng.random(rows) < expit(odds)


def risks_of(odds, sick, codes=None, weights=None):
    codes = np.arange(len(odds)) if codes is None else codes
    sample = Sample.of(codes, np.ones(len(odds)) if weights is None else weights, 0)._replace(resamples=300)
    return measure_risks(odds, sick, sample, np.array([0.2]))


def measured(*arguments, **options):
    return as_json(risks_of(*arguments, **options))


def verdict(odds, sick):
    rows = cj.predictions.from_arrays(np.stack([0 * odds, odds], axis=1), 1 * sick)
    found = cj.predictions.evaluate(rows, positive="1").summary["verdict"]
    return found["answer"], found["headline"]


def test_figures_are_those_of_scikit_learn():
    odds, sick = cases()
    odds = np.round(1.4 * odds + 0.5, 1)  # with ties
    found, treated = measured(odds, sick), expit(odds) >= 0.2
    assert found["auroc"] == approx(metrics.roc_auc_score(sick, odds))
    assert found["observed_to_expected"] == approx(sick.sum() / expit(odds).sum())
    assert found["intercept"] == approx(optimize.brentq(lambda a: (sick - expit(odds + a)).sum(), -5, 5), abs=1e-4)
    assert found["slope"] == approx(LogisticRegression(C=1e9, tol=1e-9).fit(odds[:, None], sick).coef_[0, 0], abs=1e-4)
    (at,) = found["thresholds"]
    counts = [at[name] for name in ("true_negatives", "false_positives", "false_negatives", "true_positives")]
    assert counts == metrics.confusion_matrix(sick, treated).ravel().tolist()
    (npv, ppv), (specificity, sensitivity), *_ = metrics.precision_recall_fscore_support(sick, treated)
    assert [at["sensitivity"], at["specificity"], at["ppv"], at["npv"]] == approx([sensitivity, specificity, ppv, npv])


def test_net_benefit_treats_a_risk_on_the_threshold(saved):
    found = cj.predictions.read(saved("risk,label\n0,1\n0.2,0\n0.2,1\n0.6,1\n1,0\n"), positive="1", classes=["0", "1"])
    rows = cj.predictions.evaluate(found, thresholds=[0, 0.2, 0.5]).summary["positive"]["before"]["thresholds"]
    assert [row["net_benefit"] for row in rows] == approx([0.6, 0.3, 0])
    with pytest.raises(ValueError, match="below 1"):
        cj.predictions.evaluate(found, thresholds=[1])


@pytest.mark.slow
def test_intervals_cover_the_truth_and_resample_patients():
    covered = []
    for seed in range(100):
        intervals = measured(*cases(400, seed))["intervals"]
        truths = {"observed_to_expected": 1, "slope": 1, "intercept": 0}
        covered.append([intervals[name][0] < truth < intervals[name][1] for name, truth in truths.items()])
    assert (np.mean(covered, axis=0) >= 0.88).all()
    once, repeated = cases(400), [x.repeat(9) for x in cases(400)]
    found = measured(*once), measured(*repeated, np.arange(3600) // 9), measured(*repeated)
    alone, grouped, ungrouped = (np.ptp(each["intervals"]["auroc"]) for each in found)
    assert grouped == approx(alone, rel=0.1) and ungrouped == approx(alone / 3, rel=0.25)


@pytest.mark.parametrize(
    ("distort", "answer", "words"),
    [
        (lambda x: x, "yes", "can be trusted"),
        (lambda x: x + 1, "no", "too high"),
        (lambda x: x - 1, "no", "too low"),
        (lambda x: 2 * x, "no", "too extreme"),
        (lambda x: x / 2, "no", "too close to the average"),
        (lambda x: -x, "no", "wrong order"),
    ],
)
def test_the_verdict_names_the_direction(distort, answer, words):
    odds, sick = cases(5000)
    found = verdict(distort(odds), sick)
    assert found[0] == answer and words in found[1]


@pytest.mark.parametrize("positives", [0, 1, 3, 30])
def test_few_cases_earn_no_trust(positives):
    assert verdict(np.linspace(-3, -2, 30), np.arange(30) >= 30 - positives)[0] != "yes"


def test_subgroups_and_bands_are_the_figures_of_their_rows(saved):
    odds, sick = cases(300)
    frame = pd.DataFrame({"logit": odds, "label": 1 * sick, "age": 20 + np.arange(300) % 60, "sex": list("fm") * 150})
    found = cj.predictions.read(saved(frame), positive="1")
    parts = cj.predictions.evaluate(found, subgroup=["sex"], bands={"age": [40, 60]}).summary["subgroups"]
    masks = [frame.sex == "f", frame.sex == "m", frame.age < 40, frame.age.between(40, 59), frame.age >= 60]
    for part, rows in zip(parts["sex"] + parts["age"], masks, strict=True):
        assert part["positive"]["before"]["auroc"] == approx(metrics.roc_auc_score(sick[rows], odds[rows]))


@pytest.mark.parametrize(
    ("name", "positive", "expected"),
    [
        ("vienna_val", "mel", [363, 0.8629, 0.6476, -1.1111, 0.8209, 0.1348]),
        ("vienna_test", "mel", [317, 0.8787, 0.7513, -0.7493, 1.0305, 0.2009]),
        ("queensland", "mel", [342, 0.7917, 0.7122, -0.7892, 0.7394, 0.1716]),
        ("slides", "mel", [67, 0.7403, 0.3887, -2.0200, 0.5090, 0.0006]),
        ("simulated_rare_test", "melanoma", [186, 0.9010, 0.1944, -3.0373, 0.6782, -0.0293]),
    ],
)
def test_published_figures_of_real_tables(shared, name, positive, expected):
    found = cj.predictions.read(shared / "predictions" / f"{name}.csv", positive=positive)
    odds = np.diff(found.logits.astype(float)).ravel() * (1 if found.positive == (1,) else -1)
    figures = measured(odds, np.isin(found.labels, found.positive))
    values = [figures[key] for key in ("positives", "auroc", "observed_to_expected", "intercept", "slope")]
    assert [*values, figures["thresholds"][0]["net_benefit"]] == approx(expected, abs=2e-4)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_public_metrics_are_those_of_statsmodels_and_of_the_report(weighted):
    odds, sick = cases(120)
    odds, weights = 1.4 * odds + 0.5, np.float32(1 + weighted * (np.arange(120) % 3))
    arguments, binomial = (cj.from_binary_logits(odds), 1 * sick), {"family": sm.families.Binomial()}
    expected = {
        "observed_to_expected": weights @ sick / (weights @ expit(odds)),
        "intercept": sm.GLM(sick, np.ones(120), offset=odds, var_weights=weights, **binomial).fit().params[0],
        "slope": sm.GLM(sick, sm.add_constant(odds), var_weights=weights, **binomial).fit().params[1],
    }
    functions = cj.metrics.observed_to_expected, cj.metrics.calibration_intercept, cj.metrics.calibration_slope
    found = measured(odds, sick, weights=np.float64(weights))
    for function, (name, value) in zip(functions, expected.items(), strict=True):
        assert [function(*arguments, weights=weights), found[name]] == approx([value] * 2, abs=1e-4)
    benefit = np.average((expit(odds) >= 0.2) * np.where(sick, 1, -0.25), weights=weights)
    assert cj.metrics.net_benefit(*arguments, 0.2, weights=weights) == approx(benefit, abs=1e-6)
    assert found["thresholds"][0]["net_benefit"] == approx(benefit)
    assert found["brier"] == approx(metrics.brier_score_loss(sick, expit(odds), sample_weight=weights))


def test_the_public_metrics_give_no_number_where_there_is_none():
    apart = cj.from_binary_logits(np.linspace(-2, 2, 120)), 1 * (np.arange(120) >= 60)
    assert np.isnan(cj.metrics.calibration_slope(*apart))
    assert np.isnan(cj.metrics.calibration_intercept(apart[0], 0 * apart[1]))
    with pytest.raises(ValueError, match="positive=2"):
        cj.metrics.observed_to_expected(np.zeros((4, 3)), [0, 1, 2, 0])


@pytest.mark.slow
def test_an_interval_holds_its_estimate_despite_a_far_logit_and_a_rare_outcome():
    rng = np.random.default_rng(0)
    odds = rng.normal(-8, 2, 40_000)
    sick = rng.random(40_000) < expit(odds)
    odds[sick.argmin()] = -700
    found = measured(odds, sick)
    low, high = found["intervals"]["slope"]
    assert low < found["slope"] < high and (low + high) / 2 == approx(found["slope"], abs=0.02)


def test_a_floor_that_decides_the_slope_is_named(saved):
    odds, sick = cases()
    risks = np.where(odds < -2, 0, expit(odds).round(2))
    found = cj.predictions.read(saved(pd.DataFrame({"risk": risks, "label": 1 * sick})), positive="1")
    assert "depends on the floor" in str(cj.predictions.evaluate(found))
    assert measured(odds, sick)["slope_with_milder_extremes"] is None


DESIGNS = {  # the cases, their mean log-odds, and each one's chance of a label
    "by outcome": (2500, -1, lambda odds, sick: np.where(sick, 1, 0.1)),
    "by score": (2500, -1, lambda odds, sick: np.where(odds > 0, 1, 0.1)),
    "rare, by score": (6000, -3.2, lambda odds, sick: np.where(odds > -0.85, 1, 0.05)),
    "a dozen positives": (150, -3.2, lambda odds, sick: np.ones(len(odds))),
}


@pytest.mark.parametrize(
    "samples", [pytest.param(100, marks=pytest.mark.slow), pytest.param(600, marks=pytest.mark.release)]
)
@pytest.mark.parametrize("design", DESIGNS)
def test_intervals_that_few_cases_carry_cover_the_truth(design, samples):
    def figures(risks):
        (at,) = risks.thresholds
        return [
            risks.observed_to_expected,
            risks.slope,
            risks.auroc,
            risks.brier,
            at.sensitivity,
            at.npv,
            at.net_benefit,
        ]

    rows, mean, chance = DESIGNS[design]
    truths, found = [x.value for x in figures(risks_of(*cases(400_000, 0, mean), np.zeros(400_000, int)))], []
    for seed in range(1, samples + 1):
        odds, sick = cases(rows, seed, mean)
        kept = np.random.default_rng([seed, 1]).random(rows) < chance(odds, sick)
        found.append(figures(risks_of(odds[kept], sick[kept], weights=1 / chance(odds, sick)[kept])))
    value, low, high = np.moveaxis(np.array(found, float), -1, 0)
    covered = 1 - np.mean((low > truths) | (high < truths), axis=0)
    print(f"Covered: {covered.round(3)}")
    assert (covered >= (0.93 if samples == 600 else 0.88)).all()  # with 100, 3 standard errors under 95%
    assert (np.nanmedian(high - low, axis=0) < 2 * 3.92 * np.nanstd(value, axis=0)).all()


@pytest.mark.parametrize(
    "samples", [pytest.param(100, marks=pytest.mark.slow), pytest.param(600, marks=pytest.mark.release)]
)
@pytest.mark.parametrize("rows", [30, 100, 300, 1000])
def test_sound_risks_seldom_get_a_red_verdict(rows, samples):
    red = np.mean([answer_on(risks_of(*cases(rows, seed)), 0.05 / 3) == "no" for seed in range(samples)])
    print(f"Red: {red:.1%}")
    assert red <= (0.05 if samples == 600 else 0.08)


@pytest.mark.slow
def test_wrong_risks_still_get_one_in_300_cases():
    samples = [cases(300, seed) for seed in range(40)]
    for distort in (lambda x: x + 0.7, lambda x: 1.8 * x):
        assert np.mean([answer_on(risks_of(distort(odds), sick), 0.05 / 3) == "no" for odds, sick in samples]) >= 0.9


def test_two_positives_give_auroc_no_interval():
    odds, sick = np.linspace(-3, 0, 120), np.isin(np.arange(120), [100, 118])
    assert measured(odds, sick)["intervals"]["auroc"] == [None, None]
    old, new = (cj.predictions.from_arrays(np.stack([0 * x, x], axis=1), 1 * sick) for x in (-odds, odds))
    auroc = cj.predictions.compare(old, new).summary["figures"][0]
    assert (auroc["name"], auroc["interval"], auroc["verdict"]) == ("auroc", [None, None], "not judged")
