"""How an evaluation's figures read in tables and in sentences."""

from collections.abc import Sequence
from typing import Any

from calib_jax._core.audit import VERDICTS
from calib_jax._core.weights import FEWEST_UNITS
from calib_jax._core.words import any_of, in_columns, isolated, percent
from calib_jax.metrics import METRICS
from calib_jax.predictions._evaluate.figures import Figures
from calib_jax.predictions._evaluate.resampling import Estimate
from calib_jax.predictions._evaluate.result import Origin
from calib_jax.predictions._evaluate.risks import Risks
from calib_jax.predictions._evaluate.sites import ENOUGH_SITES, FEWEST_SITES, MEASURES
from calib_jax.predictions._evaluate.top_class import TopClass
from calib_jax.predictions._evaluate.verdict import Finding, faults_of, on_risks

LABELS = {name: metric.label for name, metric in METRICS.items()}
LABELS |= {"confidence_nll": "NLL of the confidence", "confidence_brier": "Brier of the confidence"}
VERDICT_WORDS = {"met": "met", "not shown": "inconclusive", "broken": "broken"}
_MOST_AUDITS = 12
Table = list[list[str]]  # with a header


def with_interval(figures: dict[str, Any], name: str, style: str = ".2f") -> str:
    """A figure of a summary's, as its `Estimate` formats."""
    return format(Estimate(figures[name], *figures["intervals"][name]), style)


def as_text(figures: Figures, origin: Origin, verdict: list[Finding], drift: Sequence[str]) -> str:
    # With a promise for each of many classes, the verdict and the JSON name those that matter.
    audits = [str(audit) for _, audit in figures.whole.audits if len(figures.whole.audits) <= _MOST_AUDITS]
    blocks = [[finding.text for finding in verdict], origin.cautions + drift_in_words(drift), audits]
    if figures.whole.risks:
        blocks.append([" ".join(direction(figures, origin)), " ".join(consequences(figures, origin))])
        blocks.append([in_columns(risk_table(figures))])
    if figures.sites:
        blocks.append([in_columns(site_table(figures)), about_the_sites(figures)])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def drift_in_words(signs: Sequence[str]) -> list[str]:
    return [f"The predictions differ from those that the model was fitted on: {sign}." for sign in signs]


def metric_table(top_class: TopClass) -> Table:
    sides, floors = top_class.metrics, top_class.ece_floor
    styles = {side: "+.4f" if side == "change" else ".4f" for side in sides}
    return [
        ["Metric", *map(str.capitalize, sides)],
        *([LABELS[name], *(format(sides[side][name], styles[side]) for side in sides)] for name in sides["before"]),
        ["ECE if perfectly calibrated", *(f"{floors[side]:.4f}" if side in floors else "" for side in sides)],
    ]


def risk_table(figures: Figures) -> Table:
    sides = figures.whole.risks.values()
    return [
        [f"Risk of {any_of(figures.positive)}", *map(str.capitalize, figures.whole.risks)],
        ["AUROC", *(f"{x.auroc:.2f}" for x in sides)],
        ["Observed / expected", *(f"{x.observed_to_expected:.2f}" for x in sides)],
        ["Calibration intercept", *(f"{x.intercept:.2f}" for x in sides)],
        ["Calibration slope", *(f"{x.slope:.2f}" for x in sides)],
        ["Brier score", *(f"{x.brier:.3f}" for x in sides)],
        ["Brier score of one risk for all", *(f"{x.brier_of_prevalence:.3f}" for x in sides)],
    ]


