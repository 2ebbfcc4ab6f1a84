"""Stages use the algorithms of the platform for which they are lowered."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_allclose

from jaxunsup import extend, kmeans, pca, zca
from jaxunsup._engine import backend
from jaxunsup._engine.backend import get_platform, use_platform
from jaxunsup._engine.compilation import compiled
from tests.helpers import make_blobs

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU host")
FACTORS = {"cpu": 2.0, "gpu": 3.0, "tpu": 5.0}
X = np.linspace(0.1, 1, 6, dtype=np.float32).reshape(2, 3)


def compute_results(x, y, factor):
    """The middle result depends on `y` alone, and the last two have no tangent."""
    return jnp.sin(factor * x) * y, y * factor, x.argmax(), jax.lax.stop_gradient(x).sum()


@compiled
def run_stage(x, y):
    return compute_results(x, y, FACTORS[get_platform()])


def as_scalar_function(function):
    return lambda x: function(x, x[::-1])[0].sum()


TRANSFORMATIONS = {
    "jit": lambda f: jax.jit(f)(X, X),
    "grad": lambda f: jax.grad(as_scalar_function(f))(X),
    "grad of jit": lambda f: jax.jit(jax.grad(jax.jit(as_scalar_function(f))))(X),
    "jvp": lambda f: jax.jvp(lambda x: f(x, X), (X,), (X,)),
    "hessian": lambda f: jax.jit(jax.hessian(as_scalar_function(f)))(X),
    "reverse twice": lambda f: jax.jit(jax.jacrev(jax.grad(as_scalar_function(f))))(X),
    "checkpoint": lambda f: jax.jit(jax.grad(jax.checkpoint(as_scalar_function(f))))(X),
    "vmap": lambda f: jax.vmap(f, (1, None), (0, None, 0, 0))(X, X[:, 0]),
    "grad of vmap": lambda f: jax.grad(as_scalar_function(jax.vmap(f)))(X),
    "grad of scan": lambda f: jax.grad(
        lambda x: jax.lax.map(as_scalar_function(f), x).sum()
    )(X),
}


def get_numeric_leaves(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if leaf.dtype != jax.dtypes.float0]


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_stage_traced_for_gpu_is_retraced_for_cpu(name):
    expected = TRANSFORMATIONS[name](functools.partial(compute_results, factor=2.0))
    with use_platform("gpu"):
        actual = TRANSFORMATIONS[name](run_stage)
    chex.assert_trees_all_close(*map(get_numeric_leaves, (actual, expected)), atol=1e-5)


def test_loop_is_differentiable_inside_user_shard_map():
    @compiled
    def sum_powers(scale, x):
        return jax.lax.fori_loop(0, 3, lambda _, total: total * scale + x.sum(), 0.0)

    def sum_shards(scale, x):
        return jax.lax.psum(sum_powers(scale, x), "rows")

    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("rows")), "out_specs": jax.P()}
    function = jax.value_and_grad(jax.shard_map(sum_shards, mesh=mesh, **specs))
    x = np.arange(3.0 * mesh.size, dtype=np.float32)
    assert_allclose(jax.jit(function)(2.0, x), np.array([7, 5]) * x.sum())


def test_stage_is_traced_only_for_lowering_platforms():
    platforms = []

    @compiled
    def record_platform(x):
        platforms.append(get_platform())
        return x * x

    function = jax.jit(jax.vmap(jax.grad(record_platform)))
    function.lower(X[0])
    assert platforms == ["cpu"]
    jax.export.export(function, platforms=["tpu"])(X[0])
    assert platforms == ["cpu", "tpu"]


def test_multi_platform_export_contains_program_for_each_platform():
    with use_platform("gpu"):
        function = jax.jit(lambda x: run_stage(x, x)[1])
        exported = jax.export.export(function, platforms=["tpu", "cpu", "cuda"])(X)
    assert_allclose(exported.call(X), 2 * X)
    assert all(f"{factor:e}" in exported.mlir_module() for factor in FACTORS.values())


def test_closure_over_tracer_uses_lowering_platform():
    @jax.jit
    def sum_scaled(scale):
        def compute_sum(_, x, weight):
            return FACTORS[get_platform()] * scale * weight @ x[:, 0]

        return extend.sum_blocks(compute_sum, None, X)

    with use_platform("gpu"):
        assert_allclose(sum_scaled(7.0), 14 * X[:, 0].sum(), rtol=1e-6)


def test_committed_arrays_select_the_platform():
    def get_factor(x):
        def compute_sum(_, x, weight):
            return FACTORS[get_platform()] * weight.sum() / len(X)

        return extend.sum_blocks(compute_sum, None, x)

    with use_platform("gpu"):
        assert get_factor(X) == FACTORS["gpu"]
        assert get_factor(jax.device_put(X, jax.devices("cpu")[0])) == FACTORS["cpu"]


def find_operations(function, platform, *args):
    """Return the operations that reveal an algorithm or a block size, with their types."""
    text = jax.export.export(jax.jit(function), platforms=[platform])(*args).mlir_module()
    pattern = r"stablehlo\.(dot_general|dynamic_slice|custom_call).* -> (.*?) loc"
    return {*re.findall(pattern, text), *re.findall(r"stablehlo\.(?:scatter|sort)", text)}


@pytest.mark.parametrize(
    ("function", "platform"),
    [
        (lambda x: jax.tree.leaves(zca.fit(x)), "tpu"),
        (lambda x: kmeans.step(kmeans.Params(x[:200]), x).centroids, "cuda"),
    ],
    ids=["zca", "kmeans"],
)
def test_export_uses_algorithms_and_block_sizes_of_target(function, platform):
    x = jax.ShapeDtypeStruct((100000, 16), jnp.float32)
    actual = find_operations(function, platform, x)
    with use_platform(backend.LOWERING_PLATFORMS[platform]):
        assert actual == find_operations(function, platform, x)
    assert actual != find_operations(function, "cpu", x)


@pytest.mark.slow
def test_sharded_fit_and_gradient_are_retraced(rng):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (AxisType.Explicit,))
    x = jax.device_put(make_blobs(rng)[0], jax.NamedSharding(mesh, jax.P("rows")))

    def run():
        return jax.jit(jax.value_and_grad(lambda x: pca.fit(x, 2).params.variances[0]))(x)

    with use_platform("gpu"):
        actual = run()
    chex.assert_trees_all_close(actual, run(), rtol=1e-5, atol=1e-7)
