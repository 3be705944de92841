"""A certified limit on the errors among accepted cases."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, as_logits, check_range
from calib_jax._core.frozen import register, static
from calib_jax._core.groups import group_codes
from calib_jax._core.guard import ROWS, on_labelled, on_logits
from calib_jax._core.numerics import (
    ratio,
    rounding,
    tie_width,
    top_log_odds,
)
from calib_jax._core.solvers.binomial import divergence, upper_bound
from calib_jax._core.types import Array, ArrayLike
from calib_jax.metrics._scoring import row_correct

_MOST_CANDIDATES = 32


@register("certificate")
class Certificate:
    """The outcome of `certify`. Printing it explains it in words.

    Attributes:
        certified: whether a threshold was found.
        threshold: accept cases with confidence above this; infinite if not certified. Prefer `accepts`,
            which compares log-odds and so still works where float32 confidence has rounded to 1.
        coverage: the share of validation rows accepted.
        risk_bound: the upper bound on the error among accepted cases. If not certified, the lowest found.
        units: the number of rows, or of groups.
        least_units: the fewest that could be certified at all, were none of them wrong.
        needed_units: roughly how many it would take at the error rates seen; infinite if more would not help.
    """

    certified: Array
    threshold: Array
    coverage: Array
    risk_bound: Array
    units: Array
    needed_units: Array
    log_odds: Array
    least_units: int = static()
    max_risk: float = static()
    confidence: float = static()
    grouped: bool = static()

    def accepts(self, logits: ArrayLike) -> Array:
        """For logits [..., C] from the same model and calibrator, whether each case is accepted."""
        return on_logits(_accepts, logits, self.log_odds)

    def _is_sound(self) -> bool:
        refers_all = np.asarray(self.log_odds) == np.inf
        return bool((refers_all != self.certified).all()) and all_within((self.coverage, self.risk_bound), 0, 1.001)

    def __str__(self) -> str:
        if isinstance(self.certified, jax.core.Tracer) or np.ndim(self.certified):
            return repr(self)
        if self.units < 0:
            return "Not certified: the input held a bad value."
        counted = f"{int(self.units):,} {(unit := 'groups' if self.grouped else 'rows')}"
        goal = f"at most {100 * self.max_risk:g}% errors with {100 * self.confidence:g}% confidence"
        if self.certified:
            rule = f"cases with confidence above {self.threshold:.7g}" if self.threshold > 0 else "every case"
            return (
                f"Certified on {counted}: accept {rule}, for {goal} (coverage {self.coverage:.1%}, risk bound "
                f"{self.risk_bound:.2%}). This holds for data like the validation set, not for a shifted site."
            )
        if self.units < self.least_units:
            advice = f"{self.least_units:,} is the least that could do, and only if none of them were wrong."
        elif math.isinf(self.needed_units):
            advice = "Even the most confident cases were wrong too often, so more data is unlikely to help."
        else:
            advice = f"At the error rates seen it would take about {self.needed_units:,.0f} {unit}."
        return f"Not certified: {counted} cannot show {goal}. {advice}"


def certify(
    logits: ArrayLike, labels: ArrayLike, *, max_risk: float, confidence: float = 0.95, groups: ArrayLike | None = None
) -> Certificate:
    """The threshold with the most coverage for which the error among accepted cases is provably low.

    With probability `confidence` over the validation set, either nothing is certified or the true error
    rate among accepted cases is at most `max_risk`. Up to 32 thresholds are tried, each with an exact
    binomial bound and an equal share of 1 - `confidence`, which pays for the search.

    The guarantee covers data drawn like the validation set, not a shifted site. The rows must not have
    been used to train the model or to fit its calibrator.

    Args:
        logits: [N, C], where N may be any leading shape. Pixels of one image are not independent: group them.
        labels: [N].
        max_risk: the highest acceptable error rate, as a fraction.
        confidence: the probability with which the guarantee holds.
        groups: [N] patient ids, of any type, when rows are not independent. The risk is then the mean,
            over patients with an accepted case, of the error rate among their accepted cases. Thresholds
            come from a fixed grid of confidences, so calibrate first.

    Example:
        >>> print(cj.referral.certify([[3.0, 0.0]] * 40, [0] * 40, max_risk=0.05))
        Not certified: 40 rows cannot show at most 5% errors with 95% confidence. 59 is the least ...
    """
    check_range("max_risk", max_risk, 1e-6, 0.999)
    check_range("confidence", confidence, 0.5, 1 - 1e-9)
    logits = as_logits(logits, ROWS)
    codes = None if groups is None else group_codes(groups, np.shape(labels))
    return on_labelled(_certify, logits, labels, None, codes, max_risk=float(max_risk), confidence=float(confidence))


def _accepts(logits: Array, log_odds: Array) -> Array:
    return top_log_odds(logits) > log_odds


def _candidates(odds: Array, count: Array, fewest: Array, by_rank: Array) -> Array:
    """Log-odds to accept above, from everything up to the most confident rows. Places past `count` accept none.

    Rows above a given rank are still independent draws, so for single rows the cuts may follow the data.
    That argument fails for groups, whose cuts are therefore fixed.
    """
    index, num_rows = jnp.arange(_MOST_CANDIDATES), len(odds)
    steps = index.astype(odds.dtype)
    rejected = (steps / jnp.maximum(count - 1, 1)) ** 1.5 * jnp.maximum(num_rows - fewest, 0)
    rank = jnp.floor(rejected).astype(jnp.int32).clip(0, num_rows) - 1
    ranked = jnp.sort(odds)[rank]
    cuts = jnp.where(
        by_rank, jnp.where(rank < 0, -jnp.inf, ranked + tie_width(ranked)), 9 * (steps / count) ** 1.5 - 0.5
    )
    return jnp.where(index < count, cuts.at[0].set(-jnp.inf), jnp.inf)


def _certify(
    logits: Array, labels: Array, _: Array, codes: Array | None, *, max_risk: float, confidence: float
) -> Certificate:
    odds, wrong, num_rows = top_log_odds(logits), 1 - row_correct(logits, labels), len(labels)
    units = jnp.asarray(num_rows if codes is None else codes.max() + 1, jnp.int32)
    least_units = math.ceil(math.log(1 - confidence) / math.log1p(-max_risk) - 1e-9)
    # A small set cannot afford a wide search: the least possible gets a single test.
    count = jnp.floor((units.astype(odds.dtype) / least_units) ** 1.5).clip(1, _MOST_CANDIDATES)
    log_level = math.log(1 - confidence) - jnp.log(count)
    cuts = _candidates(odds, count, jnp.ceil(log_level / math.log1p(-max_risk)), by_rank=units == num_rows)

    def test(cut: Array) -> tuple[Array, ...]:
        accepted = (odds > cut).astype(odds.dtype)
        kept, errors = accepted, accepted * wrong
        if codes is not None:
            kept, errors = (jax.ops.segment_sum(x, codes, num_rows) for x in (kept, errors))
        trials, loss = (kept > 0).sum().astype(odds.dtype), ratio(errors, kept, 0).sum()
        return accepted.mean(), trials, loss / trials, upper_bound(loss, trials, log_level, units < num_rows, num_rows)

    coverage, trials, risk, bound = jax.lax.map(test, cuts)
    certified, best = (bound <= max_risk).any(), jnp.argmax(bound <= max_risk)
    needed = jnp.where(risk < max_risk, -log_level / divergence(risk, max_risk) * units / trials, jnp.inf).min()
    threshold = jnp.where(cuts[best] == -jnp.inf, 0, jnp.minimum(jax.nn.sigmoid(cuts[best]) + rounding(odds.dtype), 1))
    return Certificate(
        certified=certified,
        threshold=jnp.where(certified, threshold, jnp.inf),
        coverage=jnp.where(certified, coverage[best], 0),
        risk_bound=jnp.where(certified, bound[best], bound.min()),
        units=units,
        needed_units=jnp.where(certified, units, jnp.maximum(jnp.ceil(needed), units + 1)),
        log_odds=jnp.where(certified, cuts[best], jnp.inf),
        least_units=least_units,
        max_risk=max_risk,
        confidence=confidence,
        grouped=codes is not None,
    )
