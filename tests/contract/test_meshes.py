"""Fits on several devices and processes give the same result, and never gather the data."""

import json
import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxunsup
from jaxunsup import fa, gmm, ica, kmeans, pca, zca
from tests import processes
from tests.helpers import KEY, get_matmul_precisions, make_blobs, make_factor_data

pytestmark = pytest.mark.slow
needs_two_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")

PROJECT_ROOT = Path(__file__).parents[2]
K, D = 3, 12


class Collective(NamedTuple):
    size: int  # the number of elements that each device receives
    kind: str
    op_name: str


def create_row_sharding(axis_type=AxisType.Explicit):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (axis_type,))
    return NamedSharding(mesh, PartitionSpec("data"))


def create_abstract_rows(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=create_row_sharding())


def find_collectives(compiled):
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    pattern = rf'= (.*?) ({kinds})(?:-start)?\(.*?op_name="(.*?)"'
    matches = re.findall(pattern, compiled.as_text())
    assert matches or jax.device_count() == 1

    def count_elements(types):
        shapes = re.findall(r"\[([\d,]*)\]", types)
        return sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)

    return [Collective(count_elements(types), kind, name) for types, kind, name in matches]


def with_gradient(fit):
    """Return the jitted value and gradients of a scalar that depends on every field."""

    def sum_fields(inputs):
        result = fit(*inputs)
        return result.loss + sum(leaf.sum() for leaf in result.params)

    return jax.jit(lambda *inputs: jax.value_and_grad(sum_fields)(inputs))


# There are far more clusters than columns, so an n x k buffer exceeds the memory limit.
@pytest.mark.parametrize(
    ("fit", "d", "is_weighted"),
    [
        (lambda x, w: kmeans.fit(KEY, x, 256, n_init=1, sample_weight=w), 2, True),
        (lambda x, w: gmm.fit(KEY, x, 256, n_init=1, sample_weight=w), 2, True),
        (lambda x, w: fa.fit(KEY, x, 2, n_init=1, sample_weight=w), 32, True),
        (lambda x, _: pca.fit(x, 2), 6, False),
        (lambda x, w: pca.fit(x, 2, solver="iterative", sample_weight=w), 32, True),
        (lambda x, _: ica.fit(KEY, x, 2, n_init=1), 32, False),
        (lambda x, w: zca.fit(x, sample_weight=w), 32, True),
    ],
    ids=["kmeans", "gmm", "fa", "pca", "iterative pca", "ica", "zca"],
)
def test_gradient_has_bounded_communication_and_memory_at_full_precision(
    fit, d, is_weighted
):
    shard_length = 2**19
    n = shard_length * jax.device_count()
    weight = create_abstract_rows(n) if is_weighted else None
    traced = with_gradient(fit).trace(create_abstract_rows(n, d), weight)
    precisions = set(get_matmul_precisions(traced.jaxpr.jaxpr))
    assert precisions == {(jax.lax.Precision.HIGHEST,) * 2}
    compiled = traced.lower().compile()
    assert max((each.size for each in find_collectives(compiled)), default=0) < n / 4
    # Storing anything per row and iteration would exceed this limit on each device.
    element_count = compiled.memory_analysis().temp_size_in_bytes / 4
    assert element_count < shard_length * (8 * d + 48)


@needs_two_devices
@pytest.mark.parametrize("solver", ["eigh", "svd"])
def test_wide_data_is_not_gathered(solver, rng):
    x = make_factor_data(rng, 96, 4001, k=4)
    sharded = jax.device_put(x, create_row_sharding())
    function = with_gradient(lambda x: pca.fit(x, 2, solver=solver))
    compiled = function.lower(sharded).compile()
    for size, kind, _ in find_collectives(compiled):
        assert size < x.size / (1.9 if kind == "all-to-all" else 8)
    results = map(jax.tree.leaves, (compiled(sharded), function(x)))
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-3 * np.abs(expected).max())


