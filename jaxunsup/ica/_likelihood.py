"""The likelihood of ICA, its derivatives, and the four densities of a source.

A density is written as an energy, which is its negative logarithm. With the logistic energy
h(s) and t = h'(s) = tanh(s / 2), the energies are, up to a constant:

    logistic       h(s)
    flat           a s² / 2 - b h(s), after Lee, Girolami and Sejnowski (1999)
    right-skewed   s² / (2 v) + c t - m s, whose mean is 0
    left-skewed    s² / (2 v) - c t + m s

The constants make all four fit a Gaussian source equally well, at the same variance v.
The most likely density therefore matches the way in which a source departs most from a
Gaussian, and switching to it never increases the loss.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxunsup._engine.data.reduction import (
    MATMUL_BLOCK_ROWS,
    average_rows,
    get_rows_per_block,
    map_rows,
)
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.solvers.loop import get_rounding_error
from jaxunsup._engine.tracing import get_namespace
from jaxunsup.ica._params import Params, get_active_mask, invert_unmixing

LOGISTIC, FLAT, RIGHT_SKEWED, LEFT_SKEWED = range(4)  # the codes in `Params.light_tailed`

GAUSSIAN_SCALE = 1.7488  # √v: the standard deviation to which a Gaussian source is fitted
# The constants a, b, c and m of the energies above.
_B = 1.275
_A = (1 + _B) / GAUSSIAN_SCALE**2
_C, _M = 0.99355, 0.32358


class Evaluation(NamedTuple):
    """The results of one pass over the rows."""

    loss: Float[Array, ""]
    gradient: Float[Array, "k d"]  # of the loss, with respect to the unmixing matrix
    curvature: Float[Array, "k k"]  # the mean of energy''(s_i) s_j²
    density_codes: Float[Array, " k"]  # the most likely density of each source


def evaluate_likelihood(
    params: Params, rows: Dataset, min_gain: Float[ArrayLike, ""] = 0.0
) -> Evaluation:
    """Compute the loss, its derivatives and the most likely densities in one pass.

    A source keeps its density unless another lowers the loss by more than `min_gain`.
    """
    block_size = 2 * get_rows_per_block(2 * rows.d, MATMUL_BLOCK_ROWS // 2)
    terms, gradient, curvature = average_rows(_sum_block, params, rows, size=block_size)
    energies = EnergyTerms(*terms).compute_energies()
    is_active = get_active_mask(params.unmixing)
    energy = _select_by_density(params.light_tailed, *energies)
    codes, threshold = params.light_tailed, energy - get_rounding_error(energy) - min_gain
    for code, candidate_energy in enumerate(energies):
        codes = jnp.where(candidate_energy < threshold, code, codes)
        threshold = jnp.fmin(candidate_energy, threshold)
    mixing, log_det = invert_unmixing(params.unmixing, params.scale)
    return Evaluation(
        loss=jnp.where(is_active, energy, 0).sum() - log_det,
        gradient=gradient - mixing.T,
        curvature=curvature,
        density_codes=jnp.where(is_active, codes, LOGISTIC),
    )


def _sum_block(params: Params, block: Block) -> tuple[Array, Array, Array]:
    """Return weighted sums of the energy terms, of the gradient and of the curvature."""
    centered = block.x - params.mean[None]
    s, weight = params.unmixing @ centered.T, block.weight[None]
    terms = EnergyTerms.from_sources(s)
    score, curvature = differentiate_energy(params.light_tailed[:, None], s)
    # Multiply by the weight first: s² may overflow in a row with a tiny weight.
    weighted_square = s * weight * s
    return (
        jnp.stack([terms.logistic * weight, weighted_square, terms.odd * weight]).sum(2),
        (score * weight) @ centered,
        curvature @ weighted_square.T,
    )


def compute_log_prob(params: Params, rows: Rows) -> Float[Array, " n"]:
    def sum_energies(params: Params, block: Block) -> Array:
        s = params.unmixing @ (block.x - params.mean[None]).T
        energies = EnergyTerms.from_sources(s).compute_energies()
        energy = _select_by_density(params.light_tailed[:, None], *energies)
        return jnp.where(get_active_mask(params.unmixing)[:, None], energy, 0).sum(0)

    _, log_det = invert_unmixing(params.unmixing, params.scale)
    block_size = get_rows_per_block(2 * rows.d, MATMUL_BLOCK_ROWS)
    return log_det - map_rows(sum_energies, params, rows, size=block_size)


def compute_loss(params: Params, rows: Rows) -> Float[Array, ""]:
    return -rows.compute_mean(compute_log_prob(params, rows))


class EnergyTerms(NamedTuple):
    """Three functions of a source, or their means. Every energy is affine in them."""

    logistic: Array  # h(s)
    square: Array  # s²
    odd: Array  # c t - m s

    @classmethod
    def from_sources(cls, s: Array) -> "EnergyTerms":
        xp = get_namespace(s)
        tanh = xp.tanh(s / 2)
        # This is -log g'(s) for the sigmoid g, in a form that cannot overflow.
        logistic = xp.abs(s) - 2 * xp.log((1 + xp.abs(tanh)) / 2)
        return cls(logistic, xp.square(s), _C * tanh - _M * s)

    def compute_unnormalized_energies(self) -> tuple[Array, Array, Array, Array]:
        logistic, square, odd = self
        gaussian = square / (2 * GAUSSIAN_SCALE**2)
        return logistic, _A / 2 * square - _B * logistic, gaussian + odd, gaussian - odd

    def compute_energies(self) -> list[Array]:
        """Return the energy under each density, in the order of their codes."""
        pairs = zip(self.compute_unnormalized_energies(), _LOG_NORMALIZERS, strict=True)
        return [energy + log_normalizer for energy, log_normalizer in pairs]


def _compute_log_normalizers() -> list[float]:
    """Integrate the densities numerically. The logistic one is already normalized."""
    s: Any = np.linspace(-30, 30, 601)
    energies = EnergyTerms.from_sources(s).compute_unnormalized_energies()[1:]
    return [0, *(float(np.log(np.trapezoid(np.exp(-energy), s))) for energy in energies)]


_LOG_NORMALIZERS = _compute_log_normalizers()


def differentiate_energy(
    codes: Float[Array, "k 1"], s: Float[Array, "k b"]
) -> tuple[Array, Array]:
    """Return the first and second derivative of each source's energy."""
    quadratic = _select_by_density(codes, 0.0, _A, GAUSSIAN_SCALE**-2, GAUSSIAN_SCALE**-2)
    logistic = _select_by_density(codes, 1.0, -_B, 0.0, 0.0)
    odd = _select_by_density(codes, 0.0, 0.0, 1.0, -1.0)
    tanh = jnp.tanh(s / 2)
    tanh_derivative = (1 - jnp.square(tanh)) / 2
    return (
        quadratic * s + logistic * tanh + odd * (_C * tanh_derivative - _M),
        quadratic + (logistic - odd * _C * tanh) * tanh_derivative,
    )


def mirror_densities(codes: Float[Array, " k"], signs: Float[Array, " k"]) -> Array:
    """Return the density codes of the sources after multiplying them by `signs`."""
    is_mirrored = (signs < 0) & (codes >= RIGHT_SKEWED)
    return jnp.where(is_mirrored, RIGHT_SKEWED + LEFT_SKEWED - codes, codes)


def _select_by_density(codes: Float[Array, "..."], *choices: Array | float) -> Array:
    """Return the choice that each of `codes` indexes, broadcast elementwise."""
    logistic, flat, right_skewed, left_skewed = choices
    return jnp.where(
        codes > RIGHT_SKEWED - 0.5,
        jnp.where(codes > LEFT_SKEWED - 0.5, left_skewed, right_skewed),
        jnp.where(codes > FLAT - 0.5, flat, logistic),
    )
