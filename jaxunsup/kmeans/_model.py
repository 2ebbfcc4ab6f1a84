"""K-means as a `Model` of the fit driver."""

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxunsup._engine.compilation import compiled_if_large
from jaxunsup._engine.control_flow import run_branch
from jaxunsup._engine.data.arguments import Tolerance, as_number
from jaxunsup._engine.data.padding import Components
from jaxunsup._engine.data.rows import ColumnStatistics, Rows
from jaxunsup._engine.data.stream import Dataset, Stream
from jaxunsup._engine.faults import Cause, Status
from jaxunsup._engine.result import Fit, amend_fit, scale_losses
from jaxunsup._engine.solvers.loop import Solver
from jaxunsup._engine.solvers.model import Model, Move, Problem, SearchLimits
from jaxunsup._engine.solvers.search import choose_repetition_count
from jaxunsup._engine.tracing import (
    all_finite,
    get_namespace,
    pytree_dataclass,
    static_field,
)
from jaxunsup.kmeans._assignment import choose_origin
from jaxunsup.kmeans._functions import compute_distortion, run_lloyd_step
from jaxunsup.kmeans._init import draw_initial_centroids
from jaxunsup.kmeans._lloyd import (
    Clusters,
    Lloyd,
    LloydTolerance,
    StreamLloyd,
    get_max_shrinkage,
    uses_running_sums,
)
from jaxunsup.kmeans._params import Params, create_params
from jaxunsup.kmeans._search import (
    MAX_MOVES,
    add_centroids,
    draw_sample,
    get_move_size,
    get_sample_size,
    is_sampled,
    merge_centroids,
)
from jaxunsup.kmeans._split import draw_split_centroids
from jaxunsup.kmeans._units import (
    choose_unit,
    compute_distortion_unit,
    compute_statistics,
    get_inactive_sentinel,
)

_DEFAULT_TOL = 1e-3  # in cluster radii
_DEFAULT_MAX_ITER = 1000
_MIN_GAIN = 1e-4  # A move succeeds if it lowers the distortion by this fraction.
# With `stops_early`, the fractions of J that an update step and a move must gain. The first
# move is a trial: on token embeddings it gains 0.3%, and on separated clusters 3% or more.
# Only if it succeeds does the search continue, with the second values.
_ITERATION_GAINS, _MOVE_GAINS, _EARLY_STOP_FAILURES = (3e-3, 3e-4), (1e-2, 1e-3), 3
_CHANCE_GAIN = 0.25  # times k / n; a trial must also gain this, which tiny clusters allow
_SMALL_CLUSTER_SIZE = 32  # Clusters with fewer rows have more local optima to search.
_COMPILATION_COST = 2**30  # A fit with this large an n d k takes as long as compiling.
# Intermediate runs need less accuracy: those with added centroids, and those on a sample.
_ENLARGED_TOL, _SAMPLE_TOL = 0.03, 0.01
# The ranges of the default `n_init`. Small data gets the upper end.
_N_INIT_RANGE, _REFINED_N_INIT_RANGE = (3, 16), (1, 8)
_SEARCH_COST_FACTOR = 64  # With a local search, restarts get this much less of the budget.
# A search ends after min(limit, factor * k) failed moves, or as few as `_MIN_FAILURES` on
# large data. Many or small clusters have more local optima, so they get more moves.
_FAILURE_LIMITS, _SMALL_CLUSTER_FAILURE_LIMITS, _MIN_FAILURES = (24, 3), (60, 6), 5
_MOVE_COST_FACTOR = 4  # A move counts as this many restarts.


@pytree_dataclass
class _Context:
    unit: Float[Array, ""]  # The solver sees the data divided by this.
    origin: Float[Array, " d"]  # of the `Codebook`
    max_shrinkage: Float[Array, ""] | None  # as for `Lloyd`
    extra_size: int = static_field()  # inactive centroids, for the moves to add
    min_tol: float = static_field()  # a lower limit on the tolerance


