"""The public functions of a factor model: densities, EM steps, scores and criteria."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import as_count, as_key
from jaxunsup._engine.data.inputs import Data, as_per_row, as_scores, require_columns
from jaxunsup._engine.data.padding import compiled_per_row, compiled_with_padding
from jaxunsup._engine.data.reduction import get_rows_per_block, map_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.linalg.affine import decode, encode
from jaxunsup._engine.linalg.dense import compute_right_inverse
from jaxunsup._engine.memory import check_sample_memory
from jaxunsup._engine.stats.criteria import compute_criterion
from jaxunsup.fa._em import Projection, compute_m_step, compute_textbook_step, infer_factors
from jaxunsup.fa._params import (
    Params,
    as_noise_floor,
    count_degrees_of_freedom,
    validate_inputs,
    validate_params,
)


class Posterior(NamedTuple):
    """The Gaussian posterior over the factors of each row.

    Attributes:
        means: The posterior mean for each row, of shape `(n, k)`.
        covariance: The posterior covariance, which all rows share, of shape `(k, k)`.
    """

    means: Float[Array, "n k"]
    covariance: Float[Array, "k k"]


def log_prob(params: Params, x: Data) -> Float[Array, " n"]:
    """Compute the log-density of each row.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.

    Returns:
        The log-densities, of shape `(n,)`.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> params = fa.Params(np.zeros(2), np.ones((2, 1)), np.ones(2))
        >>> print(np.array(fa.log_prob(params, [[0.0, 0.0], [3.0, 3.0]])).round(2))
        [-2.39 -5.39]
    """
    return _compute_log_prob(*validate_inputs(params, x))


@compiled_per_row
def _compute_log_prob(params: Params, rows: Rows) -> Array:
    def compute_block(projection: Projection, block: Block) -> Array:
        squared_distances = infer_factors(projection, block).squared_distances
        return projection.log_density_at_mean - squared_distances / 2

    projection = Projection.from_params(params)
    return map_rows(compute_block, projection, rows, size=get_rows_per_block(rows.d))


def loss(params: Params, x: Data, *, sample_weight: Data | None = None) -> Float[Array, ""]:
    """Compute the negative mean log-likelihood, which the fits minimize.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        The scalar loss, in nats per row.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> params = fa.Params(np.zeros(2), np.ones((2, 1)), np.ones(2))
        >>> round(float(fa.loss(params, [[0.0, 0.0], [3.0, 3.0]])), 2)
        3.89
    """
    return compute_loss(*validate_inputs(params, x, sample_weight))


@compiled_with_padding
def compute_loss(params: Params, rows: Rows) -> Array:
    return -rows.compute_mean(_compute_log_prob(params, rows))


def e_step(params: Params, x: Data) -> Posterior:
    """Compute the posterior over the factors of each row.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.

    Returns:
        A `Posterior` with `means` of shape `(n, k)` and `covariance` of shape `(k, k)`.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> params = fa.Params(np.zeros(2), np.ones((2, 1)), np.ones(2))
        >>> means, covariance = fa.e_step(params, [[3.0, 3.0], [-3.0, 0.0]])
        >>> print(np.array(means)[:, 0].round(2), np.array(covariance).round(2))
        [ 2. -1.] [[0.33]]
    """
    return _compute_posterior(*validate_inputs(params, x))


@compiled
def _compute_posterior(params: Params, rows: Rows) -> Posterior:
    means = _compute_posterior_means(params, rows)
    return Posterior(means, Projection.from_params(params).posterior_covariance)


def m_step(
    params: Params,
    x: Data,
    posterior: tuple[Data, Data],
    *,
    noise_floor: ArrayLike | None = None,
    sample_weight: Data | None = None,
) -> Params:
    """Update the params by regressing the columns on the factors.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.
        posterior: The result of `e_step`: means of shape `(n, k)` and a covariance of shape
            `(k, k)`.
        noise_floor: The minimum noise variance, as for `fit`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        The updated `Params`, with the shapes of `params`.

    Raises:
        ValueError: If the shapes of the arguments do not match, or `noise_floor` is not in
            [0, 1).

    Examples:
        >>> params = fa.Params(np.zeros(2), np.ones((2, 1)), np.ones(2))
        >>> x = np.array([[3.0, 3.0], [-3.0, -3.0]])
        >>> updated = fa.m_step(params, x, fa.e_step(params, x))
        >>> print(np.array(updated.loadings)[:, 0].round(2))
        [1.38 1.38]

    References:
        Rubin and Thayer (1982). EM algorithms for ML factor analysis.
    """
    params, rows = validate_inputs(params, x, sample_weight)
    if not isinstance(posterior, tuple | list) or len(posterior) != 2:
        raise ValueError(
            "posterior must be the pair (means, covariance) that e_step returns."
        )
    k, dtype = params.loadings.shape[1], rows.dtype
    means = jnp.asarray(as_per_row("posterior.means", posterior[0], (rows.n, k)), dtype)
    cov = jnp.asarray(as_per_row("posterior.covariance", posterior[1], (k, k)), dtype)
    return compute_m_step(rows, means, cov, as_noise_floor(noise_floor, dtype))


def step(
    params: Params,
    x: Data,
    *,
    noise_floor: ArrayLike | None = None,
    sample_weight: Data | None = None,
) -> Params:
    """Run one iteration of textbook EM: `e_step`, then `m_step`.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.
        noise_floor: The minimum noise variance, as for `fit`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        The updated `Params`, with the shapes of `params`.

    Raises:
        ValueError: If the shapes of the arguments do not match, or `noise_floor` is not in
            [0, 1).

    Examples:
        >>> params = fa.Params(np.zeros(2), np.ones((2, 1)), np.ones(2))
        >>> updated = fa.step(params, [[3.0, 3.0], [-3.0, -3.0]])
        >>> print(np.array(updated.noise).round(2))
        [0.69 0.69]

    References:
        Rubin and Thayer (1982). EM algorithms for ML factor analysis.
    """
    params, rows = validate_inputs(params, x, sample_weight)
    return compute_textbook_step(params, rows, as_noise_floor(noise_floor, rows.dtype))


def transform(params: Params, x: Data) -> Float[Array, "n k"]:
    """Compute factor scores as posterior means, which R calls "regression" scores.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.

    Returns:
        The scores, of shape `(n, k)`.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> params = fa.Params(np.zeros(2), np.ones((2, 1)), np.ones(2))
        >>> print(np.array(fa.transform(params, [[3.0, 3.0], [-3.0, 0.0]]))[:, 0].round(2))
        [ 2. -1.]
    """
    return _compute_posterior_means(*validate_inputs(params, x))


@compiled_per_row
def _compute_posterior_means(params: Params, rows: Rows) -> Array:
    return map_rows(
        lambda projection, block: infer_factors(projection, block).factors,
        Projection.from_params(params),
        rows,
        size=get_rows_per_block(rows.d),
    )


def bartlett_scores(params: Params, x: Data) -> Float[Array, "n k"]:
    """Compute factor scores by weighted least squares, which does not shrink them to 0.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.

    Returns:
        The scores, of shape `(n, k)`.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> params = fa.Params(np.zeros(2), np.ones((2, 1)), np.ones(2))
        >>> scores = fa.bartlett_scores(params, [[3.0, 3.0], [-3.0, 0.0]])
        >>> print(np.array(scores)[:, 0].round(2))
        [ 3.  -1.5]

    References:
        Bartlett (1937). The statistical conception of mental factors.
    """
    return _compute_bartlett_scores(*validate_inputs(params, x))


@compiled_per_row
def _compute_bartlett_scores(params: Params, rows: Rows) -> Array:
    deviation = jnp.sqrt(params.noise)[:, None]
    coefficients = compute_right_inverse((params.loadings / deviation).T)[0] / deviation
    return encode(rows, coefficients.T, params.mean)


def inverse_transform(params: Params, z: Data) -> Float[Array, "n d"]:
    """Compute the expected rows for factor scores: `mean + z @ loadings.T`.

    Args:
        params: The model.
        z: The factor scores, of shape `(n, k)`.

    Returns:
        The expected rows, of shape `(n, d)`.

    Raises:
        ValueError: If the shapes of `params` and `z` do not match.

    Examples:
        >>> params = fa.Params(np.zeros(2), np.ones((2, 1)), np.ones(2))
        >>> fa.inverse_transform(params, [[2.0], [-1.0]]).tolist()
        [[2.0, 2.0], [-1.0, -1.0]]
    """
    scores = as_scores("z", z)
    params = validate_params(params, scores.dtype)
    require_columns(scores, params.loadings.shape[1], "z")
    return decode(scores, params.loadings.T, params.mean)


def sample(key: PRNGKeyArray, params: Params, n: int) -> Float[Array, "n d"]:
    """Draw rows from the model.

    Args:
        key: The PRNG key.
        params: The model.
        n: The number of rows. It is static under `jit`.

    Returns:
        The rows, of shape `(n, d)`.

    Raises:
        ValueError: If `n` is not a positive integer, or the rows would not fit in memory.

    Examples:
        >>> params = fa.Params(np.zeros(2), np.ones((2, 1)), np.ones(2))
        >>> x = fa.sample(jax.random.key(0), params, 1000)
        >>> print(np.cov(np.array(x).T).round())
        [[2. 1.]
         [1. 2.]]
    """
    params, n = validate_params(params, None), as_count("n", n)
    check_sample_memory(n, len(params.mean), params.mean.dtype)
    return _draw_rows(as_key(key), params, n=n)


@compiled
def _draw_rows(key: PRNGKeyArray, params: Params, *, n: int) -> Array:
    d, k = params.loadings.shape
    samples = jax.random.normal(key, (n, k + d), params.loadings.dtype)
    z, noise = jnp.split(samples, [k], axis=1)
    return params.mean[None] + z @ params.loadings.T + noise * jnp.sqrt(params.noise)[None]


def n_parameters(params: Params) -> int:
    """Count the free parameters in the mean, the loadings and the noise.

    Args:
        params: The model.

    Returns:
        `2 d + d k - k (k - 1) / 2`, since a rotation of the factors leaves the model
        unchanged. It is capped at the count of a Gaussian with a full covariance.

    Examples:
        >>> fa.n_parameters(fa.Params(np.zeros(4), np.ones((4, 1)), np.ones(4)))
        12
    """
    d, k = validate_params(params, None).loadings.shape
    return d + d * (d + 1) // 2 - max(0, count_degrees_of_freedom(d, k))


def bic(params: Params, x: Data, *, sample_weight: Data | None = None) -> Float[Array, ""]:
    """Compute the Bayesian information criterion. Lower is better.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        The scalar `2 n loss + n_parameters log(n)`, where `n` is the total weight,
        or the number of rows of positive weight if that is larger.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> params = fa.Params(np.zeros(2), np.ones((2, 1)), np.ones(2))
        >>> round(float(fa.bic(params, [[0.0, 0.0], [3.0, 3.0]])), 1)
        19.0

    References:
        Schwarz (1978). Estimating the dimension of a model.
    """
    return _compute_criterion("bic", *validate_inputs(params, x, sample_weight))


def aic(params: Params, x: Data, *, sample_weight: Data | None = None) -> Float[Array, ""]:
    """Compute Akaike's information criterion. Lower is better.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        The scalar `2 n loss + 2 n_parameters`, where `n` is the total weight,
        or the number of rows of positive weight if that is larger.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> params = fa.Params(np.zeros(2), np.ones((2, 1)), np.ones(2))
        >>> round(float(fa.aic(params, [[0.0, 0.0], [3.0, 3.0]])), 1)
        25.5

    References:
        Akaike (1974). A new look at the statistical model identification.
    """
    return _compute_criterion("aic", *validate_inputs(params, x, sample_weight))


def _compute_criterion(name: str, params: Params, rows: Rows) -> Array:
    return compute_criterion(
        compute_loss(params, rows), float(n_parameters(params)), rows, criterion=name
    )
