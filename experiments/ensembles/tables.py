"""The numbers behind every table and figure, as rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from scipy import stats

import calib_jax as cj
from experiments.common.results import MAIN_METRICS, Row, mean_and_spread, metrics_of
from experiments.ensembles.methods import FITS, Ensemble

_DISTANCE_BINS = 10


def methods(dataset: str, ensemble: Ensemble, pools: Sequence[str]) -> Iterator[Row]:
    """Table 1 and Figure 5."""
    common = {"dataset": dataset, "members": ensemble.size}
    yield common | {"method": "single + TS", "pool": "", "members": 1} | mean_and_spread(ensemble.calibrated_members())
    for pool in pools:
        for method in ("A", *FITS):
            yield common | {"method": method, "pool": pool} | mean_and_spread(ensemble.scores(method, pool))


def other_calibrators(dataset: str, ensemble: Ensemble, fits: dict[str, Callable]) -> Iterator[Row]:
    for name, fit in fits.items():
        yield {"dataset": dataset, "method": name} | mean_and_spread(ensemble.scores_with(fit))


def ece_floors(dataset: str, ensemble: Ensemble) -> Iterator[Row]:
    """The ECE that a perfectly calibrated model with method D's confidences shows, by the size of the test set."""
    pool = ensemble.arrays["pool"], ensemble.arrays["pool_labels"]
    calibrated, count = np.asarray(cj.ensembles.fit_pool_then_calibrate(*pool)(ensemble.test)), len(ensemble.labels)
    shuffled = np.random.default_rng(0).permutation(calibrated)
    for rows in [*(size for size in (1000, 5000) if size < count), count]:
        floor = cj.uncertainty.ece_floor(shuffled[:rows], num_bins=ensemble.num_bins)
        yield {"dataset": dataset, "rows": rows, "ece_floor": floor}


def ablation(by_mixup: dict[float, Ensemble], unaugmented: Ensemble | None) -> Iterator[Row]:
    """Table 2. The spread is over draws for method D and over members for single models."""
    main = by_mixup[1]
    yield {"setup": "ensemble, mixup, augmented, pool-then-calibrate"} | mean_and_spread(main.scores("D"))
    yield {"setup": "ensemble, mixup, augmented"} | mean_and_spread(main.scores("A"))
    if 0 in by_mixup:
        yield {"setup": "ensemble, augmented, pool-then-calibrate"} | mean_and_spread(by_mixup[0].scores("D"))
        yield {"setup": "ensemble, augmented"} | mean_and_spread(by_mixup[0].scores("A"))
    for setup, arm in (("mixup, augmented", main), ("augmented", by_mixup.get(0)), ("plain", unaugmented)):
        if arm is not None:
            yield {"setup": f"single, {setup}"} | mean_and_spread(arm.scores_of(arm.test))


def confidence(dataset: str, by_mixup: dict[float, Ensemble]) -> Iterator[Row]:
    """Signed ECE of members and their pool (Figures 1 and 3), and the temperatures of the side remarks."""
    for alpha, arm in by_mixup.items():
        pooled = cj.ensembles.mean_pool(arm.test)
        on_train = cj.ensembles.fit_pool_then_calibrate(arm.arrays["train"], arm.arrays["train_labels"])
        temperatures = np.asarray(arm.fits("D").calibrator.temperature)
        yield (
            {"dataset": dataset, "mixup": f"{alpha:g}", "members": arm.size}
            | mean_and_spread({"member_signed_ece": [cj.metrics.signed_ece(z, arm.labels) for z in arm.test]})
            | {"pool_signed_ece": cj.metrics.signed_ece(pooled, arm.labels)}
            | mean_and_spread({"temperature": temperatures})
            | {"draws_below_1": (temperatures < 1).mean(), "train_set_temperature": on_train.calibrator.temperature}
            | {
                f"train_set_{name}": value
                for name, value in arm.scores_of(on_train(arm.test)).items()
                if name in ("ece", "nll")
            }
        )


def _equal_sizes(by_mixup: dict[float, Ensemble]) -> dict[float, Ensemble]:
    size = min(arm.size for arm in by_mixup.values())
    return {alpha: arm.first(size) for alpha, arm in by_mixup.items()}


