"""A Bayesian average of small calibrators, for any number of labels. docs/methods.md has the model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, is_soft
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import on_labelled
from calib_jax._core.labels import top_is_wrong
from calib_jax._core.numerics import HUGE, in_row_blocks, keep_top_class, sum_of_products
from calib_jax._core.sharding import varying_like
from calib_jax._core.status import Status, has_converged, status_if
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import evidence, warn_unless_counts
from calib_jax.base import Calibrator
from calib_jax.calibrators._bayesian_model import (
    KNOTS,
    NUM_SLOPES,
    Coefficients,
    Rows,
    deepest_surprise,
    new_logits,
    surprise_of,
)
from calib_jax.calibrators._bayesian_posterior import NODES, Posterior, Problem, posterior
from calib_jax.calibrators._temperature import typical_margin


class _Prior(NamedTuple):
    """A member's prior weight, and the standard deviations of its Gaussian priors."""

    weight: float
    rescaled: bool  # whether it disregards the scale that the logits came in
    mean: float  # of the overall log-slope
    scale: float
    tilt: float = 0.1
    walk: float = 0.15
    bias: float = 0.0
    own: float = 0.0
    mixing: float = 0.0

    def width(self, classes: int) -> int:
        """How many covariates its class terms multiply."""
        return classes + 1 if self.mixing else int(self.bias > 0)


_PILOT = _Prior(1.0, True, 0.0, 2.0)
_MEMBERS = {
    "calibrated": _Prior(2.0, False, 0.0, 0.12, tilt=0.0, walk=0.0),
    "typical": _Prior(1.0, False, -0.25, 0.4),
    "wild": _Prior(0.2, True, -0.25, 1.0, tilt=0.25, walk=0.35),
    "biased": _Prior(0.5, False, -0.3, 0.6, bias=0.6),
    "shifted": _Prior(0.2, True, -0.25, 1.0, tilt=0.25, walk=0.35, bias=2.0),
    "matrix": _Prior(0.5, False, -0.25, 0.4, bias=0.3, own=0.1, mixing=0.1),
    "wild matrix": _Prior(0.1, True, -0.25, 1.0, tilt=0.25, walk=0.35, bias=1.0, own=0.25, mixing=0.5),
}
_TAIL_SPREAD = 0.7
_PIVOT = 3  # the piece whose slope is the overall one
_MOST_MIXED, _MOST_BIASED = 10, 1024  # classes: the Fisher matrix has C^4 and C^2 entries
_FEW_CLASSES = 3
_FLOOR = -8.0  # of the pilot's log-probabilities
_NEGLIGIBLE = 1e-5  # of the average


@register("bayesian")
class BayesianAverage(Calibrator):
    """The mean probabilities of several small calibrators. `.member_weights` shows which the labels favoured."""

    weights: Array  # [members, nodes]
    slopes: Array  # [members, nodes, NUM_SLOPES]
    class_terms: Array  # [members, nodes, C, D]
    scales: Array  # the pilot's, then each member's
    deepest: Array  # likewise
    pilot_slopes: Array
    centre: Array
    members: tuple[str, ...] = static()
    num_classes: int = static()

    @property
    def member_weights(self) -> dict[str, Array]:
        return {name: self.weights[..., index, :].sum(axis=-1) for index, name in enumerate(self.members)}

    @property
    def converged(self) -> Array:
        return has_converged(self.status)

    def apply(self, logits: Array) -> Array:
        log_probs = in_row_blocks(self._log_probs, logits.reshape(-1, self.num_classes)).reshape(logits.shape)
        return log_probs if self.class_terms.shape[-1] else keep_top_class(log_probs, logits)

    def _log_probs(self, rows: Array) -> Array:
        columns, width = rows.T, self.class_terms.shape[-1]
        covariates = _covariates(
            _pilot_output(columns, self.pilot_slopes, self.scales[0], self.deepest[0]), self.centre, width
        )

        def add_member(total: Array, member: tuple) -> tuple[Array, None]:
            weights, nodes, scale, deepest = member

            def add_nodes(total: Array) -> Array:
                surprise = surprise_of(columns, scale)

                def add_node(total: Array, node: tuple) -> tuple[Array, None]:
                    weight, coefficients = node
                    probs = jax.nn.softmax(new_logits(coefficients, surprise, deepest, covariates), axis=0)
                    return total + weight * probs, None

                return jax.lax.scan(add_node, total, (weights, nodes))[0]

            return jax.lax.cond(weights.sum() > 0, add_nodes, lambda total: total, total), None

        each = (self.weights, Coefficients(self.slopes, self.class_terms), self.scales[1:], self.deepest[1:])
        total, _ = jax.lax.scan(add_member, varying_like(jnp.zeros_like(columns + self.scales[0]), each), each)
        return jnp.log(total + 1 / HUGE).T

    def _is_sound(self) -> bool:
        batch, members, (nodes, _, width) = np.shape(self.status), len(self.members), np.shape(self.class_terms)[-3:]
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
            and all(all_within(x, 0, HUGE) for x in (self.weights, self.slopes, self.pilot_slopes))
            and all_within(np.sum(self.weights, axis=(-2, -1)), 0.999, 1.001)
            and all_within(self.scales, 1e-38, HUGE)
            and all_within(self.deepest, 0, KNOTS[-1])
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


def _pilot_output(columns: Array, slopes: Array, scale: Array, deepest: Array) -> Array:
    curve = Coefficients(slopes, jnp.zeros((len(columns), 0), slopes.dtype))

    def of_rows(rows: Array) -> Array:
        logits = new_logits(curve, surprise_of(rows.T, scale), deepest, rows.T[:0])
        return jnp.maximum(jax.nn.log_softmax(logits, axis=0), _FLOOR).T

    return in_row_blocks(of_rows, columns.T).T  # or each piece of the curve takes as much memory as the logits


