"""The main job, end to end: train a mixup ensemble, then fit, certify, adapt, audit and save."""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax import augment, corruptions, data, ensembles, metrics, models, parallel, plots, referral, training, tta
from calib_jax._core.atomic import PICTURE, SAVED, Kind, check_output, write_text
from calib_jax._core.audit import Audit
from calib_jax._core.saved import save
from calib_jax._core.words import in_columns
from calib_jax.calibrators import fit_bayesian
from calib_jax.pipeline import Pipeline, fit_pipeline
from calib_jax.plots._figures import panels, save_png
from calib_jax.shift import Matched, fit_feature_reference

SHIFTS = ("gaussian_blur", "contrast")
_HELD_OUT, _MOST_TO_MATCH, _BATCH = 500, 500, 100
_METRICS = {name: metrics.METRICS[name].function for name in ("accuracy", "ece", "nll", "brier")}
_RESULTS = Kind("the demo's table", rb"test_set,method,")
_OUTPUTS = dict.fromkeys(("pipeline.npz", "calibrator.npz", "features.npz"), SAVED)
_OUTPUTS |= {"results.csv": _RESULTS, "reliability.png": PICTURE}
_VIEWS = augment.flips_and_shifts()


class Setup(NamedTuple):
    train: data.ImageSet
    validation: data.ImageSet  # for every calibrator
    certifying: data.ImageSet  # for the decision alone
    test: data.ImageSet
    recipe: training.Recipe
    max_risk: float
    severity: int  # of the shift


class AtSite(NamedTuple):
    methods: dict[str, Any]  # each is one or more sets of predictions, whose scores are averaged
    adapted: Pipeline
    matched: Matched
    accepted: float  # the share that the decision accepts
    audit: Audit


class Outcome(NamedTuple):
    rows: list[dict[str, Any]]
    pipeline: Pipeline
    sites: dict[str, AtSite]


def digits(seed: int) -> Setup:
    """Off centre and with few to train on, so that the networks err on about one in ten, as most models do."""
    from sklearn.datasets import load_digits

    source, rng = load_digits(), np.random.default_rng(seed)
    enlarged = np.asarray(jax.image.resize(source.images / 16, (len(source.images), 12, 12), "bilinear"))
    corners = rng.integers(5, size=(len(enlarged), 2))
    images = [np.pad(x, ((top, 4 - top), (left, 4 - left))) for x, (top, left) in zip(enlarged, corners, strict=True)]
    everything = data.ImageSet(np.stack(images)[..., None], source.target, tuple("0123456789"))
    train, validation, certifying, test = data.split(everything, (60, _HELD_OUT, 400, 837), seed=seed)
    policy = augment.HeklerPolicy(flip_prob=0.0)  # a mirrored digit is not that digit
    return Setup(
        train, validation, certifying, test, training.Recipe(augment=policy, mixup=1.0), max_risk=0.05, severity=1
    )


