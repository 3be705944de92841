"""Write api.md from the docstrings. Run it with `make api`."""

import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import calib_jax as cj

_INTRODUCTION = """# API reference

Generated from the docstrings by `make api`. These names are the whole public interface. Classes shown
without arguments come from a function or a method, not from their constructor. Examples assume
`import calib_jax as cj`, `import jax`, `import jax.numpy as jnp` and `import numpy as np`.
"""
# Users receive these rather than build them, so their constructors are no part of the interface.
_NOT_CONSTRUCTED = (
    cj.Augment,
    cj.Comparison,
    cj.Fit,
    cj.Pool,
    cj.Status,
    cj.Pipeline,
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
        inherited = method == "apply" and value is not cj.Calibrator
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
    return re.sub(r"HeklerPolicy\(.*?\)", "HeklerPolicy()", text)


def _markdown(docstring: str) -> str:
    def section(match: re.Match) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip("\n")
        if title == "Example":
            return f"```pycon\n{body}\n```\n"
        return f"{title}:\n\n" + re.sub(r"(?m)^(\w+): ", r"- `\1`: ", body) + "\n"

    return re.sub(
        r"(?m)^(Args|Attributes|Returns|Raises|Example|References):\n((?:    .*\n?)+)", section, docstring
    ).strip()


def render() -> str:
    parts = [_INTRODUCTION, "## Top level\n"]
    for name, value in public_names():
        text = (
            ", ".join(f"`{item}`" for item in value)
            if isinstance(value, tuple | Mapping)
            else _markdown(inspect.getdoc(value) or "")
        )
        call = f"`{name.split('.')[-1]}{signature(value)}`\n\n" if signature(value) else ""
        parts.append(f"{'##' if inspect.ismodule(value) else '###'} cj.{name}\n\n{call}{text}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render())
