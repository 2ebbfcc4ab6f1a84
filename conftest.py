"""Settings for the tests and for the examples in docstrings and docs."""

import gc
import os
import tempfile
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest

import jaxunsup

# Compiling is most of the suite's time. This keeps XLA's own passes and skips LLVM's.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Two devices, so that sharded code really exchanges data.
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# Tracing allocates many objects that stay alive, which frequent collections only rescan.
gc.set_threshold(100_000, 50, 100)

# Hypothesis gets no deadline, since examples compile, and writes no database.
_BASE_SETTINGS = hypothesis.settings(
    deadline=None, database=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.register_profile(
    "seeded", _BASE_SETTINGS, derandomize=True, max_examples=20
)
hypothesis.settings.register_profile(
    "thorough", _BASE_SETTINGS, derandomize=False, max_examples=400
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Give the workers one compilation cache. It starts empty unless the caller set one."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        directory = tempfile.TemporaryDirectory()
        config.add_cleanup(directory.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = directory.name
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])


@pytest.fixture(autouse=True)
def _add_doctest_names(doctest_namespace):
    models = {
        name: getattr(jaxunsup, name)
        for name in ("fa", "gmm", "ica", "kmeans", "metrics", "pca", "selection", "zca")
    }
    doctest_namespace.update(models, jax=jax, jaxunsup=jaxunsup, np=np)


@pytest.fixture(autouse=True)
def _release_compiled_code():
    """Clear JAX's caches before the process reaches Linux's limit of 65530 memory maps."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40000:
        jax.clear_caches()


@pytest.fixture
def optimized_code(monkeypatch):
    """Enable LLVM's optimizer, for a test whose fits run for longer than they compile."""
    monkeypatch.setenv("XLA_FLAGS", "")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
