"""Metrics over more rows than fit in memory."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, as_logits, check_count
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import on_labelled
from calib_jax._core.labels import class_counts, class_hits
from calib_jax._core.types import Array, ArrayLike
from calib_jax.metrics._binned import Bins, Reliability, claims_and_outcomes
from calib_jax.metrics._events import check_positive_class
from calib_jax.metrics._scoring import mean_recall, row_brier, row_correct, row_nll

_EXACT_ROWS = 2**24  # float32 counts this far


@register("totals")
class Totals:
    """Running sums from which the main metrics follow: a small pytree to update, merge, save and load.

    Each sum is a pair of floats, its rounded value and the remainder, so counts stay exact up to 2^48 rows
    without float64.

    Examples:
        >>> totals = cj.metrics.Totals.empty(num_classes=2)
        >>> totals = totals.update([[2.0, 0.0]], [0]).update([[3.0, 0.0]], [1])
        >>> totals.count(), float(totals.compute()["accuracy"])
        (2.0, 0.5)
    """

    rounded: dict[str, Array]
    remainder: dict[str, Array]
    num_classes: int = static()
    num_bins: int = static()
    positive_class: int | None = static(default=None)

    @classmethod
    def empty(cls, num_classes: int, *, num_bins: int = 15, positive_class: int | None = None) -> "Totals":
        """Start counting. With `positive_class`, the bins and the calibration errors concern that class, as in `ece`.

        Returns:
            The totals of no rows.
        """
        check_count("num_classes", num_classes, least=2)
        check_count("num_bins", num_bins)
        check_positive_class(positive_class, np.zeros(num_classes))
        shapes: dict[str, Any] = {
            "nll": (),
            "brier": (),
            "class_weight": num_classes,
            "class_hits": num_classes,
        }
        shapes |= dict.fromkeys(Bins._fields, num_bins)
        rounded, remainder = ({name: jnp.zeros(shape) for name, shape in shapes.items()} for _ in range(2))
        return cls(rounded, remainder, num_classes, num_bins, positive_class)

    def update(self, logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> "Totals":
        """Count one more batch of logits [N, C]. It may be all padding, and its labels may be soft.

        Returns:
            New totals, with these rows in them.
        """
        logits = as_logits(logits)
        if logits.shape[-1] != self.num_classes:
            raise ValueError(f"logits must have {self.num_classes} classes, got shape {logits.shape}.")
        return on_labelled(_update, logits, labels, weights, self, allow_no_rows=True, soft=True)

    def merge(self, other: "Totals") -> "Totals":
        """Join the totals of other rows.

        Returns:
            The totals of both sets of rows.
        """
        if any(vars(other)[name] != vars(self)[name] for name in ("num_classes", "num_bins", "positive_class")):
            raise ValueError(
                f"other must have {self.num_classes} classes and {self.num_bins} bins, and the positive_class "
                f"{self.positive_class}, as these totals do."
            )
        return _merge(self, other)

    def merge_across(self, axis_name: Any) -> "Totals":
        """Join the totals along a mesh axis, inside `jax.shard_map` (or a named `jax.vmap`).

        Returns:
            The totals of all those devices' rows.
        """
        size, here = jax.lax.axis_size(axis_name), jax.lax.axis_index(axis_name)
        # Summing slots of which only one is filled gathers the devices' totals without rounding.
        stacked = jax.tree.map(
            lambda x: jax.lax.psum(jnp.zeros((size, *x.shape), x.dtype).at[here].set(x), axis_name), self
        )
        first, rest = (jax.tree.map(lambda x, part=part: x[part], stacked) for part in (0, slice(1, None)))
        return jax.lax.scan(lambda total, part: (_merge(total, part), None), first, rest)[0]

    def count(self) -> float:
        """Count the rows, outside `jit`.

        Returns:
            Their total weight, exactly, as a Python number.
        """
        return sum(self.rounded["weight"].tolist()) + sum(self.remainder["weight"].tolist())

    def reliability(self) -> Reliability:
        """The reliability curve of all rows so far.

        Returns:
            Three arrays [num_bins], as from `metrics.reliability`.
        """
        return self._bins().reliability()

    def compute(self) -> dict[str, Array]:
        """The metrics of all rows so far.

        Returns:
            The scalars "accuracy", "balanced_accuracy", "nll", "brier", "ece", "signed_ece" and "mce", by name.
            They are NaN without rows.
        """
        bins, sums = self._bins(), self.rounded
        total = bins.weight.sum()
        return {
            "accuracy": sums["class_hits"].sum() / total,
            "balanced_accuracy": mean_recall(sums["class_hits"], sums["class_weight"]),
            "nll": sums["nll"] / total,
            "brier": sums["brier"] / total,
            "ece": bins.ece(),
            "signed_ece": jnp.sum(bins.weight * bins.gaps()) / total,
            "mce": jnp.where(total > 0, bins.mce(), jnp.nan),
        }

    def as_nnx_metric(self) -> Any:
        """Wrap these totals for `nnx.MultiMetric`, `nnx.jit` and the rest of an NNX training loop.

        Returns:
            An `nnx.Metric`. Its `update` takes `logits`, `labels` and any `weights` or `mask` by keyword, its `compute`
            gives what ours does, and `.totals` gives the `Totals` so far.

        Examples:
            >>> from flax import nnx
            >>> metrics = nnx.MultiMetric(calibration=cj.metrics.Totals.empty(2).as_nnx_metric())
            >>> metrics.update(logits=jnp.array([[2.0, 0.0], [3.0, 0.0]]), labels=jnp.array([0, 1]))
            >>> float(metrics.compute()["calibration"]["accuracy"])
            0.5
        """
        return _nnx_metric()(self)

    def _is_sound(self) -> bool:
        expected = Totals.empty(self.num_classes, num_bins=self.num_bins).rounded
        fits = all(np.shape(self.rounded[name])[-1:] == x.shape for name, x in expected.items() if x.ndim)
        return fits and all(all_within(self.rounded[name], 0, np.inf) for name in expected if name != "off_centre")

    def _bins(self) -> Bins:
        return Bins(*(jnp.asarray(self.rounded[name]) for name in Bins._fields))


@functools.cache
def _nnx_metric() -> type:
    """The class is made on demand, because a metric must not wait for Flax to load."""
    from flax import nnx

    class RunningTotals(nnx.Metric):
        def __init__(self, totals: Totals) -> None:
            sums, self._structure = jax.tree.flatten(totals)
            self.sums = nnx.List([nnx.metrics.MetricState(jnp.array(x)) for x in sums])

        @property
        def totals(self) -> Totals:
            return jax.tree.unflatten(self._structure, [x[...] for x in self.sums])

        def reset(self) -> None:
            for x in self.sums:
                x[...] = jnp.zeros_like(x[...])

        def update(self, *, logits: Any, labels: Any, weights: Any = None, mask: Any = None, **_: Any) -> None:  # type: ignore[override]
            if mask is not None:
                weights = mask if weights is None else jnp.where(mask, weights, 0)
            updated = self.totals.update(logits, labels, weights=weights)
            for x, new in zip(self.sums, jax.tree.leaves(updated), strict=True):
                x[...] = new

        def compute(self) -> dict[str, Array]:  # type: ignore[override]
            return self.totals.compute()

    return RunningTotals


def _update(logits: Array, labels: Array, weights: Array, totals: Totals) -> Totals:
    def part(start: int) -> Totals:
        z, y, w = (x[start : start + _EXACT_ROWS] for x in (logits, labels, weights))
        correct = row_correct(z, y)
        sums = Bins.of(*claims_and_outcomes(z, y, totals.positive_class), w, totals.num_bins)._asdict() | {
            "nll": jnp.sum(w * row_nll(z, y)),
            "brier": jnp.sum(w * row_brier(z, y)),
            "class_weight": class_counts(w, y, totals.num_classes),
            "class_hits": class_hits(w, correct, z, y),
        }
        return dataclasses.replace(totals, rounded=sums, remainder=jax.tree.map(jnp.zeros_like, sums))

    return functools.reduce(_merge, map(part, range(0, len(labels), _EXACT_ROWS)), totals)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b and exactly what its rounding lost (Knuth). The barriers stop XLA simplifying the loss to 0."""
    total = jax.lax.optimization_barrier(a + b)
    from_b = jax.lax.optimization_barrier(total - a)
    return total, jnp.where(jnp.isfinite(total), (a - (total - from_b)) + (b - from_b), 0)


@jax.jit
def _merge(first: Totals, second: Totals) -> Totals:
    rounded, remainder = {}, {}
    for name in first.rounded:
        total, lost = _two_sum(first.rounded[name], second.rounded[name])
        rounded[name], remainder[name] = _two_sum(total, lost + first.remainder[name] + second.remainder[name])
    return dataclasses.replace(first, rounded=rounded, remainder=remainder)
