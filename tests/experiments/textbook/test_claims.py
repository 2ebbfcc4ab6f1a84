"""Each experiment's claim, checked on its saved results, and each on user data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose
from scipy.io import wavfile
from sklearn.datasets import load_digits

from experiments.__main__ import main
from tests.experiments.helpers import CONFIG_DIRECTORY, parse_table_rows, run_config

pytestmark = pytest.mark.slow


@pytest.fixture
def run_experiment(monkeypatch, capsys):
    """A function that runs a config, on `data` if given, and returns its results.json."""
    monkeypatch.delenv("JAXUNSUP_DATA", raising=False)

    def run_and_load(name, *overrides, data=None):
        if data is not None:
            np.save("mine.npy", data)
            overrides = (*overrides, "data=mine.npy")
        run_config(name, "output=out", *overrides)
        output = capsys.readouterr()
        assert Path("out/tables.md").read_text() == output.out
        assert "100%" in output.err or "..." in output.err  # Progress output.
        assert min(imread(path).std() for path in Path("out").glob("*.png")) > 0.05
        return json.loads(Path("out/results.json").read_text())

    return run_and_load


def sample_two_clusters(rng, n, d):
    return rng.normal(size=(n, d)) + 12 * (np.arange(n) % 2)[:, None]


def test_local_optima_are_rarer_with_kmeans_plus_plus(run_experiment):
    random, plus_plus = run_experiment("local-optima").values()
    assert random["starts"] == plus_plus["starts"] == 1000
    assert random["best_J"] == pytest.approx(plus_plus["best_J"], rel=1e-4)
    assert random["worst_J"] > 2 * random["best_J"]
    assert 0 < random["reach_the_best"] < 0.5 < plus_plus["reach_the_best"] < 1


def test_local_optima_fits_integer_vector_in_batches(run_experiment, rng, monkeypatch):
    monkeypatch.setattr(
        "experiments.textbook.local_optima._MAX_BATCH_ELEMENTS", 100 * 3 * 4
    )
    x = np.round(sample_two_clusters(rng, 100, 1)[:, 0]).astype(int)
    record = run_experiment("local-optima", "k=2", "starts=10", data=x)["random"]
    assert record["starts"] == 10
    assert record["best_J"] == pytest.approx(50 * (x[::2].var() + x[1::2].var()), rel=1e-4)


def test_kmeans_failures_are_solved_by_mixture(run_experiment):
    results = run_experiment("kmeans-failures")
    assert len(results) == 3
    for scores in results.values():
        assert scores["kmeans"] < 0.55
        assert scores["mixture"] > 0.95
    fixed_by_standardizing = [
        name for name in results if results[name]["standardized_kmeans"] > 0.9
    ]
    assert fixed_by_standardizing == ["Unscaled features"]


def test_kmeans_failures_compares_methods_without_labels(run_experiment, rng):
    x = rng.normal(size=(900, 2)) + 12 * (np.arange(900) % 3)[:, None]
    results = run_experiment("kmeans-failures", data=x)
    assert results["mine.npy"]["kmeans"] == pytest.approx(1)
    assert results["silhouette"]["mixture"] > 0.8


@pytest.mark.parametrize("use_user_data", [False, True])
def test_elbo_is_tight_after_e_step_and_likelihood_increases(
    use_user_data, run_experiment, rng
):
    results = run_experiment(
        "elbo", data=sample_two_clusters(rng, 500, 2) if use_user_data else None
    )
    likelihood = np.array(results["likelihood"])
    after_e, after_m = (np.array(results[f"bound_after_{step}_step"]) for step in "em")
    assert_allclose(after_e, likelihood[:-1], atol=1e-5)
    assert (after_e - 1e-5 < after_m).all()
    assert (after_m < likelihood[1:] + 1e-5).all()
    assert (likelihood[1:] - after_m).max() > 0.01
    assert np.diff(likelihood).min() > -1e-5
    assert likelihood[-1] > likelihood[0] + 0.5


def test_few_rows_gaussian_is_singular_and_fa_is_not(run_experiment):
    results = run_experiment("few-rows")
    full, factors = results["full Gaussian"], results["factor analysis"]
    assert (results["rows"], results["columns"]) == (30, 100)
    assert (full["rank"], full["held_out"], factors["rank"]) == (29, None, 100)
    order = (
        "diagonal Gaussian",
        "full Gaussian, best ridge",
        "factor analysis",
        "true model",
    )
    assert (np.diff([results[name]["held_out"] for name in order]) > 0).all()


def test_few_rows_holds_out_rows_and_drops_constant_column(run_experiment, rng):
    x = rng.normal(rng.normal(size=(37, 3)) @ rng.normal(size=(3, 101)))
    x[:, 5] = 7
    results = run_experiment("few-rows", data=x)
    assert (results["rows"], results["columns"], results["held_out_rows"]) == (30, 100, 7)
    assert results["factor analysis"]["held_out"] > results["diagonal Gaussian"]["held_out"]
    assert "true model" not in results


@pytest.mark.parametrize("use_user_data", [False, True])
def test_compression_error_is_minimal_and_equals_discarded_variance(
    use_user_data, run_experiment, rng
):
    x = sample_two_clusters(rng, 50, 4) if use_user_data else load_digits().data
    results = run_experiment(
        "compression",
        f"standardize={use_user_data}",
        data=x * [1, 9, 99, 1] if use_user_data else None,
    )
    assert list(map(int, results)) == ([2, 3] if use_user_data else [2, 4, 8, 16, 32])
    variances = np.linalg.eigvalsh((np.corrcoef if use_user_data else np.cov)(x.T))[::-1]
    for k, record in results.items():
        discarded = variances[int(k) :].sum() / variances.sum()
        assert_allclose(
            [record["error"], 1 - record["variance_kept"]], discarded, atol=1e-5
        )
        assert record["error"] < record["error_of_widest_columns"]
        assert record["error"] < record["error_of_random_directions"]


def read_output_wavs(name):
    rates, signals = zip(
        *map(wavfile.read, sorted(Path("out").glob(f"{name}-*"))), strict=True
    )
    assert set(rates) == {16000}
    assert all(20000 < np.abs(signal.astype(int)).max() < 32767 for signal in signals)
    return np.array(signals, float)


def test_cocktail_party_unmixes_sources_recordings_and_array(run_experiment):
    def compute_correlations():
        return np.abs(np.corrcoef(sources, read_output_wavs("unmixed"))[:3, 3:])

    results = run_experiment("cocktail-party")
    sources, mixtures = read_output_wavs("source"), read_output_wavs("mixture")
    assert max(results["best_microphone"]) < 0.8
    assert min(results["unmixed"]) > 0.999
    assert_allclose(compute_correlations().diagonal(), results["unmixed"], atol=1e-4)

    shutil.copytree("out", "in")
    run_experiment(
        "cocktail-party", "sources=in/source-3.wav,in/source-1.wav,in/source-2.wav"
    )
    assert compute_correlations().argmax(0).tolist() == [2, 0, 1]

    wavfile.write("room.wav", 16000, mixtures.T.astype(np.int16))
    for overrides, data in ((["recordings=room.wav"], None), ([], mixtures.T)):
        results = run_experiment("cocktail-party", *overrides, data=data)
        assert compute_correlations().max(1).min() > 0.999
        assert min(results["stability"]) > 0.99
        assert "unmixed" not in results


def test_ica_ascent_stochastic_starts_fastest_and_lbfgs_converges_first(run_experiment):
    results = run_experiment("ica-ascent")
    batch, stochastic, lbfgs = results.values()
    assert stochastic["passes_to_0.01"] < min(
        lbfgs["passes_to_0.01"], batch["passes_to_0.01"]
    )
    assert lbfgs["passes_to_1e-05"] < batch["passes_to_1e-05"]
    assert stochastic["passes_to_1e-05"] is None
    assert np.diff(batch["gaps"]).max() < 1e-5
    assert max(record["amari_distance"] for record in results.values()) < 0.02


def test_ica_ascent_converges_on_scaled_data_with_duplicate_column(run_experiment, rng):
    x = 1e4 * rng.laplace(size=(10000, 8)) @ rng.normal(size=(8, 8))
    results = run_experiment("ica-ascent", data=np.c_[x, x[:, 0]])
    assert results["L-BFGS"]["last_gap"] < 1e-5
    assert "amari_distance" not in results["batch"]


def test_gaussian_sources_are_inseparable_only_in_pairs(run_experiment):
    results = run_experiment("gaussian-sources", "draws=12")
    gaussian = results["two Gaussian"]
    assert gaussian["median_amari"] > 0.15
    assert gaussian["median_stability"] < 0.9
    for name in ("two Laplace", "one Gaussian"):
        assert results[name]["likelihood_range"] > 5 * gaussian["likelihood_range"]
        assert max(results[name]["amari"]) < 0.15
        assert results[name]["least_stability"] > 0.97


def test_gaussian_sources_compares_user_data_with_noise(run_experiment, rng):
    results = run_experiment(
        "gaussian-sources", data=rng.uniform(size=(5000, 2)) @ [[1, 2], [3, 1]]
    )
    user_data, noise = results["mine.npy"], results["Gaussian noise"]
    assert user_data["likelihood_range"] > 5 * noise["likelihood_range"]
    assert user_data["least_stability"] > 0.99
    assert "amari" not in user_data


def test_tour_fits_and_plots_every_model(capsys):
    text = (CONFIG_DIRECTORY / "tour.toml").read_text()
    # Save with a byte order mark and CRLF, as Notepad does.
    Path("tour.toml").write_text(text, "utf-8-sig", newline="\r\n")
    main(["tour.toml"])
    rows = parse_table_rows(capsys.readouterr().out)
    assert [row[0] for row in rows] == ["kmeans", "gmm", "fa", "pca", "ica"]
    for model, _, status, *_ in rows:
        assert status == "CONVERGED"
        assert imread(f"results/tour/{model}.png").std() > 0.05


@pytest.mark.parametrize(("d", "models"), [(1, "kmeans gmm"), (4, "kmeans gmm fa pca ica")])
def test_tour_skips_models_that_need_more_columns(d, models, run_experiment, rng):
    x = rng.laplace(size=(400, d)) + 12 * (np.arange(400) % 2)[:, None]
    results = run_experiment("tour", "clusters=2", data=x)
    assert list(results) == models.split()
    assert {record["data"] for record in results.values()} == {f"mine.npy, 400 x {d}"}
    distortion = 200 * (x[::2].var(0) + x[1::2].var(0)).sum()
    assert results["kmeans"]["loss"] == pytest.approx(distortion, rel=0.05)


@pytest.mark.usefixtures("optimized_code")
def test_end_to_end_training_learns_digits(capsys):
    run_config("end-to-end", "seeds=1", "rounds=6")
    rows = parse_table_rows(capsys.readouterr().out)
    assert len({row[2] for row in rows}) == 6
    assert all(float(row[3].split()[0]) > 70 for row in rows)
    assert imread("results/end-to-end/curves.png").std() > 0.05
