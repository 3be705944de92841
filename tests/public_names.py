"""The public interface, as `public_api.txt` pins it."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import calib_jax as cj

# Users receive these rather than build them, so their constructors are no part of the interface.
_NOT_CONSTRUCTED = (
    cj.Audit,
    cj.Augment,
    cj.Decision,
    cj.Monitor,
    cj.Comparison,
    cj.Ranking,
    cj.posterior.Laplace,
    cj.uncertainty.Distance,
    cj.Fit,
    cj.Pool,
    cj.Status,
    cj.Pipeline,
    cj.shift.FeatureReference,
    cj.shift.Matched,
    cj.shift.Reference,
    cj.shift.ShiftTest,
    cj.predictions.Evaluation,
    cj.selection.Selection,
    cj.CalibrationWarning,
    cj.metrics.Totals,
    cj.predictions.Model,
    cj.predictions.Predictions,
    cj.referral.Certificate,
    cj.referral.Triage,
    cj.conformal.Sets,
)


def public_names() -> Iterator[tuple[str, Any]]:
    """Every public module, function, class, method and constant, with its dotted name."""
    for name in sorted(cj.__all__, key=lambda name: inspect.ismodule(getattr(cj, name))):
        yield from _with_members(name, getattr(cj, name))


def _with_members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield name, value
    for member in value.__all__ if inspect.ismodule(value) else ():
        yield from _with_members(f"{name}.{member}", getattr(value, member))
    for method in vars(value) if inspect.isclass(value) else ():
        inherited = value not in (cj.Calibrator, cj.Decision) and any(
            hasattr(base, method) and issubclass(value, base) for base in (cj.Calibrator, cj.Decision)
        )
        if not (method.startswith("_") or inherited) and inspect.isroutine(getattr(value, method)):
            yield f"{name}.{method}", getattr(value, method)


def _is_calibrator(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, cj.Calibrator)


def signature(value: Any) -> str:
    """Parameters and defaults, without annotations or addresses."""
    if not callable(value) or value in _NOT_CONSTRUCTED or _is_calibrator(value):
        return ""
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values() if p.name != "self"
    ]
    text = re.sub(r"<function (\w+) at \w+>|<class '[\w.]*?(\w+)'>", r"\1\2", str(inspect.Signature(parameters)))
    text = re.sub(r"<dataclasses._MISSING_TYPE object at \w+>", "MISSING", text)
    text = re.sub(r", parent=<.*?>, name=None", "", text)  # which Linen adds to every module
    return re.sub(r"HeklerPolicy\(.*?\)", "HeklerPolicy()", text)
