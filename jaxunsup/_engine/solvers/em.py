"""Expectation-maximization, and its safeguarded acceleration.

In the metric of the complete-data information, an EM step is minus the gradient, so
L-BFGS can extrapolate from the steps alone (Jamshidian and Jennrich, 1997,
"Acceleration of the EM algorithm by using quasi-Newton methods"). An extrapolated step
that fails to lower the loss is shortened once, and then replaced by a plain step.

Every iteration costs exactly one pass, so restarts share a `vmap` with no branching.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import Tolerance
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.stream import Dataset, compiled_unless_streamed, sum_chunks
from jaxunsup._engine.faults import Fault, create_empty_fault
from jaxunsup._engine.solvers.lbfgs import SecantMemory
from jaxunsup._engine.solvers.loop import Report, Solver, get_rounding_error
from jaxunsup._engine.solvers.model import Model, Move, Problem
from jaxunsup._engine.tracing import (
    all_finite,
    pytree_dataclass,
    select,
    static_field,
    zeros_like_result,
)

_PLAIN, _EXTRAPOLATED, _SHORTENED = np.arange(3, dtype=np.int32)
_DEFAULT_MAX_ITER = 2000  # EM converges linearly, and slowly where the likelihood is flat.
_MAX_GROWTH = 4.0  # the maximum length of an extrapolated step, relative to the last step
# Above this shift only plain steps are taken, so that a run stays in EM's basin.
_MAX_EXTRAPOLATION_SHIFT = 0.3
# A derivative needs the optimum within this many default tolerances.
_MAX_OPTIMUM_DISTANCE = 50
_SLOW_SHIFT = 0.02  # Below this shift, the loss seldom falls much further.
_WOLFE_FACTOR = 0.9  # the usual constant of the strong Wolfe curvature condition
# The pairs that L-BFGS stores. Large models keep fewer, so that each buffer has at most
# `_MAX_BUFFER_SIZE` elements.
_MIN_MEMORY, _MAX_MEMORY, _MAX_BUFFER_SIZE = 2, 10, 2**21


class Step[P](NamedTuple):
    """One iteration of EM from some parameters."""

    loss: Float[Array, ""]  # before the step
    next_params: P
    shift: Float[Array, " m"]  # from the parameters to `next_params`, dimensionless
    information: Float[Array, " m"]  # approximate, for each entry of `shift`
    fault: Fault
    jitter: Float[Array, " m"] | None = None  # of `shift`, added to the fallback tolerance
    penalty: Float[Array, ""] | None = None  # as for `Fit`


class EMAlgorithm(Model):
    """A model whose iteration sums statistics over the rows, and updates from them."""

    has_penalty: ClassVar[bool] = False  # whether `update_params` sets `Step.penalty`

    def get_default_max_iter(self) -> int:
        return _DEFAULT_MAX_ITER

    def is_accelerated(self) -> bool:
        return True

    def sum_statistics(self, params: Any, rows: Rows, context: Any) -> Any:
        """Run the E-step: return the weighted sums of the loss and of the statistics."""
        raise NotImplementedError

    def update_params(
        self, params: Any, sums: Any, total_weight: Array, context: Any
    ) -> Step[Any]:
        """Run the M-step on the result of `sum_statistics`."""
        raise NotImplementedError

    def apply_step(self, params: Any, data: Dataset, context: Any) -> Step[Any]:
        sums = sum_chunks(_sum_statistics, (self, params, context), data)
        return _update_params(self, params, sums, data.sum_weights(), context)

    def get_context(self, problem: Problem[Any]) -> Any:
        """Return the `context` that the other methods are given."""
        return problem.context

    def make_feasible(self, start: Any, context: Any) -> tuple[Any, Any]:
        """Return valid parameters near `start`, and the `reference` for `encode`."""
        return start, None

    def encode(self, params: Any, reference: Any) -> Any:
        """Return `params` in coordinates in which every point is valid."""
        raise NotImplementedError

    def decode(self, coordinates: Any, reference: Any, context: Any) -> Any:
        """Invert `encode`."""
        raise NotImplementedError

    def create_solver(
        self, problem: Problem[Any], tol: Tolerance, move: Move | None
    ) -> Solver:
        threshold = None if move is None else move.loss_threshold
        return _EMSolver(self, problem.data, self.get_context(problem), tol, threshold)


class _Extrapolation(NamedTuple):
    """Vectors hold each direction twice: in the metric, then in encoded coordinates."""

    kind: Int[Array, ""]  # of the step to the point that is evaluated next
    step: Float[Array, " v"]
    gradient: Float[Array, " v"]  # at the best point
    coordinates: Float[Array, " c"]  # of the best point
    memory: SecantMemory
    inverse_curvature: Float[Array, ""]  # the largest along any step; large if EM is slow


class _FlatParams(NamedTuple):
    """Parameters with their floats in one vector, which one kernel can select."""

    floats: Float[Array, " p"]
    others: list[Array | None]  # the other leaves, with None in place of each float


def flatten_params(params: Any) -> tuple[_FlatParams, tuple[Any, Any]]:
    """Return the flattened `params`, and the hashable `layout` for `unflatten_params`."""
    leaves, structure = jax.tree.flatten(params)
    others = [None if jnp.issubdtype(a.dtype, jnp.floating) else a for a in leaves]
    floats, unravel = ravel_pytree(
        [a for a, b in zip(leaves, others, strict=True) if b is None]
    )
    return _FlatParams(floats, others), (structure, unravel)


def unflatten_params(flat: _FlatParams, layout: tuple[Any, Any]) -> Any:
    floats = iter(layout[1](flat.floats))
    return jax.tree.unflatten(
        layout[0], [next(floats) if a is None else a for a in flat.others]
    )


@pytree_dataclass
class _State:
    point: _FlatParams  # to be evaluated next
    best: _FlatParams
    best_next: _FlatParams  # the plain step from `best`
    # At `best`: the loss, the largest shift, its excess over the fallback tolerance, and
    # the penalty if the model has one.
    summary: Float[Array, " 3"] | Float[Array, " 4"]
    fault: Fault
    reference: Any
    extrapolation: _Extrapolation | None
    layout: tuple[Any, Any] = static_field()


@pytree_dataclass
class _EMSolver:
    """Iterates until no entry of the shift exceeds `tol`.

    A run that slows down with loss plus penalty above `loss_threshold` is abandoned, as if
    it had diverged.
    """

    model: EMAlgorithm
    data: Dataset
    context: Any
    tol: Tolerance
    loss_threshold: Float[Array, ""] | None

    def initialize(self, start: Any) -> _State:
        start, reference = self.model.make_feasible(start, self.context)
        (point, layout), dtype = flatten_params(start), self.data.dtype
        extrapolation = None
        if self.model.is_accelerated():
            params, sample = unflatten_params(point, layout), self.data.sample
            step = zeros_like_result(_apply_step, self.model, params, sample, self.context)
            coordinates = ravel_pytree(self.model.encode(start, reference))[0]
            zero = jnp.zeros(len(step.shift) + len(coordinates), dtype)
            size = min(_MAX_MEMORY, max(_MIN_MEMORY, _MAX_BUFFER_SIZE // len(zero)))
            memory = SecantMemory.create(size, zero)
            kind, origin = jnp.int32(_PLAIN), jnp.zeros_like(coordinates)
            extrapolation = _Extrapolation(kind, zero, zero, origin, memory, zero[0])
        summary = jnp.array([jnp.inf] + [0] * (2 + self.model.has_penalty), dtype)
        fault = create_empty_fault()
        return _State(point, point, point, summary, fault, reference, extrapolation, layout)

    def advance(self, state: _State) -> tuple[_State, Report]:
        params = unflatten_params(state.point, state.layout)
        step = _apply_step(self.model, params, self.data, self.context)
        return _advance(dataclasses.replace(self, data=None), state, step)  # type: ignore[arg-type]

    def extract(self, state: _State) -> tuple[Any, ...]:
        return unflatten_params(state.best, state.layout), state.fault, *state.summary[3:]


def subtract_rounding(change: Array, rounding: Array) -> Array:
    """Shrink `change` toward 0 by `rounding`, so that any `tol` can be met."""
    return change - jnp.clip(change, -rounding, rounding)


@compiled
def _sum_statistics(arguments: tuple[EMAlgorithm, Any, Any], rows: Rows) -> Any:
    model, params, context = arguments
    return model.sum_statistics(params, rows, context)


@compiled
def _update_params(model: EMAlgorithm, *arguments: Any) -> Step[Any]:
    return model.update_params(*arguments)


@compiled_unless_streamed
def _apply_step(model: EMAlgorithm, params: Any, data: Dataset, context: Any) -> Step[Any]:
    return model.apply_step(params, data, context)


@compiled
def _advance(solver: _EMSolver, state: _State, step: Step[Any]) -> tuple[_State, Report]:
    """Accept or reject the point that `step` evaluated, and choose the next."""
    model, tol, previous = solver.model, solver.tol, state.extrapolation
    m, best_loss = len(step.shift), state.summary[0]

    def encode(params: Any) -> tuple[Array, Callable[[Array], Any]]:
        return ravel_pytree(model.encode(params, state.reference))

    def inner(a: Array, b: Array) -> Array:
        return (a[:m] * b[:m]).sum()

    if previous is None:
        is_accepted = all_finite((step.loss, step.shift))
        diverged = ~is_accepted
    else:
        coordinates, unravel = encode(unflatten_params(state.point, state.layout))
        natural_shift = step.shift * jnp.sqrt(step.information)
        gradient = -jnp.concatenate(
            [natural_shift, encode(step.next_params)[0] - coordinates]
        )
        gain, rounding = best_loss - step.loss, get_rounding_error(best_loss)
        # If the gain is within rounding error, the directional derivative decides.
        wolfe_excess = inner(gradient + _WOLFE_FACTOR * previous.gradient, previous.step)
        has_overshot = wolfe_excess > 0
        is_finite = all_finite((step.loss, gradient))
        is_lower = (gain > rounding) | ((gain >= -rounding) & ~has_overshot)
        is_accepted = is_finite & (is_lower | (previous.kind == _PLAIN))
        diverged = (previous.kind == _PLAIN) & ~is_finite

    max_shift = jnp.abs(step.shift).max()
    excess = max_shift if step.jitter is None else (jnp.abs(step.shift) - step.jitter).max()
    penalty: list[Any] = [step.penalty] if model.has_penalty else []
    summary = jnp.stack([step.loss, max_shift, excess - tol.fallback, *penalty])
    best, best_next, summary, fault = select(
        is_accepted,
        (state.point, flatten_params(step.next_params)[0], summary, step.fault),
        (state.best, state.best_next, state.summary, state.fault),
    )
    loss, max_shift, excess, *penalty = summary
    report = Report(loss, max_shift <= tol.target, diverged, excess <= 0)
    if solver.loss_threshold is not None:
        is_slow = max_shift <= _SLOW_SHIFT
        is_abandoned = is_slow & (sum(penalty, loss) > solver.loss_threshold)
        report = report._replace(diverged=diverged | is_abandoned)

    point, extrapolation = best_next, None
    if previous is not None:
        extrapolation = _extrapolate(
            previous, gradient, coordinates, is_accepted, max_shift, inner
        )
        if tol.is_differentiated is not None:
            report = _tighten_tolerances(
                report, summary, extrapolation.inverse_curvature, tol
            )
        target = unravel(extrapolation.coordinates + extrapolation.step[m:])
        decoded = model.decode(target, state.reference, solver.context)
        extrapolated, _ = flatten_params(decoded)
        floats = jnp.where(
            extrapolation.kind == _PLAIN, best_next.floats, extrapolated.floats
        )
        point = best_next._replace(floats=floats)
    arrays = point, best, best_next, summary, fault
    return _State(*arrays, state.reference, extrapolation, state.layout), report


def _tighten_tolerances(
    report: Report, summary: Array, inverse_curvature: Float[Array, ""], tol: Tolerance
) -> Report:
    """Tighten the default tolerances of a slow run that is being differentiated.

    Where the likelihood is flat, an EM step can be short although the optimum is distant.
    That distance barely changes the loss, but it does change the derivative.
    """
    # A `tol` from the user has no separate fallback, and stays as it is.
    factor = jnp.clip(
        inverse_curvature / _MAX_OPTIMUM_DISTANCE, 1, tol.fallback / tol.target
    )
    is_default = jnp.less(tol.target, tol.fallback)
    factor = jnp.where(tol.is_differentiated & is_default, factor, 1)
    return report._replace(
        converged=summary[1] * factor <= tol.target,
        meets_fallback_tolerance=summary[2] <= tol.fallback / factor - tol.fallback,
    )


def _extrapolate(
    previous: _Extrapolation,
    gradient: Array,
    coordinates: Array,
    is_accepted: Array,
    max_shift: Array,
    inner: Callable[[Array, Array], Array],
) -> _Extrapolation:
    def get_length(vector: Array) -> Array:
        return jnp.sqrt(inner(vector, vector))

    change, previous_length = gradient - previous.gradient, get_length(previous.step)
    curvature = jnp.where(is_accepted, inner(previous.step, change), 0)
    inverse_curvature = jnp.maximum(
        previous.inverse_curvature,
        jnp.where(curvature > 0, previous_length**2 / curvature, 0),
    )
    memory = previous.memory.add_pair(previous.step, change, curvature)
    # The initial inverse Hessian is the usual <step, change> / <change, change>, clipped.
    _, change, weight = memory.get_pair(0)
    scale = jnp.where(
        weight > 0, jnp.clip(1 / (weight * inner(change, change)), 1, _MAX_GROWTH), 1
    )
    step = memory.compute_step(gradient, lambda vector: scale * vector, inner)
    # Without positive curvature the quadratic model has no minimum, so the step grows.
    min_length = jnp.where(curvature > 0, 0, 2 * previous_length)
    max_length = _MAX_GROWTH * jnp.maximum(previous_length, get_length(gradient))
    step = step * (jnp.clip(get_length(step), min_length, max_length) / get_length(step))

    needs_plain_step = (max_shift > _MAX_EXTRAPOLATION_SHIFT) | (previous_length == 0)
    if_accepted = jnp.where(needs_plain_step, _PLAIN, _EXTRAPOLATED)
    if_rejected = jnp.where(previous.kind == _EXTRAPOLATED, _SHORTENED, _PLAIN)
    kind, step, gradient, coordinates = select(
        is_accepted,
        (if_accepted, step, gradient, coordinates),
        (if_rejected, previous.step / _MAX_GROWTH, previous.gradient, previous.coordinates),
    )
    step = jnp.where(kind == _PLAIN, -gradient, step)
    memory = memory.clear_if(~is_accepted & (kind == _PLAIN))
    return _Extrapolation(kind, step, gradient, coordinates, memory, inverse_curvature)
