"""Choosing a calibrator, and for ensembles a pool and an order, by cross-validated NLL."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax import calibrators, ensembles
from calib_jax._core.checks import CalibrationWarning, as_labels, as_logits, as_numbers, as_weights, raise_for_values
from calib_jax._core.guard import MEMBERS_AND_ROWS, ROWS
from calib_jax._core.progress import progress_bar
from calib_jax._core.types import ArrayLike
from calib_jax._core.weights import assign_folds, effective_size, group_codes, standard_error, weights_as_evidence
from calib_jax.base import Fit

__all__ = ["Selection", "select_calibrator"]

_POOLS = {"mean": ensembles.mean_pool, "logit": ensembles.logit_pool, "median": ensembles.median_pool}

_FOLDS = 5
_CLEAR = 2.5  # standard errors
_WORTHWHILE = 0.002  # of the NLL
_FEWEST_MISTAKES = 20  # NLL is carried by the mistakes: with fewer, a standard error means little
_MISTAKES_TO_JUDGE = 100
_WITH_A_MATRIX, _MOST_CLASSES_OF_A_MATRIX = ("matrix", "dirichlet", "structured-matrix"), 5000
_MOST_SCORES = 2_000_000  # larger sets are compared on a random part
_COSTLY_CLASSES = 300  # from here a Bayesian fit takes seconds, so one fit first shows whether five are worth making


class Candidate(NamedTuple):
    name: str
    nll: float
    gain: float  # over temperature scaling; positive is better
    standard_error: float


@dataclasses.dataclass(frozen=True)
class Selection:
    """The winner's `.name`, its fit as `.fitted`, and the `.candidates`. Printing it shows the comparison."""

    name: str
    fitted: Any
    candidates: tuple[Candidate, ...] = ()

    def __str__(self) -> str:
        if not self.candidates:
            return f"Method: {self.name}"
        width = max(len(candidate.name) for candidate in self.candidates)
        lines = [f"  {'method':<{width}}  cross-validated NLL  gain over temperature"]
        for name, nll, gain, error in self.candidates:
            lines.append(
                f"{'*' if name == self.name else ' '} {name:<{width}}  {nll:>19.4f}  {gain:>+11.4f} +- {error:.4f}"
            )
        return "\n".join([*lines, f"Method: {self.name}"])


class _Plan(NamedTuple):
    method: str
    pool: str | None = None
    order: str = "pool-then-calibrate"

    @property
    def name(self) -> str:
        return self.method if self.pool is None else f"{self.method}, {self.pool} pool, {self.order}"

    def fit(
        self, fits: Mapping[str, Fit], logits: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None
    ) -> Any:
        if self.pool is None:
            return fits[self.method](logits, labels, weights=weights)
        if self.order == "joint":
            return ensembles.fit_joint(logits, labels, pool=_POOLS[self.pool], weights=weights)
        fit = (
            ensembles.fit_calibrate_then_pool
            if self.order == "calibrate-then-pool"
            else ensembles.fit_pool_then_calibrate
        )
        return fit(logits, labels, pool=_POOLS[self.pool], fit=fits[self.method], weights=weights)


