"""Fit a memory-mapped file that is larger than the process's memory limit."""

import dataclasses
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

import jax
import numpy as np

import jaxunsup
from experiments.compilation import run_in_fresh_process
from experiments.config import ConfigError, PositiveInt
from experiments.report import print_platform, print_table, track_progress

Model = Literal["kmeans", "gmm", "fa", "pca", "ica"]

_MB = 2**20
_WRITE_BLOCK_ROWS = 2**16  # Bounds the memory used to generate the file.


@dataclasses.dataclass(frozen=True)
class Config:
    cap_mb: PositiveInt
    file_mb: PositiveInt
    d: PositiveInt
    k: PositiveInt
    models: list[Model]


def run(config: Config) -> None:
    if sys.platform != "linux":
        raise ConfigError("the memory limit 'cap_mb' needs Linux")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "x.npy")
        n = _write_sorted_clusters(path, config)
        # One process per model: the limit can't be raised, and compiled code is not freed.
        rows = [
            run_in_fresh_process(_fit_with_memory_limit, path, config, model)
            for model in track_progress(config.models, "Fitting")
        ]
    print_platform()
    print(f"{n:,} x {config.d}: {config.file_mb} MB, under a cap of {config.cap_mb} MB\n")
    print_table(["model", "status", "passes", "seconds", "loading it whole"], rows)


def _write_sorted_clusters(path: Path, config: Config) -> int:
    """Write overlapping heavy-tailed clusters, sorted by label. Return the row count."""
    rng, d, n = np.random.default_rng(0), config.d, config.file_mb * _MB // (4 * config.d)
    centers = np.float32(6 / d**0.5 * rng.normal(size=(config.k, d)))
    x = np.lib.format.open_memmap(path, "w+", np.float32, (n, d))
    for start in track_progress(range(0, n, _WRITE_BLOCK_ROWS), "Writing"):
        block = x[start : start + _WRITE_BLOCK_ROWS]
        noise = rng.standard_exponential((2, *block.shape), np.float32)
        labels = np.arange(start, start + len(block)) * config.k // n
        block[:] = centers[labels] + (noise[0] - noise[1]) / 2
    x.flush()
    return n


def _fit_with_memory_limit(path: Path, config: Config, name: Model) -> list[str]:
    """Limit all private memory. The file's pages are exempt: the kernel can evict them."""
    import resource  # Not available on Windows.

    resource.setrlimit(resource.RLIMIT_DATA, (config.cap_mb * _MB,) * 2)
    x, pass_count = np.load(path, mmap_mode="r"), 0

    def get_batches() -> list[np.ndarray]:
        nonlocal pass_count
        pass_count += 1
        return [x]

    key_args = () if name == "pca" else (jax.random.key(0),)
    # The centers of k clusters span k - 1 dimensions.
    k = config.k if name in ("kmeans", "gmm") else config.k - 1
    start = time.perf_counter()
    fit = getattr(jaxunsup, name).fit_stream(
        *key_args, get_batches, k, progress=sys.stderr.isatty()
    )
    seconds = time.perf_counter() - start
    try:
        allocation_result = f"{np.empty_like(x).nbytes // _MB} MB fit"
    except MemoryError:
        allocation_result = "MemoryError"
    status = jaxunsup.Status(int(fit.status)).name
    return [name, status, str(pass_count), f"{seconds:.0f}", allocation_result]
