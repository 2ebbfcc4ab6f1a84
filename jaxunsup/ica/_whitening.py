"""Whitening, and the conversion of params between data and whitened coordinates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxunsup._engine.compilation import compiled, compiled_if_large
from jaxunsup._engine.data.padding import Components, reshape_draws
from jaxunsup._engine.linalg.dense import (
    compute_right_inverse,
    get_canonical_signs,
    orthonormalize,
    qr,
    safe_divide,
)
from jaxunsup._engine.stats.axes import Standardization
from jaxunsup._engine.tracing import get_namespace
from jaxunsup.ica._likelihood import GAUSSIAN_SCALE, mirror_densities
from jaxunsup.ica._params import Params, get_active_mask


class Whitening(NamedTuple):
    """The first k principal axes of the standardized columns; zero beyond the rank."""

    standardization: Standardization
    std: Float[Array, " k"]  # the standard deviation along each axis
    axes: Float[Array, "d k"]
    matrix: Float[Array, "k d"]  # maps centered rows to whitened rows


@compiled_if_large
def create_whitening(
    standardization: Standardization, std: Array, axes: Array, *, size: int
) -> Whitening:
    """Return the whitening along `axes`, padded with zeros to `size` axes."""
    xp = get_namespace(axes)
    padding = xp.zeros((len(axes), size - len(std)), axes.dtype)
    std, axes = xp.concatenate([std, padding[0]]), xp.concatenate([axes, padding], 1)
    matrix = safe_divide(axes.T, std[:, None]) / standardization.scale[None]
    return Whitening(standardization, std, axes, matrix)


@compiled
def draw_rotation(
    key: PRNGKeyArray, whitening: Whitening, components: Components
) -> Params:
    """Draw a random rotation that does not depend on the arbitrary signs of the axes."""
    axes = whitening.axes
    noise = reshape_draws(jax.random.normal(key, axes.shape, jnp.float32), components.count)
    rotation = orthonormalize(axes.T @ noise.astype(axes.dtype)).T
    return _create_params(whitening, GAUSSIAN_SCALE * rotation, jnp.zeros_like(axes[0]))


@compiled
def whiten_params(params: Params, whitening: Whitening) -> Params:
    """Return `params` in whitened coordinates, projected onto the principal axes."""
    standardization, std, axes, _ = whitening
    unmixing = (params.unmixing * standardization.scale[None]) @ axes * std[None]
    # Params fitted to data of lower rank have zero rows. Fill them with orthogonal ones.
    unmixing = jnp.where(get_active_mask(unmixing)[:, None], unmixing, qr(unmixing.T)[0].T)
    return _create_params(whitening, unmixing, jnp.round(params.light_tailed))


@compiled
def unwhiten_params(params: Params, whitening: Whitening) -> Params:
    """Return whitened `params` in data coordinates, with canonical order and signs."""
    standardization, std, axes, matrix = whitening
    mixing = (axes * std[None]) @ compute_right_inverse(params.unmixing)[0]
    explained_variance = jnp.square(mixing).sum(0) * jnp.square(params.unmixing).sum(1)
    order = jnp.argsort(-explained_variance)
    signs = get_canonical_signs(mixing.T)
    unmixing = signs[:, None] * params.unmixing @ matrix
    codes = mirror_densities(params.light_tailed, signs)
    return Params(
        standardization.mean, unmixing[order], standardization.scale, codes[order]
    )


def _create_params(whitening: Whitening, unmixing: Array, density_codes: Array) -> Params:
    """Return params in whitened coordinates, with the sources beyond the rank inactive."""
    is_active, ones = whitening.std > 0, jnp.ones_like(whitening.std)
    unmixing = jnp.where(is_active[:, None] & is_active[None], unmixing, 0)
    return Params(jnp.zeros_like(ones), unmixing, ones, density_codes * is_active)