def by_distance(by_mixup: dict[float, Ensemble], distance: np.ndarray) -> Iterator[Row]:
    """Figure 2. Method B is the mean over draws."""
    bins = np.argsort(np.argsort(distance)) * _DISTANCE_BINS // len(distance)
    names = ("signed_ece", "nll", "entropy", "accuracy")
    for alpha, arm in _equal_sizes(by_mixup).items():
        calibrated = jax.lax.map(lambda fit, arm=arm: fit(arm.test), arm.fits("B"))
        for method, logits in (("A", cj.ensembles.mean_pool(arm.test)), ("B", calibrated)):
            for index in range(_DISTANCE_BINS):
                scores = {
                    name: np.mean(x)
                    for name, x in metrics_of(logits, arm.labels, arm.num_bins, names, bins == index).items()
                }
                row = {
                    "method": method,
                    "mixup": f"{alpha:g}",
                    "members": arm.size,
                    "quantile": (index + 0.5) / _DISTANCE_BINS,
                }
                yield row | {"error": 1 - scores.pop("accuracy")} | scores


def mixup_ratios(by_mixup: dict[float, Ensemble]) -> Iterator[Row]:
    """Figure 6: method D with mixup over method D without, draw by draw."""
    arms = _equal_sizes(by_mixup)
    baseline = arms[0].scores("D")
    for alpha, arm in arms.items():
        ratios = {name: values / baseline[name] for name, values in arm.scores("D").items()}
        yield {"mixup": f"{alpha:g}", "members": arm.size} | mean_and_spread(ratios)


def mixup_gains(by_mixup: dict[float, Ensemble]) -> Iterator[Row]:
    """What mixup at alpha 1 changes, with 95% intervals. Temperatures are fitted on all held-out images.

    `low` and `high` resample the test images, and take the networks as they are. `members_low` and `members_high` are
    Welch's interval over single networks, which takes the images as they are and allows for the luck of training.
    """
    arms = _equal_sizes({alpha: by_mixup[alpha] for alpha in (0, 1)}).values()

    def calibrated(arm: Ensemble, members: slice) -> jax.Array:
        held_out = arm.arrays["pool"][members], arm.arrays["pool_labels"]
        return cj.ensembles.fit_pool_then_calibrate(*held_out)(arm.test[members])

    setups: dict[str, Callable] = {
        "single": lambda arm: arm.test,
        "single, calibrated": lambda arm: np.stack([calibrated(arm, slice(k, k + 1)) for k in range(arm.size)]),
        "ensemble": lambda arm: cj.ensembles.mean_pool(arm.test)[None],
        "ensemble, pool-then-calibrate": lambda arm: calibrated(arm, slice(None))[None],
    }
    any_arm = by_mixup[1]

    def change(without: Any, mixed: Any, labels: Any, *, weights: Any) -> dict[str, Any]:
        before, after = (metrics_of(x, labels, any_arm.num_bins, weights=weights) for x in (without, mixed))
        return {name: after[name].mean() - before[name].mean() for name in after}

    for setup, predict in setups.items():
        logits = [predict(arm) for arm in arms]
        difference, low, high = cj.uncertainty.bootstrap(change, *logits, any_arm.labels)
        without, mixed = map(any_arm.scores_of, logits)
        for name in MAIN_METRICS:
            row = {"setup": setup, "members": min(arm.size for arm in arms), "metric": name}
            row |= {"without": without[name].mean(), "with": mixed[name].mean(), "difference": difference[name]}
            ends = (np.nan, np.nan)
            if len(mixed[name]) > 1:
                ends = stats.ttest_ind(mixed[name], without[name], equal_var=False).confidence_interval()
            yield row | {"low": low[name], "high": high[name], "members_low": ends[0], "members_high": ends[1]}


def by_size(ensemble: Ensemble) -> Iterator[Row]:
    """Figure 7."""
    for size in sorted({size for size in (1, 3, 6, 10, 15, 20) if size < ensemble.size} | {ensemble.size}):
        for method in FITS:
            yield {"members": size, "method": method} | mean_and_spread(ensemble.first(size).scores(method))
