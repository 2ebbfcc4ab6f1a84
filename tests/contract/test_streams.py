"""`fit_stream` gives the result of `fit`, from batches of any lengths."""

import itertools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from jaxunsup import FitWarning, Status, fa, gmm, ica, kmeans, pca
from jaxunsup._engine.data import chunks
from jaxunsup._engine.data.stream import reduce_pairwise
from jaxunsup._engine.stats import stream_statistics
from jaxunsup._engine.stats.reservoir import Reservoir
from tests.helpers import (
    KEY,
    assert_never_rises,
    f32,
    f64,
    is_same_partition,
    make_blobs,
    make_factor_data,
    make_mixed_sources,
)

pytestmark = pytest.mark.slow


class Case(NamedTuple):
    model: ModuleType
    make_data: Callable
    k: int


N, D, CHUNK_SIZE, RESERVOIR_SIZE = 3000, 6, 256, 512
# The column counts for mixtures, FA and ICA share programs with other tests' `fit` calls.
MODELS = {
    "kmeans": Case(kmeans, lambda rng: make_blobs(rng, N, D)[0], 3),
    "gmm": Case(gmm, lambda rng: make_blobs(rng, 2000, 3)[0], 3),
    "fa": Case(fa, lambda rng: make_factor_data(rng, 2000, 8), 2),
    "pca": Case(pca, lambda rng: make_factor_data(rng, N, D), 2),
    "ica": Case(ica, lambda rng: make_mixed_sources(rng, 2000, 4)[0], 4),
}
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(autouse=True)
def _use_small_chunks_and_reservoir(monkeypatch):
    monkeypatch.setattr(chunks, "get_chunk_size", lambda _: CHUNK_SIZE)
    monkeypatch.setattr(stream_statistics, "get_reservoir_size", lambda *_: RESERVOIR_SIZE)


class RaggedBatches:
    """Batches of random lengths, including an empty batch and a single row."""

    def __init__(self, x, seed=0):
        split_indices = np.random.default_rng(seed).integers(len(x), size=9)
        self.parts, self.pass_count = np.split(x, np.sort([0, 1, *split_indices])), 0

    def __iter__(self):
        self.pass_count += 1
        return iter(self.parts)


def fit_model(name, data, function="fit_stream", **options):
    model, _, k = MODELS[name]
    keys = () if model is pca else (KEY,)
    return getattr(model, function)(*keys, data, k, **options)


def sort_by_first_column(x):
    return x[np.argsort(x[:, 0])]


@each_model
def test_sorted_offset_batches_match_in_memory_fit(name, rng):
    model, make_data, _ = MODELS[name]
    x = sort_by_first_column(make_data(rng)) + 1000
    batches = RaggedBatches(x)
    fit = fit_model(name, batches)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.loss, model.loss(fit.params, x), rtol=1e-5)
    assert_allclose(fit.loss, fit_model(name, x, "fit").loss, rtol=1e-5)
    assert_never_rises(fit.history)
    assert batches.pass_count == (1 if model in (pca, fa) else fit.n_iter + 2)


@each_model
def test_weights_equal_repeated_rows_and_mask_nan(name, rng):
    x = MODELS[name].make_data(rng)
    weight = rng.integers(3, size=len(x))
    weight[300:900] = 0  # whole chunks
    repeated = np.repeat(x, weight, axis=0)
    x[weight == 0] = np.nan
    fit = fit_model(name, RaggedBatches(x), sample_weight=RaggedBatches(weight))
    assert_allclose(fit.loss, fit_model(name, [repeated]).loss, rtol=1e-5)


@pytest.mark.parametrize("name", ["kmeans", "pca"])
@pytest.mark.parametrize("order", [1, -1], ids=["decreasing", "increasing"])
def test_weights_of_wide_dynamic_range_match_in_memory_fit(name, order, rng):
    x, weight = MODELS[name].make_data(rng), np.exp(-np.arange(N) / 10)[::order]
    fit = fit_model(name, RaggedBatches(x), sample_weight=weight)
    assert_allclose(
        fit.loss, fit_model(name, x, "fit", sample_weight=weight).loss, rtol=1e-5
    )


@each_model
def test_other_batch_lengths_do_not_recompile(name, rng, caplog):
    x = MODELS[name].make_data(rng)
    fit_model(name, RaggedBatches(x))
    with jax.log_compiles():
        fit_model(name, RaggedBatches(np.r_[x, x[:777]], seed=1))
        assert "compilation" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "compilation" in caplog.text


