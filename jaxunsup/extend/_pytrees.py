"""The convergence test and the implicit derivative for params of any pytree structure."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxunsup._engine.autodiff.implicit import attach_root_derivative
from jaxunsup._engine.data.arguments import Tolerance
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.faults import create_empty_fault
from jaxunsup._engine.linalg.dense import get_rounding_bound
from jaxunsup._engine.solvers.em import (
    EMAlgorithm,
    Step,
    flatten_params,
    subtract_rounding,
    unflatten_params,
)

_MIN_UNIT_FRACTION = 1e-3  # of a leaf's range, so that a constant row or column has a unit
_IGNORED_ROUNDINGS = 8  # A change within this many rounding errors of an entry counts as 0.
# An entry near 0 has the rounding error of sums as large as its leaf, so the fallback
# tolerance grows by this many rounding errors of the leaf's largest entry.
_LEAF_ROUNDINGS = 32
# That growth is at most this many of the entry's own rounding errors plus this fraction of
# its unit, so that a large entry does not loosen the test of a small one.
_MAX_ENTRY_ROUNDINGS, _MAX_JITTER_FRACTION = 2048, 1e-3


class PytreeEM(EMAlgorithm):
    """A fixed-point iteration on params of any structure."""

    default_tolerances = Tolerance(2e-6, 1e-4), Tolerance(1e-7, 1e-6)  # as for mixtures

    def differentiate_solution(
        self, params: Any, saved: None, rows: Rows, budget: Array
    ) -> tuple[Any, Array]:
        def compute_residual(params: Any) -> Any:
            next_params = self.apply_step(params, rows, None).next_params
            return jax.tree.map(
                lambda old, new: old - new if is_float(old) else old, params, next_params
            )

        params = differentiate_root(compute_residual, params, budget)
        return params, self.apply_step(params, rows, None).loss


def measure_step[P](params: P, loss: Float[Array, ""], next_params: P) -> Step[P]:
    """Return the `Step` to `next_params`, with its shift divided by `_compute_units`."""
    before, after = _ravel_floats(params)[0], _ravel_floats(next_params)[0]
    units = _compute_units(params)
    change = after - before
    shift = subtract_rounding(change, _IGNORED_ROUNDINGS * get_rounding_bound(before))
    shift = shift / units
    leaf_magnitudes = jax.tree.map(
        lambda leaf: jnp.full_like(leaf, jnp.abs(leaf).max(initial=0)), params
    )
    jitter = jnp.minimum(
        _LEAF_ROUNDINGS * get_rounding_bound(_ravel_floats(leaf_magnitudes)[0]),
        _MAX_ENTRY_ROUNDINGS * get_rounding_bound(before) + _MAX_JITTER_FRACTION * units,
    )
    # Any change in a non-float leaf, such as a counter or a label, is a shift of 1.
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(next_params), strict=True)
    has_changed = [jnp.any(old != new)[None] for old, new in pairs if not is_float(old)]
    shift = jnp.concatenate([shift, *has_changed], dtype=shift.dtype)
    jitter = jnp.pad(jitter / units, (0, len(has_changed)))
    information = jnp.ones_like(shift)
    return Step(loss, next_params, shift, information, create_empty_fault(), jitter)


def differentiate_root[P](residual: Callable[[P], P], solution: P, budget: Any) -> P:
    """Return `solution`, with the derivatives that keep `residual(solution)` constant.

    `budget` is the maximum number of Jacobian-vector products in the linear solve.
    """
    solution = lax.stop_gradient(solution)
    origin, unravel = _ravel_floats(solution)
    units = _compute_units(solution)

    def compute_residual(offset: Array) -> Array:
        return _ravel_floats(residual(unravel(origin + offset * units)))[0] / units

    offset = attach_root_derivative(compute_residual, jnp.zeros_like(origin), budget)
    return unravel(origin + offset * units)


def _compute_units(params: Any) -> Float[Array, " m"]:
    """Return a positive scale for each float in `params`.

    It is the smallest range along any axis of the entry's leaf. A range does not depend on
    the origin, and a column in small units is not measured by one in large units. A leaf
    whose entries are all equal uses their magnitude, or 1 if that is 0.
    """

    def compute_leaf_units(leaf: Array) -> Array:
        magnitude = jnp.abs(leaf).max(initial=0)
        extent = jnp.ptp(leaf) if leaf.size > 1 else magnitude
        extent = jnp.where(extent > 0, extent, jnp.where(magnitude > 0, magnitude, 1))
        axes = (axis for axis, length in enumerate(leaf.shape) if length > 1)
        ranges = (jnp.ptp(leaf, axis, keepdims=True) for axis in axes)
        min_range = functools.reduce(jnp.minimum, ranges, jnp.full_like(leaf, extent))
        return jnp.maximum(min_range, _MIN_UNIT_FRACTION * extent)

    float_leaves = filter(is_float, jax.tree.leaves(params))
    return ravel_pytree([compute_leaf_units(leaf) for leaf in float_leaves])[0]


def _ravel_floats[P](tree: P) -> tuple[Float[Array, " m"], Callable[[Array], P]]:
    """Return the floats of `tree` as a vector, and a function that rebuilds the pytree."""
    flat, layout = flatten_params(jax.tree.map(jnp.asarray, tree))

    def unravel(floats: Array) -> P:
        return unflatten_params(flat._replace(floats=floats), layout)

    return flat.floats, unravel


def is_float(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def cast_floats[P](tree: P, dtype: np.dtype) -> P:
    """Return `tree` with every leaf as an array, and the float leaves in `dtype`."""
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf, dtype if is_float(leaf) else jnp.result_type(leaf)),
        tree,
    )


def check_same_structure(function_name: str, actual: Any, expected: Any) -> None:
    """Raise `ValueError` unless `actual` has the structure and shapes of `expected`."""
    actual_shapes = jax.tree.map(jnp.shape, actual)
    expected_shapes = jax.tree.map(jnp.shape, expected)
    has_same_structure = operator.eq(*map(jax.tree.structure, (actual, expected)))
    has_same_shapes = jax.tree.flatten(actual_shapes) == jax.tree.flatten(expected_shapes)
    if not (has_same_structure and has_same_shapes):
        raise ValueError(
            f"{function_name} must return params of the structure and shapes that it is "
            f"given, {expected_shapes}, not {actual_shapes}."
        )
