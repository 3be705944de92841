"""Our side of each case: public functions, called eagerly, with their input checks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import calib_jax as cj
from experiments.benchmarks.cases import Contender, mean_nll, set_summary

to_device, wait = jax.device_put, jax.block_until_ready


def temperature_ours(logits: np.ndarray, labels: np.ndarray) -> Contender:
    return Contender(cj.calibrators.fit_temperature, lambda fit: mean_nll(logits, labels, fit.temperature))


def temperatures_ours(logits: np.ndarray, labels: np.ndarray) -> Contender:
    return temperature_ours(logits, labels)._replace(run=jax.vmap(cj.calibrators.fit_temperature))


def joint_ours(*_: np.ndarray) -> Contender:
    return Contender(jax.vmap(cj.ensembles.fit_joint), lambda fit: np.log(fit.temperature))


def ets_ours(*_: np.ndarray) -> Contender:
    return Contender(cj.calibrators.fit_ensemble_temperature, lambda fit: fit.temperature)


def bayesian_ours(logits: np.ndarray, labels: np.ndarray) -> Contender:
    return Contender(cj.calibrators.fit_bayesian, lambda fit: cj.metrics.nll(fit(logits), labels))


def sms_ours(logits: np.ndarray, _: np.ndarray) -> Contender:
    return Contender(cj.calibrators.fit_structured_matrix, lambda fit: np.exp(fit(logits[:200])))


def venn_abers_ours(logits: np.ndarray, _: np.ndarray) -> Contender:
    return Contender(cj.calibrators.fit_venn_abers, lambda fit: np.stack(fit.interval(logits[:200] / 2))[..., 1].T)


def smooth_ece_ours(*_: np.ndarray) -> Contender:
    return Contender(cj.metrics.smooth_ece, float)


def _sets(score: str, _: np.ndarray, labels: np.ndarray) -> Contender:
    key = jax.random.key(0)
    return Contender(
        lambda z, y: cj.conformal.fit(z, y, alpha=0.1, score=score, key=key)(z, key=key),
        lambda sets: set_summary(score, np.asarray(sets), labels),
    )


lac_ours, aps_ours, raps_ours = (functools.partial(_sets, score) for score in ("lac", "aps", "raps"))


def _isotonic(fit: Callable, logits: np.ndarray, _: np.ndarray) -> Contender:
    return Contender(fit, lambda fitted: np.exp(fitted(logits[:200])).max(axis=1).mean())


isotonic_ours = functools.partial(_isotonic, cj.calibrators.fit_isotonic)
shared_isotonic_ours = functools.partial(_isotonic, cj.calibrators.fit_multiclass_isotonic)


def ece_ours(*_: np.ndarray) -> Contender:
    return Contender(cj.metrics.ece, float)


def views_ours(images: np.ndarray) -> Contender:
    keys = jax.random.split(jax.random.key(0), len(images))
    return Contender(functools.partial(jax.vmap(cj.augment.HeklerPolicy(interpolation="bilinear")), keys), np.mean)


def _four_members(images: np.ndarray) -> tuple[Any, Any]:
    model = cj.models.create("small_cnn", 10)
    return model, jax.vmap(model.init, (0, None))(jax.random.split(jax.random.key(0), 4), images[:1])


def members_ours(images: np.ndarray) -> Contender:
    model, variables = _four_members(images)
    predict = cj.parallel.ensemble_predictor(model.apply, variables)
    options: dict[str, Any] = {"augment": cj.augment.HeklerPolicy(interpolation="bilinear"), "progress": False}
    return Contender(functools.partial(cj.tta.view_logits, jax.random.key(0), predict, **options), lambda z: z[0])


def members_plain(images: np.ndarray) -> Contender:
    """K (1 + T) forward passes in the same batches, with no augmentation."""
    model, variables = _four_members(images)
    apply, members = jax.jit(model.apply), [jax.tree.map(lambda x, k=k: x[k], variables) for k in range(4)]

    def run(images: Any) -> list:
        batches = [images[start : start + 128] for start in range(0, len(images), 128)]
        return [[[apply(member, batch) for batch in batches] for member in members] for _ in range(5)]

    return Contender(run, lambda z: np.reshape(z[0], (4, -1, 10)))


def inference_ours(_: np.ndarray) -> Contender:
    model = cj.models.create("resnet18", 1000)
    variables = jax.tree.map(lambda x: x[None], cj.models.load_pretrained(model, keep_head=True))
    return Contender(cj.parallel.ensemble_predictor(model.apply, variables), lambda logits: logits[0])


def training_ours(images: np.ndarray) -> Contender:
    """A whole call, which ends by recomputing BatchNorm's statistics."""
    model = cj.models.create("resnet18", 1000)
    initial, labels = cj.models.load_pretrained(model, keep_head=True), np.arange(len(images))
    recipe = cj.training.Recipe(epochs=1, batch_size=64, learning_rate=0.0, mixup=0.0, augment=cj.augment.compose())

    def run(images: Any) -> Any:
        key = jax.random.key(0)
        return cj.training.train_ensemble(key, model, images, labels, recipe, initial=initial, progress=False)

    return Contender(run, lambda variables: variables["batch_stats"]["backbone"]["bn1"]["mean"][0])


def quick_ours(images: np.ndarray, labels: np.ndarray) -> Contender:
    model, recipe = cj.models.create("quick_cnn", 10), cj.training.quick_recipe(epochs=2)

    def accuracy(variables: Any) -> Any:
        return cj.metrics.accuracy(cj.parallel.ensemble_predictor(model, variables)(images[:1000])[0], labels[:1000])

    return Contender(
        lambda x, y: cj.training.train_ensemble(jax.random.key(0), model, x, y, recipe, progress=False), accuracy
    )
