"""Symmetric whitening as a `Model` for the fit driver."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxunsup._engine.autodiff.perturbation import (
    differentiate_inverse,
    differentiate_matrix_root,
)
from jaxunsup._engine.compilation import compiled_if_large_matrix
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.arguments import Tolerance
from jaxunsup._engine.data.padding import Components
from jaxunsup._engine.data.rows import ColumnStatistics, Rows
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import (
    Cause,
    Fault,
    create_fault_at,
    create_fault_if,
    select_most_severe,
)
from jaxunsup._engine.linalg.dense import get_rounding_bound, safe_divide
from jaxunsup._engine.result import Fit, recompute_loss
from jaxunsup._engine.solvers.model import Model, Problem
from jaxunsup._engine.stats.axes import Standardization, find_outlier_fault
from jaxunsup._engine.stats.moments import compute_column_statistics
from jaxunsup._engine.stats.quantization import truncate_quantized_axes
from jaxunsup._engine.stats.spectrum import (
    compute_principal_axes,
    needs_correlation,
    project_covariance,
)
from jaxunsup._engine.stats.validity import find_range_fault
from jaxunsup._engine.tracing import fetch_to_host, get_namespace, pytree_dataclass
from jaxunsup.zca._functions import compute_loss
from jaxunsup.zca._params import Params

# Rounding the params changes the loss noticeably if a standard deviation is below these
# multiples of the rounding errors of the largest standard deviation and of the mean.
_DEVIATION_ROUNDING_MARGIN, _MEAN_ROUNDING_MARGIN = 2000, 100


class _Solution(NamedTuple):
    params: Params
    axes: Float[Array, "d d"]
    roots: Float[Array, " d"]  # the square roots of the eigenvalues of C + eps I
    loss: Float[Array, ""]
    is_ill_conditioned: Bool[Array, ""]


@pytree_dataclass
class ZCA(Model):
    """A direct solution, from the principal axes."""

    eps: Float[Array, ""]

    default_tolerances = Tolerance(0, 0), Tolerance(0, 0)

    def get_default_max_iter(self) -> int:
        return 1

    def compute_statistics(self, data: Dataset) -> ColumnStatistics:
        return compute_column_statistics(data, needs_correlation(data))

    def prepare(
        self, data: Dataset, columns: ColumnStatistics, components: Components
    ) -> Problem[_Solution]:
        standardization, spectrum = compute_principal_axes(
            data, columns, components.size, standardize=False
        )
        # With eps > 0 the amplification is bounded, so every direction is kept.
        is_unbounded = fetch_to_host(self.eps) == 0
        spectrum = truncate_quantized_axes(
            spectrum, data, columns, standardization, is_unbounded
        )
        solution, fault = _compute_solution(
            *spectrum[:2], standardization, columns.deviation, self.eps
        )
        fault = select_most_severe(
            columns.fault, fault, find_outlier_fault(data, columns, spectrum)
        )
        return Problem(data, components, solution, fault)

    def solve_directly(self, problem: Problem[_Solution]) -> tuple[Params, Array]:
        return problem.context.params, problem.context.loss

    def finalize(
        self, fit: Fit[Params], problem: Problem[_Solution], data: Dataset
    ) -> tuple[Fit[Params], tuple[Array, Array]]:
        _, axes, roots, _, is_ill_conditioned = problem.context
        # On ill-conditioned data, rounding the params to the dtype increases the loss.
        fit = recompute_loss(
            fit, is_ill_conditioned, lambda params: compute_loss(params, data.sample)
        )
        return fit, (axes, roots)

    def differentiate_solution(
        self, params: Params, saved: tuple[Array, Array], rows: Rows, budget: Array
    ) -> tuple[Params, Array]:
        """Differentiate in the fitted axes, where small and large variances do not mix."""
        axes, roots = saved
        mean = compute_column_statistics(rows).mean
        unit = jnp.where(roots[0] > 0, roots[0], 1)
        covariance = project_covariance(
            rows, Standardization(mean, jnp.full_like(mean, unit)), axes
        )
        ridge = self.eps / unit / unit
        matrix = covariance + ridge * jnp.eye(rows.d, dtype=rows.dtype)
        coloring = differentiate_matrix_root(matrix, roots / unit)
        whitening = differentiate_inverse(coloring)
        params = Params(
            mean, axes @ whitening @ axes.T / unit, axes @ coloring @ axes.T * unit
        )
        return params, jnp.square(ridge * whitening @ whitening).sum() / rows.d


@compiled_if_large_matrix
def _compute_solution(
    deviations: Array,
    axes: Array,
    standardization: Standardization,
    column_deviations: Array,
    eps: Array,
) -> tuple[_Solution, Fault]:
    xp, (d, axis_count) = get_namespace(axes), axes.shape
    deviations = xp.pad(deviations, (0, d - axis_count)) * standardization.scale[0]
    axes, root_eps = xp.pad(axes, ((0, 0), (0, d - axis_count))), xp.sqrt(eps)
    rank = (deviations > 0).sum()
    # QR puts an orthonormal basis of the remaining directions in the zero columns.
    completed = run_if_needed(rank < d, lambda: xp.linalg.qr(axes)[0], axes)
    axes = xp.where(deviations[None] > 0, axes, completed)

    roots = xp.hypot(deviations, root_eps)
    whitening = safe_divide(axes, roots[None]) @ axes.T
    coloring = (axes * roots[None]) @ axes.T
    loss = (xp.where(roots > 0, safe_divide(root_eps, roots), 1) ** 4).mean()
    fault = select_most_severe(
        create_fault_if((roots == 0).any(), Cause.NOT_WHITENED, rank),
        create_fault_if(~xp.isfinite(root_eps), Cause.INVALID_EPS),
        find_range_fault(
            xp.where(column_deviations > 0, xp.hypot(column_deviations, root_eps), 1)
        ),
        create_fault_at(~xp.isfinite(whitening + coloring).all(0), Cause.OUT_OF_RANGE),
    )
    threshold = _DEVIATION_ROUNDING_MARGIN * get_rounding_bound(roots[0])
    threshold += _MEAN_ROUNDING_MARGIN * get_rounding_bound(standardization.mean).max()
    is_ill_conditioned = ((roots > 0) & (roots < threshold)).any()
    params = Params(standardization.mean, whitening, coloring)
    return _Solution(params, axes, roots, loss, is_ill_conditioned), fault
