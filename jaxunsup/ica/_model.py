"""ICA as a `Model` for the fit driver: whiten, maximize the likelihood, and unwhiten."""

from typing import Any, NamedTuple

import jax
import optax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import Tolerance, as_tol
from jaxunsup._engine.data.padding import Components
from jaxunsup._engine.data.reduction import materialize_rows
from jaxunsup._engine.data.rows import AffineTransform, ColumnStatistics, Rows
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import Cause, select_most_severe
from jaxunsup._engine.result import Fit, amend_fit
from jaxunsup._engine.solvers.loop import Solver
from jaxunsup._engine.solvers.model import Model, Move, Problem
from jaxunsup._engine.solvers.search import choose_repetition_count
from jaxunsup._engine.stats.axes import Spectrum, find_outlier_fault, find_rank_fault
from jaxunsup._engine.stats.moments import compute_column_statistics
from jaxunsup._engine.stats.quantization import truncate_quantized_axes
from jaxunsup._engine.stats.spectrum import compute_principal_axes, needs_correlation
from jaxunsup._engine.stats.validity import find_range_fault
from jaxunsup._engine.tracing import (
    fetch_to_host,
    get_namespace,
    is_tracing,
    pytree_dataclass,
    static_field,
)
from jaxunsup.ica._ascent import AscentOptions, AscentSolver, Start
from jaxunsup.ica._derivative import differentiate_unmixing
from jaxunsup.ica._init import run_fastica
from jaxunsup.ica._lbfgs import relative_lbfgs
from jaxunsup.ica._likelihood import evaluate_likelihood
from jaxunsup.ica._outliers import find_outlying_rows
from jaxunsup.ica._params import Params
from jaxunsup.ica._whitening import (
    Whitening,
    create_whitening,
    draw_rotation,
    unwhiten_params,
    whiten_params,
)

DEFAULT_OPTIMIZER: optax.GradientTransformation = relative_lbfgs()
DEFAULT_EPOCHS = 100
_MINIBATCH_TOL = Tolerance(1e-2, 1e-2)  # Minibatch noise keeps the gradient from vanishing.
_MIN_ITERATIONS_FOR_SCALE = 50  # enough to fit the scale of each source
# More sources have poor local optima: on a 32-channel EEG, one restart in twelve finds one.
_MAX_SOURCES_FOR_SINGLE_START = 24
_DEFAULT_MAX_ITER = 1000
# A restart costs about this many passes. Small data gets the largest default `n_init`.
_RESTART_COST, _MAX_DEFAULT_N_INIT = 64, 4


class _Context(NamedTuple):
    whitening: Whitening
    spectrum: (
        Any  # `None` unless traced: its shape depends on k, and only derivatives use it
    )


