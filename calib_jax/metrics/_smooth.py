"""Calibration measured through a kernel instead of bins."""

import statistics
from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.checks import as_scalar, check_range
from calib_jax._core.guard import on_labelled
from calib_jax._core.numerics import as_counts, bin_sums, nan_unless
from calib_jax._core.solvers.scalar import differentiable_root, increasing_root
from calib_jax._core.types import Array, ArrayLike
from calib_jax.metrics._events import Events, check_positive_class

_CELLS = 2048
_NARROWEST = 1e-3  # two cells
_CURVE_POINTS = 201
_PENALTY_WIDTH = 0.4  # the paper's


class SmoothReliability(NamedTuple):
    confidence: Array
    accuracy: Array
    low: Array
    high: Array
    density: Array
    bandwidth: Array


def smooth_ece(
    logits: ArrayLike, labels: ArrayLike, *, positive_class: int | None = None, weights: ArrayLike | None = None
) -> Array:
    """Smooth ECE: the integral of |accuracy - confidence| after Gaussian smoothing, with no bins to choose.

    The kernel is reflected at 0 and 1, and its width is the one that equals the result. Like `ece`, it concerns the
    top class unless you name a `positive_class`, and noise keeps it above 0.

    Returns:
        A scalar from 0 to 1, where lower is better.

    Examples:
        >>> print(f"{cj.metrics.smooth_ece(cj.from_binary_probs([0.9] * 4), [1, 1, 1, 0]):.3f}")
        0.150

    References:
        Błasiok and Nakkiran, Smooth ECE: principled reliability diagrams via kernel smoothing, 2024.
    """
    check_positive_class(positive_class, logits)
    return on_labelled(_smooth_ece, logits, labels, weights, positive_class=positive_class, soft=True)


def smooth_reliability(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    positive_class: int | None = None,
    bandwidth: ArrayLike | None = None,
    confidence: float = 0.95,
    weights: ArrayLike | None = None,
) -> SmoothReliability:
    """The curve behind `smooth_ece`: `.accuracy` against `.confidence`, with a band from `.low` to `.high`.

    Both are kernel-weighted means around 201 evenly spaced points from 0 to 1, so smoothing does not bend a calibrated
    model's curve off the diagonal. All four are NaN at a point with no row within three `.bandwidth`s.
    `.density` is that of the confidences at the same points.

    The band is Wilson's interval for the effective number of rows. It holds at each point, not for the whole curve,
    and takes rows as independent: with patients, `uncertainty.bootstrap` the curve at a fixed `bandwidth`.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N].
        positive_class: compare this class's probability with its frequency, instead of the top class's.
        bandwidth: the kernel's standard deviation, from 0.001 to 1. By default it is the smooth ECE.
        confidence: the band's level.
        weights: [N]. They count as rows. Weight 0 leaves a row out.

    Returns:
        A `SmoothReliability` of five arrays [201] and the scalar `.bandwidth`.

    Examples:
        >>> curve = cj.metrics.smooth_reliability(cj.from_binary_probs([0.9] * 40), [1, 1, 1, 0] * 10)
        >>> print(*(f"{x[180]:.2f}" for x in (curve.confidence, curve.low, curve.accuracy, curve.high)))
        0.90 0.60 0.75 0.86
    """
    check_positive_class(positive_class, logits)
    check_range("confidence", confidence, 0, 1 - 1e-9)
    width = None if bandwidth is None else as_scalar("bandwidth", bandwidth, _NARROWEST, 1)
    z = statistics.NormalDist().inv_cdf((1 + confidence) / 2)
    return on_labelled(_curve, logits, labels, weights, width, z, positive_class=positive_class, soft=True)


def calibration_penalty(
    logits: ArrayLike, labels: ArrayLike, *, positive_class: int | None = None, weights: ArrayLike | None = None
) -> Array:
    """A calibration error with useful gradients, to add to a training loss (MMCE).

    It is the root of the mean over all pairs of rows of r_i r_j exp(-|p_i - p_j| / 0.4), where p is the confidence
    and r the outcome less p. One sort computes that. It does not reward accuracy, so use it beside NLL.

    Returns:
        A scalar of 0 or more.

    Examples:
        >>> def loss(logits, labels):
        ...     return cj.metrics.nll(logits, labels) + 2 * cj.metrics.calibration_penalty(logits, labels)
        >>> jax.grad(loss)(jnp.array([[3.0, 0.0]] * 4), jnp.array([0, 0, 0, 1])).shape
        (4, 2)

    References:
        Kumar, Sarawagi and Jain, Trainable calibration measures for neural networks from kernel mean embeddings, 2018.
    """
    check_positive_class(positive_class, logits)
    return on_labelled(_penalty, logits, labels, weights, positive_class=positive_class, soft=True)


