"""The sweep over k: fit each k, score each fit, and choose the best."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import digamma
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxunsup import fa, ica, kmeans, pca, zca
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import as_choice, as_count, as_key
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.sampling import sample_evenly
from jaxunsup._engine.data.sharding import split_rows
from jaxunsup._engine.faults import Cause, Fault
from jaxunsup._engine.result import Fit, FitWarning, check_if_concrete, raise_if_invalid
from jaxunsup._engine.stats.criteria import compute_criterion
from jaxunsup._engine.tracing import is_traced
from jaxunsup.kmeans._assignment import assign_labels
from jaxunsup.kmeans._params import convert_to_metric
from jaxunsup.metrics._silhouette import compute_mean_silhouette

Criterion = Literal["bic", "aic", "silhouette", "held-out"]

# The model function that each criterion requires. The first available one is the default.
_REQUIRED_FUNCTIONS = {
    "bic": "n_parameters",
    "aic": "n_parameters",
    "silhouette": "predict",
    "held-out": "loss",
}
# These degeneracies leave the params usable, so the fit can still be chosen.
_FLOOR_CAUSES = Cause.NOISE_ON_FLOOR, Cause.REDUNDANT_COLUMN, Cause.COLLAPSED
# The silhouette takes quadratic time, so data with over twice this many rows is sampled.
_SILHOUETTE_SAMPLE_SIZE = 8192
# With at least this many rows per factor, BIC and AIC need no correction for noise.
_MIN_ROWS_PER_FACTOR = 3
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sweep[P]:
    """The result of `sweep` over m values of k. Like a `Fit`, it is a pytree.

    Attributes:
        ks: The m values of k, in the order given.
        criterion: The name of the criterion in `scores`.
        scores: The score of each k, of shape `(m,)`. A higher silhouette is better; for
            the other criteria, lower is better.
        fits: The m fits, each on all the rows.
        sound: Whether each fit is eligible to be chosen, of shape `(m,)`. A fit is not
            eligible if it has an empty cluster, if it has more factors than the columns
            identify or the rows support, or if it is a mixture that outscores the chosen
            one only before its `penalty` is added.
        best_k: The k of the eligible fit with the best score, an integer scalar.
    """

    ks: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    criterion: str = dataclasses.field(metadata=_STATIC)
    scores: Float[Array, " m"]
    fits: tuple[Fit[P], ...]
    sound: Bool[Array, " m"]
    best_k: Int[Array, ""]

    @property
    def best_fit(self) -> Fit[P]:
        """The fit for `best_k`. Its shapes depend on `best_k`, so read it outside `jit`."""
        return self.fits[self.ks.index(int(self.best_k))]


def sweep(
    model: Any,
    key: PRNGKeyArray,
    x: Data,
    ks: Iterable[int],
    *,
    criterion: Criterion | None = None,
    folds: int = 5,
    sample_weight: Data | None = None,
    **options: Any,
) -> Sweep[Any]:
    """Fit a model for each k, score each fit, and choose the best k.

    Only the chosen fit can emit a `FitWarning`.

    Args:
        model: The module `kmeans`, `gmm` or `fa`, an `extend.EMModel`, or your own module
            with the same functions.
        key: The random key for the initial params and the folds.
        x: The data, of shape `(n, d)`.
        ks: The values of k to try, such as `range(2, 11)`.
        criterion: `"bic"` (the default for mixtures and factor analysis), `"aic"`,
            `"silhouette"` (the default for K-means) or `"held-out"`, which is the loss
            per row under cross-validation. Above 16,384 rows, the silhouette is computed
            on a sample of 8,192.
        folds: The number of folds for `"held-out"`. Each adds one fit for each k.
        sample_weight: How many times each row counts, of shape `(n,)`.
        **options: Options for the model's `fit`, such as `n_init` or `covariance`.

    Returns:
        A `Sweep`, with `scores` and `sound` of shape `(len(ks),)`, one of `fits` for each
        k, and the scalar `best_k`.

    Raises:
        ValueError: If `model` does not support `criterion`, `ks` is empty or repeats a
            value, `folds` is not between 2 and n, or the model's `fit` rejects `x`, a k
            or an option.

    Examples:
        >>> noise = np.random.default_rng(0).normal(size=(400, 2))
        >>> x = noise + np.repeat([[0, 0], [9, 9]], [100, 300], axis=0)
        >>> result = selection.sweep(gmm, jax.random.key(0), x, [1, 2, 3])
        >>> result.criterion, int(result.best_k)
        ('bic', 2)

    References:
        Schwarz (1978). Estimating the dimension of a model.

        Akaike (1974). A new look at the statistical model identification.

        Rousseeuw (1987). Silhouettes: a graphical aid to the interpretation and
        validation of cluster analysis.
    """
    key, rows, ks = as_key(key), as_rows(x, sample_weight), _as_ks(ks)
    _validate_model(model, options)
    criterion_name = _as_criterion(model, criterion, ks)
    rows = dataclasses.replace(rows, x=jnp.asarray(rows.x))  # Transfer the rows only once.
    if criterion_name == "held-out":
        if not 2 <= as_count("folds", folds) <= rows.n:
            raise ValueError(f"folds must be from 2 to the {rows.n} rows, not {folds}.")
        # With explicit weights, these fits share their programs with those of the folds.
        rows = _with_weights(rows, _get_weights(rows))
    fits = _fit_each(model, key, rows, ks, options)
    raise_if_invalid(fits[0].fault)

    is_supported: Bool[ArrayLike, "*m"] = True
    if criterion_name == "held-out":
        scores = _compute_held_out_losses(model, key, rows, ks, folds, options)
    elif criterion_name == "silhouette":
        scores = _compute_silhouettes(model, fits, rows, max(ks), options)
    else:
        counts = np.array([model.n_parameters(fit.params) for fit in fits], rows.dtype)
        losses = jnp.stack([fit.loss for fit in fits])
        scores = compute_criterion(losses, counts, rows, criterion=criterion_name)
    if model is fa and criterion_name != "held-out":
        is_supported = _find_supported_factor_counts(scores, rows, ks=ks)

    penalties, maximize = None, criterion_name == "silhouette"
    if fits[0].penalty is not None and not maximize:
        fit_penalties = [fit.penalty for fit in fits]
        penalties = _scale_penalties(fit_penalties, rows, criterion=criterion_name)
    faults = [fit.fault for fit in fits]
    is_eligible, best_k = _choose_k(
        scores, penalties, faults, is_supported, ks=ks, maximize=maximize
    )
    result = Sweep(ks, criterion_name, scores, tuple(fits), is_eligible, best_k)
    if not is_traced(best_k):
        check_if_concrete(result.best_fit)
    return result


# Arguments


def _as_ks(ks: Any) -> tuple[int, ...]:
    if is_traced(ks) or not np.iterable(ks):
        raise ValueError(f"ks must be static integers, such as range(2, 11), not {ks!r}.")
    values = ks.tolist() if hasattr(ks, "tolist") else ks
    ks = tuple(as_count("Each of ks", k) for k in values)
    if not ks or len(set(ks)) < len(ks):
        raise ValueError(f"ks must contain at least one k and no duplicates, not {ks}.")
    return ks


def _validate_model(model: Any, options: dict[str, Any]) -> None:
    if any(model is module for module in (pca, ica, zca)):
        raise ValueError(
            f"The losses of {model.__name__} can't be compared across k. Use "
            "selection.parallel_analysis or selection.k_for_variance."
        )
    is_estimator = hasattr(model, "get_params")
    if not hasattr(model, "fit") or is_estimator or not _list_criteria(model):
        raise ValueError(f"model must be a module such as jaxunsup.gmm, not {model!r}.")
    try:
        inspect.signature(model.fit).bind(None, None, None, **options)
    except TypeError as error:
        raise ValueError(f"sweep passes its other options to fit, which {error}.") from None


def _list_criteria(model: Any) -> list[str]:
    return [
        name for name, function in _REQUIRED_FUNCTIONS.items() if hasattr(model, function)
    ]


def _as_criterion(model: Any, criterion: str | None, ks: tuple[int, ...]) -> str:
    choices = _list_criteria(model)
    name = as_choice("criterion", choices[0] if criterion is None else criterion, choices)
    if name == "silhouette" and 1 in ks:
        raise ValueError("The silhouette is undefined for k=1: start ks at 2.")
    return name


# Fits


def _fit_each(
    model: Any, key: PRNGKeyArray, rows: Rows, ks: tuple[int, ...], options: dict[str, Any]
) -> list[Fit[Any]]:
    """Return the fits in the order of `ks`, without warnings."""
    if hasattr(model, "_fit_each"):  # The fit driver shares programs between values of k.
        return model._fit_each(key, rows, ks, **options)
    options = options | _get_weight_option(rows)
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        return [model.fit(key, rows.x, k, **options) for k in ks]


def _bind_options(
    function: Callable[..., Any], options: dict[str, Any]
) -> Callable[..., Any]:
    """Bind those of the fit's `options` that `function` also accepts, such as `metric`."""
    names = inspect.signature(function).parameters.keys() & options.keys()
    return functools.partial(function, **{name: options[name] for name in names})


