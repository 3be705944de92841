"""What is kept of a validation set, in order to judge other sites."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, as_logits, is_concrete, warn
from calib_jax._core.compiling import compiled
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import ROWS, PerRow, on_labelled, on_unlabelled, spoilt_unless
from calib_jax._core.numerics import HUGE, as_counts, materialised
from calib_jax._core.status import Status, status_if
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import group_codes
from calib_jax.shift._adaptation import Adaptation, most_probable_update
from calib_jax.shift._mixture import FEWEST_CASES, LIMIT, ClassMeans, centred_logits, features_of
from calib_jax.shift._shares import (
    are_shares,
    as_stated_shares,
    bayes_bias,
    bayes_rule_suffices,
    estimated_bias,
    mean_probs,
    sharpness_after_bias,
    stated_bias,
)

_LOWEST_LOG_PROB = -1e4  # a zero probability that can still be multiplied
_REGAINED, _MOST_SHRINKAGE = 0.2, 4.0  # stated shares undo this power of the logits' shrinkage, up to that


class ShiftTest(NamedTuple):
    """`.shifted` is whether the `.statistic` exceeds the `.limit`. Without a shift it is usually under 1."""

    statistic: Array
    shifted: Array
    limit: Array


@register("typical_predictions")
class Typical:
    """What the validation set's predictions look like."""

    shares: Array  # each class's mean probability
    spread: Array  # of the logits, from row to row
    # Only the files that took the mean of every class, however rare, hold these two.
    variances: Array | None = None
    rows: Array | None = None


