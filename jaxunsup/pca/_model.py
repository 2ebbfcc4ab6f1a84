"""PCA as a `Model` for the fit driver."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxunsup._engine.autodiff.perturbation import differentiate_axes
from jaxunsup._engine.compilation import compiled_if_large
from jaxunsup._engine.data.arguments import Tolerance
from jaxunsup._engine.data.padding import Components
from jaxunsup._engine.data.reduction import average_rows, get_rows_per_block
from jaxunsup._engine.data.rows import Block, ColumnStatistics, Rows
from jaxunsup._engine.data.stream import Dataset, average_chunks
from jaxunsup._engine.faults import Cause, Fault, create_fault_if
from jaxunsup._engine.linalg.dense import get_canonical_signs, get_rounding_bound
from jaxunsup._engine.result import Fit, amend_fit, recompute_loss, scale_losses
from jaxunsup._engine.solvers.loop import Solver
from jaxunsup._engine.solvers.model import Model, Move, Problem
from jaxunsup._engine.stats.axes import (
    Spectrum,
    Standardization,
    find_outlier_fault,
    find_rank_fault,
    find_scale_fault,
    take_leading_axes,
    truncate_to_rank,
)
from jaxunsup._engine.stats.moments import compute_column_statistics
from jaxunsup._engine.stats.spectrum import (
    compute_principal_axes,
    lacks_extra_axes,
    multiply_covariance,
    needs_correlation,
    project_covariance,
    refine_axes,
)
from jaxunsup._engine.stats.validity import find_range_fault
from jaxunsup._engine.tracing import (
    all_finite,
    fetch_to_host,
    get_namespace,
    pytree_dataclass,
    static_field,
)
from jaxunsup.pca._functions import compute_loss, project_block
from jaxunsup.pca._lobpcg import LOBPCG, get_block_size
from jaxunsup.pca._params import Params

# LOBPCG's loss is a difference of variances, which cancels below total variance / this.
_MAX_CANCELLATION = 10
# Rounding the components adds about this many eps² times the total variance to the loss.
_COMPONENT_ROUNDING = 100
# A loss within this multiple of its rounding error is recomputed from the rows.
_MIN_LOSS_TO_ROUNDING_RATIO = 1e5


class _Context(NamedTuple):
    columns: ColumnStatistics
    standardization: Standardization
    spectrum: Spectrum | None  # None for the iterative solver, which runs later


@pytree_dataclass
class PCA(Model):
    """A direct decomposition in `prepare`, or LOBPCG in the driver's loop."""

    standardize: bool = static_field()
    solver: str = static_field()
    default_max_iter: int = static_field()
    requires_rank: bool = static_field()  # whether a rank below k is a fault

    default_tolerances = Tolerance(1e-5, 1e-5), Tolerance(1e-9, 1e-9)
    limits_k_to_columns = True

    def get_default_max_iter(self) -> int:
        return self.default_max_iter

    def estimate_pass_cost(self, data: Dataset, k: int) -> float:
        return 2 * data.n * data.d * get_block_size(k)

    def compute_statistics(self, data: Dataset) -> ColumnStatistics:
        correlate = self.solver == "eigh" and needs_correlation(data)
        return compute_column_statistics(data, correlate)

    def prepare(
        self, data: Dataset, columns: ColumnStatistics, components: Components
    ) -> Problem[_Context]:
        if self.solver == "iterative":
            standardization = Standardization.from_statistics(columns, self.standardize)
            spectrum = None
        else:
            standardization, spectrum = compute_principal_axes(
                data, columns, components.size, self.standardize, self.solver == "svd"
            )
        context = _Context(columns, standardization, spectrum)
        # The start is empty, since LOBPCG draws its initial vectors from a fixed key.
        return Problem(data, components, context, columns.fault, ())

    def solve_directly(self, problem: Problem[_Context]) -> tuple[Spectrum, Array] | None:
        spectrum = problem.context.spectrum
        return None if spectrum is None else (spectrum, spectrum.remainder)

    def create_solver(
        self, problem: Problem[_Context], tol: Tolerance, move: Move | None
    ) -> Solver:
        (columns, standardization, _), k = problem.context, problem.components.size
        deviations = columns.deviation / standardization.scale
        return LOBPCG(
            problem.data, standardization, deviations, columns.correlation, tol.target, k
        )

    def finalize(
        self, fit: Fit[Any], problem: Problem[_Context], data: Dataset
    ) -> tuple[Fit[Params], tuple[Spectrum, Standardization]]:
        (columns, standardization, spectrum), k = problem.context, problem.components.size
        if spectrum is None:
            # Products with the covariance lose small variances, as a Gram matrix does.
            gram_fn = functools.partial(project_covariance, data, standardization)
            refined = refine_axes(fit.params, gram_fn, k, False, get_block_size(k) - k)
            spectrum = take_leading_axes(*refined, k=k)._replace(remainder=fit.loss)
            spectrum = truncate_to_rank(spectrum, data, columns, standardization)
        params, unit, underflow_fault, is_finite, loss_rounding = _create_params(
            *spectrum[:2], standardization, columns.deviation, standardize=self.standardize
        )
        range_faults = find_range_fault(params.scale), underflow_fault
        rank_faults = self._find_rank_faults(data, columns, spectrum)
        fit = amend_fit(fit, params, *range_faults, *rank_faults)
        fit = scale_losses(fit, unit, is_finite, fetch_to_host(columns.deviation).argmax())
        is_iterative = self.solver == "iterative"
        if is_iterative or k < min(data.d, data.n - 1):
            total_variance, rounding = fetch_to_host((params.total_variance, loss_rounding))
            cancels = is_iterative & (fit.loss < total_variance / _MAX_CANCELLATION)
            is_imprecise = cancels | (fit.loss < _MIN_LOSS_TO_ROUNDING_RATIO * rounding)
            rows = data.at_full_precision()
            loss_fn = functools.partial(average_chunks, compute_loss, rows=rows)
            fit = recompute_loss(fit, is_imprecise, loss_fn)
        fit = amend_fit(fit, params._replace(residual_variance=fit.loss))
        return fit, (spectrum, standardization)

    def _find_rank_faults(
        self, data: Dataset, columns: ColumnStatistics, spectrum: Spectrum
    ) -> list[Fault]:
        """Report zero components, and an outlier or a dominant column that caused them."""
        faults = [find_rank_fault(spectrum)] if self.requires_rank else []
        outlier_fault = find_outlier_fault(data, columns, spectrum)
        # Only the direct solvers, on tall data, resolve columns in very different units.
        if not self.standardize and (self.solver == "iterative" or data.n < data.d):
            code = find_scale_fault(data, columns, spectrum).code
            faults.append(Fault(get_namespace().where(outlier_fault.cause > 0, 0, code)))
        return [*faults, outlier_fault]

    def differentiate_solution(
        self, params: Params, saved: Any, rows: Rows, budget: Array
    ) -> tuple[Params, Array]:
        """Differentiate the condition that the components are eigenvectors."""
        spectrum, (_, saved_scale) = saved
        unit, columns = saved_scale[0] / params.scale[0], compute_column_statistics(rows)
        standardization = Standardization(
            columns.mean, columns.scale if self.standardize else saved_scale
        )
        needs_solve = self.solver == "iterative" or lacks_extra_axes(rows)
        axes = differentiate_axes(
            functools.partial(multiply_covariance, rows, standardization),
            spectrum._replace(axes=params.components.T),
            budget if needs_solve else None,
        )
        mean_squares = average_rows(
            _sum_squares, (standardization, axes), rows, size=get_rows_per_block(rows.d)
        )
        variances, loss = (value * unit * unit for value in mean_squares)
        if self.standardize:
            scale, total_variance = columns.scale, params.total_variance
        else:
            scale, total_variance = params.scale, variances.sum() + loss
        return Params(columns.mean, scale, axes.T, variances, total_variance, loss), loss


