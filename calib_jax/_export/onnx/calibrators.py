"""Each pool, and each calibrator's `apply`, as a graph from logits [N, C] or [K, N, C] to log-probabilities [N, C]."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from calib_jax import calibrators, ensembles
from calib_jax._core.numerics import HUGE
from calib_jax._export.onnx import numerics as nx
from calib_jax._export.onnx.graph import Tensor, own_graph, side_by_side, where
from calib_jax._export.onnx.numerics import finite, is_log_of_zero, log_softmax, logsumexp
from calib_jax.calibrators._affine import IMPOSSIBLE
from calib_jax.calibrators._bayesian import _FLOOR
from calib_jax.calibrators._bayesian_model import _TAIL, KNOTS
from calib_jax.calibrators._per_class import CERTAIN
from calib_jax.calibrators._sigmoid import _ODDS_OF_CERTAINTY
from calib_jax.ensembles._pools import NamedPool
from calib_jax.multilabel import SharedScaling
from calib_jax.predictions._job.calibrated import TopLabel
from calib_jax.shift import Adaptation


def named_pool(pool: NamedPool, logits: Tensor) -> Tensor:
    members = logits.size(0)
    if pool.name == "logit":
        return weighted_logit_mean(logits, 1 / members.astype(np.float64))
    log_probs = finite(log_softmax(logits))
    pooled = logsumexp(log_probs, 0)
    if pool.name != "mean":
        trim = (members - 1) / 2 if pool.name == "median" else members.alike([pool.trim])  # a division of integers
        middle = logsumexp(log_probs.sorted(0).op("Slice", trim, (members - trim).at_least(trim + 1), [0]), 0)
        pooled = where(members > 2 * trim, where(is_log_of_zero(middle.max()), pooled, middle), np.nan)
    return log_softmax(where(is_log_of_zero(pooled), -np.inf, pooled).rounded()).squeeze(0)


def weighted_logit_mean(logits: Tensor, shares: Any) -> Tensor:
    """`shares` are above 0, and line up with the first axis."""
    zero = logits.equals(-np.inf)
    vetoes, mean = zero.sum(0), (where(zero, 0, log_softmax(logits)) * shares).sum(0).rounded()
    return log_softmax(where(vetoes > vetoes.min(), -np.inf, mean)).squeeze(0)


def calibrated(fitted: Any, logits: Tensor) -> Tensor:
    """By its exact class, because a subclass may have another formula. Pools count too."""
    if type(fitted) in BUILDERS:
        return BUILDERS[type(fitted)](fitted, logits).rounded()
    return logits.graph.inline(own_graph(fitted, "log-probabilities [N, C]"), logits).astype(np.float64)


def _temperature(fitted: calibrators.TemperatureScaling, logits: Tensor) -> Tensor:
    return nx.keep_top_class(nx.tempered(logits, fitted.temperature), logits)


def _ensemble_temperature(fitted: calibrators.EnsembleTemperatureScaling, logits: Tensor) -> Tensor:
    uniform = logits.alike(-math.log(fitted.num_classes))
    terms = (nx.tempered(logits, fitted.temperature), nx.log_softmax(logits), uniform.op("Expand", _shape(logits)))
    weighted = [nx.finite(term) + math.log(w) for term, w in zip(terms, fitted.mixture, strict=True) if w > 0]
    mixed = nx.logsumexp(side_by_side(*(term.unsqueeze(-1) for term in weighted))).squeeze(-1)
    return nx.keep_top_class(where(nx.is_log_of_zero(mixed), -np.inf, mixed), logits)


def _shape(x: Tensor) -> Tensor:
    return x.op("Shape", dtype=np.int64)


def _mixed(x: Tensor, scale: Any, bias: Any) -> Tensor:
    return nx.log_softmax(((x * scale if np.ndim(scale) == 1 else (x @ scale).rounded()) + bias).rounded())


def _affine(fitted: calibrators.AffineScaling, logits: Tensor) -> Tensor:
    x = nx.log_softmax(logits) if fitted.on_log_probs else logits
    top = x.max()
    return _mixed(
        where(x < top - IMPOSSIBLE * fitted.floor, (top - fitted.floor).rounded(), x), fitted.scale, fitted.bias
    )


def _with_uniform(probs: Tensor, share: Any, classes: int) -> Tensor:
    return ((1 - share) * probs + share / classes).log().rounded()


def _structured_matrix(fitted: calibrators.StructuredMatrixScaling, logits: Tensor) -> Tensor:
    x = _with_uniform(nx.tempered(logits, fitted.temperature).exp(), fitted.smoothing, fitted.num_classes)
    return _mixed(x, fitted.scale, fitted.bias)


def _odds_with_certainties(logits: Tensor, certain: Any, stand_in: float) -> Tensor:
    odds = nx.log_odds(logits)
    return where(abs(odds) > (CERTAIN if certain is None else certain), odds.op("Sign") * np.float32(stand_in), odds)


def _sigmoid(fitted: calibrators.SigmoidScaling, logits: Tensor) -> Tensor:
    odds = _odds_with_certainties(logits, fitted.certain, _ODDS_OF_CERTAINTY)
    line = nx.log_sigmoid(odds) * fitted.a - nx.log_sigmoid(-odds) * fitted.b + fitted.c
    return nx.log_softmax(nx.log_sigmoid(line))


def _smoothed(frequencies: Tensor, fitted: Any, logits: Tensor) -> Tensor:
    total = frequencies.sum()
    normalised = where(total.equals(0), nx.softmax(logits), frequencies / total)
    return _with_uniform(normalised, fitted.smoothing, fitted.num_classes)


def _histogram(fitted: calibrators.HistogramBinning, logits: Tensor) -> Tensor:
    classes, bins = fitted.frequency.shape
    found = nx.last_at_or_below(np.arange(bins) / bins + nx.ROUNDING, [0, bins], nx.softmax(logits))
    return _smoothed(logits.alike(fitted.frequency.ravel()).take(found + bins * np.arange(classes)), fitted, logits)


def _float32_sigmoid(x: Tensor) -> Tensor:
    """Rounded step by step as XLA's is, because a narrow gap between two steps magnifies its last digit."""
    return nx.flushed((1 / (1 + (-x).exp().rounded()).rounded()).rounded())