def _covariates(pilot_output: Array, centre: Array, width: int) -> Array:
    """What the class terms multiply: nothing, 1, or 1 and the pilot's centred log-probabilities."""
    return jnp.concatenate([jnp.ones_like(pilot_output[:1]), pilot_output - centre[:, None]])[:width]


def _spreads(prior: _Prior, classes: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Log-slopes are an overall level, a tilt, a random walk out from the pivot, and the tail's own step."""
    piece = np.arange(NUM_SLOPES) - _PIVOT
    tail = piece == piece[-1]
    piece[tail] = 0  # it starts wherever the validation rows end, so it follows the overall level
    steps = [(piece * np.sign(step) >= abs(step)) for step in piece if step]
    slopes = [
        np.full(NUM_SLOPES, prior.scale),
        prior.tilt * piece,
        *(prior.walk * x for x in steps),
        _TAIL_SPREAD * tail,
    ]
    terms = np.full((classes, width), prior.bias)
    if width > 1:
        terms[:, 1:] = np.sqrt(prior.mixing**2 / classes + prior.own**2 * np.eye(classes))
    return np.stack(slopes, axis=1), terms


def _plausible_scale(logits: Array, labels: Array, counts: Array) -> Array:
    """The temperature at which the typical margin is about that of a calibrated model of this accuracy."""
    error_rate = (jnp.sum(counts * top_is_wrong(logits, labels)) + 1) / (counts.sum() + 2)
    return typical_margin(logits, counts) / (-1.5 * jnp.log(jnp.minimum(error_rate, 0.5)))


def _fit_in_turn(
    priors: list[_Prior], scales: Array, pilot: tuple[Array, Array], columns: Array, labels: Array, counts: Array
) -> tuple[tuple[Array, Array], tuple[Posterior, Array, Array]]:
    """One compiled body serves them all. `pilot` is its output and log-slope, which `_PILOT` replaces."""
    classes = len(columns)
    width = max(prior.width(classes) for prior in priors)

    def fit_member(pilot: tuple, member: tuple) -> tuple[tuple, tuple[Posterior, Array, Array]]:
        (output, log_slope), (is_pilot, scale, mean, slope_spreads, class_spreads) = pilot, member
        surprise, centre = surprise_of(columns, scale), sum_of_products(counts[None], output, axis=1) / counts.sum()
        rows = Rows(
            surprise, _covariates(output, centre, width), labels.T if is_soft(labels) else labels[None], counts[None]
        )
        deepest = deepest_surprise(surprise, counts)
        found = posterior(Problem(mean, slope_spreads, class_spreads, rows, deepest), log_slope + jnp.log(scale))
        slopes = found.nodes.slopes[len(NODES) // 2]

        def replacement() -> tuple[Array, Array]:
            return _pilot_output(columns, slopes, scale, deepest), jnp.log(slopes[_PIVOT] / scale)

        return jax.lax.cond(is_pilot, replacement, lambda: pilot) if _PILOT in priors else pilot, (
            found,
            deepest,
            centre,
        )

    spreads = zip(*(_spreads(prior, classes, width) for prior in priors), strict=True)
    constants = (jnp.asarray(np.array(x), columns.dtype) for x in ([prior.mean for prior in priors], *spreads))
    each = varying_like((scales, *constants), columns)
    return jax.lax.scan(fit_member, pilot, (np.array([prior == _PILOT for prior in priors]), *each))


def _fit(logits: Array, labels: Array, weights: Array, *, curves_only: bool) -> BayesianAverage:
    classes, columns, counts = logits.shape[-1], logits.T, weights * (evidence(weights) / weights.sum())
    width = 0 if curves_only or classes > _MOST_BIASED else 1 if classes > _MOST_MIXED else classes + 1
    members = {name: prior for name, prior in _MEMBERS.items() if prior.width(classes) <= width}
    priors = [_PILOT, *members.values()]
    scales = jnp.where(np.array([prior.rescaled for prior in priors]), _plausible_scale(logits, labels, counts), 1)
    pilot = varying_like((jnp.zeros_like(columns), -jnp.log(scales[0])), columns)
    # The widest members get a loop of their own, so that the others do not pay for their Fisher matrix.
    split = sum(prior.width(classes) < width for prior in priors) if classes > _FEW_CLASSES else 0
    runs = []
    for run in (slice(split), slice(split, None))[split == 0 :]:
        pilot, result = _fit_in_turn(priors[run], scales[run], pilot, columns, labels, counts)
        runs.append(result)
    found, deepest, centres = jax.tree.map(_joined, *runs)
    log_priors = jnp.asarray(np.log([prior.weight for prior in members.values()]), logits.dtype)
    shares = jax.nn.softmax(found.log_evidence[1:] + log_priors[:, None], axis=(0, 1))
    used = shares.sum(axis=1) > _NEGLIGIBLE
    shares = jnp.where(used[:, None], shares, 0)
    return BayesianAverage(
        weights=shares / shares.sum(),
        slopes=found.nodes.slopes[1:],
        class_terms=found.nodes.class_terms[1:],
        scales=scales,
        deepest=deepest,
        pilot_slopes=found.nodes.slopes[0, len(NODES) // 2],
        centre=centres[1],
        members=tuple(members),
        num_classes=classes,
        status=status_if((used & ~found.converged[1:]).any() | ~used.any(), Status.NOT_CONVERGED),
    )


def _joined(*parts: Array) -> Array:
    """Members' arrays in one, with the narrower class terms padded to the last one's."""
    if parts[-1].ndim > 1:
        parts = tuple(jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, parts[-1].shape[-1] - x.shape[-1])]) for x in parts)
    return jnp.concatenate(parts)
