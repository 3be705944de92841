"""ONNX graphs, with a small builder for each kind of fit."""
