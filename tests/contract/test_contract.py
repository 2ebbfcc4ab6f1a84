"""The guarantees of the common API, checked on each of the five models."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxunsup
from jaxunsup import Status, fa, gmm, ica, kmeans, pca
from tests.derivatives import check_derivatives
from tests.helpers import (
    KEY,
    assert_never_rises,
    f32,
    get_matmul_precisions,
    make_blobs,
    make_factor_data,
    make_mixed_sources,
)

N = 241  # odd, so that sharding has to pad


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    model: ModuleType
    generate: Callable
    k: int
    options: dict = dataclasses.field(default_factory=dict)

    def make_data(self, seed=0):
        return self.generate(np.random.default_rng(seed))

    def fit(self, x, weight=None, key=KEY, **options):
        keys = () if self.model is pca else (key,)
        return self.model.fit(
            *keys, x, self.k, sample_weight=weight, **self.options, **options
        )

    def compute_invariants(self, params, x):
        """Return per-row values that are invariant to origin, scale and cluster order."""
        if self.model is kmeans:
            distances = np.sort(kmeans.transform(params, x), axis=1)
            return distances[:, :1] / distances[:, 1:]
        if self.model is gmm:
            return np.sort(gmm.e_step(params, x), axis=1)
        options = {"whiten": True} if self.model is pca else {}
        return np.asarray(self.model.transform(params, x, **options))

    def assert_equivalent(self, fit, x, other_fit, other_x):
        assert_allclose(
            self.compute_invariants(fit.params, x),
            self.compute_invariants(other_fit.params, other_x),
            atol=3e-3,
        )

    def bind_functions(self, params):
        """Return each public function of the data but the fits, as `f(x, weight)`."""

        def bind_weighted(function, *args):
            return lambda x, weight: function(*args, x, sample_weight=weight)

        model = self.model
        functions = {
            name: lambda x, _, name=name: getattr(model, name)(params, x)
            for name in ("predict", "transform", "log_prob", "e_step")
            if hasattr(model, name)
        }
        functions["loss"] = bind_weighted(model.loss, params)
        if hasattr(model, "inverse_transform"):
            functions["inverse"] = lambda x, _: model.inverse_transform(
                params, model.transform(params, x)
            )
        if model is not pca:
            functions["init"] = lambda x, weight: model.init(
                KEY, x, self.k, sample_weight=weight
            )
        if model is ica:
            functions["gradient"] = bind_weighted(ica.gradient, params)
            functions["step"] = lambda x, weight: ica.step(
                params, SGD.init(params.unmixing), x, SGD, sample_weight=weight
            )
        elif model is not pca:
            functions["step"] = bind_weighted(model.step, params)
        if model is kmeans:
            functions["update"] = lambda x, weight: kmeans.update(
                params, x, kmeans.predict(params, x), sample_weight=weight
            )
        if model in (gmm, fa):
            functions["m_step"] = lambda x, weight: model.m_step(
                params, x, model.e_step(params, x), sample_weight=weight
            )
        if model is gmm:
            functions["elbo"] = lambda x, weight: gmm.elbo(
                params, x, gmm.e_step(params, x), sample_weight=weight
            )
        return functions


SGD = optax.sgd(0.1)
CASES = {
    "kmeans": Case(kmeans, lambda rng: make_blobs(rng, N)[0], 3),
    "gmm": Case(gmm, lambda rng: make_blobs(rng, N)[0], 3),
    "fa": Case(fa, lambda rng: make_factor_data(rng, N), 2),
    "pca": Case(pca, lambda rng: make_factor_data(rng, N), 2, {"standardize": True}),
    "ica": Case(ica, lambda rng: make_mixed_sources(rng, N)[0], 3),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@functools.cache
def get_default_fit(case):
    return case.fit(case.make_data())


@pytest.mark.parametrize("seed", range(5))
def test_fit_fields_are_consistent(case, seed):
    x = case.make_data(seed)
    fit = case.fit(x, key=jax.random.key(seed))
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.loss, case.model.loss(fit.params, x), rtol=1e-5)
    assert fit.loss == fit.restarts.loss.min()
    assert (np.asarray(fit.history)[max(int(fit.n_iter) - 1, 0) :] == fit.loss).all()
    assert_never_rises(fit.history)
    chex.assert_equal_shape(list(fit.restarts))


@pytest.mark.slow
def test_vmap_isolates_invalid_batch_members(case):
    x = np.stack([case.make_data(seed) for seed in (0, 1, 0, 0, 0)])
    weight = np.ones((5, N), np.float32)
    x[2, 7, 1], weight[3], weight[4, 9] = np.nan, 0, -1
    keys = jax.random.split(KEY, 5)
    fits = jax.jit(jax.vmap(case.fit))(x, weight, keys)
    assert fits.status.tolist() == [Status.CONVERGED] * 2 + [Status.INVALID_INPUT] * 3
    members = [jax.tree.map(lambda leaf, i=i: leaf[i], fits) for i in range(5)]
    for i in (0, 1):
        case.assert_equivalent(members[i], x[i], case.fit(x[i], key=keys[i]), x[i])
    for i, message in [
        (2, "Row 7 of x"),
        (3, "Every sample_weight"),
        (4, "row 9 is negative"),
    ]:
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(members[i].params))
        with pytest.raises(ValueError, match=message):
            jaxunsup.check(members[i])
        with pytest.raises(ValueError, match=message):
            case.fit(x[i], weight[i])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kmeans", "gmm", "fa", "ica"])
def test_fit_from_supports_vmap_over_tol(name):
    case = CASES[name]
    x = case.make_data()
    params = kmeans.Params(x[:9:3]) if name == "kmeans" else case.model.init(KEY, x, case.k)
    fits = jax.vmap(lambda tol: case.model.fit_from(params, x, tol=tol))(
        jnp.array([10, 1e-4])
    )
    assert fits.n_iter[0] < fits.n_iter[1]
    assert_allclose(fits.loss[1], get_default_fit(case).loss, rtol=1e-5)


@pytest.mark.slow
def test_local_search_is_unchanged_by_vmap_and_sharding(rng):
    x, keys = np.float32(rng.normal(size=(N, 2))), jax.random.split(KEY, 4)

    def compute_loss_ratio(key, x, weight=None):
        fit = kmeans.fit(key, x, 12, n_init=1, sample_weight=weight)
        return fit.loss / fit.restarts.loss[0]

    expected = np.array([compute_loss_ratio(key, x) for key in keys])
    assert expected.min() < 0.99
    for data in ((x, None), jaxunsup.shard(x)):
        assert_allclose(
            jax.vmap(compute_loss_ratio, (0, None, None))(keys, *data), expected, rtol=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("case", ["kmeans", "gmm", "pca"], indirect=True)
def test_sharded_default_fit_matches_and_does_not_gather_data(case):
    """FA and ICA have no local search, so `test_meshes.py` covers their sharded fits."""
    x = case.make_data()
    sharded = jaxunsup.shard(x)
    compiled = jax.jit(case.fit).lower(*sharded).compile()
    fit = compiled(*sharded)
    case.assert_equivalent(fit, x, get_default_fit(case), x)
    assert_allclose(fit.loss, get_default_fit(case).loss, rtol=1e-5)
    if jax.device_count() > 1:
        assert "all-reduce" in compiled.as_text()
        subcomputations = compiled.as_text().split("\n", 1)[1].split("ENTRY")[0]
        assert f"[{len(sharded[0])}," not in subcomputations


@pytest.mark.slow
def test_fit_accepts_auto_sharding(case):
    x = case.make_data()[:-1]
    mesh = Mesh(np.array(jax.devices()), ("data",))
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    # K-means covers the local search, whose loop all models share.
    options = {"refine": False} if case.model is gmm else {}
    fit = case.fit(jax.device_put(x, sharding), **options)
    assert_allclose(fit.loss, case.model.loss(fit.params, x), rtol=1e-5)
    assert_allclose(fit.loss, get_default_fit(case).loss, rtol=0.02)


@pytest.mark.slow
def test_functions_compose_with_jit_vmap_sharding_and_padding(case):
    x = case.make_data()
    functions = case.bind_functions(get_default_fit(case).params)

    def call_functions(x, weight):
        return {name: function(x, weight) for name, function in functions.items()}

    padded = np.r_[x, np.full((3, x.shape[1]), np.nan, np.float32)]
    sharded, weight = jaxunsup.shard(padded, np.arange(N + 3) < N)
    batch = jax.jit(jax.vmap(call_functions, (None, 0)))(
        sharded, jnp.stack([weight, weight])
    )
    results = jax.tree.map(lambda leaf: np.asarray(leaf)[1], batch)
    results = jax.tree.map(lambda leaf: leaf[:N] if leaf.ndim else leaf, results)
    chex.assert_trees_all_close(
        results, jax.device_get(call_functions(x, None)), rtol=2e-3, atol=2e-4
    )


def test_loss_derivatives_match_central_differences(case, rng):
    x = case.make_data()
    params = jax.tree.map(lambda leaf: leaf * 1.1, get_default_fit(case).params)
    with jax.enable_x64():
        point = jax.tree.map(np.float64, (params, x, rng.uniform(0.5, 2, N)))
        check_derivatives(
            lambda params, x, weight: case.model.loss(params, x, sample_weight=weight),
            point,
            eps=1e-6,
            atol=1e-5,
            rtol=1e-5,
        )


def test_second_call_does_not_trace_or_compile(case, caplog):
    case.fit(case.make_data(), tol=1e-3)
    other_key = jax.random.key(1)
    with jax.log_compiles():
        case.fit(case.make_data(1), key=other_key, tol=np.float64(2e-3))
        case.fit(case.make_data(2))
        assert not caplog.records
        jax.jit(lambda x: x + 1)(1)
        assert caplog.records


@pytest.mark.slow
def test_result_dtype_follows_input_dtype(case):
    x = case.make_data()
    with jax.enable_x64():
        single_fit = jax.eval_shape(case.fit, x)
        double_fit = case.fit(np.float64(x))
        assert_allclose(
            double_fit.loss, case.model.loss(double_fit.params, np.float64(x)), rtol=1e-12
        )
    assert {leaf.dtype.name for leaf in jax.tree.leaves(single_fit)} == {"float32", "int32"}
    assert {leaf.dtype.name for leaf in jax.tree.leaves(double_fit)} == {"float64", "int32"}
    assert_allclose(np.float64(double_fit.loss), get_default_fit(case).loss, rtol=1e-5)


@pytest.mark.slow
def test_narrow_dtypes_are_promoted(case):
    x = np.clip(np.round(8 * case.make_data()) + 100, 0, 255).astype(np.uint8)
    params = case.fit(f32(x)).params
    expected = case.model.loss(params, f32(x))
    assert_allclose(case.fit(x).loss, expected, rtol=1e-5)
    for converted in (
        jnp.asarray(x, jnp.bfloat16),
        x.astype(np.float16),
        x.astype(np.int64),
        x.tolist(),
    ):
        assert_allclose(case.model.loss(params, converted), expected, rtol=1e-6)


def test_matmuls_use_highest_precision(case):
    functions = [case.fit, *case.bind_functions(get_default_fit(case).params).values()]
    traced = jax.make_jaxpr(lambda x: [function(x, None) for function in functions])(
        case.make_data()
    )
    assert set(get_matmul_precisions(traced.jaxpr)) == {(jax.lax.Precision.HIGHEST,) * 2}
