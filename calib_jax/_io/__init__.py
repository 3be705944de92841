"""Files: atomic writes, NumPy archives, saved objects, tables, and the identity of settings."""
