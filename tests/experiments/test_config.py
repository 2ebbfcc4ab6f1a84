"""Config files, command-line overrides and their error messages."""

import re
import sys
from pathlib import Path

import pytest

from experiments.__main__ import main
from experiments.benchmarks.cases import Case
from experiments.config import read_toml
from tests.experiments.helpers import CONFIG_DIRECTORY, run_config

TOUR_CONFIG = (CONFIG_DIRECTORY / "tour.toml").read_text()


def test_overrides_are_parsed_by_key_type(recorded_configs):
    arguments = (
        "cases.0.k=7 cases[1].data=12 --only lloyd held-out patience=.5 --repeats=4 "
        "cases.2.large=True cases.3.peers=gmmx,faiss cases.4.peers=[] output=2030 "
        'cases.5={job="pca",data="x",n=1,d=2,k=3}'
    )
    run_config("benchmark-short", *arguments.split(), "--fashion-folder", "a b")
    [config] = recorded_configs
    first, second, third, fourth, fifth, sixth, *_ = config.cases
    assert (first.k, first.n, second.data, third.large) == (7, 2000, "12", True)
    assert (fourth.peers, fifth.peers) == (["gmmx", "faiss"], [])
    assert sixth == Case("pca", "x", 1, 2, 3)
    assert (config.only, config.patience, config.repeats) == (["lloyd", "held-out"], 0.5, 4)
    assert config.fashion_folder == "a b"
    assert read_toml(Path("2030/config.toml"))["cases"][0]["k"] == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TOUR_CONFIG.replace("colours =", "colors ="), "'colors'; did you mean 'colours'?"),
        (TOUR_CONFIG.replace("experiment =", "experimnt ="), "missing; is it 'experimnt'?"),
        (TOUR_CONFIG.replace("seed = 0", ""), "'seed' is missing"),
        (TOUR_CONFIG.replace("seed = 0", 'seed = "0"'), "'seed' must be of type int"),
        (TOUR_CONFIG.replace('"tour"', '"trip"'), "'experiment' must be one of"),
        (TOUR_CONFIG.replace("seed =", "seed:"), "line 3"),
        (
            TOUR_CONFIG.replace("= 3 ", "= 0 ").replace("= 16", "= 0"),
            "'colours' must be at least 1",
        ),
    ],
    ids=range(7),
)
def test_invalid_config_file_reports_cause(text, message, tmp_path, capsys):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path / "config.toml")])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("elbo iteratons=3", "unknown key 'iteratons'; did you mean 'iterations'?"),
        ("elbo --ouptut x", "did you mean 'output'?"),
        ("elbo experiment=elbow", "did you mean 'elbo'?"),
        ("elbo k=two", "'k' must be of type int, not 'two'"),
        ("elbo k=0", "'k' must be at least 1"),
        ("elbo --k", "'k' needs a value"),
        ("elbo --k 1 2", "'k' takes one value"),
        ("elbo k.x=1", "'k' is not a table"),
        ("elbo mine.npy", "'mine.npy' is neither key=value"),
        ("ica-ascent batch_rate=nan", "'batch_rate' must be finite and above 0"),
        ("compression ks=2,x", "'ks[1]' must be of type int"),
        ("online cases.0.case.jbo=pca", "'cases.0.case.jbo'; did you mean 'job'?"),
        ("online cases.0.case.job=kmean", "did you mean 'kmeans'?"),
        ("online cases[7].batch=1", "'cases' has 7 items"),
        ("few-rows factors=29", "at most 28"),
        ("cocktail-party sources=a.wav data=x.npy", "only one of"),
    ],
)
def test_invalid_override_reports_cause(arguments, message, run_expecting_error):
    assert message in run_expecting_error(*arguments.split())


def test_missing_package_error_names_extra(run_expecting_error, monkeypatch):
    monkeypatch.delitem(sys.modules, "experiments.saving", raising=False)
    monkeypatch.setitem(sys.modules, "tomli_w", None)
    assert re.search(r"tomli_w.*\[experiments\]", run_expecting_error("elbo"))
