"""Time warm fits against other libraries, and check that jaxunsup's loss is as low."""

import dataclasses
import functools
import math
import sys
from statistics import geometric_mean
from typing import NamedTuple

import jax
import jax.numpy as jnp

from experiments.benchmarks.baselines import BASELINES, check_baselines, check_installed
from experiments.benchmarks.cases import (
    Case,
    Problem,
    check_data,
    make_problem,
    resolve_shape,
)
from experiments.benchmarks.reference_losses import get_reference_loss
from experiments.benchmarks.solvers import Solver, make_jaxunsup_solver
from experiments.benchmarks.timing import time_after_cooldown, time_call, time_interleaved
from experiments.compilation import disable_persistent_cache
from experiments.config import ConfigError, PositiveInt
from experiments.datasets import FASHION_MNIST_DIRECTORY
from experiments.report import format_milliseconds, print_platform, print_table

_LOSS_TOLERANCE = 1e-3  # Losses within this many nats per row count as equal.


@dataclasses.dataclass(frozen=True)
class Target:
    job: str  # A value of `Case.group`.
    ratio: float  # The target for the geometric mean of the group's speed ratios.


@dataclasses.dataclass(frozen=True)
class Config:
    """The benchmark's config keys.

    Attributes:
        repeats: The number of interleaved timing rounds.
        cases: The cases that the library is tuned on.
        held_out: Cases that are reported, and never tuned on.
        targets: The target speed ratio of each group of cases.
        cpu_devices: With more than one, `large` cases are also timed sharded.
        patience: A timeout in seconds. A baseline whose fit takes this long is not tried
            at a tighter tolerance.
        fashion_folder: The directory of Fashion-MNIST.
        only: The jobs, groups or case sets ("tuned", "held-out") to run; all by default.
    """

    repeats: PositiveInt
    cases: list[Case]
    held_out: list[Case] = dataclasses.field(default_factory=list)
    targets: list[Target] = dataclasses.field(default_factory=list)
    cpu_devices: PositiveInt = 1
    patience: float = 3.0
    fashion_folder: str = FASHION_MNIST_DIRECTORY
    only: list[str] = dataclasses.field(default_factory=list)


class Measurement(NamedTuple):
    name: str
    seconds: float
    loss: float


class CaseResult(NamedTuple):
    case: Case
    ours: Measurement
    sharded: Measurement | None
    baselines: list[Measurement]  # Only those with a finite loss.

    @property
    def fastest_baseline(self) -> Measurement | None:
        """The fastest baseline, even if its loss is higher."""
        return min(self.baselines, key=lambda baseline: baseline.seconds, default=None)

    @property
    def passed(self) -> bool:
        """Whether jaxunsup's losses are within the tolerance of every baseline's."""
        reference = get_reference_loss(self.case)
        losses = [fit.loss for fit in (self.ours, self.sharded) if fit]
        return all(map(math.isfinite, losses)) and all(
            reference.compute_excess(loss, baseline.loss) <= reference.tolerance
            for loss in losses
            for baseline in self.baselines
        )


class _Trial(NamedTuple):
    """The first call of a solver."""

    solver: Solver
    seconds: float
    loss: float
    tol: float = 0


def run(config: Config) -> None:
    case_sets = {
        name: list(map(resolve_shape, cases))
        for name, cases in select_cases(config).items()
    }
    for cases in case_sets.values():
        for case in cases:
            check_baselines(case)
            check_installed(case)
            check_data(case, config.fashion_folder)
    if config.cpu_devices > 1:  # JAX has not initialized its backend yet.
        jax.config.update("jax_num_cpu_devices", config.cpu_devices)

    results: dict[str, list[CaseResult]] = {name: [] for name in case_sets}
    for name, cases in case_sets.items():
        for case in cases:
            problem = make_problem(case, config.fashion_folder)
            with disable_persistent_cache():  # The time of each first call is reported.
                results[name].append(_measure_problem(problem, config))
            jax.clear_caches()  # JAX baselines never release their programs' memory maps.
    report_results(results, config.targets)


