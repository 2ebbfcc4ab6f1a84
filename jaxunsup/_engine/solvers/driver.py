"""The path of every fit: validation, column statistics, solve and finalization.

Under a transformation the stages are traced into one program, which gets an implicit
derivative. On concrete arrays each stage is compiled alone, on padded shapes, so stages are
shared between calls and a fallback between them is compiled only if it is taken.
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxunsup._engine.autodiff.implicit import (
    attach_implicit_jvp,
    detect_differentiation,
    get_solve_budget,
)
from jaxunsup._engine.backend import is_cpu
from jaxunsup._engine.compilation import compiled, compiled_without_retracing
from jaxunsup._engine.data.arguments import (
    Tolerance,
    as_count,
    as_flag,
    as_k,
    as_key,
    as_number,
)
from jaxunsup._engine.data.batches import Batches
from jaxunsup._engine.data.padding import (
    Components,
    can_reshape_draws,
    get_component_capacity,
    pad_rows,
)
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.stream import Dataset, Stream
from jaxunsup._engine.faults import (
    Cause,
    create_empty_fault,
    create_fault_if,
    select_most_severe,
)
from jaxunsup._engine.precision import Precision
from jaxunsup._engine.result import (
    Fit,
    Run,
    amend_fit,
    check_if_concrete,
    create_fit,
    mask_invalid_fit,
    mask_invalid_result,
    raise_if_invalid,
)
from jaxunsup._engine.solvers.loop import check_history_memory
from jaxunsup._engine.solvers.model import Model, Problem
from jaxunsup._engine.solvers.search import Settings, find_best_fit
from jaxunsup._engine.stats.stream_statistics import compute_stream_statistics
from jaxunsup._engine.tracing import (
    all_finite,
    fetch_to_host,
    get_namespace,
    is_traced,
    is_tracing,
    with_full_precision,
)

# Padding slows each restart. Above this many, that outweighs sharing a compiled program.
_MAX_PADDED_N_INIT = 128
_MAX_N_INIT = 2**24  # Their records take up to 1 GB, with copies.
_MAX_COUNT = 2**31 - 2  # The counters are int32.


class Options(NamedTuple):
    """The options that every fit takes, as the user passed them."""

    n_init: int | None = None
    max_iter: int | None = None
    tol: ArrayLike | None = None
    progress: bool = False


def fit(
    model: Model, key: Any, data: Dataset, k: Any, options: Options, start: Any = None
) -> Fit[Any]:
    """Fit `k` components, from restarts or the initial params `start`, and check the fit.

    `key` may be `None` if the model needs no random numbers.
    """
    return check_if_concrete(fit_each(model, key, data, [k], options, start)[0])


def fit_each(
    model: Model,
    key: Any,
    data: Dataset,
    ks: Sequence[Any],
    options: Options,
    start: Any = None,
) -> list[Fit[Any]]:
    """Return a fit for each of `ks`. Raise for invalid values, but do not warn."""
    key = None if key is None else as_key(key)
    ks = [validate_k(model, data, k) for k in ks]
    fits: dict[int, Fit[Any]] = {}
    for group in _group_counts(ks, model.get_max_padding(data)):
        settings = resolve_options(model, data, group[0], options)
        if start is not None:
            settings = settings._replace(n_init=1, search_limits=None)
        if is_tracing():
            static = settings._replace(tol=None, progress=False)  # type: ignore[arg-type]
            group_fits = _fit_traced(
                model, key, data.sample, settings.tol, start, ks=group, settings=static
            )
        else:
            group_fits = _fit_concrete(model, key, data, start, group, settings)
        fits |= dict(zip(group, group_fits, strict=True))
    return [fits[k] for k in ks]


def initialize(model: Model, key: Any, rows: Rows, k: Any) -> Any:
    """Return the initial params of the first restart, or NaN if the values are invalid."""
    k = validate_k(model, rows, k)
    rows = pad_rows(rows) if model.can_pad_rows(rows) else rows
    return _initialize(model, as_key(key), rows, k=k)


@compiled
def _initialize(model: Model, key: PRNGKeyArray, rows: Rows, *, k: int) -> Any:
    problem = _prepare(model, key, rows, Components(k), None)
    start = model.initialize(key, jnp.int32(0), problem)
    return mask_invalid_result(model.export_start(start, problem, rows), problem.fault)


def open_stream(
    key: Any,
    batches: Batches,
    sample_weight: Batches | None,
    options: Options,
    precision: Precision,
    *,
    rereads: bool = True,
    component_count: int = 0,
    correlate: Callable[[int], bool] = lambda _: False,
) -> Stream:
    """Validate `options`, and only then run `compute_stream_statistics`."""
    as_number("tol", options.tol, 0, np.dtype(float))
    as_count("n_init", options.n_init, 1)
    as_count("max_iter", options.max_iter, 1)
    return compute_stream_statistics(
        as_key(key),
        batches,
        sample_weight,
        precision=precision,
        progress=options.progress,
        rereads=rereads,
        component_count=component_count,
        correlate=correlate,
    )


def validate_k(model: Model, data: Dataset, k: Any) -> int:
    limits = {"columns": data.d} if model.limits_k_to_columns else {}
    return as_k(k, width=data.d, **limits, rows=data.max_components)


def resolve_options(model: Model, data: Dataset, k: int, options: Options) -> Settings:
    """Validate `options`, and fill in the model's defaults for `data` and `k`."""
    sample = data.sample
    n_init = as_count("n_init", options.n_init, model.get_default_n_init(sample, k))
    max_iter = as_count("max_iter", options.max_iter, model.get_default_max_iter())
    check_history_memory(2, max_iter, data.dtype)
    if n_init > _MAX_N_INIT:
        raise ValueError(
            f"n_init={n_init:,} is above the limit of {_MAX_N_INIT:,} restarts, each of "
            "which is a complete fit. Lower n_init; a few hundred usually suffice."
        )
    return Settings(
        n_init,
        min(max_iter, _MAX_COUNT),
        model.get_tolerance(options.tol, sample),
        model.get_search_limits(sample, k),
        # A stream reports its own progress, by rows.
        as_flag("progress", options.progress) and not data.is_streamed,
    )


