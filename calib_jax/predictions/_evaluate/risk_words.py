"""Can these risks be trusted, in which direction are they wrong, and what follows?"""

from typing import Any

import numpy as np
from scipy.special import ndtri

from calib_jax._core.words import any_of, isolated, percent

Figures = dict[str, Any]  # from measure_risks

LABELS = {
    "auroc": "AUROC",
    "observed_to_expected": "Observed / expected",
    "intercept": "Calibration intercept",
    "slope": "Calibration slope",
    "brier": "Brier score",
}
# Factors from the ideal 1: a fault beyond the first matters, and an interval beyond the second cannot rule one out.
_LIMITS = {"observed_to_expected": (1.1, 4 / 3), "slope": (1.15, 1.5)}
_GAP_THAT_MATTERS = 0.15  # of the rarer outcome's share
_MOST_NAMED = 6


def with_interval(figures: Figures, name: str, style: str = ".2f") -> str:
    if figures[name] is None:
        return "n/a"
    ends = ["unbounded" if end is None else f"{end:{style}}" for end in figures["intervals"][name]]
    return f"{figures[name]:{style}}" + ("" if set(ends) == {"unbounded"} else f" [{ends[0]}, {ends[1]}]")


def _side(figures: Figures, name: str) -> int:
    """1 or -1 if the whole interval lies above or below 1."""
    low, high = figures["intervals"][name]
    return 1 if low is not None and low > 1 else -1 if high is not None and high < 1 else 0


def _within(value: float | None, factor: float) -> bool:
    return value is not None and 1 / factor <= value <= factor


def _is_bent(figures: Figures) -> bool:
    rarer = min(figures["prevalence"], 1 - figures["prevalence"])
    return figures["curve_departs"] and figures["average_gap"] > _GAP_THAT_MATTERS * rarer


def _answer(figures: Figures) -> str:
    faults = [name for name in _LIMITS if _side(figures, name)]
    if _is_bent(figures) or any(not _within(figures[name], _LIMITS[name][0]) for name in faults):
        return "no"
    if not all(_within(end, widest) for name, (_, widest) in _LIMITS.items() for end in figures["intervals"][name]):
        return "unknown"
    return "nearly" if faults or figures["curve_departs"] else "yes"


def _faults(figures: Figures) -> list[str]:
    level = {-1: "too high", 1: "too low"}.get(_side(figures, "observed_to_expected"))
    spread = {-1: "too extreme", 1: "too close to the average"}.get(_side(figures, "slope"))
    if spread and figures["slope"] is not None and figures["slope"] < 0:
        spread = "in the wrong order"
    return list(filter(None, [level, spread])) or ["wrong in places"] * figures["curve_departs"]


def is_clearly_wrong(figures: Figures, looks: int) -> bool:
    """Whether a fault that matters would seldom come by chance in any of so many subgroups."""
    for name, scale in (("observed_to_expected", np.log), ("slope", np.positive)):
        low, high = figures["intervals"][name]
        if _side(figures, name) and not _within(figures[name], _LIMITS[name][0]) and figures[name] is not None:
            with np.errstate(divide="ignore", invalid="ignore"):
                value, near_end, ideal = scale([figures[name], low if _side(figures, name) > 0 else high, 1.0])
                errors = ndtri(0.975) * abs(value - ideal) / abs(value - near_end)
            if not errors < ndtri(1 - 0.025 / (2 * looks)):  # as when nothing was observed at all
                return True
    return False


def _judged(summary: Any) -> tuple[str, Figures, str]:
    """The risks that would be used, which are the model's if there is one: their side, figures and class."""
    side = "after" if "after" in summary else "before"
    return side, summary["positive"][side], any_of(summary["positive"]["classes"])


def findings(summary: Any) -> list[tuple[str, str]]:
    """Judge the risks, as pairs of an answer and a sentence. If any subgroup is wrong, the whole gets no praise."""
    side, figures, name = _judged(summary)
    answer, faults = _answer(figures), " and ".join(_faults(figures))
    subject = f"{'calibrated ' * (side == 'after')}risks of {name}"
    overall = {
        "yes": f"The {subject} can be trusted on cases like these.",
        "nearly": f"The {subject} are close, though slightly {faults}.",
        "no": f"The {subject} cannot be taken at face value: they are {faults}.",
        "unknown": f"These cases do not show whether the {subject} can be trusted.",
    }[answer]
    subgroups = {
        f"{isolated(column)} {isolated(part['name']) or '(blank)'}": part["positive"][side]
        for column, parts in summary.get("subgroups", {}).items()
        for part in parts
        if len(parts) > 1
    }
    suspect = {name: figures for name, figures in subgroups.items() if _answer(figures) == "no"}
    wrong = {name: figures for name, figures in suspect.items() if is_clearly_wrong(figures, len(subgroups))}
    doubtful = {name: figures for name, figures in suspect.items() if name not in wrong}
    found = [(answer, overall)] if answer in ("no", "unknown") or not suspect else []
    start = f"The {subject} are close to right on average, but" if not found else "They"
    if wrong:
        start = f"The {subject} are" if found else f"{start} are"
        found.append(("no", f"{start} wrong for {_listed(wrong)}."))
        start = "They also"
    if doubtful:
        found.append(
            ("nearly", f"{start} look wrong for {_listed(doubtful)}. About one subgroup in ten does by chance.")
        )
    return found


