"""Dense linear algebra on small matrices, arranged to keep float32 accurate."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxunsup._engine.backend import is_cpu, is_gpu
from jaxunsup._engine.compilation import compiled_without_retracing
from jaxunsup._engine.linalg.layout import get_diagonal
from jaxunsup._engine.retracing import call_at_lowering
from jaxunsup._engine.tracing import get_namespace, is_tracing, stop_gradient

_MAX_JACOBI_SWEEPS = 30  # The limit of LAPACK's `gesvj`; convergence is quadratic.
# In units of the smallest normal number. It keeps a unit and its inverse from underflowing.
_MIN_UNIT = 64
QR_ROUNDING = 16  # the rounding error of a column of R, in eps times that column's norm
# In eps times the largest. A smaller scale may be only rounding error, and normalizing it
# to 1 would corrupt the other directions.
_MIN_GRAM_SCALE = 256
_SIGN_TIE_RATIO = 0.99  # Entries this close to the largest magnitude count as tied with it.


def safe_sqrt(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the square root of `x`, or 0 with a finite derivative where `x <= 0`."""
    xp, is_zero = get_namespace(x), x <= 0
    return xp.where(is_zero, 0, xp.sqrt(xp.where(is_zero, 1, x)))


def safe_norm(x: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """Return the Euclidean norm along `axis`, even if the squares are out of range."""
    unit = round_to_power_of_two(abs(x).max(axis, keepdims=True))
    return safe_sqrt(((x * (1 / unit)) ** 2).sum(axis)) * unit.squeeze(axis)


def safe_divide(a: Float[ArrayLike, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    """Return `a / b`, or 0 with a finite derivative where `b` is 0."""
    return (_divide_with_jvp if is_tracing() else _divide)(a, b)


def _divide(a: Any, b: Array) -> Array:
    xp = get_namespace(a, b)
    return xp.where(b == 0, 0, a / xp.where(b == 0, 1, b))


_divide_with_jvp = jax.custom_jvp(_divide)


@_divide_with_jvp.defjvp
def _compute_divide_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # JAX's own rule squares b, which overflows or underflows long before b does.
    (a, b), (da, db) = primals, tangents
    quotient = safe_divide(a, b)
    return quotient, (da - quotient * db) * safe_divide(jnp.ones_like(b), b)


def get_rounding_bound(value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the maximum rounding error of a number of the magnitude of `value`."""
    return jnp.finfo(value.dtype).eps / 2 * abs(value)


def round_to_power_of_two(magnitude: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return a power of two near `magnitude`, by which division is exact."""
    xp, info = get_namespace(magnitude), jnp.finfo(magnitude.dtype)
    magnitude, min_magnitude = abs(stop_gradient(magnitude)), _MIN_UNIT * info.tiny
    magnitude = xp.where(
        magnitude >= info.tiny, xp.clip(magnitude, min_magnitude, 1 / min_magnitude), 1
    )
    if xp is np:
        # Round to the nearer power: the mantissa is from 0.5 to 1.
        mantissa, exponent = np.frexp(magnitude)
        return xp.ldexp(np.ones_like(magnitude), exponent - (mantissa < 0.75))
    return lax.reduce_precision(magnitude, info.nexp, mantissa_bits=0)


def add_exactly(value: Array, change: Array) -> tuple[Array, Array]:
    """Return `value + change`, and the rounding error of that sum for a small `change`."""
    # The barrier keeps the compiler from simplifying the rounding away.
    total = lax.optimization_barrier(value + change) if is_tracing() else value + change
    return total, stop_gradient((value - total) + change)


def create_diagonal_matrices(
    diagonals: Float[Array, "*batch d"],
) -> Float[Array, "*batch d d"]:
    identity = jnp.eye(diagonals.shape[-1], dtype=diagonals.dtype)
    return diagonals[..., None] * jnp.expand_dims(identity, range(diagonals.ndim - 1))


def solve_lower(
    lower: Float[Array, "*batch m m"], b: Float[Array, "*batch m p"]
) -> Float[Array, "*batch m p"]:
    """Return `inv(lower) @ b`, reading only the lower triangle."""
    return lax.linalg.triangular_solve(lower, b, left_side=True, lower=True)


def invert_lower(lower: Float[Array, "*batch m m"]) -> Float[Array, "*batch m m"]:
    identity = jnp.eye(lower.shape[-1], dtype=lower.dtype)
    return solve_lower(lower, jnp.broadcast_to(identity, lower.shape))


@jax.custom_jvp
def qr(a: Float[Array, "*batch d m"]) -> tuple[Array, Array]:
    """Return the reduced QR of `a`. JAX's own derivative multiplies at low precision."""
    basis, triangle = jnp.linalg.qr(a)
    return basis, triangle


@qr.defjvp
@compiled_without_retracing
def _compute_qr_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    basis, triangle = qr(*primals)
    tangent = lax.linalg.triangular_solve(triangle, *tangents)
    projected = basis.mT @ tangent
    skew = jnp.tril(projected, -1) - jnp.tril(projected, -1).mT
    basis_tangent = tangent + basis @ (skew - projected)
    return (basis, triangle), (basis_tangent, (projected - skew) @ triangle)


def orthonormalize(a: Float[Array, "d m"]) -> Float[Array, "d m"]:
    """Return orthonormal columns whose first j span the same space as those of `a`."""
    return qr(a)[0]


def compute_right_inverse(
    a: Float[Array, "k d"],
) -> tuple[Float[Array, "d k"], Float[Array, ""]]:
    """Return the pseudo-inverse and log volume of `a`, with independent or zero rows."""
    # Each zero row gets a unit vector in an extra column, orthogonal to all other rows.
    padded = jnp.concatenate(
        [a, create_diagonal_matrices((a == 0).all(1).astype(a.dtype))], axis=1
    )
    basis, triangle = qr(padded.T)
    inverse = lax.linalg.triangular_solve(triangle, basis[: a.shape[1]].T, left_side=True)
    return inverse.T, jnp.log(jnp.abs(get_diagonal(triangle))).sum()


def find_nearest_rotation(a: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """Return the orthogonal factor of the polar decomposition of `a`."""
    left, _, right = lax.linalg.svd(jnp.where(jnp.isfinite(a), a, 0))
    return left @ right


def compute_right_svd(
    a: Float[Array, "m d"],
) -> tuple[Float[Array, " r"], Float[Array, "d r"]]:
    """Return the singular values, largest first, and right singular vectors as columns."""
    # LAPACK may never return from an SVD of non-finite numbers.
    xp = get_namespace(a)
    a = xp.where(xp.isfinite(a), a, 0)
    if xp is np:
        _, values, vectors = xp.linalg.svd(a, full_matrices=False)
        return values, vectors.T
    # With the GPU default, Jacobi, the vectors are orthogonal only to about 100 eps.
    algorithm = lax.linalg.SvdAlgorithm.QR if is_gpu() else None
    _, values, vectors = lax.linalg.svd(a, full_matrices=False, algorithm=algorithm)
    return values, vectors.T


def compute_graded_svd(
    a: Float[Array, "d d"],
) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
    """As `compute_right_svd`, but slower, for columns of very different magnitudes.

    Small values are usually accurate if the largest entries come first, and under
    the QR iteration (Demmel and Kahan, 1990) rather than divide and conquer.
    """
    a = jnp.where(jnp.isfinite(a), a, 0)
    order = jnp.argsort(-jnp.abs(a).max(0))
    triangle = jnp.linalg.qr(a[:, order], mode="r")
    # The rounding error of a large duplicate column could dominate small columns.
    rounding = QR_ROUNDING * jnp.finfo(a.dtype).eps * safe_norm(triangle, 0)[None]
    triangle = jnp.where(jnp.abs(triangle) > rounding, triangle, 0)
    values, vectors = call_at_lowering(_decompose_triangle, triangle)
    return values, vectors[jnp.argsort(order)]


def _decompose_triangle(is_exported: bool, triangle: Array) -> tuple[Array, Array]:
    # A TPU has no QR iteration, and `jax.export` refuses to serialize a CPU's.
    if is_gpu() or (is_cpu() and not is_exported):
        vectors, values, _ = lax.linalg.svd(
            triangle.T, algorithm=lax.linalg.SvdAlgorithm.QR
        )
        return values, vectors
    return compute_jacobi_svd(triangle)


def compute_jacobi_svd(
    a: Float[Array, "d d"],
) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
    """As `compute_right_svd`, by rotating pairs of columns until all are orthogonal.

    The columns' scales do not affect its relative accuracy (Demmel and Veselić, 1992).
    """
    d, half = len(a), -(-len(a) // 2)
    tolerance = d**0.5 * jnp.finfo(a.dtype).eps
    # A round-robin schedule: row 0 stays, and the others cycle past each other.
    cycle = np.r_[1:half, 2 * half - 1 : half - 1 : -1]
    permutation = np.arange(2 * half)
    permutation[cycle] = np.roll(cycle, 1)

    def rotate_pairs(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, has_rotated = carry
        norms = safe_norm(rows[:, :d], 1)[:, None]
        directions = safe_divide(rows[:, :d], norms)
        cosine = (directions[:half] * directions[half:]).sum(1, keepdims=True)
        ratio, needs_rotation = norms[half:] / norms[:half], abs(cosine) > tolerance
        cotangent = (ratio - 1 / ratio) / (2 * cosine)  # of twice the angle
        tangent = 1 / (cotangent + jnp.copysign(jnp.hypot(1, cotangent), cotangent))
        tangent = jnp.where(needs_rotation, tangent, 0)
        secant = jnp.hypot(1, tangent)
        sine, half_tangent = tangent / secant, tangent / (1 + secant)
        # Rutishauser's form, in which small rotations do not inflate the norms.
        first, second = rows[:half], rows[half:]
        rotated = (
            first - sine * (second + half_tangent * first),
            second + sine * (first - half_tangent * second),
        )
        return jnp.concatenate(rotated)[permutation], has_rotated | (tangent != 0).any()

    def run_sweep(carry: Any) -> Any:
        initial_carry = carry[0], jnp.bool(False)
        return *lax.fori_loop(0, 2 * half - 1, rotate_pairs, initial_carry), carry[2] + 1

    # Each row holds a column of `a`, and then its singular vector.
    rows = jnp.pad(jnp.hstack([a.T, jnp.eye(d, dtype=a.dtype)]), ((0, d % 2), (0, 0)))
    rows = lax.while_loop(
        lambda carry: carry[1] & (carry[2] < _MAX_JACOBI_SWEEPS),
        run_sweep,
        (rows, jnp.bool(True), 0),
    )[0][:d]
    values = safe_norm(rows[:, :d], 1)
    order = jnp.argsort(-values)
    return values[order], rows[order, d:].T


def compute_eigenpairs(
    matrix: Float[Array, "m m"],
) -> tuple[Float[Array, " m"], Float[Array, "m m"]]:
    """Return the eigenvalues of symmetric `matrix`, descending, and eigenvector columns."""
    xp = get_namespace(matrix)
    values, vectors = xp.linalg.eigh(xp.where(xp.isfinite(matrix), matrix, 0))
    return values[::-1], vectors[:, ::-1]


def decompose_graded_gram(
    matrix: Float[Array, "m m"],
) -> tuple[Float[Array, " m"], Float[Array, "m m"]]:
    """Return the square-rooted eigenvalues and the eigenvectors of a graded Gram matrix.

    A graded matrix has rows and columns of very different scales. The error of `eigh` is
    eps times the largest eigenvalue. This function takes the SVD of a square root instead,
    whose error is eps times the square root of that eigenvalue.
    """
    xp = get_namespace(matrix)
    scale = safe_sqrt(get_diagonal(matrix))
    scale = xp.maximum(scale, _MIN_GRAM_SCALE * jnp.finfo(scale.dtype).eps * scale.max())
    values, vectors = compute_eigenpairs(safe_divide(matrix, xp.outer(scale, scale)))
    return compute_right_svd(safe_sqrt(values)[:, None] * vectors.T * scale[None])


def get_canonical_signs(vectors: Float[Array, "k d"]) -> Float[Array, " k"]:
    """Return the signs that make the largest entry of each row of `vectors` positive.

    Among nearly tied entries the first is used, so that rounding can't flip a sign.
    """
    xp = get_namespace(vectors)
    magnitude = xp.abs(vectors)
    # A key is twice the index plus the sign bit, so the first entry has the smallest key.
    keys = 2 * xp.arange(vectors.shape[1], dtype=np.int32)[None] + (vectors < 0)
    is_largest = magnitude >= _SIGN_TIE_RATIO * magnitude.max(1, keepdims=True)
    first = xp.where(is_largest, keys, 2 * vectors.shape[1]).min(1)
    return (1 - 2 * (first & 1)).astype(vectors.dtype)
