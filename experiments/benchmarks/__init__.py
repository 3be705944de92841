"""Side-by-side timings against other libraries, and other measurements too slow for the tests."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers may need the same GPU
