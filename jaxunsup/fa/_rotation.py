"""Factor rotation: equivalent loadings in which each column loads on few factors.

A rotation matrix T has columns of unit norm. It maps the loadings A to A inv(T).T, and the
rotated factors have the correlations T.T T. Orthogonal methods also constrain T.T T = I.
The criteria and their projected gradients are those of Jennrich (2001, 2002), and L-BFGS
minimizes them.
"""

from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxunsup._engine.autodiff.implicit import attach_root_derivative
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import (
    Tolerance,
    as_choice,
    as_count,
    as_flag,
    as_number,
)
from jaxunsup._engine.data.inputs import Data, as_floats, as_scores, require_columns
from jaxunsup._engine.data.padding import Components
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import Cause, Fault, create_empty_fault, create_fault_at
from jaxunsup._engine.linalg.affine import encode
from jaxunsup._engine.linalg.dense import (
    compute_right_inverse,
    qr,
    round_to_power_of_two,
    safe_divide,
    safe_norm,
)
from jaxunsup._engine.result import Fit, amend_fit, check_if_concrete, mask_invalid_fit
from jaxunsup._engine.solvers import driver
from jaxunsup._engine.solvers.driver import Options
from jaxunsup._engine.solvers.lbfgs import SecantMemory
from jaxunsup._engine.solvers.loop import Report, Solver, get_rounding_error
from jaxunsup._engine.solvers.model import Model, Move, Problem
from jaxunsup._engine.solvers.search import choose_repetition_count
from jaxunsup._engine.tracing import pytree_dataclass, select, static_field

Method = Literal["varimax", "quartimax", "promax", "oblimin"]

# A row of loadings that grows more is reported, since the square of its growth multiplies
# the rounding error of the correlations.
_MAX_ROW_GROWTH = 30
# The largest change in an entry of T, so that oblique factors cannot cross in one step.
_MAX_STEP = 0.25
# The divisor of a step that increased the criterion.
_BACKTRACKING_FACTOR = 4
# The number of L-BFGS secant pairs.
_MEMORY_SIZE = 8
# Perturbs the first restart, since the identity may be a saddle point or a maximum.
_INITIAL_PERTURBATION = 1e-3
# Approximate multiply-adds of one restart, in units of d k².
_RESTART_COST = 64
# The default `n_init` where restarts are cheap.
_MAX_DEFAULT_N_INIT = 8
_DEFAULT_MAX_ITER = 2000


class Rotation(NamedTuple):
    """Rotated loadings, and the correlations of the rotated factors.

    `loadings @ correlations @ loadings.T` is the same as before the rotation.

    Attributes:
        loadings: The pattern matrix, of shape `(d, k)`. As in R, the factors are ordered by
            decreasing sum of squares, and the loadings of each have a positive sum.
        correlations: The correlations between the factors, of shape `(k, k)`. They are the
            identity after an orthogonal rotation.
    """

    loadings: Float[Array, "d k"]
    correlations: Float[Array, "k k"]


def rotate(
    loadings: Data,
    method: Method = "varimax",
    *,
    normalize: bool | None = None,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
) -> Rotation:
    """Rotate loadings so that each column of the data loads on few factors.

    Args:
        loadings: A matrix of shape `(d, k)` whose rows are in comparable units, such as
            FA's `params.standardized_loadings` or PCA's `params.loadings`.
        method: `"varimax"` and `"quartimax"` keep the factors uncorrelated. `"promax"`
            (power 4) and `"oblimin"` (gamma 0) allow them to correlate.
        normalize: Whether to scale each row to unit norm while the criterion is optimized
            (Kaiser normalization). As in R, the default is true for varimax and promax.
        n_init: The number of restarts. The default is 8, down to 1 for many factors.
        max_iter: The maximum number of iterations of each restart. The default is 2000.
        tol: A restart converges when no entry of the criterion's gradient exceeds this.
            The default is 1e-6 with a fallback tolerance of 2e-5, or 1e-10 in float64.

    Returns:
        A `Rotation` with `loadings` of shape `(d, k)` and `correlations` of shape `(k, k)`.

    Raises:
        ValueError: If an option is invalid, or `loadings` contains NaN or inf or has more
            columns than rows.

    Examples:
        >>> loadings, correlations = fa.rotate([[0.6, 0.6], [0.5, 0.5], [0.4, -0.4]])
        >>> print(np.abs(loadings).round(2))
        [[0.85 0.  ]
         [0.71 0.  ]
         [0.   0.57]]

    References:
        Kaiser (1958). The varimax criterion for analytic rotation in factor analysis.

        Hendrickson and White (1964). Promax: a quick method for rotation to oblique simple
        structure.

        Jennrich and Sampson (1966). Rotation for simple loadings.

        Jennrich (2001). A simple general procedure for orthogonal rotation.

        Jennrich (2002). A simple general method for oblique rotation.
    """
    loadings = _as_loadings("loadings", loadings)
    as_choice("method", method, get_args(Method))
    normalize = method in ("varimax", "promax") if normalize is None else normalize
    fit = _fit_rotation(
        loadings,
        None if tol is None else as_number("tol", tol, None, loadings.dtype),
        method=method,
        normalize=as_flag("normalize", normalize),
        n_init=None if n_init is None else as_count("n_init", n_init),
        max_iter=None if max_iter is None else as_count("max_iter", max_iter),
    )
    return check_if_concrete(fit).params


