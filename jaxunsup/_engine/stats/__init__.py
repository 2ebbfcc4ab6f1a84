"""Column statistics, robust scale, eigendecomposition and running statistics."""
