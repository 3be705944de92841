"""The studies and benchmarks. They compose the public interface of calib_jax."""
