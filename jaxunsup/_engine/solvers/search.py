"""Restarts, followed by a local search from the best of them.

One loop runs both, so the solver is compiled once. Its step function serves three modes:
traced as one `while_loop`; compiled and resumed in slices, if iterations are cheap; and
called from Python, if they are expensive or the data is streamed.
"""

import dataclasses
import functools
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxunsup._engine.backend import is_cpu
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.control_flow import (
    map_sequentially_on_cpu,
    run_branch,
    run_if_needed,
    run_in_slices,
)
from jaxunsup._engine.data.arguments import Tolerance
from jaxunsup._engine.data.reduction import get_block_budget
from jaxunsup._engine.faults import Cause
from jaxunsup._engine.result import Fit, Restarts, Run, create_fit
from jaxunsup._engine.solvers.loop import (
    Loop,
    Solver,
    check_history_memory,
    finish_loop,
    get_buffer_length,
    get_rounding_error,
    resume_loop,
    run_loop,
    start_loop,
)
from jaxunsup._engine.solvers.model import Model, Move, Problem, SearchLimits
from jaxunsup._engine.tracing import (
    fetch_to_host,
    get_namespace,
    is_tracing,
    pytree_dataclass,
    static_field,
    zeros_like_result,
)

# In multiply-adds. Above it, a run takes far longer than dispatching it from Python. Below
# it a compiled search is faster: 9 times, for K-means restarts on 150 rows.
_MAX_COMPILED_PASS_COST = 2**24
# In multiply-adds per iteration, over all repetitions. It keeps a small default fit quick.
_REPETITION_BUDGET = 2**26


class Settings(NamedTuple):
    """The options of a fit, with every default filled in."""

    n_init: int
    max_iter: int
    tol: Tolerance
    search_limits: SearchLimits | None
    progress: bool


@pytree_dataclass
class _Search:
    model: Model
    problem: Problem[Any]
    key: PRNGKeyArray
    tol: Tolerance
    n_init: Int[ArrayLike, ""]
    max_iter: Int[ArrayLike, ""]
    limits: SearchLimits | None
    history_length: int = static_field()
    record_length: int = static_field()
    group_size: int = static_field()  # of the restarts that run under one `vmap`
    has_restarts: bool = static_field(default=True)

    @property
    def pass_cost(self) -> float:
        data, components = self.problem.data, self.problem.components
        return self.group_size * self.model.estimate_pass_cost(data, components.size)


class _Result(NamedTuple):
    best: Any  # a `Run`; None before the first, when called from Python
    run_index: Int[Array, ""]
    failure_count: Int[Array, ""]
    has_improved: Bool[Array, ""]  # whether any move succeeded
    restarts: Restarts


class _State(NamedTuple):
    loop: Any  # the `Loop` of the last run, or of each in the last group
    result: _Result