@needs_two_devices
def test_auto_sharding_is_correct_under_jit_and_explicit_axes_avoids_gather(rng):
    x, sharding = make_factor_data(rng, 2**16, 12), create_row_sharding(AxisType.Auto)

    def compute_loss(x):
        return pca.fit(x, 2).loss

    def compute_explicit_loss(x):
        return jax.sharding.explicit_axes(compute_loss, in_sharding=(sharding.spec,))(x)

    with jax.set_mesh(sharding.mesh):
        sharded = jax.device_put(x, sharding)
        explicit = jax.jit(compute_explicit_loss).lower(sharded).compile()
        losses = [jax.jit(compute_loss)(sharded), explicit(sharded)]
    assert max(find_collectives(explicit)).size < len(x) / 4
    assert_allclose(losses, compute_loss(x), rtol=1e-5)


@needs_two_devices
@pytest.mark.parametrize(
    ("model", "options", "expected_size"),
    [
        (kmeans, {}, K * (D + 2) + 1),
        (gmm, {"covariance": "full"}, K * (D * D + D + 1) + 3),
        (gmm, {"covariance": "diag"}, K * (2 * D + 1) + 3),
        (ica, {}, K * (2 * K + 3)),
        (fa, {}, 0),
    ],
    ids=["kmeans", "full", "diag", "ica", "fa"],
)
def test_communication_per_iteration_matches_manual(model, options, expected_size):
    params = jax.eval_shape(lambda: model.init(KEY, jnp.ones((100, D)), K, **options))
    compiled = (
        jax.jit(model.fit_from).lower(params, create_abstract_rows(4096, D)).compile()
    )
    sizes = [
        size
        for size, _, op_name in find_collectives(compiled)
        if "while" in op_name and "branch" not in op_name
    ]
    assert sum(sizes) == expected_size


@needs_two_devices
def test_local_shard_equals_global_shard_in_single_process(rng):
    x = make_factor_data(rng, 101)
    results = jaxunsup.shard(x, local=True), jaxunsup.shard(x)
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected)


def run_concurrently(commands, working_directory):
    """Run Python with each of `commands` as arguments, on CPUs, and return the outputs."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(PROJECT_ROOT)}
    children = [
        subprocess.Popen(
            [sys.executable, *command],
            cwd=working_directory,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for command in commands
    ]
    try:
        outputs = [child.communicate(timeout=600)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    assert not any(child.returncode for child in children)
    return outputs


@pytest.fixture
def coordinator_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@needs_two_devices
def test_multi_process_example_in_manual_runs(coordinator_address, tmp_path, rng):
    page = (PROJECT_ROOT / "docs/distributed.md").read_text("utf-8")
    (tmp_path / "fit.py").write_text(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1])
    x = make_blobs(rng)[0]
    for process_id, part in enumerate(np.split(x, [99])):
        np.save(tmp_path / f"part-{process_id}.npy", part)
    commands = [["fit.py", coordinator_address, "2", process_id] for process_id in "01"]
    for output in run_concurrently(commands, tmp_path):
        loss = float(output.split("loss")[-1].split()[0])
        assert_allclose(loss, gmm.fit(KEY, x, 3).loss, rtol=1e-5)


@needs_two_devices
def test_two_processes_match_single_process(coordinator_address, tmp_path):
    commands = [["-m", "tests.processes", coordinator_address, each] for each in "01"]
    outputs = run_concurrently(commands, tmp_path)
    first, second = (json.loads(re.search(r"\{.*\}", text)[0]) for text in outputs)
    assert first == second

    x = processes.make_data()
    expected = processes.compute_results(
        x, None, lambda fit: [fit(key, x).loss for key in processes.split_key()]
    )
    expected["gradient"] = processes.compute_scale_gradient(x, None)
    assert first.keys() == expected.keys()
    for name, values in expected.items():
        assert_allclose(first[name], values, rtol=1e-4, atol=1e-4, err_msg=name)
