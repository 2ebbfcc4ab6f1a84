"""One of two JAX processes with two devices each: `python -m tests.processes ADDRESS ID`.

It runs the fits on data split between the processes, and prints the results as JSON.
"""

import json
import sys

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxunsup
from jaxunsup import fa, gmm, ica, kmeans, pca

K, D, KEY_COUNT = 3, 8, 4
FITS = {
    "kmeans": lambda key, x, **options: kmeans.fit(key, x, K, n_init=1, **options),
    "gmm": lambda key, x, **options: gmm.fit(key, x, K, n_init=1, **options),
    "fa": lambda key, x, **options: fa.fit(key, x, 2, n_init=1, **options),
    "pca": lambda _, x, **options: pca.fit(x, K, **options),
    "ica": lambda key, x, **options: ica.fit(key, x, 2, n_init=1, **options),
}


def make_data():
    rng = np.random.default_rng(0)
    centers = 6 * rng.normal(size=(K, D))
    return np.float32(centers[np.arange(400) % K] + rng.laplace(size=(400, D)))


def split_key():
    return jax.random.split(jax.random.key(0), KEY_COUNT)


@jax.jit
def compute_scale_gradient(x, weight):
    """Return the derivative of PCA's loss with respect to each column's log scale."""
    return (jax.grad(lambda x: pca.fit(x, K, sample_weight=weight).loss)(x) * x).sum(0)


def compute_results(x, weight, compute_restart_losses):
    """Return each model's fit, and `compute_restart_losses(fit)` if it takes a key."""
    results = {}
    for name, fit in FITS.items():
        result = fit(jax.random.key(0), x, sample_weight=weight)
        results[name] = np.concatenate([np.ravel(a) for a in (result.loss, *result.params)])
        if name != "pca":
            results[f"{name} restarts"] = compute_restart_losses(fit)
    return results


def main(address, process_id):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        process_id,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    x = make_data()
    rows, weight = jaxunsup.shard(np.split(x, [151])[process_id], local=True)
    mesh = jax.make_mesh((2, 2), ("restarts", "rows"), (AxisType.Explicit,) * 2)
    keys = jax.jit(
        split_key, out_shardings=NamedSharding(mesh, PartitionSpec("restarts"))
    )()
    mesh_rows = jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows")))

    def compute_restart_losses(fit):
        fits = jax.jit(jax.vmap(fit, (0, None)))(keys, mesh_rows)
        jaxunsup.check(fits)
        return process_allgather(fits.loss, tiled=True)

    results = compute_results(rows, weight, compute_restart_losses)
    results["gradient"] = np.asarray(compute_scale_gradient(*jaxunsup.shard(x)))
    with pytest.raises(ValueError, match="same columns"):
        jaxunsup.shard(x[:, process_id:], local=True)
    print(json.dumps({name: values.tolist() for name, values in results.items()}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
