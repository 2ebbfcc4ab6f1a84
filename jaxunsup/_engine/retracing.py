"""Tracing a stage again if it is lowered for another platform than the assumed one.

A stage's algorithms and block sizes are chosen in Python while it is traced, but its
platform is known only at lowering. `lax.platform_dependent` selects between the traced
program and a placeholder, which is traced only if it is lowered. The placeholder has its
own transformation rules, so JAX transforms the traced program as it would any other.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive, mapped_aval, unmapped_aval
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import ManualAxisType

from jaxunsup._engine.backend import (
    LOWERING_PLATFORMS,
    Target,
    get_platform,
    register_lowering,
    use_platform,
)
from jaxunsup._engine.tracing import capture_settings, flatten_with_key_data, is_traced

_is_exported = jax.make_user_context(False)


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    """A function from arrays to a list of arrays, and the types of its results."""

    function: Callable[..., Sequence[Any]]
    result_types: Sequence[Any]
    use_settings: Callable[[], Any]  # restores the context in which the stage was traced

    def replace(self, function: Callable[..., Any], result_types: Any) -> "_Program":
        return _Program(function, result_types, self.use_settings)

    def trace(self, types: Sequence[Any]) -> Any:
        """Return the jaxpr for the assumed platform. JAX has cached the stage's own."""
        with self.use_settings():
            return jax.make_jaxpr(self.function)(*map(_get_invariant_type, types))


