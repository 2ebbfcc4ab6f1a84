"""Helpers for the tests of `online_init` and `online_step`."""

import jax
import jax.numpy as jnp

from jaxunsup import gmm, pca
from tests.helpers import KEY, f64

BATCH_SIZE, D = 60, 3


def create_state(model, x, k=3, **options):
    return model.online_init(*(() if model is pca else (KEY,)), x, k, **options)


def run_steps(model, state, batches, **options):
    """Loop in Python, so that every batch count and option value shares one program."""
    for batch in batches:
        state = jax.block_until_ready(model.online_step(state, batch, **options))
    return state


def scan_steps(model, state, batches):
    def step(state, batch):
        return model.online_step(state, batch), None

    return jax.lax.scan(step, state, jnp.asarray(batches))[0]


def get_means(state):
    """Return the centroids, the component means or PCA's mean."""
    return f64(state.params[1 if isinstance(state, gmm.OnlineState) else 0])
