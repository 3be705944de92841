"""The same work as a PyTorch user would write it, in eager mode. Only a run that finds PyTorch imports this."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import calib_jax as cj
from experiments.benchmarks.quick_in_pytorch import shifted_and_flipped

Work = Callable[[], Any]


class PyTorch:
    """Each method puts its inputs on the device, and returns the work to time."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        torch.backends.cudnn.benchmark = True

    def temperature(self, logits: np.ndarray, labels: np.ndarray) -> Work:
        z, y = self._tensors(logits, labels.astype(np.int64))

        def fit() -> float:
            sharpness = torch.ones((), device=self.device, requires_grad=True)
            solver = torch.optim.LBFGS([sharpness], max_iter=100, line_search_fn="strong_wolfe")

            def nll() -> torch.Tensor:
                solver.zero_grad()
                value = functional.cross_entropy(z * sharpness, y)
                value.backward()
                return value

            solver.step(nll)
            return 1 / sharpness.item()

        return fit

    def ece(self, logits: np.ndarray, labels: np.ndarray, num_bins: int = 15) -> Work:
        z, y = self._tensors(logits, labels.astype(np.int64))

        def measure() -> float:
            confidence, predicted = z.softmax(1).max(1)
            bins = (confidence * num_bins).ceil().long() - 1
            gaps = z.new_zeros(num_bins).index_add(0, bins, confidence - (predicted == y).float())
            return gaps.abs().sum().item() / len(y)

        return measure

    def sets(self, logits: np.ndarray, labels: np.ndarray, score: str, alpha: float) -> Work:
        z, y = self._tensors(logits, labels.astype(np.int64))

        def scores() -> torch.Tensor:
            if score == "lac":
                return 1 - z.softmax(1)
            ordered, order = z.softmax(1).sort(1, descending=True)
            return torch.empty_like(z).scatter(1, order, ordered.cumsum(1))

        def fit_and_apply() -> torch.Tensor:
            threshold = scores().gather(1, y[:, None])[:, 0].kthvalue(math.ceil((len(y) + 1) * (1 - alpha))).values
            return self._finished(scores() <= threshold)

        return fit_and_apply

    def views(self, variables: Any, images: np.ndarray, views: Sequence[cj.augment.FixedView], batch_size: int) -> Work:
        (pixels,), network = self._tensors(images), self._network(variables).eval()

        @torch.inference_mode()
        def logits() -> torch.Tensor:
            parts = []
            for batch in map(_as_floats, pixels.split(batch_size)):
                parts.append(torch.stack([network(batch), *(network(_viewed(batch, view)) for view in views)]))
            return self._finished(torch.cat(parts, 1))

        return logits

    def training(self, variables: Any, images: np.ndarray, labels: np.ndarray, recipe: cj.training.Recipe) -> Work:
        """With the recipe's crops, flips, mixup at alpha 1, and Nesterov's SGD, at a constant rate."""

        def train() -> torch.Tensor:
            (pixels, classes), network = self._tensors(images, labels), self._network(variables)
            targets = functional.one_hot(classes, network.head.out_features).float()
            options = {"momentum": 0.9, "nesterov": True, "weight_decay": recipe.weight_decay}
            optimizer = torch.optim.SGD(network.parameters(), recipe.learning_rate, **options)  # type: ignore[arg-type]
            for _ in range(recipe.epochs):
                for rows in torch.randperm(len(pixels), device=self.device).split(recipe.batch_size):
                    flips = torch.rand(len(rows), device=self.device) < 0.5
                    x, y = _mixed(_as_floats(shifted_and_flipped(pixels[rows], 4, flips)), targets[rows])
                    optimizer.zero_grad()
                    loss = functional.cross_entropy(network(x), y)
                    loss.backward()
                    optimizer.step()
            return self._finished(loss.detach())

        return train

    def _tensors(self, *arrays: np.ndarray) -> list[torch.Tensor]:
        return [torch.tensor(x, device=self.device) for x in arrays]

    def _network(self, variables: Any) -> "_RahamanCNN":
        return _RahamanCNN(variables).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _finished(self, result: torch.Tensor) -> torch.Tensor:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return result


class _RahamanCNN(nn.Module):
    """`models.create("rahaman_cnn")` with the given NumPy weights, so that the two sides' logits can be compared."""

    mean: torch.Tensor
    deviation: torch.Tensor

    def __init__(self, variables: Any) -> None:
        super().__init__()
        self.units = nn.ModuleList(_unit(variables, number) for number in range(8))
        head = torch.tensor(variables["params"]["head"]["kernel"])
        self.head = nn.Linear(len(head), head.shape[1], bias=False)
        self.head.load_state_dict({"weight": head.T})
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406])[:, None, None])
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        units = self.units
        x = units[1](units[0]((x - self.mean) / self.deviation))
        x = x + units[3](units[2](x))
        x = functional.max_pool2d(units[4](x), 2)
        x = x + units[6](units[5](x))
        return self.head(units[7](x).amax((2, 3)))


def _unit(variables: Any, number: int) -> nn.Module:
    weights, name = variables["params"]["backbone"], f"BatchNorm_{number}"
    kernel = torch.tensor(weights[f"Conv_{number}"]["kernel"])
    size, _, inputs, outputs = kernel.shape
    stride, padding = 2 if number == 1 else 1, 0 if number == 7 else size // 2
    conv, norm = nn.Conv2d(inputs, outputs, size, stride, padding, bias=False), nn.BatchNorm2d(outputs)
    conv.load_state_dict({"weight": kernel.permute(3, 2, 0, 1)})
    stored = weights[name] | variables["batch_stats"]["backbone"][name]
    names = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}
    norm.load_state_dict({theirs: torch.tensor(stored[ours]) for theirs, ours in names.items()}, strict=False)
    return nn.Sequential(conv, norm, nn.ReLU(inplace=True))


def _as_floats(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.permute(0, 3, 1, 2) / 255


def _viewed(images: torch.Tensor, view: cj.augment.FixedView) -> torch.Tensor:
    side = images.shape[-1]
    down, right = round(view.down * side), round(view.right * side)
    reach = max(abs(down), abs(right))
    padded = functional.pad(images.flip(3) if view.flip else images, (reach,) * 4, "reflect")
    return padded.narrow(2, reach - down, side).narrow(3, reach - right, side)


def _mixed(images: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    share, partner = torch.rand(len(images), 1, device=images.device), torch.randperm(len(images), device=images.device)
    return images.lerp(images[partner], share[:, :, None, None]), targets.lerp(targets[partner], share)
