"""Several findings a case, as a loop over two-class tables: fitting and applying what `--multi-label` saves."""

import dataclasses
import hashlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from scipy.special import expit, log_expit, logsumexp

from calib_jax._core.atomic import PathLike
from calib_jax._core.checks import CalibrationWarning, warn
from calib_jax._core.frozen import register, static
from calib_jax._core.progress import progress_bar
from calib_jax._core.tables import TEXT
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import weights_as_evidence
from calib_jax._core.words import SAME_SITE, in_columns, isolated, percent, setting, threshold
from calib_jax.calibrators import Chain
from calib_jax.multilabel._guard import Entries
from calib_jax.multilabel._scaling import OneFinding, SharedScaling, findings_called, fit_named
from calib_jax.predictions._apply import Written, after_drift, applied, write_columns
from calib_jax.predictions._fit import check_requests, fit
from calib_jax.predictions._gate import cases_of, warn_of_grouping
from calib_jax.predictions._job.cases import Cases, FittedOn
from calib_jax.predictions._job.site import Drift
from calib_jax.predictions._model import Model
from calib_jax.predictions._read.multi_label import Findings
from calib_jax.predictions._read.single import rest_of
from calib_jax.predictions._types import Predictions
from calib_jax.referral import Triage, certify_triage

METHOD = "shared scaling"


@register("multilabel_model")
class FindingsModel:
    """Call it on log-odds [..., L], with any members pooled, to get calibrated ones.

    A triage takes its finding's raw log-odds. They owe nothing to the calibrator, so all cases can serve for both.
    Each finding therefore has two ordinary models: one `on_raw_scores`, and one `for_risks`.
    """

    calibrator: SharedScaling
    triages: tuple[Triage, ...]  # one for each finding, or none
    names: tuple[str, ...] = static()
    score_columns: tuple[str, ...] = static()  # none for an array
    scores: str | tuple[str, ...] = static()  # "logits" or "probs": what the validation file held, for all or for each
    percent: bool | tuple[bool, ...] = static()
    finest_gaps: tuple[float, ...] = static()  # below which that file held only zeros
    fitted_on: FittedOn
    num_members: int = static(default=1)
    # What `fit` made of each finding's raw scores, less the triage. A file may have none, and then sees no drift.
    baselines: tuple[Model | None, ...] = ()

    @property
    def kinds(self) -> tuple[str, ...]:
        """For each finding, "logits", "probs" or "percent"."""
        return tuple(np.broadcast_to(np.where(self.percent, "percent", self.scores), len(self.names)).tolist())

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.names

    @property
    def doubts(self) -> tuple[str, ...]:
        """About the cases that its triages were fitted on."""
        return tuple(dict.fromkeys(doubt for triage in self.triages for doubt in triage.doubts))

    def __call__(self, logits: ArrayLike) -> Array:
        return self.calibrator(logits)

    def on_raw_scores(self, finding: int) -> Model:
        """A two-class model that changes no score. It holds the finding's triage, and notices drift."""
        classes = rest_of(self.names[finding]), self.names[finding]
        bare = Model(Chain((), 2), None, "none", classes, "logits", 1, (), (), positive=(1,), fitted_on=self.fitted_on)
        baseline = self.baselines[finding] if self.baselines else None
        return dataclasses.replace(baseline or bare, triage=self.triages[finding] if self.triages else None)

    def for_risks(self, finding: int) -> Model:
        """A two-class model that gives the finding's calibrated risk, and does nothing else."""
        return dataclasses.replace(
            self.on_raw_scores(finding),
            calibrator=OneFinding.of(self.calibrator, finding),
            method=METHOD,
            finest_gaps=self.finest_gaps,
            keeps_impossible=False,
            triage=None,
            mean_probs=None,
            reference=None,
        )

    def __str__(self) -> str:
        return _in_words(self)

    def _fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.names).encode())
        for leaf in jax.tree.leaves((self.calibrator, self.triages)):
            digest.update(np.asarray(leaf).tobytes())
        return digest.hexdigest()[:12]

    def _is_sound(self) -> bool:
        count = self.calibrator.num_findings
        return len(self.names) == count and {len(self.triages), len(self.baselines)} <= {0, count}


def _in_words(model: FindingsModel) -> str:
    """A row for each finding, and the promise."""
    fitted = model.calibrator
    slopes, intercepts = (np.asarray(fitted.weights) @ np.asarray(x) for x in (fitted.slopes, fitted.intercepts))
    rows = [["Finding", "Positives", "Slope", "Intercept", *["Triage, on the raw score"] * bool(model.triages)]]
    for i, (name, positives) in enumerate(model.fitted_on.class_counts):
        rule = [rule_in_words(model, i)] if model.triages else []
        rows.append([isolated(name), f"{positives:,}", f"{slopes[i]:.2f}", f"{intercepts[i]:+.2f}", *rule])
    meaning = "Calibrated log-odds are about the slope times the raw log-odds, plus the intercept."
    return "\n".join([in_columns(rows), meaning, *promise_in_words(model)])