def select_calibrator(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    method: str = "auto",
    groups: ArrayLike | None = None,
    seed: int = 0,
    fits: Mapping[str, Fit] | None = None,
    weights: ArrayLike | None = None,
) -> Selection:
    """Compare calibrators by 5-fold cross-validated NLL, and fit the winner on all rows. Not for use under `jit`.

    With under 100 mistakes to learn from, `fit_bayesian` is the default. With more, it must gain 0.2% on temperature
    scaling, or on leaving the model alone. Any other method must beat the best so far by 2.5 standard errors.
    docs/methods.md has the rules in full.

    Args:
        logits: [N, C], or [K, N, C] to choose a pool and an order as well.
        labels: [N], where N may be any shape.
        method: "auto", or a name from `calibrators.METHODS` or `fits` to skip the comparison. Members are then
            mean-pooled.
        groups: [N] patient ids, kept within one fold.
        seed: fixes the folds.
        fits: calibrators of your own by name. They compete after ours, under the same rules.
        weights: [N], one over each row's chance of having been labelled. Their scale does not matter.

    Returns:
        A `Selection`, whose `.fitted` turns logits like these into log-probabilities [N, C].

    Examples:
        >>> print(cj.selection.select_calibrator([[4.0, 0.0]] * 40, [0, 0, 0, 1] * 10).name)
        bayesian
    """
    own = dict(fits or {})
    if taken := own.keys() & {"auto", *calibrators.METHODS}:
        raise ValueError(f"fits must have names of their own, but {taken.pop()!r} is one of ours.")
    known = {name: entry.fit for name, entry in calibrators.METHODS.items()} | own
    if method != "auto" and method not in known:
        raise ValueError(
            f"method must be 'auto' or one of {', '.join(known)}; got {method!r}. Add your own with fits={{name: fit}}."
        )
    logits, labels = as_numbers("logits", logits), as_numbers("labels", labels)
    members = logits.ndim > labels.ndim + 1 and logits.shape[1:-1] == labels.shape
    logits = np.asarray(as_logits(logits, MEMBERS_AND_ROWS if members else ROWS))
    labels = np.asarray(as_labels(labels, logits.shape[members:-1])).astype(np.int64)
    raise_for_values(logits, labels, as_weights(weights, labels.shape))
    codes = group_codes(groups, labels.shape)
    logits, labels = logits.reshape(*logits.shape[:members], -1, logits.shape[-1]), labels.ravel()
    weights = np.ones(len(labels)) if weights is None else np.asarray(as_numbers("weights", weights), float).ravel()
    if not (used := weights > 0).all():
        logits, labels, weights = logits[..., used, :], labels[used], weights[used]
        codes = group_codes(codes[used], len(labels))
    weights = weights_as_evidence(weights)
    if method in _WITH_A_MATRIX and logits.shape[-1] > _MOST_CLASSES_OF_A_MATRIX:
        raise ValueError(
            f"The method {method!r} would fit {logits.shape[-1] ** 2:,} numbers for {logits.shape[-1]:,} classes, "
            "which takes too much memory. Use 'bayesian', 'vector' or 'temperature'."
        )
    plan = _Plan("temperature" if method == "auto" else method, "mean" if members else None)
    candidates: tuple[Candidate, ...] = ()
    if method == "auto":
        with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
            plan, candidates = _Comparison(known, logits, labels, codes, weights, seed).choose(plan)
    return Selection(plan.name, plan.fit(known, logits, labels, weights), candidates)


