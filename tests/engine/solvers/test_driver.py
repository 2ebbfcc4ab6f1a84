"""The dtypes and devices of the driver's results."""

import warnings

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import FitWarning, fa, kmeans, pca
from tests.engine.helpers import fit_model, generate_data, parametrize_models
from tests.helpers import KEY, make_blobs, make_factor_data


@pytest.mark.slow
@parametrize_models
def test_numpy_stages_keep_float32_when_x64_is_enabled(name):
    with jax.enable_x64():
        fit = fit_model(name, generate_data(name, 500), 3, sample_weight=np.ones(500))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(fit)} == {"float32", "int32"}


def test_kmeans_init_has_gradient(rng):
    x, _ = make_blobs(rng)
    gradient = jax.grad(lambda x: kmeans.init(KEY, x, 3).centroids.sum())(x)
    assert sorted(np.asarray(gradient).mean(1))[-4:] == [0, 1, 1, 1]


def test_results_stay_on_the_device_of_the_data(rng):
    device = jax.devices()[-1]
    fit = pca.fit(jax.device_put(make_factor_data(rng), device), 2)
    assert {leaf.device for leaf in jax.tree.leaves(fit)} == {device}


def test_fit_from_accepts_params_on_mesh_with_host_rows(rng):
    x, _ = make_blobs(rng)
    sharding = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P())
    start = fa.Params(x[0], x[1:2].T, np.ones(3, np.float32))
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        fit = fa.fit_from(jax.device_put(start, sharding), x)
    assert_allclose(fit.loss, fa.loss(fit.params, x), rtol=1e-5)
    assert fa.transform(fit.params, x).devices() == set(jax.devices())


def test_results_are_jax_arrays_when_jit_is_disabled(rng):
    with jax.disable_jit():
        fit = pca.fit(make_factor_data(rng), 2)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(fit))
