"""Affine maps between rows and their coordinates, shared by PCA, FA and ICA."""

from jaxtyping import Array, Float

from jaxunsup._engine.data.padding import compiled_per_row
from jaxunsup._engine.data.reduction import MATMUL_BLOCK_ROWS, get_rows_per_block, map_rows
from jaxunsup._engine.data.rows import Block, Rows


@compiled_per_row
def encode(
    rows: Rows, matrix: Float[Array, "k d"], mean: Float[Array, " d"]
) -> Float[Array, "n k"]:
    """Return `(x - mean) @ matrix.T`. Subtracting first is accurate for data far from 0."""

    def encode_block(params: tuple[Array, Array], block: Block) -> Array:
        matrix, mean = params
        return (block.x - mean[None]) @ matrix.T

    size = get_rows_per_block(rows.d, MATMUL_BLOCK_ROWS)
    return map_rows(encode_block, (matrix, mean), rows, size=size)


@compiled_per_row
def decode(
    rows: Rows, matrix: Float[Array, "k d"], mean: Float[Array, " d"]
) -> Float[Array, "n d"]:
    """Return `z @ matrix + mean`, where `z` is `rows.x`."""
    return rows.x.astype(rows.dtype) @ matrix + mean[None]
