"""`sklearn.CalibratedClassifier`."""

import functools

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.datasets import make_classification
from sklearn.ensemble import BaggingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    RepeatedStratifiedKFold,
    cross_val_predict,
    cross_validate,
)
from sklearn.multiclass import OneVsOneClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import estimator_checks_generator

import calib_jax as cj
from calib_jax.sklearn import CalibratedClassifier
from support import best_temperature, nll

X, Y = make_classification(120, 6, n_informative=4, n_classes=4, n_clusters_per_class=1, flip_y=0.2, random_state=0)
OTHER_ROWS = {"n_samples": 60, "n_features": 6, "n_informative": 4, "n_classes": 4, "random_state": 1}
NAMES = np.array(["ant", "bee", "cat", "dog"])
Tempered = functools.partial(CalibratedClassifier, fit=cj.calibrators.fit_temperature)
# Not `parametrize_with_checks`, whose names hold the fit's address and so differ between workers.
CHECKS = list(estimator_checks_generator(Tempered(LogisticRegression())))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::calib_jax.CalibrationWarning", "ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore:The least populated class", "ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(("estimator", "check"), CHECKS, ids=[check.func.__name__ for _, check in CHECKS])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_the_default_calibrator_counts_a_row_once_whatever_its_weights_scale_copies_or_folds():
    def probs(X=X, y=Y, **options):
        frozen = FrozenEstimator(LogisticRegression().fit(*make_classification(**OTHER_ROWS)))
        return CalibratedClassifier(frozen).fit(X, y, **options).predict_proba(X[[0, -1]])

    for weight in (10, 10.000001, 0.3):
        assert_allclose(probs(sample_weight=np.full(120, weight)), probs(), atol=1e-6)
    counts = 1 + np.arange(120) % 4
    assert_array_equal(probs(X.repeat(counts, axis=0), Y.repeat(counts)), probs(sample_weight=counts))


@pytest.mark.parametrize("weights", [None, 1 + np.arange(120) % 2 * 9.0])
def test_repeated_folds_add_no_evidence(weights):
    totals = []

    def fit(logits, labels, weights):
        totals.append(weights.sum())
        return cj.calibrators.Chain((), 4)

    for cv in (3, RepeatedStratifiedKFold(n_splits=3, n_repeats=4, random_state=0)):
        CalibratedClassifier(GaussianNB(), fit=fit, cv=cv).fit(X, Y, weights)
    assert_allclose(totals, 120 if weights is None else weights.sum() ** 2 / (weights**2).sum(), rtol=1e-5)


@pytest.mark.slow
def test_a_decision_speaks_of_labels_and_not_of_their_positions():
    triage = functools.partial(cj.referral.certify_triage, positive=1, min_sensitivity=0.8)
    classifier = CalibratedClassifier(GaussianNB(), fit=cj.calibrators.fit_identity, decision=triage).fit(X, 1 + Y % 2)
    assert "for class 2" in str(classifier.decision_) and "class 2" in classifier.decision_.promises()[0].name


class Wrapper(ClassifierMixin, BaseEstimator):
    """It shows none of the settings of what is inside."""

    def fit(self, X, y):
        self.inner_ = SVC(decision_function_shape="ovo").fit(X, y)
        self.classes_ = self.inner_.classes_
        return self

    def decision_function(self, X):
        return self.inner_.decision_function(X)

    def predict(self, X):
        return self.inner_.predict(X)


@pytest.mark.parametrize("classes", [3, 4])
def test_scores_for_pairs_of_classes_are_refused_however_they_are_wrapped(classes):
    x, y, pairs = X[classes > Y], Y[classes > Y], SVC(decision_function_shape="ovo")
    bagged = BaggingClassifier(pairs, n_estimators=2, bootstrap=False)
    for estimator in (Wrapper(), make_pipeline(GridSearchCV(pairs, {"C": [1]})), FrozenEstimator(bagged.fit(x, y))):
        with pytest.raises(ValueError, match="decision_function_shape='ovr'"):
            Tempered(estimator).fit(x, y)
    for estimator in (SVC(), OneVsOneClassifier(pairs)):
        classifier = CalibratedClassifier(estimator, fit=cj.calibrators.fit_identity).fit(x, y)
        assert classifier.score(x, y) > 0.6


def test_it_is_calibrated_on_unseen_rows_and_averages_its_copies():
    unseen = cross_val_predict(LogisticRegression(), X, Y, method="decision_function")
    temperature = best_temperature(lambda t: nll(unseen / t, Y))
    copies = cross_validate(LogisticRegression(), X, Y, return_estimator=True)["estimator"]
    expected = np.mean([softmax(copy.decision_function(X) / temperature, axis=1) for copy in copies], axis=0)
    classifier = Tempered(LogisticRegression()).fit(X, NAMES[Y])
    assert_allclose(classifier.predict_proba(X), expected, atol=1e-4)
    assert_array_equal(classifier.predict(X), NAMES[expected.argmax(axis=1)])
    assert not hasattr(classifier, "decide")


def test_a_frozen_estimator_is_not_trained_and_may_know_more_classes():
    trained = LogisticRegression().fit(X, NAMES[Y])
    rows = Y != 1
    classifier = Tempered(FrozenEstimator(trained)).fit(X[rows], NAMES[Y][rows])
    expected = best_temperature(lambda t: nll(trained.decision_function(X[rows]) / t, Y[rows]))
    assert_allclose(classifier.calibrator_.temperature, expected, rtol=1e-4)
    assert classifier.classes_.tolist() == NAMES.tolist()
    with pytest.raises(ValueError, match="two classes or more"):
        Tempered(FrozenEstimator(trained)).fit(X[Y == 1], NAMES[Y][Y == 1])


