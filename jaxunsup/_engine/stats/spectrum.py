"""The principal axes of the rows by direct decomposition, for PCA, FA and ICA."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxunsup._engine.compilation import (
    compiled,
    compiled_if_large_matrix,
)
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.reduction import (
    GRAM_BLOCK_ROWS,
    MATMUL_BLOCK_ROWS,
    average_rows,
    get_rows_per_block,
    map_rows,
    merge_rows,
    sum_rows,
)
from jaxunsup._engine.data.rows import Block, ColumnStatistics, Rows
from jaxunsup._engine.data.sharding import Layout, replicate, split_columns
from jaxunsup._engine.data.stream import Dataset, compiled_unless_streamed
from jaxunsup._engine.linalg.dense import (
    QR_ROUNDING,
    compute_eigenpairs,
    compute_graded_svd,
    compute_right_svd,
    decompose_graded_gram,
    orthonormalize,
    safe_norm,
    safe_sqrt,
)
from jaxunsup._engine.linalg.layout import materialize_transpose
from jaxunsup._engine.linalg.products import sum_weighted_moments
from jaxunsup._engine.stats.axes import (
    Spectrum,
    Standardization,
    estimate_data_rounding,
    keep_axes,
    take_leading_axes,
    truncate_to_rank,
)
from jaxunsup._engine.stats.moments import (
    center_and_scale,
    standardize_block,
)
from jaxunsup._engine.tracing import fetch_to_host, get_namespace, is_tracing

# An axis whose standard deviation is below this many eps of the first axis's is imprecise.
_MIN_PRECISE_DEVIATION = 256
# A column this much narrower than the widest justifies the slower, graded SVD.
_MAX_GRADED_RATIO = 1e-4
# A singular value is real if the projection on its axis reproduces it to this fraction.
_CONFIRMATION_TOLERANCE = 0.005
# In eps times the largest singular value. Below it, an SVD's error exceeds about 0.1%.
_MIN_UNREFINED_SVD_VALUE = 1024
# Extra axes are replicated, so sharded wide data keeps only this many for derivatives.
_MAX_SHARDED_EXTRA_AXES = 8
# A block's minimum rows per column, which amortize reading a basis or merging an R factor.
_PROJECTION_ROWS_PER_COLUMN, _QR_ROWS_PER_COLUMN = 8, 4
# Singular values, largest first, and their vectors as columns.
_Decomposition = tuple[Array, Array]


def needs_correlation(rows: Dataset) -> bool:
    """Return whether `compute_principal_axes` should start from the correlation matrix."""
    return rows.n >= rows.d


def compute_principal_axes(
    rows: Dataset,
    columns: ColumnStatistics,
    k: int,
    standardize: bool,
    by_svd: bool = False,
) -> tuple[Standardization, Spectrum]:
    """Return the standardization and the first `k` axes. Axes beyond the rank are zero."""
    standardization = Standardization.from_statistics(columns, standardize)
    if not rows.is_streamed and rows.n < rows.d:
        factor = compute_weighted_rows(rows.sample, columns, standardization)
        spectrum = compute_wide_spectrum(factor, k, by_svd, rows.sample.layout)
        return standardization, truncate_to_rank(spectrum, rows, columns, standardization)

    deviations, axes = _decompose_tall(rows, columns, standardization, k)
    spectrum = truncate_to_rank(
        take_leading_axes(deviations, axes, k=k), rows, columns, standardization
    )
    if standardize:
        return standardization, spectrum

    def decompose_graded() -> Spectrum:
        factor = _compute_covariance_factor(rows, columns, standardization)
        return _decompose_graded(
            factor, rows.count_rows(), columns.deviation, standardization, k=k
        )

    # Columns in very different units have real variances below the rounding error.
    deviation, scale, deviations = fetch_to_host(
        (columns.deviation, standardization.scale, deviations)
    )
    varies = deviation > 0
    last_index = get_namespace().minimum(k, varies.sum() - 1)
    is_imprecise = (
        deviations[last_index] < _MIN_PRECISE_DEVIATION * rows.eps * deviations[0]
    )
    is_graded = is_imprecise & (varies & (deviation / scale < _MAX_GRADED_RATIO)).any()
    return standardization, run_if_needed(is_graded, decompose_graded, spectrum)


@compiled_unless_streamed
def project_covariance(
    rows: Dataset, standardization: Standardization, basis: Float[Array, "d m"]
) -> Float[Array, "m m"]:
    """Return the covariance of the rows' coordinates in `basis`."""
    min_rows = min(GRAM_BLOCK_ROWS, _PROJECTION_ROWS_PER_COLUMN * basis.shape[1])
    size = get_rows_per_block(rows.d, min_rows)
    first, second = average_rows(
        _compute_projected_moments, (standardization, basis), rows, size=size
    )
    return second - jnp.outer(first, first)


