"""Were the promises kept, and can the risks be trusted? The worst finding is the headline, and colours the page."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from calib_jax._core.audit import Audit, patients_are_needed
from calib_jax._core.words import any_of, isolated
from calib_jax.predictions._evaluate.figures import Figures
from calib_jax.predictions._evaluate.resampling import Estimate
from calib_jax.predictions._evaluate.risks import Risks

ANSWERS = ("no", "unknown", "nearly", "yes")  # the worst first
_MOST_NAMED = 6
_GAP_THAT_MATTERS = 0.15  # of the rarer outcome's share
_PLACES_ON_A_CURVE = 25  # the tests that its largest departure counts as


class Finding(NamedTuple):
    answer: str
    text: str


class _Test(NamedTuple):
    """A figure whose ideal is 1, and two factors from that."""

    estimate: Estimate
    matters: float  # a fault beyond this does
    widest: float  # an interval beyond this cannot rule one out
    scale: np.ufunc  # on which the figure is about normal

    @property
    def is_a_fault(self) -> bool:
        return bool(self.estimate.side_of(1)) and not _within(self.estimate.value, self.matters)

    @property
    def luck(self) -> float:
        """How often chance would put a fault's figure so far from 1, on either side."""
        value, near_end = self.estimate.value, self.estimate[1 if self.estimate.side_of(1) > 0 else 2]
        if value is None or near_end is None:
            return 1.0
        if value == 0 and self.scale is np.log:  # no positive case, whose chance falls exponentially with the risks
            return 2 * 0.025 ** (1 / near_end)
        value, near_end, ideal = self.scale([value, near_end, 1.0])
        return 2 * float(ndtr(ndtri(0.025) * abs(value - ideal) / max(abs(value - near_end), 1e-12)))


def verdict_of(figures: Figures, doubts: Sequence[str], doubts_when_fitted: Sequence[str]) -> list[Finding]:
    """The worst first. There are none if there is nothing to judge: no decision, no positive class and no doubt."""
    findings = _on_promises(figures) + on_risks(figures)
    if doubts:  # such cases can still show a fault, but not that all is well
        findings = [Finding("unknown", doubt) for doubt in doubts] + [x for x in findings if x.answer == "no"]
    findings += [Finding("nearly", f"When the rule was fitted: {doubt}") for doubt in doubts_when_fitted]
    if any(finding.answer == "no" for finding in findings):
        findings = [finding for finding in findings if finding.answer != "yes"]
    return sorted(findings, key=lambda finding: ANSWERS.index(finding.answer))


def _subgroup_called(column: str, name: str) -> str:
    return f"{isolated(column)} {isolated(name) or '(blank)'}"


def _on_promises(figures: Figures) -> list[Finding]:
    in_subgroups = [
        (kind, audit, f" for {_subgroup_called(column, part.name)}")
        for column, part in figures.named_subgroups
        for kind, audit in part.audits
        if audit.verdict == "broken"
    ]
    in_subgroups.sort(key=lambda each: _margin(each[1]))
    broken = [(kind, audit, "") for kind, audit in figures.whole.audits if audit.verdict == "broken"] + in_subgroups
    unit = figures.question.patients
    findings = [
        Finding("no", f"The promise of the {_rule(kind)} is broken{where}: {_outcome(audit, unit)}.")
        for kind, audit, where in broken[:_MOST_NAMED]
    ]
    if len(broken) > _MOST_NAMED:
        findings.append(Finding("no", f"It is broken in {len(broken) - _MOST_NAMED} more places."))
    for kind in dict(figures.whole.audits):
        audits = [audit for own, audit in figures.whole.audits if own == kind]
        unsettled = [audit for audit in audits if audit.verdict == "not shown"]
        worst = min(unsettled or audits, key=_margin)
        if not audits[0].name:
            findings.append(Finding("unknown", f"The {_rule(kind)} was not certified: it refers every case."))
        elif worst._lacks_patients:
            findings.append(Finding("unknown", f"The {_rule(kind)} gets no verdict. {patients_are_needed()}"))
        elif unsettled:
            where = " overall" * bool(in_subgroups)
            text = (
                f"These cases do not show whether the {_rule(kind)} keeps its promise{where}: {_outcome(worst, unit)}."
            )
            findings.append(Finding("unknown", text))
        elif not any(each[0] == kind for each in broken):
            findings.append(Finding("yes", f"The {_rule(kind)} kept its promise: {_outcome(worst, unit)}."))
    return findings


def _margin(audit: Audit) -> float:
    return float(np.nan_to_num(audit.estimate - audit.promised)) * (1 if audit.at_least else -1)


def _rule(kind: str) -> str:
    return {"triage": "triage", "referral": "referral rule", "sets": "rule for sets"}.get(kind, f"rule {kind}")