def _isotonic(fitted: calibrators.IsotonicRegression, logits: Tensor) -> Tensor:
    used = slice(fitted.offsets[-1])  # the rest is padding
    start, end, value = (logits.alike(x[used]) for x in (fitted.start, fitted.end, fitted.value))
    odds = nx.log_odds(logits)
    width = nx.tie_width(odds)
    block = nx.last_at_or_below(fitted.start[used], fitted.offsets, (odds + width).rounded())
    following, flat_until = (block + 1).at_most(fitted.offsets[1:] - 1), end.take(block)
    side = where(flat_until > 0, -1, 1)
    low, here, high = (_float32_sigmoid(side * x) for x in (flat_until, odds, start.take(following)))
    along = where(odds > (flat_until + width).rounded(), nx.ratio(nx.flushed(here - low), nx.flushed(high - low)), 0)
    rise = value.take(following) - value.take(block)
    log_probs = _smoothed(value.take(block) + along.at_least(0).at_most(1) * rise, fitted, logits)
    if fitted.tilt:
        log_probs = nx.log_softmax((log_probs + fitted.tilt * nx.arcsinh(odds.at_least(-1e6).at_most(1e6))).rounded())
    return nx.keep_top_class(log_probs, logits) if fitted.shared else log_probs


def _venn_abers(fitted: calibrators.VennAbers, logits: Tensor) -> Tensor:
    odds = _odds_with_certainties(logits, fitted.certain, HUGE)
    offsets, slack = np.arange(fitted.num_classes + 1) * fitted.levels.shape[1], 4 * nx.tie_width(odds)
    lower, upper = (
        logits.alike(values.ravel()).take(nx.last_at_or_below(fitted.levels, offsets, moved.rounded()))
        for values, moved in ((fitted.lower, odds + slack), (fitted.upper, odds - slack))
    )
    return nx.log_softmax((upper / (1 - lower + upper)).log().rounded())


def _pieces(logits: Tensor, scale: Any, deepest: Any) -> Tensor:
    """[N, C, NUM_SLOPES], as in `_bayesian_model`."""
    surprise = -nx.log_softmax((nx.below_top(logits).at_least(-(HUGE**0.5)) / scale).rounded()).unsqueeze(-1)
    ramps = (surprise.at_most(deepest) - KNOTS[:-1]).at_least(0).at_most(np.diff(KNOTS))
    return side_by_side(ramps, _TAIL - _TAIL**2 / (_TAIL + (surprise - deepest).at_least(0)))


