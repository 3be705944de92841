"""Fitting a pipeline."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from calib_jax._core.calling import Predict
from calib_jax._core.images import check_images
from calib_jax._core.types import ArrayLike
from calib_jax._core.weights import weights_as_evidence
from calib_jax.augment import flips_and_shifts
from calib_jax.base import Augment, Fit, Pool
from calib_jax.calibrators import fit_bayesian
from calib_jax.ensembles._pools import by_value, mean_pool
from calib_jax.pipeline._blending import choose_view_weights, first, pooled
from calib_jax.pipeline._inputs import Inputs, are_our_images, cached_logits, check_lined_up, check_rows_alone
from calib_jax.pipeline._pipeline import Pipeline, network_of
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._job.job import Decide, as_deciders, fit_job
from calib_jax.predictions._read.cells import as_class_names, label_positions
from calib_jax.selection import select_calibrator
from calib_jax.tta import as_views

_DRAWS_OF_A_POLICY = 4


def fit_pipeline(
    predict: Predict | None,
    images: Any,
    labels: ArrayLike | None = None,
    *,
    views: Sequence[Augment] | Augment | None = None,
    fit: Fit = fit_bayesian,
    decision: Decide | Sequence[Decide] | None = None,
    groups: ArrayLike | None = None,
    seed: int = 0,
    pool: Pool = mean_pool,
    batch_size: int = 128,
    mesh: Mesh | None = None,
    progress: bool = True,
    method: str | None = None,
    weights: ArrayLike | None = None,
    classes: Sequence[Any] | None = None,
) -> Pipeline:
    """From a model and labelled inputs to a `Pipeline`: views, a pool, a calibrator and a decision.

    Each member's logits are (1 - a) original + a mean(views). Views that do harm are dropped, and a is chosen by the
    NLL after temperature scaling. Members are then pooled, and the pool is calibrated. Use 200 cases or more, that the
    model was not trained on. Not for use under `jit`, though its result is.

    Args:
        predict: `predict(batch) -> [B, C]`, or [K, B, C] for an ensemble, or a `torch.nn.Module`. Its output may be a
            tensor, or have the logits as a field `logits`. With None, `images` is what
            `tta.view_logits(..., views=views)` gave, or logits [N, C] without views.
        images: the inputs, which need not be images. Arrays of four axes are taken for images [N, H, W, channels],
            uint8 or in [0, 1], and `predict` gets them as floats. Anything else it gets in batches of the same kind:
            an array, a tensor, a DataFrame, a list, a dict or tuple of those, or what a DataLoader yields.
        labels: [N], as positions or as names from `classes`. A loader whose batches are (inputs, labels) needs none.
        views: besides the original. The default is `augment.flips_and_shifts()` for images and none for other inputs;
            `()` is none. A single random policy makes four views, which are the same draws for every image.
        fit: the calibrator's.
        decision: `decision(log_probs, labels)`, such as `partial(referral.certify, max_risk=0.05)`, or a list of those.
            The views' weights and the calibrator then get a random part of the cases, and it gets the rest: see
            docs/decisions.md. Cases that would void its promise stop the fit: see docs/gate.md.
        groups: [N] patient ids, never split between the two, and passed on to `decision`.
        seed: fixes that split and any random views.
        pool: for an ensemble's members.
        batch_size: cases in each call of `predict`. A loader keeps its own.
        mesh: spreads each batch of images over devices.
        progress: show a bar on long runs.
        method: in place of `fit` and `pool`, "auto" or another name that `selection.select_calibrator` takes.
        weights: [N], one over each case's chance of having been labelled, as in `predictions.fit`.
        classes: the classes' names, in the order of the logits.

    Returns:
        A `Pipeline`. `pipeline(predict, inputs)` gives calibrated log-probabilities [N, C], and `.decision` takes them.

    Examples:
        >>> images = np.random.default_rng(0).random((200, 8, 8, 3), np.float32)
        >>> predict = lambda images: 10 * images[:, 0, 0]  # reads one corner, so every view does harm
        >>> pipeline = cj.fit_pipeline(predict, images, images[:, 0, 0].round(1).argmax(axis=1))
        >>> pipeline.num_passes, pipeline(predict, images).shape
        (1, (200, 3))
    """
    if method is not None and (fit, pool) != (fit_bayesian, mean_pool):
        raise TypeError("method chooses the calibrator and the pool, so pass either method, or fit and pool.")
    pool, deciders = by_value(pool), as_deciders(decision)
    offered = None if views is None else (views,) * _DRAWS_OF_A_POLICY if callable(views) else as_views(views)
    inputs = None
    if predict is not None:
        as_given = _are_not_images(predict, images, offered)
        inputs = Inputs(predict, images, as_given=as_given, batch_size=batch_size, mesh=mesh, progress=progress)
    check_lined_up(inputs, labels, groups=groups, weights=weights)
    labels = None if labels is None else label_positions(labels, classes)
    if inputs is None:
        logits = cached_logits(images)
        offered = _views_behind(logits, offered)
    else:
        offered = offered if offered is not None else flips_and_shifts() if inputs.look_like_images else ()
        check_rows_alone(inputs)
        logits = inputs.logits(dict(enumerate(offered, 1)), seed)
        labels = label_positions(inputs.labels, classes) if labels is None else labels
    names = as_class_names(classes, logits.shape[-1])

    def calibrate(cases: Cases) -> Pipeline:
        view_weights = choose_view_weights(cases, pool)
        bare = Pipeline(
            calibrator=None,
            decision=None,
            reference=None,
            adaptation=None,
            views=offered,
            view_weights=tuple(view_weights.tolist()),
            pool=pool,
            num_members=logits.shape[1],
            num_classes=logits.shape[-1],
            num_images=len(cases.labels),
            seed=int(seed),
            class_names=names,
            inputs_as_given=inputs is not None and inputs.images is None,
            normalises=bool(view_weights[1:].any()),
        )
        members = bare._members(cases.logits)
        if method is None:
            calibrator = fit(pooled(members, pool), cases.labels, weights=weights_as_evidence(cases.weights))
            return dataclasses.replace(bare, calibrator=calibrator, method=type(calibrator).__name__)
        options: dict[str, Any] = {"method": method, "groups": cases.codes, "weights": cases.weights, "seed": seed}
        selection = select_calibrator(members if len(members) > 1 else first(members), cases.labels, **options)
        return dataclasses.replace(bare, calibrator=selection.fitted, method=selection.name)

    fitted = fit_job(calibrate, Cases.of(logits, labels, groups, weights), deciders, seed)
    return dataclasses.replace(fitted, **network_of(inputs)) if deciders else fitted


def _are_not_images(predict: Predict, inputs: Any, views: tuple[Augment, ...] | None) -> bool:
    """An array of four axes that is no stack of images goes to the model as it is, if no views are wanted."""
    if not are_our_images(predict, inputs):
        return True
    try:
        check_images(inputs)
    except (TypeError, ValueError) as error:
        if views != ():
            raise type(error)(f"{error} To give the model these inputs as they are, pass views=().") from None
        return True
    return False


def _views_behind(logits: np.ndarray, views: tuple[Augment, ...] | None) -> tuple[Any, ...]:
    """The views of cached logits, or None for each if nobody said which they are."""
    if views is not None and len(views) != len(logits) - 1:
        raise ValueError(
            f"Cached logits must have the original and the {len(views)} views as their first axis, got {len(logits)}. "
            "For an ensemble without views, pass logits[None]."
        )
    return (None,) * (len(logits) - 1) if views is None else views
