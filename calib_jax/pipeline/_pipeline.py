"""The fitted pipeline."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from calib_jax._core.checks import all_within, is_concrete, warn
from calib_jax._core.frozen import register, static
from calib_jax._core.sharding import with_automatic_axes
from calib_jax._core.types import Array, ArrayLike
from calib_jax._runtime.batches import in_batches
from calib_jax._runtime.images import Images
from calib_jax.augment import FixedView
from calib_jax.base import Augment, Pool
from calib_jax.pipeline._blending import pooled
from calib_jax.pipeline._inputs import cached_logits, fit_decision, views_of_each_image
from calib_jax.shift import Adaptation, Reference
from calib_jax.tta._views import Predict, ViewRunner

_DROPPED = "The decision was dropped, because its guarantee was for the old site. Fit another with with_decision."


@register("pipeline")
class Pipeline:
    """What `fit_pipeline` returns: a pytree that `save` takes. Printing it shows what was chosen.

    Call it as `pipeline(predict, images)` for calibrated log-probabilities [N, C], or as `pipeline(None, logits)`
    on cached logits. The model is not part of it, so give it the one that it was fitted on. The call and the
    methods that take images also take `batch_size`, `mesh` and `progress`, as `fit_pipeline` does.

    Attributes:
        calibrator: fitted on the pooled views and members.
        decision: what `decision` fitted, to use on the pipeline's output; otherwise None.
        reference: the validation set as a `shift.Reference`, whose `test` takes the output before adapting.
        adaptation: the `shift.Adaptation` to a new site, or None.
        views: those that were offered.
        view_weights: of the original and of each of `views`. A view of weight 0 is never computed.
        num_passes: calls of `predict` for each image.
    """

    calibrator: Any
    decision: Any
    reference: Reference
    adaptation: Adaptation | None
    views: tuple[Augment | None, ...] = static()
    view_weights: tuple[float, ...] = static()
    pool: Pool = static()
    num_members: int = static()
    num_classes: int = static()
    num_images: int = static()
    seed: int = static()
    dropped_decision: bool = static(default=False)

    @property
    def num_passes(self) -> int:
        return len(self._used())

    def __call__(
        self,
        predict: Predict | None,
        images: Images | ArrayLike,
        *,
        batch_size: int = 128,
        mesh: Mesh | None = None,
        progress: bool = True,
    ) -> Array:
        if predict is None:
            return self._from_cache(cached_logits(images))
        views: dict[int, Any] = {number: self.views[number - 1] for number in self._used()[1:]}
        if None in views.values():
            raise ValueError(
                "This pipeline was fitted on cached logits of unknown views. Fit it with views= to run it."
            )
        runner = ViewRunner(predict, jax.random.key(self.seed), views)

        def on_batch(batch: Any, rows: Any) -> list[Array]:
            logits = views_of_each_image(runner, batch, rows)
            self._check(logits[0].shape)
            try:
                return [self._calibrated(_stacked(logits), [self.view_weights[number] for number in self._used()])]
            except ValueError as error:
                where = f" from image {rows[0]}" if is_concrete(rows) else ""
                raise ValueError(f"In predict's output for the batch{where}: {error}") from error

        options: dict[str, Any] = {"batch_size": batch_size, "mesh": mesh, "progress": progress}
        return in_batches(on_batch, images, axis=-2, traced=not is_concrete(self), **options)[0]

    def adapt(
        self,
        predict: Predict | None,
        images: Images | ArrayLike,
        *,
        shares: ArrayLike | Literal["estimate"] | None = None,
        labels: ArrayLike | None = None,
        **options: Any,
    ) -> "Pipeline":
        """A pipeline for the site that `images` come from. `shares` and `labels` are those of `shift.Reference.adapt`.

        It starts from the validation set's calibration, also if this one is adapted already. Any decision is
        dropped, with a warning: even a mere change of class shares voids its guarantee.
        """
        log_probs = dataclasses.replace(self, adaptation=None)(predict, images, **options)
        adaptation = self.reference.adapt(log_probs, shares=shares, labels=labels)
        if self.decision is not None:
            warn(_DROPPED)
        dropped = self.dropped_decision or self.decision is not None
        return dataclasses.replace(self, adaptation=adaptation, decision=None, dropped_decision=dropped)

    def with_decision(
        self,
        decision: Callable[..., Any],
        predict: Predict | None,
        images: Images | ArrayLike,
        labels: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        **options: Any,
    ) -> "Pipeline":
        """The pipeline with `decision` fitted on labelled images, which it must not have been fitted or adapted on."""
        fitted = fit_decision(decision, self(predict, images, **options), labels, groups)
        return dataclasses.replace(self, decision=fitted, dropped_decision=False)

    def export(
        self,
        predict: Predict,
        image_shape: Sequence[int],
        *,
        dtype: Any = jnp.float32,
        platforms: Sequence[str] | None = None,
    ) -> jax.export.Exported:
        """One program, the model's weights included, from any number of images to log-probabilities.

        Store its `.serialize()`, and run `jax.export.deserialize(data).call(images)` where only JAX is installed.

        Args:
            predict: a JAX function that does not need to know its batch size.
            image_shape: (H, W, channels).
            dtype: of the images: float32 in [0, 1], or uint8. An image out of range gets NaN.
            platforms: such as ("cpu", "cuda"). The default is the present one.
        """
        if len(image_shape) != 3:
            raise ValueError(f"image_shape must be one image's (H, W, channels), got {tuple(image_shape)}.")
        images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *image_shape), dtype)
        return jax.export.export(jax.jit(lambda images: self(predict, images)), platforms=platforms)(images)

    def __str__(self) -> str:
        if not is_concrete(self):
            return repr(self)
        members = f", each pooling {self.num_members} members" if self.num_members > 1 else ""
        lines = [f"Pipeline for {self.num_classes} classes. Passes an image: {self.num_passes}{members}."]
        names = ["original", *(_name(view, number) for number, view in enumerate(self.views, 1))]
        lines += [
            "Views and their weights:",
            *(f"  {w:.2f}  {name}" for w, name in zip(self.view_weights, names, strict=True)),
        ]
        temperature = f", T = {self.calibrator.temperature:.3g}" if hasattr(self.calibrator, "temperature") else ""
        lines.append(f"Calibrator: {type(self.calibrator).__name__}{temperature}, from {self.num_images:,} images.")
        lines += [] if self.adaptation is None else [f"Adapted to a new site. {self.adaptation}"]
        lines += [] if self.decision is None else [f"Decision: {self.decision}"]
        return "\n".join(lines + [_DROPPED] * self.dropped_decision)

    def _used(self) -> list[int]:
        return [number for number, weight in enumerate(self.view_weights) if weight > 0]

    def _check(self, shape: tuple[int, ...]) -> None:
        if (shape[-3], shape[-1]) != (self.num_members, self.num_classes):
            raise ValueError(
                f"This pipeline was fitted on {self.num_classes} classes and {self.num_members} members, but the "
                f"model has {shape[-1]} classes and {shape[-3]} members. Give it the model that it was fitted on."
            )

    def _from_cache(self, logits: Any) -> Array:
        self._check(logits.shape)
        if len(logits) == len(self.view_weights):
            return self._calibrated(logits, self.view_weights)
        if len(logits) == self.num_passes:
            return self._calibrated(logits, [self.view_weights[number] for number in self._used()])
        raise ValueError(
            f"Cached logits must have as their first axis the original and all {len(self.views)} views, or the "
            f"{self.num_passes} with weight, got {len(logits)}."
        )

    def _calibrated(self, logits: Any, view_weights: Sequence[float]) -> Array:
        log_probs = self.calibrator(pooled(logits, view_weights, self.pool))
        return log_probs if self.adaptation is None else self.adaptation(log_probs)

    def _is_sound(self) -> bool:
        weights = np.array(self.view_weights)
        return (
            len(weights) == 1 + len(self.views)
            and all_within(weights, 0, 1)
            and all_within(weights.sum(), 0.999, 1.001)
        )


@jax.jit
def _stacked(logits: list[Any]) -> Array:
    spec = jax.P(None, *jax.typeof(logits[0]).sharding.spec)
    return with_automatic_axes(jnp.stack, logits, result=spec)


def _name(view: Augment | None, number: int) -> str:
    if view is None:
        return f"view {number}"
    return str(view) if isinstance(view, FixedView) else getattr(view, "__name__", type(view).__name__.strip("_"))
