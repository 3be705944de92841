"""Getting images through devices: meshes, batches, progress, image checks and resampling."""
