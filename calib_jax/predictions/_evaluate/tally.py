"""Cases counted by their risk, once or for many resamples, and what follows from the counts."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit

_ROUNDING = 1e-6  # of float32 log-odds
_NEWTON_STEPS, _HALVINGS = 50, 30


def cuts_of(thresholds: np.ndarray) -> np.ndarray:
    """The lowest log-odds that count as at or above each threshold."""
    odds = logit(thresholds)
    return odds - _ROUNDING * np.maximum(np.abs(odds), 1)


def quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NaN where `b` is 0."""
    return a / np.where(b > 0, b, np.nan)


class Tally(NamedTuple):
    """Every measure has one value for each of the B samples. It is NaN or infinite where there is none."""

    odds: np.ndarray  # [K] log-odds, rising
    positives: np.ndarray  # [B, K]
    negatives: np.ndarray

    @property
    def cases(self) -> np.ndarray:
        return self.positives + self.negatives

    def overall(self) -> dict[str, np.ndarray]:
        return {
            "auroc": self.auroc(),
            "observed_to_expected": quotient(self.positives.sum(axis=1), self.cases @ expit(self.odds)),
            "intercept": self._intercept(),
            "slope": self._slope(),
            "brier": self.brier(),
        }

    def auroc(self) -> np.ndarray:
        outranked = np.cumsum(self.negatives, axis=1) - self.negatives / 2
        pairs = self.positives.sum(axis=1) * self.negatives.sum(axis=1)
        return quotient((self.positives * outranked).sum(axis=1), pairs)

    def brier(self) -> np.ndarray:
        """The mean squared error of the one risk, as clinicians compute it."""
        errors = self.positives @ expit(-self.odds) ** 2 + self.negatives @ expit(self.odds) ** 2
        return errors / self.cases.sum(axis=1)

    def confusion(self, thresholds: np.ndarray) -> dict[str, np.ndarray]:
        """[B, T] counts, when cases at or above a threshold are treated."""
        first = np.searchsorted(self.odds, cuts_of(thresholds))
        positives, negatives = (
            np.pad(np.cumsum(x, axis=1), ((0, 0), (1, 0))) for x in (self.positives, self.negatives)
        )
        return {
            "true_positives": positives[:, -1:] - positives[:, first],
            "false_positives": negatives[:, -1:] - negatives[:, first],
            "false_negatives": positives[:, first],
            "true_negatives": negatives[:, first],
        }

    def net_benefit(self, thresholds: np.ndarray) -> np.ndarray:
        """[B, T]: true positives a case, less false ones at the threshold's odds (Vickers and Elkin, 2006)."""
        counts, harm = self.confusion(thresholds), thresholds / (1 - thresholds)
        return (counts["true_positives"] - harm * counts["false_positives"]) / self.cases.sum(axis=1, keepdims=True)

    def regression(self, features: np.ndarray, ridge: np.ndarray | float) -> np.ndarray:
        """[B, D] coefficients of a logistic model on `features` [K, D] of a scale near 1, by damped Newton steps."""
        cases, width = self.cases, features.shape[1]
        pairs, penalty = (features[:, :, None] * features[:, None]).reshape(-1, width**2), ridge * np.eye(width)

        def loss(coefficients: np.ndarray) -> np.ndarray:
            logits = coefficients @ features.T
            fit = (self.negatives * logits - cases * log_expit(logits)).sum(axis=1)
            return fit + (ridge * coefficients**2).sum(axis=1) / 2

        found = np.zeros((len(cases), width))
        lowest = loss(found)
        for _ in range(_NEWTON_STEPS):
            risk = expit(found @ features.T)
            slope = (cases * risk - self.positives) @ features + ridge * found
            curvature = ((cases * risk * (1 - risk)) @ pairs).reshape(-1, width, width) + penalty
            step = np.linalg.solve(curvature, slope[..., None])[..., 0]
            if (step * slope).sum(axis=1).max() < 1e-7:
                return found - step
            for _ in range(_HALVINGS):
                reached = loss(found - step)
                worse = reached > lowest + 1e-9 * (1 + lowest)
                if not worse.any():
                    break
                step[worse] /= 2
            found, lowest = found - step, reached
        return found

    def _intercept(self) -> np.ndarray:
        """The shift of the log-odds after which expected equals observed, by bisection."""
        cases, observed = self.cases, self.positives.sum(axis=1)
        centre = logit(observed / cases.sum(axis=1))
        low, width = centre - self.odds[-1], self.odds[-1] - self.odds[0]
        while width > 1e-6:
            width /= 2
            low = low + width * ((cases * expit(self.odds + (low + width)[:, None])).sum(axis=1) < observed)
        return low + width / 2

    def _slope(self) -> np.ndarray:
        def span(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            seen = counts > 0
            return np.where(seen, self.odds, np.inf).min(axis=1), np.where(seen, self.odds, -np.inf).max(axis=1)

        lowest_positive, highest_positive = span(self.positives)
        lowest_negative, highest_negative = span(self.negatives)
        # Where the positives lie wholly above or below the negatives, no slope is steep enough.
        above, below = lowest_positive >= highest_negative, highest_positive <= lowest_negative
        slopes = np.where(above & below, np.nan, np.where(above, np.inf, -np.inf))
        overlap = ~above & ~below
        if overlap.any():
            scale = self.odds.std()
            features = np.stack([np.ones_like(self.odds), (self.odds - self.odds.mean()) / scale], axis=1)
            fitted = Tally(self.odds, self.positives[overlap], self.negatives[overlap]).regression(features, 1e-9)
            slopes[overlap] = fitted[:, 1] / scale
        return slopes
