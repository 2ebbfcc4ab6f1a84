"""The GPU and TPU code paths, lowered for those platforms or run on a CPU."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxunsup
from jaxunsup import Status, fa, gmm, ica, kmeans, metrics, pca, selection, zca
from jaxunsup._engine.backend import use_platform
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.faults import create_empty_fault
from jaxunsup._engine.linalg.segments import gather_or_zero, sum_sorted_segments
from jaxunsup._engine.solvers import loop
from jaxunsup._engine.tracing import mark_retraceable, pytree_dataclass
from jaxunsup.kmeans._sums import compute_cluster_sums
from tests.accelerators import find_equations, mock_rounded_products, retrace_with
from tests.helpers import (
    COVARIANCE_TYPES,
    KEY,
    f32,
    get_matmul_precisions,
    make_blobs,
    make_factor_data,
    make_mixed_sources,
)

MODELS = {m.__name__.split(".")[1]: m for m in (kmeans, gmm, fa, pca, ica, zca)}
SGD = optax.sgd(0.1)
FITS = {
    "kmeans": lambda x, **options: kmeans.fit(KEY, x, 3, **options),
    "gmm": lambda x, **options: gmm.fit(KEY, x, 4, **options),
    "fa": lambda x, **options: fa.fit(KEY, x, 2, **options),
    "pca": lambda x, **options: pca.fit(x, 2, **options),
    "iterative pca": lambda x, **options: pca.fit(x, 2, solver="iterative", **options),
    "ica": lambda x, **options: ica.fit(KEY, x, 4, **options),
}
cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="simulates a GPU")


def make_data(name):
    rng = np.random.default_rng(0)
    if name == "ica":
        return make_mixed_sources(rng, 2000, 12)[0]
    if name in ("kmeans", "gmm"):
        return make_blobs(rng, 2000, 12, 3 if name == "kmeans" else 4)[0]
    return make_factor_data(rng, 2000, 30)


def call_all_tools(x):
    labels, square = (x[:, 0] > 0).astype(jnp.int32), x[: x.shape[1]]

    def compute_objective(x):
        scores = metrics.silhouette, metrics.calinski_harabasz, metrics.davies_bouldin
        rotated = (
            fa.rotate(x[:9, :3], method).loadings for method in ("promax", "oblimin")
        )
        return sum(score(x, labels, 2) for score in scores) + sum(rotated).sum()

    return (
        jax.value_and_grad(compute_objective)(x),
        metrics.adjusted_rand(labels, labels, 2),
        metrics.amari_distance(square, square),
        metrics.match_components(square, square),
        selection.parallel_analysis(KEY, x),
        selection.sweep(kmeans, KEY, x[:500], [2, 3], metric="cosine"),
    )


def call_all_functions(name, x):
    """Return the results of a model's public functions, and some of their gradients."""
    if name == "tools":
        return call_all_tools(x)
    model, k = MODELS[name], 3

    def get_fit_arguments(x):
        return {"pca": (x, k), "zca": (x,)}.get(name, (KEY, x, k))

    original_x, fit_arguments = x, get_fit_arguments(x)
    fit = model.fit(*fit_arguments)
    params = fit.params
    arguments = {
        "fit_covariance": lambda: (KEY, jnp.eye(x.shape[1]), k),
        "chi_square_covariance": lambda: (params, jnp.eye(x.shape[1]), 100),
        "n_parameters": lambda: (params,),
        "remove": lambda: (params, x, [0]),
        "rotate": lambda: (params.loadings, "promax"),
        "rotate_scores": lambda: (x[:, :k], params.loadings, params.loadings),
        "stability": lambda: (KEY, params, x),
        "truncate": lambda: (params, 2),
        "init": lambda: fit_arguments,
        "online_init": lambda: fit_arguments,
        "online_step": lambda: (results_by_name["online_init"], x),
        "sample": lambda: (KEY, params, 100),
        "soft_assign": lambda: (params, x, 1.0),
        "update": lambda: (params, x, model.predict(params, x)),
        "m_step": lambda: (params, x, model.e_step(params, x)),
        "elbo": lambda: (params, x, model.e_step(params, x)),
        "inverse_transform": lambda: (params, model.transform(params, x)),
    }
    if model is ica:
        arguments["step"] = lambda: (params, SGD.init(params.unmixing), x, SGD)
    results_by_name = {"fit": fit}
    for function in model.__all__:
        if function.islower() and function not in ("fit", "fit_stream", "relative_lbfgs"):
            args = arguments.get(function, lambda: (params, x))()
            results_by_name[function] = getattr(model, function)(*args)
    properties = [a for a, v in vars(model.Params).items() if isinstance(v, property)]
    results_by_name |= {a: getattr(params, a) for a in properties if a != "metric"}
    variant_options = {"gmm": [{"covariance": each} for each in COVARIANCE_TYPES[1:]]}
    variant_options |= {
        "pca": [{"solver": "svd"}, {"solver": "iterative"}],
        "ica": [{"batch_size": 64}],
    }
    variants = [
        model.fit(*fit_arguments, **options) for options in variant_options.get(name, [])
    ]

    def compute_objective(x):
        results = [model.fit(*get_fit_arguments(x)), model.loss(params, x)]
        for function in sorted({"step", "online_step"} & results_by_name.keys()):
            args = arguments.get(function, lambda: (params, x))()
            results.append(
                getattr(model, function)(*(x if a is original_x else a for a in args))
            )
        return sum(a.sum() for a in jax.tree.leaves(results) if a.dtype == jnp.float32)

    gradients = jax.grad(compute_objective)(x), jax.grad(model.loss)(params, x)
    results = jax.tree.leaves(
        (results_by_name, variants, gradients, jaxunsup.standardize(x))
    )
    return [result for result in results if not isinstance(result, str)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MODELS, "tools"])
