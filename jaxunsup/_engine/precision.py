"""The precision of an accelerator's float32 matmuls in a pass over the rows."""

from typing import Literal, NamedTuple

Precision = Literal["highest", "high", "fastest"]


class MatmulPrecision(NamedTuple):
    setting: str  # for `jax.default_matmul_precision`
    rounding: float  # each operand's extra relative error, on the least exact platform


MATMUL_PRECISIONS = {
    "highest": MatmulPrecision("highest", 0.0),
    # JAX's own "high" is TF32 on a GPU, which is no better than its default there.
    "high": MatmulPrecision("BF16_BF16_F32_X3", 2.0**-16),
    "fastest": MatmulPrecision("default", 2.0**-8),
}
