"""Derivatives under other transformations, at ties, and of fits that did not converge."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import jaxunsup
from jaxunsup import Status, fa, gmm, ica, kmeans, pca, zca
from jaxunsup._engine.autodiff import gmres
from tests.derivatives import assert_close_in_norm, check_derivatives, with_derivatives
from tests.helpers import KEY, f32, make_blobs, make_factor_data, make_mixed_sources

K = 3
# The derivative does not depend on the search for the solution, so each fit is one run.
FITS = {
    "kmeans": lambda x, **options: kmeans.fit(KEY, x, K, n_init=1, refine=False, **options),
    "gmm": lambda x, **options: gmm.fit(KEY, x, K, n_init=1, **options),
    "fa": lambda x, **options: fa.fit(KEY, x, K, n_init=1, **options),
    "pca": lambda x, **options: pca.fit(x, K, solver="iterative", **options),
    "ica": lambda x, **options: ica.fit(KEY, x, K, n_init=1, **options),
    "zca": zca.fit,
}


def make_data(name, rng, k=K):
    n = 241  # odd, so that sharding has to pad
    if name in ("kmeans", "gmm"):
        return make_blobs(rng, n, k=k)[0]
    if name == "ica":
        return make_mixed_sources(rng, n, 4)[0]
    return make_factor_data(rng, n, 30 if name == "pca" else 8, k)


def make_white_noise(rng, n, d):
    """Return rows whose covariance is the identity, up to rounding error."""
    basis = np.linalg.qr(np.c_[np.ones(n), rng.normal(size=(n, d))])[0][:, 1:]
    return basis * n**0.5


@functools.cache
def create_gradient_function(name, **options):
    """Return the jitted gradient of a scalar that depends on every field of a fit."""

    def compute_objective(x, weight):
        fit = FITS[name](x, sample_weight=weight, **options)
        return fit.loss + sum(jnp.sin(leaf + 1).sum() for leaf in fit.params), fit.status

    return jax.jit(jax.grad(compute_objective, (0, 1), has_aux=True))


# The module scope orders the tests by model, so one worker traces each program.
@pytest.fixture(scope="module", params=FITS)
def model_name(request):
    return request.param


@pytest.mark.slow
def test_gradients_compose_with_vmap_and_sharding(model_name, rng):
    x, compute_gradients = make_data(model_name, rng), create_gradient_function(model_name)
    weights = f32(rng.uniform(0.5, 2, (2, len(x))))
    sharded, mask = jaxunsup.shard(x)
    padded_weights = np.pad(weights, ((0, 0), (0, len(sharded) - len(x))))

    def compute_batch(x, weights):
        return jax.vmap(compute_gradients, (None, 0))(x, weights * mask[None])

    compiled = jax.jit(compute_batch).lower(sharded, padded_weights).compile()
    batch = jax.device_get(compiled(sharded, padded_weights)[0])
    for index, weight in enumerate(weights):
        for actual, expected in zip(batch, compute_gradients(x, weight)[0], strict=True):
            assert_close_in_norm(actual[index, : len(x)], expected, 1e-3)
            assert (actual[index, len(x) :] == 0).all()
    gathers = [line for line in compiled.as_text().splitlines() if " all-gather(" in line]
    assert not any(f"{len(sharded)},{x.shape[1]}]" in line for line in gathers)


@pytest.mark.slow
def test_gradients_are_finite_on_degenerate_data_and_at_extreme_scales(model_name, rng):
    x, compute_gradients = make_data(model_name, rng), create_gradient_function(model_name)
    weight, duplicate, constant = np.ones(len(x), np.float32), x.copy(), x.copy()
    duplicate[:, 1], constant[:, 1] = x[:, 0], 5
    statuses = set()
    for data in (x[np.arange(len(x)) % 2], 0 * x, 0 * x + 3, duplicate, constant):
        gradients, status = compute_gradients(data, weight)
        statuses.add(int(status))
        assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert Status.DEGENERATE in statuses
    for scale in (2.0**-40, 2.0**40):
        gradients, _ = compute_gradients(x * f32(scale), weight)
        assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gmm", "fa", "pca", "ica"])
def test_gradients_are_finite_at_max_iter(name, rng):
    compute_gradients = create_gradient_function(name, max_iter=1)
    for _ in range(10):
        x = f32(rng.normal(size=(200, 40 if name == "pca" else 7)))
        gradients, status = compute_gradients(x, np.ones(len(x), np.float32))
        assert status == Status.MAX_ITER
        assert all(np.isfinite(each).all() and np.any(each) for each in gradients)


@pytest.mark.slow
def test_kmeans_gradient_is_exact_at_max_iter(rng):
    statuses = []

    def compute_fields(x):
        fit = kmeans.fit_from(initial_params, x, max_iter=2)
        jax.debug.callback(lambda status: statuses.append(int(status)), fit.status)
        return fit.params, fit.loss

    with jax.enable_x64():
        x = rng.normal(size=(200, 2))
        initial_params = kmeans.Params(x[:5])
        check_derivatives(compute_fields, (x,), eps=1e-7, atol=1e-6, rtol=1e-5)
    jax.effects_barrier()
    assert set(statuses) == {Status.MAX_ITER}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kmeans", "gmm", "fa", "ica"])
def test_scan_over_step_has_exact_gradient(name, rng):
    model, optimizer = getattr(jaxunsup, name), ica.relative_lbfgs()

    def run_steps(params, x, weight):
        def step(state, _):
            if model is ica:
                return ica.step(*state, x, optimizer, sample_weight=weight), None
            return (model.step(state[0], x, sample_weight=weight), None), None

        state = params, optimizer.init(params.unmixing) if model is ica else None
        return jax.lax.scan(step, state, length=3)[0][0]

    with jax.enable_x64():
        x = np.float64(make_data(name, rng, k=2))
        d = x.shape[1]
        params = {
            # The distant centroid's cluster is empty, so the first step refills it.
            "kmeans": kmeans.Params(np.r_[x[:2], [[1e3] * d]]),
            "gmm": gmm.Params(np.zeros(2), x[:2], np.tile(np.eye(d), (2, 1, 1))),
            "fa": fa.Params(x[0], x[1:3].T, np.ones(d)),
            "ica": ica.Params(np.zeros(d), np.eye(d), np.ones(d), np.zeros(d)),
        }[name]
        point = params, x, rng.uniform(0.5, 2, len(x))
        check_derivatives(run_steps, point, eps=1e-6, atol=1e-6, rtol=1e-5, forward=False)


@pytest.mark.parametrize(
    ("standard_deviations", "k"),
    [([3, 1, 0, 0], 1), ([3, 2, 1, 1], 2), ([2, 2, 1, 1], 2), ([2 + 1e-6, 2, 2, 1], 3)],
)
def test_pca_reconstruction_gradient_is_correct_at_ties(standard_deviations, k, rng):
    x = make_white_noise(rng, 50, 4) * standard_deviations
    x = x @ np.linalg.qr(rng.normal(size=(4, 4)))[0]
    cotangent, direction = rng.normal(size=(2, *x.shape))

    def compute_reference(x):
        centered = x - x.mean(0)
        axes = np.linalg.svd(centered)[2][:k]
        return np.vdot(cotangent, centered @ axes.T @ axes + x.mean(0))

    def compute_objective(x):
        params = pca.fit(x, k).params
        reconstruction = pca.inverse_transform(params, pca.transform(params, x))
        return jnp.vdot(f32(cotangent), reconstruction)

    upper, lower = (compute_reference(x + h * direction) for h in (1e-6, -1e-6))
    gradient = jax.grad(compute_objective)(f32(x))
    assert_allclose(np.vdot(gradient, direction), (upper - lower) / 2e-6, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pca", "zca"])
def test_second_derivatives_are_correct_at_ties_inside_scan(name, rng):
    def compute_invariants(x):
        if name == "zca":
            return zca.transform(zca.fit(x).params, x)
        params = pca.fit(x, 2).params
        return params.components.T @ params.components, params.total_variance

    compute_batch = functools.partial(jax.lax.map, compute_invariants)
    options = {"eps": 1e-5, "atol": 1e-6, "rtol": 1e-5}
    with jax.enable_x64():
        x = make_white_noise(rng, 12, 4) * ([1, 1, 1, 1] if name == "zca" else [2, 2, 0, 0])
        point = (np.stack([x, 2 * x]),)
        if name == "zca":  # The derivatives of the JVP and VJP cover every second order.
            check_derivatives(with_derivatives(compute_batch, seed=1), point, **options)
        else:
            # PCA's central differences have errors of 3e-6 here. `check_grads` allows
            # that, since it multiplies the tolerances by the size of the array.
            check_grads(jax.jit(compute_batch), point, 2, **options)


def test_standardize_gradient_ignores_nan_in_zero_weight_row(rng):
    x, weight = f32(rng.normal(size=(6, 2))), f32([1, 1, 1, 1, 1, 0])

    def compute_objective(x):
        return jnp.sin(jaxunsup.standardize(x, sample_weight=weight)[0][:5]).sum()

    expected = jax.grad(compute_objective)(x)
    x[5] = np.nan
    assert_allclose(jax.grad(compute_objective)(x), expected)
    assert np.isnan(jaxunsup.standardize(x, sample_weight=weight)[0][5]).all()


def test_gmres_converges_on_ill_conditioned_system(rng):
    # Fixed-point iteration would need 100,000 products, and the solver may use 1,000.
    eigenvalues, b = np.geomspace(1e-4, 1, 300), rng.normal(size=300)
    with jax.enable_x64():
        solution = gmres.solve_gmres(
            lambda vector: eigenvalues * vector, jnp.asarray(b), tol=1e-9, budget=1000
        )
    assert_allclose(solution, b / eigenvalues, rtol=1e-5)