def solve_problem(
    model: Model, key: Any, problem: Problem[Any], settings: Settings
) -> Fit[Any]:
    """Return the best solution, in the coordinates of `problem`."""
    if (direct := model.solve_directly(problem)) is not None:
        solution, loss = direct[0], fetch_to_host(direct[1])
        run = Run(
            solution, loss, get_namespace().int32(1), create_empty_fault(), loss[None]
        )
        return create_fit(run, settings.max_iter)
    if problem.data.is_streamed and problem.start is None:
        sample = model.prepare_sample(problem)
        defaults = resolve_options(model, sample.data, problem.components.size, Options())
        best = find_best_fit(model, key, sample, defaults._replace(n_init=settings.n_init))
        problem = problem._replace(start=model.get_start(best.params, problem))
        settings = settings._replace(n_init=1, search_limits=None)
    return find_best_fit(model, key, problem, settings)


def _group_counts(ks: Sequence[int], max_padding: int) -> list[tuple[int, ...]]:
    """Group `ks`, largest first, each within `max_padding` of its group's largest."""
    groups: list[tuple[int, ...]] = []
    for k in sorted(ks, reverse=True):
        if groups and groups[-1][0] - k <= max_padding:
            groups[-1] += (k,)
        else:
            groups.append((k,))
    return groups


def _prepare(
    model: Model, key: Any, data: Dataset, components: Components, start: Any
) -> Problem[Any]:
    columns = model.compute_statistics(data)
    raise_if_invalid(columns.fault)
    problem = model.prepare(data, columns, components)
    if start is not None:
        is_finite = all_finite(fetch_to_host(start))
        fault = select_most_severe(
            problem.fault, create_fault_if(~is_finite, Cause.NON_FINITE_START)
        )
        problem = problem._replace(
            fault=fault, start=model.convert_start(key, start, problem)
        )
    raise_if_invalid(problem.fault)
    return problem


def _solve_and_finalize(
    model: Model, key: Any, problem: Problem[Any], data: Dataset, settings: Settings
) -> tuple[Fit[Any], Any]:
    result = solve_problem(model, key, problem, settings)
    return model.finalize(amend_fit(result, result.params, problem.fault), problem, data)


