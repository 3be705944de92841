"""Post-hoc calibrators.

Each `fit_*` takes validation logits [N, C], integer labels [N] and optional row `weights`, and returns a
`Calibrator`. N may be any leading shape, such as the pixels of a batch. `fit_temperature_streamed` takes the
rows in batches instead.
"""

from calib_jax.calibrators._affine import AffineScaling, fit_dirichlet, fit_matrix, fit_vector
from calib_jax.calibrators._bayesian import BayesianAverage, fit_bayesian
from calib_jax.calibrators._chain import Chain, fit_chain, fit_identity
from calib_jax.calibrators._ensemble_temperature import EnsembleTemperatureScaling, fit_ensemble_temperature
from calib_jax.calibrators._histogram import HistogramBinning, fit_histogram
from calib_jax.calibrators._isotonic import IsotonicRegression, fit_isotonic, fit_multiclass_isotonic
from calib_jax.calibrators._methods import METHODS
from calib_jax.calibrators._sigmoid import SigmoidScaling, fit_beta, fit_platt
from calib_jax.calibrators._streamed import fit_temperature_streamed
from calib_jax.calibrators._structured_matrix import StructuredMatrixScaling, fit_structured_matrix
from calib_jax.calibrators._temperature import TemperatureScaling, fit_temperature
from calib_jax.calibrators._venn_abers import VennAbers, fit_venn_abers

__all__ = [
    "METHODS",
    "AffineScaling",
    "BayesianAverage",
    "Chain",
    "EnsembleTemperatureScaling",
    "HistogramBinning",
    "IsotonicRegression",
    "SigmoidScaling",
    "StructuredMatrixScaling",
    "TemperatureScaling",
    "VennAbers",
    "fit_bayesian",
    "fit_beta",
    "fit_chain",
    "fit_dirichlet",
    "fit_ensemble_temperature",
    "fit_histogram",
    "fit_identity",
    "fit_isotonic",
    "fit_matrix",
    "fit_multiclass_isotonic",
    "fit_platt",
    "fit_structured_matrix",
    "fit_temperature",
    "fit_temperature_streamed",
    "fit_vector",
    "fit_venn_abers",
]
