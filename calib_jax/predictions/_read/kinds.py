"""Settling, once for a whole file, whether its scores are logits or probabilities, and converting them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from calib_jax._core.numerics import HUGE
from calib_jax._core.tables import name_key
from calib_jax._core.words import setting
from calib_jax.predictions._read import names
from calib_jax.predictions._read.doubts import check_not_findings, rise_together, two_models
from calib_jax.predictions._read.source import Hints, Source

_ZERO_MASS = 1e-5
SLACK = 1e-3  # beyond 0 and 1: fastText adds 1e-5 to each probability, and half precision errs by more


def _unless_logits() -> str:
    return f"Correct it, or pass {setting(scores='logits')} if the scores are logits."


def _fail(source: Source, bad: np.ndarray, problem: str) -> ValueError:
    member, row, *column = (int(i) for i in np.argwhere(bad)[0])
    value = source.values[member, row, column[0]] if column else source.values[member, row].sum()
    return ValueError(f"{source.locate(member, row, column[0] if column else None)} {problem.format(value)}")


def _sum_tolerance(values: np.ndarray) -> float:
    """How far rounding to the file's number of decimals can move a row's sum."""
    sample = values.ravel()[:: max(values.size // 10_000, 1)]
    decimals = next((d for d in range(1, 6) if np.allclose(sample.round(d), sample, rtol=0, atol=1e-7)), 6)
    return min(max(0.5 * 10.0**-decimals * values.shape[-1], 0.01) + 1.1e-5 * values.shape[-1], 0.3)


def _off_sum(values: np.ndarray) -> np.ndarray:
    if values.shape[-1] == 1:
        return np.zeros(values.shape[:-1], bool)
    return np.abs(values.sum(axis=-1) - 1) > _sum_tolerance(values)


def _outside(values: np.ndarray) -> np.ndarray:
    return (values < -SLACK) | (values > 1 + SLACK)


def _resembles_probabilities(values: np.ndarray) -> bool:
    """Most rows suffice, so that one bad cell is reported instead of turning the file into logits."""
    inside = ~_outside(values).any(axis=-1)
    if values.shape[-1] > 1:
        return bool(inside.all() or (inside & ~_off_sum(values)).mean() >= 0.5)
    return bool(inside.mean() >= 0.9)


def _is_percent(source: Source, hints: Hints) -> bool:
    values, model = source.values, hints.model
    if hints.scores is not None or source.declared in ("logits", "probs") or not np.isfinite(values).all():
        return hints.scores == "percent" and source.layout != "confidence"
    if model is not None and model.scores == "logits" and source.declared is None:
        return False
    if source.declared == "percent" or (model is not None and model.percent):
        if values.max() > 1 + SLACK or values.shape[-1] > 1:
            return bool(np.median(values.sum(axis=-1)) > 2 or values.shape[-1] == 1)
        raise ValueError(
            f"{source.path} should hold percentages, but none is above 1. "
            f"Say which they are with {setting(scores='percent')} or {setting(scores='probs')}."
        )
    if values.shape[-1] > 1:
        return bool(values.min() >= 0 and (np.abs(values.sum(axis=-1) - 100) < 2 + 0.5 * values.shape[-1] ** 0.5).all())
    too_many = values.max() > 50 or (values.shape[1] >= 10 and not _resembles_probabilities(values))
    if values.min() >= 0 and too_many and values.max() <= 100 * (1 + SLACK):
        raise ValueError(
            f"{source.path} may hold percentages: its scores run from {values.min():g} to {values.max():g}. "
            f"Say what they are with {setting(scores='percent')} or {setting(scores='logits')}."
        )
    return False


def with_logarithm_undone(source: Source, score_names: Sequence[str], hints: Hints) -> Source:
    """The log-probabilities of all classes are logits, but that of a single class is not."""
    matches = [names.LOGARITHM.fullmatch(name_key(name)) for name in score_names]
    as_logits = (hints.scores or (hints.model and hints.model.scores)) == "logits"
    if source.values.shape[-1] > 1 or as_logits or not all(matches):
        return source
    bad = source.values > SLACK
    if bad.any():
        if hints.scores is not None:
            return source
        raise _fail(source, bad, "holds {:g}, but the logarithm of a probability is never above 0. " + _unless_logits())
    base = next((float(match["base"]) for match in matches if match and match["base"]), np.e)
    return dataclasses.replace(source, values=base**source.values, declared="probs").noting(
        f"{score_names[0]!r} was read as the logarithm of a probability. "
        f"If it is a logit, pass {setting(scores='logits')}."
    )


def settle_kind(source: Source, hints: Hints) -> tuple[Source, str]:
    """Return the source with any percentages as fractions, and its kind of score: "logits" or "probs"."""
    if source.padded:
        absent = np.isneginf(source.values)
        filled = dataclasses.replace(source, values=np.where(absent, 0, source.values), padded=False)
        filled, settled = settle_kind(filled, hints)
        return dataclasses.replace(filled, values=np.where(absent, -np.inf, filled.values), padded=True), settled
    if _is_percent(source, hints):
        source = dataclasses.replace(source, values=source.values / 100, declared="percent")
    elif source.declared == "percent" and source.layout != "confidence":
        source = dataclasses.replace(source, declared=None if hints.scores else "probs")
    _check_legal(source)
    kind = _kind_of(source, hints)
    values = source.values
    if _off_sum(values).mean() > 0.5 and not (kind == "probs" and _outside(values).any()):
        check_not_findings(source, kind, hints)
    if kind == "probs":
        _check_probabilities(source, "The model was fitted on probabilities." if hints.model else _unless_logits())
    elif values.shape[-1] > 1 and not (_outside(values) | _off_sum(values)[..., None]).any():
        # The caller has vouched for these logits. Shifted, they are no longer taken for probabilities.
        source = dataclasses.replace(source, values=values - values.max(axis=-1, keepdims=True))
    return source, kind


def _check_legal(source: Source) -> None:
    values = source.values
    # An infinite binary logit is a certainty; among several classes only -inf has a meaning.
    bad = np.isnan(values) | ((values > HUGE) & (values.shape[-1] > 1))
    if bad.any():
        advice = f"Correct it, or for NaN pass {setting(drop_missing=True)}."
        raise _fail(source, bad, "holds {}, which is not a score. " + advice)
    has_no_class = values.max(axis=-1) < -HUGE
    if values.shape[-1] > 1 and has_no_class.any():
        raise _fail(source, has_no_class, "gives every class the score -inf. Correct it or remove the row.")


def _kind_of(source: Source, hints: Hints) -> str:
    """The caller's word counts first, then the file's own, then the model's, and last the look of the values."""
    values = source.values
    resembles, expected = _resembles_probabilities(values), hints.model.scores if hints.model else None
    stated = hints.scores or source.declared
    kind = "probs" if stated in ("percent", "confidence") else stated
    is_single = values.shape[-1] == 1
    can_tell = hints.scores is None and (not is_single or (values.shape[1] >= 30 and expected is None))
    if can_tell and kind == "logits" and not (_outside(values).any() or _off_sum(values).any()):
        evidence = "all lie between 0 and 1" if is_single else "every row sums to 1"
        raise ValueError(
            f"{source.path} calls its scores logits, but {evidence}. "
            f"Say which they are with {setting(scores='probs')} or {setting(scores='logits')}."
        )
    if kind is None and expected == "logits":
        # A few logits can fall between 0 and 1 by chance.
        beyond_chance = values.shape[1] >= 20 if is_single else not _off_sum(values).all()
        kind = "probs" if resembles and beyond_chance else "logits"
    kind = kind or expected or ("probs" if resembles else "logits")
    if expected not in (None, kind):
        raise ValueError(
            f"{source.path} holds {kind}, but the model was fitted on {expected}. Give it the same kind of score."
        )
    return kind


