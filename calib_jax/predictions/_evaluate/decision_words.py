"""What the decisions did with the cases, in words."""

from typing import Any

from calib_jax._core.words import any_of, class_called, percent
from calib_jax.conformal._sets import empty_and_full_in_words
from calib_jax.predictions._job.doubts import class_left_uncovered
from calib_jax.referral._certificate import errors_by_class, sacrifice_warning


def decisions_in_words(summary: Any) -> list[str]:
    lines: list[str | None] = []
    if "triage" in summary:
        lines.append(_triage_in_words(summary["triage"]))
    if "referral" in summary:
        lines += _referral_in_words(summary["referral"], summary["by_class"])
    if "sets" in summary:
        sets, classes = summary["sets"], summary["by_class"]
        covered = {part["name"]: (part["sets"]["coverage"], part["rows"]) for part in classes}
        lines += [_sets_in_words(sets, classes), empty_and_full_in_words(sets["empty"], sets["full"])]
        lines.append(None if sets["by_class"] else class_left_uncovered(covered, sets["min_coverage"]))
    return list(filter(None, lines))


def _triage_in_words(triage: dict[str, Any]) -> str:
    if not triage["certified"]:
        return "The model's triage is not certified, so every case is referred."

    def counted(outcome: str) -> str:
        names = {"negatives": "negative cases", "positives": f"cases of {any_of(triage['positive'])}"}
        return " and ".join(
            f"{triage[side][outcome]:,} of {sum(triage[side].values()):,} {name}" for side, name in names.items()
        )

    text = f"The triage rules out {counted('rule out')}."
    if triage["min_specificity"] is not None:
        text += f" It rules in {counted('rule in')}."
    return f"{text} It refers the others to a person."


def _referral_in_words(referral: dict[str, Any], classes: list[dict[str, Any]]) -> list[str | None]:
    if not referral["certified"]:
        return ["The model has no certified threshold, so every case is referred."]
    errors = "" if referral["risk"] is None else f", with {referral['risk']:.2%} errors among them"
    accepted, wrong, names = ([part[key] for part in classes] for key in ("accepted", "errors", "name"))
    return [
        f"The referral threshold accepts {referral['coverage']:.1%} of these cases{errors}.",
        errors_by_class(accepted, wrong, names),
        sacrifice_warning(accepted, wrong, names, referral["max_risk"]),
    ]


def _sets_in_words(sets: dict[str, Any], classes: list[dict[str, Any]]) -> str:
    worst = min(classes, key=lambda part: part["sets"]["coverage"])
    return (
        f"The conformal sets hold the true class in {sets['coverage']:.1%} of these cases, and least often for "
        f"{class_called(worst['name'])} ({worst['sets']['coverage']:.1%}). They have {sets['mean_size']:.2f} classes "
        f"on average. The promise is {percent(sets['min_coverage'])} per "
        f"{sets['per']}, {'for each class' if sets['by_class'] else 'over all classes together'}"
        f"{', within each stratum' * bool(sets['strata'])}."
    )
