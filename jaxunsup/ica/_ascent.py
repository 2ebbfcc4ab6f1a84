"""Gradient ascent of the likelihood with an optax optimizer, full-batch or stochastic."""

import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxunsup._engine.data.arguments import Tolerance
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.sampling import take_rows
from jaxunsup._engine.data.sharding import replicate
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import Fault, create_empty_fault
from jaxunsup._engine.solvers.loop import Report, get_rounding_error
from jaxunsup._engine.tracing import all_finite, pytree_dataclass, select, static_field
from jaxunsup.ica._likelihood import Evaluation, compute_loss, evaluate_likelihood
from jaxunsup.ica._params import Params, get_active_mask


class AscentOptions(NamedTuple):
    """The static options of a fit."""

    optimizer: optax.GradientTransformation
    adapts_densities: bool
    batch_size: int | None


class Start(NamedTuple):
    params: Params
    key: PRNGKeyArray | None = None  # draws the minibatches


class _State(NamedTuple):
    params: Params
    opt_state: Any
    key: PRNGKeyArray | None
    best_params: Params
    best_loss: Float[Array, ""]


@pytree_dataclass
class AscentSolver:
    """Updates the params until no entry of the relative gradient exceeds `tol`.

    An iteration is one update, or one epoch of minibatch updates. Streamed `data` supports
    neither minibatches nor an optimizer that evaluates the loss itself.
    """

    data: Dataset
    tol: Tolerance
    options: AscentOptions = static_field()

    def initialize(self, start: Start) -> _State:
        params, loss = start.params, jnp.asarray(jnp.inf, self.data.dtype)
        opt_state = self.options.optimizer.init(params.unmixing)
        return _State(params, opt_state, start.key, params, loss)

    def advance(self, state: _State) -> tuple[_State, Report]:
        optimizer, adapts_densities, batch_size = self.options
        params, opt_state, key, best_params, best_loss = state
        evaluation = evaluate_likelihood(params, self.data)
        loss, gradient = evaluation.loss, evaluation.gradient
        codes = evaluation.density_codes if adapts_densities else params.light_tailed

        relative_gradient = jnp.abs(gradient @ params.unmixing.T)
        has_same_densities = (codes == params.light_tailed).all()
        has_converged, meets_fallback = (
            has_same_densities & (relative_gradient <= tol).all()
            for tol in (self.tol.target, self.tol.fallback)
        )
        is_finite = all_finite((loss, gradient))
        is_best = is_finite & (
            meets_fallback | (loss <= best_loss + get_rounding_error(best_loss))
        )
        best_params, best_loss = select(is_best, (params, loss), (best_params, best_loss))

        rows = self.data.sample
        if batch_size is None:
            params, opt_state = apply_update(params, opt_state, rows, evaluation, optimizer)
        else:
            assert key is not None
            key, epoch_key = jax.random.split(key)
            batches = _draw_minibatches(epoch_key, rows, batch_size)
            (params, opt_state), _ = lax.scan(
                self._update_on_minibatch, (params, opt_state), batches
            )
        # A trial point that the line search will reject must not change the densities.
        codes = jnp.where(is_best, codes, params.light_tailed)
        state = _State(
            params._replace(light_tailed=codes), opt_state, key, best_params, best_loss
        )
        return state, Report(best_loss, has_converged, ~is_finite, meets_fallback)

    def extract(self, state: _State) -> tuple[Params, Fault]:
        return state.best_params, create_empty_fault()

    def _update_on_minibatch(
        self, carry: tuple[Params, Any], indices: Array
    ) -> tuple[Any, None]:
        batch = Rows(take_rows(self.data.sample, indices))
        evaluation = evaluate_likelihood(carry[0], batch)
        return apply_update(*carry, batch, evaluation, self.options.optimizer), None


def apply_update(
    params: Params,
    opt_state: Any,
    rows: Rows,
    evaluation: Evaluation,
    optimizer: optax.GradientTransformation,
) -> tuple[Params, Any]:
    """Apply one update of `optimizer`, given the `evaluation` of `rows` at `params`."""
    if isinstance(opt_state, optax.LookaheadState):
        raise ValueError(
            "optax.lookahead updates a pair of fast and slow params, not one matrix. Pass "
            "its fast optimizer, or run it in your own loop with ica.gradient."
        )

    # Optax's line searches require `value_fn` to accept every extra argument.
    def value_fn(
        unmixing: Array, curvature: Any = None, obj_fn: Any = None, grad_fn: Any = None
    ) -> Array:
        return compute_loss(params._replace(unmixing=unmixing), rows)

    def grad_fn(unmixing: Array, step_index: Any) -> Array:
        return evaluate_likelihood(params._replace(unmixing=unmixing), rows).gradient

    extra_args = {
        "value": evaluation.loss,
        "grad": evaluation.gradient,
        "curvature": evaluation.curvature,
        "value_fn": value_fn,
        "obj_fn": value_fn,
        "grad_fn": grad_fn,
    }
    # Some optimizers, such as SAM, declare extra arguments but accept only named ones.
    accepted = inspect.signature(optimizer.update).parameters
    if not any(argument.kind is argument.VAR_KEYWORD for argument in accepted.values()):
        extra_args = {name: value for name, value in extra_args.items() if name in accepted}
    updates, opt_state = optimizer.update(
        evaluation.gradient, opt_state, params.unmixing, **extra_args
    )
    unmixing = (params.unmixing + jnp.asarray(updates)).astype(rows.dtype)
    unmixing = jnp.where(get_active_mask(params.unmixing)[:, None], unmixing, 0)
    return params._replace(unmixing=unmixing), opt_state


def _draw_minibatches(
    key: PRNGKeyArray, rows: Rows, batch_size: int
) -> Int[Array, "batches batch_size"]:
    """Return one epoch's row indices: a shuffle, or draws in proportion to the weights."""
    shape = (rows.n // batch_size, batch_size)
    if rows.weight is None:
        return jax.random.choice(key, rows.n, shape, replace=False)
    weight = replicate(rows.weight, rows.layout)
    indices = jax.random.choice(key, rows.n, shape, p=weight / weight.sum())
    # Rounding error in the cumulative weights can select a row of weight 0.
    return jnp.where(weight[indices] > 0, indices, jnp.argmax(weight))


def as_optimizer(optimizer: Any) -> optax.GradientTransformation:
    if isinstance(optimizer, optax.MultiSteps):
        return optimizer.gradient_transformation()
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(
            f"optimizer must be an optax optimizer, such as optax.adam(0.01), "
            f"not {optimizer!r}."
        )
    return optimizer
