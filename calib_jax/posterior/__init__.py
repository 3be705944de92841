"""Members without training several networks. Their logits [K, N, C] suit every pool, calibrator and decision."""

from calib_jax.posterior._dropout import dropout_predictor
from calib_jax.posterior._laplace import Laplace, fit_laplace
from calib_jax.posterior._one_network import BatchEnsemble, BatchEnsembleConv, BatchEnsembleDense, distil
from calib_jax.posterior._swag import sample_swag, swag

__all__ = [
    "BatchEnsemble",
    "BatchEnsembleConv",
    "BatchEnsembleDense",
    "Laplace",
    "distil",
    "dropout_predictor",
    "fit_laplace",
    "sample_swag",
    "swag",
]
