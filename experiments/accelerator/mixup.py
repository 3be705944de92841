"""The ensemble study's CIFAR-10 task with and without mixup, which settles whether mixup helps once calibrated."""

from collections.abc import Iterator

from experiments.common.cache import Run
from experiments.common.results import Row
from experiments.ensembles import analysis, stages, tables
from experiments.ensembles.presets import Preset


def with_and_without_mixup(run: Run, preset: Preset) -> Iterator[Row]:
    """The study's Table 2, then the ratios of its Figure 6. A run that was cut short resumes from its checkpoints."""
    (arms,) = analysis.arms_by_dataset(run, preset, stages.logits(run, preset)).values()
    yield from tables.ablation(*arms)
    ratios = next(row for row in tables.mixup_ratios(arms.by_mixup) if row["mixup"] == "1")
    del ratios["mixup"], ratios["members"]
    yield {"setup": "ratio of mixup to none, both pool-then-calibrate"} | ratios