def site_table(figures: Figures) -> Table:
    def span(ends: Sequence[float | None], between: str) -> str:
        return between.join("unbounded" if x is None else f"{x:.2f}" if abs(x) < 1e3 else f"{x:.0e}" for x in ends)

    column, ranges = str(figures.question.site), figures.ranges.values()
    averages = ("n/a" if x.tau is None else f"{x.mean.value:.2f} [{span(x.mean[1:], ', ')}]" for x in ranges)
    table = [
        [isolated(column), "Cases", *(MEASURES[name].label for name in figures.ranges)],
        *(
            [isolated(site.name), f"{site.rows:,}", *(f"{x:.2f}" for x in site.estimates.values())]
            for site in figures.sites
        ),
        ["Average site", "", *averages],
        ["Range at a new site", "", *("n/a" if x.tau is None else span(x.new_site, " to ") for x in ranges)],
    ]
    if not figures.whole.audits:
        return table
    audits = (site.audits for site in figures.subgroups[column] if site.name)
    verdicts = (min((x.verdict for _, x in each), key=VERDICTS.index) for each in audits)
    return [
        [*row, cell]
        for row, cell in zip(table, ["Promise", *(VERDICT_WORDS[x] for x in verdicts), "", ""], strict=True)
    ]


def about_the_sites(figures: Figures) -> str:
    sites, usable = len(figures.sites), min(x.sites for x in figures.ranges.values())
    blank = figures.whole.rows - sum(site.rows for site in figures.sites)
    text = f"{blank:,} cases name no site, and count for none. " * bool(blank)
    if usable < sites:
        text += (
            f"Of the {sites} sites, {sites - usable} lack the cases for some figure, and are left out of its range. "
        )
    if usable < FEWEST_SITES:
        return f"{text}There are too few sites to say what to expect at a new one: that takes {FEWEST_SITES} at least."
    text += "The range is where the true figure of a new site like these should lie, 19 times in 20."
    if usable < ENOUGH_SITES:
        text += f" With {usable} there are too few sites to narrow it down: that takes {ENOUGH_SITES} or more."
    return text


def whether_it_helped(top_class: TopClass, method: str, origin: Origin) -> str:
    nll = "nll" if "nll" in top_class.metrics["change"] else "confidence_nll"
    before, after, change = (metrics[nll] for metrics in top_class.metrics.values())
    if change.low is None or change.high is None:
        verdict = "cannot be judged on so little"
    elif origin.doubts:
        verdict = "cannot be judged on cases that are in doubt"
    elif change.high < -1e-6:
        verdict = "helped"
    else:
        verdict = "made things worse" if change.low > 1e-6 else "made no clear difference"
    return f"Calibration ({method}) {verdict}: {LABELS[nll]} went from {before.value:.4f} to {after.value:.4f}."


def what_was_decided(figures: Figures) -> list[str]:
    lines, first_of_each_kind = [], {each._kind: each for each in reversed(figures.question.decisions)}
    for kind, overall in figures.whole.decided.items():
        decision = first_of_each_kind[kind]
        by_class = {part.name: part.decided[kind] | {"rows": part.rows} for part in figures.by_class}
        lines += decision._figures_in_words(decision._settings(figures.question.class_names) | overall, by_class)
    return lines


def about_the_method(top_class: TopClass, origin: Origin, has_risks: bool) -> str:
    pooled = ' "Before" is the mean of the members.' * (origin.members > 1)
    summed = " Brier is summed over the classes here." * has_risks
    return f"{_about_intervals(top_class, origin)} ECE has {top_class.num_bins} bins.{summed}{pooled}"


def _about_intervals(top_class: TopClass, origin: Origin) -> str:
    unit, count = f"{origin.unit}s ({isolated(origin.group)})" if origin.group else "rows", origin.units
    if count < FEWEST_UNITS:
        return f"There are no intervals: they take at least {FEWEST_UNITS} {unit}, and this has {count}."
    text = f"Brackets are 95% bootstrap intervals over {unit}."
    if origin.weight_column:
        text += (
            f" Rows are weighted by {isolated(origin.weight_column)}, which makes them worth about "
            f"{origin.effective_rows:,.0f} unweighted ones."
        )
    return text


