"""The public functions of ICA params: sources, likelihood, gradient and one update."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.inputs import Data, as_scores, require_columns
from jaxunsup._engine.data.padding import compiled_per_row, compiled_with_padding
from jaxunsup._engine.data.reduction import MATMUL_BLOCK_ROWS, get_rows_per_block, map_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.linalg.affine import decode, encode
from jaxunsup._engine.tracing import is_traced
from jaxunsup.ica._ascent import apply_update, as_optimizer
from jaxunsup.ica._likelihood import compute_log_prob, compute_loss, evaluate_likelihood
from jaxunsup.ica._params import (
    Density,
    Params,
    is_adaptive,
    validate_inputs,
    validate_params,
)

# Times 1 / √n, this is about two standard errors of the difference between two densities'
# losses. A smaller gain on a minibatch of n rows may be noise.
_DENSITY_SWITCH_MARGIN = 0.6


def transform(params: Params, x: Data) -> Float[Array, "n k"]:
    """Compute the sources of each row: `(x - mean) @ unmixing.T`.

    Args:
        params: The params of the model.
        x: The data, shape `(n, d)`.

    Returns:
        The sources, shape `(n, k)`.

    Raises:
        ValueError: If the shapes of `params` and `x` do not match.

    Examples:
        >>> unmixing = np.array([[1.0, -1.0], [0.0, 1.0]])
        >>> params = ica.Params(np.zeros(2), unmixing, np.ones(2), np.zeros(2))
        >>> ica.transform(params, np.array([[3.0, 1.0]])).tolist()
        [[2.0, 1.0]]
    """
    params, rows = validate_inputs(params, x)
    return encode(rows, params.unmixing, params.mean)


def inverse_transform(params: Params, s: Data) -> Float[Array, "n d"]:
    """Mix sources back into rows: `s @ mixing.T + mean`.

    Args:
        params: The params of the model.
        s: The sources, shape `(n, k)`.

    Returns:
        The rows, shape `(n, d)`.

    Raises:
        ValueError: If `s` does not have one column for each source.

    Examples:
        >>> unmixing = np.array([[1.0, -1.0], [0.0, 1.0]])
        >>> params = ica.Params(np.zeros(2), unmixing, np.ones(2), np.zeros(2))
        >>> np.asarray(ica.inverse_transform(params, np.array([[2.0, 1.0]]))).round(3)
        array([[3., 1.]], dtype=float32)
    """
    sources = as_scores("s", s)
    params = validate_params(params, sources.dtype)
    require_columns(sources, len(params.unmixing), "s")
    return decode(sources, params.mixing.T, params.mean)


def remove(params: Params, x: Data, sources: Data) -> Float[Array, "n d"]:
    """Subtract the contribution of some sources from the rows.

    Nothing else changes: each column keeps its mean, and if k < d, the part of each row
    outside the subspace of the sources is kept.

    Args:
        params: The params of the model.
        x: The data, shape `(n, d)`.
        sources: The sources to remove, as distinct indices or as a mask of k booleans.

    Returns:
        The rows without those sources, shape `(n, d)`. If an index is traced and out of
        range, every entry is NaN.

    Raises:
        ValueError: If an index is repeated or out of range, or the shapes of the arguments
            do not match.

    Examples:
        >>> unmixing = np.array([[1.0, -1.0], [0.0, 1.0]])
        >>> params = ica.Params(np.zeros(2), unmixing, np.ones(2), np.zeros(2))
        >>> np.asarray(ica.remove(params, np.array([[3.0, 1.0]]), [0])).round(3)
        array([[1., 1.]], dtype=float32)
    """
    params, rows = validate_inputs(params, x)
    return _remove(params, rows, _as_mask(sources, len(params.unmixing)))


def log_prob(
    params: Params, x: Data, *, density: Density = "adaptive"
) -> Float[Array, " n"]:
    """Compute the log-density of each row.

    If k < d, this is the density within the subspace of the sources.

    Args:
        params: The params of the model.
        x: The data, shape `(n, d)`.
        density: `"adaptive"` uses the density that `params.light_tailed` records for each
            source, so it is correct for the result of any fit. `"logistic"` uses the
            logistic density for every source.

    Returns:
        The log-densities, shape `(n,)`.

    Raises:
        ValueError: If the shapes of the arguments do not match, or `density` is unknown.

    Examples:
        The logistic density is 1/4 at 0, so two sources give log(1/16).

        >>> params = ica.Params(np.zeros(2), np.eye(2), np.ones(2), np.zeros(2))
        >>> round(ica.log_prob(params, np.zeros((1, 2))).item(), 3)
        -2.773
    """
    return _log_prob(*validate_inputs(params, x, density=density))


def loss(
    params: Params,
    x: Data,
    *,
    density: Density = "adaptive",
    sample_weight: Data | None = None,
) -> Float[Array, ""]:
    """Compute the negative log-likelihood per row: the weighted mean of `-log_prob`.

    Args:
        params: The params of the model.
        x: The data, shape `(n, d)`.
        density: `"adaptive"` or `"logistic"`, as in `log_prob`.
        sample_weight: The weight of each row, shape `(n,)`. By default every weight is 1.

    Returns:
        The loss, a scalar.

    Raises:
        ValueError: If the shapes of the arguments do not match, or `density` is unknown.

    Examples:
        >>> params = ica.Params(np.zeros(2), np.eye(2), np.ones(2), np.zeros(2))
        >>> round(ica.loss(params, np.zeros((1, 2))).item(), 3)
        2.773
    """
    return _loss(*validate_inputs(params, x, sample_weight, density))


def gradient(
    params: Params,
    x: Data,
    *,
    density: Density = "adaptive",
    sample_weight: Data | None = None,
) -> Float[Array, "k d"]:
    r"""Compute the gradient of the mean log-likelihood with respect to `params.unmixing`.

    For the logistic density, it is the mean of $(1 - 2 g(Wx)) \, x^\top$ over the centered
    rows, plus $W^{-\top}$, where $g$ is the sigmoid. It is the negative gradient of `loss`.

    Args:
        params: The params of the model.
        x: The data, shape `(n, d)`.
        density: `"adaptive"` or `"logistic"`, as in `log_prob`.
        sample_weight: The weight of each row, shape `(n,)`. By default every weight is 1.

    Returns:
        The gradient, shape `(k, d)`.

    Raises:
        ValueError: If the shapes of the arguments do not match, or `density` is unknown.

    Examples:
        >>> params = ica.Params(np.zeros(2), np.eye(2), np.ones(2), np.zeros(2))
        >>> np.asarray(ica.gradient(params, np.array([[1.0, 2.0]]))).round(2)
        array([[ 0.54, -0.92],
               [-0.76, -0.52]], dtype=float32)

    References:
        Bell and Sejnowski (1995), *An information-maximization approach to blind separation
        and blind deconvolution*.
    """
    return _gradient(*validate_inputs(params, x, sample_weight, density))


def step(
    params: Params,
    opt_state: optax.OptState,
    x: Data,
    optimizer: optax.GradientTransformation,
    *,
    density: Density = "adaptive",
    sample_weight: Data | None = None,
) -> tuple[Params, optax.OptState]:
    """Apply one update of an optax optimizer that increases the likelihood of `x`.

    Args:
        params: The current params, at first from `init`.
        opt_state: The state of `optimizer`, at first `optimizer.init(params.unmixing)`.
        x: The rows for this update, shape `(n, d)`: all the data, a minibatch or one row.
        optimizer: An optax optimizer. Reuse one object, because each new one is compiled.
        density: `"adaptive"` also switches the density of a source if another is
            significantly more likely on `x`. `"logistic"` uses the logistic density.
        sample_weight: The weight of each row, shape `(n,)`. By default every weight is 1.

    Returns:
        The updated `Params`, with the shapes of `params`, and the updated optimizer state.

    Raises:
        ValueError: If `optimizer` is not an optax optimizer or is `optax.lookahead`, the
            shapes of the arguments do not match, or `density` is unknown.

    Examples:
        >>> import optax
        >>> params = ica.Params(np.zeros(2), np.eye(2), np.ones(2), np.zeros(2))
        >>> x, optimizer = np.array([[1.0, 2.0]]), optax.sgd(0.1)
        >>> state = optimizer.init(params.unmixing)
        >>> params, state = ica.step(params, state, x, optimizer, density="logistic")
        >>> np.asarray(params.unmixing).round(2)  # I + 0.1 * gradient
        array([[ 1.05, -0.09],
               [-0.08,  0.95]], dtype=float32)
    """
    params, rows = validate_inputs(params, x, sample_weight, density)
    return _step(
        params,
        opt_state,
        rows,
        optimizer=as_optimizer(optimizer),
        adapts_densities=is_adaptive(density),
    )


def _as_mask(sources: Data, k: int) -> Float[Array, " k"]:
    """Return 1 for each of `sources`, or all NaN if a traced index is out of range."""
    has_tracer = any(map(is_traced, jax.tree.leaves(sources)))
    values = (jnp.asarray(sources) if has_tracer else np.asarray(sources)).ravel()
    if values.dtype == bool and len(values) == k:
        return jnp.asarray(values, jnp.float32)
    is_integer = values.dtype.kind in "iu" or values.size == 0
    is_in_range = is_integer and ((values >= -k) & (values < k)).all()
    # Repeated indices are rejected because they are probably a mask of zeros and ones.
    if not is_integer or not (
        has_tracer or (is_in_range and len(set(values % k)) == len(values))
    ):
        raise ValueError(
            f"sources must be distinct numbers from 0 to {k - 1}, or {k} booleans, not "
            f"{sources!r}."
        )
    mask = jnp.zeros(k, jnp.float32).at[values.astype(np.int32)].set(1)
    return jnp.where(is_in_range, mask, jnp.nan)


@compiled_per_row
def _remove(params: Params, rows: Rows, mask: Float[Array, " k"]) -> Array:
    def subtract_sources(operands: tuple[Array, Array, Array], block: Block) -> Array:
        mean, unmixing, mixing = operands
        return block.x - ((block.x - mean[None]) @ unmixing.T) @ mixing.T

    operands = params.mean, mask[:, None] * params.unmixing, params.mixing
    return map_rows(
        subtract_sources, operands, rows, size=get_rows_per_block(rows.d, MATMUL_BLOCK_ROWS)
    )


_log_prob = compiled_per_row(compute_log_prob)
_loss = compiled_with_padding(compute_loss)


@compiled
def _gradient(params: Params, rows: Rows) -> Array:
    return -evaluate_likelihood(params, rows).gradient


@compiled
def _step(
    params: Params,
    opt_state: Any,
    rows: Rows,
    *,
    optimizer: optax.GradientTransformation,
    adapts_densities: bool,
) -> tuple[Params, Any]:
    min_gain = _DENSITY_SWITCH_MARGIN / jnp.sqrt(rows.count_rows())
    evaluation = evaluate_likelihood(params, rows, min_gain)
    params, opt_state = apply_update(params, opt_state, rows, evaluation, optimizer)
    if adapts_densities:
        params = params._replace(light_tailed=evaluation.density_codes)
    return params, opt_state
