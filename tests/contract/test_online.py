"""The properties of `online_init` and `online_step` that hold for every model."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxunsup
from jaxunsup import gmm, kmeans, pca
from tests.derivatives import check_derivatives
from tests.helpers import KEY, f32, f64, make_blobs
from tests.online import BATCH_SIZE, D, create_state, get_means, run_steps, scan_steps

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("model", [kmeans, gmm, pca], ids=["kmeans", "gmm", "pca"]),
]


def make_two_batches(rng):
    return np.split(make_blobs(rng, 2 * BATCH_SIZE)[0], 2)


def test_scan_over_batches_approaches_full_fit(model, rng):
    x = make_blobs(rng, 100 * BATCH_SIZE)[0]
    batches, k = x.reshape(-1, BATCH_SIZE, D), 2 if model is pca else 3
    state = scan_steps(model, create_state(model, batches[0], k), batches[1:])
    if model is pca:
        expected = pca.fit(x, k)
    else:  # The search runs on a subset, whose programs other tests share.
        expected = model.fit_from(model.fit(KEY, x[:2000], k).params, x)
    assert_allclose(model.loss(state.params, x), expected.loss, rtol=1e-3)
    assert_allclose(state.mass.sum(), len(x), rtol=1e-6)


def test_step_composes_with_weights_sharding_and_vmap(model, rng):
    (first, x), weight = make_two_batches(rng), rng.integers(3, size=BATCH_SIZE)
    state = create_state(model, first)
    expected = model.online_step(state, np.repeat(x, weight, axis=0), decay=0.5)
    x[weight == 0] = np.nan
    rows, _ = jaxunsup.shard(x, weight)
    weights = f32([weight, 0 * weight, weight + (weight == 0)])
    step = jax.vmap(
        lambda w, rows: model.online_step(state, rows, decay=0.5, sample_weight=w),
        (0, None),
    )
    states = jax.device_get(jax.jit(step)(weights, rows))
    weighted, empty, with_nan = (
        jax.tree.map(lambda leaf, i=i: leaf[i], states) for i in range(3)
    )
    chex.assert_trees_all_close(
        weighted[:2], jax.device_get(expected[:2]), rtol=1e-4, atol=1e-5
    )
    chex.assert_trees_all_equal(empty, jax.device_get(state))
    chex.assert_trees_all_close(with_nan[:2], weighted[:2], rtol=1e-6, atol=1e-6)
    assert weighted.skipped_row_count == 0
    assert with_nan.skipped_row_count == (weight == 0).sum()


def test_invalid_rows_are_skipped_and_counted(model, rng):
    (first, x), weight = make_two_batches(rng), np.ones(BATCH_SIZE, np.float32)
    state = create_state(model, first)
    expected = model.online_step(state, x, sample_weight=weight * (np.arange(len(x)) >= 3))
    invalid_weight = np.r_[f32([np.nan, -1, np.inf]), weight[3:]]
    results = [model.online_step(state, x, sample_weight=invalid_weight)]
    for value in (np.nan, np.inf, -np.inf, 9.97e36, -3.4e38, 1e20):
        x[:3, 1] = value
        results.append(model.online_step(state, x, sample_weight=weight))
    for result in results:
        chex.assert_trees_all_equal(result, expected._replace(skipped_row_count=f32(3)))
    after_invalid_batch = model.online_step(result, x * np.nan, sample_weight=weight)
    chex.assert_trees_all_equal(after_invalid_batch[:2], result[:2])
    assert after_invalid_batch.skipped_row_count == 3 + BATCH_SIZE


def test_small_updates_accumulate_far_from_origin(model, rng):
    """Each step changes the mean by less than half of its float32 spacing."""
    batches = f32(rng.normal(size=(2000, BATCH_SIZE, D)) + 1e4)
    batches[1000:] += 0.5
    state = scan_steps(model, create_state(model, batches[0], 1), batches[1:])
    x = f64(batches).reshape(-1, D)
    assert_allclose(get_means(state).ravel(), x.mean(0), atol=1e-3, rtol=0)
    if model is gmm:
        assert_allclose(state.params.covariances[0], np.cov(x.T), atol=2e-4)


def test_decay_tracks_shifted_mean(model, rng):
    batches = f32(rng.normal(size=(100, BATCH_SIZE, D)))
    batches[50:] += 3
    state = create_state(model, batches[0], 1)
    undecayed, decayed = (run_steps(model, state, batches[1:], decay=d) for d in (1, 0.8))
    assert_allclose(get_means(undecayed), 1.5, atol=0.15)
    assert_allclose(get_means(decayed), 3, atol=0.15)
    assert_allclose(decayed.mass.sum(), BATCH_SIZE / 0.2, rtol=1e-5)


def test_batch_of_negligible_weight_leaves_state_unchanged(model, rng):
    first, x = make_two_batches(rng)
    state, decay = create_state(model, first), jnp.float32(1)
    step = jax.jit(lambda w: model.online_step(state, x, decay=decay, sample_weight=w))
    next_state = step(np.full(BATCH_SIZE, 1e-37, np.float32))
    chex.assert_trees_all_close(next_state[:2], state[:2], rtol=1e-5, atol=1e-5)


def test_step_derivatives_match_central_differences(model, rng):
    first, x = make_two_batches(rng)

    def step(state, inputs):
        x, weight, decay = inputs
        return model.online_step(state, x, decay=decay, sample_weight=weight), None

    def run_three_steps(x, weight):
        batches = jnp.stack([x, x, x[::-1] + 0.1])
        # The second batch has so little weight that PCA starts a separate summary
        # for the recent rows.
        weights = jnp.stack([weight, weight / 4096, jnp.ones_like(weight)])
        inputs = batches, weights, f64([0.7, 1, 1])
        return jax.lax.scan(step, initial_state, inputs)[0].params

    with jax.enable_x64():
        initial_state = create_state(model, f64(first), 2)
        point = f64(x), rng.uniform(0.5, 2, BATCH_SIZE)
        check_derivatives(run_three_steps, point, eps=1e-6, atol=1e-5, rtol=1e-5)


def test_invalid_arguments_raise_value_error(model, rng):
    x = make_blobs(rng, BATCH_SIZE)[0]
    state, with_nan = create_state(model, x), x.copy()
    with_nan[4] = np.nan
    for call, message in [
        (lambda: model.online_step(state.params, x), "OnlineState, not Params"),
        (lambda: model.online_step(state, x[:, :2]), "has 2 columns"),
        (lambda: model.online_step(state, x, decay=1.5), "decay is a fraction"),
        (lambda: create_state(model, with_nan), "Row 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
