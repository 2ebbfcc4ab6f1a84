"""The cache of compiled programs."""

import gc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxunsup._engine import compilation
from tests.helpers import record_compilations


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_cache_limit_releases_only_library_programs(monkeypatch):
    def count_maps():
        gc.collect()
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    cache = compilation._ProgramCache()
    monkeypatch.setattr(compilation, "program_cache", cache)
    monkeypatch.setattr(compilation, "MAX_CACHED_EQUATIONS", 100)

    @compilation.compiled
    def normalize(x):
        for shift in range(10):
            x = jnp.sin(x + shift) / jnp.abs(x).max()
        return x

    application = jax.jit(lambda x: x + 1)
    application(1.0)
    counts = []
    for size in range(1, 13):
        normalize(np.ones(size, np.float32)).block_until_ready()
        counts.append(count_maps())
        assert cache.equation_count < 200
    assert max(counts[6:]) <= max(counts[:6]) + 5
    assert max(counts) - min(counts) > 10
    with record_compilations() as names:
        application(2.0)
    assert names == []
