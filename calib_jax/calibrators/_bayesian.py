"""A Bayesian average of small calibrators, for any number of labels. docs/methods.md has the model.

The small calibrators are its members. `_bayesian_model` has the formula of one, `_bayesian_priors` lists them, and
`_bayesian_posterior` fits one. A pilot, which is a curve with a wide prior, is fitted before them. It takes no part in
the average, but it tells each member where to start its search, and its output is what the matrices multiply.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import by_backend, map_in_batches
from calib_jax._core.checks import all_within, is_soft
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import on_labelled
from calib_jax._core.labels import top_is_wrong
from calib_jax._core.numerics import HUGE, as_shares, in_row_blocks, keep_top_class, sum_of_products
from calib_jax._core.sharding import varying_like
from calib_jax._core.status import Status, has_converged, status_if
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import evidence, warn_unless_counts
from calib_jax.base import Calibrator
from calib_jax.calibrators._bayesian_model import (
    ARRAYS_A_PASS,
    KNOTS,
    NUM_SLOPES,
    PILOT,
    PIVOT,
    Coefficients,
    Prior,
    Rows,
    deepest_surprise,
    levelled,
    members_for,
    new_logits,
    surprise_of,
)
from calib_jax.calibrators._bayesian_posterior import MODE, Posterior, Problem, posterior
from calib_jax.calibrators._temperature import typical_margin

_FEW_CLASSES = 3  # up to which even a matrix is so cheap that all members share one loop
_FLOOR = -8.0  # of the pilot's log-probabilities
_NEGLIGIBLE = 1e-5  # a member with less of the weight is dropped


class _Pilot(NamedTuple):
    slopes: Array  # [NUM_SLOPES]
    scale: Array
    deepest: Array

    def log_probs(self, columns: Array) -> Array:
        """[C, N], for logits [C, N]."""
        surprise = levelled(surprise_of(columns, self.scale), self.deepest)
        curve_alone = Coefficients(self.slopes, class_terms=jnp.zeros_like(columns, shape=(len(columns), 0)))
        logits = new_logits(curve_alone, surprise, self.deepest, covariates=columns[:0])
        return jnp.maximum(jax.nn.log_softmax(logits, axis=0), _FLOOR)


class _Member(NamedTuple):
    """A fitted member. Its posterior is a few nodes, each of which is a calibrator with a weight."""

    weights: Array  # [nodes]
    nodes: Coefficients  # with a leading axis over the nodes
    scale: Array
    deepest: Array

    def weighted_probs(self, columns: Array, covariates: Array, *, at_once: bool) -> Array:
        """Its part of the average, [C, N], for logits [C, N]."""
        surprise = levelled(surprise_of(columns, self.scale), self.deepest)

        def of_node(weight: Array, node: Coefficients) -> Array:
            return weight * jax.nn.softmax(new_logits(node, surprise, self.deepest, covariates), axis=0)

        def add_node(total: Array, weight_and_node: tuple[Array, Coefficients]) -> tuple[Array, None]:
            return total + of_node(*weight_and_node), None

        if at_once:
            return jax.vmap(of_node)(self.weights, self.nodes).sum(axis=0)
        total, _ = jax.lax.scan(add_node, varying_like(jnp.zeros_like(surprise), self), (self.weights, self.nodes))
        return total


@register("bayesian")
class BayesianAverage(Calibrator):
    """The mean probabilities of several small calibrators. `.member_weights` shows which the labels favoured."""

    weights: Array  # [members, nodes], which sum to 1
    slopes: Array  # [members, nodes, NUM_SLOPES]
    class_terms: Array  # [members, nodes, C, D], where D is the number of covariates
    scales: Array  # [1 + members]: what the pilot, and then each member, divides the logits by
    deepest: Array  # [1 + members]: the surprise at which each one's curve starts to level off
    pilot_slopes: Array  # [NUM_SLOPES]
    centre: Array  # [C]: the mean of the pilot's log-probabilities, which only the matrices need
    members: tuple[str, ...] = static()
    num_classes: int = static()
    _ranges: ClassVar = {
        "weights": (0, HUGE),
        "slopes": (0, HUGE),
        "pilot_slopes": (0, HUGE),
        "deepest": (0, float(KNOTS[-1])),
    }

    @property
    def member_weights(self) -> dict[str, Array]:
        """Each member's share of the average, as a scalar under its name. The shares sum to 1."""
        return {name: self.weights[..., index, :].sum(axis=-1) for index, name in enumerate(self.members)}

    @property
    def converged(self) -> Array:
        """A boolean scalar: whether the search converged for every member that has weight."""
        return has_converged(self.status)

    def apply(self, logits: Array) -> Array:
        """The formula. To use the calibrator, call it instead.

        Returns:
            Log-probabilities [..., C], for logits [..., C].
        """
        entries_a_row = ARRAYS_A_PASS * self.weights.size * self.num_classes
        log_probs = by_backend(
            logits.reshape(-1, self.num_classes),
            cpu=lambda rows: in_row_blocks(self._average_in_turn, rows),
            accelerator=lambda rows: map_in_batches(self._average_at_once, rows, entries=entries_a_row),
        ).reshape(logits.shape)
        has_class_terms = self.class_terms.shape[-1] > 0
        return log_probs if has_class_terms else keep_top_class(log_probs, logits)

    def _average_in_turn(self, rows: Array) -> Array:
        """For rows [N, C], one member and one node at a time. The members that were dropped are skipped."""
        columns = rows.T
        members, covariates = self._stacked_members(), self._covariates_for(columns)

        def add_member(total: Array, member: _Member) -> tuple[Array, None]:
            def with_member() -> Array:
                return total + member.weighted_probs(columns, covariates, at_once=False)

            return jax.lax.cond(member.weights.sum() > 0, with_member, lambda: total), None

        total, _ = jax.lax.scan(add_member, varying_like(jnp.zeros_like(columns + self.scales[0]), members), members)
        return jnp.log(total + 1 / HUGE).T

    def _average_at_once(self, row: Array) -> Array:
        """For one row [C], all nodes of all members together."""
        column = row[:, None]
        members, covariates = self._stacked_members(), self._covariates_for(column)
        parts = jax.vmap(lambda member: member.weighted_probs(column, covariates, at_once=True))(members)
        return jnp.log(parts.sum(axis=0) + 1 / HUGE)[:, 0]

    def _stacked_members(self) -> _Member:
        return _Member(self.weights, Coefficients(self.slopes, self.class_terms), self.scales[1:], self.deepest[1:])

    def _covariates_for(self, columns: Array) -> Array:
        pilot = _Pilot(self.pilot_slopes, self.scales[0], self.deepest[0])
        return _covariates(pilot.log_probs(columns), self.centre, width=self.class_terms.shape[-1])

    def _within_limits(self) -> Self:
        limited = super()._within_limits()
        return dataclasses.replace(limited, weights=as_shares(limited.weights, axis=(-2, -1)))

    def _is_sound(self) -> bool:
        batch, members = np.shape(self.status), len(self.members)
        nodes, _, width = np.shape(self.class_terms)[-3:]
        shapes = (
            (self.weights, (members, nodes)),
            (self.slopes, (members, nodes, NUM_SLOPES)),
            (self.class_terms, (members, nodes, self.num_classes, width)),
            (self.scales, (members + 1,)),
            (self.deepest, (members + 1,)),
            (self.pilot_slopes, (NUM_SLOPES,)),
            (self.centre, (self.num_classes,)),
        )
        return (
            all(np.shape(x) == (*batch, *shape) and all_within(x, -HUGE, HUGE) for x, shape in shapes)
            and width in (0, 1, self.num_classes + 1)
            and all_within(np.sum(self.weights, axis=(-2, -1)), 0.999, 1.001)
            and all_within(self.scales, 1e-38, HUGE)
        )