@pytest.mark.parametrize("weights", [np.arange(120) % 3, 0.1 + np.arange(120) % 7 / 3, 10 + np.arange(120) % 5])
def test_weights_reach_the_estimator_and_the_calibrator(weights):
    inner, splits = make_pipeline(StandardScaler(), LogisticRegression()), list(KFold(3).split(X))
    scores = []
    for train, test in ((train[weights[train] > 0], test) for train, test in splits):
        copy = clone(inner).fit(X[train], Y[train], logisticregression__sample_weight=weights[train])
        scores.append(copy.decision_function(X[test]))
    logits = np.concatenate(scores)
    expected = best_temperature(lambda t: -weights @ np.log(softmax(logits / t, axis=1)[np.arange(120), Y]))
    assert_allclose(Tempered(inner, cv=splits).fit(X, Y, weights).calibrator_.temperature, expected, rtol=1e-4)


class Remembering(ClassifierMixin, BaseEstimator):
    """Its one feature is a row's number, which its scores give away. It refuses a patient that it has seen."""

    def fit(self, X, y):
        self.classes_, self.patients_ = np.unique(y), set(X[:, 0] // 3)
        return self

    def decision_function(self, X):
        assert not self.patients_ & set(X[:, 0] // 3)
        return X[:, :1] * [0.01, 0, 0, 0] - 2


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("cv", [3, GroupKFold(3)])
def test_the_decision_gets_patients_that_nothing_was_fitted_on(frozen, cv):
    seen = {}

    def record(name, logits, labels, **options):
        seen[name] = np.rint(100 * (logits[:, 0] - logits[:, 1])).astype(int)
        assert_array_equal(labels, Y[seen[name]])
        seen["groups"] = options.get("groups")
        return cj.calibrators.Chain((), 4)

    estimator = FrozenEstimator(Remembering().fit(np.full((4, 1), -3), range(4))) if frozen else Remembering()
    fit, decision = functools.partial(record, "calibrator"), functools.partial(record, "decision")
    patients = np.char.add("p", (np.arange(120) // 3).astype(str))
    CalibratedClassifier(estimator, fit=fit, decision=decision, cv=cv).fit(np.arange(120)[:, None], Y, groups=patients)
    assert sorted([*seen["calibrator"], *seen["decision"]]) == list(range(120)) and len(seen["decision"]) == 60
    assert not set(patients[seen["calibrator"]]) & set(patients[seen["decision"]])
    assert_array_equal(seen["groups"], patients[seen["decision"]])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The least populated class", "ignore::calib_jax.CalibrationWarning")
def test_in_a_pipeline_in_a_search_and_through_joblib(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcdef"), index=np.arange(120)[::-1])
    inner = Tempered(LogisticRegression(), decision=functools.partial(cj.conformal.fit, alpha=0.2))
    grid = {
        "calibratedclassifier__fit": [cj.calibrators.fit_temperature, cj.calibrators.fit_identity],
        "calibratedclassifier__estimator__C": [0.1],
    }
    steps = make_pipeline(StandardScaler().set_output(transform="pandas"), inner)
    search = GridSearchCV(steps, grid, scoring="neg_log_loss", cv=2, error_score="raise")
    search.fit(frame, pd.Series(NAMES[Y], frame.index, dtype="category"))
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    joblib.dump(search.best_estimator_, tmp_path / "a.joblib")
    loaded = joblib.load(tmp_path / "a.joblib")
    assert_array_equal(loaded.predict_proba(frame), search.predict_proba(frame))
    assert loaded[-1].feature_names_in_.tolist() == list("abcdef")
    scaled = loaded[:-1].transform(frame)
    assert_array_equal(loaded[-1].decide(scaled), loaded[-1].decision_(np.log(loaded.predict_proba(frame))))


@pytest.mark.slow
def test_groups_are_routed_to_it():
    with sklearn.config_context(enable_metadata_routing=True):
        classifier = CalibratedClassifier(Remembering(), fit=cj.calibrators.fit_identity, cv=3)
        classifier.set_fit_request(groups=True)
        fitted = make_pipeline(classifier).fit(np.arange(120)[:, None], Y, groups=np.arange(120) // 3)
    assert len(fitted[-1].estimators_) == 3


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize("estimator", [DecisionTreeClassifier(random_state=0), KNeighborsClassifier(), SVC()])
def test_zeros_and_a_class_that_a_fold_lacks_leave_no_probability_at_zero(estimator):
    labels = np.where((Y == 3) & (np.arange(120) != np.argmax(Y == 3)), 0, Y)
    probs = Tempered(estimator).fit(X, labels).predict_proba(X)
    assert probs.shape == (120, 4) and probs.min() > 0 and np.mean(probs.argmax(axis=1) == labels) > 0.6


@pytest.mark.parametrize(
    ("classifier", "options", "message"),
    [
        (Tempered(LinearRegression()), {}, "decision_function or predict_proba"),
        (Tempered(SVC(decision_function_shape="ovo")), {}, "decision_function_shape='ovr'"),
        (Tempered(SVC(kernel="precomputed")), {}, "FrozenEstimator"),
        (Tempered(FrozenEstimator(GaussianNB().fit(X, Y % 2))), {}, r"the estimator knows \[0, 1\]"),
        (Tempered(GaussianNB(), cv=KFold(3)), {"groups": np.arange(120) % 10}, "also trains on"),
        (Tempered(GaussianNB()), {"sample_weight": -np.ones(120)}, "row 0 is -1"),
        (Tempered(GaussianNB(), decision=0.05), {}, "decision must be a function"),
        (CalibratedClassifier(GaussianNB(), fit="sigmoid"), {}, "fit must be a function"),
    ],
)
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_mistakes_are_named(classifier, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        classifier.fit(X, Y, **options)
