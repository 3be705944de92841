"""An evaluation's findings, the worst first. That one is its headline, and gives the page its colour."""

from typing import Any

from calib_jax._core.words import isolated
from calib_jax.predictions._evaluate import risk_words

ANSWERS = ("no", "unknown", "nearly", "yes")  # the worst first
_MOST_NAMED = 6
Finding = tuple[str, str]  # an answer, and its sentence


def verdict_of(summary: Any) -> dict[str, Any] | None:
    """None if there is nothing to judge: no decision, no positive class and no doubt."""
    findings = _on_promises(summary["audit"]) if "audit" in summary else []
    findings += risk_words.findings(summary) if "positive" in summary else []
    if summary["doubts"]:  # such cases can still show a fault, but not that all is well
        findings = [("unknown", doubt) for doubt in summary["doubts"]] + [x for x in findings if x[0] == "no"]
    findings += [("nearly", f"When the rule was fitted: {doubt}") for doubt in summary.get("doubts_when_fitted", ())]
    if not findings:
        return None
    if any(answer == "no" for answer, _ in findings):
        findings = [finding for finding in findings if finding[0] != "yes"]
    findings.sort(key=lambda finding: ANSWERS.index(finding[0]))
    listed = [{"answer": answer, "text": text} for answer, text in findings]
    return {"answer": findings[0][0], "headline": findings[0][1], "findings": listed}


def subgroup_called(column: str, name: str) -> str:
    return f"{isolated(column)} {isolated(name) or '(blank)'}"


def _on_promises(audit: dict[str, Any]) -> list[Finding]:
    broken = [_broken(part, "") for part in audit["promises"] if part["verdict"] == "broken"]
    in_subgroups = [part for part in audit["subgroups"] if part["verdict"] == "broken"]
    in_subgroups.sort(key=lambda part: -abs(part["estimate"] - part["promised"]))
    broken += [_broken(part, f" for {subgroup_called(part['column'], part['subgroup'])}") for part in in_subgroups]
    findings = [("no", text) for text in broken[:_MOST_NAMED]]
    if len(broken) > _MOST_NAMED:
        findings.append(("no", f"It is broken in {len(broken) - _MOST_NAMED} more places."))
    for name in dict.fromkeys(part["decision"] for part in audit["promises"]):
        parts = [part for part in audit["promises"] if part["decision"] == name]
        unsettled = [part for part in parts if part["verdict"] == "not shown"]
        if not parts[0]["name"]:
            findings.append(("unknown", f"The {_rule(name)} was not certified: it refers every case."))
        elif unsettled:
            worst = min(unsettled, key=_margin)
            text = f"These cases do not show whether the {_rule(name)} keeps its promise: {_figures(worst)}."
            findings.append(("unknown", text))
        elif all(part["verdict"] == "met" for part in parts) and not any(x["decision"] == name for x in in_subgroups):
            findings.append(("yes", f"The {_rule(name)} kept its promise: {_figures(min(parts, key=_margin))}."))
    return findings


def _margin(part: dict[str, Any]) -> float:
    return 0 if part["estimate"] is None else (part["estimate"] - part["promised"]) * (1 if part["at_least"] else -1)


def _rule(decision: str) -> str:
    return {"triage": "triage", "referral": "referral rule", "sets": "rule for sets"}.get(decision, f"rule {decision}")


def _broken(part: dict[str, Any], where: str) -> str:
    return f"The promise of the {_rule(part['decision'])} is broken{where}: {_figures(part)}."


def _figures(part: dict[str, Any]) -> str:
    if part["estimate"] is None:
        return f"no {part['unit']} here bears on its {part['name']}"
    low, high = part["interval"]
    cases = f" ({part['missed_cases']:,} of {part['counted_cases']:,} cases)" * (part["unit"] == "patient")
    return (
        f"it failed {part['missed']:,} of {part['counted']:,} {part['unit']}s{cases}, so its {part['name']} is "
        f"{part['estimate']:.1%} (interval {low:.1%} to {high:.1%}), where {100 * part['promised']:.6g}% was promised"
    )
