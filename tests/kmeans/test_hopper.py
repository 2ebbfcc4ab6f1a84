"""The Pallas kernel's values: on a Hopper GPU if there is one, or else interpreted."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from numpy.testing import assert_allclose, assert_array_equal

from jaxunsup import kmeans
from jaxunsup._engine.data.inputs import as_rows
from jaxunsup._engine.data.rows import AffineTransform
from jaxunsup.kmeans._assignment import Codebook
from jaxunsup.kmeans._hopper import estimate_labels
from jaxunsup.kmeans._lloyd import assign_and_sum
from jaxunsup.kmeans._params import is_hopper, with_options
from jaxunsup.kmeans._units import get_inactive_sentinel
from tests.helpers import KEY, compute_squared_distances, f32, f64, make_blobs


def interpret_without_gpu():
    if is_hopper():
        return contextlib.nullcontext()
    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))


@pytest.fixture
def few_thread_blocks():
    """Use three thread blocks, so that each loops over several tiles."""
    with interpret_without_gpu(), mock.patch("jaxunsup.kmeans._hopper._SUM_BLOCK_COUNT", 3):
        yield


def assert_sums(sums, centroids, x, weight, labels):
    mass, offset, distortion = sums
    member = np.eye(len(centroids))[labels].T * weight
    offsets = np.where(weight[:, None] > 0, f64(x) - centroids[labels], 0)
    assert_allclose(mass, member.sum(1), rtol=1e-6)
    assert_allclose(offset, member @ offsets, rtol=1e-5, atol=1e-4)
    assert_allclose(distortion, member @ np.square(offsets).sum(1), rtol=1e-5)


@pytest.mark.usefixtures("few_thread_blocks")
@pytest.mark.parametrize(
    ("n", "d", "k", "dtype"),
    [
        (448, 64, 64, np.float32),
        (333, 20, 7, jnp.bfloat16),
        (130, 100, 33, np.float16),
        (10, 1, 1, np.uint8),
        (270, 130, 140, np.float32),
        (64, 3, 65, np.float32),
        (300, 128, 330, np.float32),
    ],
)
def test_kernel_is_exact_for_unambiguous_rows(n, d, k, dtype, rng):
    stored = jnp.asarray(3 * rng.normal(size=(n, d)) + 20).astype(dtype)
    x, weight = f64(stored) / 2, f32(rng.integers(1, 4, n) / 2)
    centroids = f32(rng.normal(size=(k, d)) + 10)
    rows = as_rows(stored, weight).with_transform(AffineTransform(jnp.full(1, 0.5)))
    estimate = jax.jit(
        lambda rows: estimate_labels(centroids, centroids[0], rows, with_sums=True)
    )
    sums, (labels, threshold) = estimate(rows)
    is_certain, labels = np.asarray(threshold) < 0, np.asarray(labels)
    assert is_certain.mean() > 0.9
    assert_array_equal(
        labels[is_certain],
        compute_squared_distances(centroids, x).argmin(1)[is_certain],
    )
    assert (sums is not None) == (k <= 64)
    if sums is not None:
        assert_sums(sums, centroids, x, f64(rows.weight) * is_certain, labels)


@pytest.mark.usefixtures("few_thread_blocks")
def test_kernel_supports_vmap(rng):
    x, codebooks = f32(rng.normal(size=(200, 16))), f32(rng.normal(size=(2, 5, 16)))
    estimate = jax.vmap(
        lambda centroids: estimate_labels(centroids, x[0], as_rows(x), with_sums=True)
    )
    sums, (labels, threshold) = jax.device_get(jax.jit(estimate)(codebooks))
    for i, centroids in enumerate(codebooks):
        is_certain = threshold[i] < 0
        assert_array_equal(
            labels[i][is_certain],
            compute_squared_distances(centroids, x).argmin(1)[is_certain],
        )
        assert_sums(
            jax.tree.map(lambda a, i=i: a[i], sums),
            centroids,
            x,
            1.0 * is_certain,
            labels[i],
        )


@pytest.fixture
def hopper_device():
    with (
        interpret_without_gpu(),
        mock.patch("jaxunsup.kmeans._params.is_hopper", return_value=True),
    ):
        yield


@pytest.mark.usefixtures("hopper_device")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy sees inf.
@pytest.mark.parametrize("precision", ["highest", "fastest"])
@pytest.mark.parametrize(
    ("scale", "far_row", "far_centroid"),
    [(1e-25, 1, 1), (1e25, 1, 1), (1, 1e6, 1), (1, 1, 1e6), (1, 1e12, 1e12), (1, 1, 1e30)],
)
def test_labels_are_correct_outside_float16_range(
    scale, far_row, far_centroid, precision, rng
):
    centroids = rng.normal(size=(70, 12))
    x = centroids[rng.integers(70, size=200)] + 0.05 * rng.normal(size=(200, 12))
    x[:3] *= far_row
    centroids[0] *= far_centroid
    x, centroids = f32(scale * x), f32(scale * centroids)
    params = kmeans.Params(centroids)
    labels = kmeans.predict(params, x, fused=True, precision=precision)
    # A distant row's distances differ by less than TF32's rounding error.
    checked_rows = slice(3 if precision == "fastest" else 0, None)
    assert_array_equal(labels[checked_rows], kmeans.predict(params, x)[checked_rows])


@pytest.mark.usefixtures("hopper_device")
@pytest.mark.parametrize(("d", "k"), [(64, 40), (128, 400), (200, 300)])
def test_fastest_precision_is_as_accurate_as_tf32(d, k, rng):
    x, centroids = f32(rng.normal(size=(300, d))), f32(rng.normal(size=(k, d)))
    rows = with_options(as_rows(x), "fastest", fused=True)
    _, (labels, threshold) = jax.jit(
        lambda rows: estimate_labels(centroids, x[0], rows, True)
    )(rows)
    squares = compute_squared_distances(centroids, x)
    assert (threshold < 0).all()
    assert_allclose(squares[np.arange(300), labels], squares.min(1), rtol=2.0**-11)


@pytest.mark.usefixtures("hopper_device")
def test_inactive_centroids_do_not_reduce_precision(rng):
    x, centroids = f32(rng.normal(size=(128, 16))), f32(rng.normal(size=(6, 16)))
    centroids[4:] = get_inactive_sentinel(centroids)
    sums, (labels, threshold) = jax.jit(estimate_labels, static_argnums=3)(
        centroids, x[0], as_rows(x), True
    )
    assert (threshold < 0).all()
    assert_array_equal(labels, compute_squared_distances(centroids[:4], x).argmin(1))
    assert_sums(sums, centroids, x, np.ones(128), np.asarray(labels))


@pytest.mark.usefixtures("hopper_device")
@pytest.mark.parametrize("k", [6, 70])
def test_ambiguous_labels_are_resolved_exactly(k, rng):
    x = f32(rng.normal(size=(200, 12)) + 1e4 * rng.integers(2, size=(200, 1)))
    weight, centroids = f32(rng.integers(3, size=200)), x[:k] + f32(0.5)
    x[weight == 0] = np.nan
    rows = with_options(as_rows(x, weight), "highest", fused=True)
    labels, sums = jax.jit(assign_and_sum)(Codebook(centroids, centroids[0]), rows)
    expected = compute_squared_distances(centroids, np.nan_to_num(x)).argmin(1)
    assert_array_equal(labels[weight > 0], expected[weight > 0])
    assert_sums(sums, centroids, x, f64(rows.weight), expected)
    labels = kmeans.predict(kmeans.Params(centroids), x, fused=True)
    assert_array_equal(labels, np.where(weight > 0, expected, -1))


@pytest.mark.slow
@pytest.mark.usefixtures("hopper_device")
@pytest.mark.parametrize("sharded", [True, False])
def test_fused_fit_matches_unfused_fit(sharded, rng):
    x = make_blobs(rng, 150, 12, k=4, gap=3)[0]
    start = kmeans.Params(x[:16:4])
    if sharded:
        # The interpreter's devices share its state, so it can have only one.
        count = min(2, jax.device_count()) if is_hopper() else 1
        mesh = jax.make_mesh((count,), ("rows",))
        x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
    fused, unfused = (kmeans.fit_from(start, x, fused=flag) for flag in (True, False))
    assert fused.n_iter == unfused.n_iter > 2
    assert_allclose(fused.params.centroids, unfused.params.centroids, atol=1e-5)
    assert_allclose(fused.loss, unfused.loss, rtol=1e-5)


@pytest.mark.skipif(is_hopper(), reason="the kernel can run")
def test_fused_fit_raises_without_hopper_gpu():
    with pytest.raises(ValueError, match="needs a Hopper GPU"):
        kmeans.fit(KEY, np.ones((4, 2)), 2, fused=True)
