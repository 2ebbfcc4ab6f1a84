"""Branches under `vmap`, and loops that run in slices."""

import signal

import chex
import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

from jaxunsup import FitWarning, ica
from jaxunsup._engine import control_flow
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.solvers import search
from tests.engine.helpers import fit_model, generate_data
from tests.helpers import KEY


def test_fallback_runs_under_vmap_only_if_some_member_needs_it():
    calls = []

    def fallback_fn():
        jax.debug.callback(lambda: calls.append(1))
        return jnp.ones(())

    run = jax.vmap(lambda needed: run_if_needed(needed, fallback_fn, jnp.zeros(())))
    assert run(jnp.array([False, False])).tolist() == [0, 0]
    assert not calls
    assert run(jnp.array([False, True])).tolist() == [0, 1]
    jax.effects_barrier()
    assert calls


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kmeans", "gmm", "fa", "ica"])
@pytest.mark.parametrize("max_cost", [2**24, 0], ids=["compiled", "from Python"])
def test_slicing_does_not_change_the_result(name, max_cost, monkeypatch):
    x, k = generate_data(name, 500), 3 if name in ("fa", "ica") else 4
    expected = fit_model(name, x, k)
    monkeypatch.setattr(control_flow, "_FIRST_SLICE_COST", 1)
    monkeypatch.setattr(control_flow, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(search, "_MAX_COMPILED_PASS_COST", max_cost)
    sliced = fit_model(name, x, k)
    if max_cost:
        chex.assert_trees_all_equal(sliced, expected)
    assert_allclose(sliced.restarts.loss, expected.restarts.loss, rtol=1e-5)
    assert_allclose(sliced.loss, expected.loss, rtol=1e-5)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
@pytest.mark.parametrize(
    "options",
    [{"n_init": 10**6}, {"max_iter": 10**7, "tol": 0}],
    ids=["restarts", "one run"],
)
def test_sigint_interrupts_long_fit(options):
    """In one compiled call, either fit would outlast the timeout of the test run."""
    x = generate_data("ica", 500)
    with pytest.warns(FitWarning, match="max_iter"):
        ica.fit(KEY, x, 3, max_iter=1)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 5)
        with pytest.raises(KeyboardInterrupt):
            ica.fit(KEY, x, 3, **options)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