def choose_repetition_count(cost: float, minimum: int, maximum: int) -> int:
    """Return a default number of repetitions: many if each has a low `cost`."""
    return int(min(maximum, max(minimum, _REPETITION_BUDGET // cost)))


def find_best_fit(
    model: Model, key: PRNGKeyArray, problem: Problem[Any], settings: Settings
) -> Fit[Any]:
    """Run the restarts and the local search. Only the restarts appear in `Fit.restarts`."""
    limits, tol = settings.search_limits, settings.tol
    run = functools.partial(_run_search, model, key)
    if limits is None or not model.searches_on_sample(problem):
        best, *_, restarts = run(problem, settings)
    else:
        best, *_, restarts = run(problem, settings._replace(search_limits=None))
        sample = model.draw_search_sample(key, problem, best.params)
        sample_result = run(sample, settings._replace(n_init=1))

        def run_on_all_rows() -> Run[Any]:
            start = model.get_start(sample_result.best.params, problem)
            single_run = Settings(1, settings.max_iter, tol, None, settings.progress)
            refined = run(problem._replace(start=start), single_run).best
            return run_if_needed(
                is_better(refined, best, model.loss_floor), lambda: refined, best
            )

        best = run_if_needed(sample_result.has_improved, run_on_all_rows, best)
    restarts = Restarts(*(record[: settings.n_init] for record in restarts))
    return create_fit(best, settings.max_iter, merge_ties(restarts, best, model.loss_floor))


def is_better(candidate: Run[Any], best: Run[Any], loss_floor: float) -> Bool[Array, ""]:
    """Rank runs by whether they diverged, and then by their score.

    Losses within rounding error tie. The earlier run is then kept, unless it reached
    `max_iter`. That stops rounding error from deciding the order of the clusters.
    """
    causes = candidate.fault.cause, best.fault.cause
    failure, best_failure = (
        cause * (cause >= int(Cause.NON_FINITE_STEP)) for cause in causes
    )
    is_preferred_tie = (candidate.score <= best.score) & (causes[0] < causes[1])
    rounding = get_rounding_error(best.loss, loss_floor)
    is_lower = candidate.score < best.score - rounding
    if best.penalty is not None:  # The penalty converges more slowly than the loss.
        is_lower &= abs(candidate.loss - best.loss) > rounding
    return (failure < best_failure) | (
        (failure == best_failure) & (is_lower | is_preferred_tie)
    )


def select_best_run[P](runs: Run[P], loss_floor: float) -> Run[P]:
    """Return the best of a batch of `runs`."""

    def take_run(runs: Run[Any], index: Array) -> Run[Any]:
        return jax.tree.map(lambda leaf: leaf[index], runs)

    def select_better(index: Array, best_index: Array) -> Array:
        candidate, best = take_run(scores, index), take_run(scores, best_index)
        return jnp.where(is_better(candidate, best, loss_floor), index, best_index)

    scores: Run[Any] = runs._replace(params=None, history=runs.loss)  # type: ignore[arg-type]
    return take_run(runs, lax.fori_loop(1, len(runs.loss), select_better, 0))


def merge_ties(restarts: Restarts, best: Run[Any], loss_floor: float) -> Restarts:
    """Give exactly the best loss to the restarts that are within rounding error of it."""
    is_tied = abs(restarts.loss - best.loss) <= get_rounding_error(best.loss, loss_floor)
    return restarts._replace(loss=get_namespace().where(is_tied, best.loss, restarts.loss))


def _run_search(
    model: Model, key: PRNGKeyArray, problem: Problem[Any], settings: Settings
) -> _Result:
    n_init, max_iter, tol, limits, progress = settings
    # A CPU gains nothing from a batch, which must also wait for its slowest member.
    footprint = model.estimate_footprint(problem.data, problem.components.size)
    max_group_size = 1 if is_cpu() else max(1, get_block_budget() // footprint)
    group_size = -(-n_init // -(-n_init // max_group_size))
    check_history_memory(2 * group_size + 1, max_iter, problem.data.dtype)
    search = _Search(
        model,
        problem,
        key,
        tol,
        np.int32(n_init),
        np.int32(max_iter),
        jax.tree.map(np.int32, limits),
        history_length=get_buffer_length(max_iter),
        record_length=get_buffer_length(n_init),
        group_size=group_size,
    )
    if is_tracing() and n_init == 1 and limits is None:
        return _step(search, _State(None, _create_result(search)), None)[0].result
    if group_size == 1 or limits is None:
        return _run_steps(search, None, progress)
    result = _run_steps(dataclasses.replace(search, limits=None), None, progress)
    moves = dataclasses.replace(search, group_size=1, has_restarts=False)
    return _run_steps(moves, result, progress)


def _run_steps(search: _Search, result: _Result | None, progress: bool) -> _Result:
    if is_tracing():
        run = _run_traced if search.limits is None else map_sequentially_on_cpu(_run_traced)
        return run(search, result)
    show_progress = functools.partial(_show_progress, search) if progress else None
    is_cheap = search.pass_cost <= _MAX_COMPILED_PASS_COST or search.group_size > 1
    if is_cheap and not search.problem.data.is_streamed:
        advance = functools.partial(_resume_search, search)
        state = run_in_slices(
            advance, _create_state(search, result), search.pass_cost, show_progress
        )
    else:
        state = _State(None, result or _create_result(search))
        while state.loop is None or _is_running(search, state):
            state = _step(search, state, None, show_progress)[0]
    if progress:
        print(file=sys.stderr)
    best = state.result.best
    result = fetch_to_host(state.result._replace(best=best._replace(params=None)))
    return result._replace(best=result.best._replace(params=best.params))


@compiled
def _run_traced(search: _Search, result: _Result | None) -> _Result:
    return _resume_search(search, _create_state(search, result), None)[0].result


def _create_result(search: _Search) -> _Result:
    xp, dtype = get_namespace(), search.problem.data.dtype
    records = (xp.zeros(search.record_length, each) for each in (dtype, np.int32, np.int32))
    return _Result(None, xp.int32(0), xp.int32(0), xp.bool(False), Restarts(*records))


@compiled
def _create_state(search: _Search, result: _Result | None) -> _State:
    """Return a carry of the right shapes, whose loop counts as ended."""

    def create_loop_and_run() -> tuple[Loop, Run[Any]]:
        restarts = dataclasses.replace(search, limits=None, has_restarts=True)
        state = _State(None, _create_result(search))
        solver = _create_solver(search, state)[0]
        loop = _start_runs(restarts, state, solver, None)
        first = loop if search.group_size == 1 else jax.tree.map(lambda a: a[0], loop)
        return loop, finish_loop(solver, first)

    loop, best = zeros_like_result(create_loop_and_run)
    return _State(loop, result or _create_result(search)._replace(best=best))


@compiled
def _resume_search(search: _Search, state: _State, budget: Any) -> tuple[_State, Any]:
    """Continue for `budget` iterations, as `run_steps` does."""
    return lax.while_loop(
        lambda carry: _is_running(search, carry[0]) & (budget is None or carry[1] > 0),
        lambda carry: _step(search, *carry),
        (state, budget),
    )


def _is_running(search: _Search, state: _State) -> Bool[Array, ""]:
    best, run_index, failure_count, has_improved, _ = state.result
    move_index = run_index - search.n_init
    if search.limits is None:
        return move_index < 0
    max_failures, max_moves, max_initial_failures = search.limits
    if max_initial_failures is not None:
        max_failures = get_namespace().where(
            has_improved, max_failures, max_initial_failures
        )
    return (move_index < 0) | (
        search.model.can_refine(best.loss, best.fault.status)
        & (failure_count < max_failures)
        & (move_index < max_moves * search.model.runs_per_move)
    )


def _step(
    search: _Search, state: _State, budget: Any, show_progress: Any = None
) -> tuple[_State, Any]:
    """Start a run unless one is in progress, iterate it, and record it if it has ended."""
    solver, move = _create_solver(search, state)
    start = functools.partial(_start_runs, search, state, solver, move)
    resume = functools.partial(resume_loop, solver, search.max_iter)
    loop = (
        start()
        if budget is None
        else run_if_needed(_has_ended(state.loop), start, state.loop)
    )
    if search.group_size > 1:
        loop, remaining = jax.vmap(resume, (0, None))(loop, budget)
        budget = None if budget is None else remaining.min()
    elif budget is not None:
        loop, budget = resume(loop, budget)
    else:
        on_slice = show_progress and (
            lambda loop: show_progress(_State(loop, state.result))
        )
        loop = run_loop(solver, loop, search.max_iter, search.pass_cost, on_slice)
    record = functools.partial(_record_runs, search, state.result, solver, loop, move)
    if budget is None:
        return _State(loop, record()), None
    # Starting a run takes up to one pass for each component.
    budget -= search.problem.components.size
    return _State(loop, run_if_needed(_has_ended(loop), record, state.result)), budget


def _has_ended(loop: Loop) -> Bool[Array, ""]:
    return ~loop.is_running.any()


def _create_solver(search: _Search, state: _State) -> tuple[Solver, Move | None]:
    best, run_index, failure_count, *_ = state.result
    move, xp = None, get_namespace()
    if search.limits is not None:
        move_index = run_index - search.n_init
        threshold = xp.asarray(np.inf, search.problem.data.dtype)
        if best is not None:
            target = search.model.get_loss_threshold(best.score, search.problem, move_index)
            threshold = xp.where(move_index < 0, threshold, target)
        move = Move(move_index, failure_count, search.limits.max_failures, threshold)
    return search.model.create_solver(search.problem, search.tol, move), move


def _get_indices(search: _Search, result: _Result) -> Any:
    """Return the index of each run in the group. The last group repeats the last run."""
    if search.group_size == 1:
        return result.run_index
    indices = result.run_index + jnp.arange(search.group_size, dtype=jnp.int32)
    return jnp.minimum(indices, search.n_init - 1)


def _start_runs(search: _Search, state: _State, solver: Solver, move: Move | None) -> Loop:
    model, problem, key = search.model, search.problem, search.key

    def start_run(index: Array) -> Loop:
        def initialize_restart() -> Any:
            if problem.start is not None:
                return problem.start
            return model.initialize(_fold_in(key, index), index, problem)

        def propose_move() -> Any:
            assert move is not None
            last = None if state.loop is None else finish_loop(solver, state.loop).params
            best = state.result.best.params
            return model.propose(key, problem, best, best if last is None else last, move)

        if move is None:
            start = initialize_restart()
        elif search.has_restarts:
            start = run_branch(move.run_index < 0, initialize_restart, propose_move)
        else:
            start = propose_move()
        return start_loop(solver, start, length=search.history_length)

    indices = _get_indices(search, state.result)
    return start_run(indices) if search.group_size == 1 else jax.vmap(start_run)(indices)


_fold_in = compiled(jax.random.fold_in)


def _record_runs(
    search: _Search, result: _Result, solver: Solver, loop: Loop, move: Move | None
) -> _Result:
    model, xp = search.model, get_namespace()
    best, run_index, failure_count, has_improved, restarts = result
    if search.group_size == 1:
        run = runs = finish_loop(solver, loop)
    else:
        runs = jax.vmap(functools.partial(finish_loop, solver))(loop)
        run = select_best_run(runs, model.loss_floor)
    # A move's index is `n_init` or more, so it leaves the restarts' entries unchanged.
    values = runs.loss, runs.n_iter, runs.fault.status
    indices = _get_indices(search, result)
    restarts = Restarts(*map(functools.partial(_set_entries, indices), restarts, values))
    is_new_best = best is None or (run_index == 0) | is_better(run, best, model.loss_floor)
    if move is not None:
        is_move = move.run_index >= 0
        ends_move = is_move & ((move.run_index + 1) % model.runs_per_move == 0)
        is_success = ends_move & is_new_best & (run.score < move.loss_threshold)
        if model.accumulates_moves:
            is_new_best &= ends_move | ~is_move
        else:
            is_new_best &= is_success | ~is_move
            failure_count = xp.where(is_success, 0, failure_count)
        failure_count = failure_count + (ends_move & ~is_success)
        has_improved = has_improved | is_success
    run_index = run_index + search.group_size
    if search.group_size > 1:
        run_index = xp.minimum(run_index, search.n_init)
    best = run_if_needed(is_new_best, lambda: run, best)
    return _Result(best, run_index, failure_count, has_improved, restarts)


def _set_entries(indices: Any, array: Any, values: Any) -> Float[Array, " length"]:
    """Return `array` with `values` at `indices`, ignoring any index beyond its end."""
    if np.ndim(indices):
        return array.at[indices].set(values)
    if is_tracing():
        return array.at[indices].set(values, mode="drop", wrap_negative_indices=False)
    array = np.array(array)
    array[indices : indices + 1] = values
    return array


def _show_progress(search: _Search, state: _State) -> None:
    loop, run_index = state.loop, state.result.run_index
    counters, history = fetch_to_host((loop.counters, loop.history))
    n_iter = max(0, counters[..., 0].max() - 1)
    # A compiled step has already counted a run that has ended.
    is_counted = isinstance(run_index, Array) and _has_ended(loop)
    run_number = int(run_index) + (not is_counted)
    n_init = np.asarray(search.n_init).item()
    stage = f"start {run_number} of {n_init}"
    if run_number > n_init:
        stage = f"move {-((n_init - run_number) // search.model.runs_per_move)}"
    line = f"{stage}, iteration {n_iter}, loss {history[..., max(0, n_iter - 1)].max():.6g}"
    print(f"\r{line:<60}", end="", file=sys.stderr, flush=True)
