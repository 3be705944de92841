"""A network with its recipe, trained into a run's checkpoints and turned into a predictor."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn

import calib_jax as cj
from experiments.common.cache import Run


@dataclasses.dataclass(frozen=True)
class Network:
    architecture: str
    recipe: cj.training.Recipe
    members: int = 1
    pretrained: bool = False
    resize: int | None = None
    members_at_once: int | None = None

    def model(self, num_classes: int) -> nn.Module:
        return cj.models.create(self.architecture, num_classes, resize=self.resize)


def trained_predictor(run: Run, name: str, source: Any, network: Network, dataset: cj.data.ImageSet) -> Callable:
    """Train or resume `network`, and return `predict(images) -> [K, N, C]`. `source` identifies `dataset`."""
    print(f"{name}: {network.members} x {network.architecture}", flush=True)
    model, mesh = network.model(len(dataset.class_names)), cj.parallel.make_mesh(network.members)
    # A member does not depend on the others, so a larger ensemble reuses a smaller one's checkpoints.
    one_member = dataclasses.replace(network, members=1, members_at_once=None)
    variables = cj.training.train_ensemble(
        run.key(name),
        model,
        dataset.images,
        dataset.labels,
        network.recipe,
        num_members=network.members,
        initial=cj.models.load_pretrained(model) if network.pretrained else None,
        checkpoint_dir=run.path("checkpoints", name, [source, one_member]),
        members_at_once=network.members_at_once,
        mesh=mesh,
    )
    return cj.parallel.ensemble_predictor(model.apply, variables, mesh=mesh)


def view_logits(run: Run, predict: Callable, images: Any, views: int = 0, purpose: str = "", **options: Any) -> Any:
    """[1 + views, K, N, C], on every device."""
    mesh = cj.parallel.make_mesh()
    return cj.tta.view_logits(
        run.key("views", purpose), predict, images, num_augmentations=views, batch_size=100, mesh=mesh, **options
    )
