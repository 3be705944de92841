"""The main job, end to end: train a mixup ensemble, apply TTA, pool, calibrate and score."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax import augment, corruptions, data, ensembles, metrics, models, parallel, plots, training, tta
from calib_jax._io.atomic import write_text
from calib_jax._io.saved import save
from calib_jax.plots._figures import panels, save_png

DRAWS = 50
SHIFTS, SEVERITY = ("gaussian_noise", "gaussian_blur", "motion_blur", "contrast"), 4
_POOL_SIZE = 500
_METRICS = {name: metrics.METRICS[name].function for name in ("accuracy", "ece", "nll", "brier")}


class Setup(NamedTuple):
    train: data.ImageSet
    held_out: data.ImageSet  # validation sets are drawn from these
    test: data.ImageSet
    validation_size: int
    recipe: training.Recipe
    views: augment.HeklerPolicy


def digits(seed: int) -> Setup:
    from sklearn.datasets import load_digits

    source = load_digits()
    images = jax.image.resize(source.images[..., None] / 16, (len(source.images), 16, 16, 1), "bilinear")
    everything = data.ImageSet(np.asarray(images), source.target, tuple("0123456789"))
    train, held_out, test = data.split(everything, (150, _POOL_SIZE, len(everything) - 150 - _POOL_SIZE), seed=seed)
    views = augment.HeklerPolicy(flip_prob=0.0)  # a mirrored digit is not that digit
    return Setup(train, held_out, test, 100, training.Recipe(augment=views), views)


def from_folder(folder: Path, seed: int) -> Setup:
    if not all((folder / name).is_file() for name in ("train.npz", "test.npz")):
        raise FileNotFoundError(f"{folder} must hold train.npz and test.npz, each with the arrays 'image' and 'label'.")
    available, test = data.load_npz(folder / "train.npz"), data.load_npz(folder / "test.npz")
    if available.class_names != test.class_names or available.images.shape[1:] != test.images.shape[1:]:
        raise ValueError(f"train.npz and test.npz in {folder} must have the same classes and image size.")
    most = int(np.bincount(available.labels, minlength=len(test.class_names)).min()) * len(test.class_names)
    chosen = data.balanced_subset(available, max(min(950 + _POOL_SIZE, most), 3 * len(test.class_names)), seed=seed)
    train, held_out = data.split(chosen, (950, _POOL_SIZE), seed=seed)
    recipe = training.Recipe(augment=augment.RahamanPolicy(pad=4, cutout=test.images.shape[1] // 4))
    return Setup(train, held_out, test, min(50, len(held_out)), recipe, augment.HeklerPolicy())


def run(setup: Setup, out: Path, members: int, epochs: int, seed: int) -> list[dict[str, Any]]:
    """Write results.csv, reliability.png and calibrator.npz under `out`, and return the table's rows."""
    out.mkdir(parents=True, exist_ok=True)
    train_key, shift_key, view_key = jax.random.split(jax.random.key(seed), 3)
    model = models.create("small_cnn", len(setup.train.class_names))
    recipe = dataclasses.replace(setup.recipe, epochs=epochs)
    variables = training.train_ensemble(
        train_key, model, setup.train.images, setup.train.labels, recipe, num_members=members
    )
    view_logits = functools.partial(
        tta.view_logits,
        view_key,
        parallel.ensemble_predictor(model.apply, variables),
        augment=setup.views,
        batch_size=100,
    )
    held_out = view_logits(setup.held_out.images, num_augmentations=0)[0]
    rng = np.random.default_rng(seed)
    draws = np.stack([rng.permutation(len(setup.held_out))[: setup.validation_size] for _ in range(DRAWS)])
    fits = jax.vmap(ensembles.fit_pool_then_calibrate, (1, 0))(held_out[:, draws], setup.held_out.labels[draws])

    def calibrated(logits: jax.Array) -> jax.Array:
        return jax.lax.map(lambda fit: fit(logits), fits)

    rows: list[dict[str, Any]] = []
    figure, axes = panels(1, 2, width=4.5, height=4, sharey=True)
    for ax, name in zip(axes[0], ("clean", "shifted"), strict=True):
        views = view_logits(setup.test.images if name == "clean" else _shifted(shift_key, setup.test.images))
        # Each method has a leading axis to average over: members, or validation draws.
        methods = {
            "single model": views[0],
            "pooled": ensembles.mean_pool(views[0])[None],
            "pool-then-calibrate": calibrated(views[0]),
            "pool-then-calibrate + TTA": calibrated(ensembles.logit_pool(views)),
        }
        for method, logits in methods.items():
            scores = {
                key: float(np.mean([metric(z, setup.test.labels) for z in logits])) for key, metric in _METRICS.items()
            }
            rows.append({"test_set": name, "method": method} | scores)
            together = logits.reshape(-1, logits.shape[-1]), np.tile(setup.test.labels, len(logits))
            plots.reliability(ax, *together, min_count=10 * len(logits), label=method)
        ax.set_title(f"{name.capitalize()} test images")
    axes[0, 0].legend(frameon=False, loc="lower right")
    save_png(figure, out / "reliability.png")
    save(out / "calibrator.npz", jax.tree.map(lambda x: x[0], fits))
    lines = [list(rows[0]), *([f"{x:.5f}" if isinstance(x, float) else x for x in row.values()] for row in rows)]
    write_text(out / "results.csv", "".join(",".join(line) + "\n" for line in lines))
    return rows


def _shifted(key: jax.Array, images: Any) -> np.ndarray:
    """The images under each of the corruptions in turn."""
    keys, shifted = jax.random.split(key, len(images)), np.empty(images.shape, np.float32)
    for first, name in enumerate(SHIFTS[: len(images)]):
        rows = slice(first, None, len(SHIFTS))
        shifted[rows] = jax.vmap(functools.partial(corruptions.corrupt, name=name, severity=SEVERITY))(
            keys[rows], images[rows]
        )
    return shifted