@pytest.mark.parametrize("name", ["kmeans", "gmm"])
def test_pass_equals_in_memory_iteration(name, rng):
    model, make_data, _ = MODELS[name]
    x = make_data(rng)
    x += f32(2 * rng.normal(size=x.shape))
    with pytest.warns(FitWarning, match="all . iterations"):
        first, second = (
            fit_model(name, RaggedBatches(x), max_iter=n, tol=0) for n in (1, 2)
        )
    if model is kmeans:
        assert_allclose(
            second.params.centroids, kmeans.step(first.params, x).centroids, atol=1e-5
        )
    assert_allclose(second.history[0], model.loss(first.params, x), rtol=1e-6)
    assert second.loss < first.loss


def test_rare_outliers_form_separate_cluster(rng):
    x, labels = make_blobs(rng, 20 * N, D, k=2, gap=20)
    x[-3:], labels[-3:] = x[-3:] + 3000, 2
    fit = fit_model("kmeans", RaggedBatches(x), refine=False)
    assert is_same_partition(kmeans.predict(fit.params, x), labels)


def test_rows_outside_reservoir_refill_empty_clusters(monkeypatch):
    x = np.zeros((N, D), np.float32)
    x[[5, 2000], 0] = 1, 2
    monkeypatch.setattr(
        Reservoir, "sample", lambda _: (x[-RESERVOIR_SIZE:], np.ones(RESERVOIR_SIZE))
    )
    assert fit_model("kmeans", RaggedBatches(x)).loss == 0
    with pytest.warns(FitWarning, match="fewer distinct points"):
        fit_model("kmeans", RaggedBatches(x[:1000]))


@pytest.mark.parametrize("solver", ["auto", "svd"])
@pytest.mark.parametrize("scales", [1, 10.0 ** np.array([6, 3, 0, 0, -2, -3])])
def test_ill_conditioned_data_takes_extra_passes(solver, scales, rng):
    mixing = np.linalg.qr(rng.normal(size=(D, D)))[0] * np.logspace(0, -3, D)[:, None]
    x = f32(rng.normal(size=(N, D)) @ (mixing if np.ndim(scales) == 0 else np.diag(scales)))
    batches = RaggedBatches(x)
    variances = np.linalg.svd(f64(x) - f64(x).mean(0), compute_uv=False) ** 2 / N
    fit = pca.fit_stream(batches, solver=solver)
    assert_allclose(fit.params.variances, variances, rtol=1e-3)
    assert batches.pass_count > 1
    with pytest.raises(ValueError, match=r"one-shot iterator"):
        pca.fit_stream(iter(batches), solver=solver)


@pytest.mark.parametrize("name", ["pca", "fa"])
def test_wide_data_is_fitted_without_correlation_matrix(name, rng):
    x = make_factor_data(rng, 700, 4100) + 100
    batches = RaggedBatches(x)
    assert_allclose(
        fit_model(name, batches).loss, fit_model(name, x, "fit").loss, rtol=1e-5
    )
    assert batches.pass_count > 2


def test_iterative_solver_on_large_covariance_takes_one_pass(rng):
    x = make_factor_data(rng, 1500, 1100, k=4)
    batches, expected = RaggedBatches(x), np.linalg.eigvalsh(np.cov(x.T, bias=True))
    fit = fit_model("pca", batches)
    assert_allclose(fit.params.variances, expected[:-3:-1], rtol=1e-5)
    assert_allclose(fit.loss, expected[:-2].sum(), rtol=1e-5)
    assert (batches.pass_count, len(fit.history)) == (1, 500)


def test_warning_names_dominant_outlier_row(rng):
    x = make_factor_data(rng, N, D)
    x[2222] = 1e9
    with pytest.warns(FitWarning, match="Row 2222"):
        fit_model("pca", RaggedBatches(x))


