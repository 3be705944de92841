"""How much the full run does, and the reduced one that suits a CPU."""

from dataclasses import dataclass, replace

from calib_jax.training import quick_recipe
from experiments.accelerator.enrolled import ENTRIES, Entry
from experiments.accelerator.speed import Case
from experiments.common.networks import Network
from experiments.ensembles.presets import PRESETS, Preset, mixup_alone


@dataclass(frozen=True)
class Size:
    rows: int  # of logits
    classes: int
    methods: tuple[str, ...]
    networks: tuple[Case, ...]  # each architecture's first is its baseline, and the very first also meets PyTorch
    entries: tuple[Entry, ...]
    mixup: Preset
    quick: Network
    quick_images: int | None = None


_SMALL = Case("rahaman_cnn", side=32, batch_size=500, steps=100, members=4)
_LARGE = Case("resnet34", side=224, batch_size=32, steps=40, members=2)
FULL = Size(
    rows=10_000,
    classes=100,
    methods=("temperature", "isotonic", "bayesian"),
    networks=(
        _SMALL,
        replace(_SMALL, strategy="vmap"),
        replace(_SMALL, dtype="bfloat16"),
        _LARGE,
        replace(_LARGE, strategy="vmap"),
    ),
    entries=tuple(ENTRIES),
    mixup=PRESETS["paper-mixup"],
    quick=Network("quick_cnn", quick_recipe(12, batch_size=2000), width=(64, 256, 256), dtype="bfloat16"),
)

_TINY = replace(_SMALL, batch_size=2, steps=4, members=2)
_FEW_ENTRIES = ("fit_temperature", "reliability", "mean_pool", "certify", "conformal")
REDUCED = Size(
    rows=120,
    classes=4,
    methods=("temperature",),
    networks=(_TINY, replace(_TINY, strategy="vmap")),
    entries=tuple(entry for entry in ENTRIES if entry.name in _FEW_ENTRIES),
    mixup=mixup_alone(PRESETS["smoke"]),
    quick=Network("quick_cnn", quick_recipe(1, batch_size=20), width=(8, 8, 8), dtype="bfloat16"),
    quick_images=40,
)
