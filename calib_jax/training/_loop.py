"""The training loop: groups of members through epochs, with checkpoints and a check on the loss."""

import dataclasses
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from calib_jax._core.atomic import PathLike
from calib_jax._core.backend import fits_on_device, on_accelerator, runs_on_cpu
from calib_jax._core.batches import one_behind, read_ahead
from calib_jax._core.calling import has_four_axes
from calib_jax._core.identity import digest, hidden_digest
from calib_jax._core.progress import progress_bar
from calib_jax._core.rows import take
from calib_jax._core.sharding import (
    MEMBERS,
    Strategy,
    count_at_once,
    is_on_one_device,
    place,
    resolve_mesh,
    round_up,
    to_host,
)
from calib_jax.training._checkpoints import Checkpoints
from calib_jax.training._member import Data, Group, Loss, Member, State, batch_of, stack
from calib_jax.training._networks import Network, fields
from calib_jax.training._recipe import Recipe

OnEpoch = Callable[[int, int, Any], object]
_ROWS_FOR_STATISTICS = 2000
_STEPS_A_DISPATCH, _STEPS_A_DISPATCH_ON_CPU = 100, 10  # with the data on the device; rounded up to whole epochs
# This runs once a member, and optimising the random initialisers takes ten times as long as the rest.
_start = jax.jit(Member.start, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})


