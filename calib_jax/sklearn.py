"""Calibration and decisions as a scikit-learn classifier."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, _safe_indexing, assert_all_finite, check_random_state, get_tags, indexable
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, has_fit_parameter

from calib_jax._core.checks import warn
from calib_jax._core.progress import progress_bar
from calib_jax._core.weights import (
    assign_folds,
    effective_size,
    group_codes,
    is_mask,
    rows_for_a_decision,
    weights_as_evidence,
)
from calib_jax.base import Fit
from calib_jax.calibrators import fit_bayesian
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._job.gate import check_for_a_promise
from calib_jax.predictions._job.job import decided, with_equal_chances
from calib_jax.predictions._read.kinds import to_logits, with_zeros_raised

__all__ = ["CalibratedClassifier"]

_MOST_COPIES = 5  # more rows with equal scores show that the estimator has ties


class CalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """A classifier whose probabilities are calibrated, and which can make a decision with a guarantee.

    It trains `estimator` once for each fold, and fits one calibrator on the scores that each copy gives the rows that
    it has not seen. A prediction is the mean of the copies' calibrated probabilities. A `FrozenEstimator` is not
    trained again, so give it rows that it has not seen.

    Args:
        estimator: a classifier with `decision_function` or `predict_proba`. The first is preferred.
        fit: the calibrator's.
        decision: `decision(log_probs, labels)`, such as `partial(referral.certify, max_risk=0.05)`. Its classes are
            positions in `classes_`. It gets rows that nothing else is fitted on: a random half, or with a
            `FrozenEstimator` all but the calibrator's part, as in docs/decisions.md.
        cv: the number of stratified folds, or a scikit-learn splitter, or a list of splits.
        random_state: fixes the decision's rows.

    Attributes:
        classes_: the labels, in the order of `predict_proba`'s columns.
        estimators_: the trained copies, or the frozen estimator alone.
        calibrator_: what `fit` returned.
        decision_: what `decision` returned, or None. Printing it states its promise.

    Examples:
        >>> from sklearn.datasets import load_breast_cancer
        >>> from sklearn.naive_bayes import GaussianNB
        >>> X, y = load_breast_cancer(return_X_y=True)
        >>> classifier = cj.sklearn.CalibratedClassifier(GaussianNB()).fit(X[:500], np.array(["ill", "well"])[y[:500]])
        >>> classifier.predict(X[-2:]).tolist(), classifier.predict_proba(X[-2:]).shape
        (['ill', 'well'], (2, 2))
    """

    def __init__(
        self,
        estimator: Any,
        *,
        fit: Fit = fit_bayesian,
        decision: Callable[..., Any] | None = None,
        cv: Any = 5,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self._fit_calibrator = fit
        self.decision = decision
        self.cv = cv
        self.random_state = random_state

    # The parameter `fit` has the name of a method, so it is kept under another.
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__("_fit_calibrator" if name == "fit" else name, value)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """List the parameters, as scikit-learn's searches and `clone` need them.

        Returns:
            The constructor's arguments by name, and with `deep` those of `estimator` too.
        """
        return super().get_params(deep) | {"fit": self._fit_calibrator}

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train, calibrate and fit the decision.

        Args:
            X: whatever `estimator` takes, such as a DataFrame.
            y: [N] labels, which may be strings.
            sample_weight: [N], the weights of a sample, whose scale means nothing to the calibrator. Weight 0 leaves a
                row out. The probabilities and any guarantee are for the weighted population, so do not use it to
                balance classes. A decision keeps each row with a chance in proportion to its weight.
            groups: [N] patient ids. A patient is never split between folds, or between the decision and the rest.

        Returns:
            This classifier, fitted.
        """
        self._check_parameters()
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        X, y = indexable(X, y)
        weights, codes = _checked_weights(sample_weight, len(y)), np.asarray(group_codes(groups, len(y)))
        used = np.ones(len(y), bool) if weights is None else weights > 0
        is_frozen = isinstance(self.estimator, FrozenEstimator)
        classes = np.asarray(self.estimator.classes_) if is_frozen else np.unique(y[used])
        labels = np.where(used, _positions(y, classes), 0)
        _check_classes(y, labels, classes, used)
        seed = check_random_state(self.random_state).randint(2**31)
        held_out = self._rows_for_the_decision(codes, labels, used, is_frozen, seed)

        if is_frozen:
            folds = [(self.estimator, np.flatnonzero(used & ~held_out))]
        else:
            splits = list(_splits(self.cv, X, y, None if groups is None else codes, used & ~held_out))
            folds = _trained(self.estimator, X, y, weights, splits)
        for copy, unseen in folds:
            _check_one_score_a_class(copy, _safe_indexing(X, unseen))
        rows = np.concatenate([unseen for _, unseen in folds])
        logits = np.concatenate([_logits(copy, _safe_indexing(X, unseen), classes) for copy, unseen in folds])
        finest_gap = _finest_gap(logits)
        logits = with_zeros_raised(logits, [finest_gap])
        *evidence, counts = _as_evidence(logits, labels, np.ones(len(y)) if weights is None else weights, rows)
        self.calibrator_ = jax.device_get(self._fit_calibrator(*evidence, weights=counts))
        self.classes_, self.estimators_, self._finest_gap = classes, [copy for copy, _ in folds], finest_gap

        self.decision_ = None
        if self.decision is not None:
            rows = np.flatnonzero(held_out)
            by_row = (None if x is None else np.asarray(x)[rows] for x in (groups, weights))
            cases = Cases.of(self._log_probs(_safe_indexing(X, rows)), labels[rows], *by_row)
            check_for_a_promise(cases)
            made = decided([self.decision], cases, with_equal_chances(cases, seed), tuple(map(str, classes)))
            self.decision_ = jax.device_get(made[0])
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict each class's probability for the N rows of `X`.

        Returns:
            Calibrated probabilities [N, C], in the order of `classes_`.
        """
        probs = np.exp(self._log_probs(X), dtype=float)
        return probs / probs.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Predict a label for each of the N rows of `X`.

        Returns:
            The labels [N] with the highest calibrated probability, which need not be those that `estimator` predicts.
        """
        best = self.predict_proba(X).argmax(axis=1)  # first, as it says so if this is not fitted
        return self.classes_[best]

    @available_if(lambda self: self.decision is not None)
    def decide(self, X: Any) -> np.ndarray:
        """Apply the decision to the N rows of `X`.

        Returns:
            For a triage, integers [N]: 0 to rule out, 1 to refer and 2 to rule in. For a certificate, booleans [N] that
            are True to accept. For conformal sets, booleans [N, C].
        """
        log_probs = self._log_probs(X)
        if self.decision_ is None:
            raise ValueError("This was fitted without a decision. Call fit again.")
        # `decision` may return any object, such as a plain function of the log-probabilities.
        return np.asarray(getattr(self.decision_, "decide", self.decision_)(log_probs))

    @property
    def n_features_in_(self) -> int:
        return self.estimators_[0].n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.estimators_[0].feature_names_in_

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.input_tags = inner.input_tags
        if inner.classifier_tags is not None:
            tags.classifier_tags.multi_class = inner.classifier_tags.multi_class
        return tags

    def _check_parameters(self) -> None:
        if not callable(self._fit_calibrator):
            raise TypeError(f"fit must be a function such as calibrators.fit_platt, got {self._fit_calibrator!r}.")
        if self.decision is not None and not callable(self.decision):
            raise TypeError(
                f"decision must be a function such as partial(certify, max_risk=0.05), got {self.decision}."
            )
        if not (hasattr(self.estimator, "decision_function") or hasattr(self.estimator, "predict_proba")):
            raise TypeError(
                f"estimator must be a classifier with decision_function or predict_proba: {self.estimator}."
            )
        if get_tags(self.estimator).input_tags.pairwise and not isinstance(self.estimator, FrozenEstimator):
            raise ValueError("A precomputed kernel cannot be cross-fitted. Train it, and wrap it in FrozenEstimator.")

    def _rows_for_the_decision(
        self, codes: np.ndarray, labels: np.ndarray, used: np.ndarray, is_frozen: bool, seed: int
    ) -> np.ndarray:
        held_out = np.zeros(len(used), bool)
        if self.decision is None:
            return held_out
        units = np.asarray(group_codes(codes[used], int(used.sum())))
        if units.max() < 1:
            raise ValueError("A decision is fitted on other rows than the calibrator, so one row or group is too few.")
        held_out[used] = (
            rows_for_a_decision(units, labels[used], seed) if is_frozen else assign_folds(units, 2, seed) == 1
        )
        return held_out

    def _log_probs(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "calibrator_")
        logits = (with_zeros_raised(_logits(copy, X, self.classes_), [self._finest_gap]) for copy in self.estimators_)
        each = np.array([self.calibrator_(x) for x in logits], float)
        return np.float32(np.logaddexp.reduce(each) - np.log(len(each)))  # type: ignore[return-value]


