"""The fit driver, the convergence loop, acceleration, restarts and local search."""