def _get_weight_option(rows: Rows) -> dict[str, Array]:
    if rows.weight is None:
        return {}
    return {"sample_weight": rows.weight / rows.get_unit_weight()}


def _with_weights(rows: Rows, weight: Float[Array, " n"]) -> Rows:
    return dataclasses.replace(rows, weight=weight, weight_unit=1 / rows.get_unit_weight())


_get_weights = compiled(Rows.get_weights)


# Scores


def _compute_silhouettes(
    model: Any, fits: list[Fit[Any]], rows: Rows, max_k: int, options: dict[str, Any]
) -> Float[Array, " m"]:
    if rows.n > 2 * _SILHOUETTE_SAMPLE_SIZE:
        rows = _sample_rows(rows)
    rows = convert_to_metric(rows, options.get("metric", "euclidean"))
    if model is kmeans:
        labelings = _assign_each([fit.params.centroids for fit in fits], rows)
    else:
        predict = _bind_options(model.predict, options)
        labelings = [predict(fit.params, rows.x) for fit in fits]
    return jnp.stack(
        [compute_mean_silhouette(rows, labels, k=max_k) for labels in labelings]
    )


@compiled
def _assign_each(codebooks: list[Array], rows: Rows) -> list[Array]:
    """Run `kmeans.predict` for every k in one program, to shorten the first sweep."""
    max_k = max(map(len, codebooks))
    # A short codebook is padded with copies of its last centroid.
    padded = jnp.stack(
        [jnp.pad(each, ((0, max_k - len(each)), (0, 0)), "edge") for each in codebooks]
    )
    labels = lax.map(lambda centroids: assign_labels(centroids, rows), padded)
    return [jnp.minimum(labels[i], len(each) - 1) for i, each in enumerate(codebooks)]


