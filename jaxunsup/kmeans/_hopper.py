"""The assignment step as a Pallas kernel for Hopper GPUs. Distances stay in registers.

A thread block holds a tile of rows, loops over groups of centroids, and keeps each row's
two smallest squared distances. If one group holds all the centroids, the block instead
loops over several tiles of rows, and also accumulates the cluster sums.

Tensor cores multiply 16-bit numbers, so each float32 factor is split into a sum of 16-bit
parts (Henry, Tang and Heinecke, 2019, arXiv:1904.06376).
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from jaxunsup._engine.data.reduction import get_rows_per_block, scan_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.linalg.dense import round_to_power_of_two
from jaxunsup._engine.linalg.layout import compute_squared_norms
from jaxunsup.kmeans._distances import (
    DistanceError,
    compute_error_bounds,
    get_infinite_key,
    merge_key_pairs,
    pack_keys,
    unpack_label,
)
from jaxunsup.kmeans._units import get_inactive_sentinel, get_max_square

_SUM_BLOCK_COUNT = 264  # thread blocks that accumulate sums: two per SM of an H100
_MAX_TILES_PER_BLOCK = 64  # Tensor cores truncate as they add, which biases long sums.
_STAGING_BYTES = 2**16  # of centroids in a thread block's shared memory
_NATIVE_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)  # Others are cast to float32.
# Centered centroids are scaled to this magnitude. A row 2,000 times as far from the origin
# then leaves float16's range, and is ambiguous.
_SCALED_MAGNITUDE = 16
_MIN_SCALE = 2.0**-30  # Below this, unscaled squared distances may overflow float32.
_EXACT_PART_COUNT = 3  # bfloat16 parts that add up to a float32 exactly
_TILE, _MIN_COLUMNS = 64, 16  # `wgmma` multiplies 64 rows by a multiple of 16 columns.
_MAX_SLAB_COLUMNS, _MAX_GROUP_SIZE = 128, 256  # the largest that fit the registers

_LAYOUT = plgpu.Layout.WGMMA
_ROW_LAYOUT, _COLUMN_LAYOUT = _LAYOUT.reduce(1), _LAYOUT.reduce(0)

type _Sums = tuple[Array, Array, Array]  # the fields of `ClusterSums`


class _Tiling(NamedTuple):
    rows: int  # in a tile
    centroids: int  # in a group
    columns: int  # in a slab
    has_sums: bool
    part_count: int  # of each factor. One float16 has TF32's digits, at twice its speed.


def _choose_tiling(k: int, d: int, with_sums: bool, part_count: int) -> _Tiling:
    """Return the largest tiles that fit the registers, with sums only if those fit too."""
    if d > _MAX_SLAB_COLUMNS:  # The rows are read again for each group of centroids.
        group_size = min(_MAX_GROUP_SIZE, max(_TILE, pl.next_power_of_2(k)))
        return _Tiling(_TILE, group_size, _TILE, False, part_count)
    columns, has_one_group = max(_MIN_COLUMNS, pl.next_power_of_2(d)), k <= _TILE
    rows = _TILE if has_one_group else 2 * _TILE
    return _Tiling(rows, _TILE, columns, with_sums and has_one_group, part_count)


class _Inputs(NamedTuple):
    """The kernel's inputs, padded to whole tiles."""

    x: Shaped[Array, "n d"]  # If n is not a multiple, the last two tiles overlap.
    weight: Float[Array, " tiles*rows"]
    factors: Float[Array, " 2"]  # the gain of `Rows.transform`, and the scale for float16
    origin: Float[Array, " d"]  # times the scale
    centered: Float[Array, "parts k d"]  # the centroids minus the origin, times the scale
    squared_norms: Float[Array, " k"]  # of `centered`; inf for padding and inactive ones
    centroids: Float[Array, "3 k d"]  # in bfloat16 parts


class _Outputs(NamedTuple):
    labels: Int[Array, " tiles*rows"]
    threshold: Float[Array, " tiles*rows"]  # of `ErrorBounds`, times the scale squared
    # These two are written only with `has_sums`, and cover the unambiguous rows.
    squares: Float[Array, " tiles*rows"]  # to the nearest centroid
    offset: Float[Array, "blocks 64 d"]  # each thread block's `ClusterSums.offset`