@compiled_if_large
def _create_params(
    deviations: Float[Array, " k"],
    axes: Float[Array, "d k"],
    standardization: Standardization,
    column_deviations: Float[Array, " d"],
    *,
    standardize: bool,
) -> tuple[Params, Array, Fault, Array, Array]:
    """Convert a spectrum to params in the units of the data.

    Also return the solver's unit, a fault if a variance underflows, whether the variances
    are finite, and an estimate of what rounding the params adds to the loss.
    """
    xp, finfo = get_namespace(axes), np.finfo(axes.dtype)
    scale = standardization.scale if standardize else xp.ones_like(standardization.scale)
    unit = standardization.scale[0] / scale[0]
    params = Params(
        mean=standardization.mean,
        scale=scale,
        components=axes.T * get_canonical_signs(axes.T)[:, None],
        variances=xp.square(deviations * unit),
        total_variance=xp.square(column_deviations / scale).sum(),
        residual_variance=xp.zeros_like(unit),
    )
    underflows = (deviations > 0) & (params.variances < finfo.tiny)
    column = abs(params.components[xp.argmax(underflows)]).argmax()
    fault = create_fault_if(underflows.any(), Cause.OUT_OF_RANGE, column)
    loss_rounding = _COMPONENT_ROUNDING * finfo.eps**2 * params.total_variance
    loss_rounding += xp.square(get_rounding_bound(params.mean) / scale).sum()
    is_finite = all_finite((params.variances, params.total_variance))
    return params, unit, fault, is_finite, loss_rounding


def _sum_squares(
    shared: tuple[Standardization, Array], block: Block
) -> tuple[Array, Array]:
    """Return the weighted sums of the squared scores, per axis, and squared residuals."""
    scores, residuals = project_block(*shared, block)
    score_squares = (jnp.square(scores) * block.weight[:, None]).sum(0)
    return score_squares, block.weight @ jnp.square(residuals).sum(1)
