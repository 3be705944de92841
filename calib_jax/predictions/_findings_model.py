"""What `calib-jax fit --multi-label` saves."""

import hashlib
from typing import Any

import jax
import numpy as np
from scipy.special import expit

from calib_jax._core.frozen import register, static
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.words import SAME_SITE, in_columns, isolated, percent, setting, threshold
from calib_jax.multilabel._scaling import SharedScaling
from calib_jax.referral import Triage


@register("multilabel_model")
class FindingsModel:
    """Call it on log-odds [..., L] to get calibrated ones.

    A triage takes its finding's raw log-odds. They owe nothing to the calibrator, so all cases can serve for both.
    """

    calibrator: SharedScaling
    triages: tuple[Triage, ...]  # one for each finding, or none
    names: tuple[str, ...] = static()
    score_columns: tuple[str, ...] = static()  # none for an array
    scores: str = static()  # "logits" or "probs": what the validation file held
    percent: bool = static()
    finest_gaps: tuple[float, ...] = static()  # below which that file held only zeros
    fitted_on: Any  # a `FittedOn`

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.names

    @property
    def doubts(self) -> tuple[str, ...]:
        """About the cases that its triages were fitted on."""
        return tuple(dict.fromkeys(doubt for triage in self.triages for doubt in triage.doubts))

    def __call__(self, logits: ArrayLike) -> Array:
        return self.calibrator(logits)

    def __str__(self) -> str:
        return _in_words(self)

    def _fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.names).encode())
        for leaf in jax.tree.leaves(self):
            digest.update(np.asarray(leaf).tobytes())
        return digest.hexdigest()[:12]

    def _is_sound(self) -> bool:
        return len(self.names) == self.calibrator.num_findings and len(self.triages) in (0, len(self.names))


def as_two_classes(odds: np.ndarray) -> np.ndarray:
    """The log-probabilities [N, 2] of absent and present, from one finding's log-odds."""
    return -np.logaddexp(0, np.stack([odds, -odds], axis=-1)).astype(np.float32)


def _in_words(model: FindingsModel) -> str:
    """A row for each finding, and the promise."""
    fitted = model.calibrator
    slopes, intercepts = (np.asarray(fitted.weights) @ np.asarray(x) for x in (fitted.slopes, fitted.intercepts))
    rows = [["Finding", "Positives", "Slope", "Intercept", *["Triage, on the raw score"] * bool(model.triages)]]
    for i, (name, positives) in enumerate(model.fitted_on.class_counts):
        rule = [rule_in_words(model, model.triages[i])] if model.triages else []
        rows.append([isolated(name), f"{positives:,}", f"{slopes[i]:.2f}", f"{intercepts[i]:+.2f}", *rule])
    meaning = "Calibrated log-odds are about the slope times the raw log-odds, plus the intercept."
    return "\n".join([in_columns(rows), meaning, *promise_in_words(model)])


def rule_in_words(model: FindingsModel, triage: Triage) -> str:
    if not triage.certified:
        needs = (
            ("positives", triage.positives, triage.needed_positives),
            ("negatives", triage.negatives, triage.needed_negatives),
        )
        lacking = (f"{int(have):,} of {need:,} {side}" for side, have, need in needs if have < need)
        return f"refer all: has {' and '.join(lacking)} needed"

    def cut(odds: float, *, up: bool) -> str:
        return threshold(
            odds if model.scores == "logits" else float(expit(odds)) * (100 if model.percent else 1), up=up
        )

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