@pytree_dataclass
class KMeans(Model):
    """A start is an array of centroids, and a solution is `Clusters`."""

    is_greedy: Bool[ArrayLike, ""] = True
    refine: bool = static_field(default=False)
    splits: bool = static_field(default=False)  # whether new centroids split clusters
    stops_early: bool = static_field(default=False)  # whether small gains end a fit

    loss_floor = 0.0
    runs_per_move = 2
    accumulates_moves = True

    @property
    def pads_components(self) -> bool:
        return not self.splits

    def get_default_max_iter(self) -> int:
        return _DEFAULT_MAX_ITER

    def get_tolerance(self, tol: ArrayLike | None, rows: Rows) -> Tolerance:
        value = as_number("tol", tol, _DEFAULT_TOL, rows.dtype)
        return Tolerance(value, value)

    def get_default_n_init(self, data: Dataset, k: int) -> int:
        cost = data.n * data.d * k
        if not self.refine:
            return choose_repetition_count(cost, *_N_INIT_RANGE)
        return choose_repetition_count(_SEARCH_COST_FACTOR * cost, *_REFINED_N_INIT_RANGE)

    def estimate_pass_cost(self, data: Dataset, k: int) -> float:
        return data.n * (data.d + 4) * (k + 4)

    def estimate_footprint(self, data: Dataset, k: int) -> int:
        return data.n * max(k, data.d)

    def get_max_padding(self, data: Dataset) -> int:
        return _COMPILATION_COST // (data.n * data.d) if self.pads_components else 0

    def compute_statistics(self, data: Dataset) -> ColumnStatistics:
        return compute_statistics(data)

    def prepare(
        self, data: Dataset, columns: ColumnStatistics, components: Components
    ) -> Problem[_Context]:
        data, unit, fault = choose_unit(data, columns)
        k = components.size
        has_moves = self.refine and k > 1 and not is_sampled(data.sample.n, k)
        context = _create_context(
            data.sample, k, unit, choose_origin(data.sample), has_moves, min_tol=0
        )
        return Problem(data, components, context, fault)

    def initialize(
        self, key: PRNGKeyArray, index: Array, problem: Problem[_Context]
    ) -> Array:
        rows, context = problem.data.sample, problem.context
        if self.splits:
            k = problem.components.size
            centroids = draw_split_centroids(key, rows, context.origin, k=k)
            return _resize_centroids(centroids, size=k + context.extra_size)
        return draw_initial_centroids(
            key,
            rows,
            context.origin,
            problem.components,
            self.is_greedy,
            context.extra_size,
        )

    def convert_start(
        self, key: PRNGKeyArray, params: Params, problem: Problem[_Context]
    ) -> Array:
        return _scale_centroids(params.centroids, 1 / problem.context.unit)

    def export_start(self, start: Array, problem: Problem[_Context], rows: Rows) -> Params:
        return create_params(start * problem.context.unit, rows)

    def get_start(self, solution: Clusters, problem: Problem[_Context]) -> Array:
        return _resize_centroids(solution.centroids, size=problem.components.size)

    def create_solver(
        self, problem: Problem[_Context], tol: Tolerance, move: Move | None
    ) -> Solver:
        xp, data, context = get_namespace(), problem.data, problem.context
        target = xp.maximum(tol.target, context.min_tol)
        if move is not None:  # The first of its two runs has the added centroids.
            is_enlarged = (move.run_index >= 0) & (move.run_index & 1 == 0)
            target = xp.where(is_enlarged, xp.maximum(target, _ENLARGED_TOL), target)
        gain = None
        if self.stops_early:
            gain = self._select_gain(
                _ITERATION_GAINS, -1 if move is None else move.run_index
            )
        limits = LloydTolerance(target, gain)
        if isinstance(data, Stream):
            return StreamLloyd(data, context.origin, limits)
        return Lloyd(data, context.origin, context.max_shrinkage, limits)

    def finalize(
        self, fit: Fit[Clusters], problem: Problem[_Context], data: Dataset
    ) -> tuple[Fit[Params], Array]:
        (centroids, _, previous, _), unit = fit.params, problem.context.unit
        if self.refine:
            centroids, previous = _sort_clusters(centroids, previous, fit.fault.cause)
        centroids, previous, *checks = _convert_to_data_units(
            centroids, previous, unit, size=problem.components.size
        )
        converted = amend_fit(fit, create_params(centroids, data.sample))
        loss_unit = compute_distortion_unit(data, unit)
        return scale_losses(converted, loss_unit, *checks), previous

    def truncate(self, params: Params, k: int) -> Params:
        return params._replace(centroids=params.centroids[:k])

    def differentiate_solution(
        self, params: Params, previous: Array, rows: Rows, budget: Array
    ) -> tuple[Params, Array]:
        """Differentiate the last Lloyd step, since the labels are locally constant."""
        start = create_params(previous[: len(params.centroids)], rows)
        params = run_lloyd_step(start, rows)
        return params, compute_distortion(params, rows)

    def get_search_limits(self, data: Dataset, k: int) -> SearchLimits | None:
        if not self.refine or k == 1:
            return None
        if self.stops_early:
            return SearchLimits(_EARLY_STOP_FAILURES, MAX_MOVES, max_initial_failures=1)
        n = get_sample_size(k) if is_sampled(data.n, k) else data.n
        is_small = n < _SMALL_CLUSTER_SIZE * k
        limit, factor = _SMALL_CLUSTER_FAILURE_LIMITS if is_small else _FAILURE_LIMITS
        cost = _MOVE_COST_FACTOR * n * data.d * k
        max_failures = choose_repetition_count(cost, _MIN_FAILURES, min(limit, factor * k))
        return SearchLimits(max_failures, MAX_MOVES)

    def propose(
        self,
        key: PRNGKeyArray,
        problem: Problem[_Context],
        best: Clusters,
        last: Clusters,
        move: Move,
    ) -> Array:
        rows, components = problem.data.sample, problem.components
        return run_branch(
            move.run_index & 1 == 0,
            lambda: add_centroids(key, best, rows, components, move, splits=self.splits),
            lambda: merge_centroids(last, np.int32(1) * components.count),
        )

    def get_loss_threshold(
        self, best_loss: Array, problem: Problem[_Context], run_index: Array
    ) -> Array:
        if not self.stops_early:
            return (1 - _MIN_GAIN) * best_loss
        chance_gain = _CHANCE_GAIN * problem.components.size / problem.data.n
        gains = max(_MOVE_GAINS[0], chance_gain), _MOVE_GAINS[1]
        return (1 - self._select_gain(gains, run_index)) * best_loss

    def _select_gain(self, gains: tuple[float, float], run_index: Array | int) -> Array:
        """Return the first of `gains` until the first move has ended, then the second."""
        return get_namespace().where(run_index < self.runs_per_move, *np.float32(gains))

    def can_refine(self, loss: Array, status: Array) -> Array:
        return (loss > 0) & (status < int(Status.DIVERGED))

    def searches_on_sample(self, problem: Problem[_Context]) -> bool:
        return is_sampled(problem.data.n, problem.components.size)

    def draw_search_sample(
        self, key: PRNGKeyArray, problem: Problem[_Context], best: Clusters
    ) -> Problem[_Context]:
        k = problem.components.size
        sample = draw_sample(key, best, problem.data.sample)
        unit, origin = problem.context.unit, problem.context.origin
        context = _create_context(sample, k, unit, origin, True, _SAMPLE_TOL)
        start = _resize_centroids(best.centroids, size=k + context.extra_size)
        return problem._replace(data=sample, context=context, start=start)


