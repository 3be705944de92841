"""Can these risks be trusted, in which direction are they wrong, and what follows?"""

from typing import Any, NamedTuple

import numpy as np

from calib_jax._core.words import any_of, percent

Figures = dict[str, Any]  # from measure_risks

LABELS = {
    "auroc": "AUROC",
    "observed_to_expected": "Observed / expected",
    "intercept": "Calibration intercept",
    "slope": "Calibration slope",
}
# Factors from the ideal 1: a fault beyond the first matters, and an interval beyond the second cannot rule one out.
_LIMITS = {"observed_to_expected": (1.1, 4 / 3), "slope": (1.15, 1.5)}
_GAP_THAT_MATTERS = 0.15  # of the rarer outcome's share
_MOST_NAMED = 6


class Verdict(NamedTuple):
    answer: str  # "yes", "nearly", "no" or "unknown"
    headline: str
    direction: list[str]
    consequences: list[str]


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
    rarer = min(figures["positives"], figures["rows"] - figures["positives"]) / figures["rows"]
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
    spread = {-1: "too extreme", 1: "too moderate"}.get(_side(figures, "slope"))
    if spread and figures["slope"] is not None and figures["slope"] < 0:
        spread = "in the wrong order"
    return list(filter(None, [level, spread])) or ["wrong in places"] * figures["curve_departs"]


def verdict_on(summary: Any) -> Verdict:
    """About the risks that would be used: the model's, if there is one."""
    risks, side = summary["positive"], "after" if "after" in summary else "before"
    figures, name = risks[side], any_of(risks["classes"])
    answer, faults = _answer(figures), " and ".join(_faults(figures))
    subject = f"{'calibrated ' * (side == 'after')}risks of {name}"
    outliers = [
        f"{column} {part['name'] or '(blank)'} ({' and '.join(_faults(part['positive'][side]))})"
        for column, parts in summary.get("subgroups", {}).items()
        for part in parts
        if len(parts) > 1 and _answer(part["positive"][side]) == "no"
    ]
    headline = {
        "yes": f"The {subject} can be trusted on cases like these",
        "nearly": f"The {subject} are close, though slightly {faults}",
        "no": f"The {subject} cannot be taken at face value: they are {faults}",
        "unknown": f"These cases do not show whether the {subject} can be trusted",
    }[answer]
    if outliers and answer in ("yes", "nearly"):
        answer, headline = "nearly", f"{headline}, but some subgroups look wrong"
    direction = _direction(figures, name)
    if side == "after" and (before := _faults(risks["before"])):
        direction.append(f"Before calibration they were {' and '.join(before)}.")
    if outliers:
        more = f", and {len(outliers) - _MOST_NAMED} more" if len(outliers) > _MOST_NAMED else ""
        direction.append(
            f"They look wrong for {', '.join(outliers[:_MOST_NAMED])}{more}. About one subgroup in ten does by chance."
        )
    consequences = [_ranking(figures), *_at_thresholds(figures, name), _advice(answer, side)]
    return Verdict(answer, f"{headline}.", direction, consequences)


def _direction(figures: Figures, name: str) -> list[str]:
    lines = [
        f"They predict {figures['expected']:,.0f} cases of {name} among these {figures['rows']:,}, and there are "
        f"{figures['positives']:,}: "
        + {-1: "on the whole they are too high.", 1: "on the whole they are too low.", 0: "no clear difference."}[
            _side(figures, "observed_to_expected")
        ]
    ]
    if _side(figures, "slope") < 0:
        lines.append("They are spread too widely: high and low risks differ by more than the outcomes do.")
    elif _side(figures, "slope") > 0:
        lines.append("They are spread too narrowly: high and low risks differ by less than the outcomes do.")
    if figures["average_gap"] is not None:
        lines.append(f"A risk lies {100 * figures['average_gap']:.1f} points from the observed rate, on average.")
    return lines


def _ranking(figures: Figures) -> str:
    if figures["auroc"] is None:
        return "These cases are all of one kind, so they cannot show whether the risks tell cases apart."
    text = f"A positive case gets a higher risk than a negative one in {figures['auroc']:.0%} of pairs"
    low, high = figures["intervals"]["auroc"]
    if low is not None and low <= 0.5:
        return f"{text}, which is {'worse than' if high < 0.5 else 'not clearly better than'} chance."
    return f"{text}."


def _at_thresholds(figures: Figures, name: str) -> list[str]:
    rows, prevalence = figures["thresholds"], figures["positives"] / figures["rows"]
    shown = rows[int(np.argmin([abs(row["threshold"] - prevalence) for row in rows]))]
    lines = [
        f"Acting at a risk of {percent(shown['threshold'])} or more finds {shown['true_positives']:,} of the "
        f"{figures['positives']:,} cases of {name}, misses {shown['false_negatives']:,}, and raises "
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


def _advice(answer: str, side: str) -> str:
    if answer == "no":
        step = "Update the model for this site" if side == "after" else "Calibrate them"
        return f"Do not quote these risks or set thresholds on them as they are. {step}, and check on fresh cases."
    if answer == "unknown":
        return "Collect more cases before relying on them: about 200 positive and 200 negative ones."
    return "This holds for cases like these. Check again at each new site, and when equipment or patients change."
