"""The one table of methods, which selection, the command, the studies and the tests read."""

import dataclasses
import math
from collections.abc import Mapping
from types import MappingProxyType

from calib_jax.base import Fit
from calib_jax.calibrators._affine import fit_dirichlet, fit_matrix, fit_vector
from calib_jax.calibrators._bayesian import fit_bayesian
from calib_jax.calibrators._chain import fit_chain, fit_identity
from calib_jax.calibrators._ensemble_temperature import fit_ensemble_temperature
from calib_jax.calibrators._histogram import fit_histogram
from calib_jax.calibrators._isotonic import fit_isotonic, fit_multiclass_isotonic
from calib_jax.calibrators._sigmoid import fit_beta, fit_platt
from calib_jax.calibrators._structured_matrix import fit_structured_matrix
from calib_jax.calibrators._temperature import fit_temperature
from calib_jax.calibrators._venn_abers import fit_venn_abers


@dataclasses.dataclass(frozen=True)
class Method:
    """A row of `METHODS`: the `.fit`, a short `.label` for tables, and whether it `.keeps_top_class`."""

    fit: Fit
    label: str
    keeps_top_class: bool = False
    # When "auto" lets it challenge the Bayesian average: given this many rows a class, and at these class counts.
    # Never for an isotonic method, whose steps lie at cases' scores and so would store those cases.
    _rows_a_class: float = math.inf
    _classes: tuple[float, float] = (2, math.inf)

    def _is_worth_trying(self, rows: int, classes: int) -> bool:
        return rows >= self._rows_a_class * classes and self._classes[0] <= classes <= self._classes[1]


# From the simplest to the most flexible.
METHODS: Mapping[str, Method] = MappingProxyType(
    {
        "none": Method(fit_identity, "uncalibrated", keeps_top_class=True),
        "temperature": Method(fit_temperature, "TS", keeps_top_class=True),
        "ensemble-temperature": Method(fit_ensemble_temperature, "ETS", keeps_top_class=True),
        "bayesian": Method(fit_bayesian, "Bayesian"),
        "platt": Method(fit_platt, "Platt"),
        "vector": Method(fit_vector, "vector"),
        "beta": Method(fit_beta, "beta"),
        "multiclass-isotonic": Method(fit_multiclass_isotonic, "IRM", keeps_top_class=True),
        "structured-matrix": Method(fit_structured_matrix, "SMS", _rows_a_class=20, _classes=(3, 100)),
        "dirichlet": Method(fit_dirichlet, "Dirichlet"),
        "matrix": Method(fit_matrix, "matrix"),
        "histogram": Method(fit_histogram, "histogram"),
        "venn-abers": Method(fit_venn_abers, "Venn-Abers"),
        "isotonic": Method(fit_isotonic, "IR"),
        "temperature+isotonic": Method(fit_chain, "TS + IR"),
    }
)
"""Every method by name, with its `.fit`, a short `.label`, and whether it `.keeps_top_class`."""