def _fit_concrete(
    model: Model,
    key: Any,
    data: Dataset,
    start: Any,
    ks: tuple[int, ...],
    settings: Settings,
) -> list[Fit[Any]]:
    size, sharding = ks[0], _get_result_sharding(data.sample, start, key)
    is_padded = len(ks) > 1
    if isinstance(data, Rows):
        raise_if_invalid(model.find_host_fault(data))
        has_few_restarts = settings.n_init <= _MAX_PADDED_N_INIT
        if sharding is None and has_few_restarts and model.can_pad_rows(data):
            data = pad_rows(data)
        pads_components = model.pads_components and start is None and can_reshape_draws(key)
        if pads_components and data.row_count is not None:
            max_size = data.d if model.limits_k_to_columns else _MAX_COUNT
            size, is_padded = min(get_component_capacity(size), max_size), True
        if not is_cpu():  # Transfer the rows once, rather than in every stage.
            data = dataclasses.replace(data, x=jax.device_put(data.x))
    components = [Components(size, np.int32(k) if is_padded else None) for k in ks]
    fits = []
    # A stage that reads none of the sharded arrays must still run on their devices.
    is_explicit = isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes
    mesh_context = jax.set_mesh(sharding.mesh) if is_explicit else contextlib.nullcontext()
    with mesh_context, with_full_precision(), np.errstate(all="ignore"):
        problem = _prepare(model, key, data, components[0], start)
        for k, k_components in zip(ks, components, strict=True):
            problem = problem._replace(components=k_components)
            result, _ = _solve_and_finalize(model, key, problem, data, settings)
            if k < size:
                params = model.truncate(fetch_to_host(result.params), k)
                result = dataclasses.replace(result, params=params)
            raise_if_invalid(result.fault)
            fits.append(jax.device_put(result, sharding))
    return fits


def _get_result_sharding(*inputs: Any) -> Any:
    """Return a replicated sharding on the devices to which `inputs` are committed."""
    arrays = (
        a for a in jax.tree.leaves(inputs) if isinstance(a, jax.Array) and a.committed
    )
    sharding = next((array.sharding for array in arrays), None)
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return sharding


@compiled_without_retracing
def _fit_traced(
    model: Model,
    key: PRNGKeyArray | None,
    rows: Rows,
    tol: Tolerance,
    start: Any,
    *,
    ks: tuple[int, ...],
    settings: Settings,
) -> list[Fit[Any]]:
    """Solve, then attach derivatives. Reverse mode would rerun a single retraced stage."""
    tol = tol._replace(is_differentiated=detect_differentiation(model, rows))
    inputs = lax.stop_gradient((model, key, rows, tol, start))
    solve = functools.partial(_solve_traced, ks=ks, settings=settings)
    # A user's own functions may close over tracers, which a deferred rule can't read.
    is_deferred = not any(map(is_traced, jax.make_jaxpr(solve)(*inputs).consts))
    return [
        attach_derivative(model, rows, *outputs, is_deferred=is_deferred)
        for outputs in lax.stop_gradient(solve(*inputs))
    ]


@compiled
def _solve_traced(
    model: Model,
    key: PRNGKeyArray | None,
    rows: Rows,
    tol: Tolerance,
    start: Any,
    *,
    ks: tuple[int, ...],
    settings: Settings,
) -> list[tuple[Fit[Any], Any]]:
    problem = _prepare(model, key, rows, Components(ks[0]), start)

    def fit_count(count: Any) -> tuple[Fit[Any], Any]:
        padded_problem = problem._replace(components=Components(ks[0], count))
        result, saved = _solve_and_finalize(
            model, key, padded_problem, rows, settings._replace(tol=tol)
        )
        return mask_invalid_fit(result), saved

    def truncate_fit(k: int, result: Fit[Any], saved: Any) -> tuple[Fit[Any], Any]:
        return dataclasses.replace(result, params=model.truncate(result.params, k)), saved

    if len(ks) == 1:
        return [truncate_fit(ks[0], *fit_count(None))]
    results = lax.map(fit_count, jnp.array(ks, jnp.int32))
    return [
        truncate_fit(k, *jax.tree.map(operator.itemgetter(index), results))
        for index, k in enumerate(ks)
    ]


@compiled
def attach_derivative(
    model: Model, rows: Rows, result: Fit[Any], saved: Any, *, is_deferred: bool
) -> Fit[Any]:
    """Give `result` its derivatives. If `is_deferred`, only differentiation traces them."""
    inputs = model, saved, rows.at_full_precision(), get_solve_budget(result)
    if is_deferred:
        return attach_implicit_jvp(result, _differentiate_solution, *inputs)
    params, loss = _differentiate_solution(result.params, *inputs)
    return dataclasses.replace(result, params=params, loss=loss)


def _differentiate_solution(params: Any, model: Model, *inputs: Any) -> Any:
    return model.differentiate_solution(params, *inputs)