def _listed(subgroups: dict[str, Figures]) -> str:
    named = [f"{name} ({' and '.join(_faults(figures))})" for name, figures in subgroups.items()]
    return ", ".join(named[:_MOST_NAMED]) + (f", and {len(named) - _MOST_NAMED} more" * (len(named) > _MOST_NAMED))


def direction(summary: Any) -> list[str]:
    """How the risks compare with what happened."""
    side, figures, name = _judged(summary)
    level = {-1: "on the whole they are too high.", 1: "on the whole they are too low.", 0: "no clear difference."}
    lines = [
        f"{'With the weights, the' if summary['weight_column'] else 'The'} risks predict {figures['expected']:,.0f} "
        f"cases of {name} among these {figures['rows']:,}, and there are {figures['observed']:,.0f}: "
        + level[_side(figures, "observed_to_expected")]
    ]
    if _side(figures, "slope") < 0:
        lines.append("They are spread too widely: high and low risks differ by more than the outcomes do.")
    elif _side(figures, "slope") > 0:
        lines.append("They are spread too narrowly: high and low risks differ by less than the outcomes do.")
    if figures["average_gap"] is not None:
        gap = 100 * figures["average_gap"]
        lines.append(f"A risk lies {gap:.1f} percentage points from the observed rate, on average.")
    before = _faults(summary["positive"]["before"])
    if side == "after" and before:
        lines.append(f"Before calibration they were {' and '.join(before)}.")
    for each in dict.fromkeys(["before", side]):
        slope, milder = (summary["positive"][each][key] for key in ("slope", "slope_with_milder_extremes"))
        if milder is not None:
            lines.append(
                f"The slope of {slope:.2f}{f' {each} calibration' * (side == 'after')} depends on the floor given to "
                f"risks of 0 or 1, or all but: with those moved to the nearest other risk, it is {milder:.2f}."
            )
    return lines


def consequences(summary: Any) -> list[str]:
    _, figures, name = _judged(summary)
    return [_ranking(figures), *_at_thresholds(figures, name), _advice(summary)]


def _ranking(figures: Figures) -> str:
    if figures["auroc"] is None:
        return "These cases are all of one kind, so they cannot show whether the risks tell cases apart."
    text = f"A positive case gets a higher risk than a negative one in {figures['auroc']:.0%} of pairs"
    low, high = figures["intervals"]["auroc"]
    if low is not None and low <= 0.5:
        return f"{text}, which is {'worse than' if high < 0.5 else 'not clearly better than'} chance."
    return f"{text}."


def _at_thresholds(figures: Figures, name: str) -> list[str]:
    rows, prevalence = figures["thresholds"], figures["prevalence"]
    shown = rows[int(np.argmin([abs(row["threshold"] - prevalence) for row in rows]))]
    lines = [
        f"Acting at a risk of {percent(shown['threshold'])} or more finds {shown['true_positives']:,} of the "
        f"{figures['observed']:,.0f} cases of {name}, misses {shown['false_negatives']:,}, and raises "
        f"{shown['false_positives']:,} false alarms."
    ]
    for rival, worth in (("no case", lambda _: 0), ("every case", lambda row: row["net_benefit_of_all"])):
        worse = [
            percent(row["threshold"])
            for row in rows
            if row["net_benefit"] < worth(row) - 1e-9 and worth(row) >= max(row["net_benefit_of_all"], 0)
        ]
        if worse:
            lines.append(f"At {', '.join(worse)}, acting on these risks did worse here than acting on {rival}.")
    return lines


def _advice(summary: Any) -> str:
    answers = {answer for answer, _ in findings(summary)}
    if summary.get("audit", {}).get("verdict") == "broken":
        return "Do not rely on the rule where its promise is broken. Certify it again on labelled cases from there."
    if "no" in answers:
        step = (
            "Update the model for each site where they are" if "after" in summary else "Calibrate them where they are"
        )
        return (
            f"Do not quote these risks or set thresholds on them as they are. {step} wrong, and check on fresh cases."
        )
    if summary["doubts"]:
        return "Settle the doubt above before relying on these figures."
    if "unknown" in answers:
        return "Collect more cases before relying on them: about 200 positive and 200 negative ones."
    return "This holds for cases like these. Check again at each new site, and when equipment or patients change."
