"""The Gaussian mixture as a `Model`, which the engine's fit driver runs.

The driver calls the methods of `GaussianMixture` in this order:

    context = prepare(data)
    for each restart, and then for each move of the local search:
        params = initialize(...) for a restart, or propose(...) for a move
        until the step is below the tolerance:
            statistics = sum_statistics(params, rows)    # the E-step
            step = update_params(params, statistics)     # the M-step
            params = step.next_params, or an extrapolation (encode, decode)
    finalize(the run with the lowest loss + penalty)
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxunsup._engine.data.arguments import Tolerance
from jaxunsup._engine.data.padding import Components
from jaxunsup._engine.data.rows import ColumnStatistics, Rows
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import (
    Cause,
    Fault,
    Status,
    create_fault_at,
    create_fault_if,
    select_most_severe,
)
from jaxunsup._engine.linalg.dense import round_to_power_of_two
from jaxunsup._engine.result import Fit, amend_fit
from jaxunsup._engine.solvers.em import EMAlgorithm, Step
from jaxunsup._engine.solvers.model import Move, Problem, SearchLimits
from jaxunsup._engine.solvers.search import choose_repetition_count
from jaxunsup._engine.stats.robust_scale import RobustScale
from jaxunsup._engine.stats.validity import find_range_fault
from jaxunsup._engine.tracing import fetch_to_host, pytree_dataclass, static_field
from jaxunsup.gmm._acceleration import (
    Coordinates,
    compute_information,
    compute_jitter,
    compute_shift,
    decode_params,
    encode_params,
)
from jaxunsup.gmm._derivative import differentiate_mixture
from jaxunsup.gmm._em import Moments, Statistics, has_too_few_rows, run_e_step, run_m_step
from jaxunsup.gmm._floor import Context, apply_floor
from jaxunsup.gmm._init import create_initial_params
from jaxunsup.gmm._params import (
    Params,
    canonicalize_params,
    get_scales_diagonal,
    mask_inactive,
)
from jaxunsup.gmm._penalty import compute_penalty
from jaxunsup.gmm._search import split_and_drop

# The ranges of the defaults. Small data gets the upper end, because its runs are cheap.
_N_INIT_RANGE, _MAX_FAILURES_RANGE = (2, 12), (2, 6)
# The local search ends after this many moves per component, even if they still succeed.
_MAX_MOVES_PER_COMPONENT = 8
# The approximate cost of a diagonal E-step, in multiply-adds per row, column and component.
_COST_PER_ENTRY = 8
# With a local search, restarts count as this much more costly, so that fewer of them run.
_SEARCH_COST_FACTOR = 8
# Fitting this many padded entries (rows x columns x components) costs about a compilation.
_MAX_PADDING_ENTRIES = 2**22

type _Problem = Problem[tuple[Context, RobustScale]]


@pytree_dataclass
class GaussianMixture(EMAlgorithm):
    """The static options of a fit, and the mixture's part in each stage of it."""

    covariance: str = static_field(default="full")
    refine: bool = static_field(default=False)

    # The target and the fallback tolerance, for float32 and for float64.
    default_tolerances = Tolerance(2e-6, 1e-4), Tolerance(1e-7, 1e-6)
    pads_components = True
    has_penalty = True

    # Preparation and initial params

    def prepare(
        self, data: Dataset, columns: ColumnStatistics, components: Components
    ) -> _Problem:
        robust_scale = RobustScale.from_data(data)
        context = Context.from_statistics(data, columns, robust_scale)
        fault = select_most_severe(columns.fault, find_range_fault(context.robust_std))
        return Problem(data, components, (context, robust_scale), fault)

    def prepare_sample(self, problem: _Problem) -> _Problem:
        sample = problem.data.sample
        return self.prepare(sample, self.compute_statistics(sample), problem.components)

    def get_context(self, problem: _Problem) -> Context:
        context, _ = problem.context
        return context._replace(active_mask=problem.components.mask)

    def initialize(self, key: PRNGKeyArray, index: Array, problem: _Problem) -> Params:
        rows, context = problem.data.sample, self.get_context(problem)
        return create_initial_params(
            key, index, rows, context, problem.components, self.covariance
        )

    # One iteration of EM

    def sum_statistics(self, params: Params, rows: Rows, context: Context) -> Statistics:
        return run_e_step(mask_inactive(params, context.active_mask), rows)

    def update_params(
        self, params: Params, statistics: Statistics, total_weight: Array, context: Context
    ) -> Step[Params]:
        unfloored_params = run_m_step(params, statistics.moments)
        next_params, is_on_floor = apply_floor(unfloored_params, context)
        return Step(
            loss=-statistics.log_likelihood / total_weight,
            next_params=next_params,
            shift=compute_shift(params, next_params),
            information=compute_information(params),
            fault=_find_degeneracy(params, statistics.moments, is_on_floor, context),
            jitter=compute_jitter(params, statistics.moments, context),
            penalty=compute_penalty(params, unfloored_params, statistics, context),
        )

    # Acceleration

    def make_feasible(self, start: Params, context: Context) -> tuple[Params, Array]:
        start = canonicalize_params(start)
        # `encode` takes the log of the scales relative to these initial ones. The log of a
        # very large or small scale would have too much rounding error to converge.
        return start, round_to_power_of_two(get_scales_diagonal(start.scales))

    def encode(self, params: Params, reference: Array) -> Coordinates:
        return encode_params(params, reference)

    def decode(
        self, coordinates: Coordinates, reference: Array, context: Context
    ) -> Params:
        return decode_params(coordinates, reference, context)

    # Local search

    def get_search_limits(self, data: Dataset, k: int) -> SearchLimits | None:
        if not self.refine or k == 1:
            return None
        cost = _COST_PER_ENTRY * data.n * data.d * k
        max_failures = choose_repetition_count(cost, *_MAX_FAILURES_RANGE)
        return SearchLimits(max_failures, _MAX_MOVES_PER_COMPONENT * k)

    def propose(
        self, key: PRNGKeyArray, problem: _Problem, best: Params, last: Params, move: Move
    ) -> Params:
        context = self.get_context(problem)
        return split_and_drop(best, move.failure_count, problem.data.sample, context)

    # The result and its derivative

    def finalize(
        self, fit: Fit[Params], problem: _Problem, data: Dataset
    ) -> tuple[Fit[Params], RobustScale]:
        context, robust_scale = problem.context
        if problem.start is None:
            # From the library's own initial params, EM diverges only by overflow.
            widest_column = fetch_to_host(context.column_std).argmax()
            has_diverged = fit.status == int(Status.DIVERGED)
            fault = create_fault_if(has_diverged, Cause.OUT_OF_RANGE, widest_column)
            fit = amend_fit(fit, fit.params, fault)
        return fit, robust_scale

    def truncate(self, params: Params, k: int) -> Params:
        return Params(*(field[:k] for field in params))

    def differentiate_solution(
        self, params: Params, saved: RobustScale, rows: Rows, budget: Array
    ) -> tuple[Params, Array]:
        return differentiate_mixture(params, saved, rows, budget)

    # Cost estimates, from which the driver sets defaults, batching and padding

    def get_default_n_init(self, data: Dataset, k: int) -> int:
        cost = _COST_PER_ENTRY * data.n * data.d * k
        factor = _SEARCH_COST_FACTOR if self.refine else 1
        return choose_repetition_count(factor * cost, *_N_INIT_RANGE)

    def estimate_pass_cost(self, data: Dataset, k: int) -> float:
        matmul_cost = data.d if self.covariance in ("full", "tied") else 0
        return data.n * data.d * k * (_COST_PER_ENTRY + matmul_cost)

    def estimate_footprint(self, data: Dataset, k: int) -> int:
        return max(data.n, data.d) * k * data.d

    def get_max_padding(self, data: Dataset) -> int:
        return _MAX_PADDING_ENTRIES // (data.n * data.d)


def _find_degeneracy(
    params: Params, moments: Moments, is_on_floor: Bool[Array, "#k #d"], context: Context
) -> Fault:
    """Report a collapsed component, or a column that is on the floor in every component."""
    k = len(moments.mass)
    is_active = jnp.ones(k, bool) if context.active_mask is None else context.active_mask
    is_redundant_column = (is_on_floor | ~is_active[:, None]).all(0)
    is_collapsed = is_active & (
        has_too_few_rows(params, moments, context)
        | (is_on_floor & ~is_redundant_column[None]).any(1)
    )
    return select_most_severe(
        create_fault_at(is_redundant_column, Cause.REDUNDANT_COLUMN),
        create_fault_at(is_collapsed, Cause.COLLAPSED),
    )
