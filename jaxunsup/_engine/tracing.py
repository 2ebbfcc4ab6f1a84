"""Helpers for code that runs both on concrete arrays and under JAX transformations."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import find_top_trace
from jaxtyping import Array, ArrayLike, Bool

from jaxunsup._engine.backend import get_platform, use_platform
from jaxunsup._engine.meshes import use_explicit_mesh

_DEFAULT_CHECKS: tuple[tuple[Any, Any], ...] = (
    (jax.numpy_dtype_promotion, "standard"),
    (jax.debug_key_reuse, False),
    (jax.debug_nans, False),
    (jax.debug_infs, False),
    (jax.transfer_guard_host_to_device, "allow"),
    (jax.transfer_guard_device_to_device, "allow"),
    (jax.transfer_guard_device_to_host, "allow"),
)

with jax.core.eval_context():
    _EVALUATION_TRACE = find_top_trace(())


class _StageState(threading.local):
    is_retraceable = False  # whether the current code is traced again for each platform


_stage_state = _StageState()


def is_retraceable() -> bool:
    """Return whether an enclosing stage is traced again for each lowering platform."""
    return _stage_state.is_retraceable


@contextmanager
def mark_retraceable(value: bool) -> Iterator[None]:
    """Return a context in which `is_retraceable` returns `value`."""
    previous, _stage_state.is_retraceable = _stage_state.is_retraceable, value
    try:
        yield
    finally:
        _stage_state.is_retraceable = previous


def is_tracing() -> bool:
    """Return whether a transformation such as `jit`, `vmap` or `grad` is active."""
    return find_top_trace(()) is not _EVALUATION_TRACE


def is_traced(value: Any) -> bool:
    """Return whether `value` is a tracer."""
    return isinstance(value, jax.core.Tracer)


def get_namespace(*arrays: Any) -> Any:
    """Return NumPy if all `arrays` are concrete host values, and otherwise `jax.numpy`.

    On concrete values every `jax.numpy` operation compiles a program; NumPy does not.
    """
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, Array):
            return jnp
    return jnp if is_tracing() else np


def fetch_to_host[T](tree: T) -> T:
    """Convert the leaves of `tree` to NumPy arrays. Under a transformation, do nothing."""
    if isinstance(tree, np.ndarray) or is_tracing():
        return tree
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(np.asarray, leaves))


def stop_gradient[T](tree: T) -> T:
    """Apply `lax.stop_gradient` under a transformation, and otherwise return `tree`."""
    return lax.stop_gradient(tree) if is_tracing() else tree


def static_field(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of a `pytree_dataclass` that is part of the compilation key."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static_field,))
def pytree_dataclass[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that can be an argument of a jitted function."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def with_full_precision() -> AbstractContextManager[Any]:
    """Return a context in which GPUs and TPUs multiply matrices in full precision."""
    return jax.default_matmul_precision("highest")


def use_default_checks() -> AbstractContextManager[Any]:
    """Return a context without JAX's optional checks, which are for the user's own code.

    The library mixes dtypes, uses inf as a sentinel, passes one key to several stages, and
    reads statuses and small arrays on the host.
    """
    stack = ExitStack()
    for option, default in _DEFAULT_CHECKS:
        if option.value not in (None, default):
            stack.enter_context(option(default))
    return stack


def capture_settings() -> Callable[[], AbstractContextManager[Any]]:
    """Return a function that restores the current settings, for code that JAX calls later.

    Derivative, batching and lowering rules run outside the contexts of a stage's trace.
    """
    platform, has_x64 = get_platform(), jax.config.jax_enable_x64

    @contextmanager
    def use_settings() -> Iterator[None]:
        with (
            use_default_checks(),
            with_full_precision(),
            use_platform(platform),
            jax.enable_x64(has_x64),
            mark_retraceable(True),
        ):
            yield

    return use_settings


def flatten_with_key_data[T](tree: T) -> tuple[list[Any], Callable[[Sequence[Any]], T]]:
    """Return the leaves of `tree` with random keys as raw data, and the inverse function.

    `jax.debug_key_reuse` assumes that a primitive unknown to it consumes every key.
    """
    leaves, structure = jax.tree.flatten(tree)
    generators = {
        index: jax.random.key_impl(leaf)
        for index, leaf in enumerate(leaves)
        if jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
    }

    def restore_tree(raw_leaves: Sequence[Any]) -> T:
        restored = list(raw_leaves)
        for index, generator in generators.items():
            restored[index] = jax.random.wrap_key_data(restored[index], impl=generator)
        return jax.tree.unflatten(structure, restored)

    for index in generators:
        leaves[index] = jax.random.key_data(leaves[index])
    return leaves, restore_tree


def sort_last_axis(values: Any) -> Any:
    """Sort in the namespace of `values`. Equal entries may come in any order."""
    is_host = get_namespace(values) is np
    return np.sort(values) if is_host else lax.sort(values, is_stable=False)


def attach_derivative_of[T](
    surrogate: Callable[..., T], function: Callable[..., T], *args: Any
) -> T:
    """Return `function(*args)`, with the derivatives of `surrogate(*args)`.

    `surrogate` is traced only under differentiation. Neither may close over a tracer.
    """
    use_settings = capture_settings()

    @jax.custom_jvp
    def call(*args: Any) -> T:
        return function(*args)

    def jvp_rule(args: Any, tangents: Any) -> tuple[T, T]:
        leaves, structure = jax.tree.flatten(args)
        nonzero_tangents = {
            index: tangent
            for index, tangent in enumerate(jax.tree.leaves(tangents))
            if not isinstance(tangent, SymbolicZero)
        }

        # Deferred to the backward pass, so that the forward one stores nothing.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def compute_jvp(leaves: list[Array], nonzero_tangents: dict[int, Array]) -> T:
            def call_surrogate(perturbed: dict[int, Array]) -> T:
                merged = [perturbed.get(index, leaf) for index, leaf in enumerate(leaves)]
                return surrogate(*jax.tree.unflatten(structure, merged))

            primals = {index: leaves[index] for index in nonzero_tangents}
            return jax.jvp(call_surrogate, (primals,), (nonzero_tangents,))[1]

        with use_settings(), use_explicit_mesh(args):
            return call(*args), compute_jvp(leaves, nonzero_tangents)

    call.defjvp(jvp_rule, symbolic_zeros=True)
    return call(*args)


def all_finite(tree: Any) -> Bool[Array, ""]:
    """Return whether no leaf of `tree` holds NaN or inf."""
    leaves = jax.tree.leaves(tree)
    xp = get_namespace(*leaves)
    return functools.reduce(xp.logical_and, (xp.isfinite(leaf).all() for leaf in leaves))


def select[T](condition: Bool[ArrayLike, ""], if_true: T, if_false: T) -> T:
    """Apply `jnp.where` to two pytrees of the same structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def zeros_like_result[T](function: Callable[..., T], *args: Any) -> T:
    """Return zeros shaped like `function(*args)`. A jitted `function` is traced once."""

    def create_zeros(aval: Any) -> Array:
        sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
        return jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)

    # `jax.eval_shape` drops a sharding unless every axis of its mesh is Explicit.
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    return jax.tree.unflatten(
        jax.tree.structure(shapes), map(create_zeros, traced.out_avals)
    )
