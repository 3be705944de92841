"""A whole graph: its input, the probabilities, the decisions, and the words that go with them."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from calib_jax._export.description import (
    Whole,
    decisions_of,
    meaning_of_scores,
    promise_of,
    rules_of_findings,
    takes_members,
    unused_name,
    view_names,
)
from calib_jax._export.onnx import decisions
from calib_jax._export.onnx import numerics as nx
from calib_jax._export.onnx.calibrators import calibrated, risks_of_findings, weighted_logit_mean
from calib_jax._export.onnx.graph import Graph, Shape, Tensor, check_own_calibrators, own_graph, where
from calib_jax._export.onnx.scores import (
    HALF_A_FLOAT32,
    Checked,
    checked,
    exact_odds,
    from_file,
    has_one_column,
    with_zeros_raised,
)
from calib_jax.base import Calibrator
from calib_jax.calibrators import Chain, IsotonicRegression
from calib_jax.ensembles import CalibrateThenPool, PoolThenCalibrate
from calib_jax.ensembles._pools import NamedPool
from calib_jax.multilabel import SharedScaling
from calib_jax.pipeline._pipeline import Pipeline
from calib_jax.predictions._cutoffs import AmbiguousCutoffError, RawScale, base_of_logarithm, cutoffs, has_claims
from calib_jax.predictions._findings import FindingsModel, promise_in_words
from calib_jax.predictions._job.calibrated import TopLabel
from calib_jax.predictions._model import Model

_MARGIN = 2.0**-17  # 64 roundings of float32. On real logits, the library's own error reaches 10.


class Assembly:
    def __init__(self, class_names: Sequence[str], classes: int | None, dtype: Any) -> None:
        self.graph, self.class_names, self.dtype = Graph(), class_names, np.dtype(dtype)
        self.classes: int | str = classes or "C"
        self.metadata: dict[str, Any] = {"class_names": list(class_names), "outputs": {}}

    def build(self, fitted: Any) -> onnx.ModelProto:
        if isinstance(fitted, Model):
            self._model(fitted)
        elif isinstance(fitted, Pipeline):
            self._pipeline(fitted)
        elif isinstance(fitted, SharedScaling | FindingsModel):
            self._findings(fitted)
        elif decisions_of(fitted):
            self._decide(fitted, [checked(self._input("calibrated logits, as when it was fitted"))], margin=0)
        else:
            self._calibrator(fitted)
        self.metadata.setdefault("promise", promise_of(fitted, self.class_names))
        if isinstance(fitted, Whole):
            self.metadata["fingerprint"] = fitted._fingerprint()
        model = self.graph.model(producer_name="calib_jax")
        texts = {key: x if isinstance(x, str) else json.dumps(x) for key, x in self.metadata.items()}
        onnx.helper.set_model_props(model, texts)
        onnx.checker.check_model(model, full_check=True)
        check_own_calibrators(fitted, len(self.class_names))
        return model

    def _input(self, meaning: str, leading: Shape = (), columns: int | None = None) -> Tensor:
        shape = [*leading, "N", columns or self.classes]
        self.metadata["input"] = f"[{', '.join(map(str, shape))}]: {meaning}"
        self.scores = self.graph.input("logits", self.dtype, shape)
        return self.scores.astype(np.float64)

    def _output(self, name: str, value: Tensor, shape: Shape, meaning: str) -> None:
        name = unused_name(name, self.metadata["outputs"])
        self.metadata["outputs"][name] = meaning
        self.graph.output(name, value, shape)

    def _probabilities(self, log_probs: Checked) -> None:
        probs = log_probs.spoilt().exp().astype(np.float32)
        self._output("probabilities", probs, ["N", self.classes], "calibrated; NaN for a row with a bad score")

    def _calibrator(self, fitted: Any) -> None:
        is_pool = isinstance(fitted, NamedPool) or takes_members(fitted)
        members = [fitted.num_members if isinstance(fitted, CalibrateThenPool) else "K"] if is_pool else []
        logits = checked(self._input("each member's logits" if is_pool else "logits", members).rounded(), len(members))
        self._probabilities(logits.then(calibrated(fitted, logits.values)))

    def _findings(self, fitted: SharedScaling | FindingsModel) -> None:
        shape, meaning = ["N", self.classes], "each finding's calibrated risk; NaN for a bad score"
        if isinstance(fitted, SharedScaling):
            risks = risks_of_findings(fitted, self._input("each finding's log-odds").rounded())
            self._output("probabilities", risks.astype(np.float32), shape, meaning)
            return
        if fitted.num_members > 1:
            raise ValueError("A graph cannot pool the members of a multi-label model. Fit it on their pooled scores.")
        scores = self._input(meaning_of_scores(fitted))
        self.metadata["score_columns"] = list(fitted.score_columns)
        odds = with_zeros_raised(fitted, exact_odds(fitted, scores))
        self._output("probabilities", risks_of_findings(fitted.calibrator, odds).astype(np.float32), shape, meaning)
        if fitted.triages:
            decided = decisions.triage_of_findings(fitted, scores, _MARGIN)
            self._output("triage", decided, shape, "for each finding, 0 to rule out, 1 to refer, 2 to rule in")
            self.metadata["promise"] = "\n".join([*promise_in_words(fitted), *rules_of_findings(fitted)])

    def _pipeline(self, pipeline: Pipeline) -> None:
        used, members = pipeline._used(), [pipeline.num_members] * (pipeline.num_members > 1)
        leading: Shape = ["V", *members] if pipeline.views or members else []
        meaning = "the logits of each of `views`, or of each of `offered_views`" if leading else "logits"
        logits = checked(self._input(meaning, leading).rounded(), len(leading))
        views = logits.values if leading else logits.values.unsqueeze(0)
        blended = _blended(pipeline, views if members else views.unsqueeze(1))
        if takes_members(pipeline.calibrator):
            logits = checked(blended, 1, logits.bad)
        else:
            logits = logits.then(calibrated(pipeline.pool, blended) if members else blended.squeeze(0))
        log_probs = _through(pipeline, logits)
        self._probabilities(log_probs)
        for decision in decisions_of(pipeline):
            self._decide(decision, [log_probs], _margin(pipeline))
        names = view_names(pipeline)
        self.metadata |= {
            "views": [names[number] for number in used],
            "view_weights": [pipeline.view_weights[number] for number in used],
            "offered_views": names,
        }

    def _model(self, model: Model) -> None:
        members = [model.num_members] * (model.num_members > 1)
        scores = self._input(meaning_of_scores(model), members, 1 if has_one_column(model) else None)
        predicted = None
        if model.layout == "confidence":
            predicted = self.graph.input("predicted", np.int64, ["N"]).unsqueeze(-1)
            self.metadata["input"] += ", whose position in `class_names` is the input `predicted`"
        outputs = [_through(model, from_file(model, scores, predicted))]
        self._probabilities(outputs[0])
        is_logarithm = base_of_logarithm(model) is not None
        is_probability = has_one_column(model) and model.scores == "probs" and not is_logarithm
        if model.decisions and is_probability and self.dtype == np.float32:
            # Near 1, a float32 stands for a wide range of log-odds. A claim must hold at both ends of that.
            whole = 100 if model.percent else 1
            for sign in (-1, 1):
                end = where(scores < whole, (scores * (1 + sign * HALF_A_FLOAT32)).at_most(whole), scores)
                outputs.append(_through(model, from_file(model, end, predicted)))
        for decision in model.decisions:
            self._decide(decision, outputs, _margin(model), None if is_logarithm else RawScale.of(model))
        self.metadata["score_columns"] = list(model.score_columns)

    def _decide(self, decision: Any, outputs: list[Checked], margin: float, scale: RawScale | None = None) -> None:
        """`outputs` are those of the input itself, and of any others that it may stand for."""
        if type(decision) not in decisions.BUILDERS:
            graph = own_graph(decision, "decision, which must refer a row of NaN")
            shape = [x.dim_value or "N" * (axis == 0) or "M" for axis, x in enumerate(_dims(graph.output[0]))]
            answer = self.graph.inline(graph, outputs[0].spoilt())
            self._output("decision", answer, shape, f"what {type(decision).__name__} decides")
            return
        strata = list(decision._strata)
        if strata:
            if self.metadata.setdefault("strata", strata) != strata:
                raise ValueError("A graph has one input for the stratum, but these sets have different strata.")
            self.metadata["input"] += ", with each row's position in `strata` as the input `stratum`"
        builder = decisions.BUILDERS[type(decision)]
        claims = builder.claims(decision, outputs[0].values, margin)
        for other in outputs[1:]:
            claims &= builder.claims(decision, other.values, margin)
        if scale is not None and has_claims(decision):
            claims = self._on_the_raw_scale(scale, decision, claims)
        shape = ["N", self.classes] if builder.for_each_class else ["N"]
        self._output(builder.output, builder.answer(claims & ~outputs[0].bad), shape, builder.meaning)

    def _on_the_raw_scale(self, scale: RawScale, decision: Any, otherwise: Tensor) -> Tensor:
        """Cut-offs, where there are some, repeat the library's own decisions and need no margin."""
        try:
            found = cutoffs(scale, decision)
        except AmbiguousCutoffError:
            return otherwise
        grid, scores = scale.grid(), self.scores.astype(np.float64)
        searched = (scores >= grid[0]) & (scores <= grid[-1])
        return where(searched, decisions.by_cutoffs(found, self.scores), otherwise)


