"""What `calib-jax fit --multi-label` saves."""

import dataclasses
import hashlib

import jax
import numpy as np
from scipy.special import expit

from calib_jax._core.frozen import register, static
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.words import SAME_SITE, in_columns, isolated, percent, setting, threshold
from calib_jax.calibrators import Chain
from calib_jax.multilabel._scaling import OneFinding, SharedScaling
from calib_jax.predictions._job.record import FittedOn
from calib_jax.predictions._model import Model
from calib_jax.predictions._read.single import rest_of
from calib_jax.referral import Triage

METHOD = "shared scaling"


@register("multilabel_model")
class FindingsModel:
    """Call it on log-odds [..., L], with any members pooled, to get calibrated ones.

    A triage takes its finding's raw log-odds. They owe nothing to the calibrator, so all cases can serve for both.
    Each finding therefore has two ordinary models: one `on_raw_scores`, and one `for_risks`.
    """

    calibrator: SharedScaling
    triages: tuple[Triage, ...]  # one for each finding, or none
    names: tuple[str, ...] = static()
    score_columns: tuple[str, ...] = static()  # none for an array
    scores: str | tuple[str, ...] = static()  # "logits" or "probs": what the validation file held, for all or for each
    percent: bool | tuple[bool, ...] = static()
    finest_gaps: tuple[float, ...] = static()  # below which that file held only zeros
    fitted_on: FittedOn
    num_members: int = static(default=1)
    # What `fit` made of each finding's raw scores, less the triage. A file may have none, and then sees no drift.
    baselines: tuple[Model | None, ...] = ()

    @property
    def kinds(self) -> tuple[str, ...]:
        """For each finding, "logits", "probs" or "percent"."""
        return tuple(np.broadcast_to(np.where(self.percent, "percent", self.scores), len(self.names)).tolist())

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.names

    @property
    def doubts(self) -> tuple[str, ...]:
        """About the cases that its triages were fitted on."""
        return tuple(dict.fromkeys(doubt for triage in self.triages for doubt in triage.doubts))

    def __call__(self, logits: ArrayLike) -> Array:
        return self.calibrator(logits)

    def on_raw_scores(self, finding: int) -> Model:
        """A two-class model that changes no score. It holds the finding's triage, and notices drift."""
        classes = rest_of(self.names[finding]), self.names[finding]
        bare = Model(Chain((), 2), None, "none", classes, "logits", 1, (), (), positive=(1,), fitted_on=self.fitted_on)
        baseline = self.baselines[finding] if self.baselines else None
        return dataclasses.replace(baseline or bare, triage=self.triages[finding] if self.triages else None)

    def for_risks(self, finding: int) -> Model:
        """A two-class model that gives the finding's calibrated risk, and does nothing else."""
        return dataclasses.replace(
            self.on_raw_scores(finding),
            calibrator=OneFinding.of(self.calibrator, finding),
            method=METHOD,
            finest_gaps=self.finest_gaps,
            keeps_impossible=False,
            triage=None,
            mean_probs=None,
            reference=None,
        )

    def __str__(self) -> str:
        return _in_words(self)

    def _fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.names).encode())
        for leaf in jax.tree.leaves((self.calibrator, self.triages)):
            digest.update(np.asarray(leaf).tobytes())
        return digest.hexdigest()[:12]

    def _is_sound(self) -> bool:
        count = self.calibrator.num_findings
        return len(self.names) == count and {len(self.triages), len(self.baselines)} <= {0, count}


def _in_words(model: FindingsModel) -> str:
    """A row for each finding, and the promise."""
    fitted = model.calibrator
    slopes, intercepts = (np.asarray(fitted.weights) @ np.asarray(x) for x in (fitted.slopes, fitted.intercepts))
    rows = [["Finding", "Positives", "Slope", "Intercept", *["Triage, on the raw score"] * bool(model.triages)]]
    for i, (name, positives) in enumerate(model.fitted_on.class_counts):
        rule = [rule_in_words(model, i)] if model.triages else []
        rows.append([isolated(name), f"{positives:,}", f"{slopes[i]:.2f}", f"{intercepts[i]:+.2f}", *rule])
    meaning = "Calibrated log-odds are about the slope times the raw log-odds, plus the intercept."
    return "\n".join([in_columns(rows), meaning, *promise_in_words(model)])


def rule_in_words(model: FindingsModel, finding: int) -> str:
    """On the scale of the raw scores."""
    triage, kind = model.triages[finding], model.kinds[finding]
    if not triage.certified:
        needs = (
            ("positives", triage.positives, triage.needed_positives),
            ("negatives", triage.negatives, triage.needed_negatives),
        )
        lacking = (f"{int(have):,} of {need:,} {side}" for side, have, need in needs if have < need)
        return f"refer all: has {' and '.join(lacking)} needed"

    def cut(odds: float, *, up: bool) -> str:
        return threshold(odds if kind == "logits" else float(expit(odds)) * (100 if kind == "percent" else 1), up=up)

    rule = f"rule out below {cut(float(triage.low), up=False)}"
    return rule if triage.min_specificity is None else f"{rule}, in above {cut(float(triage.high), up=True)}"


def promise_in_words(model: FindingsModel) -> list[str]:
    if not model.triages:
        return []
    first, count = model.triages[0], len(model.triages)
    goal = f"a sensitivity of at least {percent(first.min_sensitivity)}"
    goal += f" and a specificity of at least {percent(first.min_specificity)}" if first.min_specificity else ""
    together = 1 - count * (1 - first.confidence)
    joint = f"For all {count} together it is at least {percent(round(together, 8))}." if together > 0.5 else ""
    needed = np.ceil(1e8 * (1 - 0.05 / count)) / 1e8
    remedy = (
        f"For 95% for all together, fit with {setting(confidence=float(needed))}." if together < 0.95 - 1e-9 else ""
    )
    per = "patient (group), who counts as missed if any positive case of theirs is" if first.grouped else "case"
    sentences = [
        f"Each certified triage promises {goal}, per {per}{' ruled out' * first.grouped}.",
        f"The {percent(first.confidence)} confidence holds for each finding on its own, not for all together.",
        *(joint, remedy, SAME_SITE),
    ]
    return [" ".join(filter(None, sentences)), *(f"Caution: {doubt}" for doubt in model.doubts)]
