"""The warm start of the default optimizer: FastICA (Hyvärinen, 1999) on a sample of rows.

A FastICA iteration costs less than an L-BFGS iteration, and far fewer are needed from a
random rotation. A fit of 20,000 x 40 is 2.7 times as fast with this start.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from jaxunsup._engine.compilation import compiled, compiled_if_large
from jaxunsup._engine.control_flow import run_in_slices, run_steps
from jaxunsup._engine.data.reduction import average_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.data.sampling import sample_evenly
from jaxunsup._engine.linalg.dense import find_nearest_rotation
from jaxunsup._engine.linalg.products import sum_outer_products
from jaxunsup._engine.tracing import get_namespace
from jaxunsup.ica._likelihood import GAUSSIAN_SCALE
from jaxunsup.ica._params import Params, get_active_mask

_MAX_ITER = 24  # FastICA need not converge, because L-BFGS finishes the fit.
_CONVERGED_COSINE = 0.999  # between the last two directions of each source
# The sample grows with k, to estimate k² entries. Sampling halves a fit of 300,000 x 24.
_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_SOURCE = 4096, 256


class _FastICAState(NamedTuple):
    rotation: Float[Array, "k k"]
    is_light_tailed: Bool[Array, " k"]
    remaining_iterations: Int[Array, ""]  # 0 after convergence


def run_fastica(start: Params, whitened: Rows, adapts_densities: bool) -> Params:
    """Improve `start`, which is a scaled rotation of the `whitened` rows."""
    size = _get_sample_size(whitened)
    sample = whitened if whitened.n <= 2 * size else _draw_sample(whitened, size=size)
    covariance, state = _initialize_fastica(start, sample)
    iterate = Partial(_iterate_fastica, start, sample, covariance)
    advance = functools.partial(run_steps, Partial(_is_running), iterate)
    state = run_in_slices(advance, state, 4 * sample.n * sample.d**2)
    return _extract_params(start, state, adapts_densities=adapts_densities)


@compiled
def _initialize_fastica(start: Params, sample: Rows) -> tuple[Array, _FastICAState]:
    """Return the covariance of `sample`, which is only close to I, and the first state."""

    def sum_products(_: None, block: Block) -> Float[Array, "k k"]:
        return sum_outer_products(block.x * block.weight[:, None], block.x)

    block_size = 2 * _get_sample_size(sample)
    covariance = average_rows(sum_products, None, sample, size=block_size)
    rotation = _mask_inactive(start.unmixing / GAUSSIAN_SCALE, start, 1)
    is_active = get_active_mask(start.unmixing)
    return covariance, _FastICAState(rotation, is_active, jnp.int32(_MAX_ITER))


def _iterate_fastica(
    start: Params, sample: Rows, covariance: Array, state: _FastICAState
) -> _FastICAState:
    """Apply the fixed-point update to every source, then orthogonalize symmetrically."""
    rotation, block_size = state.rotation, 2 * _get_sample_size(sample)
    moment, curvature = average_rows(_sum_contrast, rotation, sample, size=block_size)
    update = moment - curvature[:, None] * (rotation @ covariance)
    is_light_tailed = (update * rotation).sum(1) > 0
    update = jnp.where(is_light_tailed[:, None], update, -update)
    next_rotation = find_nearest_rotation(_mask_inactive(update, start, 1))
    has_converged = (next_rotation * rotation).sum(1).min() > _CONVERGED_COSINE
    remaining_iterations = jnp.where(has_converged, 0, state.remaining_iterations - 1)
    return _FastICAState(next_rotation, is_light_tailed, remaining_iterations)


def _sum_contrast(rotation: Float[Array, "k k"], block: Block) -> tuple[Array, Array]:
    """Return the sums of g(s) xᵀ and of g'(s), where g is the logistic density's score."""
    gain, weight = GAUSSIAN_SCALE / 2, block.weight[None]
    score = jnp.tanh(gain * (rotation @ block.x.T))
    return (score * weight) @ block.x, gain * ((1 - score * score) @ block.weight)


def _is_running(state: _FastICAState) -> Bool[Array, ""]:
    return state.remaining_iterations > 0


@compiled_if_large
def _extract_params(
    start: Params, state: _FastICAState, *, adapts_densities: bool
) -> Params:
    is_flat = state.is_light_tailed & get_active_mask(start.unmixing) & adapts_densities
    return start._replace(
        unmixing=_mask_inactive(GAUSSIAN_SCALE * state.rotation, start, 0),
        light_tailed=is_flat.astype(start.light_tailed.dtype),
    )


def _mask_inactive(matrix: Array, start: Params, diagonal: float) -> Array:
    """Replace the rows and columns of inactive sources by those of `diagonal` times I."""
    xp, is_active = get_namespace(matrix), get_active_mask(start.unmixing)
    identity = np.eye(len(matrix), dtype=matrix.dtype)
    return xp.where(is_active[:, None] & is_active[None], matrix, diagonal * identity)


def _get_sample_size(rows: Rows) -> int:
    return max(_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_SOURCE * rows.d)


@compiled
def _draw_sample(rows: Rows, *, size: int) -> Rows:
    return Rows(sample_evenly(rows, size))
