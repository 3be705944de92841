"""Running exported graphs in ONNX Runtime."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import calib_jax as cj


class Exported:
    """Call it with the input, for the outputs by name."""

    def __init__(self, fitted, **options):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        with tempfile.TemporaryDirectory() as folder:
            cj.export_onnx(Path(folder) / "fit.onnx", fitted, **options)
            self.session = onnxruntime.InferenceSession(Path(folder) / "fit.onnx", settings)
        self.metadata = self.session.get_modelmeta().custom_metadata_map
        self.dtype = options.get("dtype", np.float32)

    def __call__(self, logits, **others):
        values = self.session.run(None, {"logits": np.asarray(logits, self.dtype), **others})
        return {output.name: x for output, x in zip(self.session.get_outputs(), values, strict=True)}

    def first(self, logits, **others):
        return next(iter(self(logits, **others).values()))


def awkward(logits):
    """As many rows, of which most are saturated, tied, shifted, masked or hold -inf."""
    x = np.array(logits, np.float32)
    x[..., 10:20, :] *= 10
    x[..., 20:30, :] *= 1e3
    x[..., 30:35, :] *= 1e30
    x[..., 35:40, :] = 0
    x[..., 40:50, :] = x[..., 40:50, :].round() / 2
    x[..., 50:55, :2] = x[..., 50:55, :].max(axis=-1, keepdims=True)
    x[..., 55:60, :] += 50
    x[..., 60:65, :] *= 1e-6
    x[..., 85:90, 1] = -1e4
    others = x[..., 65:85, :] < x[..., 65:85, :].max(axis=-1, keepdims=True)
    x[..., 65:85, :][others & (np.random.default_rng(0).random(others.shape) < 0.7)] = -np.inf
    return x


def spoilt(logits):
    """Rows 1, 2 and 3 are illegal, in the first member if there are several."""
    x = np.array(logits, np.float32)
    first = x[(0,) * (x.ndim - 2)]
    first[1, -1], first[2, 0], first[3] = np.nan, np.inf, -np.inf
    return x
