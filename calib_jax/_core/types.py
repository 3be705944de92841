"""Names for arrays in annotations."""

from typing import Any

import jax

Array = jax.Array
ArrayLike = Any  # a JAX or NumPy array, or nested lists of numbers
