"""Measure the cost of compilation in this checkout and in a baseline git revision.

Each measurement runs in a fresh process that imports this module with one version of
jaxunsup. The module uses only the public API, so that any revision runs.
"""

import dataclasses
import io
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from time import process_time
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # noqa: F401  JAX would import it during the first timed LAPACK call.

import jaxunsup
from experiments.benchmarks.timing import time_call, time_interleaved
from experiments.compilation import REPOSITORY_ROOT, run_in_fresh_process
from experiments.config import ConfigError, PositiveInt
from experiments.report import Findings, print_platform, print_records

Section = Literal["small", "large", "exploration", "jit"]
Version = Literal["baseline", "checkout"]
Record = dict[str, float]

_SMALL_SIZE, _LARGE_SIZE = (500, 8, 3), (100_000, 32, 8)  # n, d, k
_EXPLORED_SIZES = [(200 + 1800 * i // 23, 16, 2 + i % 7) for i in range(24)]
_CLUSTERING_MODELS = ("kmeans", "gmm")
_CHANGED_OPTIONS = {"max_iter": 77, "n_init": 7, "tol": 3e-4}  # No model's defaults.


@dataclasses.dataclass(frozen=True)
class Config:
    baseline: str  # A git revision.
    sections: list[Section]
    models: list[Literal["kmeans", "gmm", "fa", "pca", "ica"]]
    versions: list[Version]
    explore_baseline: bool  # The baseline's exploration takes minutes.
    processes: PositiveInt  # For each measurement. The minimum is reported.
    repeats: PositiveInt  # Timing rounds of the warm calls in each process.


def run(config: Config) -> Findings:
    selected = select_versions(config)
    with tempfile.TemporaryDirectory() as export_directory:
        roots = {"baseline": Path(export_directory), "checkout": REPOSITORY_ROOT}
        if any("baseline" in versions for versions in selected.values()):
            export_revision(REPOSITORY_ROOT, config.baseline, roots["baseline"])
        print_platform()
        results: dict[str, dict[str, dict[str, Record]]] = {}
        for section, versions in selected.items():
            directories = {version: roots[version] for version in versions}
            results[section] = {
                model: _measure_model(config, section, model, directories)
                for model in config.models
            }
            print_records(section, build_table(results[section]))
            print()
    return Findings(results)


def select_versions(config: Config) -> dict[str, list[Version]]:
    """Return the versions to measure in each section, omitting sections with none."""
    excluded = None if config.explore_baseline else ("exploration", "baseline")
    selected: dict[str, list[Version]] = {
        section: versions
        for section in config.sections
        if (versions := [name for name in config.versions if (section, name) != excluded])
    }
    if not (selected and config.models):
        raise ConfigError(
            "'sections', 'models', 'versions' and 'explore_baseline' select no measurement"
        )
    return selected


def export_revision(repository: Path, revision: str, directory: Path) -> None:
    """Write the jaxunsup package of `revision` into `directory`."""
    command = ["git", "archive", "--format=tar", "--end-of-options", revision, "jaxunsup"]
    try:
        archive = subprocess.run(command, cwd=repository, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", b"").decode(errors="replace").strip() or error
        raise ConfigError(f"can't export 'baseline', {revision!r}: {reason}") from error
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory, filter="data")


def build_table(results: dict[str, dict[str, Record]]) -> dict[str, Record]:
    """Return a row per model and version, and checkout / baseline where both exist."""
    table: dict[str, Record] = {}
    ratios: dict[str, list[float]] = {}
    for model, records in results.items():
        table |= {f"{model}, {version}": record for version, record in records.items()}
        if len(records) == 2:
            row = table[f"{model}, checkout / baseline"] = {}
            for name, value in records["baseline"].items():
                if value and records["checkout"][name]:  # A coarse CPU clock can give 0.
                    row[name] = records["checkout"][name] / value
                    ratios.setdefault(name, []).append(row[name])
    if ratios:
        means = {name: geometric_mean(values) for name, values in ratios.items()}
        table["geometric mean of ratios"] = means
    return table


def _measure_model(
    config: Config, section: str, model: str, directories: dict[Version, Path]
) -> dict[str, Record]:
    """Alternate the versions, so that a change in the machine's load affects both."""
    measure_fn = {
        "small": partial(_measure_first_fit, model, _SMALL_SIZE, config.repeats),
        "large": partial(_measure_first_fit, model, _LARGE_SIZE, config.repeats),
        "exploration": partial(_measure_exploration, model),
        "jit": partial(_measure_jit, model, config.repeats),
    }[section]
    samples: dict[str, list[Record]] = {version: [] for version in directories}
    for _ in range(config.processes):
        for version, directory in directories.items():
            print(f"Measuring {section}, {model}, {version}...", file=sys.stderr)
            record = run_in_fresh_process(measure_fn, import_directory=directory)
            samples[version].append(record)
    return {
        version: {name: min(record[name] for record in records) for name in records[0]}
        for version, records in samples.items()
    }


def _measure_first_fit(model: str, size: tuple[int, int, int], repeats: int) -> Record:
    x, key = _generate_data(model, *size), jax.random.key(0).block_until_ready()
    fit = partial(_fit_model, model, key, x, size[2])
    cpu_start = process_time()
    wall_seconds = time_call(fit).seconds
    return {
        "first_cpu_s": process_time() - cpu_start,
        "first_wall_s": wall_seconds,
        "warm_ms": 1000 * time_interleaved([fit], repeats)[0],
    }


def _measure_exploration(model: str) -> Record:
    """Time fits of many sizes in CPU seconds, then the last with each option changed."""
    key = jax.random.key(0).block_until_ready()
    apply_fn = getattr(
        getattr(jaxunsup, model), "predict" if model in _CLUSTERING_MODELS else "transform"
    )

    def time_fit(size: tuple[int, int, int], **options: Any) -> float:
        x = _generate_data(model, *size)
        return _measure_cpu_seconds(
            lambda: apply_fn(_fit_model(model, key, x, size[2], **options).params, x)
        )

    seconds = [time_fit(size) for size in _EXPLORED_SIZES]
    record = {"first_cpu_s": seconds[0], "total_cpu_s": sum(seconds)}
    record["total_over_first"] = sum(seconds) / seconds[0]
    record["unchanged_cpu_s"] = time_fit(_EXPLORED_SIZES[-1])
    for name, value in _CHANGED_OPTIONS.items():
        if (model, name) != ("pca", "n_init"):
            record[f"{name}_cpu_s"] = time_fit(_EXPLORED_SIZES[-1], **{name: value})
    return record


def _measure_jit(model: str, repeats: int) -> Record:
    key, x = jax.random.key(0), jnp.asarray(_generate_data(model, *_SMALL_SIZE))
    fit = partial(_fit_model, model, k=_SMALL_SIZE[2])

    def sum_squared_params(key: jax.Array, x: jax.Array) -> Any:
        return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(fit(key, x).params))

    jitted_fit, jitted_gradient = jax.jit(fit), jax.jit(jax.grad(sum_squared_params, 1))
    fit_text, gradient_text = (
        function.lower(key, x).compile().as_text() or ""
        for function in (jitted_fit, jitted_gradient)
    )
    return {
        "fit_kernels": fit_text.count(" fusion("),
        "gradient_kernels": gradient_text.count(" fusion("),
        "warm_ms": 1000 * time_interleaved([partial(jitted_fit, key, x)], repeats)[0],
    }


def _generate_data(model: str, n: int, d: int, k: int) -> np.ndarray:
    """Sample k clusters, or k Laplace factors, in d columns with unit Gaussian noise."""
    rng = np.random.default_rng(0)
    if model in _CLUSTERING_MODELS:
        latent = np.eye(k)[rng.integers(k, size=n)]
    else:
        latent = rng.laplace(size=(n, k))
    return (latent @ rng.normal(size=(k, d)) + rng.normal(size=(n, d))).astype(np.float32)


def _fit_model(model: str, key: jax.Array, x: Any, k: int, **options: Any) -> Any:
    key_args = () if model == "pca" else (key,)
    return getattr(jaxunsup, model).fit(*key_args, x, k, **options)


def _measure_cpu_seconds(call: Callable[[], Any]) -> float:
    start = process_time()
    time_call(call)
    return process_time() - start
