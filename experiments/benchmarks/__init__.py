"""Benchmarks of speed, memory and solution quality.

`cases`, `solvers`, `baselines`, `reference_losses` and `timing` are shared by the
benchmarks. Every other module is one benchmark.
"""
