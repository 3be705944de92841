"""Metrics over more rows than fit in memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, as_logits, check_count
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import on_labelled
from calib_jax._core.labels import class_counts, class_hits
from calib_jax._core.numerics import (
    confidence,
)
from calib_jax._core.types import Array, ArrayLike
from calib_jax.metrics._binned import Bins, Reliability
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

    @classmethod
    def empty(cls, num_classes: int, *, num_bins: int = 15) -> "Totals":
        """Totals of no rows."""
        check_count("num_classes", num_classes, least=2)
        check_count("num_bins", num_bins)
        shapes: dict[str, Any] = {
            "nll": (),
            "brier": (),
            "class_weight": num_classes,
            "class_hits": num_classes,
        }
        shapes |= dict.fromkeys(Bins._fields, num_bins)
        rounded, remainder = ({name: jnp.zeros(shape) for name, shape in shapes.items()} for _ in range(2))
        return cls(rounded, remainder, num_classes, num_bins)

    def update(self, logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> "Totals":
        """The totals with one more batch. A batch may be all padding, and its labels may be soft."""
        logits = as_logits(logits)
        if logits.shape[-1] != self.num_classes:
            raise ValueError(f"logits must have {self.num_classes} classes, got shape {logits.shape}.")
        return on_labelled(_update, logits, labels, weights, self, allow_no_rows=True, soft=True)

    def merge(self, other: "Totals") -> "Totals":
        """The totals of both sets of rows."""
        if (other.num_classes, other.num_bins) != (self.num_classes, self.num_bins):
            raise ValueError(
                f"other must have {self.num_classes} classes and {self.num_bins} bins, as these totals do."
            )
        return _merge(self, other)

    def merge_across(self, axis_name: Any) -> "Totals":
        """The totals of all devices along a mesh axis, inside `jax.shard_map` (or a named `jax.vmap`)."""
        size, here = jax.lax.axis_size(axis_name), jax.lax.axis_index(axis_name)
        # Summing slots of which only one is filled gathers the devices' totals without rounding.
        stacked = jax.tree.map(
            lambda x: jax.lax.psum(jnp.zeros((size, *x.shape), x.dtype).at[here].set(x), axis_name), self
        )
        first, rest = (jax.tree.map(lambda x, part=part: x[part], stacked) for part in (0, slice(1, None)))
        return jax.lax.scan(lambda total, part: (_merge(total, part), None), first, rest)[0]

    def count(self) -> float:
        """The total weight of the rows, exactly, as a Python number (so not under `jit`)."""
        return sum(self.rounded["weight"].tolist()) + sum(self.remainder["weight"].tolist())

    def reliability(self) -> Reliability:
        """As `metrics.reliability`."""
        return self._bins().reliability()

    def compute(self) -> dict[str, Array]:
        """ "accuracy", "balanced_accuracy", "nll", "brier", "ece", "signed_ece" and "mce"; NaN without rows."""
        bins, sums = self._bins(), self.rounded
        total = bins.weight.sum()
        return {
            "accuracy": bins.hits.sum() / total,
            "balanced_accuracy": mean_recall(sums["class_hits"], sums["class_weight"]),
            "nll": sums["nll"] / total,
            "brier": sums["brier"] / total,
            "ece": bins.ece(),
            "signed_ece": jnp.sum(bins.weight * bins.gaps()) / total,
            "mce": jnp.where(total > 0, bins.mce(), jnp.nan),
        }

    def _is_sound(self) -> bool:
        expected = Totals.empty(self.num_classes, num_bins=self.num_bins).rounded
        fits = all(np.shape(self.rounded[name])[-1:] == x.shape for name, x in expected.items() if x.ndim)
        return fits and all(all_within(self.rounded[name], 0, np.inf) for name in expected if name != "off_centre")

    def _bins(self) -> Bins:
        return Bins(*(jnp.asarray(self.rounded[name]) for name in Bins._fields))


def _update(logits: Array, labels: Array, weights: Array, totals: Totals) -> Totals:
    def part(start: int) -> Totals:
        z, y, w = (x[start : start + _EXACT_ROWS] for x in (logits, labels, weights))
        correct = row_correct(z, y)
        sums = Bins.of(confidence(z), correct, w, totals.num_bins)._asdict() | {
            "nll": jnp.sum(w * row_nll(z, y)),
            "brier": jnp.sum(w * row_brier(z, y)),
            "class_weight": class_counts(w, y, totals.num_classes),
            "class_hits": class_hits(w, correct, z, y),
        }
        return Totals(sums, jax.tree.map(jnp.zeros_like, sums), totals.num_classes, totals.num_bins)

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
    return Totals(rounded, remainder, first.num_classes, first.num_bins)