def _dims(value: onnx.ValueInfoProto) -> Any:
    return value.type.tensor_type.shape.dim


def _blended(pipeline: Pipeline, views: Tensor) -> Tensor:
    """[V, K, N, C] to [K, N, C]. All is NaN unless V counts the views that were offered, or those with weight."""
    weights, used, count = np.array(pipeline.view_weights, np.float32), pipeline._used(), views.size(0)
    has_all = count.equals(len(weights))
    chosen = views.take(where(has_all, count.alike(used), np.arange(len(used))).at_most(count - 1))
    blended = weighted_logit_mean(chosen, weights[used, None, None, None]) if pipeline.normalises else chosen.take(0)
    return where(has_all | count.equals(len(used)), blended, np.nan)


def _through(fitted: Model | Pipeline, logits: Checked) -> Checked:
    log_probs = logits.then(calibrated(fitted.calibrator, logits.values))
    if isinstance(fitted, Model) and fitted.keeps_impossible:
        highest = logits.values.max(0).squeeze(0) if fitted.num_members > 1 else logits.values
        log_probs = log_probs.then(nx.log_softmax(where(highest > -np.inf, log_probs.values, -np.inf)).rounded())
    return log_probs if fitted.adaptation is None else log_probs.then(calibrated(fitted.adaptation, log_probs.values))


def _margin(fitted: Model | Pipeline | Calibrator) -> float:
    """None where the last map is IRM: it shrinks earlier errors, and the rows on one step lie closer than a margin."""
    if isinstance(fitted, Model | Pipeline):
        return _margin(fitted.calibrator) if fitted.adaptation is None else _MARGIN
    if isinstance(fitted, PoolThenCalibrate | TopLabel):
        return _margin(fitted.calibrator)
    if isinstance(fitted, Chain) and fitted.steps:
        return _margin(fitted.steps[-1])
    return 0 if isinstance(fitted, IsotonicRegression) and fitted.tilt else _MARGIN
