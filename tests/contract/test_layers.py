"""Several models combined as the layers of one differentiable function."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxunsup
from jaxunsup import gmm, kmeans, zca
from tests.helpers import KEY, make_blobs, make_factor_data

pytestmark = pytest.mark.slow


def test_layers_give_same_gradient_on_sharded_rows(rng):
    x = make_factor_data(rng, d=12)
    params = kmeans.Params(x[:3])

    @jax.jit
    @jax.value_and_grad
    def compute_objective(x):
        whitened = zca.transform(zca.fit(x).params, x)
        resp = kmeans.soft_assign(params, whitened, 10.0)
        return jnp.sin(kmeans.quantize(params, whitened)).sum() + jnp.square(resp).sum()

    results = compute_objective(jaxunsup.shard(x)[0]), compute_objective(x)
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


class Network(eqx.Module):
    """A module with `Params` as a trainable field, and with fits in its forward pass."""

    linear: eqx.nn.Linear
    prior: gmm.Params

    def __call__(self, x):
        hidden = jax.vmap(self.linear)(x)
        whitened = zca.transform(zca.fit(hidden, eps=1e-3).params, hidden)
        fit = kmeans.fit_from(kmeans.Params(self.prior.means), whitened)
        return fit.loss / len(x) + gmm.loss(self.prior, whitened)


def test_equinox_module_trains_through_fits(rng):
    x, _ = make_blobs(rng, d=6, k=2)
    prior = gmm.Params(jnp.zeros(2), jnp.array([[1.0, 0], [-1, 0]]), jnp.ones((2, 1)))
    network, optimizer = Network(eqx.nn.Linear(6, 2, key=KEY), prior), optax.adam(0.03)

    @eqx.filter_jit
    def train_step(network, state):
        loss, gradient = eqx.filter_value_and_grad(lambda network: network(x))(network)
        updates, state = optimizer.update(gradient, state)
        return eqx.apply_updates(network, updates), state, loss, gradient

    state, losses = optimizer.init(network), []
    for _ in range(30):
        network, state, loss, gradient = train_step(network, state)
        losses.append(loss)
    assert losses[-1] < losses[0] - 0.1
    # Whitening cancels the bias, so its gradient vanishes only if it includes the fit.
    assert np.abs(gradient.linear.bias).max() < 1e-3 * np.abs(gradient.linear.weight).max()