def rotate_scores(scores: Data, loadings: Data, rotated: Data) -> Float[Array, "n k"]:
    """Convert scores on the unrotated factors to scores on the rotated factors.

    Args:
        scores: Scores of shape `(n, k)`, from `transform`, `bartlett_scores` or
            `pca.transform` with `whiten=True`.
        loadings: The loadings that were passed to `rotate`, of shape `(d, k)`.
        rotated: The loadings that `rotate` returned, of shape `(d, k)`.

    Returns:
        Scores of shape `(n, k)` that satisfy `result @ rotated.T == scores @ loadings.T`.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> loadings = np.array([[0.6, 0.8], [0.3, 0.4], [0.8, -0.6]])
        >>> rotated = np.array([[1.0, 0.0], [0.5, 0.0], [0.0, 1.0]])
        >>> print(np.array(fa.rotate_scores([[1.0, 0.0]], loadings, rotated)).round(2))
        [[0.6 0.8]]
    """
    rows = as_scores("scores", scores)
    loadings, rotated = _as_loadings("loadings", loadings), _as_loadings("rotated", rotated)
    if loadings.shape != rotated.shape:
        raise ValueError(
            f"rotated has shape {rotated.shape} and loadings {loadings.shape}: pass the "
            "loadings that rotate was given, and those that it returned."
        )
    require_columns(rows, loadings.shape[1], "scores")
    return _rotate_scores(rows, loadings, rotated)


def _as_loadings(name: str, loadings: Data) -> Float[Array, "d k"]:
    if hasattr(loadings, "_fields") or isinstance(loadings, Fit):
        raise ValueError(
            f"{name} must be a matrix, not a {type(loadings).__name__}: pass FA's "
            "params.standardized_loadings, PCA's params.loadings or a rotation's loadings."
        )
    matrix = as_floats(name, loadings, "(d, k)")
    if len(matrix) < matrix.shape[1]:
        raise ValueError(
            f"{name} has shape {matrix.shape}, which is more factors than columns of the "
            "data. Each factor must be a column: transpose it."
        )
    return matrix


@compiled
def _rotate_scores(scores: Rows, loadings: Array, rotated: Array) -> Array:
    row_norms = safe_norm(loadings, 1)[:, None]
    loadings, rotated = safe_divide(loadings, row_norms), safe_divide(rotated, row_norms)
    matrix = (compute_right_inverse(rotated.T)[0].T @ loadings).astype(scores.dtype)
    return encode(scores, matrix, jnp.zeros(scores.d, scores.dtype))


@compiled
def _fit_rotation(
    loadings: Array,
    tol: ArrayLike | None,
    *,
    method: str,
    normalize: bool,
    n_init: int | None,
    max_iter: int | None,
) -> Fit[Rotation]:
    criterion = "varimax" if method == "promax" else method
    x = safe_divide(loadings, safe_norm(loadings, 1)[:, None]) if normalize else loadings
    model, options = _RotationModel(criterion), Options(n_init, max_iter, tol)
    fit = driver.fit(model, jax.random.key(0), Rows(x), x.shape[1], options)
    matrix = fit.params
    rotated = _apply_rotation(loadings, matrix, is_oblique=method == "oblimin")
    if method == "promax":
        matrix = _compute_promax_matrix(rotated)
        rotated = _apply_rotation(rotated, matrix, is_oblique=True)
    correlations = jnp.eye(len(matrix), dtype=matrix.dtype)
    if method in ("promax", "oblimin"):
        correlations = jnp.where(correlations > 0, 1, matrix.T @ matrix)
    input_fault = create_fault_at(~jnp.isfinite(loadings).all(1), Cause.NON_FINITE_LOADING)
    has_grown = ~(safe_norm(rotated, 1) <= _MAX_ROW_GROWTH * safe_norm(loadings, 1))
    rotation = _canonicalize_rotation(rotated, correlations)
    growth_fault = create_fault_at(has_grown, Cause.MERGED_FACTORS)
    return mask_invalid_fit(amend_fit(fit, rotation, input_fault, growth_fault))