def call_for_lowering_platform[T](function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)`, as traced for the platform for which it will be lowered.

    `function` must be jitted, and its result types must not depend on the platform.
    """
    leaves, restore_args = flatten_with_key_data(args)
    types = jax.tree.map(lambda leaf: _get_invariant_type(jax.typeof(leaf)), args)
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*types)

    def call_flat(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(function(*restore_args(leaves)))

    def call_on(platform: str, *leaves: Any) -> list[Any]:
        with use_platform(platform):
            return call_flat(*leaves)

    assumed_platform = get_platform()
    platforms = [assumed_platform]
    program = _Program(call_flat, jaxpr.out_avals, capture_settings())
    default: Callable[..., Any] = functools.partial(_placeholder_p.bind, program=program)
    # A user's function may close over a tracer or have effects, and so can't be deferred.
    if jaxpr.effects or any(map(is_traced, jaxpr.consts)):
        platforms, default = list(LOWERING_PLATFORMS.values()), call_flat
    elif varying_axes := _get_varying_axes(*map(jax.typeof, leaves)):
        # In a `shard_map`, a loop's initial carry would have to vary as its inputs do.
        # The placeholder alone runs the stage on types that do not vary.
        platforms = []
        leaves = [
            lax.pcast(
                leaf,
                tuple(varying_axes - _get_varying_axes(jax.typeof(leaf))),
                to="varying",
            )
            for leaf in leaves
        ]
    calls = {platform: functools.partial(call_on, platform) for platform in platforms}
    branches = {
        name: calls[platform]
        for name, platform in LOWERING_PLATFORMS.items()
        if platform in calls
    }
    results = lax.platform_dependent(*leaves, default=default, **branches)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def call_at_lowering[T](function: Callable[..., T], *arrays: Any) -> T:
    """Return `function(is_exported, *arrays)`, as traced at lowering. It must be cheap."""
    jaxpr, shapes = jax.make_jaxpr(function, 0, return_shape=True)(False, *arrays)

    def call_flat(*arrays: Any) -> list[Any]:
        return jax.tree.leaves(function(_is_exported.value, *arrays))

    program = _Program(call_flat, jaxpr.out_avals, capture_settings())
    results = _placeholder_p.bind(*arrays, program=program)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _lower(target: Target, context: Any, *args: Any, program: _Program) -> Any:
    def call_without_dead_code(*args: Any) -> Any:
        traced = jax.make_jaxpr(program.function)(*args)
        is_used = [True] * len(traced.out_avals)
        jaxpr = partial_eval.dce_jaxpr(traced.jaxpr, is_used, instantiate=True)[0]
        return jax.core.eval_jaxpr(jaxpr, traced.consts, *args)

    is_exported = context.module_context.lowering_parameters.for_export
    with program.use_settings(), use_platform(target.platform), _is_exported(is_exported):
        types = [*map(_get_invariant_type, context.avals_in)]
        return mlir.lower_fun(call_without_dead_code)(
            context.replace(avals_in=types), *args
        )


def _compute_jvp(primals: Any, tangents: Any, *, program: _Program) -> tuple[Any, Any]:
    """Recompute the primals for the tangents, since residuals differ between platforms."""
    is_perturbed = [type(tangent) is not ad.Zero for tangent in tangents]
    has_tangent = ad.jvp_jaxpr(
        program.trace([*map(jax.typeof, primals)]), is_perturbed, False
    )[1]
    count = len(primals)

    def compute_tangents(*args: Any) -> list[Any]:
        def call(*perturbed: Any) -> list[Any]:
            results = program.function(*_merge(is_perturbed, perturbed, args[:count]))
            return list(itertools.compress(results, has_tangent))

        perturbed = tuple(itertools.compress(args, is_perturbed))
        return jax.jvp(call, perturbed, args[count:])[1]

    types = [each.to_tangent_aval() for each in program.result_types]
    nonzero_tangents = _placeholder_p.bind(
        *primals,
        *itertools.compress(tangents, is_perturbed),
        program=program.replace(
            compute_tangents, list(itertools.compress(types, has_tangent))
        ),
    )
    results = _placeholder_p.bind(*primals, program=program)
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, _merge(has_tangent, nonzero_tangents, zeros)


def _transpose(cotangents: Any, *args: Any, program: _Program) -> list[Any]:
    is_linear = [ad.is_undefined_primal(arg) for arg in args]
    is_constant = [not each for each in is_linear]
    linear_types = [
        _get_invariant_type(arg.aval) for arg in itertools.compress(args, is_linear)
    ]
    count = sum(is_constant)

    def compute_cotangents(*values: Any) -> Sequence[Any]:
        constants = _merge(is_constant, values[:count], is_constant)

        def call(*linear: Any) -> list[Any]:
            return list(program.function(*_merge(is_linear, linear, constants)))

        return jax.linear_transpose(call, *linear_types)(list(values[count:]))

    results = _placeholder_p.bind(
        *itertools.compress(args, is_constant),
        *map(ad.instantiate_zeros, cotangents),
        program=program.replace(compute_cotangents, linear_types),
    )
    return _merge(is_linear, results, [None] * len(args))


def _batch(axis: Any, args: Any, in_axes: Any, *, program: _Program) -> tuple[Any, Any]:
    count = len(program.result_types)
    if all(each is None for each in in_axes):
        return _placeholder_p.bind(*args, program=program), [None] * count
    unbatched = [
        mapped_aval(axis.size, each, jax.typeof(arg))
        for arg, each in zip(args, in_axes, strict=True)
    ]
    is_batched = batching.batch_jaxpr_axes(
        program.trace(unbatched), axis, tuple(in_axes), (batching.zero_if_mapped,) * count
    )[1]

    def call_batched(*args: Any) -> list[Any]:
        function = jax.vmap(program.function, tuple(in_axes), spmd_axis_name=axis.spmd_name)
        results = function(*args)
        return [
            result if batched else result[0]
            for result, batched in zip(results, is_batched, strict=True)
        ]

    out_axes = [0 if batched else None for batched in is_batched]
    types = [
        unmapped_aval(axis.size, out_axis, each, axis.explicit_mesh_axis)
        for out_axis, each in zip(out_axes, program.result_types, strict=True)
    ]
    batched_program = program.replace(call_batched, types)
    return _placeholder_p.bind(*args, program=batched_program), out_axes


def _get_result_types(*types: Any, program: _Program) -> list[Any]:
    axis_type = ManualAxisType(varying=_get_varying_axes(*types))
    return [each.update(manual_axis_type=axis_type) for each in program.result_types]


def _get_varying_axes(*types: Any) -> frozenset[str]:
    """Return the axes of an enclosing `shard_map` over which any of `types` varies."""
    return frozenset(axis for each in types for axis in each.manual_axis_type.varying)


def _get_invariant_type(array_type: Any) -> Any:
    return array_type.update(manual_axis_type=ManualAxisType())


def _merge(mask: Sequence[bool], values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Return `others`, with `values` in order at the indices where `mask` is true."""
    remaining = iter(values)
    return [next(remaining) if m else other for m, other in zip(mask, others, strict=True)]


_placeholder_p = Primitive("trace_at_lowering")
_placeholder_p.multiple_results = True
_placeholder_p.def_impl(lambda *args, program: program.function(*args))
_placeholder_p.def_abstract_eval(_get_result_types)
register_lowering(_placeholder_p, _lower)
ad.primitive_jvps[_placeholder_p] = _compute_jvp
ad.primitive_transposes[_placeholder_p] = _transpose
batching.fancy_primitive_batchers[_placeholder_p] = _batch