def _create_context(
    rows: Rows, k: int, unit: Array, origin: Array, has_moves: bool, min_tol: float
) -> _Context:
    extra_size = get_move_size(k) if has_moves else 0
    shrinkage = (
        get_max_shrinkage(rows.weight) if uses_running_sums(rows, k + extra_size) else None
    )
    return _Context(unit, origin, shrinkage, extra_size, min_tol)


@compiled_if_large
def _scale_centroids(centroids: Array, factor: Array) -> Array:
    return centroids * factor


@compiled_if_large
def _resize_centroids(
    centroids: Float[Array, "k d"], *, size: int
) -> Float[Array, "size d"]:
    """Drop the last centroids, or append inactive ones."""
    xp, (k, d) = get_namespace(centroids), centroids.shape
    inactive = xp.full(
        (max(0, size - k), d), get_inactive_sentinel(centroids), centroids.dtype
    )
    return xp.concatenate([centroids[:size], inactive])


@compiled_if_large
def _sort_clusters(
    centroids: Float[Array, "k d"], previous: Float[Array, "k d"], cause: Array
) -> tuple[Array, Array]:
    """Order the clusters along a fixed direction, with the inactive ones last.

    Rounding error can change the path by which the search reaches an optimum, and so the
    order of its clusters. The direction has incommensurate entries, so that centroids on a
    lattice do not tie.
    """
    xp, d = get_namespace(centroids), centroids.shape[1]
    direction = (np.exp(-np.arange(d) / d) / d).astype(centroids.dtype)
    positions = (centroids * direction[None]).sum(1)
    # The message of this fault refers to a cluster by its current index.
    keeps_order = (centroids[:, 0] == get_inactive_sentinel(centroids)) | (
        cause == int(Cause.TOO_FEW_POINTS)
    )
    order = xp.argsort(xp.where(keeps_order, np.inf, positions), stable=True)
    return centroids[order], previous[order]


@compiled_if_large
def _convert_to_data_units(
    centroids: Array, previous: Array, unit: Array, *, size: int
) -> tuple[Array, Array, Array, Array]:
    """Rescale both, and also return whether `centroids` is finite and its widest column."""
    xp, centroids = get_namespace(centroids), centroids[:size]
    centroids = xp.where(centroids == get_inactive_sentinel(centroids), 0, centroids) * unit
    widest_column = xp.argmax(abs(centroids).max(0))
    return centroids, previous[:size] * unit, all_finite(centroids), widest_column
