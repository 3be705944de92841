"""The fitted pipeline."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from calib_jax._core.calling import Predict
from calib_jax._core.checks import all_within, is_concrete, warn
from calib_jax._core.frozen import register, static
from calib_jax._core.sharding import with_automatic_axes
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.waiting import PendingChecks
from calib_jax.augment import FixedView
from calib_jax.base import Augment, Decision, Pool
from calib_jax.pipeline._blending import blended, first, pooled
from calib_jax.pipeline._inputs import (
    Inputs,
    cached_logits,
    check_lined_up,
    check_rows_alone,
    fingerprint,
    is_another_network,
    match_of,
)
from calib_jax.predictions._job.calibrated import Calibrated, in_blocks
from calib_jax.predictions._job.cases import Cases, FittedOn
from calib_jax.predictions._job.job import Decide, as_deciders, with_new_decisions
from calib_jax.predictions._job.site import (
    adapted,
    adapted_to_shares,
    drift_in_words,
    drift_of,
    reference_of,
    warn_of_drift,
    without_a_site,
)
from calib_jax.predictions._read.cells import label_positions
from calib_jax.shift import Adaptation, Reference

if TYPE_CHECKING:
    from calib_jax.predictions import Evaluation

_DROPPED = "The decision was dropped, because its guarantee was for the old site. Fit another with with_decision."
_OTHER_NETWORK = (
    "This pipeline's decision was fitted with another network, or with this one before or after retraining or a match "
    "of its features, so its promise does not hold. Label cases, and fit it again with with_decision and this predict. "
    "For probabilities alone, drop it: dataclasses.replace(pipeline, decision=None)."
)
_AFTER_DRIFT = (
    "The decision's promise does not hold for these cases, so refer them all to a person. For a guarantee, label cases "
    "like them and use with_decision. To get the probabilities, and decide without one, pass despite_drift=True."
)
_FEWEST_TO_WATCH = 100  # cases in a call; a server's small batches would raise a false alarm every few calls
_MOST_AT_ONCE = 2**22  # cached scores


@register("pipeline")
class Pipeline(Calibrated):
    """What `fit_pipeline` returns: a pytree that `save` takes. Printing it shows what was chosen.

    Call it as `pipeline(predict, inputs)` for calibrated log-probabilities [N, C], or as `pipeline(None, logits)`
    on cached logits. The model is not part of it, so give it the one that it was fitted on: with a decision, it refuses
    another. The call and the methods that take inputs also take `batch_size`, `mesh` and `progress`, as `fit_pipeline`
    does. A shuffled DataLoader is read in its data set's order.

    Outside `jit`, a call on 100 cases or more checks whether their predictions have drifted from those that it was
    fitted on. If that voids a promise of its decision it raises an error, and otherwise it warns.

    Attributes:
        calibrator: fitted on the pooled views and members.
        decision: what `decision` fitted, to use on the pipeline's output; a tuple if there are several; or None.
        decisions: the same, always as a list.
        reference: the fitted cases as a `shift.Reference`, whose `test` takes the output before adapting. It is None
            beyond 4,096 classes.
        adaptation: the `shift.Adaptation` to a new site, or None.
        views: those that were offered.
        view_weights: of the original and of each of `views`. A view of weight 0 is never computed.
        num_passes: calls of `predict` for each case.
        class_names: as given, or empty.
        fitted_on: a record of the cases, to print; None if an earlier release saved the pipeline.
    """

    calibrator: Any
    decision: Any
    reference: Reference | None
    adaptation: Adaptation | None
    views: tuple[Augment | None, ...] = static()
    view_weights: tuple[float, ...] = static()
    pool: Pool = static()
    num_members: int = static()
    num_classes: int = static()
    num_images: int = static()  # the cases that the calibrator saw
    seed: int = static()
    dropped_decision: bool = static(default=False)
    class_names: tuple[str, ...] = static(default=())
    method: str = static(default="")
    inputs_as_given: bool = static(default=False)  # even if they are an array of four axes
    normalises: bool = static(default=True)  # False hands the original's logits on as they are, where no view counts
    decision_share: float = static(default=1.0)
    site_reference: Reference | None = None
    mean_probs: ArrayLike | None = None
    baseline_units: int = static(default=0)
    fitted_on: FittedOn | None = None
    decision_match: str = static(default="")  # the match of features, if any, that the decision was fitted with
    decision_network: str = static(default="")  # that network's answers to made-up rows, if it gave any

    @property
    def num_passes(self) -> int:
        return len(self._used())

    @property
    def decisions(self) -> list[Any]:
        return [] if self.decision is None else list(self.decision) if type(self.decision) is tuple else [self.decision]

    def __call__(
        self,
        predict: Predict | None,
        images: Any,
        *,
        batch_size: int = 128,
        mesh: Mesh | None = None,
        progress: bool = True,
        check_drift: bool = True,
        despite_drift: bool = False,
    ) -> Array:
        """Run the model on the inputs and their views, and calibrate its logits.

        `check_drift=False` skips the check of drift, and `despite_drift=True` turns its error into a warning.

        Returns:
            Calibrated log-probabilities [N, C], in the order of the inputs.
        """
        with PendingChecks() as checks:
            with checks.putting_off():
                inputs = self._inputs(predict, images, batch_size=batch_size, mesh=mesh, progress=progress)
            if inputs is not None:
                inputs.batches.check_order("the output")
                self._check_network(inputs)
            calibrated = self._run(inputs, images, checks)
            with checks.putting_off():
                output = self._adapted(calibrated)
        at_hand = is_concrete(output) and jax.sharding.get_abstract_mesh().empty
        if (
            check_drift
            and at_hand
            and getattr(output, "is_fully_addressable", True)
            and len(output) >= _FEWEST_TO_WATCH
        ):
            drift = drift_of(self, *jax.device_get((calibrated, output)))
            if drift.stops and not despite_drift and any(each._is_certified for each in self._promising):
                raise ValueError(f"{drift_in_words(self, drift.signs)} {_AFTER_DRIFT}")
            warn_of_drift(self, drift.signs, "use the pipeline's adapt")
        return output

    def adapt(
        self,
        predict: Predict | None,
        images: Any,
        *,
        shares: ArrayLike | Literal["estimate"] | None = None,
        labels: ArrayLike | bool | None = None,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        **options: Any,
    ) -> "Pipeline":
        """A pipeline for the site that the inputs come from, by `shift.Reference.adapt`.

        It starts from the calibration as fitted, also if this one is adapted already. Without shares or labels, no
        probability changes. Any decision is dropped, with a warning, because its guarantee was for the old site.

        Args:
            predict: the model, or None for cached logits.
            images: the site's inputs. With stated shares they may be None.
            shares: the site's class shares [C], or "estimate".
            labels: [N], or True for those in a loader's batches. With stated shares they are weighted to those.
            groups: [N] patient ids, so that each patient counts once.
            weights: [N], one over each case's chance of being among the inputs.

        Returns:
            A new `Pipeline` without a decision, whose `.adaptation` says what was done.
        """
        calibrated: Any = None
        if images is not None or shares is None or isinstance(shares, str):
            inputs = self._inputs(predict, images, **options)
            given = None if labels is True else labels
            check_lined_up(inputs, given, needs_labels=labels is True, groups=groups, weights=weights)
            with PendingChecks() as checks:
                calibrated = self._run(inputs, images, checks)
            labels = inputs.labels if inputs and labels is True else labels
        labels = None if labels is None else label_positions(labels, self.class_names or None)
        if calibrated is None:
            result = adapted_to_shares(self, shares)
        elif is_concrete(self, calibrated, shares, labels, weights):
            calibrated = np.asarray(calibrated)
            site = Cases.of(calibrated, calibrated.argmax(axis=1) if labels is None else labels, groups, weights)
            result = adapted(self, site, is_labelled=labels is not None, shares=shares, seed=self.seed)
        elif groups is None:  # under jit there is no site to remember
            adaptation = reference_of(self).adapt(calibrated, shares=shares, labels=labels, weights=weights)
            result = dataclasses.replace(without_a_site(self), adaptation=adaptation)
        else:
            raise ValueError("Under jit, give weights of one over each patient's number of rows in place of groups.")
        if self.decisions:
            warn(_DROPPED)
        return dataclasses.replace(result, dropped_decision=self.dropped_decision or bool(self.decisions))

    def with_decision(
        self,
        decision: Decide | Sequence[Decide],
        predict: Predict | None,
        images: Any,
        labels: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        **options: Any,
    ) -> "Pipeline":
        """Fit `decision` on labelled cases other than those that the pipeline was fitted or adapted on.

        Returns:
            A new `Pipeline` with the same calibrator, and this decision in place of its own.
        """
        deciders = as_deciders(decision)
        inputs = self._inputs(predict, images, **options)
        logits, labels = self._labelled(inputs, images, labels, groups=groups, weights=weights)
        if is_concrete(self, logits, labels, groups, weights):
            if inputs is not None:
                check_rows_alone(inputs)
            result = with_new_decisions(self, deciders, Cases.of(logits, labels, groups, weights), self.seed)
        else:  # under jit nothing can be checked, thinned or recorded
            by_row = {name: x for name, x in {"groups": groups, "weights": weights}.items() if x is not None}
            log_probs = self._adapted(self._calibrated(logits))
            result = self._with_decisions([decide(log_probs, labels, **by_row) for decide in deciders])
        return dataclasses.replace(result, dropped_decision=False, **network_of(inputs))

    def evaluate(
        self,
        predict: Predict | None,
        images: Any,
        labels: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        columns: Mapping[str, ArrayLike] | None = None,
        **options: Any,
    ) -> "Evaluation":
        """How it does on labelled cases that it has not seen, beside the model alone, for `report.write_html`.

        Args:
            predict: the model, or None for cached logits.
            images: the inputs.
            labels: [N], unless they come with a loader's batches.
            groups: [N] patient ids.
            weights: [N], one over each case's chance of having been labelled.
            columns: further values [N] by name, such as ages and sites.
            options: those of `predictions.evaluate`, such as `subgroup` and `site`, which name columns.

        Returns:
            A `predictions.Evaluation` to print, whose `.summary` holds every figure.
        """
        from calib_jax import predictions

        running: dict[str, Any] = {
            name: options.pop(name) for name in ("batch_size", "mesh", "progress") if name in options
        }
        inputs = self._inputs(predict, images, **running)
        if inputs is not None:
            self._check_network(inputs)
        logits, labels = self._labelled(inputs, images, labels, columns=columns, groups=groups, weights=weights)
        columns = {} if columns is None else dict(columns.items())
        for keyword, name, values in (("group", "groups", groups), ("weight_column", "weights", weights)):
            if values is not None:
                columns[name], options[keyword] = values, name
        names = self._names(self.num_classes)
        cases = predictions.from_arrays(logits[0], columns=columns, classes=names)
        labels = Cases.of(logits, labels, None, None).labels
        return predictions.evaluate(dataclasses.replace(cases, labels=labels, _views=logits), self, **options)

    def export(
        self,
        predict: Predict,
        image_shape: Sequence[int],
        *,
        dtype: Any = jnp.float32,
        platforms: Sequence[str] | None = None,
    ) -> jax.export.Exported:
        """One program, the model's weights included, from any number of inputs to log-probabilities.

        Store its `.serialize()`, and run `jax.export.deserialize(data).call(images)` where JAX and flatbuffers are
        installed. That JAX may be from three weeks older to six months newer than this one.

        Args:
            predict: a JAX function that does not need to know its batch size.
            image_shape: of one input, such as (H, W, channels).
            dtype: of the images: float32 in [0, 1], or uint8. An image out of range gets NaN.
            platforms: such as ("cpu", "cuda"). The default is the present one.

        Returns:
            A `jax.export.Exported` from inputs [N, *image_shape] to log-probabilities [N, C], for any N.
        """
        if len(image_shape) != 3 and not self.inputs_as_given:
            raise ValueError(f"image_shape must be one image's (H, W, channels), got {tuple(image_shape)}.")
        images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *image_shape), dtype)
        return jax.export.export(jax.jit(lambda images: self(predict, images)), platforms=platforms)(images)

    def __str__(self) -> str:
        if not is_concrete(self):
            return repr(self)
        members = f", each pooling {self.num_members} members" if self.num_members > 1 else ""
        lines = [f"Pipeline for {self.num_classes} classes. Passes a case: {self.num_passes}{members}."]
        if self.views:
            names = ["original", *(_name(view, number) for number, view in enumerate(self.views, 1))]
            lines.append("Views and their weights:")
            lines += [f"  {weight:.2f}  {name}" for weight, name in zip(self.view_weights, names, strict=True)]
        temperature = f", T = {self.calibrator.temperature:.3g}" if hasattr(self.calibrator, "temperature") else ""
        lines.append(f"Calibrator: {type(self.calibrator).__name__}{temperature}, from {self.num_images:,} cases.")
        lines += [] if self.adaptation is None else [f"Adapted to a new site. {self.adaptation}"]
        for decision in self.decisions:
            lines.append(
                f"Decision: {decision._explained(self.class_names) if isinstance(decision, Decision) else decision}"
            )
        return "\n".join(lines + [_DROPPED] * self.dropped_decision)

    def _with_decisions(self, decisions: Sequence[Any]) -> Self:
        return dataclasses.replace(
            self, decision=tuple(decisions) if len(decisions) > 1 else next(iter(decisions), None)
        )

    def _unusual_settings(self) -> list[Any]:
        return [*super()._unusual_settings(), *(self.views[number - 1] for number in self._used()[1:])]

    def _used(self) -> list[int]:
        return [number for number, weight in enumerate(self.view_weights) if weight > 0]

    def _check(self, shape: tuple[int, ...]) -> None:
        if (shape[-3], shape[-1]) != (self.num_members, self.num_classes):
            raise ValueError(
                f"This pipeline was fitted on {self.num_classes} classes and {self.num_members} members, but the "
                f"model has {shape[-1]} classes and {shape[-3]} members. Give it the model that it was fitted on."
            )

    def _check_network(self, inputs: Inputs) -> None:
        if self.decisions and (
            match_of(inputs.predict) != self.decision_match or is_another_network(inputs, self.decision_network)
        ):
            raise ValueError(_OTHER_NETWORK)

    def _inputs(self, predict: Predict | None, images: Any, **options: Any) -> Inputs | None:
        return None if predict is None else Inputs(predict, images, as_given=self.inputs_as_given, **options)

    def _views_to_run(self) -> dict[int, Any]:
        views = {number: self.views[number - 1] for number in self._used()[1:]}
        if None in views.values():
            raise ValueError(
                "This pipeline was fitted on cached logits of unknown views. Fit it with views= to run it."
            )
        return views

    def _run(self, inputs: Inputs | None, cached: Any, checks: PendingChecks) -> Array:
        """The calibrator's output. On an accelerator its values are not checked until `checks` ends."""
        if inputs is None:
            logits = cached_logits(cached)
            if isinstance(logits, np.ndarray) and logits.size > _MOST_AT_ONCE and is_concrete(self):
                return jnp.asarray(in_blocks(self._calibrated, logits))
            with checks.putting_off():
                return self._calibrated(logits)

        def tail(logits: list[Any], first_row: Any) -> list[Array]:
            self._check(logits[0].shape)
            kind = "case" if inputs.images is None else "image"
            where = f" from {kind} {first_row}" if is_concrete(first_row) else ""
            with checks.putting_off(f"In predict's output for the batch{where}"):
                return [self._calibrated(np.stack(logits) if isinstance(logits[0], np.ndarray) else _stacked(logits))]

        return inputs.logits(self._views_to_run(), self.seed, tail, traced=not is_concrete(self))[0]

    def _labelled(self, inputs: Inputs | None, images: Any, labels: ArrayLike | None, **by_row: Any) -> tuple[Any, Any]:
        """The logits [V, K, N, C], and the labels as positions."""
        check_lined_up(inputs, labels, **by_row)
        logits = cached_logits(images) if inputs is None else inputs.logits(self._views_to_run(), self.seed)
        labels = inputs.labels if inputs and labels is None else labels
        return np.asarray(logits) if is_concrete(logits) else logits, label_positions(labels, self.class_names or None)

    def _members(self, logits: Any) -> Any:
        """[V, K, N, C] to [K, N, C]. With fewer axes, the logits are the original's alone, as a table has them."""
        logits = logits[(None,) * (4 - logits.ndim)] if logits.ndim < 4 else logits
        self._check(logits.shape)
        if len(logits) not in (len(self.view_weights), self.num_passes):
            raise ValueError(
                f"Cached logits must have as their first axis the original and all {len(self.views)} views, or the "
                f"{self.num_passes} with weight, got {len(logits)}. To evaluate it with its views, use its evaluate."
            )
        if not self.normalises:
            return first(logits)
        return blended(logits, [x for x in self.view_weights if x > 0 or len(logits) > self.num_passes])

    def _calibrated(self, logits: Any) -> Array:
        members = self._members(logits)
        takes_members = getattr(self.calibrator, "_takes_members", False)
        return self.calibrator(members if takes_members else pooled(members, self.pool))

    def _is_sound(self) -> bool:
        weights = np.array(self.view_weights)
        return (
            len(weights) == 1 + len(self.views)
            and all_within(weights, 0, 1)
            and all_within(weights.sum(), 0.999, 1.001)
        )


def network_of(inputs: Inputs | None) -> dict[str, Any]:
    """The fields by which a pipeline knows the network that its decision was fitted with. Logits tell nothing."""
    if inputs is None:
        return {"decision_match": "", "decision_network": ""}
    return {"decision_match": match_of(inputs.predict), "decision_network": fingerprint(inputs)}


@jax.jit
def _stacked(logits: list[Any]) -> Array:
    spec = jax.P(None, *jax.typeof(logits[0]).sharding.spec)
    return with_automatic_axes(jnp.stack, logits, result=spec)


def _name(view: Augment | None, number: int) -> str:
    if view is None:
        return f"view {number}"
    return str(view) if isinstance(view, FixedView) else getattr(view, "__name__", type(view).__name__.strip("_"))
