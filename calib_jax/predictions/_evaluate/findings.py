"""Evaluating and monitoring several findings: each as a single score is, and then one verdict for them all."""

import dataclasses
from typing import Any

import numpy as np

from calib_jax._core.checks import check_range
from calib_jax._core.words import in_columns, isolated, percent
from calib_jax.multilabel._scaling import findings_called
from calib_jax.predictions._evaluate.entry import evaluation_of
from calib_jax.predictions._evaluate.result import Evaluation, Origin, as_json
from calib_jax.predictions._evaluate.verdict import ANSWERS, Finding, answer_on
from calib_jax.predictions._evaluate.words import VERDICT_WORDS, with_interval
from calib_jax.predictions._findings import (
    METHOD,
    MOST_NAMED,
    FindingsModel,
    Tables,
    gathered,
    promise_in_words,
    rule_in_words,
)
from calib_jax.predictions._gate import cases_of, sampling_of
from calib_jax.predictions._job.gate import rows_were_fitted_on
from calib_jax.predictions._monitor import replay_of
from calib_jax.predictions._read.multi_label import Findings

Part = dict[str, Any]  # one finding's, as JSON has it
Table = list[list[str]]  # a header, and rows
_CHANCE = 0.05  # of any false verdict on the risks, and again on the triages
_MEASURES = {"auroc": "AUROC", "observed_to_expected": "Observed / expected", "slope": "Slope"}
_RISKS = {"yes": "sound", "nearly": "nearly sound", "no": "wrong", "suspect": "look wrong", "unknown": "inconclusive"}
_KINDS = {
    "suspect": Finding("unknown", "The risks look wrong for {}. About one finding in ten does by chance."),
    "uncertified": Finding("unknown", "The triage was not certified, and refers every case, for {}."),
    "not shown": Finding("unknown", "These cases do not show whether the triage keeps its promise for {}."),
    "unknown": Finding("unknown", "These cases do not show whether the risks can be trusted for {}."),
    "nearly": Finding("nearly", "The risks are close, though not exact, for {}."),
    "met": Finding("yes", "The triage kept its promise for {}."),
    "yes": Finding("yes", "On cases like these, the risks can be trusted for {}."),
}


def evaluate_findings(
    findings: Findings, model: FindingsModel | None, *, group: str | None, weight_column: str | None, **options: Any
) -> Evaluation:
    """The keywords are those of `evaluate`. Each finding's figures are in the summary under "findings"."""
    tables, names = Tables(findings, model), findings.names
    whole = tables.whole()
    cases = cases_of(whole, model.for_risks(0) if model else None, group=group, weight_column=weight_column)
    options |= {"group": cases.group_column, "weight_column": cases.weight_column, "top_class": False}
    promises = sum(bool(triage.certified) for triage in model.triages) if model else 0
    faults: list[Finding] = []
    curves = {}

    def judge(finding: int) -> Part:
        name, labels = names[finding], findings.labels[cases.rows, finding]
        part: Part = {"name": name, "rows": int(np.sum(labels >= 0)), "positives": int(np.sum(labels == 1))}
        part |= {"risks": "unknown", "doubts": []}
        if not part["rows"]:
            return part
        own = model.for_risks(finding) if model else None
        risks = evaluation_of(tables.for_risks(finding), own, confidence=1 - _CHANCE / len(names), **options)
        part |= _about_the_risks(risks)
        faults.extend(_faults(risks, ""))
        curves[name] = risks._curves[None]
        if model is not None:
            checks: dict[str, Any] = options | {"confidence": 1 - _CHANCE / max(promises, 1), "risks": False}
            raw = evaluation_of(tables.raw(finding), model.on_raw_scores(finding), **checks)
            part |= {key: raw.summary[key] for key in ("drift", "triage", "audit") if key in raw.summary}
            part |= {"rule": rule_in_words(model, finding)} if model.triages else {}
            faults[:0] = _faults(raw, f"{isolated(name)}: ")
        return part

    parts, doubts = tables.each("Judging the findings", judge), []
    if model is not None and not model.baselines:  # such a file has one record, of all findings' scores together
        recorded = dataclasses.replace(cases, logits=findings.odds[cases.rows], labels=0 * cases.labels)
        doubts = list(filter(None, [rows_were_fitted_on(model.fitted_on, recorded, recorded.logits)]))
        parts = [part | {"risks": "unknown"} if doubts and part["risks"] != "no" else part for part in parts]
    doubts += gathered(names, (part["doubts"] for part in parts))
    summary = as_json(Origin.of(whole, cases, doubts)) | {"members": tables.members, "scores": findings.scores}
    summary |= _about_the_model(model) | {"findings": parts}
    summary["verdict"] = _as_verdict(_verdict(summary, faults, model))
    return _in_words(summary, findings, model, _tables(parts), _method(summary, promises), curves)


