"""Moved to `_core.formats`."""

from calib_jax._core.formats import write_table

__all__ = ["write_table"]
