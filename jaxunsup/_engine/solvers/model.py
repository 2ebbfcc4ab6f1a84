"""What a model supplies to the fit driver."""

import abc
from typing import Any, ClassVar, NamedTuple

from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxunsup._engine.data.arguments import Tolerance, as_tol
from jaxunsup._engine.data.padding import Components
from jaxunsup._engine.data.rows import ColumnStatistics, Rows
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import Fault, Status
from jaxunsup._engine.result import Fit
from jaxunsup._engine.solvers.loop import Solver
from jaxunsup._engine.stats.moments import compute_column_statistics
from jaxunsup._engine.stats.validity import find_host_fault

_MIN_GAIN = 1e-4  # in nats per row; a move that gains less counts as the same optimum


class Problem[C](NamedTuple):
    """The data in the coordinates in which a model is solved."""

    data: Dataset
    components: Components
    context: C  # whatever else the model derives from the data
    fault: Fault
    start: Any = None  # replaces `Model.initialize`, if it is given


class SearchLimits(NamedTuple):
    """The counts of failed moves and of all moves at which a local search ends."""

    max_failures: Any
    max_moves: Any
    max_initial_failures: Any = None  # a lower limit that holds until a move succeeds


class Move(NamedTuple):
    """The progress of a local search, for the current or next run."""

    run_index: Int[Array, ""]  # counted from the first move; negative for a restart
    failure_count: Int[Array, ""]
    max_failures: Int[Array, ""]
    loss_threshold: Float[Array, ""]  # The move succeeds below it; inf for a restart.


class Model(abc.ABC):
    """The mathematics of a model, as a `pytree_dataclass` of its options.

    On concrete arrays the driver calls these methods from Python, so they leave array
    operations to compiled functions or to NumPy. Under a transformation they are traced.
    """

    default_tolerances: ClassVar[tuple[Tolerance, Tolerance]]  # for float32 and float64
    limits_k_to_columns: ClassVar[bool] = False
    loss_floor: ClassVar[float] = 1.0  # as for `get_rounding_error`

    @property
    def pads_components(self) -> bool:
        """Whether `Components.size` may exceed k."""
        return False

    @abc.abstractmethod
    def get_default_max_iter(self) -> int: ...

    def get_tolerance(self, tol: ArrayLike | None, rows: Rows) -> Tolerance:
        return as_tol(tol, rows, *self.default_tolerances)

    def get_default_n_init(self, data: Dataset, k: int) -> int:
        return 1

    def estimate_pass_cost(self, data: Dataset, k: int) -> float:
        """Return about how many multiply-adds one iteration takes."""
        return data.n * data.d * k

    def estimate_footprint(self, data: Dataset, k: int) -> int:
        """Return the size of a run's largest temporary, with all the rows in one block."""
        return data.n * data.d

    def can_pad_rows(self, rows: Rows) -> bool:
        return rows.n > rows.d + 1  # Padding must not turn wide data into tall.

    def get_max_padding(self, data: Dataset) -> int:
        """Return how many inactive components take as long to fit as one compilation."""
        return 0

    def find_host_fault(self, rows: Rows) -> Fault:
        """Validate the values of host arrays before anything is compiled."""
        return find_host_fault(rows)

    def compute_statistics(self, data: Dataset) -> Any:
        """Run the first pass, which also validates the values."""
        return compute_column_statistics(data)

    def prepare(
        self, data: Dataset, columns: ColumnStatistics, components: Components
    ) -> Problem[Any]:
        """Return the problem that the solver sees."""
        return Problem(data, components, None, columns.fault)

    def solve_directly(self, problem: Problem[Any]) -> tuple[Any, Array] | None:
        """Return the solution and its loss, or `None` if it takes iterations."""
        return None

    def initialize(self, key: PRNGKeyArray, index: Array, problem: Problem[Any]) -> Any:
        """Return the initial params of restart number `index`."""
        raise NotImplementedError

    def convert_start(self, key: PRNGKeyArray, params: Any, problem: Problem[Any]) -> Any:
        """Convert the user's `params` to initial params for the solver."""
        return params

    def export_start(self, start: Any, problem: Problem[Any], rows: Rows) -> Any:
        """Convert the solver's initial params `start` to the user's `Params`."""
        return start

    def get_start(self, solution: Any, problem: Problem[Any]) -> Any:
        """Return the initial params from which a run continues `solution` on `problem`."""
        return solution

    def create_solver(
        self, problem: Problem[Any], tol: Tolerance, move: Move | None
    ) -> Solver:
        raise NotImplementedError

    def prepare_sample(self, problem: Problem[Any]) -> Problem[Any]:
        """Return the problem on a stream's sample, on which the restarts run."""
        return problem._replace(data=problem.data.sample)

    def finalize(
        self, fit: Fit[Any], problem: Problem[Any], data: Dataset
    ) -> tuple[Fit[Any], Any]:
        """Return `fit` in the units of `data`, and what `differentiate_solution` needs."""
        return fit, None

    def truncate(self, params: Any, k: int) -> Any:
        """Return the first `k` components of padded `params`."""
        return params

    def differentiate_solution(
        self, params: Any, saved: Any, rows: Rows, budget: Int[Array, ""]
    ) -> tuple[Any, Float[Array, ""]]:
        """Return `params` and the loss, as differentiable functions of `rows` and `self`.

        It is traced only under differentiation. `budget` limits the linear solve.
        """
        raise NotImplementedError

    # The local search. A move is `runs_per_move` runs, and only the last can be kept.

    runs_per_move: ClassVar[int] = 1
    # Whether every improvement is kept and all failures count, not only consecutive ones.
    accumulates_moves: ClassVar[bool] = False

    def get_search_limits(self, data: Dataset, k: int) -> SearchLimits | None:
        """Return `None` if no local search follows the restarts."""
        return None

    def propose(
        self, key: PRNGKeyArray, problem: Problem[Any], best: Any, last: Any, move: Move
    ) -> Any:
        """Return the next initial params, given the `best` and the `last` solution."""
        raise NotImplementedError

    def get_loss_threshold(
        self, best_loss: Float[Array, ""], problem: Problem[Any], run_index: Int[Array, ""]
    ) -> Float[Array, ""]:
        """Return the loss below which a move succeeds. `run_index` is as in `Move`."""
        return best_loss - _MIN_GAIN

    def can_refine(
        self, loss: Float[Array, ""], status: Int[Array, ""]
    ) -> Bool[ArrayLike, ""]:
        """Return whether to search from a run that ended with `loss` and `status`."""
        return (status == Status.CONVERGED) | (status == Status.DEGENERATE)

    def searches_on_sample(self, problem: Problem[Any]) -> bool:
        """Return whether the moves run on `draw_search_sample` instead of all the rows."""
        return False

    def draw_search_sample(
        self, key: PRNGKeyArray, problem: Problem[Any], best: Any
    ) -> Problem[Any]:
        """Return a smaller problem whose initial params are `best`."""
        raise NotImplementedError