def _about_the_risks(risks: Evaluation) -> Part:
    summary, figures = risks.summary, risks._figures[0]
    part = {side: summary["positive"][side] | {"nll": summary[side]["nll"]} for side in risks.logits}
    part |= {key: summary[key] for key in ("doubts", "subgroups", "sites") if key in summary}
    answer = summary["verdict"]["answer"]
    looks_wrong = answer == "unknown" and answer_on(figures.whole.risks[figures.side], 0) == "suspect"
    return part | {"risks": "suspect" if looks_wrong and not summary["doubts"] else answer}


def _faults(evaluation: Evaluation, start: str) -> list[Finding]:
    found = (evaluation.summary["verdict"] or {}).get("findings", ())
    text = " ".join(each["text"] for each in found if each["answer"] == "no")
    return [Finding("no", start + text)] if text else []


def _about_the_model(model: FindingsModel | None) -> dict[str, Any]:
    if model is None:
        return {}
    fitted_on = model.fitted_on.as_json() | {"text": str(model.fitted_on)}
    about = {"method": METHOD, "model": {"fingerprint": model._fingerprint(), "fitted_on": fitted_on}}
    if model.triages:
        about["triage_confidence"] = {"level": model.triages[0].confidence, "holds_for": "each finding"}
    return about


def _verdict(summary: dict[str, Any], faults: list[Finding], model: FindingsModel | None) -> list[Finding]:
    """Broken promises and wrong risks get a sentence each, and the other findings one for each kind of outcome."""

    def on_triage(part: Part) -> str | None:
        if "triage" not in part:
            return None
        verdict = part["audit"]["verdict"] if part["triage"]["certified"] else "uncertified"
        return "not shown" if verdict == "met" and summary["doubts"] else verdict

    found = faults[:MOST_NAMED]
    if len(faults) > MOST_NAMED:
        found.append(Finding("no", f"The tables show {len(faults) - MOST_NAMED} more such faults."))
    found += [Finding("unknown", doubt) for doubt in summary["doubts"]]
    found += [Finding("nearly", f"When the rule was fitted: {doubt}") for doubt in (model.doubts if model else ())]
    for kind, (answer, sentence) in _KINDS.items():
        if names := [part["name"] for part in summary["findings"] if kind in (part["risks"], on_triage(part))]:
            found.append(Finding(answer, sentence.format(findings_called(names))))
    return sorted(found, key=lambda finding: ANSWERS.index(finding.answer))


def _as_verdict(found: list[Finding]) -> dict[str, Any]:
    return {"answer": found[0].answer, "headline": found[0].text, "findings": [each._asdict() for each in found]}


def _tables(parts: list[Part]) -> dict[str, Table]:
    """By heading. The first has a row for each finding."""
    sides = [side for side in ("before", "after") if any(side in part for part in parts)]
    risks = [["Finding", "Positives", *_MEASURES.values(), "NLL before, after" if len(sides) > 1 else "NLL", "Risks"]]
    triages = [["Finding", "Rule, on the raw score", "Ruled out", "Sensitivity", "Specificity", "Promise"]]
    sites = [["Finding", *(f"{label} at a new site" for label in _MEASURES.values())]]
    subgroups = [["Finding", "Subgroup", "Positives", *_MEASURES.values()]]

    def cells(figures: Part) -> list[str]:
        return [f"{figures['positives']:,} of {figures['rows']:,}", *(with_interval(figures, x) for x in _MEASURES)]

    for part in parts:
        name, nll = isolated(part["name"]), ", ".join(f"{part[side]['nll']:.4f}" for side in sides if side in part)
        figures = [*cells(part[sides[-1]]), nll] if part["rows"] else ["0 of 0", *["n/a"] * 4]
        risks.append([name, *figures, _RISKS[part["risks"]]])
        if "triage" in part:
            shares = [*map(_audited_share, part["audit"]["promises"]), "n/a"][:2]
            verdict = VERDICT_WORDS[part["audit"]["verdict"]] if part["triage"]["certified"] else "no promise"
            triages.append([name, part["rule"], f"{part['triage']['ruled_out']:.1%}", *shares, verdict])
        if "sites" in part:
            ranges = (part["sites"]["pooled"][measure]["new_site"] for measure in _MEASURES)
            sites.append([name, *("n/a" if None in ends else "{:.3g} to {:.3g}".format(*ends) for ends in ranges)])
        for column, divided in part.get("subgroups", {}).items():
            called = (f"{isolated(column)} {isolated(each['name']) or '(blank)'}" for each in divided)
            subgroups += [[name, x, *cells(y["positive"][sides[-1]])] for x, y in zip(called, divided, strict=True)]
    if not any(part.get("triage", {}).get("min_specificity") for part in parts):
        triages = [row[:4] + row[5:] for row in triages]
    tables = {"Do the risks match what happened?": risks, "Were the promises kept?": triages}
    tables |= {"What to expect at a new site": sites, "By subgroup": subgroups}
    return {heading: rows for heading, rows in tables.items() if len(rows) > 1}


def _audited_share(audit: Part) -> str:
    return (
        "n/a" if audit["estimate"] is None else "{:.1%} [{:.1%}, {:.1%}]".format(audit["estimate"], *audit["interval"])
    )