def multiply_covariance(
    rows: Dataset, standardization: Standardization, vectors: Float[Array, "d m"]
) -> Float[Array, "d m"]:
    """Return the covariance times `vectors`, without forming a d x d matrix."""
    size = get_rows_per_block(rows.d, MATMUL_BLOCK_ROWS)
    return average_rows(_multiply_block, (standardization, vectors), rows, size=size)


def _compute_projected_moments(
    params: tuple[Standardization, Array], block: Block
) -> tuple[Array, Array]:
    return sum_weighted_moments(
        standardize_block(params[0], block) @ params[1], block.weight
    )


def _multiply_block(params: tuple[Standardization, Array], block: Block) -> Array:
    z = standardize_block(params[0], block)
    return z.T @ ((z @ params[1]) * block.weight[:, None])


@compiled_unless_streamed
def _compute_covariance_factor(
    rows: Dataset, columns: ColumnStatistics, standardization: Standardization
) -> Float[Array, "d d"]:
    """Return R of the QR decomposition of the standardized rows."""
    centered = center_and_scale(rows, columns, standardization.scale)
    return _compute_blocked_qr(centered) / jnp.sqrt(rows.sum_weights())


def _compute_blocked_qr(rows: Dataset) -> Float[Array, "d d"]:
    size = get_rows_per_block(rows.d, _QR_ROWS_PER_COLUMN * rows.d)
    return merge_rows(_weight_block, _compute_r_factor, None, rows, size=size)


def _weight_block(_: None, block: Block) -> Array:
    # QR needs column-major layout, which XLA would get by copying all the data.
    return materialize_transpose(block.x * jnp.sqrt(block.weight)[:, None]).T


def _compute_r_factor(stacked: Float[Array, "m d"]) -> Float[Array, "d d"]:
    # A device may hold fewer rows than there are columns.
    padding = max(0, stacked.shape[1] - len(stacked))
    return jnp.linalg.qr(jnp.pad(stacked, ((0, padding), (0, 0))), mode="r")


def _decompose_tall(
    rows: Dataset, columns: ColumnStatistics, standardization: Standardization, k: int
) -> _Decomposition:
    """Start from the correlations if they were computed, and otherwise from an SVD."""
    by_svd = columns.correlation is None
    if by_svd:
        initial = _compute_svd(_compute_covariance_factor(rows, columns, standardization))
    else:
        initial = _decompose_correlation(columns, standardization.scale)
    return refine_axes(
        initial, functools.partial(project_covariance, rows, standardization), k, by_svd
    )


_compute_svd = compiled_if_large_matrix(compute_right_svd)


@compiled_if_large_matrix
def _decompose_correlation(columns: ColumnStatistics, scale: Array) -> _Decomposition:
    assert columns.correlation is not None
    relative_deviation = columns.deviation / scale
    return decompose_gram(
        columns.correlation * (relative_deviation[:, None] * relative_deviation[None])
    )


@compiled
def _decompose_graded(
    factor: Array,
    row_count: Array,
    deviation: Array,
    standardization: Standardization,
    *,
    k: int,
) -> Spectrum:
    """Compare each axis with the rounding error of only the columns that it involves."""
    factor = jnp.where(deviation[None] > 0, factor, 0)
    deviations, axes = compute_graded_svd(factor)
    column_rounding = QR_ROUNDING * jnp.finfo(factor.dtype).eps
    rounding = column_rounding * (deviation / standardization.scale) @ jnp.abs(axes)
    rounding += estimate_data_rounding(axes, row_count, deviation, standardization)
    error = jnp.abs(safe_norm(factor @ axes, 0) - deviations)
    is_confirmed = error < _CONFIRMATION_TOLERANCE * deviations
    full_spectrum = take_leading_axes(deviations, axes, k=len(factor))
    full_spectrum = keep_axes(is_confirmed & (deviations > rounding), full_spectrum)
    spectrum = take_leading_axes(full_spectrum.deviations, full_spectrum.axes, k=k)
    return spectrum._replace(remainder=spectrum.remainder + full_spectrum.remainder)


@compiled
def compute_weighted_rows(
    rows: Rows, columns: ColumnStatistics, standardization: Standardization
) -> Float[Array, "n d"]:
    """Return a scaled copy of `rows` whose Gram matrix is their covariance."""

    def weight_block(total: Array, block: Block) -> Array:
        return block.x * safe_sqrt(block.weight / total)[:, None]

    rows = center_and_scale(rows, columns, standardization.scale)
    return map_rows(weight_block, rows.sum_weights(), rows, size=get_rows_per_block(rows.d))


