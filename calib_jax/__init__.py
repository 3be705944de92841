"""Calibrated confidence for classifiers, in JAX. Functions take logits and return log-probabilities."""

import lazy_loader

__version__ = "0.4.0"

# The names in __init__.pyi load on first use, so that `calib-jax --help` need not wait for JAX, nor a metric for Flax.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