# Preparing rows of any shape for the kernel


def estimate_labels(
    centroids: Float[Array, "k d"], origin: Float[Array, " d"], rows: Rows, with_sums: bool
) -> tuple[_Sums | None, tuple[Int[Array, " n"], Float[Array, " n"]]]:
    """Return the sums of unambiguous rows, and each label and `ErrorBounds.threshold`.

    The sums are `None` unless `with_sums` is true and they fit the registers.
    """
    k, d = centroids.shape
    tiling = _choose_tiling(k, d, with_sums, 1 if rows.precision == "fastest" else 2)
    padding = (0, -k % tiling.centroids), (0, -d % tiling.columns)

    def pad_and_split(points: Array, count: int, dtype: DTypeLike) -> Array:
        return jnp.stack(_split_into_parts(jnp.pad(points, padding), count, dtype))

    def estimate_block(constants: Any, block: Block) -> tuple[_Sums | None, Any]:
        n, x = len(block.x), block.rows.x
        x = x if x.dtype in _NATIVE_DTYPES else x.astype(jnp.float32)
        x = jnp.pad(x, ((0, max(0, tiling.rows - n)), padding[1]))
        # The last tile overlaps the one before. Its repeated rows are a gap of weight 0.
        gap_start, gap_size = n - n % tiling.rows or n, len(x) - n or -n % tiling.rows

        def remove_gap(values: Array) -> Array:
            return jnp.concatenate([values[:gap_start], values[gap_start + gap_size :]])

        before, gap = block.weight[:gap_start], jnp.zeros(gap_size, jnp.float32)
        weight = jnp.concatenate([before, gap, block.weight[gap_start:]])
        inputs = _Inputs(x, weight, *constants)
        outputs, scale = _launch_kernel(inputs, tiling), inputs.factors[1]
        labels, threshold = remove_gap(outputs.labels), remove_gap(outputs.threshold)
        estimate = (
            labels,
            jnp.where(block.weight != 0, _unscale_threshold(threshold, scale, d), -1),
        )
        if not tiling.has_sums:
            return None, estimate
        squares = jnp.minimum(remove_gap(outputs.squares), get_max_square(threshold))
        is_member = (jnp.arange(k)[:, None] == labels[None]) & (threshold < 0)[None]
        mass, distortion = (
            jnp.where(is_member, term[None], 0).sum(1)
            for term in (block.weight, block.weight * squares)
        )
        return (mass, outputs.offset.sum(0)[:k, :d], distortion), estimate

    is_active = centroids[:, :1] != get_inactive_sentinel(centroids)
    centered = jnp.where(is_active, centroids - origin[None], 0)
    scale = 1 / round_to_power_of_two(jnp.abs(centered).max() / _SCALED_MAGNITUDE)
    norms = jnp.where(is_active[:, 0], compute_squared_norms(centered * scale), jnp.inf)
    constants = (
        jnp.append(1.0 if rows.transform is None else rows.transform.gain, scale),
        jnp.pad(origin * scale, padding[1]),
        pad_and_split(centered * scale, tiling.part_count, jnp.float16),
        jnp.pad(norms, padding[0], constant_values=jnp.inf),
        pad_and_split(centroids, _EXACT_PART_COUNT, jnp.bfloat16),
    )
    # Slicing a block copies it, so rows that need no cast or padding are read in place.
    is_in_place = rows.x.dtype in _NATIVE_DTYPES and not any(padding[1])
    size = rows.n if is_in_place else get_rows_per_block(d + padding[1][1])
    return scan_rows(estimate_block, constants, rows, size=size)


def _unscale_threshold(
    threshold: Float[Array, " b"], scale: Array, d: int
) -> Float[Array, " b"]:
    """Convert `threshold` to unscaled squares, which may underflow or overflow float32."""
    underflow = 16 * d * float(jnp.finfo(threshold.dtype).tiny)
    unscaled = jnp.where(scale > _MIN_SCALE, threshold / scale / scale + underflow, jnp.inf)
    return jnp.where(threshold < 0, -1, unscaled)


