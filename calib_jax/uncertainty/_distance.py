"""How far an input's features lie from those of the training set."""

import functools
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import as_float, as_labels, check_count, describe_row, is_concrete
from calib_jax._core.features import as_fitted_rows, as_new_rows, cleaned, gram, product, summed_in_blocks
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import spoilt_unless
from calib_jax._core.numerics import ratio, rounding
from calib_jax._core.sharding import with_automatic_axes
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import group_codes, is_mask

Method = Literal["mahalanobis", "relative", "neighbours"]
_PAIRS_AT_ONCE = 2**23


@register("distance")
class Distance:
    """What `fit_distance` returns. Calling it turns features [..., D] into scores [...]; higher is less familiar.

    Attributes:
        anchors: [M, D], from which it measures: the whitened class means, or every fitted row at length 1.
        used: [M], false for an anchor that only pads.
        centre: [D], the mean that is taken off before whitening. "neighbours" has none.
        whitening: [D, D], which makes the covariance within classes the identity. "neighbours" has none.
        background: [D, D], which does that for the covariance of all rows. Only "relative" has one.
    """

    anchors: Array
    used: Array
    centre: Any = None
    whitening: Any = None
    background: Any = None
    method: Method = static(default="neighbours")
    k: int = static(default=1)

    def __call__(self, features: ArrayLike) -> Array:
        features = as_new_rows(features, self.anchors.shape[-1], self.anchors.shape[:-2])
        return with_automatic_axes(_scores, self, features)


def fit_distance(
    features: ArrayLike,
    labels: ArrayLike | None,
    *,
    method: Method = "mahalanobis",
    k: int = 10,
    weights: ArrayLike | None = None,
) -> Distance:
    """Learn where the training rows' features lie, to score how far others lie from them.

    Args:
        features: [N, D] of the training rows, from `models.features`.
        labels: [N] class indices. "neighbours" needs none.
        method: "mahalanobis" is the least squared distance to a class mean, under one covariance pooled within classes.
            A row that moves in a direction in which no fitted row did, such as a dead feature, scores very high.
            "relative" takes off the squared distance under one Gaussian for all rows, and so ignores such directions.
            "neighbours" is the distance to the `k`-th nearest fitted row, after scaling all rows to length 1. Its
            fit holds those rows, also when it is saved.
        k: for "neighbours".
        weights: [N]; 0 leaves a row out. "neighbours" takes only 0 and 1.

    Returns:
        A `Distance`, which `save` can store.

    Examples:
        >>> distance = cj.uncertainty.fit_distance([[0.0], [2.0], [10.0], [12.0]], [0, 0, 1, 1])
        >>> print(distance([[1.0], [6.0], [13.0]]).round(2))
        [ 0. 25.  4.]

    References:
        Lee, Lee, Lee and Shin, A simple unified framework for detecting out-of-distribution samples, 2018.
        Ren et al., A simple fix to Mahalanobis distance for improving near-OOD detection, 2021.
        Sun, Ming, Zhu and Li, Out-of-distribution detection with deep nearest neighbors, 2022.
    """
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {', '.join(get_args(Method))}, got {method!r}.")
    features, weights = as_fitted_rows(features, weights)
    if method == "neighbours":
        _check_neighbours(k, weights)
        return with_automatic_axes(functools.partial(_fit_neighbours, k=k), features, weights)
    if labels is None:
        raise TypeError(f"method={method!r} needs labels. Without them, use method='neighbours'.")
    labels = as_labels(labels, len(features))
    if is_concrete(labels, weights):
        _check_classes(np.asarray(labels), np.asarray(weights) > 0)
    codes = group_codes(labels, len(features))
    classes = int(codes.max()) + 1 if is_concrete(codes) else len(features)  # as many as there can be
    fit = functools.partial(_fit_gaussians, classes=classes, method=method)
    return with_automatic_axes(fit, features, weights, codes, labels >= 0)


def _check_neighbours(k: int, weights: Any) -> None:
    check_count("k", k)
    if is_concrete(weights) and not is_mask(np.asarray(weights)):
        raise ValueError("A neighbour counts once, so weights must be a mask of 0 and 1.")
    if k > (rows := np.count_nonzero(weights) if is_concrete(weights) else len(weights)):
        raise ValueError(f"k must be at most the number of fitted rows, {rows}, got {k}.")