def direction(figures: Figures, origin: Origin) -> list[str]:
    """How the risks compare with what happened."""
    sides, risks = figures.whole.risks, figures.whole.risks[figures.side]
    level = {-1: "on the whole they are too high.", 1: "on the whole they are too low.", 0: "no clear difference."}
    lines = [
        f"{'With the weights, the' if origin.weight_column else 'The'} risks predict {risks.expected:,.0f} cases of "
        f"{any_of(figures.positive)} among these {risks.rows:,}, and there are {risks.observed:,.0f}: "
        + level[risks.observed_to_expected.side_of(1)]
    ]
    if risks.slope.side_of(1) < 0:
        lines.append("They are spread too widely: high and low risks differ by more than the outcomes do.")
    elif risks.slope.side_of(1) > 0:
        lines.append("They are spread too narrowly: high and low risks differ by less than the outcomes do.")
    if risks.average_gap is not None:
        lines.append(f"A risk lies {100 * risks.average_gap:.1f} percentage points from the observed rate, on average.")
    if "after" in sides and (faults := faults_of(sides["before"])):
        lines.append(f"Before calibration they were {faults}.")
    for side, each in sides.items():
        if each.slope_with_milder_extremes is not None:
            lines.append(
                f"The slope of {each.slope.value:.2f}{f' {side} calibration' * ('after' in sides)} depends on the "
                "floor given to risks of 0 or 1, or all but: with those moved to the nearest other risk, it is "
                f"{each.slope_with_milder_extremes:.2f}."
            )
    return lines


def consequences(figures: Figures, origin: Origin) -> list[str]:
    risks = figures.whole.risks[figures.side]
    # Beside a triage, the misses at some other threshold would be taken for the triage's.
    has_a_rule = any(each._positive and each._is_certified for each in figures.question.decisions)
    acting = [] if has_a_rule else _at_thresholds(risks, any_of(figures.positive))
    return [_ranking(risks.auroc), *acting, *_advice(figures, origin)]


def _ranking(auroc: Estimate) -> str:
    if auroc.value is None:
        return "These cases are all of one kind, so they cannot show whether the risks tell cases apart."
    text = f"A positive case gets a higher risk than a negative one in {auroc.value:.0%} of pairs"
    if auroc.low is not None and auroc.low <= 0.5:
        return f"{text}, which is {'worse than' if auroc.side_of(0.5) else 'not clearly better than'} chance."
    return f"{text}."


def _at_thresholds(risks: Risks, name: str) -> list[str]:
    shown = min(risks.thresholds, key=lambda at: abs(at.threshold - risks.prevalence))
    lines = [
        f"Acting at a risk of {percent(shown.threshold)} or more finds {shown.true_positives:,} of the "
        f"{risks.observed:,.0f} cases of {name}, misses {shown.false_negatives:,}, and raises "
        f"{shown.false_positives:,} false alarms."
    ]
    beaten = [at for at in risks.thresholds if (at.net_benefit.value or 0) < max(at.net_benefit_of_all, 0) - 1e-9]
    for rival, treats in (("no case", False), ("every case", True)):
        if worse := [percent(at.threshold) for at in beaten if (at.net_benefit_of_all > 0) == treats]:
            lines.append(f"At {', '.join(worse)}, acting on these risks did worse here than acting on {rival}.")
    return lines


def _advice(figures: Figures, origin: Origin) -> list[str]:
    if origin.doubts:
        return ["Settle the doubt above before relying on these figures."]
    answers = {finding.answer for finding in on_risks(figures)}
    on_the_rule = {
        "broken": [
            "Do not rely on the rule where its promise is broken. Certify it again on labelled cases from there."
        ],
        "not shown": ["Do not take the rule's promise as confirmed."],
    }.get(figures.audit_verdict or "", [])
    if "no" in answers:
        step = "Update the model for each site" if figures.side == "after" else "Calibrate them"
        text = (
            f"Do not quote these risks or set thresholds on them as they are. {step} where they are wrong, and check "
            "on fresh cases."
        )
    elif "unknown" in answers:
        text = "Collect more cases before relying on the risks. It takes about 200 of each outcome, at the least."
    else:
        text = (
            "The risks hold for cases like these. Check again at each new site, and when equipment or patients change."
        )
    return [*on_the_rule, text]
