"""The public functions of a mixture's params."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import as_count, as_key
from jaxunsup._engine.data.inputs import Data, as_per_row
from jaxunsup._engine.data.padding import (
    can_pad,
    compiled_per_row,
    compiled_with_padding,
    get_component_capacity,
    pad_rows,
)
from jaxunsup._engine.data.reduction import average_rows, get_rows_per_block, map_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.memory import check_sample_memory
from jaxunsup._engine.result import mask_invalid_result
from jaxunsup._engine.stats.criteria import compute_criterion
from jaxunsup._engine.stats.moments import compute_column_statistics
from jaxunsup._engine.stats.robust_scale import RobustScale
from jaxunsup._engine.tracing import fetch_to_host
from jaxunsup.gmm._em import (
    Density,
    compute_log_joints,
    compute_log_odds,
    compute_mean_changes,
    compute_posterior,
    run_m_step,
    sum_moments_about,
    whiten_rows,
)
from jaxunsup.gmm._floor import Context, apply_floor
from jaxunsup.gmm._params import (
    Params,
    canonicalize_params,
    count_scale_parameters,
    is_dense,
    mask_inactive,
    validate_inputs,
    validate_params,
)

# Each block of `sample` copies every factor a few times, so it needs many rows per factor.
_MIN_SAMPLE_BLOCK_ROWS, _SAMPLE_ROWS_PER_FACTOR = 1024, 128
# With this many groups per factor, padding adds at most a quarter to a block of `sample`.
_GROUPS_PER_FACTOR = 4


def predict(params: Params, x: Data) -> Int[Array, " n"]:
    """Assign each row to its most probable component.

    Args:
        params: The mixture.
        x: The data, of shape `(n, d)`.

    Returns:
        The component indices, of shape `(n,)`. A row that contains NaN or inf gets -1.

    Raises:
        ValueError: If the arguments' shapes are invalid or do not match.

    Examples:
        >>> means = np.array([[0.0, 0.0], [4.0, 0.0]])
        >>> params = gmm.Params(np.zeros(2), means, np.ones((2, 2)))
        >>> gmm.predict(params, [[0.5, 0.0], [3.0, 1.0], [np.nan, 0.0]]).tolist()
        [0, 1, -1]
    """
    params, rows = validate_inputs(params, x)
    return _predict_labels(_pad_components(params) if can_pad(rows) else params, rows)


def log_prob(params: Params, x: Data) -> Float[Array, " n"]:
    """Compute the mixture's log-density at each row.

    Args:
        params: The mixture.
        x: The data, of shape `(n, d)`.

    Returns:
        The log-densities in nats, of shape `(n,)`.

    Raises:
        ValueError: If the arguments' shapes are invalid or do not match.

    Examples:
        >>> means = np.array([[0.0, 0.0], [4.0, 0.0]])
        >>> params = gmm.Params(np.zeros(2), means, np.ones((2, 2)))
        >>> [round(value, 2) for value in gmm.log_prob(params, [[0, 0], [2, 0]]).tolist()]
        [-2.53, -3.84]
    """
    return _compute_log_probs(*validate_inputs(params, x))


def loss(params: Params, x: Data, *, sample_weight: Data | None = None) -> Float[Array, ""]:
    """Compute the negative mean log-likelihood, which `fit` minimizes.

    Args:
        params: The mixture.
        x: The data, of shape `(n, d)`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        The loss in nats per row, a scalar.

    Raises:
        ValueError: If the arguments' shapes are invalid or do not match.

    Examples:
        >>> means = np.array([[0.0, 0.0], [4.0, 0.0]])
        >>> params = gmm.Params(np.zeros(2), means, np.ones((2, 2)))
        >>> round(float(gmm.loss(params, [[0, 0], [2, 0]])), 2)
        3.18
    """
    return _compute_loss(*validate_inputs(params, x, sample_weight))


def e_step(params: Params, x: Data) -> Float[Array, "n k"]:
    """Compute the responsibilities: each component's posterior probability for each row.

    Args:
        params: The mixture.
        x: The data, of shape `(n, d)`.

    Returns:
        The responsibilities, of shape `(n, k)`. Each row sums to 1.

    Raises:
        ValueError: If the arguments' shapes are invalid or do not match.

    Examples:
        >>> means = np.array([[0.0, 0.0], [4.0, 0.0]])
        >>> params = gmm.Params(np.zeros(2), means, np.ones((2, 2)))
        >>> np.asarray(gmm.e_step(params, [[1, 0], [2, 0]]), float).round(2).tolist()
        [[0.98, 0.02], [0.5, 0.5]]
    """
    return _compute_responsibilities(*validate_inputs(params, x))


def m_step(
    params: Params, x: Data, resp: Data, *, sample_weight: Data | None = None
) -> Params:
    """Compute the weights, means and covariances that maximize `elbo` for `resp`.

    The variances are subject to the same floor as in `fit`.

    Args:
        params: The current mixture. It determines the covariance type, and the mean and
            covariance of any component whose responsibilities are all 0.
        x: The data, of shape `(n, d)`.
        resp: The responsibilities, of shape `(n, k)`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        New `Params` with the shapes of `params`. They are NaN if `x` contains NaN or inf.

    Raises:
        ValueError: If the arguments' shapes are invalid or do not match.

    Examples:
        >>> params = gmm.Params(np.zeros(2), np.zeros((2, 1)), np.ones((2, 1)))
        >>> resp = np.eye(2)[[0, 0, 1, 1]]
        >>> params = gmm.m_step(params, [[0], [2], [10], [14]], resp)
        >>> params.means.tolist(), params.scales.tolist()
        ([[1.0], [12.0]], [[1.0], [2.0]])
    """
    params, rows = validate_inputs(params, x, sample_weight)
    return _update_params(params, rows, _as_resp(resp, params, rows))


def step(params: Params, x: Data, *, sample_weight: Data | None = None) -> Params:
    """Run one iteration of plain EM.

    This equals `m_step(params, x, e_step(params, x))`, but stores no responsibilities.

    Args:
        params: The mixture.
        x: The data, of shape `(n, d)`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        New `Params` with the shapes of `params`. They are NaN if `x` contains NaN or inf.

    Raises:
        ValueError: If the arguments' shapes are invalid or do not match.

    Examples:
        >>> params = gmm.Params(np.zeros(2), np.array([[0.0], [11.0]]), np.ones((2, 1)))
        >>> gmm.step(params, [[0], [2], [10], [14]]).means.round().tolist()
        [[1.0], [12.0]]

    References:
        Dempster, Laird and Rubin (1977). Maximum likelihood from incomplete data via the
        EM algorithm.
    """
    params, rows = validate_inputs(params, x, sample_weight)
    return _update_params(params, pad_rows(rows), None)


def elbo(
    params: Params, x: Data, resp: Data, *, sample_weight: Data | None = None
) -> Float[Array, ""]:
    """Compute the evidence lower bound (ELBO) on the mean log-likelihood.

    Args:
        params: The mixture.
        x: The data, of shape `(n, d)`.
        resp: The responsibilities, of shape `(n, k)`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        The ELBO in nats per row, a scalar. It is at most `-loss(params, x)`, with equality
        if `resp` is `e_step(params, x)`.

    Raises:
        ValueError: If the arguments' shapes are invalid or do not match.

    Examples:
        >>> means = np.array([[0.0, 0.0], [4.0, 0.0]])
        >>> params = gmm.Params(np.zeros(2), means, np.ones((2, 2)))
        >>> x = [[0, 0], [2, 0]]
        >>> round(float(gmm.elbo(params, x, np.eye(2))), 2)
        -3.53
        >>> round(float(gmm.elbo(params, x, gmm.e_step(params, x))), 2)
        -3.18

    References:
        Neal and Hinton (1998). A view of the EM algorithm that justifies incremental,
        sparse, and other variants.
    """
    params, rows = validate_inputs(params, x, sample_weight)
    return _compute_elbo(params, rows, _as_resp(resp, params, rows))


def sample(key: PRNGKeyArray, params: Params, n: int) -> Float[Array, "n d"]:
    """Draw independent rows from the mixture.

    Args:
        key: The random key.
        params: The mixture.
        n: The number of rows.

    Returns:
        The rows, of shape `(n, d)`.

    Raises:
        ValueError: If an argument is invalid, or the rows do not fit in memory.

    Examples:
        >>> means = np.array([[0.0, 0.0], [4.0, 0.0]])
        >>> params = gmm.Params(np.zeros(2), means, np.ones((2, 2)))
        >>> x = gmm.sample(jax.random.key(0), params, 1000)
        >>> x.shape, round(float(x[:, 0].mean()))
        ((1000, 2), 2)
    """
    key, params, n = as_key(key), validate_params(params, None), as_count("n", n)
    check_sample_memory(n, params.means.shape[1], params.means.dtype)
    return _draw_rows(key, params, n=n)


def n_parameters(params: Params) -> int:
    """Count the free parameters in the weights, the means and the covariances.

    Args:
        params: The mixture.

    Returns:
        The count, a Python integer.

    Raises:
        ValueError: If the shapes in `params` are invalid.

    Examples:
        >>> means = np.array([[0.0, 0.0], [4.0, 0.0]])
        >>> params = gmm.Params(np.zeros(2), means, np.ones((2, 2)))
        >>> gmm.n_parameters(params)  # 1 weight, 4 means and 4 variances
        9
    """
    params = validate_params(params, None)
    k, d = params.means.shape
    return k - 1 + k * d + len(params.scales) * count_scale_parameters(params)


def bic(params: Params, x: Data, *, sample_weight: Data | None = None) -> Float[Array, ""]:
    """Compute the Bayesian information criterion (BIC). Lower is better.

    Args:
        params: The mixture.
        x: The data, of shape `(n, d)`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        The scalar `2 * n * loss + log(n) * n_parameters`.

    Raises:
        ValueError: If the arguments' shapes are invalid or do not match.

    Examples:
        >>> means = np.array([[0.0, 0.0], [4.0, 0.0]])
        >>> params = gmm.Params(np.zeros(2), means, np.ones((2, 2)))
        >>> round(float(gmm.bic(params, [[0, 0], [2, 0]])), 1)
        19.0

    References:
        Schwarz (1978). Estimating the dimension of a model.
    """
    return _compute_criterion("bic", *validate_inputs(params, x, sample_weight))


def aic(params: Params, x: Data, *, sample_weight: Data | None = None) -> Float[Array, ""]:
    """Compute Akaike's information criterion (AIC). Lower is better.

    Args:
        params: The mixture.
        x: The data, of shape `(n, d)`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        The scalar `2 * n * loss + 2 * n_parameters`.

    Raises:
        ValueError: If the arguments' shapes are invalid or do not match.

    Examples:
        >>> means = np.array([[0.0, 0.0], [4.0, 0.0]])
        >>> params = gmm.Params(np.zeros(2), means, np.ones((2, 2)))
        >>> round(float(gmm.aic(params, [[0, 0], [2, 0]])), 1)
        30.7

    References:
        Akaike (1974). A new look at the statistical model identification.
    """
    return _compute_criterion("aic", *validate_inputs(params, x, sample_weight))


def _as_resp(resp: Data, params: Params, rows: Rows) -> Array:
    return jnp.asarray(as_per_row("resp", resp, (rows.n, len(params.means))), rows.dtype)


def _pad_components(params: Params) -> Params:
    """Append inactive components, so that mixtures of similar k share a program."""
    params, k = fetch_to_host(params), len(params.means)
    index = np.arange(get_component_capacity(k))
    padded = Params(*(a[np.minimum(index, k - 1)] if len(a) == k else a for a in params))
    return mask_inactive(padded, cast(Array, index < k))


@compiled_per_row
def _predict_labels(params: Params, rows: Rows) -> Array:
    def predict_block(density: Density, block: Block) -> Array:
        log_odds = compute_log_odds(density, block.x)
        return jnp.where(jnp.isnan(log_odds).any(0), -1, lax.argmax(log_odds, 0, jnp.int32))

    density = Density.from_params(params)
    return map_rows(predict_block, density, rows, size=density.block_size)


@compiled_per_row
def _compute_log_probs(params: Params, rows: Rows) -> Array:
    def evaluate_block(density: Density, block: Block) -> Array:
        log_joints = compute_log_joints(density, whiten_rows(density, block.x))
        return compute_posterior(log_joints)[0]

    density = Density.from_params(params)
    return map_rows(evaluate_block, density, rows, size=density.block_size)


@compiled_with_padding
def _compute_loss(params: Params, rows: Rows) -> Array:
    return -rows.compute_mean(_compute_log_probs(params, rows))


def _compute_criterion(criterion: str, params: Params, rows: Rows) -> Array:
    mean_loss, parameter_count = _compute_loss(params, rows), float(n_parameters(params))
    return compute_criterion(mean_loss, parameter_count, rows, criterion=criterion)


@compiled_per_row
def _compute_responsibilities(params: Params, rows: Rows) -> Array:
    def evaluate_block(density: Density, block: Block) -> Array:
        return compute_posterior(compute_log_odds(density, block.x))[1].T

    density = Density.from_params(params)
    return map_rows(evaluate_block, density, rows, size=density.block_size)


@compiled
def _compute_elbo(params: Params, rows: Rows, resp: Array) -> Array:
    def sum_block(density: Density, block: Block, resp: Array) -> Array:
        resp = resp.T
        log_joints = compute_log_joints(density, whiten_rows(density, block.x))
        terms = resp * (log_joints - jnp.log(jnp.where(resp == 0, 1, resp)))
        return block.weight @ jnp.where(resp == 0, 0, terms).sum(0)

    density = Density.from_params(params)
    return average_rows(sum_block, density, rows, resp, size=density.block_size)


@compiled
def _update_params(params: Params, rows: Rows, resp: Array | None) -> Params:
    """Run the M-step for `resp`, which defaults to the responsibilities of `params`."""
    params, columns = canonicalize_params(params), compute_column_statistics(rows)
    # The old means may be far from the new ones, and second moments about them would suffer
    # from cancellation. So a first pass finds the new means.
    moments = sum_moments_about(params, params, rows, resp)
    centered = params._replace(means=params.means + compute_mean_changes(params, moments))
    next_params = run_m_step(centered, sum_moments_about(centered, params, rows, resp))
    context = Context.from_statistics(rows, columns, RobustScale.from_data(rows))
    next_params, _ = apply_floor(next_params, context)
    return mask_invalid_result(next_params, columns.fault)


@compiled
def _draw_rows(key: PRNGKeyArray, params: Params, *, n: int) -> Float[Array, "n d"]:
    def transform_block(params: Params, noise: Block, labels: Array) -> Array:
        scale_index = labels % len(params.scales)  # 0 for a tied covariance
        return params.means[labels] + _scale_noise(params.scales, scale_index, noise.x)

    params = canonicalize_params(params)
    k, d = params.means.shape
    label_key, noise_key = jax.random.split(key)
    labels = jax.random.choice(label_key, k, (n,), p=params.weights)
    noise = jax.random.normal(noise_key, (n, d), params.means.dtype)
    min_rows = max(_MIN_SAMPLE_BLOCK_ROWS, _SAMPLE_ROWS_PER_FACTOR * len(params.scales))
    size = get_rows_per_block(4 * d, min_rows)
    return map_rows(transform_block, params, Rows(noise), labels, size=size)


def _scale_noise(
    scales: Array, index: Int[Array, " b"], noise: Float[Array, "b d"]
) -> Float[Array, "b d"]:
    """Multiply row i of `noise` by `scales[index[i]]`."""
    (b, d), k = noise.shape, len(scales)
    if not is_dense(scales):
        return scales[index] * noise
    # Pack the rows that share a factor into groups of equal size, for one batched matmul.
    # That is 2.6x faster on 200,000 x 48 than copying a factor for each row.
    group_size, order = max(1, b // (_GROUPS_PER_FACTOR * k)), jnp.argsort(index)
    padding = -jnp.bincount(index, length=k) % group_size
    position = jnp.zeros_like(order).at[order].set(jnp.arange(b))
    group, slot = jnp.divmod(position + (jnp.cumsum(padding) - padding)[index], group_size)
    group_count = b // group_size + k
    group_index = jnp.zeros(group_count, index.dtype).at[group].set(index)
    packed = jnp.zeros((group_count, group_size, d), noise.dtype).at[group, slot].set(noise)
    return (packed @ scales[group_index].mT)[group, slot]
