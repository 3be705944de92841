"""The names that settings refer to. A file given to `--extend` adds its own, as docs/guides/studies.md shows."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import calib_jax as cj

T = TypeVar("T")


class Catalogue(dict[str, Any]):
    """`reserved` names are built in too, but are found elsewhere."""

    def __init__(self, kind: str, built_in: dict[str, Any] | None = None, reserved: Iterable[str] = ()) -> None:
        super().__init__(built_in or {})
        self.kind, self.reserved = kind, tuple(reserved)

    def add(self, name: str, value: T) -> T:
        if not name.replace("-", "_").isidentifier():  # it becomes part of file names
            raise ValueError(f"A {self.kind}'s name takes letters, digits, - and _, got {name!r}.")
        if name in self or name in self.reserved:
            raise ValueError(f"The {self.kind} {name!r} exists already. Choose another name.")
        self[name] = value
        return value

    def named(self, name: str) -> Callable[[T], T]:
        """`add` as a decorator."""
        return lambda value: self.add(name, value)

    def check(self, *names: str) -> None:
        known = [*self.reserved, *self]
        if unknown := [name for name in names if name not in known]:
            raise ValueError(
                f"There is no {self.kind} {unknown[0]!r}. Choose from {', '.join(known)}, or use --extend."
            )


# load(data_folder, image_size) -> (train, test), two ImageSets
datasets = Catalogue("data set", reserved=("cifar10", "cifar100", "imagenette", "imagewoof", "retinopathy", "skin"))
# build(num_classes) -> a Linen module, or build(num_classes, rngs) -> an NNX module
networks = Catalogue("network", reserved=cj.models.NAMES)
# fit(logits, labels, *, weights) -> a calibrator
calibrators = Catalogue("calibrator", {name: method.fit for name, method in cj.calibrators.METHODS.items()})
# pool(logits [K, ..., C]) -> [..., C]. The trim of "trimmed" depends on K.
pools = Catalogue(
    "pool",
    {"mean": cj.ensembles.mean_pool, "median": cj.ensembles.median_pool, "logit": cj.ensembles.logit_pool},
    reserved=("trimmed",),
)
# metric(logits, labels, *, weights) -> one number, in JAX
metrics = Catalogue("metric", {name: metric.function for name, metric in cj.metrics.METRICS.items()})
# a sequence of augment(key, image), one for each view
views = Catalogue(
    "set of views",
    {name: getattr(cj.augment, name)() for name in ("flips", "shifts", "flips_and_shifts", "symmetries")},
)
# The views of "flips_and_shifts", in an order of which any first few are a good set.
views.add("mirrors_first", tuple(views["flips_and_shifts"][index] for index in (2, 0, 3, 1)))
# the files that --extend has run
extensions: list[Path] = []