@compiled
def _sample_rows(rows: Rows) -> Rows:
    return Rows(sample_evenly(rows, _SILHOUETTE_SAMPLE_SIZE))


def _compute_held_out_losses(
    model: Any,
    key: PRNGKeyArray,
    rows: Rows,
    ks: tuple[int, ...],
    folds: int,
    options: dict[str, Any],
) -> Float[Array, " m"]:
    """Return the cross-validated loss per row for each k."""
    compute_loss = _bind_options(model.loss, options)
    scores = jnp.zeros(len(ks), rows.dtype)
    for fold_index in range(folds):
        weights = _split_weights(key, rows, fold_index, folds=folds)
        training, held_out = (_with_weights(rows, weight) for weight in weights)
        weight_option = _get_weight_option(held_out)
        fits = _fit_each(model, key, training, ks, options)
        losses = jnp.stack(
            [compute_loss(fit.params, rows.x, **weight_option) for fit in fits]
        )
        # The K-means loss is a sum over rows, and the other models' losses are means.
        weight = held_out.get_unit_weight() if model is kmeans else held_out.sum_weights()
        losses = jnp.where(held_out.count_rows() > 0, losses, 0)
        scores += losses * (weight / rows.sum_weights())
    return scores


@compiled
def _split_weights(
    key: PRNGKeyArray, rows: Rows, fold_index: int, *, folds: int
) -> tuple[Array, Array]:
    """Return the training weights and the held-out weights of one fold."""
    row_folds = split_rows(jax.random.permutation(key, rows.n) % folds, rows.layout)
    held_out = jnp.where(row_folds == fold_index, rows.get_weights(), 0)
    return rows.get_weights() - held_out, held_out


# The choice of k


@compiled
def _choose_k(
    scores: Float[Array, " m"],
    penalties: Float[Array, " m"] | None,
    faults: list[Fault],
    is_supported: Bool[ArrayLike, "*m"],
    *,
    ks: tuple[int, ...],
    maximize: bool,
) -> tuple[Bool[Array, " m"], Int[Array, ""]]:
    """Return which fits are eligible, and the best k.

    A fit that outscores the best one only before `penalties` are added is not eligible.
    """
    causes = jnp.stack([fault.cause for fault in faults])
    is_finite, costs = jnp.isfinite(scores), -scores if maximize else scores
    is_on_floor = jnp.isin(causes, np.array(_FLOOR_CAUSES, np.int32))
    is_usable = (causes <= Cause.OUT_OF_ITERATIONS) | is_on_floor
    is_eligible = is_finite & is_supported & is_usable
    is_eligible = jnp.where(is_eligible.any(), is_eligible, is_finite)
    penalized_costs = costs if penalties is None else costs + penalties
    best = jnp.argmin(jnp.where(is_eligible, penalized_costs, jnp.inf))
    return is_eligible & (costs >= costs[best]), jnp.array(ks, jnp.int32)[best]


@compiled
def _scale_penalties(penalties: list[Any], rows: Rows, *, criterion: str) -> Array:
    """Return the positive part of each fit's `penalty`, in the unit of `criterion`."""
    scale = 1 if criterion == "held-out" else 2 * rows.count_observations()
    return scale * jnp.maximum(jnp.stack(penalties), 0)


@compiled
def _find_supported_factor_counts(
    scores: Array, rows: Rows, *, ks: tuple[int, ...]
) -> Bool[Array, " m"]:
    """Return whether the rows support each number of factors.

    As k approaches the number of rows, BIC and AIC decrease even on pure noise. So a large
    k is supported only up to the k that scores best after that decrease is added back.
    """
    k, n = jnp.array(ks, rows.dtype), rows.count_rows()
    dof = n - 1 - k  # of the chi-squared distribution of a column's residual variance
    noise_gain = -rows.count_observations() * rows.d * digamma(dof / 2)
    corrected = jnp.where((dof > 0) & jnp.isfinite(scores), scores + noise_gain, jnp.inf)
    return (_MIN_ROWS_PER_FACTOR * k <= n) | (k <= k[jnp.argmin(corrected)])
