"""Rejecting a request that can't fit in memory, before any work is done."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from jaxunsup._engine.backend import Target, check_target

_MIN_CHECKED_BYTES = 2**26  # JAX itself needs more, so a smaller request is not checked.
_MAX_ACCELERATOR_BYTES = 2**39  # above the memory of any GPU or TPU
_CGROUP_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def check_memory(size: int, dtype: np.dtype, subject: str, hint: str) -> None:
    """Raise `ValueError` if `size` elements of `dtype` exceed one device's memory.

    For an array that is sharded as the rows are, `size` counts `get_shard_length` rows.
    """
    required = size * np.dtype(dtype).itemsize

    def check(target: Target) -> None:
        capacity, description = _get_capacity(target)
        if required > capacity:
            raise ValueError(
                f"{subject} would take at least {_format_bytes(required)}, and "
                f"{description} {_format_bytes(capacity)}. {hint}"
            )

    if required > _MIN_CHECKED_BYTES:
        check_target(check)


def check_sample_memory(n: int, d: int, dtype: np.dtype) -> None:
    """Raise `ValueError` unless `n` drawn rows of `d` columns fit, with their noise."""
    check_memory(
        2 * n * (d + 1),
        dtype,
        f"A sample of n={n:,} rows",
        "Lower n, or draw it in batches with keys from jax.random.split.",
    )


def _get_capacity(target: Target) -> tuple[float, str]:
    """Return the memory of `target` in bytes, and its description for an error message."""
    if target.device is None:
        return max(_MAX_ACCELERATOR_BYTES, _get_host_memory()), "a device has at most"
    if target.device.platform != "cpu":
        statistics = target.device.memory_stats() or {}
        return statistics.get("bytes_limit", math.inf), "the device has"
    return min(
        (_get_host_memory(), "the machine has"),
        (min(_read_cgroup_limits(), default=math.inf), "the cgroup's memory limit is"),
    )


def _get_host_memory() -> float:
    if sys.platform == "win32":
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the limits in bytes of this process's memory cgroup and of its ancestors."""
    if not _CGROUP_MEMBERSHIP.exists():
        return
    for line in _CGROUP_MEMBERSHIP.read_text("utf-8").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 2 lists no controllers.
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = PurePosixPath(path.lstrip("/"))
        for directory in (group, *group.parents):
            # A container mounts only part of the hierarchy, and "max" is no limit.
            with contextlib.suppress(OSError, ValueError):
                yield int((_CGROUP_ROOT / controllers / directory / name).read_bytes())


def _format_bytes(count: float) -> str:
    return f"{count / 1e9:,.{0 if count >= 1e10 else 1}f} GB"
