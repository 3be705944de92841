"""A model's decisions on a file: as columns, as figures and in words."""

from typing import Any

import numpy as np

from calib_jax._core.words import SAME_SITE, any_of, class_called, percent
from calib_jax._io.tables import TEXT
from calib_jax.predictions._model import Model
from calib_jax.referral._by_class import errors_by_class, sacrifice_warning
from calib_jax.referral._triage import OUTCOMES


def decision_columns(model: Model, log_probs: np.ndarray) -> dict[str, np.ndarray]:
    columns = {}
    if model.triage is not None:
        columns["decision"] = np.array(OUTCOMES)[np.asarray(model.triage.decide(log_probs))]
    if model.certificate is not None:
        accepted = np.asarray(model.certificate.accepts(log_probs))
        columns["referral" if columns else "decision"] = np.where(accepted, "accept", "refer")
    if model.sets is not None:
        members = np.asarray(model.sets(log_probs))
        packed = np.packbits(members, axis=1)
        _, first, kind = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True)
        names = np.array(model.class_names, object)
        columns["set"] = np.array([" | ".join(names[members[row]]) for row in first], TEXT)[kind]
        columns["set_size"] = members.sum(axis=1)
    return columns


class Outcomes:
    """What each decision made of each labelled row."""

    def __init__(self, model: Model, log_probs: np.ndarray, labels: np.ndarray, correct: np.ndarray) -> None:
        self.model, self.wrong, self.positive = (
            model,
            correct == 0,
            np.isin(labels, model.triage.positive if model.triage else ()),
        )
        self.accepted = model.certificate and np.asarray(model.certificate.accepts(log_probs))
        self.triaged = model.triage and np.asarray(model.triage.decide(log_probs))
        self.members = model.sets and np.asarray(model.sets(log_probs))
        self.labels = labels

    def summary(self) -> dict[str, Any]:
        found, model, rows = {}, self.model, slice(None)
        if certificate := model.certificate:
            found["referral"] = {
                "certified": bool(certificate.certified),
                "threshold": float(certificate.threshold) if certificate.certified else None,
                "max_risk": certificate.max_risk,
                "per": _unit(certificate),
            } | self._referral(rows)
        if triage := model.triage:
            found["triage"] = {
                "certified": bool(triage.certified),
                "positive": [model.class_names[c] for c in triage.positive],
                "min_sensitivity": triage.min_sensitivity,
                "min_specificity": triage.min_specificity,
                "rule_out_below": float(triage.rule_out_below),
                "rule_in_above": float(triage.rule_in_above),
                "per": _unit(triage),
            } | self._triage(rows)
        if sets := model.sets:
            goal = {"min_coverage": round(1 - sets.alpha, 12), "by_class": sets.by_class, "per": _unit(sets)}
            found["sets"] = goal | self._sets(rows)
        return found

    def among(self, rows: np.ndarray) -> dict[str, Any]:
        found = self._referral(rows) if self.model.certificate else {}
        found |= {"triage": self._triage(rows)} if self.model.triage else {}
        return found | ({"sets": self._sets(rows)} if self.model.sets else {})

    def _referral(self, rows: Any) -> dict[str, Any]:
        accepted = np.asarray(self.accepted)[rows]
        wrong = self.wrong[rows][accepted]
        return {"coverage": _mean(accepted), "risk": _mean(wrong), "accepted": len(wrong), "errors": int(wrong.sum())}

    def _triage(self, rows: Any) -> dict[str, Any]:
        positives, negatives = (np.asarray(self.triaged)[rows][self.positive[rows] == side] for side in (True, False))
        return {
            "sensitivity": _mean(positives != 0),
            "specificity": _mean(negatives != 2),
            "positives": dict(zip(OUTCOMES, np.bincount(positives, minlength=3).tolist(), strict=True)),
            "negatives": dict(zip(OUTCOMES, np.bincount(negatives, minlength=3).tolist(), strict=True)),
        }

    def _sets(self, rows: Any) -> dict[str, Any]:
        members = np.asarray(self.members)[rows]
        sizes, hits = members.sum(axis=1), members[np.arange(len(members)), self.labels[rows]]
        return {"coverage": _mean(hits), "mean_size": _mean(sizes), "empty": _mean(sizes == 0)}


