"""The persistent compilation cache, and measuring in a fresh process."""

import runpy
import sys

import jax
import pytest

from experiments.__main__ import main
from experiments.compilation import (
    REPOSITORY_ROOT,
    disable_persistent_cache,
    run_in_fresh_process,
)
from experiments.textbook import elbo
from tests.experiments.helpers import CONFIG_DIRECTORY


def test_worker_rejects_jaxunsup_from_other_directory(tmp_path):
    with pytest.raises(ImportError, match="jaxunsup was imported from"):
        run_in_fresh_process(int, import_directory=tmp_path)


@pytest.mark.parametrize("user_directory", [None, "user-cache"])
def test_cache_is_enabled_only_by_command_line(user_directory, tmp_path, monkeypatch):
    updates = {}
    arguments = [str(CONFIG_DIRECTORY / "elbo.toml"), f"output={tmp_path}"]
    monkeypatch.setattr(elbo, "run", lambda config: None)
    monkeypatch.setattr(type(jax.config), "jax_compilation_cache_dir", user_directory)
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)
    main(arguments)
    assert not updates

    monkeypatch.setattr(sys, "argv", ["experiments", *arguments])
    runpy.run_path(
        str(REPOSITORY_ROOT / "experiments" / "__main__.py"), run_name="__main__"
    )
    expected = {"jax_persistent_cache_min_compile_time_secs": 0}
    if user_directory is None:
        directory = REPOSITORY_ROOT / "results" / "compilation-cache"
        expected["jax_compilation_cache_dir"] = str(directory)
    assert updates == expected


def test_disable_cache_restores_previous_setting():
    was_enabled = jax.config.jax_enable_compilation_cache
    with disable_persistent_cache():
        assert not jax.config.jax_enable_compilation_cache
    assert jax.config.jax_enable_compilation_cache == was_enabled
