"""Implicit differentiation, GMRES, and derivatives at tied eigenvalues."""
