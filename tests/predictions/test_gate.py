"""What would void a promise stops it, at every door, and sound cases pass. docs/gate.md gives the measured rates."""

import dataclasses
import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.special import expit, log_softmax, logit
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

import calib_jax as cj
from calib_jax._core.weights import rows_for_a_decision
from calib_jax.predictions import fit, from_arrays, update, write_calibrated
from calib_jax.predictions._apply import applied
from calib_jax.predictions._gate import cases_of
from calib_jax.predictions._job.cases import Cases, FittedOn, _places, _row_hashes
from calib_jax.predictions._job.gate import faults_of
from calib_jax.predictions._job.site import drift_of
from support import ROOT, allows

ROWS = 2000
TRIAGE = {"positive": "pos", "min_sensitivity": 0.95, "method": "none"}
triage = partial(cj.referral.certify_triage, positive=1, min_sensitivity=0.95)
pipeline_of = partial(cj.fit_pipeline, None, fit=cj.calibrators.fit_temperature)


def drawn(seed, rows=ROWS, mean=-1.0):
    """Log-odds, and labels that are drawn from them."""
    rng = np.random.default_rng(seed)
    odds = rng.normal(mean, 2, rows)
    return odds, 1 * (rng.random(rows) < expit(odds))


def logits_of(odds):
    return np.float32(np.stack([0 * odds, odds], axis=1))


def table(odds, labels=None, **columns):
    return from_arrays(logits_of(odds), labels, classes=["neg", "pos"], columns=columns)


def with_labels_at(kept, odds, labels, **columns):
    """As `read` gives it with `drop_missing`."""
    rows = table(odds[kept], labels[kept], **{name: x[kept] for name, x in columns.items()})
    return dataclasses.replace(rows, unlabelled_logits=logits_of(odds[~kept]))


EVERYONE = drawn(99, 100_000)


def at_prevalence(share, rng, rows=ROWS):
    odds, labels = EVERYONE
    count = rng.binomial(rows, share)
    return np.append(rng.choice(odds[labels == 1], count), rng.choice(odds[labels == 0], rows - count))


def sensitivity(model):
    return np.mean(EVERYONE[0][EVERYONE[1] == 1] >= model.triage.low)


@pytest.fixture(scope="module")
def model():
    return fit(table(*drawn(0)), **TRIAGE)[0]


def doors(odds, labels):
    """Each way to a promise."""
    estimator = LogisticRegression().fit(drawn(5)[0][:, None], drawn(5)[1])
    estimator.coef_[:], estimator.intercept_[:] = 1, 0
    classifier = cj.sklearn.CalibratedClassifier(FrozenEstimator(estimator), fit=cj.calibrators.fit_identity)
    others = drawn(7)
    return [
        lambda: fit(table(odds, labels), **TRIAGE),
        lambda: pipeline_of(logits_of(odds), labels, decision=triage),
        lambda: fit(table(*others), method="none")[0].with_decision(triage, logits_of(odds), labels),
        lambda: pipeline_of(logits_of(others[0]), others[1]).with_decision(triage, None, logits_of(odds), labels),
        lambda: classifier.set_params(decision=triage).fit(odds[:, None], labels),
    ]


