"""Case selection, baselines, reference losses and the loss check of `benchmark`."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from experiments.benchmarks import benchmark
from experiments.benchmarks.baselines import BASELINES, check_baselines
from experiments.benchmarks.benchmark import CaseResult, Measurement
from experiments.benchmarks.cases import Case, Problem, make_problem, resolve_shape
from experiments.benchmarks.reference_losses import REFERENCE_LOSSES, get_reference_loss
from experiments.config import ConfigError
from tests.experiments.helpers import X, load_config, parse_table_rows


@pytest.mark.parametrize("name", ["benchmark", "benchmark-short", "benchmark-gpu"])
def test_configs_name_known_baselines_and_targets(name):
    for cases in benchmark.select_cases(load_config(benchmark, name)).values():
        for case in cases:
            check_baselines(case)


def test_configs_cover_every_target_and_job():
    config = load_config(benchmark, "benchmark")
    for cases in (config.cases, config.held_out):
        assert {case.group for case in cases} == {target.job for target in config.targets}
    short_config = load_config(benchmark, "benchmark-short")
    assert {case.job for case in short_config.cases} == set(REFERENCE_LOSSES)


def test_only_selects_jobs_and_case_sets():
    config = replace(
        load_config(benchmark, "benchmark"), only=["held-out", "fa", "restarts"]
    )
    [(name, cases)] = benchmark.select_cases(config).items()
    assert name == "held-out"
    assert {case.job for case in cases} == {"fa", "kmeans-restarts", "gmm-restarts"}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("pca", "wine", 178, 13, 2), "wine.npz .* JAXUNSUP_DATA"),
        (Case("pca", "fashion-mnist", 100, 784, 2), "dataset-fashion-mnist"),
        (Case("pca", "blobs", 100, 4, 2, ["torch"]), "pip install torch"),
        (Case("pca", "blobs", 100, 4, 2, ["faiss"]), "no peer 'faiss' for pca"),
    ],
    ids=range(4),
)
def test_missing_requirement_is_reported_before_timing(
    case, message, tmp_path, monkeypatch
):
    monkeypatch.setenv("JAXUNSUP_DATA", str(tmp_path))
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delattr(benchmark, "_measure_problem")
    cases = [Case("pca", "blobs", 100, 4, 2), case]
    with pytest.raises(ConfigError, match=message):
        benchmark.run(benchmark.Config(1, cases, fashion_folder=str(tmp_path)))


def test_user_data_sets_case_shape_and_needs_no_true_mixing():
    mixing = np.eye(3) + 0.6
    np.save("x.npy", X @ mixing.T)
    case = resolve_shape(Case("ica", "x.npy", 999, 7, 7))
    assert (case.n, case.d, case.k) == (200, 3, 3)
    problem, reference = make_problem(case), get_reference_loss(case)
    unmixing = np.linalg.inv(mixing)
    assert_allclose(problem.x, X @ mixing.T, rtol=1e-6)
    true_loss = reference.evaluate_solution(problem, [unmixing])
    rescaled_loss = reference.evaluate_solution(problem, [-5 * unmixing[::-1]])
    assert rescaled_loss == pytest.approx(true_loss)
    assert reference.evaluate_solution(problem, [np.eye(3)]) > true_loss + 0.1


def test_reference_losses_match_definitions(rng):
    x, loadings, noise = rng.normal(size=(9, 4)), rng.normal(size=(4, 2)), rng.random(4)
    normal = stats.multivariate_normal(x.mean(0), loadings @ loadings.T + np.diag(noise))
    factor_loss = REFERENCE_LOSSES["fa"].loss_fn(x, loadings, noise)
    assert factor_loss == pytest.approx(-normal.logpdf(x).mean())
    logistic = stats.logistic(x.mean(0), noise).logpdf(x).sum(1).mean()
    logistic_loss = REFERENCE_LOSSES["logistic-ica"].loss_fn(x, np.diag(1 / noise))
    assert logistic_loss == pytest.approx(-logistic)
    unmixing = noise[:, None] * np.linalg.inv(x[:4])[::-1]
    assert REFERENCE_LOSSES["ica"].loss_fn(x[:4], unmixing) == pytest.approx(0, abs=1e-9)
    assert REFERENCE_LOSSES["ica"].loss_fn(np.eye(4), np.ones((4, 4))) == pytest.approx(1)


@pytest.mark.parametrize(
    ("losses", "expected_tol"),
    [
        ((1.0005, 1, 1, 1), 1e-3),
        ((1.2, 1.1999, 1.0005, 1), 1e-5),  # The search continues past a plateau.
        ((1.3, 1.2005, 1.2, 1.2), 1e-4),  # The baseline converges to a higher loss.
    ],
)
def test_baseline_uses_loosest_sufficient_tolerance(losses, expected_tol, monkeypatch):
    loss_by_tol = dict(zip(BASELINES["gmm", "gmmx"].tolerances, losses, strict=True))
    baseline = BASELINES["gmm", "gmmx"]._replace(make_solver=lambda *_: None)
    monkeypatch.setitem(BASELINES, ("gmm", "gmmx"), baseline)
    monkeypatch.setattr(
        benchmark,
        "_run_trial",
        lambda _, solver, tol: benchmark._Trial(solver, 0, loss_by_tol[tol], tol),
    )
    problem = Problem(Case("gmm", "blobs", 10, 2, 2), None)
    trial = benchmark._search_tolerance(problem, "gmmx", target_loss=1, timeout=1)
    assert trial.tol == expected_tol


@pytest.mark.parametrize(
    ("our_loss", "sharded_loss"), [(10.1, 10.0), (10.0, 10.1), (np.nan, 10.0)], ids=range(3)
)
def test_higher_loss_exits_with_error_after_tables(our_loss, sharded_loss, capsys):
    def make_result(k, our_loss, sharded_loss):
        # The slower baseline has the lower loss.
        baselines = [Measurement("fast", 2.0, 11.0), Measurement("slow", 3.0, 10.0)]
        case = Case("lloyd", "blobs", 100, 2, k)
        return CaseResult(
            case,
            Measurement("", 1.0, our_loss),
            Measurement("", 0.5, sharded_loss),
            baselines,
        )

    results = [make_result(2, 10.001, 9.0), make_result(3, our_loss, sharded_loss)]
    with pytest.raises(SystemExit, match=r"in:\s+lloyd, blobs 100 x 2, k=3$"):
        benchmark.report_results({"tuned": results}, [])
    passed_row, failed_row, *_ = parse_table_rows(capsys.readouterr().out)
    assert passed_row[2:] == ["fast", "2000", "2.00", "4.00", "-9.082%", "ok"]
    assert failed_row[-1] == "FAILED"
