"""The fields of objects that earlier releases saved, as today's classes take them."""

from typing import Any

import jax
import jax.numpy as jnp

from calib_jax._core.status import Status, status_if, status_of, worst


def from_version_1(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had the flags `at_bound` and `converged` in place of a status, which has the shape of a batch."""
    fields = dict(fields)
    if kind in ("temperature", "ensemble_temperature", "joint"):
        fields["status"] = status_if(fields.pop("at_bound"), Status.AT_BOUND)
    elif kind in ("affine", "sigmoid"):
        fields["status"] = status_if(~fields.pop("converged"), Status.NOT_CONVERGED)
    elif kind in ("isotonic", "histogram"):
        fields["status"] = jnp.zeros_like(fields["smoothing"], jnp.int32)
    elif kind == "chain":
        fields["status"] = worst(Status.CONVERGED.value, *map(status_of, fields["steps"]))
        fields["steps"] = _batched(fields["steps"], fields["status"].shape)
    elif kind == "pool_then_calibrate":
        fields["status"] = worst(status_of(fields["calibrator"]))
    elif kind == "calibrate_then_pool":
        fields["calibrators"] = _batched(fields["calibrators"], (fields["num_members"],))
        fields["status"] = worst(jnp.atleast_1d(status_of(fields["calibrators"])), axis=(0, -1))
    return fields


def _batched(fits: Any, shape: tuple[int, ...]) -> Any:
    """An identity had no array that could show the shape of its batch."""
    return jax.tree.map(lambda x: x if jnp.ndim(x) else jnp.broadcast_to(x, shape), fits)
