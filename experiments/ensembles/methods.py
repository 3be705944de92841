"""Methods A to D of one ensemble, over many validation draws at once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import calib_jax as cj
from calib_jax import ensembles
from experiments.common.cache import Arrays
from experiments.common.results import MAIN_METRICS, Scores, log_probs_from, metrics_of, pool_named

FITS: dict[str, Callable] = {
    "B": ensembles.fit_calibrate_then_pool,
    "C": ensembles.fit_joint,
    "D": ensembles.fit_pool_then_calibrate,
}


def validation_draws(labels: np.ndarray, size: int, count: int, seed: int) -> np.ndarray:
    """[count, size] rows of the held-out pool, each draw class-balanced."""
    rows = np.arange(len(labels))
    pool = cj.data.ImageSet(
        np.zeros((len(rows), 1, 1, 1), np.uint8), labels, tuple(map(str, range(labels.max() + 1))), ids=rows
    )
    return np.stack(
        [np.asarray(cj.data.balanced_subset(pool, size, seed=seed * count + draw).ids) for draw in range(count)]
    )


@dataclasses.dataclass(frozen=True)
class Ensemble:
    arrays: Arrays
    draws: np.ndarray
    num_bins: int
    metrics: tuple[str, ...] = MAIN_METRICS

    @property
    def size(self) -> int:
        return len(self.test)

    @property
    def test(self) -> np.ndarray:
        return self.arrays["test"]

    @property
    def labels(self) -> np.ndarray:
        return self.arrays["test_labels"]

    def first(self, members: int) -> "Ensemble":
        return dataclasses.replace(
            self, arrays={name: x[:members] if x.ndim == 3 else x for name, x in self.arrays.items()}
        )

    def fits(self, method: str, pool: str = "mean") -> Any:
        """One fit for each draw, stacked."""
        fit = functools.partial(FITS[method], pool=pool_named(pool, self.size))
        return jax.vmap(fit, (1, 0))(self.arrays["pool"][:, self.draws], self.arrays["pool_labels"][self.draws])

    def scores(self, method: str, pool: str = "mean") -> Scores:
        """Test metrics for each draw. Method A has no draws."""
        pooled = log_probs_from(pool_named(pool, self.size), self.test, members=True)
        if method == "A":
            return self.scores_of(pooled)
        fits = self.fits(method, pool)
        # Method D's pool is the same for every draw, so it is computed once.
        fits, logits = (fits.calibrator, pooled) if method == "D" else (fits, self.test)
        return jax.device_get(_scores_by_draw(fits, logits, self.labels, self.num_bins, self.metrics))

    def scores_with(self, fit: Callable) -> Scores:
        """Method D with any calibrator, which need not work under vmap."""
        held_out, test = (np.asarray(ensembles.mean_pool(self.arrays[side])) for side in ("pool", "test"))
        labels, weights = self.arrays["pool_labels"], np.ones(self.draws.shape[1], np.float32)
        fitted = (fit(held_out[rows], labels[rows], weights=weights) for rows in self.draws)
        results = [self.scores_of(log_probs_from(calibrator, test)) for calibrator in fitted]
        return jax.tree.map(lambda *x: np.stack(x), *results)

    def calibrated_members(self) -> Scores:
        """Test metrics of single temperature-scaled members, each draw taking the next member."""
        member = np.arange(len(self.draws)) % self.size
        fits = jax.vmap(cj.calibrators.fit_temperature)(
            self.arrays["pool"][member[:, None], self.draws], self.arrays["pool_labels"][self.draws]
        )
        results = [
            self.scores_of(jax.tree.map(lambda x, i=i: x[i], jax.device_get(fits))(self.test[k]))
            for i, k in enumerate(member)
        ]
        return jax.tree.map(lambda *x: np.stack(x), *results)

    def scores_of(self, logits: Any) -> Scores:
        return jax.device_get(metrics_of(logits, self.labels, self.num_bins, self.metrics))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _scores_by_draw(fits: Any, logits: jax.Array, labels: jax.Array, num_bins: int, names: tuple[str, ...]) -> Any:
    return jax.lax.map(lambda fit: metrics_of(fit(logits), labels, num_bins, names), fits)