def fit_bayesian(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, keep_top_class: bool = False
) -> BayesianAverage:
    """The calibrator to start with, from 50 labels up: an average of small ones, each weighted by its evidence.

    They range from "calibrated already", through an increasing curve of the log-probability, to a bias for each
    class (up to 1,024 classes) and a matrix (up to 10). Few labels leave the model nearly alone, and many buy
    as much freedom as they support. There is nothing to tune and nothing random. No output is probability 0,
    not even for a logit of -inf: to keep impossible options impossible, use `fit_temperature`.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N], or soft labels [N, C], whose rows sum to 1 and count once each.
        weights: [N]. They count as rows, so weight 2 is twice the evidence. Weight 0 leaves a row out. The
            weights of a sample must sum to no more than its effective size, sum(w)^2 / sum(w^2).
        keep_top_class: average only the curves, which keep the order of the classes in each row.

    Returns:
        A `BayesianAverage`, which turns logits [..., C] into log-probabilities [..., C].

    Examples:
        >>> logits = cj.from_binary_logits([1.0, 2.0, 4.0, 5.0] * 25)  # always favours class 1, but ranks well
        >>> calibrator = cj.calibrators.fit_bayesian(logits, [0, 0, 1, 1] * 25)
        >>> calibrator(logits[:4]).argmax(axis=1).tolist()
        [0, 0, 1, 1]

    References:
        MacKay, Bayesian interpolation, 1992. Hoeting et al., Bayesian model averaging: a tutorial, 1999.
    """
    if not isinstance(keep_top_class, bool | np.bool_):
        raise TypeError(f"keep_top_class must be True or False (static under jit), got {keep_top_class!r}.")
    fitted = on_labelled(_fit, logits, labels, weights, costly_rows=True, curves_only=bool(keep_top_class), soft=True)
    warn_unless_counts(weights)
    return fitted


