"""Fitting a pipeline."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from calib_jax._core.checks import as_labels, raise_for_values
from calib_jax._core.groups import group_codes, rows_for_a_decision
from calib_jax._core.types import ArrayLike
from calib_jax._runtime.batches import in_batches
from calib_jax._runtime.images import Images, check_images
from calib_jax.augment import flips_and_shifts
from calib_jax.base import Augment, Fit, Pool
from calib_jax.calibrators import fit_bayesian, fit_temperature
from calib_jax.ensembles._pools import by_value, mean_pool
from calib_jax.pipeline._blending import choose_view_weights, pooled
from calib_jax.pipeline._inputs import cached_logits, fit_decision, views_of_each_image
from calib_jax.pipeline._pipeline import Pipeline
from calib_jax.shift import fit_reference
from calib_jax.tta._views import Predict, ViewRunner, as_views

_DRAWS_OF_A_POLICY = 4


def fit_pipeline(
    predict: Predict | None,
    images: Images | ArrayLike,
    labels: ArrayLike,
    *,
    views: Sequence[Augment] | Augment | None = None,
    fit: Fit = fit_bayesian,
    decision: Callable[..., Any] | None = None,
    groups: ArrayLike | None = None,
    seed: int = 0,
    pool: Pool = mean_pool,
    batch_size: int = 128,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Pipeline:
    """From a model and validation images to a `Pipeline`: views, a pool, a calibrator and a decision.

    Each member's logits are (1 - a) original + a mean(views). Views that do harm are dropped, and a is chosen
    together with the calibrator, by validation NLL. Members are then pooled, and the pool is calibrated. Use 200
    images or more. Not for use under `jit`, though its result is.

    Args:
        predict: `predict(images) -> [B, C]`, or [K, B, C] for an ensemble, as in `tta.view_logits`. With None,
            `images` is what `tta.view_logits(..., views=views)` gave, or logits [N, C] without views.
        images: [N, H, W, channels], uint8 or floats in [0, 1], or a data set's streamed `images`.
        labels: [N].
        views: besides the original. The default is `augment.flips_and_shifts()`, and `()` is none. A single
            random policy makes four views, which are the same draws for every image.
        fit: the calibrator's.
        decision: `decision(log_probs, labels)`, such as `partial(referral.certify, max_risk=0.05)`. The views'
            weights and the calibrator then get a random fifth of the images (200 at least, half at most), and it gets
            the rest.
        groups: [N] patient ids, never split between the two, and passed on to `decision`.
        seed: fixes that split and any random views.
        pool: for an ensemble's members.
        batch_size: images in each call of `predict`.
        mesh: spreads each batch over devices.
        progress: show a bar on long runs.

    Examples:
        >>> images = np.random.default_rng(0).random((200, 8, 8, 3), np.float32)
        >>> predict = lambda images: 10 * images[:, 0, 0]  # reads one corner, so every view does harm
        >>> pipeline = cj.fit_pipeline(predict, images, images[:, 0, 0].round(1).argmax(axis=1))
        >>> pipeline.num_passes, pipeline(predict, images).shape
        (1, (200, 3))
    """
    pool = by_value(pool)
    offered = None if views is None else (views,) * _DRAWS_OF_A_POLICY if callable(views) else as_views(views)
    if predict is None:
        cached = np.asarray(cached_logits(images))
        count = cached.shape[-2]
    else:
        check_images(images)
        count = images.shape[0]
    # Before the forward passes, which may take long.
    labels, codes = np.asarray(as_labels(labels, count)).astype(np.int64), group_codes(groups, count)
    if decision is not None and codes.max() < 1:
        raise ValueError("A decision is fitted on other images than the calibrator, so one image or group is too few.")
    if predict is None:
        logits, named = cached, _views_behind(cached, offered)
    else:
        named = flips_and_shifts() if offered is None else offered
        runner = ViewRunner(predict, jax.random.key(seed), dict(enumerate(named, 1)))
        options: dict[str, Any] = {"batch_size": batch_size, "mesh": mesh, "progress": progress}
        on_batch = functools.partial(views_of_each_image, runner)
        logits = np.asarray(in_batches(on_batch, images, axis=-2, traced=False, **options))
    raise_for_values(logits, labels)
    held_out = np.zeros(count, bool) if decision is None else rows_for_a_decision(codes, seed)
    seen, seen_labels = logits[..., ~held_out, :], labels[~held_out]
    judge = fit_temperature if fit is fit_bayesian else fit  # its NLL on its own rows jumps as members take over
    view_weights = choose_view_weights(seen, seen_labels, codes[~held_out], pool, judge).tolist()
    calibrator = fit(pooled(seen, view_weights, pool), seen_labels, weights=np.ones(len(seen_labels), np.float32))
    log_probs = np.asarray(calibrator(pooled(logits, view_weights, pool)))
    held_out_groups = None if groups is None else np.asarray(groups)[held_out]
    return Pipeline(
        calibrator=calibrator,
        decision=decision and fit_decision(decision, log_probs[held_out], labels[held_out], held_out_groups),
        reference=fit_reference(log_probs, labels, groups=codes, seed=seed),
        adaptation=None,
        views=named,
        view_weights=tuple(view_weights),
        pool=pool,
        num_members=logits.shape[1],
        num_classes=logits.shape[-1],
        num_images=len(seen_labels),
        seed=int(seed),
    )


def _views_behind(logits: np.ndarray, views: tuple[Augment, ...] | None) -> tuple[Any, ...]:
    """The views of cached logits, or None for each if nobody said which they are."""
    if views is not None and len(views) != len(logits) - 1:
        raise ValueError(
            f"Cached logits must have the original and the {len(views)} views as their first axis, got {len(logits)}. "
            "For an ensemble without views, pass logits[None]."
        )
    return (None,) * (len(logits) - 1) if views is None else views
