"""`quick_cnn` and `quick_recipe` as a PyTorch user would write them, in eager mode. It needs no calib_jax."""

import torch
from torch import nn
from torch.nn import functional

_MEAN, _DEVIATION = (torch.tensor(x)[:, None, None] for x in ([0.491, 0.482, 0.447], [0.247, 0.243, 0.262]))


class QuickCNN(nn.Module):
    def __init__(self, classes: int, widths: tuple[int, ...] = (32, 96, 96)) -> None:
        super().__init__()
        self.whitening = nn.Conv2d(3, 24, 2)
        self.whitening.weight.requires_grad = False
        nn.init.zeros_(self.whitening.get_parameter("bias"))
        layers: list[nn.Module] = [nn.GELU()]
        for inputs, width in zip((24, *widths), widths, strict=False):
            layers += [_conv(inputs, width), nn.MaxPool2d(2), _norm(width), nn.GELU()]
            layers += [_conv(width, width), _norm(width), nn.GELU()]
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(widths[-1], classes, bias=False)
        nn.init.normal_(self.head.weight)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.layers(self.whitening((images - _MEAN) / _DEVIATION)).amax((2, 3))
        return self.head(features) / features.shape[1]

    @torch.no_grad()
    def whiten(self, images: torch.Tensor) -> None:
        patches = functional.unfold((images - _MEAN) / _DEVIATION, 2, stride=2).transpose(1, 2).reshape(-1, 12)
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances + 5e-4).sqrt()).T.reshape(12, 3, 2, 2)
        self.whitening.weight.copy_(torch.cat([filters, -filters]))


def _conv(inputs: int, outputs: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.data[:inputs])
    return layer


def _norm(width: int) -> nn.Module:
    layer = nn.BatchNorm2d(width, momentum=0.4)
    layer.weight.requires_grad = False
    return layer


class Optimizer:
    def __init__(self, network: QuickCNN) -> None:
        trained = [x for x in network.parameters() if x.requires_grad]
        self.network, self.momenta = network, {x: torch.zeros_like(x) for x in trained if x.ndim == 4}
        self.rates = {1: (0.053, 0.03), 2: (0.67, 0.1)}  # with the cap on a step, by the number of axes
        groups = [
            {"params": [x for x in trained if x.ndim == axes], "weight_decay": 0.004 / rate}
            for axes, (rate, _) in self.rates.items()
        ]
        self.sgd = torch.optim.SGD(groups, momentum=0.85, nesterov=True)

    def step(self, images: torch.Tensor, labels: torch.Tensor, share_left: float) -> None:
        self.network.zero_grad()
        (2000 * functional.cross_entropy(self.network(images), labels, label_smoothing=0.2)).backward()
        for group, (rate, longest) in zip(self.sgd.param_groups, self.rates.values(), strict=True):
            group["lr"] = rate * share_left
            for x in group["params"]:
                nn.utils.clip_grad_norm_(x, longest / rate * x.numel() ** 0.5)
        self.sgd.step()
        with torch.no_grad():
            for kernel, momentum in self.momenta.items():
                assert kernel.grad is not None
                direction = kernel.grad + 0.6 * momentum.mul_(0.6).add_(kernel.grad)
                kernel.mul_(len(kernel) ** 0.5 / kernel.norm())
                kernel.sub_(0.24 * share_left * _orthogonalised(direction.flatten(1)).view(kernel.shape))


def _orthogonalised(x: torch.Tensor) -> torch.Tensor:
    x = x / (x.norm() + 1e-8)
    for _ in range(3):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def train(images: torch.Tensor, labels: torch.Tensor, epochs: int, batch_size: int = 400) -> QuickCNN:
    """On images [N, H, W, 3] in [0, 1]. It ends, as ours does, by recomputing BatchNorm's statistics."""
    network = QuickCNN(int(labels.max()) + 1).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.whiten(images[:batch_size].permute(0, 3, 1, 2))
    optimizer, starts, steps = Optimizer(network), torch.randint(2, (len(images),)), len(images) // batch_size
    for epoch in range(epochs):
        for step, rows in enumerate(torch.randperm(len(images)).split(batch_size)[:steps], epoch * steps):
            batch = shifted_and_flipped(images[rows], 2, (starts[rows] + epoch) % 2 == 1)
            optimizer.step(batch.permute(0, 3, 1, 2), labels[rows], 1 - step / (epochs * steps))
    torch.optim.swa_utils.update_bn(images[:2000].permute(0, 3, 1, 2).split(batch_size), network)
    return network.eval()


def shifted_and_flipped(images: torch.Tensor, reach: int, flips: torch.Tensor) -> torch.Tensor:
    (count, side, _, _), device = images.shape, images.device
    shifts = torch.randint(-reach, reach + 1, (2, count, 1), device=device)
    rows, columns = (torch.arange(side, device=device) + shifts).clamp(0, side - 1)
    columns = torch.where(flips[:, None], columns.flip(1), columns)
    return images[torch.arange(count, device=device)[:, None, None], rows[:, :, None], columns[:, None]]
