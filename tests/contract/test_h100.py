"""The fits, compiled for an H100 without needing one. Run with `-m h100`."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.topologies import get_topology_desc
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxunsup import fa, gmm, ica, kmeans, pca
from tests.helpers import KEY

pytestmark = pytest.mark.h100

DEVICE_INFO = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3352 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    **{f"block_dim_limit_{a}": 2**b - 1 for a, b in zip("xyz", (31, 16, 16), strict=True)},
    **{f"thread_dim_limit_{a}": b for a, b in zip("xyz", (1024, 1024, 64), strict=True)},
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}


def compile_for_h100(function, shape, dtype, device_count=1):
    fields = " ".join(f"{name}: {value}" for name, value in DEVICE_INFO.items())
    config = f'platform_name: "CUDA" gpu_device_info {{ {fields} }}'
    devices = get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{device_count}"
    ).devices
    mesh = Mesh(
        devices, ("rows",), (AxisType.Explicit if device_count > 1 else AxisType.Auto,)
    )
    x = jax.ShapeDtypeStruct(
        shape, dtype, sharding=NamedSharding(mesh, PartitionSpec("rows"))
    )
    return jax.jit(function).lower(x).compile()


def get_temporary_bytes(*args):
    return compile_for_h100(*args).memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "fit",
    [
        lambda x: kmeans.fit(KEY, x, 1024),
        lambda x: gmm.fit(KEY, x, 1024, covariance="diag"),
        lambda x: gmm.fit(KEY, x, 4, refine=False),
        lambda x: fa.fit(KEY, x, 8),
        lambda x: pca.fit(x, 8),
        lambda x: ica.fit(KEY, x),
    ],
    ids=["kmeans", "gmm diag", "gmm full", "fa", "pca", "ica"],
)
def test_fit_has_no_copy_of_bfloat16_data_and_no_n_by_k_buffer(fit):
    n, d = 2**25, 128
    # The limit is half of the data's size, and n * k / 8 bytes for k = 1024.
    assert get_temporary_bytes(fit, (n, d), jnp.bfloat16) < n * d


def run_fused_lloyd(x, k):
    return kmeans.fit_from(kmeans.Params(jnp.ones((k, x.shape[1]))), x, fused=True)


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "device_count"),
    [
        (lambda x: run_fused_lloyd(x, 64), (10**6, 64), jnp.float32, 1),
        (lambda x: run_fused_lloyd(x, 4096), (10**6 + 2, 128), jnp.bfloat16, 2),
        (
            lambda x: kmeans.fit(KEY, x, 16, n_init=256, refine=False, fused=True),
            (10**4, 3),
            jnp.float16,
            1,
        ),
    ],
    ids=["with sums", "sharded", "restarts"],
)
def test_fused_kernel_compiles(function, shape, dtype, device_count):
    assert "mosaic_gpu" in compile_for_h100(function, shape, dtype, device_count).as_text()
