"""An evaluation, a comparison or a monitor's replay as one HTML file that works offline."""

from calib_jax.report._page import write_html

__all__ = ["write_html"]