def _apply_rotation(loadings: Array, matrix: Array, is_oblique: bool) -> Array:
    return jnp.linalg.solve(matrix, loadings.T).T if is_oblique else loadings @ matrix


def _compute_promax_matrix(varimax: Float[Array, "d k"]) -> Float[Array, "k k"]:
    """Regress the signed fourth powers of the `varimax` loadings on those loadings."""
    varimax = varimax / round_to_power_of_two(jnp.abs(varimax).max())
    # The scale of a target column does not affect the result, and without this scaling the
    # powers of a weak factor would underflow.
    scaled = safe_divide(varimax, jnp.abs(varimax).max(0, keepdims=True))
    coefficients = compute_right_inverse(varimax.T)[0].T @ (scaled * jnp.abs(scaled) ** 3)
    # A factor whose loadings are all 0 is left unchanged.
    coefficients += jnp.diag((varimax == 0).all(0)).astype(coefficients.dtype)
    matrix = jnp.linalg.inv(coefficients).T
    return matrix / safe_norm(matrix, 0)[None]


def _canonicalize_rotation(loadings: Array, correlations: Array) -> Rotation:
    """Order the factors and choose their signs as R does."""
    order = jnp.argsort(-safe_norm(loadings, 0))
    signs = jnp.where(loadings.sum(0) < 0, -1, 1).astype(loadings.dtype)
    correlations = correlations * jnp.outer(signs, signs) + 0  # Adding 0 removes -0.0.
    return Rotation((loadings * signs[None])[:, order], correlations[order][:, order])


def _evaluate_criterion(
    matrix: Array, loadings: Array, criterion: str
) -> tuple[Array, Array]:
    """Return the value to minimize, and its gradient projected onto the constraints."""
    rotated = _apply_rotation(loadings, matrix, is_oblique=criterion == "oblimin")
    squares = jnp.square(rotated)
    if criterion == "oblimin":
        other_squares = squares.sum(1, keepdims=True) - squares
        gradient = -jnp.linalg.solve(matrix.T, (rotated * other_squares).T @ rotated)
        value = (squares * other_squares).sum() / 4
        return value, gradient - matrix * (matrix * gradient).sum(0)[None]
    if criterion == "varimax":
        squares = squares - squares.mean(0, keepdims=True)
    relative_gradient = -rotated.T @ (rotated * squares)
    value = -jnp.square(squares).sum() / 4
    return value, matrix @ (relative_gradient - relative_gradient.T) / 2


def _project_matrix(matrix: Array, is_oblique: bool) -> Array:
    """Return a nearby matrix with unit columns, orthogonal unless `is_oblique`."""
    if is_oblique:
        return matrix / jnp.linalg.norm(matrix, axis=0, keepdims=True)
    basis, triangle = qr(matrix)
    return basis * jnp.where(jnp.diag(triangle) < 0, -1, 1)[None]


def _rescale_loadings(loadings: Float[Array, "d k"]) -> Float[Array, "d k"]:
    """Return `loadings` in a unit in which the curvature of the criterion is near 1."""
    loadings = loadings / round_to_power_of_two(jnp.abs(loadings).max())
    unit = (jnp.square(jnp.square(loadings).sum(1)).sum() / loadings.shape[1]) ** 0.25
    return safe_divide(loadings, lax.stop_gradient(unit))


def _exclude_zero_factors(matrix: Array, loadings: Array) -> Array:
    """Set `matrix` to the identity for factors whose loadings are all 0.

    Rotating such a factor would fill it with rounding error or a copy of another factor.
    """
    is_active = (loadings != 0).any(0)
    return jnp.where(
        is_active[:, None] & is_active[None],
        matrix,
        jnp.eye(len(matrix), dtype=matrix.dtype),
    )


class _EmptyStatistics(NamedTuple):
    fault: Fault


