"""Numerical solvers with static shapes, for use under jit and vmap."""
