"""`EMModel`, and the adapter through which the fit driver calls the user's functions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import apply_precision, as_count, as_key
from jaxunsup._engine.data.batches import Batches
from jaxunsup._engine.data.inputs import Data, as_rows, as_rows_of_unknown_scale
from jaxunsup._engine.data.padding import compiled_per_row, compiled_with_padding
from jaxunsup._engine.data.reduction import map_rows
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.sampling import sample_evenly
from jaxunsup._engine.data.sharding import replicate
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.precision import Precision
from jaxunsup._engine.result import Fit, check_if_concrete
from jaxunsup._engine.solvers import driver
from jaxunsup._engine.solvers.driver import Options, open_stream
from jaxunsup._engine.solvers.em import Step
from jaxunsup._engine.solvers.model import Move, Problem, SearchLimits
from jaxunsup._engine.solvers.search import choose_repetition_count
from jaxunsup._engine.tracing import pytree_dataclass, static_field
from jaxunsup.extend._functions import get_block_size, sum_over_rows
from jaxunsup.extend._pytrees import (
    PytreeEM,
    cast_floats,
    check_same_structure,
    is_float,
    measure_step,
)

_MAX_INIT_ROWS = 4096  # `init_params` and `propose` get one array, copied to every device.
_MIN_N_INIT, _MAX_N_INIT = 2, 12  # the default `n_init` on large and on small data
# The cost of the user's functions is unknown. These are the multiply-adds per entry of `x`
# and component that are assumed for the default `n_init` and for scheduling iterations.
_RESTART_COST, _PASS_COST = 8, 16
_MAX_FAILURES = 6  # consecutive failed moves that end the local search
_MAX_MOVES_PER_COMPONENT = 8  # It bounds a search whose moves keep succeeding.


@dataclasses.dataclass(frozen=True)
class EMModel:
    """A custom model that is fitted by expectation-maximization (EM).

    It has the functions of the built-in models as methods. The functions that define it
    must be traceable by JAX. `params` is any pytree with at least one float array.

    Attributes:
        init_params: `(key, x, sample_weight, k) -> params`, the initial params of one
            restart. `x` is the data, `(n, d)`, or a sample of 4,096 rows if n is larger.
        compute_statistics: `(params, x, sample_weight) -> (loss, statistics)`, the E-step
            on one block of rows. Both are weighted sums: a scalar and any pytree. Multiply
            each row's terms by its weight, because padding rows have weight 0.
        update_params: `(params, statistics) -> params`, the M-step. `statistics` is summed
            over all blocks and divided by the total weight.
        encode: `params -> coordinates`, an unconstrained parameterization, such as the
            logarithms of positive values. Together with `decode` it enables acceleration.
        decode: `coordinates -> params`, the inverse of `encode`.
        propose: `(key, params, x, sample_weight) -> params`, a perturbation of the best
            params so far. It enables a local search after the restarts.
        predict_labels: `(params, x) -> labels` for one block of rows. It enables `predict`.
        count_parameters: `params -> int`. It enables `n_parameters`, and BIC and AIC in
            `selection.sweep`. For those, the loss must be a negative log-likelihood.

    Raises:
        ValueError: If an argument is not callable, or if only one of `encode` and `decode`
            is given.

    References:
        Dempster, Laird and Rubin (1977). Maximum likelihood from incomplete data via the
        EM algorithm.
    """

    init_params: Callable[[PRNGKeyArray, Array, Array, int], Any]
    compute_statistics: Callable[[Any, Array, Array], tuple[Array, Any]]
    update_params: Callable[[Any, Any], Any]
    _: dataclasses.KW_ONLY
    encode: Callable[[Any], Any] | None = None
    decode: Callable[[Any], Any] | None = None
    propose: Callable[[PRNGKeyArray, Any, Array, Array], Any] | None = None
    predict_labels: Callable[[Any, Array], Array] | None = None
    count_parameters: Callable[[Any], int] | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not callable(value) and not (field.kw_only and value is None):
                raise ValueError(f"{field.name} must be a function, not {value!r}.")
        if (self.encode is None) != (self.decode is None):
            raise ValueError("Pass both encode and decode, or neither.")

    def fit(
        self,
        key: PRNGKeyArray,
        x: Data,
        k: int,
        *,
        n_init: int | None = None,
        max_iter: int | None = None,
        tol: ArrayLike | None = None,
        precision: Precision = "highest",
        progress: bool = False,
        sample_weight: Data | None = None,
    ) -> Fit[Any]:
        """Run EM from `n_init` initial params, and return the fit with the lowest loss.

        Args:
            key: A JAX random key, from which each restart gets its own.
            x: The data, `(n, d)`.
            k: The number of components, which is passed to `init_params`.
            n_init: The number of restarts. The default is 12 on small data, and falls to 2
                on large data.
            max_iter: The maximum number of iterations per restart, by default 2,000.
            tol: EM has converged when no parameter changes by more than this fraction of
                its array's range. The default is 2e-6 in float32 and 1e-7 in float64.
            precision: The matmul precision on an accelerator: `"highest"`, `"high"` or
                `"fastest"`.
            progress: Whether to print the restart, iteration and loss to stderr.
            sample_weight: Non-negative row weights, `(n,)`.

        Returns:
            A `Fit` whose `params` have the structure that `init_params` returns.

        Raises:
            ValueError: If an argument is invalid, or one of the model's functions returns
                the wrong structure. Outside `jit` and `vmap`, also if a row of positive
                weight holds NaN or inf.

        Examples:
            >>> model = jaxunsup.extend.EMModel(
            ...     lambda key, x, w, k: x[0, 0],
            ...     lambda mean, x, w: (w @ (x[:, 0] - mean) ** 2, w @ x[:, 0]),
            ...     lambda mean, next_mean: next_mean,
            ... )
            >>> fit = model.fit(jax.random.key(0), [[1.0], [3], [8]], 1)
            >>> round(float(fit.params), 4)  # the mean
            4.0
        """
        options = n_init, max_iter, tol, precision, progress
        [fit] = self._fit_each(key, as_rows(x, sample_weight), [k], *options)
        return check_if_concrete(fit)

    def fit_from(
        self,
        params: Any,
        x: Data,
        *,
        max_iter: int | None = None,
        tol: ArrayLike | None = None,
        precision: Precision = "highest",
        progress: bool = False,
        sample_weight: Data | None = None,
    ) -> Fit[Any]:
        """Run EM from `params` until it converges, with no restarts or local search.

        Args:
            params: The initial params.
            x: The data, `(n, d)`.
            max_iter: The maximum number of iterations, by default 2,000.
            tol: The convergence tolerance, as in `fit`.
            precision: The matmul precision, as in `fit`.
            progress: Whether to print the iteration and loss to stderr.
            sample_weight: Non-negative row weights, `(n,)`.

        Returns:
            A `Fit` whose `params` have the structure and shapes of the initial ones.

        Raises:
            ValueError: As for `fit`. Outside `jit` and `vmap`, also if `params` is not
                finite.

        Examples:
            >>> model = jaxunsup.extend.EMModel(
            ...     lambda key, x, w, k: x[0, 0],
            ...     lambda mean, x, w: (w @ (x[:, 0] - mean) ** 2, w @ x[:, 0]),
            ...     lambda mean, next_mean: next_mean,
            ... )
            >>> round(float(model.fit_from(0.0, [[1.0], [3], [8]]).params), 4)
            4.0
        """
        rows = apply_precision(as_rows(x, sample_weight), precision)
        options = Options(1, max_iter, tol, progress)
        return driver.fit(_CustomEM(self), None, rows, 1, options, params)

    def fit_stream(
        self,
        key: PRNGKeyArray,
        batches: Batches,
        k: int,
        *,
        n_init: int | None = None,
        max_iter: int | None = None,
        tol: ArrayLike | None = None,
        precision: Precision = "highest",
        progress: bool = False,
        sample_weight: Batches | None = None,
    ) -> Fit[Any]:
        """Fit data larger than memory: run the restarts on a sample, then EM on all rows.

        Args:
            key: A JAX random key, for the sample and the restarts.
            batches: A re-iterable collection of `(n_batch, d)` arrays, a function that
                returns an iterator of them, or one array such as a memory map.
            k: The number of components, which is passed to `init_params`.
            n_init: The number of restarts on the sample, as in `fit`.
            max_iter: The maximum number of iterations on all rows, by default 2,000.
            tol: The convergence tolerance, as in `fit`.
            precision: The matmul precision, as in `fit`.
            progress: Whether to print the row count of each pass to stderr.
            sample_weight: One array of weights for each batch, or one `(n,)` array.

        Returns:
            The `Fit` of the run on all rows.

        Raises:
            ValueError: As for `fit`. Also if `batches` can be read only once or changes
                between passes, or if the call is under a JAX transformation.

        Examples:
            >>> model = jaxunsup.extend.EMModel(
            ...     lambda key, x, w, k: x[0, 0],
            ...     lambda mean, x, w: (w @ (x[:, 0] - mean) ** 2, w @ x[:, 0]),
            ...     lambda mean, next_mean: next_mean,
            ... )
            >>> batches = [np.array([[1.0], [3]]), np.array([[8.0]])]
            >>> round(float(model.fit_stream(jax.random.key(0), batches, 1).params), 4)
            4.0
        """
        options, k = Options(n_init, max_iter, tol, progress), as_count("k", k)
        stream = open_stream(
            key, batches, sample_weight, options, precision, component_count=k
        )
        return driver.fit(self._create_adapter(n_init), key, stream, k, options)

    def init(
        self, key: PRNGKeyArray, x: Data, k: int, *, sample_weight: Data | None = None
    ) -> Any:
        """Validate the data, and call `init_params` on it.

        Args:
            key: A JAX random key.
            x: The data, `(n, d)`.
            k: The number of components.
            sample_weight: Non-negative row weights, `(n,)`.

        Returns:
            The result of `init_params`, with its floats in the working dtype. They are NaN
            if a row of positive weight is not finite.

        Raises:
            ValueError: If an argument is invalid, or `init_params` returns no float array.

        Examples:
            >>> model = jaxunsup.extend.EMModel(
            ...     lambda key, x, w, k: x[0, 0],
            ...     lambda mean, x, w: (w @ (x[:, 0] - mean) ** 2, w @ x[:, 0]),
            ...     lambda mean, next_mean: next_mean,
            ... )
            >>> float(model.init(jax.random.key(0), [[1.0], [3], [8]], 1))
            1.0
        """
        return driver.initialize(_CustomEM(self), key, as_rows(x, sample_weight), k)

    def step(self, params: Any, x: Data, *, sample_weight: Data | None = None) -> Any:
        """Run one iteration of EM, without acceleration.

        Args:
            params: The current params.
            x: The data, `(n, d)`.
            sample_weight: Non-negative row weights, `(n,)`.

        Returns:
            The next params, with the structure and shapes of `params`.

        Raises:
            ValueError: If an argument is invalid, or one of the model's functions returns
                the wrong structure.

        Examples:
            >>> model = jaxunsup.extend.EMModel(
            ...     lambda key, x, w, k: x[0, 0],
            ...     lambda mean, x, w: (w @ (x[:, 0] - mean) ** 2, w @ x[:, 0]),
            ...     lambda mean, next_mean: next_mean,
            ... )
            >>> round(float(model.step(0.0, [[1.0], [3], [8]])), 4)
            4.0
        """
        return _step(_CustomEM(self), params, as_rows_of_unknown_scale(x, sample_weight))

    def loss(
        self, params: Any, x: Data, *, sample_weight: Data | None = None
    ) -> Float[Array, ""]:
        """Compute the weighted mean loss per row.

        Args:
            params: The params to evaluate.
            x: The data, `(n, d)`.
            sample_weight: Non-negative row weights, `(n,)`.

        Returns:
            A scalar: the losses from `compute_statistics`, divided by the total weight.

        Raises:
            ValueError: As for `step`.

        Examples:
            >>> model = jaxunsup.extend.EMModel(
            ...     lambda key, x, w, k: x[0, 0],
            ...     lambda mean, x, w: (w @ (x[:, 0] - mean) ** 2, w @ x[:, 0]),
            ...     lambda mean, next_mean: next_mean,
            ... )
            >>> round(float(model.loss(4.0, [[1.0], [3], [8]])), 2)  # the variance
            8.67
        """
        return _loss(_CustomEM(self), params, as_rows_of_unknown_scale(x, sample_weight))

    @property
    def predict(self) -> Callable[[Any, Data], Array]:
        """The function `predict(params, x)`, which returns each row's label, `(n,)`.

        A model without `predict_labels` has no such attribute.
        """
        if self.predict_labels is None:
            raise AttributeError("predict needs EMModel(..., predict_labels=function).")
        return lambda params, x: _predict(
            params, as_rows_of_unknown_scale(x), predict_labels=self.predict_labels
        )

    @property
    def n_parameters(self) -> Callable[[Any], int]:
        """The function `n_parameters(params)`, which returns the free parameter count.

        A model without `count_parameters` has no such attribute.
        """
        if self.count_parameters is None:
            raise AttributeError(
                "n_parameters needs EMModel(..., count_parameters=function)."
            )
        return self.count_parameters

    def _fit_each(
        self,
        key: PRNGKeyArray,
        rows: Rows,
        ks: Sequence[int],
        n_init: int | None = None,
        max_iter: int | None = None,
        tol: ArrayLike | None = None,
        precision: Precision = "highest",
        progress: bool = False,
    ) -> list[Fit[Any]]:
        """Return an unchecked fit for each of `ks`. `selection.sweep` calls this too."""
        options = Options(n_init, max_iter, tol, progress)
        rows = apply_precision(rows, precision)
        return driver.fit_each(self._create_adapter(n_init), as_key(key), rows, ks, options)

    def _create_adapter(self, n_init: int | None) -> "_CustomEM":
        refine = self.propose is not None and as_count("n_init", n_init, _MIN_N_INIT) > 1
        return _CustomEM(self, refine)


@pytree_dataclass
class _CustomEM(PytreeEM):
    """The driver's `Model` for the functions of an `EMModel`."""

    functions: EMModel = static_field()
    refine: bool = static_field(default=False)

    def initialize(self, key: PRNGKeyArray, index: Array, problem: Problem[None]) -> Any:
        return _init_params(self, key, problem.data.sample, k=problem.components.size)

    def convert_start(self, key: PRNGKeyArray, params: Any, problem: Problem[None]) -> Any:
        return cast_floats(params, problem.data.dtype)

    def sum_statistics(self, params: Any, rows: Rows, context: None) -> tuple[Array, Any]:
        sums = sum_over_rows(self.functions.compute_statistics, params, rows)
        shapes = jax.tree.map(jnp.shape, sums)
        if not isinstance(sums, tuple) or len(sums) != 2 or shapes[0] != ():
            raise ValueError(
                "compute_statistics must return (loss, statistics), where loss is one "
                f"weighted sum over the rows, not shapes {shapes}."
            )
        return sums

    def update_params(
        self, params: Any, sums: Any, total_weight: Array, context: None
    ) -> Step[Any]:
        loss, statistics = jax.tree.map(lambda leaf: leaf / total_weight, sums)
        next_params = self.functions.update_params(params, statistics)
        check_same_structure("update_params", next_params, params)
        dtype = total_weight.dtype
        return measure_step(params, loss.astype(dtype), cast_floats(next_params, dtype))

    def is_accelerated(self) -> bool:
        return self.functions.encode is not None

    def encode(self, params: Any, reference: None) -> Any:
        assert self.functions.encode is not None
        return self.functions.encode(params)

    def decode(self, coordinates: Any, reference: None, context: None) -> Any:
        assert self.functions.decode is not None
        return self.functions.decode(coordinates)

    def get_search_limits(self, data: Dataset, k: int) -> SearchLimits | None:
        limits = SearchLimits(_MAX_FAILURES, _MAX_MOVES_PER_COMPONENT * k)
        return limits if self.refine else None

    def propose(
        self, key: PRNGKeyArray, problem: Problem[None], best: Any, last: Any, move: Move
    ) -> Any:
        return _propose_params(self, key, best, problem.data.sample, move.run_index)

    def get_default_n_init(self, data: Dataset, k: int) -> int:
        return choose_repetition_count(
            _RESTART_COST * data.n * data.d * k, _MIN_N_INIT, _MAX_N_INIT
        )

    def estimate_pass_cost(self, data: Dataset, k: int) -> float:
        return _PASS_COST * data.n * data.d * k

    def estimate_footprint(self, data: Dataset, k: int) -> int:
        return data.n * data.d * k

    def can_pad_rows(self, rows: Rows) -> bool:
        return False  # The random draws of `init_params` may depend on the row count.