def test_every_source_type_gives_same_fit(rng, tmp_path):
    x = np.clip(10 * make_factor_data(rng, N, D) + 128, 0, 255).astype(np.uint8)
    np.save(tmp_path / "x.npy", x)
    buffer = np.empty((100, D))

    def generate_in_reused_buffer():
        for part in np.split(x, N // 100):
            buffer[:] = part
            yield buffer

    expected = np.linalg.eigvalsh(np.cov(x.T, bias=True))[:-3:-1]
    for source in (
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        pd.DataFrame(x, index=np.arange(N)[::-1]),
        generate_in_reused_buffer,
        generate_in_reused_buffer(),
        lambda: (jnp.sqrt(jnp.square(f32(part))) for part in np.split(x, 3)),
        [part.tolist() for part in np.split(x, [9, 9])],
        [np.asfortranarray(x).astype(">f4")],
        jnp.asarray(x, jnp.bfloat16),
    ):
        assert_allclose(fit_model("pca", source).params.variances, expected, rtol=1e-5)


def test_float64_batches_keep_their_precision(rng):
    x = f64(make_factor_data(rng, N, D)) + 1e9
    with jax.enable_x64():
        variances = np.asarray(fit_model("pca", RaggedBatches(x)).params.variances)
    assert_allclose(
        variances, np.linalg.eigvalsh(np.cov(x.T, bias=True))[:-3:-1], rtol=1e-9
    )


def test_downcast_error_is_compared_with_scale_of_whole_stream(rng):
    x = f64(make_factor_data(rng, N, D))
    x[:, 2] = 1e8 + np.arange(N) // 100 * 1e3 + rng.random(N)
    fit = fit_model("pca", np.split(x, N // 100), standardize=True)
    assert_allclose(fit.params.scale, x.std(0), rtol=1e-4)
    x[:, 2] = 1e8 + rng.random(N)
    with pytest.raises(ValueError, match="Column 2 of batches does not fit float32"):
        fit_model("pca", RaggedBatches(x))


def test_live_chunk_count_is_bounded(rng, monkeypatch):
    references, allocate, max_live_count = [], chunks.allocate_aligned, 0

    def allocate_and_track(*args):
        nonlocal max_live_count
        references.append(weakref.ref((chunk := allocate(*args)).base))
        max_live_count = max(max_live_count, sum(ref() is not None for ref in references))
        return chunk

    monkeypatch.setattr(chunks, "allocate_aligned", allocate_and_track)
    fit_model("kmeans", [make_blobs(rng, 10 * N, D)[0]])
    assert len(references) > 200
    assert max_live_count <= 6


def test_next_chunk_is_prefetched(rng, monkeypatch):
    events = []
    block_until_ready = jax.block_until_ready
    monkeypatch.setattr(
        jax, "block_until_ready", lambda a: events.append("wait") or block_until_ready(a)
    )

    def generate_batches():
        for _ in range(3):
            events.append("read")
            yield make_factor_data(rng, CHUNK_SIZE, D)

    fit_model("pca", generate_batches())
    assert events == ["read", "read", "wait", "read", "wait", "wait"]


def test_progress_is_written_to_stderr_only_if_enabled(rng, capsys):
    x = make_blobs(rng, N, D)[0]
    fit_model("kmeans", x)
    assert capsys.readouterr() == ("", "")
    fit_model("kmeans", x, progress=True)
    assert "pass 2: 3,000 of 3,000 rows\n" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["kmeans", "gmm", "ica"])
def test_one_shot_iterator_raises_before_reading(name):
    batches = iter([np.ones((9, D))])
    with pytest.raises(ValueError, match=r"one-shot iterator.*Nothing was read"):
        fit_model(name, batches)
    assert len(list(batches)) == 1


@each_model
@pytest.mark.parametrize("option", [{"max_iter": 0}, {"tol": -1}, {"precision": "low"}])
def test_invalid_option_raises_before_reading(name, option):
    batches = RaggedBatches(np.ones((9, D)))
    with pytest.raises(ValueError, match=next(iter(option))):
        fit_model(name, batches, **option)
    assert batches.pass_count == 0


def make_batches_containing(value, dtype=np.float32):
    x = np.ones((600, D), dtype)
    x[500, 4] = value
    return np.split(x, 3)


ONES = np.ones((5, D), np.float32)
FRAME = pd.DataFrame(ONES, columns=list("abcdef"))
TIMESTAMPS = np.c_[ONES[:, 1:], 1.7e9 + 50 * np.arange(5)]


@pytest.mark.parametrize(
    ("batches", "weights", "message"),
    [
        ([], None, "no rows"),
        (iter([]), None, "one-shot iterator that is exhausted"),
        (7, None, "iterable of arrays, not int"),
        ("x.npy", None, "np.load"),
        (ONES[0], None, r"batches\[:, None\]"),
        ([ONES[0]], None, r"batches\[0\] must have shape \(n, d\)"),
        ([(ONES, ONES[:, 0])], None, "tuple of arrays"),
        ([ONES, ONES[:, 1:]], None, r"batches\[1\] has 5 columns"),
        ([ONES.astype(np.uint8), ONES], None, "same dtype"),
        ([FRAME, ONES, FRAME[list("abcdfe")]], None, r"\[2\] .*\['f', 'e'\] in another"),
        ([FRAME, FRAME.rename(columns={"a": "z"})], None, r"\['z'\], missing: \['a'\]"),
        ([ONES.astype("m8[s]"), ONES.astype("m8[ms]")], None, r"Column 0 .*64\[ms\]"),
        ([f32(TIMESTAMPS), TIMESTAMPS], None, "Column 5 .* does not fit float32"),
        ([f32(TIMESTAMPS.repeat(60, 0)), TIMESTAMPS], None, "Column 5 .* fit float32"),
        (scipy.sparse.coo_matrix(ONES), None, "batches is sparse"),
        (make_batches_containing(np.nan), None, "Row 500 of the batches.*column 4"),
        (make_batches_containing(1e300, float), None, "Column 4 .* row 500 holds 1e"),
        ([ONES, ONES], [np.ones(5)], "one array for each batch"),
        ([ONES, ONES], np.ones(9), "9 weights for 10 rows"),
        ([{"x": ONES}], None, "dict of arrays"),
        ([ONES], [np.ones(4)], r"sample_weight\[0\] must have shape \(5,\)"),
        ([ONES], [[1, 1, -1, 1, 1]], r"row 2 of batches\[0\] is negative"),
        ([ONES], [np.zeros(5)], "Every sample_weight is 0"),
        ([ONES[:1]], None, "k=2 is more than the 1 rows"),
    ],
)
def test_invalid_batches_raise_value_error(batches, weights, message):
    with pytest.raises(ValueError, match=message):
        fit_model("pca", batches, sample_weight=weights)


def test_ica_stream_with_fewer_sources_than_columns_matches_fit(rng):
    x = make_mixed_sources(rng, 2000, 4)[0]
    fit, expected = ica.fit_stream(KEY, [x], 2), ica.fit(KEY, x, 2)
    assert_allclose(fit.loss, expected.loss, atol=1e-4)


def test_changed_row_count_raises(rng):
    x, lengths = make_blobs(rng, N, D)[0], iter([N, N - 1])
    with pytest.raises(ValueError, match="3,000 rows at first, and 2,999 in pass 2"):
        fit_model("kmeans", lambda: [x[: next(lengths)]])


def test_batches_modified_in_place_raise(rng):
    x = make_blobs(rng, N, D)[0]

    def generate_batches():
        x[:, 1] /= 2
        yield x

    with pytest.raises(ValueError, match="deviation of column 1 of batches changed"):
        fit_model("kmeans", generate_batches)


def test_weights_that_change_between_passes_raise(rng):
    x = make_blobs(rng, N, D)[0]
    x, weight = x[np.argsort(x[:, 0])], np.linspace(0, 1, N)
    orders = itertools.cycle([x, x[::-1]])
    with pytest.raises(ValueError, match=r"column 0 of batches changed.* shuffle"):
        fit_model("kmeans", lambda: [next(orders)], sample_weight=weight)
    factors = itertools.count(1)
    with pytest.raises(ValueError, match="sum of sample_weight changed"):
        fit_model("kmeans", [x], sample_weight=lambda: [next(factors) * weight])


def test_fit_stream_raises_under_transformation():
    with pytest.raises(ValueError, match="can't be traced"):
        jax.jit(lambda: fit_model("pca", [ONES]))()
    with pytest.raises(ValueError, match="can't be traced"):
        jax.grad(lambda x: fit_model("pca", [x]).loss)(ONES)


def test_reservoir_is_unbiased_on_sorted_rows(rng):
    x, weight = np.sort(rng.exponential(size=(50000, 1)), 0), rng.integers(3, size=50000)
    reservoir = Reservoir(4000, rng)
    for part in np.split(np.arange(len(x)), 50):
        reservoir.add_rows(x[part], weight[part], 1 + x[part, 0] ** 2)
    sample, weights = reservoir.sample()
    assert len(sample) == 4000
    assert sample.mean() > 2
    assert_allclose(
        [weights.sum(), weights @ sample[:, 0]], [weight.sum(), weight @ x[:, 0]], rtol=0.06
    )


def test_reduce_pairwise_preserves_order_and_accuracy():
    assert reduce_pairwise(str.__add__, "abcdefghijk") == "abcdefghijk"
    assert_allclose(
        reduce_pairwise(np.add, np.full(100000, 0.1, np.float32)), 1e4, rtol=1e-6
    )
