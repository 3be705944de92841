"""The one table of metrics that are single numbers, which reports, the studies and the tests read."""

import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType

from calib_jax._core.types import Array
from calib_jax.metrics import _binned, _ranking, _scoring, _smooth


@dataclasses.dataclass(frozen=True)
class Metric:
    """A row of `METRICS`: the `.function`, a `.label` for tables, and whether it is `.binned` by `num_bins`."""

    function: Callable[..., Array]
    label: str
    binned: bool = False


METRICS: Mapping[str, Metric] = MappingProxyType(
    {
        metric.function.__name__: metric
        for metric in (
            Metric(_scoring.accuracy, "Accuracy"),
            Metric(_scoring.balanced_accuracy, "Balanced accuracy"),
            Metric(_ranking.auroc, "AUROC"),
            Metric(_binned.ece, "ECE", binned=True),
            Metric(_scoring.signed_ece, "Signed ECE"),
            Metric(_scoring.nll, "NLL"),
            Metric(_scoring.brier, "Brier"),
            Metric(_scoring.entropy, "Entropy"),
            Metric(_scoring.deviation_from_calibration, "Deviation from calibration"),
            Metric(_binned.mce, "MCE", binned=True),
            Metric(_binned.classwise_ece, "Classwise ECE", binned=True),
            Metric(_binned.equal_mass_ece, "Equal-mass ECE", binned=True),
            Metric(_binned.debiased_ece, "Debiased ECE", binned=True),
            Metric(_ranking.aurc, "AURC"),
            Metric(_ranking.failure_auroc, "Failure AUROC"),
            Metric(_smooth.smooth_ece, "Smooth ECE"),
        )
    }
)
"""Every metric that gives one number, by name, as `compare` takes them."""