def test_functions_export_with_highest_matmul_precision(name):
    x = jax.ShapeDtypeStruct((50000, 32), jnp.float32)
    function = jax.jit(functools.partial(call_all_functions, name))
    for platform in ("cuda", "tpu"):
        text = jax.export.export(function, platforms=[platform])(x).mlir_module()
        matmuls = re.findall(r"stablehlo\.(?:dot_general|dot|convolution) .*", text)
        assert len(matmuls) > 5
        assert [line for line in matmuls if "[HIGHEST, HIGHEST]" not in line] == []


@pytest.mark.slow
def test_gpu_fits_have_no_nondeterministic_scatter():
    def find_nondeterministic_scatters(backend, fits):
        with use_platform(backend):
            jaxpr = jax.make_jaxpr(fits)(
                jax.ShapeDtypeStruct((50000, 32), jnp.float32)
            ).jaxpr
        return [
            equation
            for equation in find_equations(jaxpr, "scatter-add")
            if jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)
            and not equation.params["unique_indices"]
        ]

    def run_fits(x):
        return [fit(x) for fit in FITS.values()], kmeans.fit(KEY, x, 500)

    assert find_nondeterministic_scatters("gpu", run_fits) == []
    assert find_nondeterministic_scatters(
        "cpu", lambda x: kmeans.step(kmeans.Params(x[:500]), x)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kmeans", "gmm", "fa", "pca", "ica"])
def test_same_key_gives_bitwise_identical_fit(name):
    chex.assert_trees_all_equal(*(FITS[name](make_data(name)) for _ in range(2)))


@cpu_only
@pytest.mark.slow
def test_gpu_code_paths_match_cpu_results(rng):
    x = make_blobs(rng, 2000, 12)[0]

    def run_fits():
        large_k_fit = kmeans.fit_from(kmeans.Params(x[:150]), x)
        return [large_k_fit, *(FITS[name](make_data(name)) for name in ("kmeans", "gmm"))]

    with use_platform("gpu"):
        gpu_fits = run_fits()
    for actual, expected in zip(gpu_fits, run_fits(), strict=True):
        assert actual.status == Status.CONVERGED
        assert_allclose(actual.loss, expected.loss, rtol=1e-5)
        if isinstance(expected.params, kmeans.Params):
            assert actual.n_iter == expected.n_iter


def test_gpu_cluster_sums_match_cpu_values_and_gradient(rng):
    x, weight = f32(rng.normal(size=(900, 3))), f32(rng.integers(3, size=900))
    labels = rng.geometric(0.02, 900) % 130

    def compute_sums_and_gradient():
        def compute_sums(x):
            with mark_retraceable(True):  # so that the CPU runs the assumed platform's code
                return compute_cluster_sums(
                    jnp.asarray(weight[:130, None] * x[:130]), Rows(x, weight), labels
                )

        def compute_objective(x):
            return sum(jnp.sin(sums).sum() for sums in compute_sums(x)[1:]) / 100

        return jax.jit(lambda x: (compute_sums(x), jax.grad(compute_objective)(x)))(x)

    with use_platform("gpu"):
        actual = compute_sums_and_gradient()
    with use_platform("cpu"):
        expected = compute_sums_and_gradient()
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-4)