def _outcome(audit: Audit, patient: str | None) -> str:
    unit = patient if audit.unit == "patient" else audit.unit
    if np.isnan(audit.estimate):
        return f"no {unit} here bears on its {audit.name}"
    low, high = audit.interval
    cases = f" ({audit.missed_cases:,} of {audit.counted_cases:,} cases)" * (audit.unit == "patient")
    return (
        f"it failed {audit.missed:,} of {audit.counted:,} {unit}s{cases}, so its {audit.name} is "
        f"{audit.estimate:.1%} (interval {low:.1%} to {high:.1%}), where {100 * audit.promised:.6g}% was promised"
    )


def _tests(risks: Risks) -> tuple[_Test, _Test]:
    return _Test(risks.observed_to_expected, 1.1, 4 / 3, np.log), _Test(risks.slope, 1.15, 1.5, np.positive)


def _within(value: float | None, factor: float) -> bool:
    return value is not None and 1 / factor <= value <= factor


def answer_on(risks: Risks, chance: float) -> str:
    """One of ANSWERS, or "suspect" for a fault that matters and that sound risks would show with over that `chance`."""
    tests, rarer = _tests(risks), min(risks.prevalence, 1 - risks.prevalence)
    # A slope that is only off by the floor that risks of 0 or 1 were given is no fault of theirs.
    judged = tests[:1] if _within(risks.slope_with_milder_extremes, tests[1].matters) else tests
    lucks = [2 * test.luck for test in judged if test.is_a_fault]
    if risks._curves.smooth and risks.curve_departs and (risks.average_gap or 0) > _GAP_THAT_MATTERS * rarer:
        lucks.append(_PLACES_ON_A_CURVE * 2 * ndtr(-risks._curves.smooth.departure))
    if lucks:
        return "no" if min(lucks) < chance else "suspect"
    if not all(_within(end, test.widest) for test in tests for end in test.estimate[1:]):
        return "unknown"
    return "nearly" if faults_of(risks) else "yes"


def faults_of(risks: Risks) -> str:
    """Such as "too high and too extreme", or nothing."""
    level = {-1: "too high", 1: "too low"}.get(risks.observed_to_expected.side_of(1))
    spread = {-1: "too extreme", 1: "too close to the average"}.get(risks.slope.side_of(1))
    if spread and (risks.slope.value or 0) < 0:
        spread = "in the wrong order"
    return " and ".join(filter(None, [level, spread])) or "wrong in places" * risks.curve_departs


def on_risks(figures: Figures) -> list[Finding]:
    """If any subgroup is wrong, the whole gets no praise."""
    if not figures.whole.risks:
        return []
    side, risks = figures.side, figures.whole.risks[figures.side]
    # The audits and the subgroups have the other two thirds of the chance of a false red verdict.
    chance = (1 - figures.question.confidence) / 3
    answer, faults = answer_on(risks, chance), faults_of(risks)
    subject = f"{'calibrated ' * (side == 'after')}risks of {any_of(figures.positive)}"
    overall = {
        "yes": f"The {subject} can be trusted on cases like these.",
        "nearly": f"The {subject} are close, though slightly {faults}.",
        "no": f"The {subject} cannot be taken at face value: they are {faults}.",
        "unknown": f"These cases do not show whether the {subject} can be trusted.",
        "suspect": f"The {subject} look {faults}, but these cases do not rule out chance.",
    }[answer]
    answer = "unknown" if answer == "suspect" else answer
    subgroups = {
        _subgroup_called(column, part.name): part.risks[side]
        for column, part in figures.named_subgroups
        if len(figures.subgroups[column]) > 1
    }
    answers = {name: answer_on(risks, chance / len(subgroups)) for name, risks in subgroups.items()}
    wrong, doubtful = (
        {name: x for name, x in subgroups.items() if answers[name] == kind} for kind in ("no", "suspect")
    )
    found = [Finding(answer, overall)] if answer in ("no", "unknown") or not (wrong or doubtful) else []
    close = f"The {subject} are close to right on average, but"
    if wrong:
        found.append(Finding("no", f"{f'The {subject}' if found else close} are wrong for {_listed(wrong)}."))
    if doubtful:
        text = f"{f'The {subject}' if found else close} look wrong for {_listed(doubtful)}."
        found.append(Finding("nearly", f"{text} About one subgroup in ten does by chance."))
    return found


def _listed(subgroups: dict[str, Risks]) -> str:
    named = [f"{name} ({faults_of(risks)})" for name, risks in subgroups.items()]
    return ", ".join(named[:_MOST_NAMED]) + (f", and {len(named) - _MOST_NAMED} more" * (len(named) > _MOST_NAMED))
