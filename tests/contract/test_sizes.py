"""Memory use and accuracy on large inputs, and requests that exceed the memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import fa, gmm, ica, kmeans, pca, standardize, zca
from jaxunsup._engine import memory
from jaxunsup._engine.data.sharding import get_layout, get_shard_length
from tests.helpers import KEY

MB = 2**20
cpu_only = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="blocks are larger elsewhere"
)


def get_temporary_bytes(fit, shape):
    compiled = jax.jit(fit).lower(jax.ShapeDtypeStruct(shape, jnp.float32)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@cpu_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "shape", "max_bytes"),
    [
        (lambda x: kmeans.fit(KEY, x, 256, n_init=10), (1000000, 16), 100 * MB),
        (lambda x: kmeans.fit(KEY, x, 65536), (1000000, 16), 250 * MB),
        (lambda x: gmm.fit(KEY, x, 64), (1000000, 32), 100 * MB),
        (lambda x: gmm.fit(KEY, x, 640), (100000, 32), 600 * MB),
        (lambda x: fa.fit(KEY, x, 3), (64, 6830), 25 * MB),
        (lambda x: pca.fit(x, 3), (64, 6830), 10 * MB),
        (lambda x: pca.fit(x, 3), (200000, 300), 20 * MB),
        (lambda x: pca.fit(x, 3), (20000, 20000), 100 * MB),
        (lambda x: ica.fit(KEY, x), (1000000, 16), 100 * MB),
    ],
    ids=[
        "kmeans large n",
        "kmeans large k",
        "gmm large n",
        "gmm large k",
        "wide fa",
        "wide pca",
        "tall pca",
        "large pca",
        "ica",
    ],
)
def test_fit_has_no_n_by_k_or_d_by_d_temporary(fit, shape, max_bytes):
    assert get_temporary_bytes(fit, shape) < max_bytes


HUGE_SIZE = 10**6  # No machine has the memory for a square matrix of this size.


@pytest.mark.parametrize(
    ("call", "shape", "alternative"),
    [
        (lambda x: gmm.fit(KEY, x, 2), (50, HUGE_SIZE), 'covariance="diag"'),
        (
            lambda x: gmm.fit(KEY, x, 2, covariance="tied"),
            (50, HUGE_SIZE),
            'covariance="diag"',
        ),
        (lambda x: gmm.init(KEY, x, 2), (50, HUGE_SIZE), 'covariance="diag"'),
        (
            lambda x: gmm.Params(np.zeros(2), x, x).covariances,
            (2, HUGE_SIZE),
            r"scales\*\*2",
        ),
        (
            lambda x: fa.Params(x[0], x.T, x[0]).covariance,
            (2, HUGE_SIZE),
            "loadings and noise",
        ),
        (zca.fit, (50, HUGE_SIZE), "pca.fit"),
        (lambda x: ica.fit(KEY, x), (HUGE_SIZE, HUGE_SIZE), "smaller k"),
        (lambda x: kmeans.transform(kmeans.Params(x), x), (HUGE_SIZE, 2), "batches"),
        (lambda x: kmeans.fit(KEY, x, 2, max_iter=10**12), (50, 2), "Lower max_iter"),
    ],
)
def test_oversized_request_raises_before_compiling(call, shape, alternative):
    with pytest.raises(ValueError, match=f"GB.*{alternative}"):
        jax.eval_shape(call, jax.ShapeDtypeStruct(shape, jnp.float32))


def test_excessive_n_init_raises_on_any_machine():
    with pytest.raises(ValueError, match=r"n_init=2,000,000,000 .* Lower n_init"):
        kmeans.fit(KEY, np.eye(3), 2, n_init=2 * 10**9)


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_files


def request_gigabytes(count):
    memory.check_memory(count * 10**9, np.uint8, "The request", "Lower it.")


@cpu_only
@pytest.mark.parametrize(
    "files",
    [
        {"membership": "0::/", "memory.max": 1_500_000_000},
        {"membership": "0::/a/b", "a/b/memory.max": "max", "a/memory.max": 1_500_000_000},
        {
            "membership": "5:cpu:/\n4:memory:/docker/a\n0::/",
            "memory/memory.limit_in_bytes": 1_500_000_000,
        },
    ],
    ids=["version 2", "ancestor", "version 1"],
)
def test_cgroup_limit_bounds_available_memory(files, write_cgroup_files):
    write_cgroup_files(files)
    request_gigabytes(1)
    with pytest.raises(ValueError, match=r"2\.0 GB, and the cgroup's .* 1\.5 GB\. Lower"):
        request_gigabytes(2)


@cpu_only
def test_memory_limit_depends_on_lowering_platform(write_cgroup_files):
    write_cgroup_files({"membership": "0::/", "memory.max": 10**9})

    def request_memory(x):
        request_gigabytes(60)
        return x

    for function in (request_memory, jax.vmap(request_memory), jax.jacrev(request_memory)):
        for call in (function, jax.jit(function)):
            with pytest.raises(ValueError, match="60 GB, and the cgroup's"):
                call(np.ones(2))
    exported = jax.export.export(jax.jit(request_memory), platforms=["tpu"])(np.ones(2))
    assert exported.platforms == ("tpu",)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [(jax.P(("a", "b")), 10), (jax.P("a", "b"), 20), (jax.P(None, "a"), 80), (jax.P(), 80)],
)
def test_shard_length_follows_partition_spec(spec, expected):
    sharding = jax.NamedSharding(jax.sharding.AbstractMesh((4, 2), ("a", "b")), spec)
    x = jax.ShapeDtypeStruct((80, 8), jnp.float32, sharding=sharding)
    assert get_shard_length(80, get_layout(x)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 1])
def test_centroid_of_many_rows_is_accurate(noise, rng):
    x = 3.1 + noise * rng.standard_normal((2**24 + 2**22, 1), np.float32)
    fit = kmeans.fit_from(kmeans.Params(np.zeros((1, 1))), x)
    assert_allclose(fit.params.centroids[0], x.mean(0, np.float64), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("optimized_code")
@pytest.mark.parametrize("is_weighted", [True, False])
def test_sums_over_many_rows_are_accurate(is_weighted, rng):
    n = 2**24 + 2**22
    x = jnp.asarray(3.1 + rng.standard_normal((n, 1), np.float32))
    options = {"sample_weight": jnp.full(n, 0.1) if is_weighted else None}
    mean, variance = np.float64(x).mean(), np.float64(x).var()
    entropy = np.log(2 * np.pi * np.e * variance) / 2

    assert_allclose(
        np.ravel(standardize(x, **options)[1:]), [mean, variance**0.5], rtol=1e-5
    )
    assert_allclose(pca.fit(x, **options).params.variances, variance, rtol=1e-5)
    kmeans_fit = kmeans.fit(KEY, x, 1, **options)
    assert_allclose(kmeans_fit.params.centroids, mean, rtol=1e-5)
    losses = [kmeans_fit.loss, kmeans.loss(kmeans_fit.params, x, **options)]
    assert_allclose(losses, n * variance * (0.1 if is_weighted else 1), rtol=1e-5)
    fit = gmm.fit(KEY, x, 1, **options)
    assert_allclose(
        [fit.params.means.item(), fit.params.covariances.item()],
        [mean, variance],
        rtol=1e-5,
    )
    assert_allclose([fit.loss, gmm.loss(fit.params, x, **options)], entropy, rtol=1e-5)
