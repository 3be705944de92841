"""Running ensemble members on one device or many."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from calib_jax._core.backend import by_backend, runs_on_cpu, sharing_traces
from calib_jax._core.batches import indexable
from calib_jax._core.calling import as_arrays, as_function, in_evaluation, is_linen, is_nnx, logits_in, scaled
from calib_jax._core.checks import is_concrete
from calib_jax._core.compiling import snapshot
from calib_jax._core.sharding import BATCH, MEMBERS, Strategy, count_at_once, place, resolve_mesh, round_up
from calib_jax._core.tensors import is_from

__all__ = ["ensemble_predictor", "make_mesh"]


def make_mesh(num_members: int = 1, *, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh with the axes "members" and "batch" over `devices`, by default all of every host.

    Members never communicate, so they get as many devices as they can fill; the rest split batches.

    Returns:
        The mesh, for `training.train_ensemble`, `ensemble_predictor` and `tta.view_logits`.
    """
    if num_members < 1:
        raise ValueError(f"num_members must be at least 1, got {num_members}.")
    grid = np.array(jax.devices() if devices is None else devices)
    rows = max(n for n in range(1, min(num_members, grid.size) + 1) if grid.size % n == 0)
    return Mesh(grid.reshape(rows, -1), (MEMBERS, BATCH), axis_types=(AxisType.Auto,) * 2)


def ensemble_predictor(
    apply: Callable[..., Any],
    params: Any = None,
    *,
    strategy: Strategy | None = None,
    mesh: Mesh | None = None,
    members_at_once: int | None = None,
) -> Callable[[Any], jax.Array]:
    """Compile the prediction of K members that are stacked on a leading axis.

    Modules run in evaluation mode, and are not changed. As in training, an array of uint8 images [N, H, W, channels]
    becomes floats in [0, 1], and any other array or pytree of rows stays as it is.

    Args:
        apply: a Linen module or its `apply`, an NNX module with the members stacked in it, or a function
            `apply(params, inputs) -> [N, C]` for one member. As under `jax.jit`, a predictor keeps what `apply`
            read at its first call: after a change, make a new one.
        params: a pytree whose every leaf has a leading axis of size K. An NNX module needs none.
        strategy: "vmap" runs members together and "loop" in turn, with equal results. The default is
            "loop" on CPU and "vmap" on accelerators.
        mesh: spreads members and images over devices. Neither count has to divide the mesh.
        members_at_once: how many run together on each device, when all would not fit in memory. Overrides `strategy`.

    Returns:
        `predict(inputs)`, which gives logits [K, N, C].

    Examples:
        >>> predict = cj.parallel.ensemble_predictor(lambda w, x: x @ w, jnp.ones((3, 4, 2)))
        >>> predict(jnp.ones((5, 4))).shape
        (3, 5, 2)
    """
    apply, params = _as_member_function(apply, params)
    sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(params)}
    if len(sizes) != 1 or sizes <= {(), (0,)}:
        raise ValueError(
            f"params must stack members on the leading axis of every leaf, got leading sizes {sorted(sizes)}. "
            "Use jax.tree.map(lambda *x: jnp.stack(x), *members)."
        )
    (num_members,) = sizes.pop()
    mesh = resolve_mesh(mesh)
    params = jax.tree.map(indexable, params)
    if mesh is not None:
        params = jax.tree.map(lambda x: _pad(x, mesh.shape[MEMBERS]), params)
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(params)):
        params = place(params, mesh, MEMBERS)
    placed = mesh, jax.tree.leaves(params)[0]
    # Both choices share its trace. The lambda keeps `jit` from finding an earlier predictor's.
    member = sharing_traces(lambda params, images: logits_in(apply(params, scaled(images))))

    def members(*, on_cpu: bool) -> Callable[[Any, Any], jax.Array]:
        at_once = count_at_once(strategy, members_at_once, num_members, on_cpu=on_cpu)
        return functools.partial(_predict, member, at_once, mesh, num_members)

    cpu, accelerator = members(on_cpu=True), members(on_cpu=False)
    depends_on_backend = strategy is None and members_at_once is None and num_members > 1
    programs: dict[Any, Callable] = {}

    def predict(images: Any) -> jax.Array:
        # Tracing a network takes too long to repeat for every batch, or to do for both choices without need.
        leaves, structure = jax.tree.flatten(images := as_arrays(images))
        is_eager, on_cpu = is_concrete(leaves), runs_on_cpu(leaves, placed)
        if (kind := (structure, is_eager, on_cpu, *map(jax.typeof, leaves))) not in programs:
            function = cpu if on_cpu else accelerator
            if depends_on_backend and not is_eager:  # it may be lowered for any platform
                function = functools.partial(by_backend, cpu=cpu, accelerator=accelerator)
            programs[kind] = snapshot(function, params, images)
        return programs[kind](params, images)

    return predict


def _as_member_function(apply: Any, params: Any) -> tuple[Callable[[Any, Any], Any], Any]:
    if is_nnx(apply) and params is None:
        return lambda member, inputs: as_function(member)(inputs), in_evaluation(apply)
    model = apply.__self__ if inspect.ismethod(apply) and apply.__name__ == "apply" else apply
    if is_linen(model):
        return lambda variables, inputs: as_function(model, variables)(inputs), params
    return functools.partial(_in_one_state, apply), in_evaluation(params)


def _in_one_state(apply: Callable[[Any, Any], Any], params: Any, inputs: Any) -> Any:
    """The mode of a split NNX module lies in its graph, out of reach. Training mode shows in the state it changes."""
    states = [x for x in jax.tree.leaves(params, is_leaf=_is_state) if _is_state(x)]
    before, output = jax.tree.leaves(states), apply(params, inputs)
    if any(old is not new for old, new in zip(before, jax.tree.leaves(states), strict=False)):
        raise ValueError(
            "apply changes its NNX state, as BatchNorm and dropout do in training mode, so a row would depend on its "
            "batch. Call eval() before nnx.split, or pass the stacked module itself: ensemble_predictor(module)."
        )
    return output


def _is_state(node: Any) -> bool:
    return is_from(node, "flax.nnx", "State")


def _pad(x: Any, multiple: int) -> Any:
    count = x.shape[0]
    return x if count % multiple == 0 else x[np.minimum(np.arange(round_up(count, multiple)), count - 1)]


def _predict(
    apply: Callable, at_once: int, mesh: Mesh | None, num_members: int, params: Any, images: jax.Array
) -> jax.Array:
    def members(params: Any, images: jax.Array) -> jax.Array:
        if jax.tree.leaves(params)[0].shape[0] == 1:
            return apply(jax.tree.map(lambda x: jnp.squeeze(x, 0), params), images)[None]
        if at_once >= num_members:
            return jax.vmap(apply, (0, None))(params, images)
        return jax.lax.map(lambda member: apply(member, images), params, batch_size=at_once if at_once > 1 else None)

    if mesh is None:
        return members(params, images)
    logits = jax.shard_map(
        members,
        mesh=mesh,
        in_specs=(PartitionSpec(MEMBERS), PartitionSpec(BATCH)),
        out_specs=PartitionSpec(MEMBERS, BATCH),
        check_vma=False,
    )(params, jax.tree.map(lambda x: _pad(x, mesh.shape[BATCH]), images))
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.lax.with_sharding_constraint(logits[:num_members, : jax.tree.leaves(images)[0].shape[0]], whole)