def select_cases(config: Config) -> dict[str, list[Case]]:
    """Return the cases to run in each case set. `only` selects jobs, sets or both."""
    case_sets = {"tuned": config.cases, "held-out": config.held_out}
    all_cases = config.cases + config.held_out
    jobs = {name for case in all_cases for name in (case.job, case.group)}
    valid_names = [*sorted(jobs), *case_sets]
    for name in (*config.only, *(target.job for target in config.targets)):
        if name not in valid_names:
            raise ConfigError(f"no case matches {name!r}; choose from {valid_names}")
    jobs = jobs.intersection(config.only) or jobs
    selected = {
        name: [case for case in cases if jobs & {case.job, case.group}]
        for name, cases in case_sets.items()
        if name in config.only or case_sets.keys().isdisjoint(config.only)
    }
    if not any(selected.values()):
        raise ConfigError("there is no case to run")
    return {name: cases for name, cases in selected.items() if cases}


def _measure_problem(problem: Problem, config: Config) -> CaseResult:
    case = problem.case
    print(case.title, file=sys.stderr)
    ours = _run_trial(problem, make_jaxunsup_solver(problem, sharded=False))
    trials = {"jaxunsup": ours}
    if case.large and config.cpu_devices > 1:
        trials["sharded"] = _run_trial(problem, make_jaxunsup_solver(problem, sharded=True))
    for name in case.peers:
        trials[name] = _search_tolerance(problem, name, ours.loss, timeout=config.patience)
    for trial in trials.values():
        if trial.solver.compiles:
            time_call(trial.solver.fit)  # Importing a baseline may invalidate JAX's caches.
    warm_seconds = time_interleaved(
        [trial.solver.fit for trial in trials.values()],
        config.repeats,
        [math.inf if trial.solver.compiles else trial.seconds for trial in trials.values()],
    )

    measurements = {}
    for (name, trial), seconds in zip(trials.items(), warm_seconds, strict=True):
        measurements[name] = Measurement(name, seconds, trial.loss)
        line = f"  {name:<13}{1e3 * seconds:9.2f} ms, loss {trial.loss:.9g}"
        line += f", tol {trial.tol:g}" if trial.tol else ""
        line += f", first call {trial.seconds:.1f} s" if trial.solver.compiles else ""
        print(line, file=sys.stderr)
    baselines = [
        measurements[name] for name in case.peers if math.isfinite(trials[name].loss)
    ]
    return CaseResult(
        case, measurements["jaxunsup"], measurements.get("sharded"), baselines
    )


def _run_trial(problem: Problem, solver: Solver, tol: float = 0) -> _Trial:
    seconds, result = time_after_cooldown(solver.fit)
    reference = get_reference_loss(problem.case)
    loss = reference.evaluate_solution(problem, solver.get_solution(result))
    return _Trial(solver, seconds, loss, tol)


def _search_tolerance(
    problem: Problem, name: str, target_loss: float, timeout: float
) -> _Trial:
    """Find the loosest tolerance at which a baseline reaches `target_loss` or its optimum.

    The search stops after a fit of `timeout` seconds. The baseline may then have reached
    neither, which understates jaxunsup's speed ratio.
    """
    baseline = BASELINES[problem.case.job, name]
    trials = []
    for tol in baseline.tolerances:
        trials.append(trial := _run_trial(problem, baseline.make_solver(problem, tol), tol))
        # `not >` also accepts a NaN loss.
        if not trial.loss > target_loss + _LOSS_TOLERANCE or trial.seconds >= timeout:
            break
    threshold = max(target_loss, min(trial.loss for trial in trials)) + _LOSS_TOLERANCE
    return next(trial for trial in trials if not trial.loss > threshold)