def rule_in_words(model: FindingsModel, finding: int) -> str:
    """On the scale of the raw scores."""
    triage, kind = model.triages[finding], model.kinds[finding]
    if not triage.certified:
        needs = (
            ("positives", triage.positives, triage.needed_positives),
            ("negatives", triage.negatives, triage.needed_negatives),
        )
        lacking = (f"{int(have):,} of {need:,} {side}" for side, have, need in needs if have < need)
        return f"refer all: has {' and '.join(lacking)} needed"

    def cut(odds: float, *, up: bool) -> str:
        return threshold(odds if kind == "logits" else float(expit(odds)) * (100 if kind == "percent" else 1), up=up)

    rule = f"rule out below {cut(float(triage.low), up=False)}"
    return rule if triage.min_specificity is None else f"{rule}, in above {cut(float(triage.high), up=True)}"


def promise_in_words(model: FindingsModel) -> list[str]:
    if not model.triages:
        return []
    first, count = model.triages[0], len(model.triages)
    goal = f"a sensitivity of at least {percent(first.min_sensitivity)}"
    goal += f" and a specificity of at least {percent(first.min_specificity)}" if first.min_specificity else ""
    together = 1 - count * (1 - first.confidence)
    joint = f"For all {count} together it is at least {percent(round(together, 8))}." if together > 0.5 else ""
    needed = np.ceil(1e8 * (1 - 0.05 / count)) / 1e8
    remedy = (
        f"For 95% for all together, fit with {setting(confidence=float(needed))}." if together < 0.95 - 1e-9 else ""
    )
    per = "patient (group), who counts as missed if any positive case of theirs is" if first.grouped else "case"
    sentences = [
        f"Each certified triage promises {goal}, per {per}{' ruled out' * first.grouped}.",
        f"The {percent(first.confidence)} confidence holds for each finding on its own, not for all together.",
        *(joint, remedy, SAME_SITE),
    ]
    return [" ".join(filter(None, sentences)), *(f"Caution: {doubt}" for doubt in model.doubts)]


Result = TypeVar("Result")
MOST_NAMED = 8
_FEWEST_UNITS = 4  # on which `fit` makes a decision


class Tables:
    """A file's findings as two-class tables, with any members pooled as the mean of their probabilities."""

    def __init__(self, findings: Findings, model: FindingsModel | None) -> None:
        self.members = len(findings.odds) if findings.odds.ndim == 3 else 1
        if model is not None and self.members != model.num_members:
            raise ValueError(
                f"The model was fitted on the scores of {model.num_members} member(s), and these are of "
                f"{self.members}. Give one file for each of the same members, or fit again."
            )
        self.findings = dataclasses.replace(findings, odds=_pooled(findings.odds))
        self._exact = dataclasses.replace(findings, odds=_pooled(findings.exact_odds), finest_gaps=())

    def for_risks(self, finding: int) -> Predictions:
        """A probability of 0 is taken as rounded."""
        return self.findings.table(self.findings.names[finding])

    def raw(self, finding: int) -> Predictions:
        """A probability of 0 stays so, and lies below every other."""
        return self._exact.table(self.findings.names[finding])

    def whole(self) -> Predictions:
        """All rows, to settle the patients and weights once. A row's label says whether it has any finding."""
        found, rows = self.findings, len(self.findings.labels)
        return dataclasses.replace(
            self.for_risks(0),
            logits=np.zeros((rows, 2), np.float32),
            labels=found.labels.max(axis=1),
            columns=found.columns,
            left_out=found.left_out,
            unlabelled_logits=None,
            rows=None,
        )

    def each(self, description: str, work: Callable[[int], Result]) -> list[Result]:
        """`work(finding)` for each. An error names its finding, and equal warnings are given once."""
        results, warned = [], []
        with progress_bar(description, len(self.findings.names)) as bar:
            for finding, name in enumerate(self.findings.names):
                with warnings.catch_warnings(record=True, action="always", category=CalibrationWarning) as caught:
                    try:
                        results.append(work(finding))
                    except ValueError as error:
                        raise ValueError(f"For {findings_called([name])}: {error}") from error
                warned.append([str(each.message) for each in caught or ()])
                bar.update()
        for sentence in gathered(self.findings.names, warned):
            warn(sentence)
        return results


def _pooled(odds: np.ndarray) -> np.ndarray:
    return odds if odds.ndim == 2 else logsumexp(log_expit(odds), axis=0) - logsumexp(log_expit(-odds), axis=0)


