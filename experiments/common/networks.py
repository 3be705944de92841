"""A network with its recipe, trained into a run's checkpoints and turned into a predictor."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn

import calib_jax as cj
from experiments import catalogue
from experiments.common import sources
from experiments.common.cache import Run

_OPTIONS = ("resize", "dtype", "torchvision_init", "width", "dropout")  # of `models.create`


@dataclasses.dataclass(frozen=True)
class Network:
    architecture: str
    recipe: cj.training.Recipe
    members: int = 1
    pretrained: bool = False
    resize: int | None = None
    members_at_once: int | None = None
    weights: str | None = None  # a hub repository or a file, in place of the architecture's default
    dtype: Literal["float32", "bfloat16"] = "float32"
    torchvision_init: bool = False  # for a ResNet, the first weights that torchvision gives it
    width: tuple[int, int, int] = (32, 96, 96)  # of quick_cnn
    dropout: float = 0.0  # of quick_cnn
    batch_ensemble: int = 0  # members within the one network

    def __post_init__(self) -> None:
        if self.architecture in cj.models.NAMES:
            self.model(2)  # which refuses the options of another architecture
            return
        catalogue.networks.check(self.architecture)
        for name in ("pretrained", "batch_ensemble", *_OPTIONS):
            if getattr(self, name) != getattr(Network, name):
                raise ValueError(f"{name} does not reach {self.architecture}, which is your own.")

    def model(self, num_classes: int) -> Any:
        """As `train_ensemble` takes it: a Linen module, or for NNX a function of `nnx.Rngs`."""
        if self.architecture in cj.models.NAMES:
            model = cj.models.create(self.architecture, num_classes, **{name: getattr(self, name) for name in _OPTIONS})
            return cj.posterior.BatchEnsemble(model, self.batch_ensemble) if self.batch_ensemble else model
        build = catalogue.networks[self.architecture]
        if _takes_rngs(build):
            return lambda rngs: build(num_classes, rngs=rngs)
        return build(num_classes)

    @property
    def identity(self) -> Any:
        """For a cache key. A user's network counts by its source and imports, and a file of weights by its bytes."""
        files = [Path(self.weights)] if self.weights and Path(self.weights).is_file() else []
        if self.architecture in catalogue.networks:
            build, model = catalogue.networks[self.architecture], self.model(2)
            # A partial has no file, and holds settings from whichever file made it.
            is_defined = inspect.isfunction(build) or inspect.isclass(build)
            files += [Path(inspect.getfile(build))] if is_defined else catalogue.extensions
            files += [Path(inspect.getfile(type(model)))] if isinstance(model, nn.Module) else []
        return [self, *sources.digests(files)] if files else self


def _takes_rngs(build: Any) -> bool:
    while isinstance(build, functools.partial):
        build = build.func
    # NNX's metaclass hides the signature of a class.
    return "rngs" in inspect.signature(build.__init__ if inspect.isclass(build) else build).parameters


def trained(
    run: Run, name: str, source: Any, network: Network, dataset: cj.data.ImageSet, lessons: tuple | None = None
) -> tuple[Any, Any]:
    """Train or resume `network`. `source` identifies `dataset`, or the images and soft labels in `lessons` instead.

    It returns a Linen module with its members' stacked variables, or a stacked NNX module with None.
    """
    print(f"{name}: {network.members} x {network.architecture}", flush=True)
    model, mesh = network.model(len(dataset.class_names)), cj.parallel.make_mesh(network.members)
    # A member does not depend on the others, so a larger ensemble reuses a smaller one's checkpoints.
    one_member = dataclasses.replace(network, members=1, members_at_once=None)
    images, labels = lessons or (dataset.images, dataset.labels)
    variables = cj.training.train_ensemble(
        run.key(name),
        model,
        images,
        labels,
        network.recipe,
        num_members=network.members,
        initial=cj.models.load_pretrained(model, network.weights) if network.pretrained else None,
        checkpoint_dir=run.path("checkpoints", name, [source, one_member.identity]),
        members_at_once=network.members_at_once,
        mesh=mesh,
    )
    return (model, variables) if isinstance(model, nn.Module) else (variables, None)


def trained_predictor(run: Run, name: str, source: Any, network: Network, dataset: cj.data.ImageSet) -> Callable:
    """The `trained` network as `predict(images) -> [K, N, C]`."""
    model, variables = trained(run, name, source, network, dataset)
    mesh = cj.parallel.make_mesh(network.members)
    return cj.parallel.ensemble_predictor(model, variables, mesh=mesh, members_at_once=network.members_at_once)


def view_logits(run: Run, predict: Callable, images: Any, purpose: str = "", **options: Any) -> Any:
    """[1 + views, K, N, C], on every device."""
    options = {"num_augmentations": 0, "batch_size": 100, "mesh": cj.parallel.make_mesh(), **options}
    return cj.tta.view_logits(run.key("views", purpose), predict, images, **options)
