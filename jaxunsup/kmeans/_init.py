"""Initial centroids: greedy k-means++ (Arthur and Vassilvitskii, 2007), or random rows.

k-means++ draws each centroid from the rows, with probability proportional to the weight
times the squared distance to the nearest centroid so far. The greedy variant draws
2 + log(k) candidates and keeps the one that gives the lowest distortion.

On large data the candidates come from a pool: a weighted sample of the rows, drawn with
the same probabilities and redrawn as the distortion falls. They are then drawn in batches,
so that their distances take one matmul instead of a pass for each centroid.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.control_flow import (
    run_branch,
    run_if_needed,
    run_in_slices,
    run_steps,
)
from jaxunsup._engine.data.padding import Components, reshape_draws
from jaxunsup._engine.data.reduction import get_rows_per_block, map_rows, sum_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.data.sampling import (
    as_sample,
    draw_stratified,
    find_rows_at,
    limit_sample_size,
    take_rows,
    take_sample,
)
from jaxunsup._engine.linalg.layout import get_entry, set_entry
from jaxunsup._engine.tracing import pytree_dataclass, stop_gradient
from jaxunsup.kmeans._assignment import assign_labels
from jaxunsup.kmeans._distances import (
    bound_squares_below,
    compute_residual_squares,
    compute_squared_distances,
    estimate_squared_distances,
)
from jaxunsup.kmeans._units import get_inactive_sentinel, get_max_square

# A pool has at least this many rows. It makes `init` up to 5 times faster.
_MIN_POOL_SIZE, _POOL_ROWS_PER_CLUSTER = 2048, 16
_MIN_POOL_REDUCTION = 4  # Redrawing costs passes, so a pool must be this much smaller.
# A pool is redrawn once the distortion has fallen by this factor, since rows outside it
# may then dominate.
_STALE_FACTOR = 8
# From this d and n d k, batches are faster even if the pool is no smaller than the data.
_MIN_BATCHED_COLUMNS, _MIN_BATCHED_COST = 32, 2**27
_BATCH_SIZE = 32  # the most centroids that a batch adds
# A batch stores the distances from its proposals to the pool. It has fewer proposals if
# that table would be larger than both the pool and `_MAX_TABLE_SIZE`.
_MIN_PROPOSALS, _MAX_PROPOSALS, _MAX_TABLE_SIZE = 32, 256, 2**22
# Two rows that are each other's only neighbor give equal distortions, up to rounding
# error. Each later candidate is penalized by this fraction, so that the first is chosen.
_TIE_PENALTY = 2.0**-16


@pytree_dataclass
class _SeedingProblem:
    key: PRNGKeyArray
    rows: Rows
    origin: Float[Array, " d"]
    components: Components
    is_greedy: Bool[ArrayLike, ""]
    # For each centroid: the offset of a new pool, then the positions of the candidates.
    uniform_samples: Float[Array, "k draws"]


class _Pool(NamedTuple):
    rows: Rows
    row_indices: Int[Array, " m"]
    has_unused_points: Bool[Array, ""]


class _State(NamedTuple):
    seed_count: Int[Array, ""]
    seeds: Int[Array, " size"]  # the row index of each centroid
    squares: Float[Array, " m"]  # from each row of the pool to the nearest centroid
    pool: Any  # a `_Pool`, or None if candidates come from all the rows


# The number of centroids added, their pool indices, the squares, and the next candidates.
type _Batch = tuple[Array, Array, Array, Array]


def draw_initial_centroids(
    key: PRNGKeyArray,
    rows: Rows,
    origin: Float[Array, " d"],
    components: Components,
    is_greedy: Bool[ArrayLike, ""],
    extra_size: int = 0,
) -> Float[Array, "size d"]:
    """Draw k rows as centroids, which are distinct while distinct rows remain.

    Unless `is_greedy`, they are drawn in proportion to their weights alone. The padding of
    `components`, and `extra_size` further centroids, are inactive.
    """
    constant_rows, origin = stop_gradient((rows, origin))
    samples, state = _start_seeding(key, constant_rows, components, extra_size=extra_size)
    problem = _SeedingProblem(key, constant_rows, origin, components, is_greedy, samples)
    body = _add_from_rows if state.pool is None else _add_from_pool
    advance = functools.partial(
        run_steps, Partial(_is_incomplete, problem), Partial(body, problem)
    )
    distance_count = samples.shape[1] if state.pool is None else _MAX_PROPOSALS
    end = run_in_slices(advance, state, distance_count * len(state.squares) * rows.d)
    return _take_seeds(rows, end.seeds, components.count)


@compiled
def _take_seeds(
    rows: Rows, seeds: Int[Array, " size"], count: Int[ArrayLike, ""]
) -> Float[Array, "size d"]:
    """Return the rows at the first `count` of `seeds`, and then inactive centroids."""
    x, is_active = take_rows(rows, seeds), jnp.arange(len(seeds)) < count
    return jnp.where(is_active[:, None], x, get_inactive_sentinel(x))


def _get_draw_count(k: Any) -> Any:
    """Return the number of uniform samples per centroid: one more than its candidates."""
    return 3 + (int(math.log(k)) if isinstance(k, int) else jnp.log(k).astype(jnp.int32))


@compiled
def _start_seeding(
    key: PRNGKeyArray, rows: Rows, components: Components, *, extra_size: int
) -> tuple[Array, _State]:
    k = components.size
    pool_size = max(_MIN_POOL_SIZE, _POOL_ROWS_PER_CLUSTER * k)
    samples = jax.random.uniform(key, (k, _get_draw_count(k)), jnp.float32)
    samples = reshape_draws(samples, _get_draw_count(components.count))
    seeds, weights = jnp.zeros(k + extra_size, jnp.int32), rows.get_weights()
    is_wide = rows.d >= _MIN_BATCHED_COLUMNS and rows.x.size * k >= _MIN_BATCHED_COST
    is_batched = is_wide and rows.row_count is None
    if not is_batched and rows.n <= _MIN_POOL_REDUCTION * pool_size:
        squares = jnp.full_like(weights, get_max_square(weights))
        return samples, _State(jnp.int32(0), seeds, squares, None)
    seeds = seeds.at[:1].set(find_rows_at(samples[0, :1], rows, weights))
    zeros = jnp.zeros((limit_sample_size(pool_size, rows), rows.d), rows.dtype)
    sample, squares = as_sample(rows, zeros, zeros[:, 0]), zeros[:, 0]
    # A pool with no distortion left is stale, so the first step draws one.
    pool = _Pool(sample, squares.astype(jnp.int32), jnp.array(True))
    return samples, _State(jnp.int32(1), seeds, squares, pool)


def _is_incomplete(problem: _SeedingProblem, state: _State) -> Bool[Array, ""]:
    return state.seed_count < problem.components.count


def _get_priority(problem: _SeedingProblem, squares: Array) -> Array:
    return jnp.where(problem.is_greedy, squares, squares > 0)


def _count_candidates(problem: _SeedingProblem, seed_count: Array) -> Int[Array, ""]:
    """The first centroid, or a random one, has only one candidate."""
    is_greedy = problem.is_greedy & (seed_count > 0)
    return jnp.where(is_greedy, _get_draw_count(problem.components.count) - 1, 1)


def _choose_candidate(totals: Float[Array, " m"], count: Int[Array, ""]) -> Int[Array, ""]:
    """Return the index of the lowest of the first `count` totals."""
    is_eligible = jnp.arange(len(totals)) < count
    return lax.argmin(jnp.where(is_eligible, totals, jnp.inf), 0, jnp.int32)


def _draw_rows(
    problem: _SeedingProblem, positions: Float[Array, " m"], rows: Rows, squares: Array
) -> Int[Array, " m"]:
    weights = rows.get_weights()
    # If every distinct row is a centroid, repeat one instead of drawing a row of weight 0.
    mass = jnp.fmax(weights * _get_priority(problem, squares), jnp.finfo(rows.dtype).tiny)
    return find_rows_at(positions, rows, jnp.where(weights > 0, mass, 0))


def _add_from_rows(problem: _SeedingProblem, state: _State) -> _State:
    """Add one centroid, with candidates from all the rows."""
    (count, seeds, squares, _), rows = state, problem.rows
    size = get_rows_per_block(max(1, rows.d // 2))
    positions = get_entry(problem.uniform_samples, count)[1:]
    index = _draw_rows(problem, positions, rows, squares)
    candidates = take_rows(rows, index)
    totals = sum_rows(
        _sum_distortions, (candidates, problem.origin), rows, squares, size=size
    )
    best = _choose_candidate(totals, _count_candidates(problem, count))
    centroid, seed = (get_entry(each, best) for each in (candidates, index))
    squares = map_rows(_update_squares, centroid, rows, squares, size=size)
    return _State(count + 1, set_entry(seeds, count, seed), squares, None)


def _add_from_pool(problem: _SeedingProblem, state: _State) -> _State:
    """Add a batch of centroids, after drawing a new pool if the current one is stale."""
    rows, pool_size = problem.rows, len(state.squares)

    def measure_seeds(size: int) -> Array:
        centroids = _take_seeds(rows, state.seeds[:size], state.seed_count)
        return _compute_min_squares(centroids, rows, problem.origin)

    def draw_pool() -> tuple[Any, Array]:
        squares = run_branch(  # The first pool needs no matmul.
            state.seed_count == 1,
            lambda: measure_seeds(1),
            lambda: measure_seeds(problem.components.size),
        )
        priority = _get_priority(problem, squares)
        has_unused_points = (rows.get_weights() * priority).sum() > 0
        priority = jnp.where(has_unused_points, priority, 1)
        offset = problem.uniform_samples[state.seed_count, 0]
        index = draw_stratified(offset, rows, rows.get_weights() * priority, pool_size)
        sample = take_sample(rows, priority, index)
        return _Pool(sample, index, has_unused_points), 1 / sample.get_weights()

    old = state.pool, state.squares
    pool, squares = run_if_needed(_is_stale(problem, *old), draw_pool, old)
    return _add_batch(problem, state._replace(squares=squares, pool=pool))


def _is_stale(problem: _SeedingProblem, pool: _Pool, squares: Array) -> Bool[Array, ""]:
    distortion = pool.rows.get_weights() @ _get_priority(problem, squares)
    # `squares` is scaled so that this sum is the size of a new pool.
    return pool.has_unused_points & (_STALE_FACTOR * distortion < len(squares))


def _add_batch(problem: _SeedingProblem, state: _State) -> _State:
    """Add centroids from one batch of proposals, whose distances take a single matmul.

    This is rejection sampling: a proposal becomes a candidate with probability equal to its
    current priority divided by its priority when it was drawn.
    """
    first_index, seeds, initial_squares, pool = state
    rows, origin, key = (
        pool.rows,
        problem.origin,
        jax.random.fold_in(problem.key, first_index),
    )
    proposal_count = max(_MIN_PROPOSALS, rows.d, _MAX_TABLE_SIZE // rows.n)
    proposal_count = min(proposal_count, _MAX_PROPOSALS)
    positions, thresholds = jax.random.uniform(key, (2, proposal_count), jnp.float32)
    index = _draw_rows(problem, positions, rows, initial_squares)
    thresholds *= _get_priority(problem, initial_squares)[index]
    proposals = take_rows(rows, index)
    # Lower bounds are 0 for a duplicate of a proposal, which is then never accepted.
    table = jnp.maximum(bound_squares_below(proposals, rows.x, origin), 0)
    max_candidate_count = problem.uniform_samples.shape[1] - 1

    def find_candidates(step: Array, squares: Array, next_proposal: Array) -> Array:
        is_accepted = (thresholds < _get_priority(problem, squares[index])) | (step == 0)
        is_accepted &= jnp.arange(proposal_count) >= next_proposal
        return jnp.nonzero(
            is_accepted, size=max_candidate_count, fill_value=proposal_count
        )[0].astype(jnp.int32)

    def can_add(carry: _Batch) -> Array:
        step, _, squares, candidates = carry
        seed_count = first_index + step
        has_candidates = candidates[candidate_count - 1] < proposal_count
        is_usable = (step == 0) | ~_is_stale(problem, pool, squares)
        is_incomplete = (step < _BATCH_SIZE) & (seed_count < problem.components.count)
        return has_candidates & is_usable & is_incomplete

    def add_centroid(carry: _Batch) -> _Batch:
        step, chosen, squares, candidates = carry
        updated = jnp.minimum(table.at[candidates].get(mode="clip"), squares[None])
        totals = _penalize_ties(updated @ rows.get_weights())
        best = _choose_candidate(totals, candidate_count)
        chosen, squares = set_entry(chosen, step, index[candidates[best]]), updated[best]
        next_proposal = candidates[candidate_count - 1] + 1
        return step + 1, chosen, squares, find_candidates(step + 1, squares, next_proposal)

    zero, candidate_count = jnp.int32(0), _count_candidates(problem, first_index)
    unchosen = jnp.zeros(_BATCH_SIZE, jnp.int32)
    carry = zero, unchosen, initial_squares, find_candidates(zero, initial_squares, zero)
    added_count, chosen, *_ = lax.while_loop(can_add, add_centroid, carry)
    added = _take_seeds(rows, chosen, added_count)
    positions = first_index + jnp.arange(_BATCH_SIZE)
    seeds = seeds.at[positions].set(pool.row_indices[chosen], mode="drop")
    squares = jnp.minimum(initial_squares, _compute_min_squares(added, rows, origin))
    return _State(first_index + added_count, seeds, squares, pool)


def _compute_min_squares(
    centroids: Float[Array, "k d"], rows: Rows, origin: Float[Array, " d"]
) -> Float[Array, " n"]:
    """Return each row's squared distance to its nearest centroid, without cancellation."""
    labels = (
        jnp.zeros_like(rows.get_weights(), jnp.int32)
        if len(centroids) == 1
        else assign_labels(centroids, rows, origin)
    )
    squares = compute_residual_squares(centroids, rows, labels)
    return jnp.minimum(squares, get_max_square(squares))


def _penalize_ties(totals: Float[Array, " m"]) -> Float[Array, " m"]:
    return totals * (1 + _TIE_PENALTY * np.arange(len(totals))).astype(totals.dtype)


def _sum_distortions(shared: tuple[Array, Array], block: Block, squares: Array) -> Array:
    """Return the distortion with each candidate added, including its tie penalty."""
    candidates, origin = shared
    new, old = estimate_squared_distances(candidates, block.x, origin), squares[None]
    return _penalize_ties((jnp.where(new < old, new, old) * block.weight[None]).sum(1))


def _update_squares(centroid: Float[Array, " d"], block: Block, squares: Array) -> Array:
    return jnp.minimum(squares, compute_squared_distances(centroid[None], block.x)[0])