def train(
    key: jax.Array,
    network: Network,
    rows: Any,
    labels: np.ndarray,
    recipe: Recipe,
    loss: Loss,
    *,
    num_members: int = 1,
    initial: Any = None,
    checkpoint_dir: PathLike | None = None,
    checkpoint_seconds: float = 300.0,
    on_epoch: OnEpoch | None = None,
    strategy: Strategy | None = None,
    members_at_once: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Any:
    """The stacked variables of members trained to minimise `loss`, or of their snapshots or draws."""
    mesh = resolve_mesh(mesh)
    recipe = dataclasses.replace(recipe, batch_size=min(recipe.batch_size, len(labels)))
    full_batches, left_over = divmod(len(labels), recipe.batch_size)
    steps_an_epoch = full_batches + (recipe.keep_last_batch and left_over > 1)
    closures = hidden_digest((network.settings()[0], recipe))
    member = Member(network, recipe, loss, recipe.epochs * steps_an_epoch, closures)
    lanes = 1 if mesh is None else mesh.shape[MEMBERS]
    at_once = count_at_once(strategy, members_at_once, num_members, on_cpu=runs_on_cpu(mesh))
    group = Group(member, round_up(min(at_once, num_members), lanes), mesh)
    # A CPU maps a program's scratch memory anew in each call, which slows quick_cnn. Other networks may hold
    # convolutions whose gradients are ten times slower in a loop, or have epochs too long to wait for.
    rows, on_device = _placed(rows, labels, mesh, even_on_cpu=recipe.optimizer == "quick" and group.lone)

    def checkpoints_in(folder: PathLike) -> Checkpoints:
        return Checkpoints(folder, *_settings(key, member, rows, labels, initial))

    checkpoints = None if checkpoint_dir is None else checkpoints_in(checkpoint_dir)
    epochs_done = [checkpoints.epochs_done(i) if checkpoints else 0 for i in range(num_members)]
    if checkpoints and min(epochs_done) < recipe.epochs:
        checkpoints.check_writable()
    example = take(rows, np.arange(1))

    def load(index: int) -> State:
        arguments = (member, jax.random.fold_in(key, index), example, initial)
        if not (checkpoints and epochs_done[index]):
            return to_host(_start(*arguments))
        shapes, count = _start.eval_shape(*arguments), _num_samples(recipe, epochs_done[index])
        return checkpoints.restore(index, shapes | ({"samples": [shapes["variables"]] * count} if count else {}))

    trained: dict[int, list[Any]] = {}
    keeper = _Keeper(checkpoints, checkpoints_in, checkpoint_seconds, on_epoch, network)
    remaining = sum(recipe.epochs - done for done in epochs_done) * steps_an_epoch
    with progress_bar("Training", remaining, progress) as bar:
        for indices in _equally_advanced(epochs_done, group.size):
            states = [load(index) for index in indices]
            if epochs_done[indices[0]] < recipe.epochs:
                states = _Run(group, indices, (rows, labels), on_device, keeper, bar)(states, epochs_done[indices[0]])
            trained |= {i: x.get("samples", [x["variables"]]) for i, x in zip(indices, states, strict=True)}
    return jax.device_put(stack([variables for index in range(num_members) for variables in trained[index]]))


def _num_samples(recipe: Recipe, epochs_done: int) -> int:
    """How many snapshots or draws a member has given by then. Its state holds them as "samples"."""
    if recipe.snapshots > 1:
        return epochs_done * recipe.snapshots // recipe.epochs
    return recipe.swag_draws if epochs_done == recipe.epochs else 0


def _placed(rows: Any, labels: np.ndarray, mesh: Mesh | None, even_on_cpu: bool) -> tuple[Any, Data | None]:
    """Rows that can be indexed, and all data on each device if they are to stay there. A stream stays a stream."""
    if mesh is None and all(on_accelerator(x) and is_on_one_device(x) for x in jax.tree.leaves(rows)):
        return rows, (rows, jax.device_put(labels))
    rows = jax.tree.map(lambda x: to_host(x) if isinstance(x, jax.Array) else x, rows)
    parts = jax.tree.leaves(rows)
    stays = (even_on_cpu or not runs_on_cpu(mesh)) and all(isinstance(x, np.ndarray) for x in parts)
    stays = stays and fits_on_device(sum(x.nbytes for x in parts))
    return rows, place((rows, labels), mesh) if stays else None


def _settings(
    key: jax.Array, member: Member, rows: Any, labels: np.ndarray, initial: Any
) -> tuple[dict[str, Any], set[str]]:
    """What the result depends on, and which of that is at its default."""
    (model, model_defaults), (recipe, recipe_defaults) = member.network.settings(), fields("recipe", member.recipe)
    settings = {"key": digest(jax.random.key_data(key))} | model | recipe
    some = np.linspace(0, len(labels) - 1, 64).astype(int)
    sample = jax.tree.map(lambda x: x[some] if has_four_axes(x) else x, rows)  # images may be too many to read
    settings |= {"data set": digest((sample, labels)), "set of initial weights": digest(initial)}
    return settings, model_defaults | recipe_defaults


def _equally_advanced(epochs_done: list[int], size: int) -> Iterator[list[int]]:
    by_progress = sorted(range(len(epochs_done)), key=lambda index: -epochs_done[index])
    for _, peers in itertools.groupby(by_progress, epochs_done.__getitem__):
        while indices := list(itertools.islice(peers, size)):
            yield indices


@dataclasses.dataclass
class _Keeper:
    """Saves the members when it is time, and shows them to `on_epoch`."""

    checkpoints: Checkpoints | None
    checkpoints_in: Callable[[PathLike], Checkpoints]
    seconds: float
    on_epoch: OnEpoch | None
    network: Network
    saved_at: float = dataclasses.field(default_factory=time.monotonic)
    unsaved: dict[int, tuple[int, State]] = dataclasses.field(default_factory=dict)  # with the epochs done

    def is_due(self) -> bool:
        if self.checkpoints is None:
            return False
        is_due = time.monotonic() - self.saved_at >= self.seconds
        # Processes save together, so one clock decides.
        return bool(multihost_utils.broadcast_one_to_all(is_due)) if jax.process_count() > 1 else is_due

    def keep(self, states: dict[int, State], epochs_done: int, is_last: bool) -> None:
        if self.checkpoints or self.on_epoch:
            self.unsaved |= {index: (epochs_done, state) for index, state in states.items()}
        if self.checkpoints and (is_last or self.is_due()):
            self._save(self.checkpoints)
        if self.on_epoch is None:
            return
        try:
            for index, state in states.items():
                self.on_epoch(index, epochs_done - 1, self.network.result(jax.device_put(state["variables"])))
        except BaseException as error:
            if jax.process_count() == 1:  # otherwise the others would never join in
                checkpoints = self.checkpoints or self.checkpoints_in(tempfile.mkdtemp(prefix="calib_jax-"))
                self._save(checkpoints)
                error.add_note(f"The work so far is saved. To go on, pass checkpoint_dir={str(checkpoints.folder)!r}.")
            raise

    def _save(self, checkpoints: Checkpoints) -> None:
        for index, (epochs_done, state) in self.unsaved.items():
            checkpoints.save(index, epochs_done, state)
        self.unsaved, self.saved_at = {}, time.monotonic()


@dataclasses.dataclass
class _Run:
    """One group's way from some epoch to the end."""

    group: Group
    indices: list[int]
    data: Data
    on_device: Data | None
    keeper: _Keeper
    bar: Any
    seeds: list[list[int]] = dataclasses.field(init=False)  # of each member's order of the rows

    def __call__(self, states: list[State], done: int) -> list[State]:
        member, recipe = self.group.member, self.group.member.recipe
        states = states + states[-1:] * (self.group.size - len(states))  # spare places repeat a member
        self.seeds, samples = [state["key"].tolist() for state in states], [x.get("samples", []) for x in states]
        state = self.group.join([{name: x for name, x in state.items() if name != "samples"} for state in states])
        advance = self._step_by_step if self.on_device is None else self._many_steps_at_once
        cycle = recipe.epochs // recipe.snapshots
        while done < recipe.epochs:
            state, done = advance(state, range(done, done + 1 if self.keeper.on_epoch else round_up(done + 1, cycle)))
            states = self.group.split(state)
            self._check([_largest(x["variables"]) for x in states], done - 1)
            if done % cycle == 0:
                clean = self._with_clean_statistics(states, [x["variables"] for x in states])
                if done == recipe.epochs:
                    states = [x | {"variables": variables} for x, variables in zip(states, clean, strict=True)]
                new = [clean] if recipe.snapshots > 1 else []
                if recipe.swag_draws:
                    draws = zip(*map(member.swag_draws, states), strict=True)
                    new = [self._with_clean_statistics(states, list(draw)) for draw in draws]
                samples = [[*old, *(sample[lane] for sample in new)] for lane, old in enumerate(samples)]
            states = [x | {"samples": own} if own else x for x, own in zip(states, samples, strict=True)]
            self.keeper.keep(dict(zip(self.indices, states, strict=False)), done, done == recipe.epochs)
        return states[: len(self.indices)]

    @property
    def _steps_an_epoch(self) -> int:
        return self.group.member.steps // self.group.member.recipe.epochs

    def _order(self, seed: list[int], epoch: int) -> np.ndarray:
        count, recipe = len(self.data[1]), self.group.member.recipe
        order = np.random.default_rng([*seed, epoch]).permutation(count)
        if not recipe.alternate_flips or epoch == recipe.epochs:  # that one gives BatchNorm's statistics
            return order
        starts = np.random.default_rng([*seed, 0, 1]).integers(2, size=count)
        return order + count * ((starts[order] + epoch) % 2)

    def _batches(self, epoch: int, steps: int) -> Iterator[Data]:
        recipe = self.group.member.recipe
        size, orders = recipe.batch_size, [self._order(seed, epoch) for seed in self.seeds]
        batches = ([order[start : start + size] for order in orders] for start in range(0, steps * size, size))
        if self.on_device is not None:
            return (self.group.take(self.on_device, self.group.join(rows)) for rows in batches)
        return read_ahead(
            lambda rows: self.group.join([batch_of(self.data, x, recipe, np.where) for x in rows]), batches
        )

    def _step_by_step(self, state: State, epochs: range) -> tuple[State, int]:
        """Through `epochs`, or until a checkpoint is due. Gives the state, and the number of epochs done."""

        def dispatched(steps: int) -> Iterator[tuple[jax.Array, int]]:
            nonlocal state
            for epoch in epochs:
                for number, batch in enumerate(self._batches(epoch, steps), epoch * steps):
                    state, loss = self.group.step(state, *batch, number)
                    yield loss, epoch
                if self.keeper.is_due():
                    return

        for loss, epoch in one_behind(dispatched(self._steps_an_epoch)):
            self._check(loss, epoch)
            self.bar.update(len(self.indices))
        return state, epoch + 1

    def _many_steps_at_once(self, state: State, epochs: range) -> tuple[State, int]:
        def dispatched(room: int) -> Iterator[tuple[jax.Array, range]]:
            nonlocal state
            for first in epochs[::room]:
                part = range(first, min(first + room, epochs.stop))
                orders = np.zeros((len(self.seeds), room, len(self.data[1])), np.int32)
                orders[:, : len(part)] = [[self._order(seed, epoch) for epoch in part] for seed in self.seeds]
                state, losses = self.group.epochs(state, self.on_device, self.group.join([*orders]), first, len(part))
                yield losses, part
                if self.keeper.is_due():
                    return

        steps = _STEPS_A_DISPATCH_ON_CPU if runs_on_cpu(self.on_device) else _STEPS_A_DISPATCH
        for losses, part in one_behind(dispatched(-(-steps // self._steps_an_epoch))):
            for epoch, loss in zip(part, np.asarray(losses), strict=False):
                self._check(loss, epoch)
            self.bar.update(len(self.indices) * len(part) * self._steps_an_epoch)
        return state, part.stop

    def _check(self, loss: Any, epoch: int) -> None:
        finite = np.isfinite(np.atleast_1d(loss))
        if not finite.all():
            raise FloatingPointError(
                f"Member {self.indices[finite.argmin()]} diverged in epoch {epoch + 1}: its loss or weights turned "
                "NaN or infinite. Lower the learning rate, check that the rows hold no NaN and no id beyond an "
                "embedding, and check what the augmentation and the loss return."
            )

    def _with_clean_statistics(self, states: list[State], variables: list[Any]) -> list[Any]:
        """Replace BatchNorm's running averages, gathered on mixed rows and earlier weights, by means over plain rows.

        A layer's new value is m * old + (1 - m) * batch, so passes from 0 and from 1 reveal its momentum m.
        """
        old = [flatten_dict(x.get("batch_stats", {})) for x in variables]
        paths = [path for path in old[0] if path[-1] in ("mean", "var")]
        if not paths:
            return variables
        recipe = self.group.member.recipe
        steps = min(-(-_ROWS_FOR_STATISTICS // recipe.batch_size), len(self.data[1]) // recipe.batch_size)

        def replaced(lane: int, statistics: dict) -> Any:
            return variables[lane] | {"batch_stats": unflatten_dict(old[lane] | statistics)}

        def passes(reset: dict, count: int) -> list[dict]:
            """For each member, its statistics after each of `count` batches, stacked."""
            state = self.group.join([{"key": x["key"], "variables": replaced(i, reset)} for i, x in enumerate(states)])
            after = [self.group.statistics_after(state, rows) for rows, _ in self._batches(recipe.epochs, count)]
            return [flatten_dict(stack(list(own))) for own in zip(*map(self.group.split, after), strict=True)]

        # Those of a frozen layer stay, and so do constants. A nudge also moves those that have settled.
        nudged = {path: old[0][path] + 1 for path in paths}
        moved = passes(nudged, 1)[0]
        paths = [path for path in paths if (moved[path][0] != nudged[path]).any()]
        from_zero = passes({path: np.zeros_like(old[0][path]) for path in paths}, steps)
        from_one = passes({path: np.ones_like(old[0][path]) for path in paths}, 1)
        clean = [
            replaced(lane, {p: zero[p].mean(axis=0) / (1 - np.median(one[p][0] - zero[p][0])) for p in paths})
            for lane, (zero, one) in enumerate(zip(from_zero, from_one, strict=True))
        ]
        self._check(list(map(_largest, clean)), recipe.epochs - 1)
        return clean


def _largest(variables: Any) -> float:
    """Not finite if a weight or a statistic is not. Other state may hold anything."""
    arrays = jax.tree.leaves([variables["params"], variables.get("batch_stats")])
    return sum(float(np.abs(x).max(initial=0)) for x in arrays)
