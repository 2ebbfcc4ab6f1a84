"""Run an experiment, and save its results with the config and versions to repeat it."""

import contextlib
import dataclasses
import importlib.metadata
import io
import json
import math
import platform
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

import jax
import numpy as np
import tomli_w

from experiments.config import ConfigError, read_toml
from experiments.report import Findings
from jaxunsup._storage import check_replaceable

# Lists a run's outputs, so that the next run can distinguish them from the user's files.
_MANIFEST_FILE = "files.txt"
_CONFIG_FILE = "config.toml"
_COMMON_FILES = ("tables.md", _CONFIG_FILE, "versions.json", _MANIFEST_FILE)
_PACKAGES = (
    "jaxunsup",
    "jax",
    "jaxlib",
    "numpy",
    "optax",
    "scipy",
    "scikit-learn",
    "matplotlib",
)
_BASELINE_PACKAGES = (
    "faiss-cpu",
    "gmmx",
    "mne",
    "ott-jax",
    "python-picard",
    "torch",
    "flashlib",
    "flash-kmeans",
)


class _TeeStream(io.StringIO):
    """Records the text written to it, and forwards it to `stream`."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(text)
        return super().write(text)


def run_and_save(
    name: str,
    run: Callable[[Any], Findings | None],
    config: Any,
    config_path: Path,
    output_directory: Path,
) -> None:
    """Call `run(config)`, and write to `output_directory` once every file is ready."""
    settings = {
        "experiment": name,
        "output": output_directory,
        **dataclasses.asdict(config),
    }
    # Report an unwritable output before the run, which may take an hour.
    with _report_write_errors(output_directory):
        _check_destinations(output_directory, _COMMON_FILES, settings, config_path)
        tempfile.TemporaryFile(dir=output_directory).close()
    printed = _TeeStream(sys.stdout)
    try:
        with contextlib.redirect_stdout(printed):
            findings = run(config)
    except SystemExit:  # A benchmark check failed. Keep the tables that it printed.
        _save_outputs(
            output_directory / "failed", settings, config_path, printed.getvalue(), None
        )
        raise
    _save_outputs(output_directory, settings, config_path, printed.getvalue(), findings)


def _save_outputs(
    directory: Path,
    settings: dict[str, Any],
    config_path: Path,
    printed: str,
    findings: Findings | None,
) -> None:
    files = {
        "tables.md": printed.encode(),
        _CONFIG_FILE: tomli_w.dumps(_as_serializable(settings, for_toml=True)).encode(),
        "versions.json": _encode_json(_collect_versions()),
    }
    if findings:
        files |= {"results.json": _encode_json(findings.results), **findings.files}
        for name, figure in findings.figures.items():
            figure.savefig(image := io.BytesIO(), format="png", dpi=100)
            files[f"{name}.png"] = image.getvalue()
    files[_MANIFEST_FILE] = "".join(f"{name}\n" for name in sorted(files)).encode()

    with _report_write_errors(directory):
        _check_destinations(directory, files, settings, config_path)
        inputs = [config_path, *_find_input_paths(settings)]
        stale_paths = [
            path
            for path in _list_previous_outputs(directory)
            if path.name not in files and not any(_is_same_file(path, p) for p in inputs)
        ]
        if _is_same_file(directory / _CONFIG_FILE, config_path) and _is_current(
            config_path, settings
        ):
            del files[_CONFIG_FILE]  # It may hold the user's comments.
        with tempfile.TemporaryDirectory(dir=directory) as staging:
            for name, content in files.items():
                Path(staging, name).write_bytes(content)
            for name in files:
                Path(staging, name).replace(directory / name)
        for path in stale_paths:
            path.unlink()
    print(f"Saved in {directory}", file=sys.stderr)


@contextlib.contextmanager
def _report_write_errors(directory: Path) -> Iterator[None]:
    """Create `directory`, and turn an `OSError` into a `ConfigError`."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        path = error.filename2 or error.filename or directory
        raise ConfigError(f"can't write to 'output', {path}: {error.strerror}") from error


def _check_destinations(
    directory: Path, names: Collection[str], settings: dict[str, Any], config_path: Path
) -> None:
    """Raise if writing `names` would replace an input, or anything but a writable file."""
    for name in names:
        check_replaceable(directory / name)
    inputs = list(_find_input_paths(settings))
    is_rerun = _is_same_file(directory / _CONFIG_FILE, config_path) and (
        _is_current(config_path, settings) or _is_generated(config_path, directory)
    )
    for name in names:
        for path in inputs if is_rerun else [config_path, *inputs]:
            if _is_same_file(directory / name, path):
                raise ConfigError(
                    f"the output {directory / name} would overwrite the input {path}; "
                    "set 'output' to another directory"
                )


def _is_current(config_path: Path, settings: dict[str, Any]) -> bool:
    """Return whether the config file already holds every setting in `settings`."""
    return read_toml(config_path) == _as_serializable(settings, for_toml=True)


def _is_generated(config_path: Path, directory: Path) -> bool:
    """Return whether an earlier run saved the config file, and it has no comments since."""
    is_listed = directory / _CONFIG_FILE in _list_previous_outputs(directory)
    return is_listed and config_path.read_text("utf-8") == tomli_w.dumps(
        read_toml(config_path)
    )


def _is_same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _list_previous_outputs(directory: Path) -> list[Path]:
    manifest = directory / _MANIFEST_FILE
    names = manifest.read_text("utf-8", "replace").split("\n") if manifest.exists() else []
    if "versions.json" not in names:  # The runner did not write this files.txt.
        return []
    return [path for path in directory.iterdir() if path.name in names and path.is_file()]


def _find_input_paths(value: Any, key: str = "") -> Iterator[Path]:
    """Yield the files that a config names, which may be an earlier run's outputs."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _find_input_paths(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _find_input_paths(item, key)
    # A benchmark case's `data` is a string, since it may also name a built-in set.
    elif isinstance(value, Path) or (key == "data" and isinstance(value, str)):
        yield Path(value).expanduser()


def _collect_versions() -> dict[str, Any]:
    versions: dict[str, Any] = {"python": platform.python_version()}
    for package in _PACKAGES + _BASELINE_PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            if package in _PACKAGES:
                versions[package] = "not installed; run from a clone"
    return versions | {
        "platform": platform.platform(),
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "x64": jax.config.jax_enable_x64,
    }


def _encode_json(value: Any) -> bytes:
    return (json.dumps(_as_serializable(value), indent=2, allow_nan=False) + "\n").encode()


def _as_serializable(value: Any, for_toml: bool = False) -> Any:
    """Convert to JSON types, with null for NaN and inf, or to TOML types without None."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if isinstance(value, dict):
        return {
            key: _as_serializable(item, for_toml)
            for key, item in value.items()
            if item is not None or not for_toml
        }
    if isinstance(value, list | tuple):
        return [_as_serializable(item, for_toml) for item in value]
    if isinstance(value, float) and not math.isfinite(value) and not for_toml:
        return None
    return str(value) if isinstance(value, Path) else value
