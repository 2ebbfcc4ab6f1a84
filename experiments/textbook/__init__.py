"""Experiments that demonstrate properties of the algorithms, with tables and figures."""