def gathered(names: Sequence[str], sentences: Iterable[Iterable[str]]) -> list[str]:
    """Each finding's sentences, of which equal ones stand once, after their findings unless they hold for all."""
    about = defaultdict(list)
    for name, own in zip(names, sentences, strict=True):
        for sentence in dict.fromkeys(own):
            about[sentence].append(name)
    found = [x if len(some) == len(names) else f"For {findings_called(some)}: {x}" for x, some in about.items()]
    more = len(found) - MOST_NAMED
    return found[:MOST_NAMED] + [f"There are {more:,} more such remarks on single findings."] * (more > 0)


def fit_findings(
    findings: Findings, *, group: str | None, weight_column: str | None, seed: int, **goals: Any
) -> FindingsModel:
    """`goals` are `min_sensitivity`, `min_specificity` and `confidence`, as `fit` takes them."""
    check_requests(goals, goals["confidence"], (1,), {})
    tables, names, has_triage = Tables(findings, None), findings.names, goals["min_sensitivity"] is not None
    cases = cases_of(tables.whole(), group=group, weight_column=weight_column)
    for note in cases.notes:
        warn(note)
    odds, labels = tables.findings.odds[cases.rows], findings.labels[cases.rows]
    columns: dict[str, Any] = {"group": cases.group_column, "weight_column": cases.weight_column}

    def fit_one(finding: int) -> tuple[Model | None, Any]:
        model = None
        if len(np.unique(cases.codes[labels[:, finding] >= 0])) >= _FEWEST_UNITS:
            model = fit(tables.raw(finding), method="none", seed=seed, **columns, **goals)[0]
        triage = (model.triage if model else _referring_all(cases, goals)) if has_triage else None
        return model and dataclasses.replace(model, triage=None), triage

    baselines, triages = zip(*tables.each("Fitting the findings", fit_one), strict=True)
    if lacking := [name for name, x in zip(names, triages, strict=True) if has_triage and not x.certified]:
        warn(f"The triage is not certified for {findings_called(lacking)}, so every case is referred there.")
    record = FittedOn.of(cases, (), files=tuple(path.name for path in findings.paths))
    positives = tuple(zip(names, (labels == 1).sum(axis=0).tolist(), strict=True))
    return FindingsModel(
        calibrator=fit_named(Entries(odds, labels, weights_as_evidence(cases.weights)[:, None] * (labels >= 0)), names),
        triages=triages if has_triage else (),
        names=names,
        score_columns=findings.score_columns,
        scores=findings.scores,
        percent=findings.percent,
        finest_gaps=findings.finest_gaps,
        fitted_on=dataclasses.replace(  # the baselines' own records know the rows
            record, class_counts=positives, left_out=tuple(findings.left_out.items()), digest=None, tally=()
        ),
        num_members=tables.members,
        baselines=baselines,
    )


def _referring_all(cases: Cases, goals: dict[str, Any]) -> Triage:
    """One negative case gives a triage that is not certified."""
    triage = certify_triage([[0.0, -1.0]], [0], positive=1, **goals)
    return dataclasses.replace(triage, negatives=0 * triage.negatives, grouped=cases.groups is not None)


def write_findings(path: PathLike, findings: Findings, model: FindingsModel, *, despite_drift: bool) -> Written:
    """Write `p_NAME` and any `decision_NAME` for each finding, and `prediction`. Returns the columns after the risks.

    The findings share their images and their network, so drift in one of them stops every triage.
    """
    tables, scored = Tables(findings, model), findings.scored
    risks, decided = np.full(scored.shape, np.nan), np.full(scored.shape, "refer", TEXT)

    def apply_one(finding: int) -> Drift:
        rows = scored[:, finding]
        if not rows.any():
            return Drift([], False)
        risks[rows, finding] = applied(tables.for_risks(finding), model.for_risks(finding)).probs[:, 1]
        found = applied(tables.raw(finding), model.on_raw_scores(finding), despite_drift=True)
        decided[rows, finding] = found.added.get("decision", "refer")
        return found.drift

    drifts = tables.each("Calibrating the findings", apply_one)
    warn_of_grouping(model.for_risks(0), tables.whole())
    stops = any(drift.stops for drift in drifts)
    if signs := gathered(model.names, ([f"{x[0].upper()}{x[1:]}." for x in drift.signs] for drift in drifts)):
        outcome = after_drift(despite_drift) if stops and model.triages else "The risks may be miscalibrated."
        warn(" ".join(["The raw scores have drifted from those that the model was fitted on.", *signs, outcome]))
    if not model.baselines:
        warn("This model holds no summary of its cases, so it cannot notice drift. Fit it again to get that check.")
    names = np.array(model.names, object)
    written = Written(prediction=np.array([" | ".join(names[row]) for row in risks >= 0.5], TEXT))
    written.drifted, written.stopped = stops, stops and not despite_drift
    if model.triages:
        decided[:] = "refer" if written.stopped else decided
        written.update({f"decision_{name}": cells for name, cells in zip(model.names, decided.T, strict=True)})
    write_columns(path, findings.columns, model.names, risks, written)
    return written
