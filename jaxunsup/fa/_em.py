"""EM for factor analysis: the accelerated step, the textbook step and their E-step.

Textbook EM (Rubin and Thayer, 1982) needs about 1 / noise iterations when a noise variance
is small. The fits run an accelerated step, which has the same fixed points and also never
increases the loss. It extends both halves of the M-step:

- The loadings take the parameter-expanded step of Liu, Rubin and Wu (1998), which also
  estimates the covariance of the factors and absorbs it into the loadings.
- Each noise variance is then multiplied by the observed over the expected variance of its
  residual. At that point, EM's upper bound on the loss equals the current loss again.

No step forms a d x d matrix.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.padding import compiled_with_padding
from jaxunsup._engine.data.reduction import average_rows, get_rows_per_block
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import Cause, create_fault_at
from jaxunsup._engine.linalg.dense import solve_lower
from jaxunsup._engine.linalg.layout import compute_squared_norms, get_diagonal
from jaxunsup._engine.linalg.products import sum_weighted_rows
from jaxunsup._engine.result import mask_invalid_result
from jaxunsup._engine.solvers.em import Step, subtract_rounding
from jaxunsup._engine.stats.moments import compute_column_statistics, standardize_block
from jaxunsup.fa._params import Params

# A weighted sum over one block of a quadratic function of the rows.
type Kernel = Callable[[Projection, Block], Any]
# The mean of a kernel over a dataset. The derivative supplies its own.
type AverageFn = Callable[[Kernel, Projection], Any]

# Caps the information in a loading: tiny noise determines the factors, not the loadings.
_MIN_INFORMATION_NOISE = 0.05
# Up to this multiple of the floor, noise counts as on it, since log and exp round it.
_FLOOR_MARGIN = 1.001
# The rounding error of a log noise variance, in units of eps / sqrt(noise).
_LOG_NOISE_ROUNDING = 4
# Above this, 1 - leverage starts to cancel. At most 2 k leverages are that large.
_HIGH_LEVERAGE = 0.5


# The accelerated step, on centered and standardized rows.


def compute_accelerated_step(
    params: Params, rows: Dataset, floor: Float[Array, ""]
) -> Step[Params]:
    """Run one iteration of a fit, with every noise variance at least `floor`."""
    average_fn = functools.partial(average_kernel, rows)
    loss, next_params, information = update_params(params, average_fn)
    next_params = next_params._replace(noise=jnp.maximum(next_params.noise, floor))
    log_noise_shift = subtract_rounding(
        jnp.log(next_params.noise / params.noise),
        _LOG_NOISE_ROUNDING * rows.eps / jnp.sqrt(params.noise),
    )
    loadings_shift = next_params.loadings - params.loadings
    shift = jnp.concatenate([loadings_shift.ravel(), log_noise_shift])
    fault = create_fault_at(next_params.noise <= floor, Cause.NOISE_ON_FLOOR)
    return Step(loss, next_params, shift, information, fault)


def update_params(
    params: Params, average_fn: AverageFn
) -> tuple[Float[Array, ""], Params, Float[Array, " m"]]:
    """Return the loss, the next params, and the information per loading and log noise."""
    loss, updated = update_loadings(params, average_fn)
    noise, expected_variances = _update_noise(updated, average_fn)
    loadings_information = jnp.repeat(
        1 / jnp.maximum(params.noise, _MIN_INFORMATION_NOISE), params.loadings.shape[1]
    )
    information = jnp.concatenate([loadings_information, expected_variances / 2])
    return loss, updated._replace(noise=noise), information


def update_loadings(params: Params, average_fn: AverageFn) -> tuple[Array, Params]:
    """Return the loss at `params`, and `params` after the parameter-expanded step."""

    def sum_moments(projection: Projection, block: Block) -> tuple[Array, Array, Array]:
        posterior = infer_factors(projection, block)
        weighted_factors = (posterior.factors * block.weight[:, None]).T
        return (
            block.weight @ posterior.squared_distances,
            weighted_factors @ block.x,
            weighted_factors @ posterior.factors,
        )

    projection = Projection.from_params(params)
    squared_distance, cross_moment, second_moment = average_fn(sum_moments, projection)
    cholesky = jnp.linalg.cholesky(second_moment + projection.posterior_covariance)
    params = params._replace(loadings=solve_lower(cholesky, cross_moment).T)
    return squared_distance / 2 - projection.log_density_at_mean, params


def _update_noise(params: Params, average_fn: AverageFn) -> tuple[Array, Array]:
    """Return the next noise variances, and the expected variances of the residuals."""

    def sum_squared_residuals(projection: Projection, block: Block) -> Array:
        residuals = infer_factors(projection, block, reproject=True).residuals
        return sum_weighted_rows(block.weight, jnp.square(residuals))

    projection = Projection.from_params(params)
    observed = average_fn(sum_squared_residuals, projection)
    expected = projection.compute_residual_variances()
    return params.noise * observed / expected, expected


def average_kernel[T](rows: Dataset, kernel: Callable[[Any, Block], T], shared: Any) -> T:
    """Return the weighted mean of `kernel`. With `rows` bound, this is an `AverageFn`."""
    return average_rows(kernel, shared, rows, size=get_rows_per_block(rows.d))


def is_on_floor(noise: Float[Array, " d"], floor: Array) -> Bool[Array, " d"]:
    return noise <= _FLOOR_MARGIN * floor


# The textbook step, on rows in the units of the data.


@compiled_with_padding
def compute_textbook_step(params: Params, rows: Rows, floor: Array) -> Params:
    projection = Projection.from_params(params)
    return compute_m_step(rows, projection, projection.posterior_covariance, floor)


@compiled
def compute_m_step(
    rows: Rows, factors: "Projection | Array", covariance: Array, floor: Array
) -> Params:
    """Regress the standardized columns y on the factors z.

    `factors` is the (n, k) array of posterior means, or a `Projection` that computes them
    for each block, so that they are not stored. `covariance` is the posterior covariance.
    """
    projection, means = (
        (factors, None) if isinstance(factors, Projection) else (None, factors)
    )
    columns = compute_column_statistics(rows)

    def compute_average(kernel: Callable[..., Any], *args: Array) -> Any:
        def sum_block(shared: Any, block: Block, z: Array) -> Any:
            projection, standardization, args = shared
            z = z if projection is None else infer_factors(projection, block).factors
            return kernel(standardize_block(standardization, block), z, block.weight, *args)

        shared = projection, (columns.mean, columns.scale), args
        return average_rows(sum_block, shared, rows, means, size=get_rows_per_block(rows.d))

    def sum_moments(y: Array, z: Array, weight: Array) -> tuple[Array, Array]:
        weighted_factors = (z * weight[:, None]).T
        return weighted_factors @ y, weighted_factors @ z

    def sum_squared_residuals(y: Array, z: Array, weight: Array, loadings: Array) -> Array:
        return weight @ jnp.square(y - z @ loadings.T)

    cross_moment, second_moment = compute_average(sum_moments)
    loadings = jnp.linalg.solve(second_moment + covariance, cross_moment).T
    noise = compute_average(sum_squared_residuals, loadings)
    noise = jnp.maximum(noise + ((loadings @ covariance) * loadings).sum(1), floor)
    params = Params(
        columns.mean, loadings * columns.scale[:, None], noise * jnp.square(columns.scale)
    )
    return mask_invalid_result(params, columns.fault)


# The E-step.


class Projection(NamedTuple):
    """`Params` in the form that the E-step uses.

    With y = (x - mean) / sqrt(noise) and B = loadings / sqrt(noise), the posterior mean is
    the z that minimizes |y - B z|² + |z|², and the minimum is the squared Mahalanobis
    distance. Projecting [y; 0] onto the columns of [B; I] gives both. The usual Woodbury
    formula subtracts numbers of size 1 / noise, which cancels in float32 for small noise.
    """

    mean: Float[Array, " d"]
    noise_deviation: Float[Array, " d"]
    # Stacked, these two are an orthonormal basis of the columns of [B; I].
    data_basis: Float[Array, "d k"]
    factor_basis: Float[Array, "k k"]
    log_density_at_mean: Float[Array, ""]

    @classmethod
    def from_params(cls, params: Params) -> "Projection":
        d, k = params.loadings.shape
        deviation = jnp.sqrt(params.noise)
        stacked = jnp.concatenate(
            [params.loadings / deviation[:, None], jnp.eye(k, dtype=deviation.dtype)]
        )
        # The Q of a QR decomposition spreads the rounding error of a huge row over the
        # other rows. Solving with R treats each row separately, and a second triangular
        # solve restores orthonormality.
        first_triangle = jnp.linalg.qr(lax.stop_gradient(stacked), mode="r").T
        basis = solve_lower(first_triangle, stacked.T)
        second_triangle = jnp.linalg.cholesky(basis @ basis.T)
        basis = solve_lower(second_triangle, basis).T
        diagonal = get_diagonal(first_triangle) * get_diagonal(second_triangle)
        half_log_determinant = jnp.log(jnp.abs(diagonal)).sum() + jnp.log(deviation).sum()
        return cls(
            params.mean,
            deviation,
            basis[:d],
            basis[d:],
            -half_log_determinant - d * math.log(2 * math.pi) / 2,
        )

    @property
    def posterior_covariance(self) -> Float[Array, "k k"]:
        """The posterior covariance of the factors, which is the same for every row."""
        return self.factor_basis @ self.factor_basis.T

    def compute_residual_variances(self) -> Float[Array, " d"]:
        """Return the variance of each column of y - B z under the model: 1 - leverage."""
        leverage = jnp.square(self.data_basis).sum(1)
        # The subtraction cancels where leverage is near 1. A projection matrix is
        # idempotent, so a row's squared off-diagonal entries sum to
        # leverage * (1 - leverage), which gives the same value without cancellation.
        basis = jnp.concatenate([self.data_basis, self.factor_basis])
        largest, indices = lax.top_k(leverage, min(len(leverage), 2 * basis.shape[1]))
        off_diagonal = jnp.where(
            jnp.arange(len(basis))[None] == indices[:, None], 0, basis[indices] @ basis.T
        )
        accurate = jnp.square(off_diagonal).sum(1) / jnp.maximum(largest, _HIGH_LEVERAGE)
        return (
            (1 - leverage)
            .at[indices]
            .set(jnp.where(largest > _HIGH_LEVERAGE, accurate, 1 - largest))
        )


class BlockPosterior(NamedTuple):
    factors: Float[Array, "b k"]  # the posterior means z
    residuals: Float[Array, "b d"]  # y - B z

    @property
    def squared_distances(self) -> Float[Array, " b"]:
        """The squared Mahalanobis distance of each row from the mean."""
        return compute_squared_norms(self.residuals) + compute_squared_norms(self.factors)


def infer_factors(
    projection: Projection, block: Block, reproject: bool = False
) -> BlockPosterior:
    """Run the E-step on one block.

    With `reproject`, a second projection removes the rounding error of the first, which
    dominates the residual of a column with tiny noise.
    """
    mean, noise_deviation, data_basis, factor_basis, _ = projection

    def project(y: Array, coordinates: Array) -> tuple[Array, Array]:
        return coordinates @ factor_basis.T, y - coordinates @ data_basis.T

    y = standardize_block((mean, noise_deviation), block)
    factors, residuals = project(y, y @ data_basis)
    if not reproject:
        return BlockPosterior(factors, residuals)
    correction, residuals = project(
        residuals, residuals @ data_basis - factors @ factor_basis
    )
    return BlockPosterior(factors + correction, residuals)