@pytree_dataclass
class _RotationModel(Model):
    """The driver's model, whose data is the loadings and whose params are the matrix T."""

    criterion: str = static_field()

    default_tolerances = Tolerance(1e-6, 2e-5), Tolerance(1e-10, 1e-10)

    def get_default_max_iter(self) -> int:
        return _DEFAULT_MAX_ITER

    def get_default_n_init(self, data: Dataset, k: int) -> int:
        return choose_repetition_count(
            _RESTART_COST * data.n * k * k, 1, _MAX_DEFAULT_N_INIT
        )

    def compute_statistics(self, data: Dataset) -> Any:
        return _EmptyStatistics(create_empty_fault())

    def prepare(self, data: Dataset, columns: Any, components: Components) -> Problem[None]:
        return Problem(
            Rows(_rescale_loadings(data.sample.x)), components, None, columns.fault
        )

    def initialize(self, key: PRNGKeyArray, index: Array, problem: Problem[None]) -> Array:
        """Return an orthogonal matrix: near the identity at `index` 0, otherwise random."""
        loadings, k = problem.data.sample.x, problem.data.d
        samples = jax.random.normal(key, (k, k), jnp.float32).astype(loadings.dtype)
        near_identity = jnp.eye(k, dtype=loadings.dtype) + _INITIAL_PERTURBATION * samples
        matrix = _exclude_zero_factors(
            jnp.where(index == 0, near_identity, samples), loadings
        )
        return _exclude_zero_factors(_project_matrix(matrix, is_oblique=False), loadings)

    def create_solver(
        self, problem: Problem[None], tol: Tolerance, move: Move | None
    ) -> Solver:
        return _ProjectedLBFGS(problem.data.sample, tol, self.criterion)

    def differentiate_solution(
        self, params: Array, saved: None, rows: Rows, budget: Array
    ) -> tuple[Array, Array]:
        """Differentiate the conditions that T is feasible and its gradient is 0."""
        loadings = _rescale_loadings(rows.x)
        identity = jnp.eye(len(params), dtype=params.dtype)

        def compute_residual(matrix: Array) -> Array:
            violation = matrix.T @ matrix - identity
            violation = violation * identity if self.criterion == "oblimin" else violation
            _, gradient = _evaluate_criterion(matrix, loadings, self.criterion)
            return gradient + matrix @ violation / 2

        matrix = attach_root_derivative(compute_residual, params, budget)
        return matrix, _evaluate_criterion(matrix, loadings, self.criterion)[0]


class _State(NamedTuple):
    trial: Float[Array, "k k"]  # the matrix to evaluate next
    matrix: Float[Array, "k k"]  # the last accepted matrix
    value: Float[Array, ""]  # the criterion at `matrix`
    gradient: Float[Array, "k k"]
    step: Float[Array, "k k"]  # from `matrix` to `trial`, before the projection
    memory: SecantMemory


@pytree_dataclass
class _ProjectedLBFGS:
    """L-BFGS with backtracking, which projects each trial matrix onto the constraints."""

    data: Rows
    tol: Tolerance
    criterion: str = static_field()

    def initialize(self, start: Array) -> _State:
        zeros, value = jnp.zeros_like(start), jnp.asarray(jnp.inf, start.dtype)
        memory = SecantMemory.create(_MEMORY_SIZE, zeros)
        return _State(start, start, value, zeros, zeros, memory)

    def advance(self, state: _State) -> tuple[_State, Report]:
        value, gradient = _evaluate_criterion(state.trial, self.data.x, self.criterion)
        # The secant pair: the changes in the matrix and in the gradient.
        s, y = state.trial - state.matrix, gradient - state.gradient
        curvature = jnp.vdot(s, y)
        memory = state.memory.add_pair(s, y, curvature).clear_if(curvature <= 0)
        scale = jnp.where(curvature > 0, safe_divide(curvature, jnp.vdot(y, y)), 1)
        step = memory.compute_step(gradient, lambda vector: scale * vector)
        # Without positive curvature the quadratic model has no minimum, so the step is at
        # least twice as long as the previous one.
        growth = safe_divide(2 * jnp.abs(s).max(), jnp.abs(step).max())
        step = step * jnp.where(curvature > 0, 1, jnp.maximum(growth, 1))
        step = step / jnp.maximum(1, jnp.abs(step).max() / _MAX_STEP)
        state = select(
            value <= state.value + get_rounding_error(state.value),
            _State(state.trial, state.trial, value, gradient, step, memory),
            state._replace(step=state.step / _BACKTRACKING_FACTOR),
        )
        converged, meets_fallback = (
            jnp.abs(state.gradient).max() <= tolerance
            for tolerance in (self.tol.target, self.tol.fallback)
        )
        report = Report(state.value, converged, meets_fallback_tolerance=meets_fallback)
        trial = _project_matrix(state.matrix + state.step, self.criterion == "oblimin")
        return state._replace(trial=trial), report

    def extract(self, state: _State) -> tuple[Array, Fault]:
        return _exclude_zero_factors(state.matrix, self.data.x), create_empty_fault()
