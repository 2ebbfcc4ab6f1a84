"""Runnable experiments, each configured by a TOML file in configs/.

`textbook` demonstrates properties of the algorithms, and `benchmarks` measures speed and
solution quality. The other modules are the runner and the data loaders that both use.
"""