def _bayesian(fitted: calibrators.BayesianAverage, logits: Tensor) -> Tensor:
    width, shares = fitted.class_terms.shape[-1], []
    if width > 1:
        pilot = -(_pieces(logits, fitted.scales[0], fitted.deepest[0]) * fitted.pilot_slopes).sum().squeeze(-1)
        covariates = nx.log_softmax(pilot).at_least(_FLOOR) - fitted.centre
    for member in np.flatnonzero(fitted.weights.sum(axis=1) > 0):
        pieces, terms = (
            _pieces(logits, fitted.scales[1 + member], fitted.deepest[1 + member]),
            fitted.class_terms[member],
        )
        nodes = -(pieces @ fitted.slopes[member].T).op("Transpose", perm=[2, 0, 1])  # [nodes, N, C]
        if width:
            nodes += terms[:, None, :, 0]
        if width > 1:
            nodes += covariates @ terms[..., 1:].swapaxes(1, 2)
        shares.append((nx.softmax(nodes) * fitted.weights[member, :, None, None]).sum(0).squeeze(0))
    log_probs = (functools.reduce(operator.add, shares) + 1 / HUGE).log()
    return log_probs if width else nx.keep_top_class(log_probs, logits)


def _chain(fitted: calibrators.Chain, logits: Tensor) -> Tensor:
    if not fitted.steps:
        return nx.keep_top_class(nx.log_softmax(logits), logits)
    for step in fitted.steps:
        logits = calibrated(step, logits)
    return logits


def _adaptation(fitted: Adaptation, logits: Tensor) -> Tensor:
    scaled = nx.keep_top_class(nx.tempered(logits, 1 / fitted.sharpness), logits).rounded()
    if np.any(fitted.bias):
        return nx.log_softmax((scaled + fitted.bias).rounded())
    return where(abs(nx.logsumexp(logits)) <= 8 * nx.ROUNDING, logits, scaled) if fitted.sharpness == 1 else scaled


def _top_label(fitted: TopLabel, logits: Tensor) -> Tensor:
    odds = nx.top_log_odds(logits)
    pair = calibrated(fitted.calibrator, nx.log_sigmoid(side_by_side(-odds, odds)))
    wrong = pair.take([0], -1).at_most(math.log1p(-fitted.least)) - (logits.size(-1) - 1).astype(np.float64).log()
    return where(nx.is_top_class(logits), pair.take([1], -1).at_least(math.log(fitted.least)), wrong)


def _calibrate_then_pool(fitted: ensembles.CalibrateThenPool, logits: Tensor) -> Tensor:
    first, *others = (
        calibrated(jax.tree.map(operator.itemgetter(k), fitted.calibrators), logits.take(k)).unsqueeze(0)
        for k in range(fitted.num_members)
    )
    return calibrated(fitted.pool, first.op("Concat", *others, axis=0))


def _joint(fitted: ensembles.JointScaling, logits: Tensor) -> Tensor:
    return calibrated(fitted.pool, nx.tempered(logits, fitted.temperature))


def _pool_then_calibrate(fitted: ensembles.PoolThenCalibrate, logits: Tensor) -> Tensor:
    return calibrated(fitted.calibrator, calibrated(fitted.pool, logits))


def risks_of_findings(fitted: SharedScaling, odds: Tensor) -> Tensor:
    z = odds.at_least(-float(fitted.reach)).at_most(float(fitted.reach))
    members = zip(fitted.weights.tolist(), fitted.slopes, fitted.intercepts, strict=True)
    terms = (weight * nx.log_sigmoid(z * slope + intercept).exp() for weight, slope, intercept in members)
    return where(odds.is_nan(), np.nan, functools.reduce(operator.add, terms))


BUILDERS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    calibrators.TemperatureScaling: _temperature,
    calibrators.EnsembleTemperatureScaling: _ensemble_temperature,
    calibrators.AffineScaling: _affine,
    calibrators.StructuredMatrixScaling: _structured_matrix,
    calibrators.SigmoidScaling: _sigmoid,
    calibrators.HistogramBinning: _histogram,
    calibrators.IsotonicRegression: _isotonic,
    calibrators.VennAbers: _venn_abers,
    calibrators.BayesianAverage: _bayesian,
    calibrators.Chain: _chain,
    Adaptation: _adaptation,
    TopLabel: _top_label,
    ensembles.CalibrateThenPool: _calibrate_then_pool,
    ensembles.JointScaling: _joint,
    ensembles.PoolThenCalibrate: _pool_then_calibrate,
    NamedPool: named_pool,
}
