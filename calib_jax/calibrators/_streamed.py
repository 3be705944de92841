"""Temperature scaling in one pass over batches.

The best T is the one at which the model expects the label's logit to lie as far below the top one as it does on
average. The observed gap is a plain sum over rows, and `GapCurve` sums the expected gap for every T at once.

That gap is smooth in log(1 / T), so it is kept on a fixed grid and interpolated. The grid spans all of float32. Each
batch is evaluated only on the stretch where its own part varies. So the scale of the logits need not be known
beforehand, and the order of the batches does not matter.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import BUDGET, map_items, on_accelerator, runs_on_cpu
from calib_jax._core.checks import as_labels, as_logits, as_numbers, as_weights, is_concrete, raise_for_values
from calib_jax._core.compiling import compiled
from calib_jax._core.guard import ROWS, on_labelled
from calib_jax._core.labels import label_mean
from calib_jax._core.numerics import HUGE, ratio
from calib_jax._core.padding import padded, padded_count
from calib_jax._core.status import Status, warn_about
from calib_jax._core.types import Array, ArrayLike
from calib_jax.calibrators._temperature import (
    SHARPEST,
    SOFTEST,
    TemperatureScaling,
    count_labels_on_zeros,
    is_at_edge,
    warn_of_labels_on_zeros,
    without_labels_on_zeros,
)

LEAST_GAP = 2.0**-119  # anything smaller must be given as 0, so that every sharpness fits in float32

# An octave is a factor of 2.
_OCTAVES = 160  # of the grid, on each side of a sharpness of 1
_FLAT_OCTAVES = 16  # this far below 1 / the widest gap, the softmax is uniform
_SHARP_OCTAVES = 7  # this far above 1 / the narrowest gap, the other classes' odds underflow
_SPAN_STEP = 8  # the octaves that a batch's gaps span are rounded up to a multiple, so that few shapes are compiled
_FEW_CLASSES = 512  # with more, it is quicker to count each row's gaps in bins first
_BIN_BITS, _MANTISSA_BITS = 7, 23  # an octave has 2**7 bins, so that a gap's bin is the leading bits of its float32


class GapCurve:
    """The weighted sum of the rows' expected gaps, in float64 on the host."""

    def __init__(self, classes: int) -> None:
        self._binned = classes > _FEW_CLASSES
        self._classes = classes
        self._steps = 8 if self._binned else 4  # for each octave: the curve bends more sharply with more classes
        self._log_sharpness = np.arange(-_OCTAVES * self._steps, _OCTAVES * self._steps) * math.log(2) / self._steps
        self._sums = np.zeros(len(self._log_sharpness))

    def rows_at_once(self, *, on_cpu: bool) -> int:
        """How many rows `add` should be given at most. It is a power of two."""
        entries = (2**22 if self._binned else 2**17) if on_cpu else BUDGET // 4
        width = max(self._classes, 32 << _BIN_BITS) if self._binned else self._classes
        return 1 << (max(entries // width, 1).bit_length() - 1)

    def add(self, gaps: Array, shares: Array, *, weight: float, narrowest: float, widest: float) -> None:
        """Add rows with float32 `gaps` [N, C], whose `shares` [N] of the `weight` sum to 1.

        A gap is 0, or `HUGE` for an impossible class, or lies between `narrowest` and `widest`.
        """
        low = math.floor(math.log2(narrowest))
        high = low + _SPAN_STEP * ((math.floor(math.log2(widest)) - low) // _SPAN_STEP + 1)
        first, stop = (self._steps * (_OCTAVES + octave) for octave in (-high - _FLAT_OCTAVES, _SHARP_OCTAVES - low))
        sharpness = np.exp(self._log_sharpness[first:stop]).astype(np.float32)
        if self._binned:
            means = compiled(_means_by_bins, gaps, shares, sharpness, _bin_edges(low, high))
        else:
            means = compiled(_means, gaps, shares, sharpness)
        sums = weight * np.asarray(means, float)
        self._sums[:first] += sums[0]
        self._sums[first:stop] += sums

    def log_sharpness_at(self, total: float) -> float:
        """Where the curve falls to a positive `total`, or -inf if it starts below that."""
        below = int(np.argmax(self._sums < total))
        if below == 0:
            return -math.inf
        near = np.arange(below - 3, below + 3)
        near = near[self._sums[near] > 0]
        log_curve = np.polynomial.Polynomial.fit(self._log_sharpness[near], np.log(self._sums[near]), len(near) - 1)
        between = np.linspace(self._log_sharpness[below], self._log_sharpness[below - 1], 257)
        return float(np.interp(math.log(total), log_curve(between), between))


def _means(gaps: Array, shares: Array, sharpness: Array) -> Array:
    """The mean expected gap at each `sharpness` [K]."""
    by_class = gaps.T  # sums over a few classes are quicker along the first axis

    def mean_at(sharpness: Array) -> Array:
        odds = jnp.where(by_class < HUGE, jnp.exp(-sharpness * by_class), 0)
        return jnp.sum(shares * (odds * by_class).sum(axis=0) / odds.sum(axis=0))

    return map_items(mean_at, sharpness, entries=gaps.size)


def _bin_edges(low: int, high: int) -> np.ndarray:
    """0, and then equal steps within each octave from 2**low to 2**high."""
    first, last = np.array([2.0**low, 2.0**high], np.float32).view(np.int32)
    bits = np.arange(first, last + 1, 1 << (_MANTISSA_BITS - _BIN_BITS), dtype=np.int32)
    return np.append(np.float32(0), bits.view(np.float32))


def _means_by_bins(gaps: Array, shares: Array, sharpness: Array, edges: Array) -> Array:
    """As `_means`, with one exponential for each edge and sharpness, which all rows share."""
    counts, odds = _counts_at_edges(gaps, edges), jnp.exp(-edges[:, None] * sharpness[None])
    totals, gap_sums = (jnp.matmul(counts, x, precision="highest") for x in (odds, edges[:, None] * odds))
    return jnp.sum(shares[:, None] * gap_sums / totals, axis=0)


def _counts_at_edges(gaps: Array, edges: Array) -> Array:
    """[N, edges]: each row's classes, with each one shared between the two edges around its gap so as to keep the mean.

    The sums are in integers, because a long float32 scatter-add drifts.
    """
    within_bin = _MANTISSA_BITS - _BIN_BITS
    digits = min(within_bin, 31 - gaps.shape[1].bit_length())  # of a share, so that a whole row's cannot overflow
    bits = gaps.view(jnp.int32) - edges[1].view(jnp.int32) + (1 << within_bin)
    bits = jnp.where(gaps == 0, 0, jnp.where(gaps < HUGE, bits, len(edges) << within_bin))
    bins, upper_shares = bits >> within_bin, (bits & ((1 << within_bin) - 1)) >> (within_bin - digits)

    def sums(values: Array) -> Array:
        empty = jnp.zeros((len(gaps), len(edges)), jnp.int32)
        return jax.vmap(lambda row, at, x: row.at[at].add(x, mode="drop"))(empty, bins, values).astype(gaps.dtype)

    moved_up = sums(upper_shares) / (1 << digits)
    return sums(jnp.ones_like(bins)) - moved_up + jnp.roll(moved_up, 1, axis=1)


def fit_temperature_streamed(batches: Iterable[Sequence[ArrayLike | None]]) -> TemperatureScaling:
    """`fit_temperature` for logits that do not fit in memory together, such as a language model's.

    It reads each batch once and keeps none. T agrees with `fit_temperature` on all the rows to within 0.1%, unless
    the predictions are hardly better than chance, where a large change of T barely changes the NLL. Bounds and
    warnings are the same. It is a Python loop, so it does not work under `jit`, `vmap` or `grad`.

    Args:
        batches: any iterable, such as a generator, of `(logits, labels)` or `(logits, labels, weights)`, each as
            `fit_temperature` takes them. Batches may differ in size and in their leading axes. Weight 0 leaves a row
            out whatever it holds, such as a label of -100, and may leave out a whole batch.

    Returns:
        A `TemperatureScaling`, as from `fit_temperature`.

    Examples:
        >>> batches = (([[4.0, 0.0]] * 2, labels) for labels in ([0, 0], [0, 1]))
        >>> print(f"{cj.calibrators.fit_temperature_streamed(batches).temperature:.2f}")
        3.64
    """
    if not isinstance(batches, Iterable):
        raise TypeError(f"batches must be an iterable of (logits, labels), got {type(batches).__name__}.")
    stream, index = None, 0
    for batch in batches:
        try:
            batch = _checked(batch)
            stream = stream or _Stream(batch.logits.shape[-1])
            stream.add(batch)
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"In batch {index}: {error}") from None
        index += 1  # noqa: SIM113 (enumerate would keep a batch alive while the next one is made)
        del batch
    if stream is None:
        raise ValueError("batches must not be empty. A generator can be read only once.")
    return stream.fitted()


class _Batch(NamedTuple):
    logits: Any
    labels: Any
    weights: Any


class _Sums(NamedTuple):
    """Sums over rows. Those below `weight` are weighted, and leave out labels that have probability 0."""

    labels_on_zeros: Any
    rows_used: Any
    rows_fitted: Any
    weight: Any
    gap: Any  # from the top logit down to the label's
    log_margin: Any  # from the top logit down to the next lower one
    weight_of_margins: Any  # a row whose possible classes all tie has none


class _Stream:
    """All that is kept of the batches so far."""

    def __init__(self, classes: int) -> None:
        self._classes, self._curve = classes, GapCurve(classes)
        self._sums = np.zeros(len(_Sums._fields))

    def add(self, batch: _Batch) -> None:
        if batch.logits.shape[-1] != self._classes:
            raise ValueError(f"logits must have the first batch's {self._classes} classes, got {batch.logits.shape}.")
        for piece in _pieces(batch, self._curve.rows_at_once(on_cpu=runs_on_cpu(batch))):
            try:
                gaps, shares, summary = on_labelled(_summarise, *piece, soft=True, allow_no_rows=True, exact_rows=True)
            except ValueError:
                raise_for_values(*batch)  # which names the row by its place in the batch, not in the piece
                raise
            sums, narrowest, widest = jax.device_get(summary)
            self._sums += sums
            if widest > 0:
                self._curve.add(gaps, shares, weight=float(sums.weight), narrowest=narrowest, widest=widest)

    def fitted(self) -> TemperatureScaling:
        """The steps of `temperature_kernel`, on the sums."""
        sums = _Sums(*self._sums.tolist())
        if not sums.rows_used:
            raise ValueError("weights must leave at least one row, but all are 0 in every batch.")
        margin = math.exp(sums.log_margin / sums.weight_of_margins) if sums.weight_of_margins else 1.0
        flawless = sums.gap == 0
        half_a_mistake = 0.5 * margin * (sums.weight / max(sums.weight, sums.rows_fitted) if sums.weight else 1)
        log_sharpness = self._curve.log_sharpness_at(half_a_mistake if flawless else sums.gap)
        root = min(max(log_sharpness + math.log(margin), SOFTEST), SHARPEST)
        temperature = min(margin * math.exp(-root), 1 if flawless else math.inf)
        status = Status.AT_BOUND if flawless or is_at_edge(root) else Status.CONVERGED
        fitted = TemperatureScaling(jnp.asarray(temperature, float), self._classes, status=jnp.int32(status))
        warn_about(fitted)
        warn_of_labels_on_zeros(int(sums.labels_on_zeros), int(sums.rows_used))
        return fitted


def _checked(batch: Any) -> _Batch:
    """The batch's arrays, with their shapes checked. The guard checks their values, piece by piece."""
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        found = f"{len(batch)} items" if isinstance(batch, tuple | list) else type(batch).__name__
        raise TypeError(f"a batch must be (logits, labels) or (logits, labels, weights), got {found}.")
    if not is_concrete(batch):
        raise TypeError("a streamed fit cannot run under jit, vmap or grad. Use fit_temperature there.")
    logits, labels = as_logits(batch[0], ROWS), as_numbers("labels", batch[1])
    if logits.ndim > 2 and logits.shape[:-1] == (*labels.shape, 1):
        logits = logits[..., 0, :]  # as from_binary_logits makes of a sigmoid's one column
    shape = logits.shape[:-1]
    weights = as_weights(batch[2] if len(batch) == 3 else None, shape)
    return _Batch(
        logits,
        labels if labels.shape == logits.shape else as_labels(labels, shape),
        np.ones(shape, np.float32) if weights is None else weights,
    )


def _pieces(batch: _Batch, most_rows: int) -> Iterator[_Batch]:
    """The batch's rows in flat pieces, padded to a few sizes. So large batches need no copy, and few compile."""
    row_axes = batch.weights.ndim
    flat = [(x if on_accelerator(x) else np.asarray(x)).reshape(-1, *x.shape[row_axes:]) for x in batch]
    for start in range(0, batch.weights.size, most_rows):
        piece = [x[start : start + most_rows] for x in flat]
        count = min(padded_count(len(piece[0]), entries=0), most_rows)
        yield _Batch(*(x if len(x) == count else padded(x, range(1), count) for x in piece))


def _summarise(logits: Array, labels: Array, weights: Array) -> tuple[Array, Array, tuple[_Sums, Array, Array]]:
    """What `GapCurve.add` takes, and the other sums."""
    labels_on_zeros, rows_used = count_labels_on_zeros(logits, labels, weights)
    labels, weights = without_labels_on_zeros(logits, labels, weights)
    gaps = jnp.minimum(logits.max(axis=-1, keepdims=True) - logits, HUGE).astype(jnp.float32)
    gaps = jnp.where((gaps >= LEAST_GAP) & (weights[:, None] > 0), gaps, 0)
    margins = jnp.where(gaps > 0, gaps, HUGE).min(axis=-1)
    with_margin = jnp.where(margins < HUGE, weights, 0)
    sums = _Sums(
        labels_on_zeros,
        rows_used,
        rows_fitted=(weights > 0).sum(),
        weight=weights.sum(),
        gap=jnp.sum(weights * label_mean(gaps, labels)),
        log_margin=jnp.sum(with_margin * jnp.log(margins)),
        weight_of_margins=with_margin.sum(),
    )
    return gaps, ratio(weights, weights.sum(), 0), (sums, margins.min(), jnp.where(gaps < HUGE, gaps, 0).max())
