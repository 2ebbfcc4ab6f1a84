"""Measure the time and the memory that differentiating through a fit adds."""

import dataclasses
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from experiments.benchmarks.cases import Case, make_problem
from experiments.benchmarks.solvers import make_fit_fn
from experiments.benchmarks.timing import time_interleaved
from experiments.config import PositiveInt
from experiments.report import print_platform, print_table

_MIN_FIT_PASSES = 10  # The ratio counts a fit as at least this many passes over the data.


@dataclasses.dataclass(frozen=True)
class Config:
    repeats: PositiveInt
    cases: list[Case]


def run(config: Config) -> None:
    rows = [_measure_case(case, config.repeats) for case in config.cases]
    print_platform()
    print_table(
        ["case", "pass ms", "fit ms", "with gradient ms", "ratio", "memory / data"], rows
    )


def _measure_case(case: Case, repeats: int) -> list[str]:
    print(f"Timing {case.title}...", file=sys.stderr)
    problem, rng = make_problem(case), np.random.default_rng(0)
    x, (model, fit_fn) = jnp.asarray(problem.x), make_fit_fn(problem)
    jitted_fit = jax.jit(fit_fn)
    params = jitted_fit(x).params

    def compute_objective(x: Array, cotangent: Any) -> Array:
        """Return a scalar that depends on the loss and on every element of the params."""
        fit = fit_fn(x)
        terms = jax.tree.map(jnp.vdot, fit.params, cotangent)
        return fit.loss + sum(jax.tree.leaves(terms))

    cotangent = jax.tree.map(lambda a: jnp.asarray(rng.normal(size=a.shape)), params)
    gradient_fn = (
        jax.jit(jax.value_and_grad(compute_objective)).lower(x, cotangent).compile()
    )
    calls = [
        lambda: model.loss(params, x),
        lambda: jitted_fit(x),
        lambda: gradient_fn(x, cotangent),
    ]
    pass_seconds, fit_seconds, gradient_seconds = times = time_interleaved(calls, repeats)
    memory: Any = gradient_fn.memory_analysis()
    return [
        case.title,
        *(f"{1000 * seconds:.1f}" for seconds in times),
        f"{gradient_seconds / max(fit_seconds, _MIN_FIT_PASSES * pass_seconds):.2f}",
        f"{memory.temp_size_in_bytes / x.nbytes:.1f}",
    ]