def _split_into_parts(value: Array, count: int, dtype: DTypeLike) -> list[Array]:
    """Return `count` arrays of `dtype` whose sum approximates the float32 `value`."""
    parts, mask = [], -1 << 23 - jnp.finfo(dtype).nmant
    for _ in range(count - 1):
        # Truncate with a bit mask, since XLA would remove a cast to `dtype` and back.
        bits = lax.bitcast_convert_type(value, jnp.int32) & mask
        parts.append(lax.bitcast_convert_type(bits, jnp.float32))
        value = value - parts[-1]
    return [part.astype(dtype) for part in (*parts, value)]


def _launch_kernel(inputs: _Inputs, tiling: _Tiling) -> _Outputs:
    """Run the kernel. Each thread block writes its own sums, so it is deterministic."""
    (n, d), (height, width, columns, has_sums, part_count) = inputs.x.shape, tiling
    block_count = tile_count = pl.cdiv(n, height)
    if has_sums:
        block_count = max(
            min(tile_count, _SUM_BLOCK_COUNT), tile_count // _MAX_TILES_PER_BLOCK
        )
    step_count = inputs.centered[0].size // (width * columns)
    stage_bytes = 2 * part_count * width * columns
    stage_count = min(step_count, max(2, min(4, _STAGING_BYTES // stage_bytes)))

    def allocate_shared(*shape: int, dtype: Any = jnp.bfloat16) -> Any:
        """Return shared memory in the layout in which `wgmma` reads its operands."""
        tile_width = min(64, columns)
        tiled = plgpu.TilingTransform((8, tile_width))  # type: ignore[abstract]
        swizzled = plgpu.SwizzleTransform(2 * tile_width)  # type: ignore[abstract]
        return plgpu.SMEM(shape, dtype, transforms=(tiled, swizzled))

    copy_count = part_count + _EXACT_PART_COUNT * has_sums
    stages_shape = stage_count, part_count, width, columns
    scratch = {
        "centered": allocate_shared(*stages_shape, dtype=jnp.float16),
        "loaded": plgpu.Barrier(num_arrivals=copy_count, num_barriers=stage_count),
    }
    if has_sums:
        scratch |= {
            "centroids": allocate_shared(_EXACT_PART_COUNT, width, columns),
            "members": allocate_shared(height, width),
            "terms": allocate_shared(_EXACT_PART_COUNT, height, columns),
        }
    per_row = functools.partial(jax.ShapeDtypeStruct, (tile_count * height,))
    offset = jax.ShapeDtypeStruct(
        (block_count, width, d) if has_sums else (1,), jnp.float32
    )
    outputs = plgpu.kernel(
        functools.partial(_run_thread_block, tiling, block_count),
        out_type=(per_row(jnp.int32), per_row(jnp.float32), per_row(jnp.float32), offset),
        scratch_types=scratch,
        grid=(block_count,),
        grid_names=("block",),
        kernel_name="nearest_centroids",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(*inputs)
    return _Outputs(*outputs)


# The kernel


def _run_thread_block(tiling: _Tiling, block_count: int, *refs: Any, **smem: Any) -> None:
    """Label tiles of rows. A step multiplies a slab of columns by a group of centroids."""
    inputs: Any = _Inputs(*refs[: len(_Inputs._fields)])
    outputs = _Outputs(*refs[len(_Inputs._fields) :])
    height, width, columns, has_sums, part_count = tiling
    (n, d), block = inputs.x.shape, lax.axis_index("block")
    slab_count, group_count = d // columns, inputs.squared_norms.shape[0] // width
    step_count, stage_count = slab_count * group_count, smem["centered"].shape[0]
    infinity = int(get_infinite_key(jnp.float32))

    def prefetch_centroids(step: Any) -> None:
        (group, slab), (_, stage) = _divmod(step, slab_count), _divmod(step, stage_count)
        barrier = smem["loaded"].at[stage]
        for part in range(part_count):
            window = part, _get_slice(group, width), _get_slice(slab, columns)
            plgpu.copy_gmem_to_smem(
                inputs.centered.at[window], smem["centered"].at[stage, part], barrier
            )
        for part in range(_EXACT_PART_COUNT * has_sums):
            source = inputs.centroids.at[part]
            plgpu.copy_gmem_to_smem(source, smem["centroids"].at[part], barrier)

    def load_rows(tile: Array, slab: Any) -> Array:
        rows = pl.ds(jnp.minimum(tile * height, n - height), height)
        x = _load_registers(inputs.x.at[rows, _get_slice(slab, columns)], _LAYOUT)
        return x.astype(jnp.float32) * inputs.factors[0]

    def split_rows(x: Array, slab: Any) -> tuple[list[Array], Array]:
        """Return the float16 parts of the centered, scaled rows, and squared norms."""
        z = x * inputs.factors[1] - _load_per_column(inputs.origin, slab, x.shape)
        return _split_into_parts(z, part_count, jnp.float16), (z * z).sum(1)

    def accumulate_products(products: Any, row_parts: list[Array], step: Array) -> None:
        stage = _divmod(step, stage_count)[1]
        if not has_sums:
            plgpu.barrier_wait(smem["loaded"].at[stage])
        pairs = [(1, 0), (0, 1), (0, 0)] if part_count == 2 else [(0, 0)]
        for row_part, centroid_part in pairs:
            centered = smem["centered"].at[stage, centroid_part]
            plgpu.wgmma(products, row_parts[row_part], centered.transpose((1, 0)))
        plgpu.wgmma_wait(0)
        if step_count > stage_count:
            plgpu.commit_smem()  # Every warp's reads must end before the next copy.
            pl.when(step + stage_count < step_count)(
                lambda: prefetch_centroids(step + stage_count)
            )

    def label_tile(tile: Array, x: Array | None) -> tuple[Array, Array]:
        """Write labels and thresholds. `x` is the tile's rows, if they are one slab."""
        cached = None if x is None else split_rows(x, 0)

        def compute_squares(group: Array, products: Any) -> tuple[Array, Array]:
            def add_slab(slab: Any, norms: Any) -> Array:
                row_parts, slab_norms = cached or split_rows(load_rows(tile, slab), slab)
                accumulate_products(products, row_parts, group * slab_count + slab)
                return norms + slab_norms

            norms = (
                add_slab(0, 0.0)
                if cached
                else lax.fori_loop(0, slab_count, add_slab, zeros)
            )
            centroid_norms = _load_per_column(inputs.squared_norms, group, products.shape)
            squares = centroid_norms - 2 * products[...] + _broadcast_per_row(norms, width)
            return squares, norms

        def merge_group(group: Array, carry: Any) -> Any:
            smallest, best_group, _ = carry
            squares, norms = pl.run_scoped(
                functools.partial(compute_squares, group),
                plgpu.ACC((height, width), jnp.float32),
            )
            keys = pack_keys(squares, _get_column_indices(squares.shape), width)
            first, second = keys.min(1), infinite_keys
            if part_count == 2:
                is_first = keys == _broadcast_per_row(first, width)
                second = jnp.where(is_first, infinity, keys).min(1)
            best_group = jnp.where(
                first >= smallest[0], best_group, _fill_per_row(height, 0) + group
            )
            return merge_key_pairs(smallest, (first, second)), best_group, norms

        zeros, infinite_keys = _fill_per_row(height, 0.0), _fill_per_row(height, infinity)
        initial_carry = (infinite_keys, infinite_keys), _fill_per_row(height, 0), zeros
        keys, best_group, norms = lax.fori_loop(0, group_count, merge_group, initial_carry)
        labels = best_group * width + unpack_label(keys[0], width)
        threshold = _compute_threshold(keys, norms, d, tiling)
        outputs.labels[_get_slice(tile, height)] = labels
        outputs.threshold[_get_slice(tile, height)] = threshold
        return labels, threshold

    def label_and_sum_tiles(total: Any) -> None:
        tile_count = _divmod(pl.cdiv(n, height) - block + (block_count - 1), block_count)[0]
        plgpu.barrier_wait(smem["loaded"].at[0])

        @pl.loop(0, tile_count)
        def _(iteration: Array) -> None:
            tile = iteration * block_count + block
            x, rows = load_rows(tile, 0), _get_slice(tile, height)
            weight = _load_registers(inputs.weight.at[rows], _ROW_LAYOUT)
            labels, threshold = label_tile(tile, x)
            weight = jnp.where(threshold < 0, weight, 0.0)
            outputs.squares[rows] = _accumulate_residuals(x, labels, weight, total, smem)

        outputs.offset[block] = total[...]

    for step in range(stage_count):
        prefetch_centroids(step)
    if has_sums:
        pl.run_scoped(label_and_sum_tiles, plgpu.ACC((width, d), jnp.float32))
    else:
        label_tile(block, load_rows(block, 0) if slab_count == 1 else None)


def _accumulate_residuals(
    x: Array, labels: Array, weight: Array, total: Any, smem: Any
) -> Float[Array, " rows"]:
    """Add each cluster's weighted residuals to `total`, and return their squared norms."""
    width, columns = total.shape
    is_member = _get_column_indices((len(x), width)) == _broadcast_per_row(labels, width)
    members = jnp.where(is_member, 1.0, 0.0).astype(jnp.float32).astype(jnp.bfloat16)

    def gather_centroids(gathered: Any) -> Array:
        for part in range(_EXACT_PART_COUNT):
            plgpu.wgmma(gathered, members, smem["centroids"].at[part])
        return gathered[...]

    assigned = pl.run_scoped(gather_centroids, plgpu.ACC((len(x), columns), jnp.float32))
    weight = _broadcast_per_row(weight, columns)
    residuals = jnp.where(weight == 0, 0.0, x - assigned)
    smem["members"][...] = members
    terms = _split_into_parts(residuals * weight, _EXACT_PART_COUNT, jnp.bfloat16)
    for part, term in enumerate(terms):
        smem["terms"][part] = term
    plgpu.commit_smem()
    for part in reversed(range(_EXACT_PART_COUNT)):
        plgpu.wgmma(total, smem["members"].transpose((1, 0)), smem["terms"].at[part])
    plgpu.wgmma_wait(0)
    return (residuals * residuals).sum(1)


def _compute_threshold(
    keys: Any, norms: Array, d: int, tiling: _Tiling
) -> Float[Array, " rows"]:
    """Return `ErrorBounds.threshold`, given the squared `norms` of the scaled rows.

    The error bound allows for three things: two parts keep 21 bits, float16 underflows
    below 2^-24, and tensor cores truncate as they add.
    """
    first, second = (lax.bitcast_convert_type(key, jnp.float32) for key in keys)
    relative = (d + 64) * float(jnp.finfo(jnp.float32).eps)
    if tiling.part_count == 1:  # Only rows outside float16's range are ambiguous.
        second = jnp.where(norms + first < d * 2.0**-20, 0.0, jnp.inf).astype(first.dtype)
    error = DistanceError(relative * (norms + 1), relative)
    return compute_error_bounds(first, second, error, tiling.centroids).threshold


def _divmod(a: Any, b: int) -> tuple[Array, Array]:
    return lax.div(jnp.int32(a), jnp.int32(b)), lax.rem(jnp.int32(a), jnp.int32(b))


def _get_slice(index: Any, size: int) -> Any:
    return pl.ds(index * size, size)


def _load_registers(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _load_per_column(ref: Any, index: Any, shape: tuple[int, ...]) -> Array:
    """Load slice `index` of a vector, and repeat it in every row of `shape`."""
    values = _load_registers(ref.at[_get_slice(index, shape[1])], _COLUMN_LAYOUT)
    return lax.broadcast_in_dim(values, shape, (1,))


def _fill_per_row(height: int, value: float) -> Shaped[Array, " rows"]:
    dtype = jnp.float32 if isinstance(value, float) else jnp.int32
    return plgpu.layout_cast(jnp.full(height, value, dtype), _ROW_LAYOUT)


def _broadcast_per_row(
    values: Shaped[Array, " rows"], width: int
) -> Shaped[Array, "rows width"]:
    return lax.broadcast_in_dim(values, (len(values), width), (0,))


def _get_column_indices(shape: tuple[int, ...]) -> Int[Array, "rows width"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=_LAYOUT)