@pytree_dataclass
class ICA(Model):
    """The solver sees whitened rows, so its unmixing matrix is k x k."""

    options: AscentOptions = static_field()
    has_warm_start: bool = static_field()

    default_tolerances = Tolerance(1e-5, 1e-4), Tolerance(1e-7, 1e-7)
    limits_k_to_columns = True
    pads_components = True

    def get_default_max_iter(self) -> int:
        return _DEFAULT_MAX_ITER if self.options.batch_size is None else DEFAULT_EPOCHS

    def get_tolerance(self, tol: ArrayLike | None, rows: Rows) -> Tolerance:
        if self.options.batch_size is None:
            return super().get_tolerance(tol, rows)
        return as_tol(tol, rows, _MINIBATCH_TOL, _MINIBATCH_TOL)

    def get_default_n_init(self, data: Dataset, k: int) -> int:
        min_count = 3 if k > _MAX_SOURCES_FOR_SINGLE_START else 1
        return choose_repetition_count(
            _RESTART_COST * data.n * k**2, min_count, _MAX_DEFAULT_N_INIT
        )

    def estimate_pass_cost(self, data: Dataset, k: int) -> float:
        return data.n * k * (4 * k + 32)

    def estimate_footprint(self, data: Dataset, k: int) -> int:
        return 4 * data.n * data.d

    def can_pad_rows(self, rows: Rows) -> bool:
        # Minibatches depend on the number of rows, and a user's optimizer may depend on k.
        return self.options.optimizer is DEFAULT_OPTIMIZER and super().can_pad_rows(rows)

    def compute_statistics(self, data: Dataset) -> ColumnStatistics:
        return compute_column_statistics(data, correlate=needs_correlation(data))

    def prepare(
        self, data: Dataset, columns: ColumnStatistics, components: Components
    ) -> Problem[_Context]:
        k = int(components.count)
        standardization, spectrum = compute_principal_axes(data, columns, k, True)
        spectrum = truncate_quantized_axes(spectrum, data, columns, standardization)
        fault = select_most_severe(
            columns.fault,
            find_range_fault(standardization.scale),
            find_rank_fault(spectrum),
            find_outlier_fault(data, columns, spectrum),
        )
        whitening = create_whitening(standardization, *spectrum[:2], size=components.size)
        transform = AffineTransform(whitening.matrix.T, standardization.mean)
        whitened = data.with_transform(transform)
        context = _Context(whitening, spectrum if is_tracing() else None)
        # With a whitened copy, each iteration reads k columns instead of d.
        return Problem(materialize_rows(whitened), components, context, fault)

    def prepare_sample(self, problem: Problem[_Context]) -> Problem[_Context]:
        return problem._replace(data=materialize_rows(problem.data.sample))

    def initialize(
        self, key: PRNGKeyArray, index: Array, problem: Problem[_Context]
    ) -> Start:
        is_full_batch = self.options.batch_size is None
        start_key, batches_key = (key, None) if is_full_batch else _split_key(key)
        start = draw_rotation(start_key, problem.context.whitening, problem.components)
        if self.has_warm_start:
            start = run_fastica(start, problem.data.sample, self.options.adapts_densities)
        return Start(start, batches_key)

    def convert_start(
        self, key: PRNGKeyArray, params: Params, problem: Problem[_Context]
    ) -> Start:
        start = whiten_params(params, problem.context.whitening)
        return Start(start, None if self.options.batch_size is None else key)

    def export_start(self, start: Start, problem: Problem[_Context], rows: Rows) -> Params:
        params = unwhiten_params(start.params, problem.context.whitening)
        if self.options.adapts_densities:
            codes = evaluate_likelihood(params, rows).density_codes
            return params._replace(light_tailed=codes)
        return params

    def get_start(self, solution: Params, problem: Problem[_Context]) -> Start:
        return Start(solution)

    def create_solver(
        self, problem: Problem[_Context], tol: Tolerance, move: Move | None
    ) -> Solver:
        return AscentSolver(problem.data, tol, self.options)

    def finalize(
        self, fit: Fit[Params], problem: Problem[_Context], data: Dataset
    ) -> tuple[Fit[Params], Spectrum]:
        xp, (whitening, spectrum) = get_namespace(), problem.context
        std, scale = fetch_to_host((whitening.std, whitening.standardization.scale))
        # The log-determinant of the whitening converts the loss to data coordinates.
        offset = xp.where(std > 0, xp.log(std) + xp.log(scale).mean(), 0).sum()
        fault, n_iter = fetch_to_host((fit.fault, fit.n_iter))
        # Check unconverged and rank-deficient fits too: outliers often prevent convergence,
        # and they distort the result more than a low rank does.
        has_stopped_early = (fault.cause == int(Cause.NONE)) | (n_iter < len(fit.history))
        has_fitted_scale = (fault.cause <= int(Cause.LOW_RANK)) & (
            has_stopped_early | (n_iter >= _MIN_ITERATIONS_FOR_SCALE)
        )
        fault = find_outlying_rows(fit.params.unmixing, problem.data, has_fitted_scale)
        params = unwhiten_params(fit.params, whitening)
        return amend_fit(fit, params, fault, offset=offset), spectrum

    def truncate(self, params: Params, k: int) -> Params:
        return params._replace(
            unmixing=params.unmixing[:k], light_tailed=params.light_tailed[:k]
        )

    def differentiate_solution(
        self, params: Params, saved: Spectrum, rows: Rows, budget: Array
    ) -> tuple[Params, Array]:
        return differentiate_unmixing(params, saved, rows, budget)


@compiled
def _split_key(key: PRNGKeyArray) -> tuple[PRNGKeyArray, PRNGKeyArray]:
    first, second = jax.random.split(key)
    return first, second