def _checked_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, float)
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape [{rows}], one weight a row, got {weights.shape}.")
    bad = ~(np.isfinite(weights) & (weights >= 0))
    if bad.any():
        raise ValueError(f"sample_weight must be finite and non-negative, but row {bad.argmax()} is {weights[bad][0]}.")
    if not weights.any():
        raise ValueError("sample_weight must leave at least one row, but every weight is zero.")
    return weights


def _positions(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """-1 for a label that is none of the classes."""
    known = {label: position for position, label in enumerate(classes.tolist())}
    return np.array([known.get(label, -1) for label in np.asarray(labels).tolist()], np.int32)


def _check_classes(y: np.ndarray, labels: np.ndarray, classes: np.ndarray, used: np.ndarray) -> None:
    if (count := len(np.unique(y[used]))) < 2:
        raise ValueError(f"y must hold two classes or more, but it has {count} class(es) in the rows used.")
    if (labels < 0).any():
        row = labels.argmin()
        raise ValueError(f"y holds {y.tolist()[row]!r} in row {row}, but the estimator knows {classes.tolist()}.")


def _splits(cv: Any, X: Any, y: np.ndarray, codes: np.ndarray | None, used: np.ndarray) -> Iterator[tuple]:
    """Rows to train on and rows to score, among those that are `used`."""
    rows = np.flatnonzero(used)
    if cv is None or isinstance(cv, numbers.Integral):
        folds = 5 if cv is None else int(cv)
        if codes is None:
            splitter = StratifiedKFold(min(folds, max(np.unique_counts(y[rows]).counts.max(), 2)))
            within = splitter.split(rows, y[rows])
        else:
            within = StratifiedGroupKFold(folds).split(rows, y[rows], codes[rows])
        yield from ((rows[train], rows[test]) for train, test in within if len(test))
        return
    for split in check_cv(cv, y, classifier=True).split(X, y, codes):
        train, test = (np.intersect1d(np.arange(len(y))[part], rows) for part in split)
        shared = np.intersect1d(train, test) if codes is None else np.intersect1d(codes[train], codes[test])
        if len(shared):
            raise ValueError("cv scores a row or a group that it also trains on. Give a number, or a GroupKFold.")
        if len(test):
            yield train, test


def _trained(estimator: Any, X: Any, y: np.ndarray, weights: np.ndarray | None, splits: list[tuple]) -> list[tuple]:
    """A copy of the estimator for each split, with the rows that it has not seen."""
    if not splits:
        raise ValueError("cv must give at least one split with rows to score.")
    keyword = None if weights is None else _keyword_for_weights(estimator)
    if weights is not None and keyword is None and not is_mask(weights):
        warn(f"{type(estimator).__name__} takes no sample_weight, so only the calibrator is weighted.")
    folds = []
    with progress_bar("Training", len(splits)) as bar:
        for train, test in splits:
            weighting = {} if weights is None or keyword is None else {keyword: weights[train]}
            folds.append((clone(estimator).fit(_safe_indexing(X, train), y[train], **weighting), test))
            bar.update()
    return folds


def _keyword_for_weights(estimator: Any) -> str | None:
    if not isinstance(estimator, Pipeline):
        return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None
    name, last = estimator.steps[-1]
    keyword = _keyword_for_weights(last)
    return keyword if keyword is None or get_config()["enable_metadata_routing"] else f"{name}__{keyword}"


def _logits(estimator: Any, X: Any, classes: np.ndarray) -> np.ndarray:
    """[N, C], with -inf for a zero probability and for a class that the estimator has not seen."""
    if hasattr(estimator, "decision_function"):
        scores, kind = np.asarray(estimator.decision_function(X), float), "logits"
    elif hasattr(estimator, "predict_log_proba"):  # naive Bayes keeps its digits there
        with np.errstate(divide="ignore"):
            scores, kind = np.asarray(estimator.predict_log_proba(X), float), "logits"
    else:
        scores, kind = np.asarray(estimator.predict_proba(X), float), "probs"
    logits = np.full((len(scores), len(classes)), -np.inf, np.float32)
    known = _positions(estimator.classes_, classes)
    logits[:, known] = to_logits(scores.reshape(len(scores), -1), kind) if len(known) > 1 else 0
    return logits


def _check_one_score_a_class(estimator: Any, X: Any) -> None:
    """Refuse a column for each pair of classes. Three classes have three pairs, so there the predictions must tell."""
    classes = len(estimator.classes_)
    if classes < 3 or not hasattr(estimator, "decision_function"):
        return
    scores = np.asarray(estimator.decision_function(X), float)
    are_pairs = scores.shape[1:] != (classes,)
    if not are_pairs and classes == 3 and hasattr(estimator, "predict"):
        predicted, (first, second) = _positions(estimator.predict(X), estimator.classes_), np.triu_indices(3, 1)
        by_vote = np.eye(3)[np.where(scores > 0, first, second)].sum(axis=1).argmax(axis=1)
        are_pairs = np.sum(by_vote != predicted) < np.sum(scores.argmax(axis=1) != predicted) / 2
    if are_pairs:
        raise ValueError(
            "estimator's decision_function does not score each class, but pairs of them. Give it, or the classifier "
            "inside it, decision_function_shape='ovr'."
        )


def _finest_gap(logits: np.ndarray) -> float:
    """A zero is a vote that no tree cast, so it counts as somewhat less than the least probability that was seen."""
    gaps = logits - logits.max(axis=1, keepdims=True)
    return float(gaps.min(where=gaps > -np.inf, initial=-1))


def _as_evidence(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The logits, labels and weights to calibrate on, in an order of their own. `rows` says whose the logits are.

    A row is one piece of evidence however many folds score it. A few copies of a row are that row with their summed
    weight, so that they give the same fit as the weight does.
    """
    labels, shares = labels[rows], weights[rows] / np.bincount(rows)[rows]
    distinct, kind, copies = np.unique(np.c_[labels, logits], axis=0, return_inverse=True, return_counts=True)
    if len(np.unique(rows)) == len(rows) and copies.max() <= _MOST_COPIES:
        counts = weights_as_evidence(np.bincount(kind, shares))
        return distinct[:, 1:].astype(np.float32), distinct[:, 0].astype(np.int32), counts
    order, evidence = np.argsort(kind, kind="stable"), effective_size(weights[np.unique(rows)])
    return logits[order], labels[order], (shares[order] * (evidence / shares.sum())).astype(np.float32)
