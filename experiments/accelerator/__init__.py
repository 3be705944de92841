"""Check calib_jax on this machine's accelerator, offline, and write a report that names the hardware."""