@register("shift_reference")
class Reference:
    """A summary of a validation set, from `fit_reference`. It holds no case, and no average of fewer than five.

    Attributes:
        limit: the statistic above which `test` fires. It is infinite for fewer than five rows or groups.
    """

    classes: ClassMeans
    typical: Typical
    limit: Array
    num_classes: int = static()
    sharpness_after_bias: Array | None = None  # for stated shares; format 2 has none

    def test(self, new_log_probs: ArrayLike, *, weights: ArrayLike | None = None) -> ShiftTest:
        """Whether calibrated predictions [N, C] differ from the validation set's by more than their class shares.

        It fires on at most about 5% of batches that do not, whatever their shares. That needs independent rows, and
        twenty validation rows of each class that is common in the batch.

        Returns:
            A `ShiftTest` of three scalars: `.statistic`, `.limit`, and the boolean `.shifted`.
        """
        return on_unlabelled(_test, self._checked(new_log_probs), weights, self)

    def adapt(
        self,
        new_log_probs: ArrayLike | None,
        *,
        shares: ArrayLike | Literal["estimate"] | None = None,
        labels: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> Adaptation:
        """A calibrator for the new site, to apply after the old one.

        It needs `shares` or `labels`. Without either it changes nothing, because a site with other class shares
        and a model that has lost accuracy can give the same predictions. If `test` fires, it then warns.

        Args:
            new_log_probs: the site's calibrated predictions [N, C]. With stated shares it may be None, for
                Bayes' rule alone.
            shares: the site's class shares [C], if you know them. Predictions then move so that their mean is
                that, and their temperature is corrected to suit. "estimate" finds them by EM, which is safe only
                without a shift: with one, it warns and changes nothing.
            labels: [N], if the rows have them. Fifty random ones suffice to update a temperature and a bias for
                each class. Those of one class alone are refused.
            weights: [N]. Weight 0 leaves a row out.

        Returns:
            An `Adaptation`. Calling it on calibrated log-probabilities [..., C] gives adapted ones [..., C].
        """
        if shares is not None and labels is not None:
            raise ValueError("Pass shares or labels, not both. To use both, chain the two calibrators.")
        if shares is not None and not isinstance(shares, str):
            stated = as_stated_shares(shares, self.num_classes)
            if new_log_probs is None:
                return compiled(_by_bayes_rule, self, stated)
            return on_unlabelled(_to_stated_shares, self._checked(new_log_probs), weights, self, stated)
        if shares not in (None, "estimate"):
            raise ValueError(f"shares must be one number a class, 'estimate' or None, got {shares!r}.")
        if labels is not None:
            adapted = from_labels(self._checked(new_log_probs), labels, weights)
            _check_labels_vary(labels, weights)
            return adapted
        adapted = on_unlabelled(_unaided, self._checked(new_log_probs), weights, self, estimate=shares is not None)
        if is_concrete(adapted) and adapted.shifted:
            warn("The class shares of a shifted site cannot be estimated. " * (shares is not None) + str(adapted))
        return adapted

    def _checked(self, log_probs: ArrayLike) -> ArrayLike:
        log_probs = as_logits(log_probs, ROWS, "new_log_probs")
        if log_probs.shape[-1] != self.num_classes:
            raise ValueError(
                f"new_log_probs must have the reference's {self.num_classes} classes, got {log_probs.shape}."
            )
        return log_probs

    def _without_cases(self) -> "Reference":
        """For one from a file that took the mean of every class, however rare."""
        if self.typical.rows is None or (classes := self.classes.without_rare_classes()) is self.classes:
            return self
        # The spread holds the distances between the classes, from which a rare one's mean could be worked out.
        between = classes.variance_between(classes.shares) - self.classes.variance_between(classes.shares)
        spread = jnp.sqrt(jnp.maximum(self.typical.spread**2 + between, 1e-12))
        enough = self.typical.rows >= FEWEST_CASES
        typical = Typical(_coarse_unless(enough, self.typical.shares), spread)
        return dataclasses.replace(self, classes=classes, typical=typical, limit=jnp.where(enough, self.limit, jnp.inf))

    def _is_sound(self) -> bool:
        fits = np.shape(self.classes.means)[:-1] == np.shape(self.classes.counts) == np.shape(self.typical.shares)
        sizes = jax.tree.leaves(
            (self.typical, self.classes.counts, self.classes.group_sizes, self.sharpness_after_bias)
        )
        positive = all(all_within(x, 1e-38, HUGE) for x in sizes)
        return fits and positive and all_within(self.limit, 0, np.inf)


def fit_reference(
    log_probs: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Reference:
    """Summarise calibrated validation predictions, to `test` and `adapt` at other sites.

    Args:
        log_probs: [N, C], from the calibrator.
        labels: [N].
        weights: [N]. Weight 0 leaves a row out.
        groups: [N] patient ids, whose rows the test then counts as one.

    Returns:
        A `Reference`, which holds class means and spreads. A class of under five cases or patients gets a guess in
        place of its mean.

    Examples:
        >>> calibrated = cj.from_binary_probs([0.2, 0.8] * 50)
        >>> reference = cj.shift.fit_reference(calibrated, [0, 1] * 40 + [1, 0] * 10)
        >>> print(np.exp(reference.adapt(None, shares=[0.9, 0.1])(calibrated[:2]))[:, 1].round(3))
        [0.027 0.308]
    """
    codes = group_codes(groups, np.shape(labels))
    return on_labelled(_fit, as_logits(log_probs, ROWS, "log_probs"), labels, weights, PerRow(codes))


def _check_labels_vary(labels: ArrayLike, weights: ArrayLike | None) -> None:
    """Cases that were picked by their class would teach the bias that no other class occurs."""
    if is_concrete(labels, weights):
        used = np.asarray(labels) if weights is None else np.asarray(labels)[np.asarray(weights) > 0]
        if used.min() == used.max():
            raise ValueError(
                f"Every label is class {int(used.min())}, which cannot show how the other classes fare. Label a random "
                "sample that holds others too, or pass the site's class shares in place of labels."
            )


def from_labels(log_probs: ArrayLike, labels: ArrayLike, weights: ArrayLike | None) -> Adaptation:
    """The adaptation that needs no reference."""
    return on_labelled(_from_labels, log_probs, labels, weights)


def from_labels_at(
    shares: ArrayLike, log_probs: ArrayLike, labels: ArrayLike, weights: ArrayLike, reference: Reference
) -> Adaptation:
    """For labelled rows that are weighted to stated shares. They give the sharpness, and the shares give the bias."""
    return on_labelled(_from_labels_at, log_probs, labels, weights, reference.typical.shares, shares)


def _fit(logits: Array, labels: Array, weights: Array, groups: Array) -> Reference:
    classes, features = ClassMeans.of(features_of(logits), labels, as_counts(weights), groups)
    enough = (jax.ops.segment_sum(weights, groups, len(groups)) > 0).sum() >= FEWEST_CASES
    spread = _spread_of(features[:, : logits.shape[-1]], weights)
    return Reference(
        classes,
        Typical(_coarse_unless(enough, mean_probs(logits, weights)), spread),
        jnp.where(enough, LIMIT, jnp.inf).astype(logits.dtype),
        logits.shape[-1],
        jnp.where(enough, sharpness_after_bias(logits, labels, weights, classes.shares), 1),
    )


def _coarse_unless(enough: Array, shares: Array) -> Array:
    """The mean prediction of a handful of cases is kept to within a factor of two only."""
    coarse = jnp.exp2(jnp.round(jnp.log2(shares)))
    return jnp.where(enough, shares, coarse / coarse.sum())


def _spread_of(centred: Array, weights: Array) -> Array:
    shares = (weights / weights.sum())[:, None]
    deviations = centred - jnp.sum(shares * centred, axis=0, keepdims=True)
    return jnp.sqrt(jnp.sum(shares * deviations**2) / centred.shape[-1] + 1e-12)


def _test(logits: Array, weights: Array, reference: Reference) -> ShiftTest:
    statistic = reference.classes.departure(logits, weights, reference.limit)
    return ShiftTest(statistic, statistic > reference.limit, reference.limit)


def _log_probs(logits: Array) -> Array:
    return materialised(jnp.maximum(jax.nn.log_softmax(logits), _LOWEST_LOG_PROB))


def _unaided(logits: Array, weights: Array, reference: Reference, *, estimate: bool) -> Adaptation:
    test, old = _test(logits, weights, reference), reference.typical.shares
    bias = jnp.where(test.shifted, 0, estimated_bias(_log_probs(logits), weights, old)) if estimate else 0 * old
    method = "estimated shares" if estimate else "none"
    adapted = Adaptation(jnp.ones((), bias.dtype), bias, test.shifted, method, reference.num_classes)
    return spoilt_unless(~jnp.isnan(test.statistic), adapted)


def _with_bias(sharpness: Array, bias: Array, converged: Array | bool, shares: Array) -> Adaptation:
    status = status_if(jnp.logical_not(converged), Status.NOT_CONVERGED)
    adapted = Adaptation(sharpness, bias, jnp.array(False), "stated shares", len(bias), status=status)
    return spoilt_unless(are_shares(shares), adapted)


def _by_bayes_rule(reference: Reference, shares: Array) -> Adaptation:
    bias = bayes_bias(reference.typical.shares, shares / shares.sum())
    return _with_bias(jnp.ones((), bias.dtype), bias, True, shares)


def _to_stated_shares(logits: Array, weights: Array, reference: Reference, shares: Array) -> Adaptation:
    log_probs, old, new = _log_probs(logits), reference.typical.shares, (shares / shares.sum()).astype(logits.dtype)
    suffices = bayes_rule_suffices(log_probs, weights, old, new)
    sharpness = jnp.where(suffices, 1, _sharpness_at(new, log_probs, weights, reference))
    bias, converged = stated_bias(materialised(sharpness * log_probs), weights, old, new)
    return _with_bias(sharpness, jnp.where(suffices, bayes_bias(old, new), bias), suffices | converged, shares)


def _sharpness_at(shares: Array, log_probs: Array, weights: Array, reference: Reference) -> Array:
    """What suited the validation set after a bias, and more where a shift has shrunk the logits."""
    classes, at_home = reference.classes, reference.typical.spread**2
    expected = at_home + classes.variance_between(shares) - classes.variance_between(classes.shares)
    shrinkage = jnp.sqrt(jnp.maximum(expected, 1e-12)) / _spread_of(centred_logits(log_probs), weights)
    regained = shrinkage.clip(1 / _MOST_SHRINKAGE, _MOST_SHRINKAGE) ** _REGAINED
    sharpness = jnp.where(_test(log_probs, weights, reference).shifted, regained, 1)
    return sharpness if reference.sharpness_after_bias is None else sharpness * reference.sharpness_after_bias


def _from_labels(logits: Array, labels: Array, weights: Array) -> Adaptation:
    sharpness, bias, converged = most_probable_update(_log_probs(logits), labels, weights)
    status = status_if(~converged, Status.NOT_CONVERGED)
    return Adaptation(sharpness, bias, jnp.array(False), "labels", logits.shape[-1], status=status)


def _from_labels_at(logits: Array, labels: Array, weights: Array, old: Array, shares: Array) -> Adaptation:
    log_probs, new = _log_probs(logits), (shares / shares.sum()).astype(logits.dtype)
    # The labels' prior is centred on the stated shares, so that they need only say what those do not.
    moved = _log_probs(log_probs + stated_bias(log_probs, weights, old, new)[0][None])
    sharpness, _, found_sharpness = most_probable_update(moved, labels, weights)
    bias, found_bias = stated_bias(materialised(sharpness * log_probs), weights, old, new)
    status = status_if(~(found_sharpness & found_bias), Status.NOT_CONVERGED)
    return Adaptation(sharpness, bias, jnp.array(False), "labels", logits.shape[-1], status=status)
