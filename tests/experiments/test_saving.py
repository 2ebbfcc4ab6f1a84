"""The files that a run saves, and the files that it must not replace."""

import dataclasses
import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

from experiments.__main__ import main
from experiments.config import read_toml
from experiments.report import Findings
from experiments.textbook import elbo
from tests.experiments.helpers import CONFIG_DIRECTORY, run_config


def make_results(config):
    print("a table")
    figure = Figure((1, 1))
    results = {"k": np.int32(config.k), "curve": jax.numpy.array([0.5, np.inf])}
    return Findings(results, {f"k{config.k}": figure}, {f"{config.k}.npy": b"data"})


def read_saved_files():
    return {p.name: p.read_bytes() for p in Path("results/elbo").iterdir() if p.is_file()}


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in CONFIG_DIRECTORY.glob("*.toml"))
)
def test_saved_config_reproduces_settings(name, recorded_configs):
    run_config(name)
    main([f"results/{name}/config.toml"])
    assert recorded_configs[0] == recorded_configs[1]
    versions = json.loads(Path(f"results/{name}/versions.json").read_text())
    assert (versions["jax"], versions["numpy"]) == (jax.__version__, np.__version__)
    assert {"python", "jaxunsup", "device"} < versions.keys()


def test_saved_config_has_absolute_data_path(recorded_configs, tmp_path):
    run_config("compression", "data=x.npy", "ks=[3, 5]")
    settings = read_toml(Path("results/compression/config.toml"))
    assert Path(settings["data"]) == tmp_path.resolve() / "x.npy"
    assert settings["ks"] == [3, 5]
    assert recorded_configs[0].data == Path(settings["data"])


def test_run_replaces_only_previous_outputs(monkeypatch, capsys):
    monkeypatch.setattr(elbo, "run", make_results)
    run_config("elbo", "k=1")
    Path("results/elbo/notes.txt").write_text("mine")
    run_config("elbo", "k=2", "data=results/elbo/1.npy")
    files = read_saved_files()
    common_files = {
        "config.toml",
        "files.txt",
        "results.json",
        "tables.md",
        "versions.json",
    }
    assert files.keys() == common_files | {"k2.png", "1.npy", "2.npy", "notes.txt"}
    assert json.loads(files["results.json"]) == {"k": 2, "curve": [0.5, None]}
    assert files["tables.md"] == b"a table\n"
    assert capsys.readouterr().out == "a table\n" * 2
    assert imread("results/elbo/k2.png").shape[:2] == (100, 100)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, SystemExit, TypeError])
def test_failed_run_keeps_previous_outputs(failure, monkeypatch):
    def run_and_fail(config):
        results = make_results(config)
        if failure is TypeError:  # This value raises only when it is saved.
            return dataclasses.replace(results, values={"k": object()})
        raise failure

    monkeypatch.setattr(elbo, "run", make_results)
    run_config("elbo", "k=1")
    before = read_saved_files()
    monkeypatch.setattr(elbo, "run", run_and_fail)
    with pytest.raises(failure):
        run_config("elbo", "k=2")
    assert read_saved_files() == before
    assert Path("results/elbo/failed/tables.md").exists() == (failure is SystemExit)


@pytest.mark.parametrize("name", ["2.npy", "k2.png", "tables.md"])
@pytest.mark.parametrize("link_fn", [None, os.symlink, os.link])
def test_output_does_not_overwrite_input(name, link_fn, monkeypatch, run_expecting_error):
    monkeypatch.setattr(elbo, "run", make_results)
    path = Path("results/elbo", name)
    path.parent.mkdir(parents=True)
    path.write_bytes(b"input")
    if link_fn:
        link_fn(path, "link.npy")
    message = run_expecting_error("elbo", "k=2", f"data={'link.npy' if link_fn else path}")
    assert f"{path} would overwrite the input" in message
    assert read_saved_files() == {name: b"input"}


def test_output_does_not_overwrite_case_data(recorded_configs, run_expecting_error):
    Path("tables.md").write_bytes(b"input")
    message = run_expecting_error("online", "cases.0.case.data=tables.md", "output=.")
    assert "would overwrite" in message
    assert not recorded_configs


def test_config_is_overwritten_only_if_generated(recorded_configs, capsys):
    run_config("elbo", "k=1")
    path = Path("results/elbo/config.toml")
    main([str(path), "k=2"])
    assert read_toml(path)["k"] == 2
    path.write_text(annotated := "# A comment.\n" + path.read_text())
    main([str(path)])
    with pytest.raises(SystemExit, match="2"):
        main([str(path), "k=3"])
    assert "would overwrite the input" in capsys.readouterr().err
    assert path.read_text() == annotated
    assert [config.k for config in recorded_configs] == [1, 2, 2]


def test_unwritable_output_is_reported_before_run(recorded_configs, run_expecting_error):
    Path("file").touch()
    assert "can't write to 'output', file" in run_expecting_error("elbo", "output=file")
    Path("tables.md").touch(0o444)
    message = run_expecting_error("elbo", "output=.")
    assert "tables.md: The file is write-protected" in message
    assert not recorded_configs
