"""From validation predictions to a model."""

from collections.abc import Mapping

import numpy as np

from calib_jax._core.groups import assign_folds, group_codes
from calib_jax.base import Fit
from calib_jax.predictions._model import Model
from calib_jax.predictions._types import Predictions, groups_of, required_labels
from calib_jax.referral import certify
from calib_jax.selection import Selection, select_calibrator


def fit(
    predictions: Predictions,
    *,
    method: str = "auto",
    max_risk: float | None = None,
    confidence: float = 0.95,
    group: str | None = None,
    seed: int = 0,
    fits: Mapping[str, Fit] | None = None,
) -> tuple[Model, Selection]:
    """A model to `save`, and the comparison of methods behind it.

    Args:
        predictions: labelled validation predictions, from `read`.
        method: "auto" or one of `selection.METHODS`.
        max_risk: also certify a referral threshold. A random half of the rows (or groups) then fits the
            calibrator, and the other half certifies.
        confidence: the probability with which the threshold's guarantee holds.
        group: the column that names each row's patient.
        seed: fixes the halves and the folds.
        fits: calibrators of your own by name, as in `selection.select_calibrator`.
    """
    logits, labels = predictions.logits, required_labels(predictions)
    codes = group_codes(groups_of(predictions, group), len(labels))
    if max_risk is not None and not (0 < max_risk < 1 and 0.5 <= confidence < 1):
        raise ValueError(
            f"max_risk and confidence must be fractions, such as 0.05 and 0.95, got {max_risk} and {confidence}."
        )
    if max_risk is not None and codes.max() < 3:
        raise ValueError("Certifying a threshold takes far more rows or groups than this file has.")
    held_out = np.zeros(len(labels), bool) if max_risk is None else assign_folds(codes, 2, seed) == 0
    selection = select_calibrator(
        logits[..., ~held_out, :], labels[~held_out], method=method, groups=codes[~held_out], seed=seed, fits=fits
    )
    certificate = None
    if max_risk is not None:
        calibrated, groups = selection.fitted(logits[..., held_out, :]), None if group is None else codes[held_out]
        certificate = certify(calibrated, labels[held_out], max_risk=max_risk, confidence=confidence, groups=groups)
    model = Model(
        calibrator=selection.fitted,
        certificate=certificate,
        method=selection.name,
        class_names=predictions.class_names,
        scores=predictions.scores,
        num_members=predictions.num_members,
        score_columns=predictions.score_columns,
        other_columns=tuple(predictions.columns),
        finest_gaps=predictions.finest_gaps,
    )
    return model, selection
