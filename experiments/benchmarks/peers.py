"""The peers' side of each case. This runs in the peers' environment."""

import functools
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from torch.nn import functional

from experiments.benchmarks import quick_in_pytorch
from experiments.benchmarks.cases import Contender, mean_nll, set_summary

# As XLA does. timm's ResNet-18 gives denormal numbers, on which a CPU crawls. Threads inherit this when they start.
torch.set_flush_denormal(True)


def to_device(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).long() if array.dtype.kind == "i" else torch.from_numpy(array)


def wait(result: Any) -> Any:
    return result


def temperature_torch(logits: np.ndarray, labels: np.ndarray) -> Contender:
    def run(z: torch.Tensor, y: torch.Tensor) -> float:
        log_temperature = torch.zeros((), requires_grad=True)
        optimizer = torch.optim.LBFGS([log_temperature], max_iter=100, line_search_fn="strong_wolfe")

        def closure() -> torch.Tensor:
            optimizer.zero_grad()
            loss = functional.cross_entropy(z * torch.exp(-log_temperature), y)
            loss.backward()
            return loss

        optimizer.step(closure)
        return log_temperature.detach().exp().item()

    return Contender(run, functools.partial(mean_nll, logits, labels))


def temperature_sklearn(logits: np.ndarray, labels: np.ndarray) -> Contender:
    from sklearn.calibration import _TemperatureScaling  # the fit inside CalibratedClassifierCV

    return Contender(
        lambda z, y: 1 / _TemperatureScaling().fit(z.numpy(), y.numpy()).beta_,
        functools.partial(mean_nll, logits, labels),
    )


def temperature_probmetrics(logits: np.ndarray, labels: np.ndarray) -> Contender:
    from probmetrics.calibrators import TemperatureScalingCalibrator
    from probmetrics.distributions import CategoricalLogits

    def run(z: torch.Tensor, y: torch.Tensor) -> float:
        calibrator = TemperatureScalingCalibrator()
        calibrator.fit_torch(CategoricalLogits(z), y)
        return 1 / float(calibrator.invtemp_)

    return Contender(run, functools.partial(mean_nll, logits, labels))


def temperatures_sklearn(logits: np.ndarray, labels: np.ndarray) -> Contender:
    one = temperature_sklearn(logits, labels)
    return one._replace(run=lambda z, y: list(map(one.run, z, y)))