@pytree_dataclass
class HalvingSolver:
    data: Rows

    def initialize(self, value):
        return value

    def advance(self, value):
        return value / 2, loop.Report(value, value < 0.01)

    def extract(self, value):
        return value, create_empty_fault()


@pytest.mark.parametrize("max_iter", [3, 6, 50])
def test_result_is_independent_of_convergence_check_interval(max_iter):
    def run_on(platform):
        with use_platform(platform):
            return loop.run_solver(
                HalvingSolver(Rows(jnp.ones((1, 1)))), jnp.float32(5), max_iter
            )

    assert run_on("cpu").n_iter == min(max_iter, 9)
    chex.assert_trees_all_equal(run_on("gpu"), run_on("cpu"))


@pytest.mark.parametrize(("n", "k"), [(1000, 7), (1000, 400), (5, 9), (4096, 1)])
def test_sum_sorted_segments_matches_one_hot_product(n, k, rng):
    labels = np.minimum(rng.geometric(4 / (k + 4), n) - 1, k - 1).astype(np.int32)
    terms = jnp.asarray(f32(rng.integers(9, size=(n, 3))))
    compute_sums = jax.jit(
        lambda a: sum_sorted_segments(
            lambda rows, _: gather_or_zero(terms, rows).sum(1), a, k
        )
    )
    assert_array_equal(compute_sums(labels), np.eye(k)[labels].T @ terms)


@pytest.mark.parametrize("name", FITS)
def test_precision_applies_only_to_matmuls_over_rows(name):
    fit, x = functools.partial(FITS[name], precision="high"), make_data(name)
    precisions = set(get_matmul_precisions(jax.make_jaxpr(fit)(x).jaxpr))
    assert jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X3 in precisions
    assert name == "kmeans" or (jax.lax.Precision.HIGHEST,) * 2 in precisions
    with pytest.raises(ValueError, match="precision must be one of 'highest', 'high'"):
        FITS[name](x, precision="tf32")


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "rtol"), [("high", 1e-5), ("fastest", 1e-3)])
def test_fits_converge_on_rounded_products(precision, rtol):
    with retrace_with(mock_rounded_products()):
        fits = {
            name: fit(make_data(name) + 50, precision=precision)
            for name, fit in FITS.items()
        }
    for name, fit in fits.items():
        x = make_data(name) + 50
        assert fit.status == Status.CONVERGED, name
        loss = MODELS[name.split()[-1]].loss(fit.params, x)
        assert_allclose(loss, FITS[name](x).loss, rtol=rtol, err_msg=name)


@pytest.mark.slow
def test_predict_labels_every_row_with_rounded_products(rng):
    x = f32(rng.normal(size=(5000, 12)) + 300 * rng.integers(2, size=(5000, 1)))
    with retrace_with(mock_rounded_products()):
        approximate, exact = (
            kmeans.predict(kmeans.Params(x[:40]), x, precision=precision)
            for precision in ("fastest", "highest")
        )
    assert (approximate >= 0).all()
    assert (approximate != exact).any()