@pytest.mark.parametrize("column", ["patient_id", "LesionID"])
def test_a_repeated_id_groups_the_rows_and_says_so(column):
    odds, labels = (x.repeat(10) for x in drawn(1, 200))
    ids = np.char.add("P", (np.arange(ROWS) // 10).astype(str))
    rows = table(odds + np.arange(ROWS) * 1e-6, labels, **{column: ids})
    with pytest.warns(cj.CalibrationWarning, match=f"200 values of '{column}', so they are grouped"):
        found, _ = fit(rows, **TRIAGE)
    assert found.triage.grouped and found.triage.positives == labels.sum() // 10
    assert found.triage.low == fit(rows, group=column, **TRIAGE)[0].triage.low
    assert cases_of(rows, found).group_column == found.fitted_on.group_column == column
    ids[:20] = ""
    assert cases_of(table(odds, labels, **{column: ids})).units == 218


def test_oversampled_rows_stop_at_every_door_and_groups_count_each_once():
    odds, labels = drawn(2, 400, mean=-3)
    chances = 1 / np.bincount(labels)[labels]
    rows = np.random.default_rng(0).choice(400, ROWS, p=chances / chances.sum())
    for door in doors(odds[rows], labels[rows]):
        with pytest.raises(ValueError, match=r"repeat another row's scores.*groups="):
            door()
    grouped = pipeline_of(logits_of(odds[rows]), labels[rows], decision=triage, groups=rows)
    assert grouped.decision.positives == labels.sum() < 59 and not grouped.decision.certified


@pytest.mark.parametrize("cut", [0, -1])
def test_labels_that_are_predictions_earn_no_promise_and_no_update(cut, model):
    odds, _ = drawn(3)
    for door in [*doors(odds, 1 * (odds > cut)), lambda: update(model, table(odds, 1 * (odds > cut)))]:
        with pytest.raises(ValueError, match="own predictions"):
            door()


@pytest.mark.slow
def test_labels_missing_by_score_stop_unless_the_weights_undo_it(model, tmp_path):
    odds, labels = drawn(4, 5000)
    chances = np.where(odds > logit(0.3), 1, 0.2)
    kept = np.random.default_rng(0).random(5000) < chances
    rows = with_labels_at(kept, odds, labels, ones=np.ones(5000), right=1 / chances, wrong=1 / chances**0.5)
    for column, advice in ((None, "pass weight_column="), ("ones", "correct the weights"), ("wrong", "correct the")):
        judging = partial(cj.predictions.evaluate, rows, model), partial(cj.predictions.compare, rows, rows)
        for door in (partial(fit, rows, **TRIAGE), partial(update, model, rows), *judging):
            with pytest.raises(ValueError, match=f"score differently.*{advice}"):
                door(weight_column=column)
    assert sensitivity(fit(rows, weight_column="right", **TRIAGE)[0]) > 0.95
    # The risk at each score is as it was, so calibrating is sound, and all cases are then no drift.
    calibrated, _ = fit(rows, method="temperature")
    assert calibrated.calibrator.temperature == approx(1, abs=0.1)
    assert not write_calibrated(tmp_path / "out.csv", table(drawn(5)[0]), calibrated).drifted


@pytest.mark.slow
def test_a_later_decision_needs_patients_if_the_fit_had_them():
    (odds, labels), (new_odds, new_labels) = drawn(0), drawn(1)
    pairs, decide = np.arange(ROWS) // 2, partial(cj.referral.certify_triage, positive=1, min_sensitivity=0.95)
    pipeline = cj.fit_pipeline(None, logits_of(odds), labels, groups=pairs, fit=cj.calibrators.fit_temperature)
    with pytest.raises(ValueError, match="Pass groups="):
        pipeline.with_decision(decide, None, logits_of(new_odds), new_labels)
    assert pipeline.with_decision(decide, None, logits_of(new_odds), new_labels, groups=pairs).decision.grouped


def test_fitted_rows_are_known_after_saving_in_any_order_in_part_and_among_others(tmp_path):
    (odds, labels), (new_odds, new_labels) = drawn(0), drawn(1)
    cj.save(tmp_path / "a.npz", pipeline_of(logits_of(odds), labels))
    pipeline, order = cj.load(tmp_path / "a.npz"), np.random.default_rng(0).permutation(ROWS)
    for own in (ROWS, ROWS // 2):
        rows = order[:own]
        mixed = np.append(odds[rows], new_odds[own:]), np.append(labels[rows], new_labels[own:])
        with pytest.raises(ValueError, match="among those that the model was fitted on"):
            pipeline.with_decision(triage, None, logits_of(mixed[0]), mixed[1])
    assert pipeline.with_decision(triage, None, logits_of(new_odds), new_labels).decision.certified
    few = FittedOn.of(Cases.of(logits_of(odds[:40]), labels[:40], None, None), ())
    assert few.share_seen(Cases.of(logits_of(odds[:400]), labels[:400], None, None)) == 0.1


def test_a_single_row_cannot_be_told_from_a_record():
    """The best test of a row is the vote of the sum that it would have gone to."""
    own, new = (Cases.of(logits_of(x), y, None, None) for x, y in (drawn(0), drawn(1)))
    tally = np.array(FittedOn.of(own, ()).tally)
    places = [_places(_row_hashes(cases), len(tally)) for cases in (own, new)]
    inside, outside = (signs * tally[place] for place, signs in places)
    assert np.mean(inside > np.quantile(outside, 0.99)) < 0.03
    assert FittedOn.of(own.take(np.arange(3)), ()).digest is None


def test_saving_an_old_model_again_drops_its_rows(tmp_path):
    sample = ROOT / "tests" / "samples" / "fitted_v3" / "model.npz"
    hashes = json.loads(str(np.load(sample)["structure"]))["fields"]["fitted_on"]["fields"]["sketch"]
    cj.save(tmp_path / "a.npz", cj.load(sample))
    header = str(np.load(tmp_path / "a.npz")["structure"])
    assert len(hashes) > 100 and not any(str(x) in header for x in hashes)


def test_no_method_that_keeps_scores_is_tried_unasked():
    keep_scores = ("venn-abers", "isotonic", "multiclass-isotonic", "temperature+isotonic")
    assert not any(cj.calibrators.METHODS[name]._is_worth_trying(10**7, c) for name in keep_scores for c in (2, 10))


@pytest.mark.slow
def test_no_default_sacrifices_the_positive_class(tmp_path):
    rows, (odds, labels) = table(*drawn(0, mean=-4)), drawn(1, mean=-4)
    options = {"positive": "pos", "method": "none"}
    with pytest.raises(ValueError, match=r"missing nearly every case of pos.*min_sensitivity=0\.95"):
        fit(rows, max_risk=0.1, **options)
    with pytest.raises(ValueError, match="by_class=True"):
        fit(rows, decision=partial(cj.conformal.fit, alpha=0.1), **options)
    both, _ = fit(rows, max_risk=0.1, min_sensitivity=0.9, coverage=0.9, **options)
    out = pd.DataFrame(dict(write_calibrated(tmp_path / "out.csv", table(odds), both)))
    as_negative = (out.referral == "accept") & (out.prediction == "neg")
    assert as_negative.mean() > 0.3 and set(out.decision[as_negative]) == {"rule out"}
    assert as_negative[labels == 1].mean() < 0.1 and out.set[labels == 1].str.contains("pos").mean() > 0.85


def test_after_drift_the_risks_are_written_and_every_case_is_referred(model, tmp_path):
    odds, path = drawn(1)[0] - 3, tmp_path / "out.csv"
    with pytest.warns(cj.CalibrationWarning, match=r"every one is referred.*despite_drift=True"):
        assert write_calibrated(path, table(odds), model).stopped
    assert set(pd.read_csv(path).decision) == {"refer"}
    assert_allclose(pd.read_csv(path).p_pos, expit(odds), atol=1e-6)
    with pytest.warns(cj.CalibrationWarning, match="no promise holds"):
        written = write_calibrated(path, table(odds), model, despite_drift=True)
    assert written.drifted and not written.stopped
    assert_array_equal(written["decision"] == "rule out", odds < model.triage.low)


@pytest.mark.slow
@allows("have drifted")
def test_a_new_prevalence_stops_only_the_promises_that_it_voids(model, tmp_path):
    rows = table(at_prevalence(0.8, np.random.default_rng(0)))
    assert "rule out" in write_calibrated(tmp_path / "out.csv", rows, model)["decision"]
    for goal, stops in (({"coverage_by_class": True}, False), ({}, True)):
        sets, _ = fit(table(*drawn(0)), method="none", coverage=0.8, **goal)
        assert (write_calibrated(tmp_path / "out.csv", rows, sets)["set_size"] == 2).all() == stops


def test_a_pipelines_call_stops_after_drift():
    (odds, labels), new = drawn(0), logits_of(drawn(1)[0] - 3)
    pipeline = pipeline_of(logits_of(odds), labels, decision=triage)
    with pytest.raises(ValueError, match="despite_drift=True"):
        pipeline(None, new)
    with pytest.warns(cj.CalibrationWarning, match="drifted"):
        assert_array_equal(pipeline(None, new, despite_drift=True), pipeline(None, new, check_drift=False))
    with pytest.warns(cj.CalibrationWarning, match="mean probability"):
        pipeline(None, logits_of(at_prevalence(0.8, np.random.default_rng(0))))


def case_control(seed, column):
    odds, labels = drawn(seed, 4600)
    chances = np.where(labels, 1, 0.1)
    kept = np.random.default_rng(seed + 50).random(4600) < chances
    return table(odds[kept], labels[kept], **{column: 1 / chances[kept]})


@pytest.mark.parametrize("column", ["sampling_weight", "IPW", "sampleWeight", "weight"])
def test_sampling_weights_that_nobody_names_stop(column, model):
    rows = case_control(0, column)
    for door in (partial(fit, rows, method="none"), partial(update, model, rows)):
        with pytest.raises(ValueError, match=f"weight_column='{column}'"):
            door()


@pytest.mark.parametrize("column", ["sampling_weight", "SurveyWeights", "ipw", "weight_sampling", "weights"])
def test_a_files_sampling_weights_are_not_taken_for_scores(column, saved):
    odds, labels = drawn(1)
    weights = {column: np.where(labels, 1.5, 12.5), "label": np.where(labels, "W", "N")}
    for scores in ({"p_W": expit(odds)}, {"p_N": expit(-odds), "p_W": expit(odds)}):
        found = cj.predictions.read(saved(pd.DataFrame(scores | weights)))
        assert found.score_columns == tuple(scores)
        with pytest.raises(ValueError, match=f"weight_column='{column}'"):
            fit(found, method="none")


def test_apply_says_that_it_groups_by_a_repeated_id(model, tmp_path):
    with pytest.warns(cj.CalibrationWarning, match="5 values of 'scan_id', so they are grouped"):
        write_calibrated(tmp_path / "out.csv", table(drawn(1)[0], scan_id=np.arange(ROWS) % 5), model)


def test_a_body_weight_is_no_sampling_weight():
    (odds, labels), rng = drawn(0), np.random.default_rng(1)
    kilos = np.round(rng.normal(70 + 15 * labels, 10))
    for columns in (
        {"weight": kilos},
        {"weight": kilos.round(-1)},
        {"birth_weight": np.char.add(kilos.astype(str), " kg")},
    ):
        assert cases_of(table(odds, labels, **columns)).weight_column is None


@pytest.mark.slow
def test_an_update_keeps_the_models_weights():
    weighted, _ = fit(case_control(0, "w"), method="none", weight_column="w")
    updated = update(weighted, case_control(1, "w"))
    assert np.exp(updated(logits_of(drawn(2)[0])))[:, 1].mean() == approx(EVERYONE[1].mean(), abs=0.03)
    assert not applied(case_control(2, "w"), weighted).drift.signs


def test_labels_of_one_class_stop(model):
    rows = table(drawn(0)[0], np.zeros(ROWS, int))
    with pytest.raises(ValueError, match=r"Every label is 'neg'.*prevalence="):
        update(model, rows)
    with pytest.raises(ValueError, match="Every label is 'neg'"):
        fit(rows, method="temperature")


@pytest.mark.parametrize(("positives", "share"), [(3000, 0.2), (300, 1 / 3), (180, 0.5)])
def test_the_calibrators_part_grows_with_the_rarity_of_a_class(positives, share):
    assert 1 - rows_for_a_decision(np.arange(6000), np.arange(6000) < positives, 0).mean() == approx(share)


def test_what_gives_other_results_has_another_fingerprint(tmp_path):
    pipeline = cj.load(ROOT / "tests" / "samples" / "fitted_v3" / "pipeline.npz")
    triage, sets = pipeline.decisions
    others = [
        pipeline,
        dataclasses.replace(pipeline, pool=cj.ensembles._pools.by_value(cj.ensembles.logit_pool)),
        dataclasses.replace(pipeline, pool=lambda logits: logits[0]),
        dataclasses.replace(pipeline, decision=(triage, dataclasses.replace(sets, keep_top_class=True))),
        *(dataclasses.replace(pipeline, views=(x,), view_weights=(0.5, 0.5)) for x in cj.augment.shifts()[:2]),
    ]
    assert len({each._fingerprint() for each in others}) == len(others)
    assert pipeline._fingerprint() == "70f56fea2974"
    cj.save(tmp_path / "a.npz", others[1])
    assert cj.load(tmp_path / "a.npz")._fingerprint() == others[1]._fingerprint()


def sound_sample(seed, rows):
    """In turn: plain, rounded to two digits, with a third unlabelled at random, and sampled by score with weights."""
    (odds, labels), rng = drawn(seed, rows), np.random.default_rng([seed, 1])
    columns = {"weight": np.round(rng.normal(70 + 5 * labels, 10)), "sample_weight": rng.integers(1, 4, rows)}
    if seed % 4 < 2:
        odds = logit(expit(odds).round(2).clip(0.005, 0.995)) if seed % 4 else odds
        return table(odds, labels, **columns), None
    chances = np.full(rows, 2 / 3) if seed % 4 == 2 else np.where(odds > logit(0.3), 1, 0.2)
    kept = rng.random(rows) < chances
    return with_labels_at(kept, odds, labels, w=1 / chances), "w" if seed % 4 == 3 else None


def stop_rate(rows, samples):
    """The share of sound samples that would earn no promise from a model that was fitted on others."""

    def stops(seed):
        odds, labels = drawn(seed + samples, rows)
        record = FittedOn.of(Cases.of(logits_of(odds), labels, None, None), ())
        predictions, weight_column = sound_sample(seed, rows)
        try:
            cases = cases_of(predictions, weight_column=weight_column)
        except ValueError:
            return True
        return bool(faults_of(cases, record, cases.logits))

    return np.mean([stops(seed) for seed in range(samples)])


def drift_rates(samples):
    """The shares of batches that stop a triage: sound ones, those at other prevalences, and those 3 too low."""
    rng, stops = np.random.default_rng(0), []
    for seed in range(samples):
        model, _ = fit(table(*drawn(seed)), method="none")
        batches = drawn(seed + samples, 200)[0], at_prevalence(rng.uniform(0.01, 0.9), rng, 200)
        outputs = (log_softmax(logits_of(odds), axis=1) for odds in (*batches, batches[0] - 3))
        stops.append([drift_of(model, output, output).stops for output in outputs])
    return np.mean(stops, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [60, 600])
def test_at_most_one_sound_sample_in_a_hundred_stops(rows):
    assert stop_rate(rows, 600) <= 0.01


@pytest.mark.slow
def test_sound_batches_are_decided_at_any_prevalence():
    sound, other_prevalence, too_low = drift_rates(200)
    assert sound <= 0.01 and other_prevalence <= 0.01 and too_low == 1


@pytest.mark.slow
def test_no_real_file_stops(shared):
    for path in (shared / "predictions").glob("*.csv"):
        assert faults_of(cases_of(cj.predictions.read(path))) == [], path
    for path in (*(shared / "classifiers").glob("*.npz"), *(shared / "logits").glob("*.npz")):
        with np.load(path) as file:
            assert faults_of(Cases.of(file["logits"], file["labels"], None, None)) == [], path
    for path in (shared / "shifted").glob("*.npz"):
        with np.load(path) as file:
            for logits, labels in (("val", "val_labels"), ("clean", "labels")):
                assert faults_of(Cases.of(file[logits], file[labels], None, None)) == [], path
    with np.load(shared / "multilabel" / "chest14.npz") as file:
        for odds, labels in zip(file["logits"].T, file["labels"].T, strict=True):
            assert faults_of(Cases.of(logits_of(odds), labels, file["patient"], None)) == []
    for name in ("vienna", "simulated_rare"):
        val, test = (cj.predictions.read(shared / "predictions" / f"{name}_{part}.csv") for part in ("val", "test"))
        model, _ = fit(val, method="temperature", group=cases_of(val).group_column)
        cases = cases_of(test, model)
        assert not applied(test, model).drift.signs and not faults_of(cases, model.fitted_on, cases.logits)


if __name__ == "__main__":
    print({rows: stop_rate(rows, 4000) for rows in (60, 200, 2000)}, drift_rates(1000))