def joint_torch(*_: np.ndarray) -> Contender:
    def run(z: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        grid, index = torch.logspace(-2, 1, 100), y[:, None, :, None].expand(*z.shape[:3], 1)
        losses = [-(z / t).log_softmax(-1).gather(-1, index).logsumexp(1).mean((1, 2)) for t in grid]
        return grid[torch.stack(losses).argmin(0)]

    return Contender(run, torch.log)


def sms_probmetrics(logits: np.ndarray, _: np.ndarray) -> Contender:
    from probmetrics.calibrators import SMSCalibrator

    def run(z: torch.Tensor, y: torch.Tensor) -> Any:
        return SMSCalibrator().fit(z.softmax(1).numpy(), y.numpy())

    return Contender(run, lambda fit: fit.predict_proba(softmax(logits[:200], axis=1)))


def bayesian_probmetrics(logits: np.ndarray, labels: np.ndarray) -> Contender:
    def nll(fit: Any) -> float:
        return mean_nll(np.log(fit.predict_proba(softmax(logits, axis=1))), labels, 1)

    return sms_probmetrics(logits, labels)._replace(answer=nll)


def venn_abers_authors(logits: np.ndarray, _: np.ndarray) -> Contender:
    from venn_abers import VennAbers

    def run(z: torch.Tensor, y: torch.Tensor) -> Any:
        (predictor := VennAbers()).fit(z.double().softmax(1).numpy(), y.numpy())
        return predictor

    return Contender(run, lambda fit: fit.predict_proba(softmax(logits[:200].astype(float) / 2, axis=1))[1])


def smooth_ece_relplot(*_: np.ndarray) -> Contender:
    import relplot

    return Contender(lambda z, y: relplot.smECE(*relplot.multiclass_logits_to_confidences(z.numpy(), y.numpy())), float)


def smooth_ece_float64(*_: np.ndarray) -> Contender:
    from scipy.ndimage import gaussian_filter1d
    from scipy.optimize import brentq

    def run(z: torch.Tensor, y: torch.Tensor) -> float:
        confidence, predicted = (x.numpy() for x in z.double().softmax(1).max(1))
        cells, _ = np.histogram(confidence, 5000, (0, 1), weights=((predicted == y.numpy()) - confidence) / len(y))
        return brentq(lambda width: np.abs(gaussian_filter1d(cells, 5000 * width, truncate=6)).sum() - width, 1e-3, 1)

    return Contender(run, float)


def _sets(score: str, logits: np.ndarray, labels: np.ndarray) -> Contender:
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    class Softmax(ClassifierMixin, BaseEstimator):
        def fit(self, *_: Any) -> "Softmax":
            self.classes_, self.n_features_in_ = np.arange(logits.shape[1]), logits.shape[1]
            return self

        def predict_proba(self, z: np.ndarray) -> np.ndarray:
            return torch.from_numpy(z).softmax(1).numpy()

        def predict(self, z: np.ndarray) -> np.ndarray:
            return z.argmax(axis=1)

    def run(z: torch.Tensor, y: torch.Tensor) -> np.ndarray:
        mapie = SplitConformalClassifier(Softmax().fit(), 0.9, score, prefit=True, random_state=0)
        options = {} if score == "lac" else {"include_last_label": "randomized"}
        return mapie.conformalize(z.numpy(), y.numpy()).predict_set(z.numpy(), conformity_score_params=options)[1]

    return Contender(run, lambda sets: set_summary(score, sets[..., 0], labels))


lac_mapie, aps_mapie, raps_mapie = (functools.partial(_sets, score) for score in ("lac", "aps", "raps"))


def _isotonic(shared: bool, logits: np.ndarray, _: np.ndarray) -> Contender:
    from sklearn.isotonic import IsotonicRegression

    def columns(x: np.ndarray) -> np.ndarray:
        return x.reshape(1, -1) if shared else x.T

    def run(z: torch.Tensor, y: torch.Tensor) -> list:
        probs, hits = softmax(z.numpy().astype(float), axis=1), np.eye(z.shape[1])[y.numpy()]
        return [
            IsotonicRegression(out_of_bounds="clip").fit(*pair)
            for pair in zip(columns(probs), columns(hits), strict=True)
        ]

    def answer(maps: list) -> float:
        probs = softmax(logits[:200].astype(float), axis=1)
        mapped = np.stack([m.predict(x) for m, x in zip(maps, columns(probs), strict=True)], axis=1).reshape(
            probs.shape
        )
        return (mapped.max(axis=1) / mapped.sum(axis=1)).mean()

    return Contender(run, answer)


isotonic_sklearn = functools.partial(_isotonic, False)
shared_isotonic_sklearn = functools.partial(_isotonic, True)


def ece_torchmetrics(*_: np.ndarray) -> Contender:
    from torchmetrics.functional.classification import multiclass_calibration_error

    return Contender(lambda z, y: multiclass_calibration_error(z, y, z.shape[1], n_bins=15), float)


def ece_float64(*_: np.ndarray) -> Contender:
    def run(z: torch.Tensor, y: torch.Tensor) -> float:
        confidence, predicted = (x.numpy() for x in z.double().softmax(1).max(1))
        gaps = np.bincount(np.ceil(confidence * 15).astype(int), confidence - (predicted == y.numpy()))
        return np.abs(gaps).sum() / len(y)

    return Contender(run, float)


def views_kornia(_: np.ndarray) -> Contender:
    from kornia import augmentation

    torch.manual_seed(0)
    chain = torch.nn.Sequential(
        augmentation.RandomHorizontalFlip(p=0.5),
        augmentation.RandomAffine(10, scale=(1, 1.1), padding_mode="reflection", p=0.75),
        augmentation.RandomPerspective(0.2, p=0.75),
        augmentation.RandomBrightness((0.9, 1.1), p=0.75),
        augmentation.RandomContrast((0.8, 1.25), p=0.75),
    )
    return Contender(
        lambda images: chain(images.permute(0, 3, 1, 2)),
        lambda views: views[:, :, views.shape[2] // 2, views.shape[3] // 4 : -views.shape[3] // 4].mean(),
    )


def normalised(images: torch.Tensor) -> torch.Tensor:
    """NHWC in [0, 1] to what timm's networks expect, still channels last in memory."""
    return ((images - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)


def _resnet18() -> Any:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True).to(memory_format=torch.channels_last)


def inference_torch(_: np.ndarray) -> Contender:
    model = _resnet18().eval()
    return Contender(torch.inference_mode()(lambda images: model(normalised(images))), np.asarray)


def training_torch(_: np.ndarray) -> Contender:
    model = _resnet18().train()
    # A rate of 0 does all the work of a step while keeping the two sides' statistics comparable.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9, nesterov=True, weight_decay=2e-3)

    def run(images: torch.Tensor) -> torch.Tensor:
        for batch in images.split(64):
            optimizer.zero_grad()
            functional.cross_entropy(model(normalised(batch)), torch.arange(64)).backward()
            optimizer.step()
        torch.optim.swa_utils.update_bn(map(normalised, images.split(64)), model)
        return model.bn1.running_mean

    return Contender(run, np.asarray)


def quick_torch(images: np.ndarray, labels: np.ndarray) -> Contender:
    def accuracy(network: torch.nn.Module) -> Any:
        with torch.no_grad():
            logits = network(torch.from_numpy(images[:1000]).permute(0, 3, 1, 2))
        return np.mean(logits.argmax(1).numpy() == labels[:1000])

    torch.manual_seed(0)
    return Contender(functools.partial(quick_in_pytorch.train, epochs=2), accuracy)
