"""The convergence loop. It maintains the iteration counter, the history and the status."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxunsup._engine.backend import is_gpu
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.control_flow import run_in_slices, run_steps
from jaxunsup._engine.data.stream import Dataset, compiled_unless_streamed
from jaxunsup._engine.faults import Cause, create_fault_if, select_most_severe
from jaxunsup._engine.linalg.layout import set_entry
from jaxunsup._engine.memory import check_memory
from jaxunsup._engine.result import Run
from jaxunsup._engine.tracing import fetch_to_host, get_namespace, is_tracing, select

_RUNNING = -1  # in place of a `Cause`
# If the fallback tolerance is first met at iteration t, allow t + 16 more iterations to
# reach the target tolerance.
_EXTRA_ITERATIONS = 16
# A GPU synchronizes with the host at each convergence check, which takes as long as a pass
# over this many elements. Smaller data runs several iterations per check.
_SHORT_PASS_SIZE, _ITERATIONS_PER_CHECK = 2**20, 4
_MIN_BUFFER_LENGTH = 2048  # above every default `max_iter`, so that they share programs
_LOSS_ROUNDING = 4  # the rounding error of a loss, in eps times its magnitude


class Report(NamedTuple):
    """The state of the best parameters so far, after one iteration."""

    loss: Float[Array, ""]
    converged: Bool[Array, ""]
    diverged: Bool[ArrayLike, ""] = False
    meets_fallback_tolerance: Bool[ArrayLike, ""] = False


class Solver(Protocol):
    """An iterative method and its data, as a `pytree_dataclass`."""

    @property
    def data(self) -> Dataset: ...

    def initialize(self, start: Any) -> Any:
        """Return the state before the first iteration."""

    def advance(self, state: Any) -> tuple[Any, Report]:
        """Evaluate one point, and propose the next."""

    def extract(self, state: Any) -> tuple[Any, ...]:
        """Return the best solution so far, its `Fault`, and its penalty if it has one."""


class Loop(NamedTuple):
    """The carry, from which a run can be resumed."""

    state: Any
    history: Float[Array, " length"]
    # The evaluation count, how many of those met the fallback tolerance, and the final
    # `Cause`. XLA compiles a kernel for each array, so they share one array.
    counters: Int[Array, " 3"]

    @property
    def is_running(self) -> Bool[Array, ""]:
        return fetch_to_host(self.counters)[..., 2] == _RUNNING


def run_solver(solver: Solver, start: Any, max_iter: int, pass_cost: float = 0) -> Run[Any]:
    """Iterate `solver` from `start` until it converges, diverges or reaches `max_iter`.

    `pass_cost` estimates the multiply-adds of one iteration.
    """
    loop = start_loop(solver, start, length=get_buffer_length(max_iter))
    return finish_loop(solver, run_loop(solver, loop, np.int32(max_iter), pass_cost))


def get_buffer_length(count: int) -> int:
    """Return the length of a buffer for `count` entries. Concrete calls share a few."""
    return count if is_tracing() else max(_MIN_BUFFER_LENGTH, 1 << (count - 1).bit_length())


def check_history_memory(copies: int, max_iter: int, dtype: np.dtype) -> None:
    subject = f"The histories of max_iter={max_iter:,} iterations"
    hint = "Lower max_iter; a few thousand iterations usually suffice."
    check_memory(copies * max_iter, dtype, subject, hint)


@compiled_unless_streamed
def start_loop(solver: Solver, start: Any, *, length: int) -> Loop:
    """Return the carry before the first evaluation, with a history of `length`."""
    counters = jnp.array([0, 0, _RUNNING], jnp.int32)
    return Loop(solver.initialize(start), jnp.zeros(length, solver.data.dtype), counters)


def run_loop(
    solver: Solver,
    loop: Loop,
    max_iter: Int[ArrayLike, ""],
    pass_cost: float,
    on_slice: Callable[[Loop], None] | None = None,
) -> Loop:
    """Run `loop` to its end. On concrete arrays, Ctrl-C interrupts it."""
    if solver.data.is_streamed:
        while loop.is_running:
            loop = _iterate_once(solver, max_iter, loop)
        return loop
    advance = functools.partial(resume_loop, solver, max_iter)
    return run_in_slices(advance, loop, pass_cost, on_slice)


def resume_loop(
    solver: Solver, max_iter: Int[ArrayLike, ""], loop: Loop, budget: Any
) -> tuple[Loop, Any]:
    """Run `loop` for at most `budget` steps, as `run_steps` does."""
    body = Partial(_iterate_until_check, solver, max_iter)
    return run_steps(Partial(_is_running), body, loop, budget)


def finish_loop(solver: Solver, loop: Loop) -> Run[Any]:
    """Return the result of a loop that has ended."""
    solution, fault, *penalty = _extract(solver, loop.state)
    history, counters = fetch_to_host((loop.history, loop.counters))
    n_iter, cause = counters[0] - 1, counters[2]
    loss = history[get_namespace().maximum(n_iter - 1, 0)]
    fault = select_most_severe(create_fault_if(cause > 0, cause, n_iter), fault)
    return Run(solution, loss, n_iter, fault, history, *fetch_to_host(penalty))


def get_rounding_error(
    loss: Float[Array, "*batch"], loss_floor: float = 1.0
) -> Float[Array, "*batch"]:
    """Return how much of a change in `loss` may be rounding error.

    A log-likelihood near 0 is still a sum of terms of size `loss_floor`.
    """
    return _LOSS_ROUNDING * jnp.finfo(loss.dtype).eps * (abs(loss) + loss_floor)


@compiled_unless_streamed
def _extract(solver: Solver, state: Any) -> tuple[Any, ...]:
    return solver.extract(state)


def _is_running(loop: Loop) -> Bool[Array, ""]:
    return loop.is_running


def _iterate_once(solver: Solver, max_iter: Any, loop: Loop) -> Loop:
    state, report = solver.advance(loop.state)
    return Loop(state, *_update_counters(loop.history, loop.counters, report, max_iter))


def _iterate_until_check(solver: Solver, max_iter: Array, loop: Loop) -> Loop:
    if not is_gpu() or solver.data.sample.x.size > _SHORT_PASS_SIZE:
        return _iterate_once(solver, max_iter, loop)

    def iterate_if_running(_: Array, loop: Loop) -> Loop:
        return select(loop.is_running, _iterate_once(solver, max_iter, loop), loop)

    return lax.fori_loop(0, _ITERATIONS_PER_CHECK, iterate_if_running, loop)


@compiled
def _update_counters(
    history: Array, counters: Array, report: Report, max_iter: Array
) -> tuple[Array, Array]:
    """Record `report`. The evaluation of the initial params is not an iteration."""
    loss, converged, diverged, meets_fallback = report
    evaluation_count, fallback_count = counters[0] + 1, counters[1] + meets_fallback
    is_last = evaluation_count > max_iter
    stops_refining = is_last | (2 * fallback_count > evaluation_count + _EXTRA_ITERATIONS)
    cause = jnp.where(is_last, int(Cause.OUT_OF_ITERATIONS), _RUNNING)
    cause = jnp.where(converged | (meets_fallback & stops_refining), int(Cause.NONE), cause)
    cause = jnp.where(diverged | ~jnp.isfinite(loss), int(Cause.NON_FINITE_STEP), cause)
    history = set_entry(history, jnp.maximum(evaluation_count - 2, 0), loss)
    return history, jnp.stack([evaluation_count, fallback_count, cause], dtype=jnp.int32)