def _covariates(pilot_log_probs: Array, centre: Array, *, width: int) -> Array:
    """[width, N]: what the class terms multiply. That is nothing, or 1, or 1 and the pilot's centred output."""
    ones = jnp.ones_like(pilot_log_probs[:1])
    return jnp.concatenate([ones, pilot_log_probs - centre[:, None]])[:width]


class _Validation(NamedTuple):
    columns: Array  # the logits, [C, N]
    labels: Array  # [1, N], or soft labels [C, N]
    counts: Array  # [N]: how many rows of evidence each row is


class _Task(NamedTuple):
    """A `Prior` as arrays, so that a loop can take one after another."""

    is_pilot: Any
    scale: Array
    mean: Any
    slope_spreads: Any
    class_spreads: Any


class _Found(NamedTuple):
    posterior: Posterior
    deepest: Array
    centre: Array


def _fit(logits: Array, labels: Array, weights: Array, *, curves_only: bool) -> BayesianAverage:
    classes = logits.shape[-1]
    counts = weights * (evidence(weights) / weights.sum())
    validation = _Validation(logits.T, labels.T if is_soft(labels) else labels[None], counts)
    members = members_for(classes, curves_only=curves_only)
    priors = [PILOT, *members.values()]
    is_rescaled = np.array([prior.rescaled for prior in priors])
    scales = jnp.where(is_rescaled, _plausible_scale(logits, labels, counts), 1)

    # Until the pilot is fitted, a curve of slope 1 stands in for it.
    pilot = _Pilot(jnp.ones(NUM_SLOPES, logits.dtype), scales[0], jnp.zeros((), logits.dtype))
    found_by_loop = []
    for loop in _loops(priors, classes):
        pilot, found = _fit_in_turn(priors[loop], scales[loop], pilot, validation)
        found_by_loop.append(found)
    found = _joined(found_by_loop)

    of_members = jax.tree.map(lambda x: x[1:], found.posterior)  # without the pilot's
    node_weights = _node_weights(of_members.log_evidence, [prior.weight for prior in members.values()])
    is_used = node_weights.sum(axis=1) > 0
    has_failed = (is_used & ~of_members.converged).any() | ~is_used.any()
    return BayesianAverage(
        weights=node_weights,
        slopes=of_members.nodes.slopes,
        class_terms=of_members.nodes.class_terms,
        scales=scales,
        deepest=found.deepest,
        pilot_slopes=pilot.slopes,
        centre=found.centre[-1],
        members=tuple(members),
        num_classes=classes,
        status=status_if(has_failed, Status.NOT_CONVERGED),
    )


