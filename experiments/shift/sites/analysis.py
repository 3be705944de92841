"""Each remedy's NLL, AUROC and accuracy at each site, and its change from leaving the calibrated network alone."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import calib_jax as cj
from experiments.common.cache import Arrays, Run
from experiments.common.results import Row, Tables
from experiments.shift.sites.presets import Hospital, Preset, Task
from experiments.shift.sites.sets import CLEAN, Site
from experiments.shift.sites.stages import TaskLogits, home_name

METHODS = (
    "TS",  # the baseline of every change
    "TS + TTA",
    "plain re-estimation",
    "TS on the site's labels",
    "feature matching",
    "feature matching, one pass",
)
CORRUPTED = "corrupted"


class Calibrated(NamedTuple):
    """One seed's results at one site."""

    task: Task
    site: Site
    logits: np.ndarray  # [methods, N, C]
    labels: np.ndarray
    groups: np.ndarray
    fired: bool


def _remedies(validation: Arrays) -> Callable[[Arrays], np.ndarray]:
    scaling = cj.calibrators.fit_temperature(validation["logits"], validation["labels"])

    def in_order_of_methods(site: Arrays) -> np.ndarray:
        plain = site["views"][0]
        # A temperature on its bound is a remedy's result here and no mistake.
        with warnings.catch_warnings(action="ignore", category=cj.CalibrationWarning):
            with_labels = cj.calibrators.fit_temperature(plain, site["labels"])(plain)
        without_labels = [scaling(plain), scaling(cj.ensembles.logit_pool(site["views"]))]
        matched = [scaling(site["matched"]), scaling(site["one_pass"])]
        return np.stack([*without_labels, scaling(site["reestimated"]), with_labels, *matched])

    return in_order_of_methods


def _calibrated(preset: Preset, found: Sequence[TaskLogits]) -> Iterator[Calibrated]:
    for task, (validation, sites) in zip(preset.tasks, found, strict=True):
        remedies = _remedies(validation)
        for site, arrays in sites.items():
            yield Calibrated(task, site, remedies(arrays), arrays["labels"], arrays["groups"], bool(arrays["fired"]))


def _about(task: Task, name: str, shares: str) -> Row:
    return {"dataset": home_name(task), "network": task.network.architecture, "set": name, "shares": shares}


def by_site(run: Run, preset: Preset, found: Sequence[TaskLogits]) -> Tables:
    rows = [
        _about(each.task, each.site.name, each.site.shares)
        | {"severity": each.site.severity, "draw": each.site.draw, "method": method, "test_fired": int(each.fired)}
        | {name: float(getattr(cj.metrics, name)(logits, each.labels)) for name in ("nll", "auroc", "accuracy")}
        for each in _calibrated(preset, found)
        for method, logits in zip(METHODS, each.logits, strict=True)
    ]
    return {"sites": rows}


def summary(preset: Preset, by_seed: Sequence[Sequence[TaskLogits]]) -> Tables:
    """Means over the seeds and over the corruptions, with 95% intervals for the change from TS."""
    alike = defaultdict(list)
    for found in by_seed:
        for each in _calibrated(preset, found):
            is_corrupted = not isinstance(each.task.data, Hospital) and each.site.name != CLEAN
            alike[each.task, CORRUPTED if is_corrupted else each.site.name, each.site.shares].append(each)
    return {"summary": [_about(*key) | row for key, parts in alike.items() for row in _changes(parts, preset)]}


def _changes(parts: Sequence[Calibrated], preset: Preset) -> Iterator[Row]:
    """A lesion, or a CIFAR image, is resampled as one wherever it occurs. The networks are not resampled."""
    logits = np.concatenate([part.logits for part in parts], axis=1)
    labels, groups = (np.concatenate(x) for x in zip(*((part.labels, part.groups) for part in parts), strict=True))
    ends = np.cumsum([len(part.labels) for part in parts]).tolist()
    spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    def mean_over_parts(metric: Callable, logits: Any, labels: Any, weights: Any) -> jax.Array:
        """[methods]."""
        each = jax.vmap(lambda z, y, w: metric(z, y, weights=w), (0, None, None))
        return jnp.mean(jnp.stack([each(logits[:, span], labels[span], weights[span]) for span in spans]), axis=0)

    def changes(logits: Any, labels: Any, *, weights: Any) -> dict[str, jax.Array]:
        nll = mean_over_parts(cj.metrics.nll, logits, labels, weights)
        found = {"nll_change_percent": 100 * (nll / nll[0] - 1)}
        if logits.shape[-1] == 2:
            auroc = mean_over_parts(cj.metrics.auroc, logits, labels, weights)
            found["auroc_change"] = auroc - auroc[0]
        return found

    interval = cj.uncertainty.bootstrap(changes, logits, labels, groups=groups, num_resamples=preset.resamples)
    scores = {
        name: np.array([[getattr(cj.metrics, name)(z, part.labels) for z in part.logits] for part in parts])
        for name in ("nll", "auroc", "accuracy")
    }
    worst = 100 * (scores["nll"] / scores["nll"][:, :1] - 1).max(axis=0)
    for index, method in enumerate(METHODS):
        row = {"method": method, "sites": len(parts), "test_fired": sum(part.fired for part in parts)}
        row |= {name: values[:, index].mean() for name, values in scores.items()}
        for name in interval.estimate:
            row |= {f"{name}{end}": x[name][index] for end, x in zip(("", "_low", "_high"), interval, strict=True)}
        yield row | {"worst_nll_change_percent": worst[index]}
