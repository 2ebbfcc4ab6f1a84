"""The selection, tables and revision export of `compile_cost`. Nothing is timed."""

import dataclasses
import shutil
import subprocess

import pytest

from experiments.benchmarks import (
    compile_cost,
)
from experiments.compilation import REPOSITORY_ROOT, run_in_fresh_process
from experiments.config import ConfigError

BOTH_VERSIONS = ["baseline", "checkout"]
CONFIG = compile_cost.Config(
    "HEAD", ["jit", "exploration"], ["pca"], BOTH_VERSIONS, False, 1, 1
)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"jit": BOTH_VERSIONS, "exploration": ["checkout"]}),
        ({"explore_baseline": True}, {"jit": BOTH_VERSIONS, "exploration": BOTH_VERSIONS}),
        ({"versions": ["baseline"]}, {"jit": ["baseline"]}),
    ],
)
def test_baseline_exploration_is_opt_in(changes, expected):
    assert compile_cost.select_versions(dataclasses.replace(CONFIG, **changes)) == expected


@pytest.mark.parametrize("key", ["sections", "models", "versions"])
def test_empty_selection_is_rejected(key):
    with pytest.raises(ConfigError, match="select no measurement"):
        compile_cost.select_versions(dataclasses.replace(CONFIG, **{key: []}))


def test_table_has_ratios_and_geometric_mean():
    table = compile_cost.build_table(
        {
            "fa": {"baseline": {"s": 8}, "checkout": {"s": 1}},
            "pca": {"baseline": {"s": 2}, "checkout": {"s": 4}},
            "ica": {"baseline": {"s": 0}, "checkout": {"s": 1}},
            "gmm": {"checkout": {"s": 3}},
        }
    )
    assert table["fa, checkout / baseline"] == {"s": 0.125}
    assert table["ica, checkout / baseline"] == {}
    assert "gmm, checkout / baseline" not in table
    assert table["geometric mean of ratios"] == {"s": pytest.approx(0.5)}


def test_versions_alternate_and_report_minimum(monkeypatch):
    is_checkout, seconds = [], iter([4, 3, 2, 5])

    def record_call(measure_fn, import_directory):
        is_checkout.append(import_directory == REPOSITORY_ROOT)
        return {"s": next(seconds)}

    monkeypatch.setattr(compile_cost, "run_in_fresh_process", record_call)
    monkeypatch.setattr(compile_cost, "export_revision", lambda *args: None)
    findings = compile_cost.run(dataclasses.replace(CONFIG, sections=["jit"], processes=2))
    assert is_checkout == [False, True, False, True]
    assert findings.results == {
        "jit": {"pca": {"baseline": {"s": 2}, "checkout": {"s": 3}}}
    }


def test_unknown_revision_is_named(run_expecting_error):
    message = run_expecting_error("compile-cost", "baseline=no-such-revision")
    assert "can't export 'baseline', 'no-such-revision'" in message


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_worker_imports_exported_revision_without_cache(tmp_path):
    source = tmp_path / "jaxunsup" / "__init__.py"
    source.parent.mkdir()
    source.write_text("VERSION = 'staged'")
    for command in ("init", "add jaxunsup", "write-tree"):
        output = subprocess.check_output(["git", *command.split()], cwd=tmp_path, text=True)
    source.write_text("VERSION = 'modified'")
    compile_cost.export_revision(tmp_path, output.strip(), tmp_path / "export")
    expression = (
        "__import__('jaxunsup').VERSION,"
        "__import__('jax').config.jax_enable_compilation_cache"
    )
    actual = run_in_fresh_process(eval, expression, import_directory=tmp_path / "export")
    assert actual == ("staged", False)
