"""Models of one binary score, for the tests of cut-offs, tables and graphs."""

import dataclasses
import warnings

import numpy as np
from scipy.special import expit

import calib_jax as cj

GOALS = {"min_sensitivity": 0.9, "min_specificity": 0.9, "max_risk": 0.2, "coverage": 0.9, "coverage_by_class": True}


def cohort(kind="probs", seed=0, rows=600):
    """Over-confident scores with few digits, so that many cases lie exactly on each threshold."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(0, 2.5, rows)
    scores = {"logits": 2 * truth, "probs": expit(2 * truth), "percent": 100 * expit(2 * truth)}[kind]
    return scores.round({"logits": 1, "probs": 2, "percent": 0}[kind]), 1 * (rng.random(rows) < expit(truth))


def fitted(predictions, method="temperature", **goals):
    with warnings.catch_warnings(action="ignore", category=cj.CalibrationWarning):
        return cj.predictions.fit(predictions, method=method, **goals or GOALS)[0]


def answers(model, logits):
    """The library's own probabilities and decisions, under the names of a graph's outputs."""
    log_probs = np.asarray(model(logits))
    found = {"probabilities": np.exp(log_probs)}
    for name, decision in {"triage": model.triage, "accepted": model.certificate, "set": model.sets}.items():
        if decision is not None:
            found[name] = np.asarray(getattr(decision, "decide", getattr(decision, "accepts", decision))(log_probs))
    return found


def with_a_dip(model):
    """A map whose risk falls again between 0.4 and 0.6, to below what it is anywhere else."""
    risks = np.float32([0.02, 0.3, 0.001, 0.7, 0.99])
    return dataclasses.replace(
        model, calibrator=cj.calibrators.HistogramBinning(np.stack([1 - risks[::-1], risks]), np.float32(1e-4), 2)
    )
