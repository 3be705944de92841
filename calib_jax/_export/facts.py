"""What any fit says of itself, whether it is a bare one, a model or a pipeline."""

import itertools
from collections.abc import Container, Sequence
from typing import Any

from calib_jax._core.words import class_called
from calib_jax.base import Decision
from calib_jax.pipeline._pipeline import Pipeline, _name
from calib_jax.predictions import Model
from calib_jax.predictions._cutoffs import base_of_logarithm, has_single_score, kind_of_score
from calib_jax.predictions._findings_model import FindingsModel

NO_PROMISE = "None. It makes no decision, so it guarantees nothing."


def decisions_of(fitted: Any) -> list[Any]:
    if isinstance(fitted, Model | Pipeline):
        return fitted.decisions
    return [fitted] if isinstance(fitted, Decision) else []


def num_classes_of(fitted: Any) -> int | None:
    """None for what takes any number, as a pool does."""
    if isinstance(fitted, Model | FindingsModel):
        return len(fitted.class_names)
    if getattr(fitted, "class_errors", None) is not None:
        return len(fitted.class_errors)
    return getattr(fitted, "num_classes", getattr(fitted, "num_findings", None))


def class_names_of(fitted: Any) -> tuple[str, ...]:
    """Their positions, where the classes have no names."""
    return tuple(getattr(fitted, "class_names", ())) or tuple(map(str, range(num_classes_of(fitted) or 0)))


def promises_of(fitted: Any, class_names: Sequence[str]) -> list[str]:
    return [_promise(decision, class_names) for decision in decisions_of(fitted)]


def _promise(decision: Any, names: Sequence[str]) -> str:
    if not isinstance(decision, Decision):
        return f"{type(decision).__name__} is no calib_jax.Decision, so it states no promise."
    return "\n".join(filter(None, [decision.describe(names), decision._warning(decision._named(names))]))


def promise_of(fitted: Any, class_names: Sequence[str]) -> str:
    return "\n".join(promises_of(fitted, class_names)) or NO_PROMISE


def view_names(pipeline: Pipeline) -> list[str]:
    return ["original", *(_name(view, number) for number, view in enumerate(pipeline.views, 1))]


def unused_name(name: str, taken: Container[str]) -> str:
    """For a second decision of one kind."""
    return next(x for x in itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2))) if x not in taken)


def risk_class(fitted: Any) -> int:
    """Of two classes, the one whose probability is called the risk."""
    return next(iter(getattr(fitted, "positive", ())), 1)


def meaning_of_scores(model: Model) -> str:
    whose = "each member's" if model.num_members > 1 else "the"
    base = base_of_logarithm(model)
    if base:
        whose += f" logarithm to the base {base:.6g} of the"
    if model.layout == "confidence":
        return f"{whose} confidence, as a fraction, in the predicted class"
    if has_single_score(model):
        return f"{whose} {kind_of_score(model)} of {class_called(model.class_names[1])}"
    kinds = "logits" if model.scores == "logits" else "percentages" if model.percent else "probabilities"
    return f"{whose} {kinds} of the classes, in their order"
