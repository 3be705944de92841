"""Members without training several networks. Their logits [K, N, C] suit every pool, calibrator and decision."""

from calib_jax.posterior._swag import sample_swag, swag

__all__ = ["sample_swag", "swag"]
