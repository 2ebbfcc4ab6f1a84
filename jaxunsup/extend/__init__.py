"""Custom models: a complete EM fit from three functions, and tools for other algorithms.

Examples:
    Fit the rate of an exponential distribution:

    >>> import jax.numpy as jnp
    >>> def init_params(key, x, sample_weight, k):
    ...     return {"rate": jnp.ones(())}
    >>> def compute_statistics(params, x, sample_weight):
    ...     losses = params["rate"] * x[:, 0] - jnp.log(params["rate"])
    ...     return sample_weight @ losses, sample_weight @ x[:, 0]
    >>> def update_params(params, mean):
    ...     return {"rate": 1 / mean}
    >>> model = jaxunsup.extend.EMModel(init_params, compute_statistics, update_params)
    >>> fit = model.fit(jax.random.key(0), [[1.0], [3], [8]], 1)
    >>> round(float(fit.params["rate"]), 4)
    0.25
"""

from jaxunsup.extend._em import EMModel
from jaxunsup.extend._functions import (
    attach_implicit_root,
    iterate,
    run_restarts,
    sum_blocks,
)

__all__ = ["EMModel", "attach_implicit_root", "iterate", "run_restarts", "sum_blocks"]
