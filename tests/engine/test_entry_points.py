"""Public functions work under JAX's checking modes, and can be pickled."""

import contextlib
import pickle

import chex
import jax
import jax.numpy as jnp
import pytest

import jaxunsup
from jaxunsup import extend, kmeans, selection
from tests.helpers import KEY, make_blobs

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU host")


@contextlib.contextmanager
def use_checking_modes():
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
        jax.debug_key_reuse(True),
        jax.debug_nans(True),
        jax.debug_infs(True),
    ):
        yield


def test_fit_runs_under_checking_modes_and_restores_them(rng):
    x = jnp.asarray(make_blobs(rng)[0])
    expected = kmeans.fit(KEY, x, 3)
    with use_checking_modes():
        actual = kmeans.fit(KEY, x, 3)
        labels = kmeans.predict(actual.params, x)
        with pytest.raises(ValueError, match="k=300"):
            kmeans.fit(KEY, x, 300)
        with pytest.raises(jax.dtypes.TypePromotionError):
            jnp.dot(labels, x)
    chex.assert_trees_all_equal(actual, expected)


@pytest.mark.slow
def test_transformations_trace_under_the_checking_modes():
    @jax.jit
    def compute_loss(x, key):
        return selection.sweep(kmeans, key, x, [2, 3]).scores.sum()

    function = jax.jit(jax.vmap(jax.grad(compute_loss), (0, None)))
    with use_checking_modes():
        traced = function.trace(jax.ShapeDtypeStruct((2, 50, 3), jnp.float32), KEY)
    assert traced.out_info.shape == (2, 50, 3)


def test_public_functions_can_be_pickled():
    for function in (kmeans.fit, jaxunsup.standardize, extend.EMModel.fit):
        assert pickle.loads(pickle.dumps(function)) is function
