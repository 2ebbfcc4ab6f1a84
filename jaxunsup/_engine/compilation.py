"""Compiling the library's stages, and releasing them before they exhaust memory maps."""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxunsup._engine.backend import is_cpu
from jaxunsup._engine.meshes import call_in_mesh
from jaxunsup._engine.retracing import call_for_lowering_platform
from jaxunsup._engine.tracing import (
    is_retraceable,
    is_tracing,
    mark_retraceable,
    with_full_precision,
)

# XLA's CPU backend creates a memory map for each kernel, and aborts at Linux's limit of
# 65,530. A kernel covers several equations, so this many use about a third of that limit.
MAX_CACHED_EQUATIONS = 150_000
_PROGRAM_OVERHEAD = 30  # in equations; even an empty program holds memory
_LEVEL_OPTION = "xla_backend_optimization_level"
# With arrays up to this size, NumPy takes about as long as dispatching a compiled program.
# Not compiling those stages makes the first call of a small PCA 3 times faster.
_MAX_HOST_SIZE = 2**14
# For larger matrices NumPy's BLAS starts threads, which then spin and slow XLA's.
_MAX_HOST_MATRIX_SIZE = 32 * 32


class _CallState(threading.local):
    is_nested = False  # whether one of our functions is being traced
    was_traced = False  # whether the outermost call missed its cache


class _ProgramCache:
    """Every jitted function of the library, and the size of the programs that they hold."""

    def __init__(self) -> None:
        self.functions: list[Any] = []
        self.equation_count = 0

    def clear(self) -> None:
        """Release the library's programs. The application's stay compiled."""
        for function in self.functions:
            function.clear_cache()
        self.equation_count = 0


program_cache = _ProgramCache()
_call_state = _CallState()


def compiled[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Apply `jax.jit` at full matmul precision. Keyword-only parameters are static.

    Under a transformation, it is traced again if it is lowered for another platform.
    """
    static_names = _get_static_names(function)
    stage = _jit(function, is_stage=True)

    @functools.wraps(function)
    def select_platform(*args: Any, **kwargs: Any) -> T:
        static = {name: kwargs.pop(name) for name in static_names if name in kwargs}
        return call_for_lowering_platform(
            lambda args, kwargs: stage(*args, **kwargs, **static), args, kwargs
        )

    # Under `vmap` or `grad` alone, this `jit` defers the selection to the arrays' device.
    retraceable_stage = _jit(select_platform, is_stage=True)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_retraceable() or not is_tracing() or jax.config.jax_disable_jit:
            return stage(*args, **kwargs)
        return retraceable_stage(*args, **kwargs)

    return call


def compiled_without_retracing[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """As `compiled`, for a function that itself chooses nothing by platform.

    A derivative rule needs it: retracing would make its primals depend on its tangents.
    """
    return _jit(function, is_stage=False)


def _jit[**P, T](function: Callable[P, T], is_stage: bool) -> Callable[P, T]:
    @functools.wraps(function)
    def trace(*args: Any, **kwargs: Any) -> T:
        was_nested, _call_state.is_nested = _call_state.is_nested, True
        try:
            with with_full_precision(), mark_retraceable(is_stage):
                return call_in_mesh(functools.partial(function, **kwargs), *args)
        finally:
            _call_state.is_nested, _call_state.was_traced = was_nested, True

    static_names = _get_static_names(function)

    @functools.cache
    def get_jitted(level: int | None) -> Any:
        options = None if level is None else {_LEVEL_OPTION: level}
        jitted = jax.jit(trace, static_argnames=static_names, compiler_options=options)
        program_cache.functions.append(jitted)
        return jitted

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        jitted = get_jitted(_get_optimization_level())
        if _call_state.is_nested:
            return jitted(*args, **kwargs)
        if program_cache.equation_count > MAX_CACHED_EQUATIONS:
            program_cache.clear()
        _call_state.was_traced = False
        result = jitted(*args, **kwargs)
        if _call_state.was_traced and not jax.config.jax_disable_jit:
            jaxpr = jitted.trace(*args, **kwargs).jaxpr.jaxpr
            program_cache.equation_count += _PROGRAM_OVERHEAD + _count_equations(jaxpr)
        return result

    return call


def _get_static_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]


def _get_optimization_level() -> int | None:
    """Return LLVM's optimization level, or `None` to keep XLA's own setting.

    On a CPU, level 1 compiles faster than the default and runs as fast. `XLA_FLAGS`
    overrides it, and only the outermost `jit` takes compiler options.
    """
    is_set = _LEVEL_OPTION in os.environ.get("XLA_FLAGS", "")
    return None if is_set or is_tracing() or not is_cpu() else 1


def compiled_if_large[**P, T](
    function: Callable[P, T], max_host_size: int = _MAX_HOST_SIZE
) -> Callable[P, T]:
    """As `compiled`, but run `function` in NumPy if its arrays are concrete and small.

    `function` must take its array operations from `get_namespace`.
    """
    on_device = compiled(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten(args)
        if is_tracing() or any(leaf.size > max_host_size for leaf in leaves):
            return on_device(*args, **kwargs)
        with np.errstate(all="ignore"):
            return function(
                *jax.tree.unflatten(structure, map(np.asarray, leaves)), **kwargs
            )

    return call


def compiled_if_large_matrix[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """As `compiled_if_large`, for a function that multiplies or decomposes matrices."""
    return compiled_if_large(function, _MAX_HOST_MATRIX_SIZE)


def _count_equations(jaxpr: Jaxpr) -> int:
    return sum(
        1 + sum(map(_count_equations, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