def report_results(results: dict[str, list[CaseResult]], targets: list[Target]) -> None:
    """Print the tables, then exit with an error if any case failed its loss check."""
    print_platform()
    header = ["case", "ms", "fastest peer", "its ms", "ratio", "sharded", "loss", "check"]
    for name, set_results in results.items():
        print(f"The {name} cases:\n")
        print_table(header, list(map(_format_case_row, set_results)))
        print()
    _print_summary(results, {target.job: target.ratio for target in targets})
    all_results = [result for set_results in results.values() for result in set_results]
    if without_baselines := [result for result in all_results if not result.case.peers]:
        _print_hardware_limits(without_baselines)
    if failed := [result.case.title for result in all_results if not result.passed]:
        raise SystemExit("jaxunsup's loss exceeds a peer's in:\n  " + "\n  ".join(failed))


def _format_case_row(result: CaseResult) -> list[str]:
    case, ours, sharded, _ = result
    comparison = [""] * 5
    if baseline := result.fastest_baseline:
        comparison = [
            baseline.name,
            format_milliseconds(baseline.seconds),
            f"{baseline.seconds / ours.seconds:.2f}",
            f"{baseline.seconds / sharded.seconds:.2f}" if sharded else "",
            get_reference_loss(case).format_excess(ours.loss, baseline.loss),
        ]
    status = "ok" if result.passed else "FAILED"
    return [case.title, format_milliseconds(ours.seconds), *comparison, status]


def _print_summary(results: dict[str, list[CaseResult]], targets: dict[str, float]) -> None:
    groups: dict[str, dict[str, list[CaseResult]]] = {}
    for name, set_results in results.items():
        for result in set_results:
            if result.baselines:
                groups.setdefault(result.case.group, {}).setdefault(name, []).append(result)
    print_table(
        ["job", "set", "cases", "geometric mean", "least", "target", "met"],
        [
            [group, name, *_summarize_group(group_results, targets.get(group))]
            for group, results_by_set in groups.items()
            for name, group_results in results_by_set.items()
        ],
    )


def _summarize_group(results: list[CaseResult], target: float | None) -> list[str]:
    ratios = [
        result.fastest_baseline.seconds / result.ours.seconds
        for result in results
        if result.fastest_baseline
    ]
    mean = geometric_mean(ratios)
    cells = [str(len(ratios)), f"{mean:.2f}", f"{min(ratios):.2f}"]
    if target is None:
        return [*cells, "", ""]
    is_met = mean >= target and all(
        result.passed and ratio >= result.case.least
        for result, ratio in zip(results, ratios, strict=True)
    )
    return [*cells, f"{target:g}", "yes" if is_met else "no"]


def _print_hardware_limits(results: list[CaseResult]) -> None:
    """Compare each fit with one read of its data, and one n x d x d matrix product."""
    bytes_per_second, flops = _measure_peak_rates()
    print(f"\nLimits: {bytes_per_second / 1e9:.0f} GB/s, {flops / 1e12:.2f} TFLOP/s.\n")
    rows = []
    for case, ours, *_ in results:
        read_seconds = 4 * case.n * case.d / bytes_per_second
        product_seconds = 2 * case.n * case.d**2 / flops
        times = map(format_milliseconds, (ours.seconds, read_seconds, product_seconds))
        ratio = ours.seconds / max(read_seconds, product_seconds)
        rows.append([case.title, *times, f"{ratio:.1f}"])
    print_table(["case", "ms", "one read", "one product", "fit / the longer"], rows)


def _measure_peak_rates() -> tuple[float, float]:
    """Return the memory bandwidth in bytes per second, and the FLOP/s of `matmul`."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    square, tall = jnp.ones((side, side)), jnp.ones((8 * side, side))
    product_fn = functools.partial(jnp.matmul, square, square, precision="highest")
    read_seconds, product_seconds = time_interleaved([tall.sum, product_fn], 2)
    return tall.nbytes / read_seconds, 2 * side**3 / product_seconds
