"""Factor analysis as a `Model` for the fit driver."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import Tolerance
from jaxunsup._engine.data.padding import Components, reshape_draws
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.stream import Dataset, average_chunks
from jaxunsup._engine.faults import (
    Cause,
    Fault,
    create_empty_fault,
    create_fault_at,
    create_fault_if,
)
from jaxunsup._engine.linalg.dense import get_rounding_bound, qr
from jaxunsup._engine.linalg.layout import get_diagonal
from jaxunsup._engine.result import Fit, amend_fit, recompute_loss
from jaxunsup._engine.solvers.em import EMAlgorithm, Step
from jaxunsup._engine.solvers.model import Problem
from jaxunsup._engine.solvers.search import choose_repetition_count
from jaxunsup._engine.stats.axes import Standardization
from jaxunsup._engine.stats.moments import compute_column_statistics
from jaxunsup._engine.stats.robust_scale import find_dominant_outlier
from jaxunsup._engine.stats.spectrum import multiply_covariance, needs_correlation
from jaxunsup._engine.tracing import (
    fetch_to_host,
    get_namespace,
    pytree_dataclass,
    static_field,
)
from jaxunsup.fa._derivative import differentiate_covariance, differentiate_rows
from jaxunsup.fa._em import compute_accelerated_step, is_on_floor
from jaxunsup.fa._functions import compute_loss
from jaxunsup.fa._params import Params, count_degrees_of_freedom, get_covariance_matrix
from jaxunsup.fa._standardize import (
    StandardizedData,
    standardize_covariance,
    standardize_rows,
    to_data_units,
    to_standard_units,
)

type _Problem = Problem[StandardizedData]

# Approximate multiply-adds per entry of the rows and per factor.
_ITERATION_COST, _RESTART_COST = 8, 128
# The default `n_init` where restarts are cheap.
_MAX_DEFAULT_N_INIT = 8
# Entries of the rows times inactive factors that take as long to fit as one compilation.
# Padding made the first sweep over 6 values of k 2.6 times faster.
_MAX_PADDING_COST = 2**21
# The initial loadings need only be approximate, since EM refines them.
_POWER_ITERATION_COUNT = 3
# In units of the noise. EM cannot move a factor whose initial loadings are 0.
_MIN_INITIAL_FACTOR_VARIANCE = 0.1
# In units of eps. The loss is recomputed if rounding the mean may change it by more.
_MAX_LOSS_ERROR = 10
# In units of 1 / sqrt(eps). An outlier that inflates a standard deviation by this ratio
# leaves the variance of the other rows near the noise floor.
_OUTLIER_RATIO = 0.1


@pytree_dataclass
class FactorAnalysis(EMAlgorithm):
    """Accelerated EM on the standardized rows."""

    noise_floor: Float[Array, ""]
    # Whether the data is a covariance matrix instead of rows.
    is_covariance: bool = static_field(default=False)

    default_tolerances = Tolerance(5e-6, 2e-5), Tolerance(1e-7, 1e-7)
    limits_k_to_columns = True
    pads_components = True

    def get_tolerance(self, tol: ArrayLike | None, rows: Rows) -> Tolerance:
        return super().get_tolerance(tol, rows.at_full_precision())

    def get_default_n_init(self, data: Dataset, k: int) -> int:
        cost = _RESTART_COST * min(data.n, data.d) * data.d * k
        return choose_repetition_count(cost, 1, _MAX_DEFAULT_N_INIT)

    def estimate_pass_cost(self, data: Dataset, k: int) -> float:
        return _ITERATION_COST * data.n * data.d * k

    def get_max_padding(self, data: Dataset) -> int:
        return _MAX_PADDING_COST // (min(data.n, data.d) * data.d)

    def find_host_fault(self, rows: Rows) -> Fault:
        return create_empty_fault() if self.is_covariance else super().find_host_fault(rows)

    def compute_statistics(self, data: Dataset) -> Any:
        if self.is_covariance:
            return standardize_covariance(get_covariance_matrix(data.sample))
        return compute_column_statistics(data, correlate=needs_correlation(data))

    def prepare(self, data: Dataset, columns: Any, components: Components) -> _Problem:
        standardized = columns if self.is_covariance else standardize_rows(data, columns)
        context = standardized._replace(rows=None)
        return Problem(standardized.rows, components, context, standardized.fault)

    def get_context(self, problem: _Problem) -> None:
        return None

    def initialize(self, key: PRNGKeyArray, index: Array, problem: _Problem) -> Params:
        return _draw_initial_params(key, problem.data.sample, problem.components)

    def convert_start(self, key: PRNGKeyArray, params: Params, problem: _Problem) -> Params:
        return to_standard_units(params, problem.context.scale)

    def export_start(self, start: Params, problem: _Problem, rows: Rows) -> Params:
        start, _ = self.make_feasible(start, None)
        return to_data_units(start, problem.context.mean, problem.context.scale)

    def apply_step(self, params: Params, data: Dataset, context: None) -> Step[Params]:
        return compute_accelerated_step(params, data, self.noise_floor)

    def make_feasible(self, start: Params, context: None) -> tuple[Params, None]:
        return start._replace(noise=jnp.maximum(start.noise, self.noise_floor)), None

    def encode(self, params: Params, reference: None) -> tuple[Array, Array]:
        return params.loadings, jnp.log(params.noise)

    def decode(self, coordinates: Any, reference: None, context: None) -> Params:
        loadings, log_noise = coordinates
        noise = jnp.minimum(jnp.exp(log_noise), 1)
        # Use the exact floor, since the canonical rotation is sensitive to tiny noise.
        noise = jnp.where(is_on_floor(noise, self.noise_floor), self.noise_floor, noise)
        return Params(jnp.zeros_like(noise), loadings, noise)

    def finalize(
        self, fit: Fit[Params], problem: _Problem, data: Dataset
    ) -> tuple[Fit[Params], StandardizedData]:
        xp, standardized, d = get_namespace(), fetch_to_host(problem.context), data.d
        params = to_data_units(fit.params, standardized.mean, standardized.scale)
        noise = fetch_to_host(params.noise)
        max_k = max(k for k in range(d) if count_degrees_of_freedom(d, k) >= 0)
        is_in_range = xp.isfinite(noise) & (noise >= np.finfo(noise.dtype).tiny)
        faults = (
            create_fault_if(problem.components.count > max_k, Cause.NOT_IDENTIFIED, max_k),
            create_fault_at(~is_in_range, Cause.OUT_OF_RANGE),
        )
        fit = amend_fit(fit, params, *faults, offset=xp.log(standardized.scale).sum())
        if not self.is_covariance:
            fit = _verify_fit(fit, noise, standardized, data.at_full_precision())
        return fit, standardized._replace(rows=problem.data)

    def truncate(self, params: Params, k: int) -> Params:
        return params._replace(loadings=params.loadings[:, :k])

    def differentiate_solution(
        self, params: Params, saved: StandardizedData, rows: Rows, budget: Array
    ) -> tuple[Params, Array]:
        if self.is_covariance:
            cov = get_covariance_matrix(rows)
            return differentiate_covariance(params, saved, cov, self.noise_floor, budget)
        return differentiate_rows(params, saved, rows, self.noise_floor, budget)


@compiled
def _draw_initial_params(key: PRNGKeyArray, rows: Rows, components: Components) -> Params:
    """Draw noise variances in [0.1, 0.9), and fit loadings to them by power iteration."""
    k, mask = components.size, components.mask
    samples = jax.random.uniform(key, (rows.d, k + 1), jnp.float32)
    samples = reshape_draws(samples, components.count + 1).astype(rows.dtype)
    mean, noise = jnp.zeros(rows.d, rows.dtype), 0.1 + 0.8 * samples[:, 0]
    noise_units = Standardization(mean, jnp.sqrt(noise))

    def apply_power_step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        axes, triangle = qr(multiply_covariance(rows, noise_units, carry[0]))
        return axes, jnp.abs(get_diagonal(triangle))

    # In units of the noise, the optimal loadings are the principal axes, each with the
    # norm sqrt(variance - 1).
    carry = samples[:, 1:] - 0.5, jnp.zeros(k, rows.dtype)
    axes, variances = lax.fori_loop(0, _POWER_ITERATION_COUNT, apply_power_step, carry)
    norms = jnp.sqrt(jnp.maximum(variances - 1, _MIN_INITIAL_FACTOR_VARIANCE))
    # Inactive factors get zero loadings, which EM does not change.
    norms = norms if mask is None else jnp.where(mask, norms, 0)
    return Params(mean, noise_units.scale[:, None] * axes * norms[None], noise)


def _verify_fit(
    fit: Fit[Params], noise: Array, standardized: StandardizedData, rows: Dataset
) -> Fit[Params]:
    """Check `fit` against `rows`, of which EM used only the exact mean and correlations.

    Recompute the loss if rounding the mean affects it. If a noise variance is on its floor,
    report an outlier that may have caused that.
    """
    _, mean, scale, _ = standardized
    loss_error = ((get_rounding_bound(mean) / noise**0.5) ** 2).sum()
    loss_fn = functools.partial(average_chunks, compute_loss, rows=rows)
    fit = recompute_loss(fit, loss_error > _MAX_LOSS_ERROR * rows.eps, loss_fn)
    is_heywood_case = fit.fault.cause == int(Cause.NOISE_ON_FLOOR)
    ratio = _OUTLIER_RATIO / rows.eps**0.5
    fault = find_dominant_outlier(rows, mean, scale, is_heywood_case, ratio)
    return amend_fit(fit, fit.params, fault)