@compiled
def _init_params(model: _CustomEM, key: PRNGKeyArray, rows: Rows, *, k: int) -> Any:
    params = model.functions.init_params(key, *_get_init_rows(rows), k)
    if not any(map(is_float, jax.tree.leaves(params))):
        raise ValueError(
            f"init_params must return a pytree with a float array, not {params!r}."
        )
    return cast_floats(params, rows.dtype)


@compiled
def _propose_params(
    model: _CustomEM, key: PRNGKeyArray, best_params: Any, rows: Rows, move_index: Array
) -> Any:
    assert model.functions.propose is not None
    # Restarts fold in indices counted up from 0, so moves count down to get other keys.
    move_key = jax.random.fold_in(key, jnp.iinfo(jnp.int32).max - move_index)
    params = model.functions.propose(move_key, best_params, *_get_init_rows(rows))
    check_same_structure("propose", params, best_params)
    return cast_floats(params, rows.dtype)


def _get_init_rows(rows: Rows) -> tuple[Array, Array]:
    """Return the replicated rows and weights, or a sample of `_MAX_INIT_ROWS` rows."""
    if rows.n > _MAX_INIT_ROWS:
        return sample_evenly(rows, _MAX_INIT_ROWS), jnp.ones(_MAX_INIT_ROWS, rows.dtype)
    x, weight = (replicate(array, rows.layout) for array in (rows.x, rows.get_weights()))
    return jnp.where(weight[:, None] != 0, x.astype(rows.dtype), 0), weight


@compiled_with_padding
def _step(model: _CustomEM, params: Any, rows: Rows) -> Any:
    return model.apply_step(cast_floats(params, rows.dtype), rows, None).next_params


@compiled_with_padding
def _loss(model: _CustomEM, params: Any, rows: Rows) -> Array:
    return model.apply_step(cast_floats(params, rows.dtype), rows, None).loss


@compiled_per_row
def _predict(params: Any, rows: Rows, *, predict_labels: Any) -> Array:
    params = cast_floats(params, rows.dtype)
    size = get_block_size(params, rows)
    return map_rows(
        lambda params, block: predict_labels(params, block.x), params, rows, size=size
    )