def _plausible_scale(logits: Array, labels: Array, counts: Array) -> Array:
    """The temperature at which the typical margin is about that of a calibrated model of this accuracy."""
    mistakes = jnp.sum(counts * top_is_wrong(logits, labels))
    error_rate = (mistakes + 1) / (counts.sum() + 2)
    calibrated_margin = -1.5 * jnp.log(jnp.minimum(error_rate, 0.5))
    return typical_margin(logits, counts) / calibrated_margin


def _loops(priors: list[Prior], classes: int) -> list[slice]:
    """Which priors share a loop. Each loop takes time to compile, and each of its members costs what its widest does.

    So the widest members get a loop of their own, unless there are so few classes that they are cheap too.
    """
    widths = [prior.width(classes) for prior in priors]
    first_widest = widths.index(max(widths))
    if classes <= _FEW_CLASSES or first_widest == 0:
        return [slice(None)]
    return [slice(None, first_widest), slice(first_widest, None)]


def _fit_in_turn(priors: list[Prior], scales: Array, pilot: _Pilot, validation: _Validation) -> tuple[_Pilot, _Found]:
    """Fit each prior with one compiled body. If `PILOT` is among them, its fit replaces `pilot` from there on."""
    classes, dtype = len(validation.columns), validation.columns.dtype
    width = max(prior.width(classes) for prior in priors)
    tasks = _Task(
        is_pilot=np.array([prior is PILOT for prior in priors]),
        scale=scales,
        mean=np.array([prior.mean for prior in priors], dtype),
        slope_spreads=np.array([prior.slope_spreads() for prior in priors], dtype),
        class_spreads=np.array([prior.class_spreads(classes, width) for prior in priors], dtype),
    )

    def fit_next(pilot: _Pilot, task: _Task) -> tuple[_Pilot, _Found]:
        found = _fit_one(task, pilot, validation)
        as_pilot = _Pilot(found.posterior.nodes.slopes[MODE], task.scale, found.deepest)
        return jax.tree.map(lambda new, old: jnp.where(task.is_pilot, new, old), as_pilot, pilot), found

    return jax.lax.scan(fit_next, *varying_like((pilot, tasks), validation))


def _fit_one(task: _Task, pilot: _Pilot, validation: _Validation) -> _Found:
    columns, labels, counts = validation
    width = task.class_spreads.shape[-1]
    # Only a matrix reads the pilot's output. Without one, the compiler drops these zeros.
    pilot_log_probs = pilot.log_probs(columns) if width > 1 else jnp.zeros_like(columns)
    centre = sum_of_products(counts[None], pilot_log_probs, axis=1) / counts.sum()
    covariates = _covariates(pilot_log_probs, centre, width=width)

    surprise = surprise_of(columns, task.scale)
    deepest = deepest_surprise(surprise, counts)
    rows = Rows(levelled(surprise, deepest), covariates, labels, counts[None])
    problem = Problem(task.mean, task.slope_spreads, task.class_spreads, rows, deepest)
    pilot_level = pilot.slopes[PIVOT] * task.scale / pilot.scale  # on this member's scale
    return _Found(posterior(problem, jnp.log(pilot_level)), deepest, centre)


def _joined(found_by_loop: list[_Found]) -> _Found:
    """The loops' results as one. The narrower members' class terms are padded with zeros to the widest's."""
    widest = found_by_loop[-1].posterior.nodes.class_terms.shape[-1]

    def widened(found: _Found) -> _Found:
        slopes, class_terms = found.posterior.nodes
        class_terms = jnp.pad(class_terms, [(0, 0), (0, 0), (0, 0), (0, widest - class_terms.shape[-1])])
        return found._replace(posterior=found.posterior._replace(nodes=Coefficients(slopes, class_terms)))

    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *map(widened, found_by_loop))


def _node_weights(log_evidence: Array, prior_weights: list[float]) -> Array:
    """[members, nodes]: Bayes' rule, with the members that it leaves a negligible weight set to 0."""
    log_priors = jnp.asarray(np.log(prior_weights), log_evidence.dtype)
    weights = jax.nn.softmax(log_evidence + log_priors[:, None], axis=(0, 1))
    kept = jnp.where(weights.sum(axis=1, keepdims=True) > _NEGLIGIBLE, weights, 0)
    return kept / kept.sum()
