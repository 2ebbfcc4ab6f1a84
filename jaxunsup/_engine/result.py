"""The result of a fit, and the reporting of its faults."""

import dataclasses
import functools
import operator
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.faults import (
    CAUSES_PER_STATUS,
    MESSAGES,
    Cause,
    Fault,
    Status,
    create_fault_if,
    select_most_severe,
)
from jaxunsup._engine.tracing import all_finite, fetch_to_host, get_namespace, is_traced

_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"
_FIRST_DIVERGED_CAUSE = CAUSES_PER_STATUS * Status.DIVERGED
_FIRST_INVALID_CAUSE = CAUSES_PER_STATUS * Status.INVALID_INPUT


class FitWarning(UserWarning):
    """The warning for a fit whose params are usable, but whose status is not `CONVERGED`.

    The message names the cause and how to fix it. A fit warns only on concrete arrays; for
    the result of `jit` or `vmap`, call `check`.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=jaxunsup.FitWarning):
        ...     pca.fit([[0.0, 1.0], [1.0, 1.0], [2.0, 1.0]], 2)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        jaxunsup._engine.result.FitWarning: The centered data has rank 1, less than k, ...
    """


class Restarts(NamedTuple):
    """The outcome of each restart, before any local search.

    Attributes:
        loss: The final losses, of shape `(n_init,)`.
        n_iter: The iteration counts, of shape `(n_init,)`.
        status: The `Status` values, as integers of shape `(n_init,)`.
    """

    loss: Float[Array, " n_init"]
    n_iter: Int[Array, " n_init"]
    status: Int[Array, " n_init"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fit[P]:
    """The result of fitting a model.

    It is a pytree, so `jit` can return it, and `vmap` returns one `Fit` whose arrays have a
    leading batch axis.

    Attributes:
        params: The fitted `Params` of the model.
        loss: The model's `loss(params, x)`, a scalar.
        n_iter: The number of iterations of the best run, an integer scalar.
        status: The `Status`, as an integer scalar.
        history: The best run's loss after each iteration, of shape `(max_iter,)`. Entries
            after the first `n_iter` repeat the final loss.
        restarts: A named tuple of the `loss`, `n_iter` and `status` of each restart, each
            of shape `(n_init,)`.
        fault: The encoded cause of the status, from which `check` builds its message.
        penalty: For mixtures, a scalar estimate of the log-likelihood per row that is due
            to overfitting. Compare fits to the same data by `loss + penalty`. It is `None`
            for the other models.

    Examples:
        >>> fit = pca.fit(np.array([[-2.0, 0.0], [2.0, 0.0], [0.0, -1.0], [0.0, 1.0]]), 1)
        >>> np.asarray(fit.params.variances).round(3).tolist(), int(fit.n_iter)
        ([2.0], 1)
        >>> fit.restarts.loss.shape
        (1,)
    """

    params: P
    loss: Float[Array, ""]
    n_iter: Int[Array, ""]
    status: Int[Array, ""]
    history: Float[Array, " max_iter"]
    restarts: Restarts
    fault: Fault
    penalty: Float[Array, ""] | None = None


class Run[P](NamedTuple):
    """The result of one run. Only `n_iter` entries of the `history` buffer are set."""

    params: P
    loss: Float[Array, ""]
    n_iter: Int[Array, ""]
    fault: Fault
    history: Float[Array, " length"]
    penalty: Float[Array, ""] | None = None

    @property
    def score(self) -> Float[Array, ""]:
        """The criterion that ranks runs. Lower is better."""
        return self.loss if self.penalty is None else self.loss + self.penalty


def create_fit[P](run: Run[P], max_iter: int, restarts: Restarts | None = None) -> Fit[P]:
    """Return the `Fit` whose best run is `run`. By default that is its only restart."""
    params, loss, n_iter, fault, history, penalty = run
    xp = get_namespace()
    history = xp.where(xp.arange(max_iter) < n_iter, history[:max_iter], loss)
    restarts = restarts or Restarts(loss[None], n_iter[None], fault.status[None])
    return Fit(params, loss, n_iter, fault.status, history, restarts, fault, penalty)


def amend_fit[Q](
    fit: Fit[Any], params: Q, *faults: Fault, offset: Float[Array, ""] | None = None
) -> Fit[Q]:
    """Return `fit` with new `params`, extra `faults` and `offset` added to its losses.

    The faults apply to every restart.
    """
    if offset is not None:
        fit = _map_losses(functools.partial(operator.add, fetch_to_host(offset)), fit)
    if not faults:
        return dataclasses.replace(fit, params=params)
    shared_fault = select_most_severe(*faults)
    fault = select_most_severe(fit.fault, shared_fault)
    statuses = get_namespace().maximum(fit.restarts.status, shared_fault.status)
    restarts = fit.restarts._replace(status=statuses)
    return dataclasses.replace(
        fit, params=params, status=fault.status, restarts=restarts, fault=fault
    )


def _map_losses[P](function: Callable[[Array], Array], fit: Fit[P]) -> Fit[P]:
    restarts = fit.restarts._replace(loss=function(fit.restarts.loss))
    return dataclasses.replace(
        fit, loss=function(fit.loss), history=function(fit.history), restarts=restarts
    )


def mask_invalid_result[P](values: P, fault: Fault) -> P:
    """Return `values`, with NaN for every float if the input was invalid."""

    def mask_leaf(leaf: Array) -> Array:
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.where(is_invalid, jnp.nan, leaf).astype(leaf.dtype) if is_float else leaf

    is_invalid = fault.cause >= _FIRST_INVALID_CAUSE
    return jax.tree.map(mask_leaf, values)


def mask_invalid_fit[P](fit: Fit[P]) -> Fit[P]:
    """Apply `mask_invalid_result` to the params and the losses."""
    mask = functools.partial(mask_invalid_result, fault=fit.fault)
    return amend_fit(_map_losses(mask, fit), mask(fit.params))


def scale_losses[P](
    fit: Fit[P], unit: Float[Array, ""], is_finite: Array, widest_column: Int[Array, ""]
) -> Fit[P]:
    """Multiply the losses by `unit**2`, to convert them to the units of the data.

    Report `widest_column` as out of range if the loss overflows or `is_finite` is false.
    """
    unit, is_finite = fetch_to_host((unit, is_finite))
    fit = _map_losses(lambda loss: loss * unit * unit, fit)
    overflowed = ~(is_finite & all_finite(fit.loss))
    return amend_fit(
        fit, fit.params, create_fault_if(overflowed, Cause.OUT_OF_RANGE, widest_column)
    )


def recompute_loss[P](
    fit: Fit[P], may_differ: Bool[ArrayLike, ""], compute_loss: Callable[[P], Array]
) -> Fit[P]:
    """Replace the loss by `compute_loss(fit.params)` if `may_differ` is true.

    The solver's loss belongs to the solution in its own coordinates, before the conversion
    to `params` rounds it. The other losses shift by the same amount.
    """
    xp = get_namespace()
    needed = xp.logical_and(may_differ, fit.fault.cause < _FIRST_DIVERGED_CAUSE)
    loss = run_if_needed(needed, lambda: fetch_to_host(compute_loss(fit.params)), fit.loss)

    def shift_losses(losses: Array) -> Array:
        shifted = xp.where(needed, xp.maximum(losses + (loss - fit.loss), loss), losses)
        return xp.where(losses == fit.loss, loss, shifted)

    return dataclasses.replace(_map_losses(shift_losses, fit), loss=loss)


def check(fit: Fit[Any]) -> None:
    """Raise an error or issue a warning unless the status of `fit` is `CONVERGED`.

    A fit on concrete arrays runs this check itself. Call it on a fit that `jit` or `vmap`
    returned. For a batch, it reports the most severe member and the number of members with
    the same status.

    Args:
        fit: A concrete `Fit`, or a batch of them.

    Returns:
        `None`. If the status is `MAX_ITER`, `DEGENERATE` or `DIVERGED`, a `FitWarning`
        that names the cause is issued first.

    Raises:
        ValueError: If the status is `INVALID_INPUT`, or `fit` is traced or not a `Fit`.

    Examples:
        >>> fit = jax.jit(pca.fit)(np.array([[0.0, 1.0], [np.nan, 2.0], [1.0, 0.0]]))
        >>> jaxunsup.check(fit)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: Row 1 of x holds NaN or inf, in column 0. Drop or fill it, or give it...
    """
    if not isinstance(fit, Fit):
        raise ValueError(f"fit must be what a fit returned, not {type(fit).__name__}.")
    if is_traced(fit.fault.code):
        raise ValueError(
            "fit is being traced, so its status is unknown. Return it from jit or vmap "
            "and check it outside."
        )
    _report_fault(fit.fault)


def check_if_concrete[P](fit: Fit[P]) -> Fit[P]:
    """Return `fit`, after `check` if its status is concrete."""
    if not is_traced(fit.fault.code):
        _report_fault(fit.fault)
    return fit


def raise_if_invalid(fault: Fault) -> None:
    """Raise `ValueError` if `fault` is concrete and marks invalid input."""
    if not is_traced(fault.code) and np.asarray(fault.code)[0] >= _FIRST_INVALID_CAUSE:
        _report_fault(fault)


def _report_fault(fault: Fault) -> None:
    code = fault.code
    if isinstance(code, Array) and not (
        code.is_fully_addressable or code.is_fully_replicated
    ):
        code = process_allgather(code, tiled=True)
    codes = np.asarray(code)
    causes = codes[..., 0]
    if not causes.any():
        return
    worst_index = np.unravel_index(causes.argmax(), causes.shape)
    cause, index, column = codes[worst_index]
    message = MESSAGES[Cause(cause)].format(index=index, column=column)
    status = Status(cause // CAUSES_PER_STATUS)
    if causes.ndim:
        count = (causes // CAUSES_PER_STATUS == status).sum()
        message = (
            f"{count} of {causes.size} fits ended {status.name}. "
            f"Fit {[int(i) for i in worst_index]}: {message}"
        )
    if status == Status.INVALID_INPUT:
        raise ValueError(message)
    warnings.warn(message, FitWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
