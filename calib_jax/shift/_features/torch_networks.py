"""A PyTorch module as a `Network`. This is imported only once a user has passed one."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from calib_jax._core.calling import as_function, held_logits
from calib_jax._core.rows import count_rows
from calib_jax._core.tensors import is_tensor, without_tensor
from calib_jax.shift._features.networks import Matched, Running, moments_of


class _SeenEnoughError(Exception):
    """Ends a forward pass early."""


class TorchNetwork:
    def __init__(self, module: torch.nn.Module) -> None:
        self.module = copy.deepcopy(module).eval()
        # Asking for the statistics, and not for a class, also finds torchvision's frozen BatchNorm.
        self.layers: dict[str, Any] = {
            name: part for name, part in self.module.named_modules() if getattr(part, "running_var", None) is not None
        }

    def copy(self) -> "TorchNetwork":
        return TorchNetwork(self.module)

    def running(self) -> dict[str, Running]:
        return {
            name: Running(*(np.array(without_tensor(x), np.float32) for x in (layer.running_mean, layer.running_var)))
            for name, layer in self.layers.items()
        }

    def set_running(self, layer: str, running: Running) -> None:
        self.layers[layer].running_mean.copy_(torch.tensor(running.mean))
        self.layers[layer].running_var.copy_(torch.tensor(running.variance))

    def norms(self) -> list[float]:
        floats = (x for x in self.module.state_dict().values() if is_tensor(x) and x.is_floating_point())
        return [float(np.linalg.norm(without_tensor(x).astype(float))) for x in floats]

    def calls(self, batch: Any) -> list[str]:
        calls: list[str] = []
        self._watch(batch, list(self.layers), lambda name, _: calls.append(name))
        return calls

    def moments(self, batch: Any, layers: Mapping[str, Running]) -> dict[str, np.ndarray]:
        found = {}

        def measure(name: str, inputs: torch.Tensor) -> None:
            running = Running(*(torch.tensor(x, device=inputs.device) for x in layers[name]))
            found[name] = without_tensor(torch.stack(moments_of(inputs.movedim(1, -1), count_rows(batch), running), 1))
            if len(found) == len(layers):
                raise _SeenEnoughError

        self._watch(batch, list(layers), measure)
        return found

    def logits(self, batch: Any) -> Any:
        return as_function(self.module)(batch)

    def _watch(self, batch: Any, layers: list[str], see: Callable[[str, torch.Tensor], None]) -> None:
        with contextlib.ExitStack() as hooks, contextlib.suppress(_SeenEnoughError):
            for name in layers:
                hook = functools.partial(lambda name, _, inputs: see(name, inputs[0]), name)
                hooks.enter_context(self.layers[name].register_forward_pre_hook(hook))
            as_function(self.module)(batch)


class MatchedModule(Matched, torch.nn.Module):
    """It is a module, so that a pipeline gives it what it would give the original."""

    def __init__(self, versions: Sequence[Sequence[TorchNetwork]], is_ensemble: bool) -> None:
        torch.nn.Module.__init__(self)
        self._versions = torch.nn.ModuleList(torch.nn.ModuleList(x.module for x in each) for each in versions)
        self._is_ensemble, self.variables = is_ensemble, None
        self.model = self._versions[-1] if is_ensemble else versions[-1][0].module
        self.eval()

    def forward(self, batch: Any) -> Any:
        versions: Any = self._versions
        logits = [torch.stack([_logits(member, batch) for member in members]) for members in versions]
        mean = torch.stack(logits).mean(0)
        return mean if self._is_ensemble else mean[0]


def _logits(module: torch.nn.Module, batch: Any) -> torch.Tensor:
    output = held_logits(as_function(module)(batch))
    return output.float() if output.element_size() < 4 else output