def from_folder(folder: Path, seed: int) -> Setup:
    if not all((folder / name).is_file() for name in ("train.npz", "test.npz")):
        raise FileNotFoundError(f"{folder} must hold train.npz and test.npz, each with the arrays 'image' and 'label'.")
    available, unseen = data.load_npz(folder / "train.npz"), data.load_npz(folder / "test.npz")
    classes = len(unseen.class_names)
    if available.class_names != unseen.class_names or available.images.shape[1:] != unseen.images.shape[1:]:
        raise ValueError(f"train.npz and test.npz in {folder} must have the same classes and image size.")
    most = int(np.bincount(available.labels, minlength=classes).min()) * classes
    chosen = data.balanced_subset(available, max(min(950 + _HELD_OUT, most), 3 * classes), seed=seed)
    train, validation = data.split(chosen, (950, _HELD_OUT), seed=seed)
    share = min(_HELD_OUT / len(unseen), 1 / 3)
    certifying, test = data.split(unseen, (share, 1 - share), seed=seed)
    recipe = training.Recipe(augment=augment.RahamanPolicy(pad=4, cutout=test.images.shape[1] // 4), mixup=1.0)
    return Setup(train, validation, certifying, test, recipe, max_risk=0.25, severity=3)


class _Home:
    """The ensemble, and all that is fitted on clean images."""

    def __init__(self, setup: Setup, members: int, epochs: int, seed: int) -> None:
        train, validation, certifying = setup.train, setup.validation, setup.certifying
        train_key, self.shift_key, self.view_key = jax.random.split(jax.random.key(seed), 3)
        self.model = models.create("small_cnn", len(train.class_names))
        recipe = dataclasses.replace(setup.recipe, epochs=epochs)
        self.variables = training.train_ensemble(
            train_key, self.model, train.images, train.labels, recipe, num_members=members
        )
        self.predict = parallel.ensemble_predictor(self.model.apply, self.variables)
        # Every row of the table reads the same forward passes, so the pipeline gets them as cached logits.
        logits = self.view_logits(self.predict, validation.images)
        self.without_views = ensembles.fit_pool_then_calibrate(logits[0], validation.labels)
        self.bayesian = ensembles.fit_pool_then_calibrate(logits[0], validation.labels, fit=fit_bayesian)
        self.undecided = fit_pipeline(None, logits, validation.labels, views=_VIEWS, seed=seed)
        self.pipeline = self.undecided.with_decision(
            functools.partial(referral.certify, max_risk=setup.max_risk),
            None,
            self.view_logits(self.predict, certifying.images),
            certifying.labels,
        )
        self.shares = np.bincount(certifying.labels, minlength=len(train.class_names)) / len(certifying)
        self.features = fit_feature_reference(
            self.model, self.variables, validation.images, validation.labels, batch_size=_BATCH
        )

    def view_logits(self, predict: Any, images: Any) -> Any:
        return tta.view_logits(self.view_key, predict, images, views=_VIEWS, batch_size=_BATCH)

    def meet(self, images: Any, labels: np.ndarray) -> AtSite:
        """The labels serve the audit alone."""
        logits = self.view_logits(self.predict, images)
        adapted = self.undecided.adapt(None, logits, shares=self.shares)
        matched = self.features.match(self.model, self.variables, images[:_MOST_TO_MATCH], batch_size=_BATCH)
        matched_logits = self.view_logits(matched, images) if matched.shifted else logits
        calibrated = self.pipeline(None, logits, check_drift=False)
        methods = {
            "single model": logits[0],
            "pooled": [ensembles.mean_pool(logits[0])],
            "pool-then-calibrate": [self.without_views(logits[0])],
            "pool-then-calibrate (Bayesian)": [self.bayesian(logits[0])],
            "pool-then-calibrate + TTA": [calibrated],
            "pool-then-calibrate + TTA + adapt": [adapted(None, logits, check_drift=False)],
            "pool-then-calibrate + TTA + match": [self.undecided(None, matched_logits, check_drift=False)],
        }
        decision = self.pipeline.decision
        accepted = float(np.mean(decision.accepts(calibrated)))
        return AtSite(methods, adapted, matched, accepted, decision.audit(calibrated, labels))


def main(flags: argparse.Namespace) -> None:
    for name, kind in _OUTPUTS.items() if flags.out.exists() else ():
        check_output(flags.out / name, kind=kind)
    setup = digits(flags.seed) if flags.data is None else from_folder(flags.data, flags.seed)
    print(
        f"Training {flags.members} networks with mixup on {len(setup.train)} images; testing on {len(setup.test):,}.",
        flush=True,
    )
    outcome = run(setup, flags.out, flags.members, flags.epochs, flags.seed)
    print(f"\n1. Fit on {len(setup.validation)} clean images, and certify on {len(setup.certifying)} more.")
    print(f"{outcome.pipeline}\n\n2. Meet a site, without its labels: adapt the predictions, or match the features.")
    print("Adapting is told that the classes are as common there as among the certifying images.")
    print(f"Shifted images have {' and '.join(SHIFTS)} at severity {setup.severity}.")
    for name, site in outcome.sites.items():
        print(f"{name.capitalize()}, adapt: {site.adapted.adaptation}\n{name.capitalize()}, match: {site.matched}")
    print("\n3. Compare. Every calibrator had the same labels. A single model is the mean over the members.")
    cells = [[f"{x:.3f}" if isinstance(x, float) else x for x in row.values()] for row in outcome.rows]
    print(in_columns([["Test set", "Method", "Accuracy", "ECE", "NLL", "Brier"], *cells], text_columns=2))
    print("The first pool-then-calibrate uses temperature scaling. The later ones use the Bayesian average.")
    print("\n4. Audit the certificate of step 1, which was made for clean images, with the test labels.")
    for name, site in outcome.sites.items():
        print(f"{name.capitalize()}: {site.accepted:.0%} accepted. {site.audit}")
    print(f"\n5. Save. {flags.out} has {', '.join(_OUTPUTS)}.")


def run(setup: Setup, out: Path, members: int, epochs: int, seed: int) -> Outcome:
    """Write results.csv, reliability.png, pipeline.npz, calibrator.npz and features.npz under `out`."""
    out.mkdir(parents=True, exist_ok=True)
    home, (images, labels) = _Home(setup, members, epochs, seed), (setup.test.images, setup.test.labels)
    shifted = _shifted(home.shift_key, images, setup.severity)
    sites = {"clean": home.meet(images, labels), "shifted": home.meet(shifted, labels)}
    rows = [
        {"test_set": name, "method": method}
        | {key: float(np.mean([metric(z, labels) for z in sets])) for key, metric in _METRICS.items()}
        for name, site in sites.items()
        for method, sets in site.methods.items()
    ]
    _draw(sites, labels, out / "reliability.png")
    save(out / "pipeline.npz", home.pipeline)
    save(out / "calibrator.npz", home.without_views)
    save(out / "features.npz", home.features)
    cells = ([f"{x:.5f}" if isinstance(x, float) else x for x in row.values()] for row in rows)
    write_text(out / "results.csv", "".join(",".join(map(str, line)) + "\n" for line in (list(rows[0]), *cells)))
    return Outcome(rows, home.pipeline, sites)


def _shifted(key: jax.Array, images: Any, severity: int) -> np.ndarray:
    """As from a site whose camera is out of focus and flat in contrast."""
    for name in SHIFTS:
        corrupt = functools.partial(corruptions.corrupt, name=name, severity=severity)
        images = jax.vmap(corrupt)(jax.random.split(key, len(images)), images)
    return np.asarray(images)


def _draw(sites: dict[str, AtSite], labels: np.ndarray, path: Path) -> None:
    figure, axes = panels(1, len(sites), width=4.5, height=4.6, sharey=True)
    for ax, (name, site) in zip(axes[0], sites.items(), strict=True):
        for method, sets in site.methods.items():
            logits, truth = np.concatenate(sets), np.tile(labels, len(sets))
            plots.reliability(ax, logits, truth, num_bins=10, min_count=10 * len(sets), label=method)
        ax.set_title(f"{name.capitalize()} test images")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=2)
    save_png(figure, path)