def _on_cells(probability: Array, values: Array) -> Array:
    """Each row's value, shared between the two nearest centres of cells."""
    position = (probability * _CELLS - 0.5).clip(0, _CELLS - 1)
    left = jnp.minimum(position.astype(jnp.int32), _CELLS - 2)
    onwards = values * (position - left.astype(position.dtype))
    return bin_sums(jnp.concatenate([values - onwards, onwards]), jnp.concatenate([left, left + 1]), _CELLS)


def _smooth_ece(logits: Array, labels: Array, weights: Array, *, positive_class: int | None) -> Array:
    events = Events.of(logits, labels, positive_class)
    residuals = _on_cells(events.probability, events.residual * weights / weights.sum())
    spectrum = jnp.fft.rfft(jnp.concatenate([residuals, residuals[::-1]]))  # mirrored, which reflects the kernel
    frequencies = jnp.pi * jnp.arange(_CELLS + 1, dtype=residuals.dtype)

    def error_at(width: Array) -> Array:
        return jnp.abs(jnp.fft.irfft(spectrum * jnp.exp(-((frequencies * width) ** 2) / 2))).sum() / 2

    def excess(width: Array) -> Array:
        return width - error_at(width)

    start = jnp.full((), 0.05, residuals.dtype)
    width, _ = increasing_root(lambda x: jax.jvp(excess, (x,), (jnp.ones_like(x),)), start, _NARROWEST, 1)
    return error_at(differentiable_root(excess, width, width < 1.01 * _NARROWEST))


def _curve(
    logits: Array, labels: Array, weights: Array, bandwidth: Array | None, z: Array, *, positive_class: int | None
) -> SmoothReliability:
    events, counts = Events.of(logits, labels, positive_class), as_counts(weights)
    if bandwidth is None:
        bandwidth = jnp.maximum(_smooth_ece(logits, labels, weights, positive_class=positive_class), _NARROWEST)
    p = events.probability
    width, points = jnp.asarray(bandwidth, p.dtype), jnp.linspace(0, 1, _CURVE_POINTS, dtype=p.dtype)
    centres = (jnp.arange(_CELLS, dtype=p.dtype) + 0.5) / _CELLS
    # Directly, because the rounding of a Fourier transform would swamp the places with few rows.
    images = (centres, -centres, 2 - centres, centres - 2, centres + 2)
    kernel = sum(jnp.exp(-(((points[:, None] - image[None]) / width) ** 2) / 2) for image in images)
    cells = jnp.stack([_on_cells(p, counts * x) for x in (1, p, events.happened)], axis=1)
    mass, expected, observed = jnp.matmul(kernel, cells, precision="highest").T
    near = jnp.where(jnp.abs(points[:, None] - centres[None]) <= 3 * width, cells[None, :, 0], 0).max(axis=1) > 0
    safe_mass = jnp.where(near, mass, 1)
    squares = jnp.matmul((kernel / safe_mass[:, None]) ** 2, cells[:, 0], precision="highest")
    accuracy, doubt = (observed / safe_mass).clip(0, 1), z**2 * jnp.where(near, squares, 1)
    spread = jnp.sqrt(doubt * accuracy * (1 - accuracy) + doubt**2 / 4)
    low, high = (((accuracy + doubt / 2 + side * spread) / (1 + doubt)).clip(0, 1) for side in (-1, 1))
    density = mass / (counts.sum() * width * (2 * jnp.pi) ** 0.5)
    level, accuracy, low, high = (nan_unless(near, x) for x in (expected / safe_mass, accuracy, low, high))
    return SmoothReliability(level, accuracy, low, high, density, width)


def _penalty(logits: Array, labels: Array, weights: Array, *, positive_class: int | None) -> Array:
    events = Events.of(logits, labels, positive_class)
    order = jnp.argsort(events.probability)
    residuals = (events.residual * weights / weights.sum())[order]
    growth = jnp.exp(events.probability[order] / _PENALTY_WIDTH)
    # In order of p the kernel is a product, growth_j / growth_i, so a running sum covers all earlier rows.
    square = jnp.sum(residuals * (2 * jnp.cumsum(residuals * growth) / growth - residuals))
    return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)
