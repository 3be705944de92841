"""The main job, end to end: train a mixup ensemble, then fit, predict, adapt, decide and save."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax import augment, corruptions, data, ensembles, metrics, models, parallel, plots, referral, training, tta
from calib_jax._io.atomic import write_text
from calib_jax._io.saved import save
from calib_jax.pipeline import Pipeline, fit_pipeline
from calib_jax.plots._figures import panels, save_png

SHIFTS, SEVERITY = ("gaussian_noise", "gaussian_blur", "motion_blur", "contrast"), 4
_HELD_OUT = 500
_METRICS = {name: metrics.METRICS[name].function for name in ("accuracy", "ece", "nll", "brier")}


class Setup(NamedTuple):
    train: data.ImageSet
    validation: data.ImageSet
    test: data.ImageSet
    recipe: training.Recipe
    max_risk: float


class Outcome(NamedTuple):
    rows: list[dict[str, Any]]
    pipeline: Pipeline
    adapted: dict[str, Pipeline]  # by test set
    accepted: dict[str, tuple[float, float]]  # by test set: the share that the decision accepts, and its error rate


def digits(seed: int) -> Setup:
    from sklearn.datasets import load_digits

    source = load_digits()
    images = jax.image.resize(source.images[..., None] / 16, (len(source.images), 16, 16, 1), "bilinear")
    everything = data.ImageSet(np.asarray(images), source.target, tuple("0123456789"))
    train, validation, test = data.split(everything, (150, _HELD_OUT, len(everything) - 150 - _HELD_OUT), seed=seed)
    policy = augment.HeklerPolicy(flip_prob=0.0)  # a mirrored digit is not that digit
    return Setup(train, validation, test, training.Recipe(augment=policy), max_risk=0.05)


def from_folder(folder: Path, seed: int) -> Setup:
    if not all((folder / name).is_file() for name in ("train.npz", "test.npz")):
        raise FileNotFoundError(f"{folder} must hold train.npz and test.npz, each with the arrays 'image' and 'label'.")
    available, test = data.load_npz(folder / "train.npz"), data.load_npz(folder / "test.npz")
    if available.class_names != test.class_names or available.images.shape[1:] != test.images.shape[1:]:
        raise ValueError(f"train.npz and test.npz in {folder} must have the same classes and image size.")
    most = int(np.bincount(available.labels, minlength=len(test.class_names)).min()) * len(test.class_names)
    chosen = data.balanced_subset(available, max(min(950 + _HELD_OUT, most), 3 * len(test.class_names)), seed=seed)
    train, validation = data.split(chosen, (950, _HELD_OUT), seed=seed)
    recipe = training.Recipe(augment=augment.RahamanPolicy(pad=4, cutout=test.images.shape[1] // 4))
    return Setup(train, validation, test, recipe, max_risk=0.25)


def trained(setup: Setup, members: int, epochs: int, seed: int, **options: Any) -> Callable:
    """The ensemble, as `predict`."""
    model = models.create("small_cnn", len(setup.train.class_names))
    key, recipe = jax.random.split(jax.random.key(seed), 3)[0], dataclasses.replace(setup.recipe, epochs=epochs)
    variables = training.train_ensemble(
        key, model, setup.train.images, setup.train.labels, recipe, num_members=members, **options
    )
    return parallel.ensemble_predictor(model.apply, variables)


def run(setup: Setup, out: Path, members: int, epochs: int, seed: int) -> Outcome:
    """Write results.csv, reliability.png, pipeline.npz and calibrator.npz under `out`."""
    out.mkdir(parents=True, exist_ok=True)
    _, shift_key, view_key = jax.random.split(jax.random.key(seed), 3)
    # Every row of the table reads the same forward passes, so the pipeline gets them as cached logits.
    views, predict = augment.flips_and_shifts(), trained(setup, members, epochs, seed)
    view_logits = functools.partial(tta.view_logits, view_key, predict, views=views, batch_size=100)
    validation, labels = view_logits(setup.validation.images), setup.test.labels
    decision = functools.partial(referral.certify, max_risk=setup.max_risk)
    pipeline = fit_pipeline(None, validation, setup.validation.labels, views=views, decision=decision, seed=seed)
    without_views = ensembles.fit_pool_then_calibrate(validation[0], setup.validation.labels)
    outcome = Outcome([], pipeline, {}, {})
    figure, axes = panels(1, 2, width=4.5, height=4, sharey=True)
    for ax, name in zip(axes[0], ("clean", "shifted"), strict=True):
        logits = view_logits(setup.test.images if name == "clean" else shifted(shift_key, setup.test.images))
        outcome.adapted[name] = dataclasses.replace(pipeline, decision=None, dropped_decision=True).adapt(None, logits)
        calibrated = np.asarray(pipeline(None, logits, check_drift=False))
        # Each method is one or more sets of predictions, whose scores are averaged.
        methods: dict[str, Any] = {
            "single model": logits[0],
            "pooled": [ensembles.mean_pool(logits[0])],
            "pool-then-calibrate": [without_views(logits[0])],
            "pool-then-calibrate + TTA": [calibrated],
            "pool-then-calibrate + TTA + adapt": [outcome.adapted[name](None, logits, check_drift=False)],
        }
        for method, sets in methods.items():
            scores = {key: float(np.mean([metric(z, labels) for z in sets])) for key, metric in _METRICS.items()}
            outcome.rows.append({"test_set": name, "method": method} | scores)
            plots.reliability(
                ax, np.concatenate(sets), np.tile(labels, len(sets)), min_count=10 * len(sets), label=method
            )
        ax.set_title(f"{name.capitalize()} test images")
        accepted = np.asarray(pipeline.decision.accepts(calibrated))
        mistakes = np.sum(accepted & (calibrated.argmax(axis=1) != labels))
        outcome.accepted[name] = accepted.mean(), mistakes / max(accepted.sum(), 1)
    axes[0, 0].legend(frameon=False, loc="lower right", fontsize="small")
    save_png(figure, out / "reliability.png")
    save(out / "pipeline.npz", pipeline)
    save(out / "calibrator.npz", without_views)
    cells = ([f"{x:.5f}" if isinstance(x, float) else x for x in row.values()] for row in outcome.rows)
    write_text(out / "results.csv", "".join(",".join(line) + "\n" for line in (list(outcome.rows[0]), *cells)))
    return outcome


def shifted(key: jax.Array, images: Any, names: Sequence[str] = SHIFTS, severity: int = SEVERITY) -> np.ndarray:
    """The images under each of the corruptions in turn."""
    keys, result = jax.random.split(key, len(images)), np.empty(images.shape, np.float32)
    for first, name in enumerate(names[: len(images)]):
        rows = slice(first, None, len(names))
        result[rows] = jax.vmap(functools.partial(corruptions.corrupt, name=name, severity=severity))(
            keys[rows], images[rows]
        )
    return result
