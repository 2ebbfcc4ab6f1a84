from importlib import import_module

import pytest

from experiments.__main__ import EXPERIMENTS
from tests.experiments.helpers import run_config


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def recorded_configs(monkeypatch):
    """Replace each experiment's `run` with a function that only records its config."""
    configs = []
    for module_name in EXPERIMENTS.values():
        monkeypatch.setattr(import_module(module_name), "run", configs.append)
    return configs


@pytest.fixture
def run_expecting_error(capsys):
    """A function that runs a config, checks for exit status 2, and returns stderr."""

    def capture_error(name, *overrides):
        with pytest.raises(SystemExit, match="2"):
            run_config(name, *overrides)
        return capsys.readouterr().err

    return capture_error
