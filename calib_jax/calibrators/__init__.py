"""Post-hoc calibrators.

Each `fit_*` takes validation logits [N, C], integer labels [N] and optional row `weights`, and returns a
callable pytree that maps logits [..., C] to log-probabilities. Fits work under `jax.jit` and `jax.vmap`.
"""

from calib_jax.calibrators._affine import fit_dirichlet, fit_matrix, fit_vector
from calib_jax.calibrators._chain import fit_chain, fit_identity
from calib_jax.calibrators._ensemble_temperature import fit_ensemble_temperature
from calib_jax.calibrators._histogram import fit_histogram
from calib_jax.calibrators._isotonic import fit_isotonic, fit_multiclass_isotonic
from calib_jax.calibrators._sigmoid import fit_beta, fit_platt
from calib_jax.calibrators._temperature import fit_temperature

__all__ = [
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
    "fit_temperature",
    "fit_vector",
]