def _method(summary: dict[str, Any], promises: int) -> list[str]:
    unit = f"groups ({isolated(summary['group'])})" if summary["group"] else "cases"
    notes = dict.fromkeys(part["sites"]["note"] for part in summary["findings"] if "sites" in part)
    return [
        f"Observed / expected and the slope are ideally 1. Their brackets are 95% bootstrap intervals over {unit}, "
        "for each finding on its own.",
        *["The intervals of the triages hold for all findings together, with 95% confidence."] * bool(promises),
        *list(notes)[:1],
    ]


def _in_words(
    summary: dict[str, Any],
    findings: Findings,
    model: FindingsModel | None,
    tables: dict[str, Table],
    method: list[str],
    curves: dict[str, Any],
) -> Evaluation:
    rules = promise_in_words(model) if model else []
    lines = [*(finding["text"] for finding in summary["verdict"]["findings"]), *summary["cautions"]]
    for rows in tables.values():
        lines += ["", in_columns(rows, text_columns=1 if rows[0][1] == "Positives" else 2)]
    words: dict[str, Any] = {"_text": "\n".join([*lines, *rules, *method]), "_findings": method, "_rules": tuple(rules)}
    return Evaluation(
        summary, {}, findings.labels, _verb="findings", _notes=findings.notes, _figures=tables, _curves=curves, **words
    )


def monitor_findings(findings: Findings, model: FindingsModel, *, confidence: float, **options: Any) -> Evaluation:
    """The keywords are those of `monitor`. All findings' risks and promises share the chance of a false alarm."""
    check_range("confidence", confidence, 0.5, 1 - 1e-9)
    tables, names = Tables(findings, model), findings.names
    drawn = sampling_of(tables.whole(), model.for_risks(0), options["group"], options["weight_column"])
    watched = [bool(triage.certified) for triage in model.triages] or [False] * len(names)
    options |= {"group": drawn.group_column, "weight_column": drawn.weight_column, "series": False}
    options["confidence"] = 1 - (1 - confidence) / (len(names) + sum(watched))

    def watch(finding: int) -> Part:
        if not findings.scored[:, finding].any():
            return {
                "name": names[finding],
                "watched": 0,
                "checked": False,
                "alarms": [],
                "doubts": ["It has no score."],
            }
        replays = [replay_of(tables.for_risks(finding), model.for_risks(finding), **options).summary]
        if watched[finding]:
            classes = "its absence", "the finding"  # alike for all, so that they share one compilation
            table = dataclasses.replace(tables.raw(finding), class_names=classes)
            raw = dataclasses.replace(model.on_raw_scores(finding), class_names=classes)
            replays.append(replay_of(table, raw, calibration=False, **options).summary)
        return {
            "name": names[finding],
            "watched": replays[0]["watched"],
            "checked": all(replay["checked"] for replay in replays),
            "alarms": sorted((alarm for replay in replays for alarm in replay["alarms"]), key=lambda x: x["date"]),
            "doubts": list(dict.fromkeys(doubt for replay in replays for doubt in replay["doubts"])),
        }

    parts = tables.each("Replaying the findings", watch)
    alarms = sorted(({"finding": x["name"]} | alarm for x in parts for alarm in x["alarms"]), key=lambda x: x["date"])
    doubts, unchecked = gathered(names, (x["doubts"] for x in parts)), [x["name"] for x in parts if not x["checked"]]
    found = [Finding("no", f"Alarm for {isolated(x['finding'])} on {x['date']}: {x['meaning']}.") for x in alarms]
    found[MOST_NAMED:] = [Finding("no", "The table shows more alarms.")] * (len(found) > MOST_NAMED)
    found += [Finding("unknown", f"The log could not be checked for {findings_called(unchecked)}.")] * bool(unchecked)
    found = found or [Finding("quiet", "No alarm for any finding. That is no proof that all is well.")]
    found += [Finding("unknown", doubt) for doubt in doubts]
    summary = {"files": [path.name for path in findings.paths], "rows": len(findings.labels), "left_out": {}}
    summary |= {"group": drawn.group_column, "watched": max(part["watched"] for part in parts)}
    summary |= {"alarm": bool(alarms), "checked": bool(alarms) or not unchecked, "headline": found[0].text}
    summary |= {"alarms": alarms, "confidence": confidence, "doubts": doubts, "cautions": list(drawn.notes)}
    summary |= _about_the_model(model) | {"findings": parts, "verdict": _as_verdict(found)}
    rows = [["Finding", "Outcome", "Labelled cases"]]
    for part in parts:
        outcome = "; ".join(f"{alarm['date']}: {alarm['check']}" for alarm in part["alarms"])
        outcome = outcome or ("no alarm" if part["checked"] else "not checked")
        rows.append([isolated(part["name"]), outcome, f"{part['watched']:,}"])
    level = percent(round(1 - confidence, 12))
    method = [f"However often this is run, the chance of ever raising a false alarm on any finding is at most {level}."]
    return _in_words(summary, findings, model, {"The findings": rows}, method, {})
