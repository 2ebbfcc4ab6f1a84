"""The other benchmarks, on small inputs or with only their configs parsed."""

import sys
from dataclasses import replace

import jax
import pytest

from experiments.benchmarks import (
    api_benchmark,
    gradient_cost,
    larger_than_memory,
    online,
    optima,
)
from experiments.benchmarks.cases import Case
from tests.experiments.helpers import load_config, parse_table_rows


def test_width_and_optima_configs_parse():
    assert len(load_config(api_benchmark, "width").first_calls) == 5
    assert load_config(optima, "optima").keys == 10


def test_gradient_cost_reports_positive_values(capsys):
    case = load_config(gradient_cost, "gradient-cost").cases[-1]
    gradient_cost.run(gradient_cost.Config(1, [case]))
    [(title, *cells)] = parse_table_rows(capsys.readouterr().out)
    assert title == case.title
    assert all(float(cell) > 0 for cell in cells[1:])


@pytest.mark.slow
def test_online_losses_match_full_fit(capsys):
    config = load_config(online, "online")
    small_case = online.OnlineCase(100, Case("pca", "patches", 1000, 12, 3))
    online.run(replace(config, repeats=1, cases=[small_case]))
    rows = parse_table_rows(capsys.readouterr().out)
    assert [row[1] for row in rows][::4] == ["fit", "IncrementalPCA"]
    assert all(abs(float(row[3].rstrip("%"))) < 0.01 for row in rows[:4])


@pytest.mark.usefixtures("optimized_code")
@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu",
    reason="RLIMIT_DATA needs Linux, and would break a GPU driver",
)
def test_stream_fits_file_larger_than_memory_limit(capsys):
    config = load_config(larger_than_memory, "larger-than-memory")
    larger_than_memory.run(replace(config, file_mb=config.cap_mb, models=["pca"]))
    [(_, status, passes, _, allocation_result)] = parse_table_rows(capsys.readouterr().out)
    assert (status, passes, allocation_result) == ("CONVERGED", "1", "MemoryError")