def _unit(decision: Any) -> str:
    return "patient" if decision.grouped else "case"


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def decisions_in_words(summary: Any) -> list[str]:
    lines = []
    if "triage" in summary:
        lines.append(_triage_in_words(summary["triage"]))
    if "referral" in summary:
        lines += _referral_in_words(summary["referral"], summary["by_class"])
    if "sets" in summary:
        sets, classes = summary["sets"], summary["by_class"]
        covered = {part["name"]: (part["sets"]["coverage"], part["rows"]) for part in classes}
        lines += [
            _sets_in_words(sets, classes),
            "" if sets["by_class"] else coverage_warning(covered, sets["min_coverage"]),
        ]
    return list(filter(None, lines))


def coverage_warning(classes: dict[str, tuple[float, int]], target: float) -> str:
    """About the class that sets clearly fail most, given each one's coverage and rows."""
    failed = [(share, name) for name, (share, rows) in classes.items() if share < target - 0.1 - 1.5 / rows**0.5]
    if not failed:
        return ""
    share, name = min(failed)
    return (
        f"Only {share:.1%} of the cases of {class_called(name)} are in their set. "
        "To protect each class, use --coverage-by-class."
    )


def _triage_in_words(triage: dict[str, Any]) -> str:
    if not triage["certified"]:
        return "The model's triage is not certified, so every case is referred."

    def counted(side: str, outcome: str, name: str) -> str:
        count, total = triage[side][outcome], sum(triage[side].values())
        return f"{count:,} of {total:,} {name}" + (f" ({count / total:.1%})" if total else "")

    names = {"negatives": "negative cases", "positives": f"cases of {any_of(triage['positive'])}"}
    text = f"The triage rules out {' and '.join(counted(side, 'rule out', name) for side, name in names.items())}."
    promise = f"a sensitivity of {percent(triage['min_sensitivity'])}"
    if triage["min_specificity"] is not None:
        text += f" It rules in {' and '.join(counted(side, 'rule in', name) for side, name in names.items())}."
        promise += f" and a specificity of {percent(triage['min_specificity'])}"
    return f"{text} It was certified per {triage['per']} for {promise}. {SAME_SITE}"


def _referral_in_words(referral: dict[str, Any], classes: list[dict[str, Any]]) -> list[str]:
    if not referral["certified"]:
        return ["The model has no certified threshold, so every case is referred."]
    errors = "" if referral["risk"] is None else f", with {referral['risk']:.2%} errors among them"
    counts = [[part[key] for part in classes] for key in ("accepted", "errors", "name")]
    lines = (
        f"The referral threshold accepts {referral['coverage']:.1%} of these rows{errors}. Its limit of "
        f"{referral['max_risk']:.2%} was certified per {referral['per']}. {SAME_SITE}",
        errors_by_class(counts[0], counts[1], counts[2]),
        sacrifice_warning(counts[0], counts[1], counts[2], referral["max_risk"]),
    )
    return list(filter(None, lines))


def _sets_in_words(sets: dict[str, Any], classes: list[dict[str, Any]]) -> str:
    worst = min(classes, key=lambda part: part["sets"]["coverage"])
    return (
        f"The conformal sets hold the true class in {sets['coverage']:.1%} of these rows, and least often for "
        f"{class_called(worst['name'])} ({worst['sets']['coverage']:.1%}). They have {sets['mean_size']:.2f} classes "
        f"on average, and {sets['empty']:.1%} are empty. The promise is {percent(sets['min_coverage'])} per "
        f"{sets['per']}, {'for each class' if sets['by_class'] else 'over all classes together'}. {SAME_SITE}"
    )
