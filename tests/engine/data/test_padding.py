"""Padding shares programs between calls, and does not change results."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxunsup._engine.data.inputs import as_rows
from jaxunsup._engine.data.padding import pad_rows, reshape_draws
from jaxunsup._engine.data.reduction import scan_rows
from jaxunsup._engine.data.sampling import sample_evenly
from tests.engine.helpers import (
    MODELS,
    fit_model,
    generate_data,
    parametrize_models,
)
from tests.helpers import KEY, f32, record_compilations


def apply_model(name, params, x):
    return getattr(MODELS[name], "predict" if name in ("kmeans", "gmm") else "transform")(
        params, x
    )


@parametrize_models
def test_new_row_count_and_limits_compile_no_stage(name):
    x = generate_data(name, 2000)
    apply_model(name, fit_model(name, x[:200], 3).params, x[:200])
    options = {"max_iter": 777, "tol": 1e-3} | ({} if name == "pca" else {"n_init": 5})
    with record_compilations() as names:
        fit = fit_model(name, x, 3, **options)
        assert len(apply_model(name, fit.params, x[:1234])) == 1234
    assert names == []
    assert fit.history.shape == (777,)
    assert fit.restarts.loss.shape == (options.get("n_init", 1),)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(fit))


@parametrize_models
def test_neighboring_k_compiles_no_stage(name):
    x = generate_data(name, 500, k=2)
    fit_model(name, generate_data(name, 500), 3)
    with record_compilations() as names:
        fit = fit_model(name, x, 2)
    assert names == []
    assert_allclose(fit.loss, MODELS[name].loss(fit.params, x), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "k"), [("kmeans", 7), ("gmm", 4), ("fa", 2), ("ica", 2)])
def test_padding_does_not_change_any_restart(name, k):
    """With more clusters than the data has, the restarts end at different optima.

    In float32, rounding alone can send a mixture's restart to another optimum.
    """
    dtype = np.float64 if name == "gmm" else np.float32
    with jax.enable_x64(dtype == np.float64):
        x = generate_data(name, 333, k=min(k, 3)).astype(dtype)
        jitted = jax.jit(lambda key: fit_model(name, x, k, key))
        for key in jax.random.split(KEY, 3):
            padded, exact = fit_model(name, x, k, key), jitted(key)
            assert_allclose(padded.restarts.loss, exact.restarts.loss, rtol=1e-5)
            assert_allclose(padded.history[0], exact.history[0], rtol=1e-4)
            chex.assert_trees_all_close(padded.params, exact.params, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("n", [1, 256, 257, 2048])
def test_padded_pass_counts_each_row_once(n, weighted, rng):
    x, weight = f32(rng.normal(size=(n, 2))), f32(rng.integers(1, 3, size=n))
    rows = as_rows(x, weight if weighted else None)

    @jax.jit
    def run(rows):
        def sum_and_double(_, block):
            return block.weight @ block.x / rows.sum_weights(), 2 * block.x

        return scan_rows(sum_and_double, None, rows, size=4096), sample_evenly(rows, 64)

    padded = pad_rows(rows)
    (mean, doubled), sample = run(padded)
    assert padded.n == 2048
    assert_allclose(mean, np.average(x, 0, weight if weighted else None), atol=1e-6)
    assert_array_equal(np.asarray(doubled)[:n], 2 * x)
    assert_array_equal(sample, run(rows)[1])


def test_large_or_committed_rows_are_not_padded():
    for x in (np.zeros((8193, 2)), jax.device_put(jnp.zeros((9, 2)), jax.devices()[-1])):
        rows = as_rows(x)
        assert pad_rows(rows) is rows


def test_padded_draws_equal_unpadded_draws():
    padded = reshape_draws(jax.random.uniform(KEY, (6, 5)), np.int32(3))
    assert_array_equal(padded[:4, :3], jax.random.uniform(KEY, (4, 3)))
