"""The main job, on logits: split, calibrate, decide, remember the site, and adapt. Models and pipelines share it."""
