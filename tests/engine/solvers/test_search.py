"""Batched restarts, and the progress report."""

import re

import chex
import pytest
from numpy.testing import assert_allclose

from jaxunsup import kmeans
from jaxunsup._engine import control_flow
from jaxunsup._engine.solvers import search
from tests.helpers import KEY, make_blobs


@pytest.mark.slow
def test_batched_restarts_match_sequential_restarts(rng, monkeypatch):
    def fit():
        return kmeans.fit(KEY, x, 8, n_init=7, init="random", refine=False)

    x, _ = make_blobs(rng, k=8, gap=30)
    sequential = fit()
    monkeypatch.setattr(search, "is_cpu", lambda: False)
    monkeypatch.setattr(search, "get_block_budget", lambda: 3 * 2048 * 8)
    batched = fit()
    assert_allclose(batched.restarts.loss, sequential.restarts.loss, rtol=1e-5)
    assert_allclose(batched.params.centroids, sequential.params.centroids, atol=1e-4)


def test_progress_reports_each_restart_and_move(rng, capsys, monkeypatch):
    x, _ = make_blobs(rng)
    expected = kmeans.fit(KEY, x, 3)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(control_flow, "_FIRST_SLICE_COST", 1)
    monkeypatch.setattr(control_flow, "_SLICE_SECONDS", 0)
    chex.assert_trees_all_equal(kmeans.fit(KEY, x, 3, progress=True), expected)
    output = capsys.readouterr()
    assert (output.out, output.err[-1]) == ("", "\n")
    assert set(re.findall(r"start (\d) of 8, iteration \d+, loss", output.err)) == set(
        "12345678"
    )
    assert "move 1, iteration" in output.err
    with pytest.raises(ValueError, match="progress must be"):
        kmeans.fit(KEY, x, 3, progress="yes")
