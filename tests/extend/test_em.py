"""`EMModel`, mostly on a Poisson mixture that uses only the public API."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose

import jaxunsup
from jaxunsup import FitWarning, Status, extend, selection
from tests.helpers import KEY, assert_never_rises, f32, f64, is_same_partition

RATES = np.array([[2.0, 30], [12, 4], [40, 45]])
LABELS = np.arange(300) % 3
COUNTS = f32(np.random.default_rng(0).poisson(RATES[LABELS]))
# Two components that overlap, on which plain EM is slow.
OVERLAPPING_COUNTS = f32(
    np.random.default_rng(1).poisson([[5.0, 6], [7, 4]], (150, 2, 2)).reshape(300, 2)
)


def init_params(key, x, sample_weight, k):
    probabilities = sample_weight / sample_weight.sum()
    rows = jax.random.choice(key, x, (k,), replace=False, p=probabilities)
    return {"weights": jnp.full(k, 1 / k), "rates": rows + 0.5}


def compute_log_joints(params, x):
    rates = params["rates"]
    constants = jnp.log(params["weights"]) - rates.sum(1)
    return x @ jnp.log(rates).T + constants[None] - gammaln(x + 1).sum(1, keepdims=True)


def compute_statistics(params, x, sample_weight):
    log_joints = compute_log_joints(params, x)
    resp = jax.nn.softmax(log_joints) * sample_weight[:, None]
    return -sample_weight @ jax.nn.logsumexp(log_joints, 1), (resp.sum(0), resp.T @ x)


def update_params(params, statistics):
    mass, weighted_sums = statistics
    return {"weights": mass, "rates": weighted_sums / mass[:, None]}


def decode_params(log_params):
    weights = jax.nn.softmax(log_params["weights"])
    return {"weights": weights, "rates": jnp.exp(log_params["rates"])}


PLAIN_MODEL = extend.EMModel(init_params, compute_statistics, update_params)
# With acceleration, `predict` and `n_parameters`.
FULL_MODEL = dataclasses.replace(
    PLAIN_MODEL,
    encode=lambda params: jax.tree.map(jnp.log, params),
    decode=decode_params,
    predict_labels=lambda params, x: compute_log_joints(params, x).argmax(1),
    count_parameters=lambda params: params["rates"].size + len(params["weights"]) - 1,
)


def sort_rates(fit):
    rates = np.asarray(fit.params["rates"])
    return rates[np.argsort(rates[:, 0])]


@pytest.mark.parametrize("model", [PLAIN_MODEL, FULL_MODEL], ids=["plain", "accelerated"])
def test_fit_recovers_cluster_means_with_consistent_diagnostics(model):
    fit = model.fit(KEY, COUNTS, 3)
    assert fit.status == Status.CONVERGED
    assert_allclose(sort_rates(fit), [COUNTS[j::3].mean(0) for j in range(3)], rtol=1e-3)
    assert_allclose(fit.loss, model.loss(fit.params, COUNTS), rtol=1e-6)
    assert fit.restarts.loss.shape == (12,)
    assert fit.loss == fit.restarts.loss.min()
    assert_never_rises(fit.history)
    assert is_same_partition(FULL_MODEL.predict(fit.params, COUNTS), LABELS)


def test_plain_em_matches_step_and_acceleration_halves_iterations():
    initial_params = PLAIN_MODEL.init(KEY, OVERLAPPING_COUNTS, 2)
    with pytest.warns(FitWarning, match="all 2 iterations"):
        two_step_fit = PLAIN_MODEL.fit_from(initial_params, OVERLAPPING_COUNTS, max_iter=2)
    expected = PLAIN_MODEL.step(
        PLAIN_MODEL.step(initial_params, OVERLAPPING_COUNTS), OVERLAPPING_COUNTS
    )
    chex.assert_trees_all_close(two_step_fit.params, expected, rtol=1e-5)
    plain, accelerated = (
        model.fit_from(initial_params, OVERLAPPING_COUNTS)
        for model in (PLAIN_MODEL, FULL_MODEL)
    )
    assert accelerated.n_iter < plain.n_iter / 2
    chex.assert_trees_all_close(accelerated.params, plain.params, rtol=1e-3)


def test_weights_repeat_rows_and_zero_weight_masks_nan(rng):
    weight = rng.integers(3, size=len(COUNTS))
    x = np.where(weight[:, None] > 0, COUNTS, np.nan)
    expected = [np.average(COUNTS[j::3], 0, weight[j::3]) for j in range(3)]
    assert_allclose(
        sort_rates(PLAIN_MODEL.fit(KEY, x, 3, sample_weight=weight)), expected, rtol=1e-3
    )


def test_sharded_and_streamed_fits_match_in_memory_fit():
    expected = sort_rates(PLAIN_MODEL.fit(KEY, COUNTS, 3))
    rows, weight = jaxunsup.shard(COUNTS)
    assert_allclose(
        sort_rates(PLAIN_MODEL.fit(KEY, rows, 3, sample_weight=weight)), expected, rtol=1e-5
    )
    streamed = FULL_MODEL.fit_stream(KEY, np.split(COUNTS, [7, 200]), 3)
    assert_allclose(sort_rates(streamed), expected, rtol=1e-5)


def test_invalid_input_raises_eagerly_and_sets_status_under_vmap():
    x = np.stack([COUNTS, COUNTS])
    x[1, 7, 1] = np.nan
    with pytest.raises(ValueError, match="Row 7 of x holds NaN or inf, in column 1"):
        PLAIN_MODEL.fit(KEY, x[1], 3)
    fits = jax.vmap(lambda x: PLAIN_MODEL.fit(KEY, x, 3))(x)
    assert fits.status.tolist() == [Status.CONVERGED, Status.INVALID_INPUT]
    assert np.isnan(fits.params["rates"][1]).all()
    with pytest.raises(ValueError, match="1 of 2 fits ended INVALID_INPUT"):
        jaxunsup.check(fits)
    with pytest.warns(FitWarning, match="non-finite"):
        assert PLAIN_MODEL.fit(KEY, -COUNTS, 3).status == Status.DIVERGED


@pytest.mark.slow
def test_gradient_matches_central_differences(rng):
    initial_params = PLAIN_MODEL.init(KEY, OVERLAPPING_COUNTS, 2)

    def compute_statistic(x, weight, tol=None):
        fit = FULL_MODEL.fit_from(initial_params, x, tol=tol, sample_weight=weight)
        return fit.params["rates"][0, 0] + 3 * fit.params["weights"][1] + fit.loss

    point = OVERLAPPING_COUNTS + 1, np.ones(len(OVERLAPPING_COUNTS), np.float32)
    direction = [rng.normal(size=array.shape) for array in point]
    gradient = jax.jit(jax.grad(compute_statistic, (0, 1)))(*point)
    with jax.enable_x64():
        upper, lower = (
            float(
                compute_statistic(
                    *map(lambda a, b, h=h: f64(a) + h * b, point, direction), 1e-12
                )
            )
            for h in (1e-5, -1e-5)
        )
    assert_allclose(
        sum(map(np.vdot, gradient, direction)), (upper - lower) / 2e-5, rtol=5e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("criterion", [None, "silhouette"])
def test_sweep_selects_true_k(criterion):
    sweep = selection.sweep(FULL_MODEL, KEY, COUNTS, [2, 3, 4], criterion=criterion)
    assert sweep.criterion == (criterion or "bic")
    assert sweep.best_k == 3


@pytest.mark.slow
def test_sweep_without_optional_functions_uses_held_out_loss():
    sweep = selection.sweep(PLAIN_MODEL, KEY, COUNTS, [2, 3], folds=2)
    assert (sweep.criterion, sweep.best_k) == ("held-out", 3)


def test_local_search_improves_poor_initial_params():
    def init_identical_components(key, x, sample_weight, k):
        return {"weights": jnp.full(k, 1 / k), "rates": jnp.full((k, 2), 20.0)}

    def propose_params(key, params, x, sample_weight):
        """Move a random component to the least likely row."""
        row = x[compute_log_joints(params, x).max(1).argmin()]
        return params | {
            "rates": params["rates"].at[jax.random.randint(key, (), 0, 3)].set(row + 0.5)
        }

    model = dataclasses.replace(
        PLAIN_MODEL, init_params=init_identical_components, propose=propose_params
    )
    fit = model.fit(KEY, COUNTS, 3, n_init=2)
    assert fit.loss < fit.restarts.loss.min() - 1
    assert_allclose(fit.loss, PLAIN_MODEL.fit(KEY, COUNTS, 3).loss, rtol=1e-5)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Location:
    mean: jax.Array
    version: jax.Array


def test_fit_converges_in_any_origin_and_unit_and_preserves_integers(rng):
    def halve_distance(params, offset):
        return Location(params.mean + offset / 2, params.version)

    model = extend.EMModel(
        lambda key, x, weight, k: Location(x[:2], 7),
        lambda params, x, weight: (
            weight @ jnp.square(x - params.mean[:1]).sum(1),
            (weight[:, None, None] * (x[:, None] - params.mean[None])).sum(0),
        ),
        halve_distance,
    )
    x = f32(rng.normal(size=(100, 2)) * [10, 1e-3] + [1e5, 0])
    fit = model.fit(KEY, x, 1, n_init=1)
    assert fit.params.version == 7
    assert_allclose((fit.params.mean[0] - f64(x).mean(0)) / x.std(0), 0, atol=2e-2)


def test_padding_supports_statistics_that_are_infinite_at_zero(rng):
    def sum_logs(mean, x, weight):
        return weight @ jnp.square(jnp.log(x[:, 0]) - mean), weight @ jnp.log(x[:, 0])

    model = extend.EMModel(lambda *_: 0.0, sum_logs, lambda _, mean: mean)
    x = f32(rng.lognormal(size=(20001, 1)))  # The last block overlaps the one before.
    assert_allclose(model.step(0.0, x[:50]), np.log(x[:50]).mean(), atol=1e-6)
    for fit in (model.fit(KEY, x, 1), model.fit_stream(KEY, np.split(x, [37]), 1)):
        assert_allclose(fit.params, np.log(f64(x)).mean(), atol=1e-6)


def test_save_and_load_restore_custom_pytree(tmp_path):
    fit, path = PLAIN_MODEL.fit(KEY, COUNTS, 3), tmp_path / "fit.npz"
    jaxunsup.save(path, fit)
    chex.assert_trees_all_equal(
        jaxunsup.load(path, like=PLAIN_MODEL.init(KEY, COUNTS, 2)), fit
    )
    with pytest.raises(ValueError, match="like="):
        jaxunsup.load(path)
    with pytest.raises(
        ValueError, match=r"like has the arrays .*'rates'.* holds .*'weights'"
    ):
        jaxunsup.load(path, like={"rates": 0})
    nested = [Location(jnp.ones(2), jnp.int32(3)), {"a/b": (jnp.zeros(1),)}]
    jaxunsup.save(path, nested)
    chex.assert_trees_all_equal(jaxunsup.load(path, like=nested), nested)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"update_params": None}, "update_params must be a function"),
        ({"encode": jnp.log}, "both encode and decode"),
        ({"init_params": lambda *_: None}, "init_params must return a pytree"),
        (
            {"compute_statistics": lambda _, x, weight: weight @ x},
            r"must return \(loss, stat",
        ),
        ({"compute_statistics": lambda _, x, weight: (weight, x)}, "one weighted sum"),
        ({"update_params": lambda _, sums: {"rates": sums[1]}}, "structure and shapes"),
    ],
)
def test_invalid_function_raises_error_with_its_name(changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(PLAIN_MODEL, **changes).fit(KEY, COUNTS, 3)


@pytest.mark.slow
def test_fit_is_differentiable_in_closed_over_values():
    x = np.float32([[1], [3], [8]])

    @jax.jit
    def fit_mean(scale):
        def compute_statistics(mean, x, weight):
            return weight @ (scale * x[:, 0] - mean) ** 2, scale * weight @ x[:, 0]

        model = extend.EMModel(lambda *_: jnp.ones(()), compute_statistics, lambda _, m: m)
        return model.fit_from(1.0, x).params

    assert_allclose(jax.value_and_grad(fit_mean)(2.0), [8, 4], rtol=1e-5)