def _check_classes(labels: np.ndarray, used: np.ndarray) -> None:
    if (bad := (labels < 0) & used).any():
        raise ValueError(
            f"labels must be 0 or more, but {describe_row(bad)} is {labels[bad][0]}. Weight 0 leaves a row out."
        )
    if len(np.unique(labels[used])) == used.sum():
        raise ValueError("No class has two rows, so there is no covariance. Add rows, or use method='neighbours'.")


@functools.partial(jax.jit, static_argnames="k")
def _fit_neighbours(features: Array, weights: Array, *, k: int) -> Distance:
    features, weights, valid = cleaned(features, weights)
    valid &= is_mask(weights) & ((weights > 0).sum() >= k)
    return spoilt_unless(valid, Distance(_at_unit_length(features), weights > 0, k=k))


def _at_unit_length(rows: Array) -> Array:
    rows = ratio(rows, jnp.abs(rows).max(axis=-1, keepdims=True), 0)  # so that no square overflows
    return rows * jax.lax.rsqrt(jnp.sum(rows**2, axis=-1, keepdims=True).clip(0.5))


@functools.partial(jax.jit, static_argnames=("classes", "method"))
def _fit_gaussians(
    features: Array, weights: Array, codes: Array, is_labelled: Array, *, classes: int, method: Method
) -> Distance:
    features, weights, valid = cleaned(features, weights)
    shares, origin = weights / weights.sum(), features[weights.argmax()]
    rows = features - origin[None]  # from one of the rows, so that a constant feature is exactly 0

    def by_class(shares: Array, rows: Array, codes: Array) -> Any:
        return [jax.ops.segment_sum(x, codes, classes) for x in (shares, shares[:, None] * rows)]

    sizes, sums = summed_in_blocks(by_class, shares, rows, codes)
    means, mean = ratio(sums, sizes[:, None], 0), sums.sum(axis=0, keepdims=True)
    within = summed_in_blocks(lambda shares, rows, codes: gram(shares, rows - means[codes]), shares, rows, codes)
    whitening, background = _whitenings(within, within + gram(sizes, means - mean), method)
    fit = Distance(product(means - mean, whitening), sizes > 0, origin + mean[0], whitening, background, method)
    valid &= (is_labelled | (weights == 0)).all() & ((weights > 0).sum() > fit.used.sum())
    return spoilt_unless(valid, fit)


def _whitenings(within: Array, total: Array, method: Method) -> tuple[Array, Array | None]:
    """Features are first scaled to a variance of 1, so that rounding loses none for its unit."""
    variances = jnp.diag(total)
    typical = ratio(variances.sum(), (variances > 0).sum(), 1)
    basis = jnp.diag(jax.lax.rsqrt(jnp.where(variances > 0, variances, typical)))
    if method == "mahalanobis":
        return _whitened(basis, within)[0], None
    background, varies = _whitened(basis, total)
    background *= varies[None]
    return _whitened(background, within)[0], background


def _whitened(basis: Array, covariance: Array) -> tuple[Array, Array]:
    """`basis`, turned and scaled to make `covariance` the identity, and which of its directions vary at all."""
    values, vectors = jnp.linalg.eigh(product(basis.T, product(covariance, basis)))
    least = 2 * rounding(values.dtype) * values[-1].clip(1)
    return product(basis, vectors) * jax.lax.rsqrt(values.clip(least))[None], values > least


@jax.jit
def _scores(fit: Distance, features: Array) -> Array:
    rows = as_float(features).reshape(-1, features.shape[-1])
    offsets = jnp.where(fit.used, jnp.sum(fit.anchors**2, axis=1) / 2, jnp.inf)

    def squared_distance(point: Array) -> Array:
        # A product finds the anchor, and a difference measures the distance, which the product would round.
        _, nearest = jax.lax.top_k(product(fit.anchors, point) - offsets, fit.k)
        return jnp.sum((point - fit.anchors[nearest[-1]]) ** 2)

    def score(row: Array) -> Array:
        if fit.method == "neighbours":
            return jnp.sqrt(squared_distance(_at_unit_length(row)))
        distance = squared_distance(product(row - fit.centre, fit.whitening))
        if fit.method == "relative":
            distance -= jnp.sum(product(row - fit.centre, fit.background) ** 2)
        return distance

    scores = jax.lax.map(score, rows, batch_size=max(_PAIRS_AT_ONCE // max(fit.anchors.shape), 1))
    return spoilt_unless(jnp.isfinite(rows).all(axis=1), scores).reshape(features.shape[:-1])
