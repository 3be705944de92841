"""Taking a fit out of Python: as an ONNX graph, as a lookup table, or in words."""