def compute_wide_spectrum(
    factor: Float[Array, "n d"], k: int, by_svd: bool, layout: Layout | None = None
) -> Spectrum:
    """Return the first `k` axes of a `factor` with n < d, from its n x n Gram matrix.

    With a `layout`, only a few extra axes are kept: together they are as large as the data.
    """
    compute_gram = functools.partial(_compute_gram, factor, layout=layout)
    if by_svd:
        # Centering always leaves one zero singular value, which needs no refinement.
        initial, ignored_count = _compute_wide_svd(factor, layout=layout), 1
    else:
        initial, ignored_count = _decompose_gram_compiled(compute_gram(None)), 0
    refined = refine_axes(initial, compute_gram, k, by_svd, ignored_count)
    # Only derivatives need the extra axes, which make a wide PCA take 1.5 times as long.
    return _combine_rows(factor, *refined, k=k, layout=layout, has_extra_axes=is_tracing())


def _transpose(factor: Array, layout: Layout | None) -> Rows:
    return Rows(split_columns(factor, layout), layout=layout)


@compiled
def _compute_gram(factor: Array, basis: Array | None, *, layout: Layout | None) -> Array:
    def compute_block(basis: Array | None, block: Block) -> Array:
        rotated = block.x.T if basis is None else basis.T @ block.x.T
        return rotated @ rotated.T

    columns = _transpose(factor, layout)
    return sum_rows(compute_block, basis, columns, size=columns.n)


@compiled
def _compute_wide_svd(factor: Array, *, layout: Layout | None) -> _Decomposition:
    return compute_right_svd(
        factor.T if layout is None else _compute_blocked_qr(_transpose(factor, layout))
    )


@compiled
def _combine_rows(
    factor: Array,
    deviations: Array,
    left_vectors: Array,
    *,
    k: int,
    layout: Layout | None,
    has_extra_axes: bool,
) -> Spectrum:
    def combine_rows(coefficients: Array) -> Array:
        vectors = map_rows(
            lambda coefficients, block: block.x @ coefficients,
            coefficients,
            columns,
            size=columns.n,
        )
        return replicate(vectors, layout)[:d]

    (n, d), columns = factor.shape, _transpose(factor, layout)
    if not has_extra_axes:
        extra_axes = jnp.zeros((0, d), factor.dtype)
    elif layout is None:
        extra_axes = left_vectors[:, k:].T @ factor
    else:
        extra_axes = combine_rows(
            left_vectors[:, k : k + min(_MAX_SHARDED_EXTRA_AXES, n // 4)]
        ).T
    axes = orthonormalize(combine_rows(left_vectors[:, :k]))
    return Spectrum(deviations[:k], axes, jnp.square(deviations[k:]).sum(), extra_axes)


def lacks_extra_axes(rows: Rows) -> bool:
    """Return whether `extra_axes` is incomplete, so derivatives need a linear solve."""
    return rows.n < rows.d and rows.layout is not None


def decompose_gram(gram: Float[Array, "m m"]) -> _Decomposition:
    values, vectors = compute_eigenpairs(gram)
    return safe_sqrt(values), vectors


_decompose_gram_compiled = compiled_if_large_matrix(decompose_gram)


def refine_axes(
    initial: _Decomposition,
    project_gram: Callable[[Array], Array],
    k: int,
    by_svd: bool,
    ignored_count: int = 0,
) -> _Decomposition:
    """Refine `initial` if its first `k` values, or the norm of the rest, are inaccurate.

    `project_gram(basis)` reads the data again, in the basis of `initial`, where large and
    small directions no longer mix. The last `ignored_count` values need not be accurate.
    """
    xp, values, vectors = get_namespace(), fetch_to_host(initial[0]), initial[1]
    required = values[: max(1, len(values) - ignored_count)]
    smallest = required[:k].min()
    if k < len(required):
        smallest = xp.minimum(smallest, xp.linalg.norm(required[k:]))
    eps = float(jnp.finfo(values.dtype).eps)
    # Errors scale with the largest value for an SVD, and with its square for a Gram matrix.
    limit = _MIN_UNREFINED_SVD_VALUE * eps if by_svd else eps**0.25
    return run_if_needed(
        smallest < limit * values[0],
        lambda: _rotate_axes(vectors, project_gram(vectors)),
        initial,
    )


@compiled_if_large_matrix
def _rotate_axes(vectors: Array, gram: Array) -> _Decomposition:
    values, rotation = decompose_graded_gram(gram)
    return values, vectors @ rotation
