"""Array types, input checks, the guard, numerics and solvers: what everything else is built on."""