def _check_probabilities(source: Source, advice: str) -> None:
    outside = _outside(source.values)
    if outside.any():
        raise _fail(source, outside, "holds {:g}, but probabilities lie between 0 and 1. " + advice)
    off_sum = _off_sum(source.values)
    if off_sum.mean() > 0.5 and source.score_columns and rise_together(source.values[0]):
        raise two_models(source, "rise together and do not sum to 1")
    if off_sum.any():
        raise _fail(source, off_sum, "sums to {:g}, but probabilities sum to 1. " + advice)


def to_logits(values: np.ndarray, kind: str) -> np.ndarray:
    """float32 logits, with -inf for a zero probability."""
    with np.errstate(divide="ignore", over="ignore"):
        if values.shape[-1] == 1 and kind == "logits":
            logits = -np.logaddexp(0, np.concatenate([values, -values], axis=-1))
        elif values.shape[-1] == 1:
            logits = np.log(np.concatenate([1 - values, values], axis=-1).clip(0, 1))
        else:
            logits = values
            if kind == "probs":
                probs = values.clip(0)  # an option that a row does not have is -inf
                logits = np.log(probs / probs.sum(axis=-1, keepdims=True))
        logits = logits.astype(np.float32)
    logits[logits < -HUGE] = -np.inf
    return logits


def are_scores(values: np.ndarray, kind: str) -> np.ndarray:
    """For each row of scores that nobody has checked, whether it can be turned into logits."""
    if kind == "probs":
        values = np.where(np.isneginf(values), 0, values)
        return ~((_outside(values) | np.isnan(values)).any(axis=-1) | _off_sum(values)).any(axis=0)
    top = values.max(axis=-1)
    return (~np.isnan(top) if values.shape[-1] == 1 else np.abs(top) < HUGE).all(axis=0)


def finest_gaps(logits: np.ndarray) -> tuple[float, ...]:
    """How far below its row's top the file still tells a probability from 0, in logits.

    Two classes get a figure each, because a float resolves a probability near 0 far better than one near 1. Each is
    rounded down to a power of ten, so that a stored model holds no case's score.
    """
    gaps = logits - logits.max(axis=-1, keepdims=True)
    finest = gaps.min(axis=(0, 1), where=gaps > -np.inf, initial=np.log(_ZERO_MASS))
    finest = (np.floor(finest / np.log(10) + 1e-3) * np.log(10)).astype(np.float32)
    return tuple(finest.tolist()) if len(finest) == 2 else (float(finest.min()),)


def zero_floor(logits: np.ndarray, finest: Sequence[float]) -> np.ndarray:
    """The logit that a zero probability gets in each row: a C-th of the least that `finest` tells from 0."""
    return logits.max(axis=-1, keepdims=True) + (np.array(finest) - np.log(logits.shape[-1])).astype(np.float32)


def with_zeros_raised(logits: np.ndarray, finest: Sequence[float]) -> np.ndarray:
    """Raise zero probabilities to the floor, so that NLL is finite. In a file they are nearly always rounded ones."""
    return np.where(logits == -np.inf, zero_floor(logits, finest), logits)
