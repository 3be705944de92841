"""The training loop: groups of members through epochs, with checkpoints and a check on the loss."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from calib_jax._core.atomic import PathLike
from calib_jax._core.backend import keeps_on_device, on_accelerator, runs_on_cpu
from calib_jax._core.batches import one_behind, read_ahead
from calib_jax._core.identity import digest, hidden_digest
from calib_jax._core.images import Images
from calib_jax._core.mesh import MEMBERS, Strategy, count_at_once, place, resolve_mesh, round_up, to_host
from calib_jax._core.progress import progress_bar
from calib_jax._core.sharding import is_on_one_device
from calib_jax.training._checkpoints import Checkpoints
from calib_jax.training._member import Data, Group, Loss, Member, State, stack
from calib_jax.training._networks import Network, fields
from calib_jax.training._recipe import Recipe

_CHECKPOINTS_A_RUN = 10
_IMAGES_FOR_STATISTICS = 2000
_STEPS_A_DISPATCH = 100  # on an accelerator, rounded up to whole epochs
# This runs once a member, and optimising the random initialisers takes ten times as long as the rest.
_start = jax.jit(Member.start, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})


def train(
    key: jax.Array,
    network: Network,
    images: Images,
    labels: np.ndarray,
    recipe: Recipe,
    loss: Loss,
    *,
    num_members: int = 1,
    initial: Any = None,
    checkpoint_dir: PathLike | None = None,
    strategy: Strategy | None = None,
    members_at_once: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Any:
    """The stacked variables of members trained to minimise `loss`."""
    mesh = resolve_mesh(mesh)
    images, on_device = _placed(images, labels, mesh)
    recipe = dataclasses.replace(recipe, batch_size=min(recipe.batch_size, len(labels)))
    full_batches, left_over = divmod(len(labels), recipe.batch_size)
    steps_an_epoch = full_batches + (recipe.keep_last_batch and left_over > 1)
    closures = hidden_digest((network.settings()[0], recipe))
    member = Member(network, recipe, loss, recipe.epochs * steps_an_epoch, closures)
    lanes = 1 if mesh is None else mesh.shape[MEMBERS]
    at_once = count_at_once(strategy, members_at_once, num_members, on_cpu=runs_on_cpu(mesh))
    group = Group(member, round_up(min(at_once, num_members), lanes), mesh)
    checkpoints = None
    if checkpoint_dir is not None:
        checkpoints = Checkpoints(checkpoint_dir, *_settings(key, member, images, labels, initial))
    epochs_done = [checkpoints.epochs_done(i) if checkpoints else 0 for i in range(num_members)]
    if checkpoints and min(epochs_done) < recipe.epochs:
        checkpoints.check_writable()
    example = images[np.arange(1)]

    def load(index: int) -> State:
        arguments = (member, jax.random.fold_in(key, index), example, initial)
        if checkpoints and epochs_done[index]:
            return checkpoints.restore(index, _start.eval_shape(*arguments))
        return to_host(_start(*arguments))

    trained: dict[int, Any] = {}
    remaining = sum(recipe.epochs - done for done in epochs_done) * steps_an_epoch
    with progress_bar("Training", remaining, progress) as bar:
        for indices in _equally_advanced(epochs_done, group.size):
            states = [load(index) for index in indices]
            if epochs_done[indices[0]] < recipe.epochs:
                run = _Run(group, indices, images, labels, on_device, checkpoints, bar)
                states = run(states, epochs_done[indices[0]])
            trained |= {index: state["variables"] for index, state in zip(indices, states, strict=True)}
    return jax.device_put(stack([trained[index] for index in range(num_members)]))


def _placed(images: Images, labels: np.ndarray, mesh: Mesh | None) -> tuple[Images, Data | None]:
    """Images that can be indexed, and all data on each device if they are to stay there. A stream stays a stream."""
    if mesh is None and isinstance(images, jax.Array) and on_accelerator(images) and is_on_one_device(images):
        return images, (images, jax.device_put(labels))
    images = np.asarray(images) if isinstance(images, jax.Array) else images
    stays = isinstance(images, np.ndarray) and keeps_on_device(images.nbytes, mesh)
    return images, place((images, labels), mesh) if stays else None


def _settings(
    key: jax.Array, member: Member, images: Images, labels: np.ndarray, initial: Any
) -> tuple[dict[str, Any], set[str]]:
    """What the result depends on, and which of that is at its default."""
    (model, model_defaults), (recipe, recipe_defaults) = member.network.settings(), fields("recipe", member.recipe)
    settings = {"key": digest(jax.random.key_data(key))} | model | recipe
    sample = images[np.linspace(0, len(labels) - 1, 64).astype(int)]
    settings |= {"data set": digest((sample, labels)), "set of initial weights": digest(initial)}
    return settings, model_defaults | recipe_defaults


def _equally_advanced(epochs_done: list[int], size: int) -> Iterator[list[int]]:
    by_progress = sorted(range(len(epochs_done)), key=lambda index: -epochs_done[index])
    for _, peers in itertools.groupby(by_progress, epochs_done.__getitem__):
        while indices := list(itertools.islice(peers, size)):
            yield indices


@dataclasses.dataclass
class _Run:
    """One group's way from some epoch to the end."""

    group: Group
    indices: list[int]
    images: Images
    labels: np.ndarray
    on_device: Data | None
    checkpoints: Checkpoints | None
    bar: Any

    def __call__(self, states: list[State], first_epoch: int) -> list[State]:
        epochs = self.group.member.recipe.epochs
        states = states + states[-1:] * (self.group.size - len(states))  # spare places repeat a member
        seeds = [state["key"].tolist() for state in states]
        state = self.group.join(states)
        advance = self._step_by_step if self.on_device is None else self._many_steps_at_once
        between_checkpoints = -(-epochs // _CHECKPOINTS_A_RUN) if self.checkpoints else epochs
        stops = [stop for stop in range(0, epochs, between_checkpoints) if stop > first_epoch]
        for start, stop in itertools.pairwise([first_epoch, *stops, epochs]):
            state = advance(state, seeds, range(start, stop))
            if stop < epochs:
                self._keep(self.group.split(state), stop)
        return self._keep(self._with_clean_statistics(state, seeds), epochs)

    @property
    def _steps_an_epoch(self) -> int:
        return self.group.member.steps // self.group.member.recipe.epochs

    def _order(self, seed: list[int], epoch: int) -> np.ndarray:
        return np.random.default_rng([*seed, epoch]).permutation(len(self.labels))

    def _batches(self, seeds: list[list[int]], epoch: int, steps: int) -> Iterator[tuple[Any, Any]]:
        size, orders = self.group.member.recipe.batch_size, [self._order(seed, epoch) for seed in seeds]
        batches = ([order[start : start + size] for order in orders] for start in range(0, steps * size, size))
        if self.on_device is not None:
            return (self.group.take(self.on_device, self.group.join(rows)) for rows in batches)
        return read_ahead(lambda rows: self.group.join([(self.images[r], self.labels[r]) for r in rows]), batches)

    def _step_by_step(self, state: State, seeds: list[list[int]], epochs: range) -> State:
        def dispatched(steps: int) -> Iterator[tuple[jax.Array, int]]:
            nonlocal state
            for epoch in epochs:
                for number, batch in enumerate(self._batches(seeds, epoch, steps), epoch * steps):
                    state, loss = self.group.step(state, *batch, number)
                    yield loss, epoch

        for loss, epoch in one_behind(dispatched(self._steps_an_epoch)):
            self._check(loss, epoch)
            self.bar.update(len(self.indices))
        return state

    def _many_steps_at_once(self, state: State, seeds: list[list[int]], epochs: range) -> State:
        def dispatched(room: int) -> Iterator[tuple[jax.Array, range]]:
            nonlocal state
            for first in epochs[::room]:
                part = range(first, min(first + room, epochs.stop))
                orders = np.zeros((len(seeds), room, len(self.labels)), np.int32)
                orders[:, : len(part)] = [[self._order(seed, epoch) for epoch in part] for seed in seeds]
                state, losses = self.group.epochs(state, self.on_device, self.group.join([*orders]), first, len(part))
                yield losses, part

        for losses, part in one_behind(dispatched(-(-_STEPS_A_DISPATCH // self._steps_an_epoch))):
            for epoch, loss in zip(part, np.asarray(losses), strict=False):
                self._check(loss, epoch)
            self.bar.update(len(self.indices) * len(part) * self._steps_an_epoch)
        return state

    def _check(self, loss: Any, epoch: int) -> None:
        finite = np.isfinite(np.atleast_1d(loss))
        if not finite.all():
            raise FloatingPointError(
                f"Member {self.indices[finite.argmin()]} diverged in epoch {epoch + 1}: its loss or weights turned "
                "NaN or infinite. Lower the learning rate, and check what the augmentation and the loss return."
            )

    def _keep(self, states: list[State], epochs_done: int) -> list[State]:
        states = states[: len(self.indices)]
        self._check([sum(np.abs(x).max() for x in jax.tree.leaves(s["variables"])) for s in states], epochs_done - 1)
        if self.checkpoints:
            for index, state in zip(self.indices, states, strict=True):
                self.checkpoints.save(index, epochs_done, state)
        return states

    def _with_clean_statistics(self, state: State, seeds: list[list[int]]) -> list[State]:
        """Replace BatchNorm's running averages, gathered on mixed images, by means over plain ones."""
        if "batch_stats" not in state["variables"]:
            return self.group.split(state)
        member = self.group.member
        size = member.recipe.batch_size
        steps = min(-(-_IMAGES_FOR_STATISTICS // size), len(self.labels) // size)
        from_zero = []
        for images, _ in self._batches(seeds, member.recipe.epochs, steps):
            from_zero.append(self.group.statistics_from(state, images, 0.0))
        from_one = self.group.split(self.group.statistics_from(state, images, 1.0))
        from_zero, states = list(map(self.group.split, from_zero)), self.group.split(state)
        for lane, result in enumerate(states):
            old = flatten_dict(result["variables"]["batch_stats"], sep="/")
            zero = flatten_dict(stack([batch[lane] for batch in from_zero]), sep="/")
            for path, one in flatten_dict(from_one[lane], sep="/").items():
                if not member.is_frozen(path):
                    momentum = np.median(one - zero[path][-1])
                    old[path] = zero[path].mean(axis=0) / (1 - momentum)
            result["variables"]["batch_stats"] = unflatten_dict(old, sep="/")
        return states