class _Comparison:
    def __init__(
        self,
        fits: Mapping[str, Fit],
        logits: np.ndarray,
        labels: np.ndarray,
        codes: np.ndarray,
        weights: np.ndarray,
        seed: int,
    ) -> None:
        if codes.max() < 1:
            raise ValueError("Choosing a method takes at least two rows or groups. Add more, or name a method.")
        parts = min(-(-logits.size // _MOST_SCORES), max((codes.max() + 1) // 5000, 1))
        used = assign_folds(codes, parts, seed + 1) == 0
        self.logits, self.labels, self.codes = logits[..., used, :], labels[used], group_codes(codes[used], used.sum())
        self.fits, self.weights, self.folds = fits, weights[used], assign_folds(self.codes, _FOLDS, seed)
        self.losses: dict[_Plan, np.ndarray] = {}

    def choose(self, default: _Plan) -> tuple[_Plan, tuple[Candidate, ...]]:
        fitted = default.fit(self.fits, self.logits, self.labels, self.weights)
        mistakes = round(self.weights @ (np.asarray(fitted(self.logits)).argmax(axis=1) != self.labels))
        scaling = jax.device_get(fitted if default.pool is None else fitted.calibrator)
        untouched = default._replace(method="none")
        gain, _ = self._gain(default, untouched)
        if abs(np.log(scaling.temperature)) < 0.1:
            needed = self._beats(default, untouched)
        else:
            needed = scaling.temperature > 1 or (gain > 0 and not scaling.at_bound)
        enough = mistakes >= _FEWEST_MISTAKES
        challengers = self._challengers() if enough else []
        best = default
        with progress_bar("Comparing methods", 1 + len(challengers)) as bar:
            for plan in self._other_pools(default) if enough else []:
                best = self._winner(plan, best)
            if not needed and (best == default or not self._beats(best, untouched)):
                best = untouched
            if self._should_average(bayesian := _Plan("bayesian", best.pool), best, mistakes):
                best = bayesian
            bar.update()
            for method in challengers:
                best = self._winner(_Plan(method, best.pool), best)
                bar.update()
        for method in self._own_methods():  # shown even where there are too few mistakes for them to win
            self._row_losses(_Plan(method, best.pool))
        return best, tuple(Candidate(plan.name, self._nll(plan), *self._gain(plan, default)) for plan in self.losses)

    def _should_average(self, bayesian: _Plan, simple: _Plan, mistakes: int) -> bool:
        """Folds with few mistakes judge worse than the average's own priors, as long as its rows are independent."""
        independent = len(self.labels) < 2 * (self.codes.max() + 1)
        if mistakes < _MISTAKES_TO_JUDGE and independent:
            return not self._beats(simple, bayesian) or mistakes < _FEWEST_MISTAKES
        needed = (1 - _WORTHWHILE) * self._nll(simple)
        if self.logits.shape[-1] >= _COSTLY_CLASSES and self._nll_on_own_rows(bayesian) >= needed:
            return False
        return self._nll(bayesian) < needed

    def _other_pools(self, default: _Plan) -> list[_Plan]:
        if default.pool is None:
            return []
        pools = ["logit", "median"] if len(self.logits) > 2 else ["logit"]
        orders = ["joint", "calibrate-then-pool"]
        return [default._replace(pool=pool) for pool in pools] + [default._replace(order=order) for order in orders]

    def _challengers(self) -> list[str]:
        rows, classes = round(effective_size(self.weights.astype(float))), self.logits.shape[-1]
        ours = [name for name, method in calibrators.METHODS.items() if method._is_worth_trying(rows, classes)]
        return ours + self._own_methods()

    def _own_methods(self) -> list[str]:
        return [name for name in self.fits if name not in calibrators.METHODS]

    def _row_losses(self, plan: _Plan) -> np.ndarray:
        if plan not in self.losses:
            losses = np.zeros(len(self.labels))
            for fold in np.unique(self.folds):
                held_out = self.folds == fold
                losses[held_out] = self._losses_without(plan, held_out)[held_out]
            self.losses[plan] = losses
        return self.losses[plan]

    def _losses_without(self, plan: _Plan, held_out: np.ndarray) -> np.ndarray:
        """Every row's loss. Weights hide the held-out rows from the fit, so all folds share one compilation."""
        log_probs = np.asarray(plan.fit(self.fits, self.logits, self.labels, self.weights * ~held_out)(self.logits))
        losses = -log_probs[np.arange(len(self.labels)), self.labels]
        return np.minimum(losses, 100)  # a zero probability must not make all methods equal

    def _nll_on_own_rows(self, plan: _Plan) -> float:
        """This flatters a method: what does not gain here will not gain on held-out rows."""
        return float(np.average(self._losses_without(plan, np.zeros(len(self.labels), bool)), weights=self.weights))

    def _gain(self, plan: _Plan, rival: _Plan) -> tuple[float, float]:
        """How much lower the plan's NLL is, and the standard error of that with groups as the unit."""
        gains = self._row_losses(rival) - self._row_losses(plan)
        return float(np.average(gains, weights=self.weights)), standard_error(gains, self.codes, self.weights)

    def _nll(self, plan: _Plan) -> float:
        return float(np.average(self._row_losses(plan), weights=self.weights))

    def _winner(self, challenger: _Plan, holder: _Plan) -> _Plan:
        return challenger if self._beats(challenger, holder) else holder

    def _beats(self, plan: _Plan, rival: _Plan) -> bool:
        gain, error = self._gain(plan, rival)
        return gain > max(_CLEAR * error, _WORTHWHILE * self._nll(rival))
