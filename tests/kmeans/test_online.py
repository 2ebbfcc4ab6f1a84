"""Mini-batch K-means: `online_init` and `online_step`."""

import chex
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.cluster import MiniBatchKMeans

from jaxunsup import kmeans
from tests.helpers import f32, make_blobs
from tests.online import BATCH_SIZE, D, create_state, get_means, run_steps

pytestmark = pytest.mark.slow


def test_step_that_overflows_is_skipped(rng):
    x, weight = make_blobs(rng, BATCH_SIZE)[0], np.full(BATCH_SIZE, 3e37, np.float32)
    state = create_state(kmeans, x)
    result = kmeans.online_step(state, x, sample_weight=weight)
    chex.assert_trees_all_equal(result, state._replace(skipped_row_count=f32(BATCH_SIZE)))


def test_steps_match_sklearn_mini_batch_kmeans(rng):
    batches = make_blobs(rng, 20 * BATCH_SIZE, gap=3)[0].reshape(-1, BATCH_SIZE, D)
    state = create_state(kmeans, batches[0])
    reference = MiniBatchKMeans(
        3, init=f32(get_means(state)), n_init=1, reassignment_ratio=0
    )
    for batch in batches:
        reference.partial_fit(batch)
    state = run_steps(kmeans, state, batches[1:])
    assert_allclose(get_means(state), reference.cluster_centers_, atol=1e-4)


@pytest.mark.parametrize(("revive_below", "used_count"), [(0.01, 3), (0, 1)])
def test_revive_below_controls_reassignment_of_unused_centroids(
    revive_below, used_count, rng
):
    batches = make_blobs(rng, 40 * BATCH_SIZE, gap=30)[0].reshape(-1, BATCH_SIZE, D)
    state = create_state(kmeans, batches[0] + 1000)
    state = run_steps(kmeans, state, batches, decay=0.5, revive_below=revive_below)
    assert len(set(kmeans.predict(state.params, batches[0]).tolist())) == used_count


@pytest.mark.parametrize("decay", [1.0, 0.95])
def test_rare_distant_cluster_keeps_its_centroid(decay, rng):
    batches = f32(rng.normal(size=(40, BATCH_SIZE, D)))
    batches[:, ::2, 0] += 8
    batches[20, 0] = -300  # A single outlier must not trigger a reassignment.
    centroids = f32([[0, 0, 0], [8, 0, 0], [0, 30, 0]])
    state = kmeans.OnlineState(kmeans.Params(centroids), f32([999, 999, 2]), 0 * centroids)
    assert_allclose(
        get_means(run_steps(kmeans, state, batches, decay=decay))[2], [0, 30, 0]
    )


def test_initially_empty_clusters_get_distinct_rows():
    x = np.zeros((BATCH_SIZE, D), np.float32)
    state = create_state(kmeans, x.copy())
    x[7] = 5
    assert (get_means(kmeans.online_step(state, x)) == 5).all(1).sum() == 1
