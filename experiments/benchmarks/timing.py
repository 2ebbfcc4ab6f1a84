"""Wall-clock timing of single calls, and interleaved timing of warm calls."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

_MAX_TOTAL_SECONDS = 2.0  # After this total time, repeats no longer reduce a call's noise.
_MIN_BURST_SECONDS = 0.1  # Shorter calls are repeated, since cold caches dominate them.
_COOLDOWN_SECONDS = 0.15  # OpenMP and BLAS threads spin for a while after a call.


class Timing(NamedTuple):
    seconds: float
    result: Any


def time_call(call: Callable[[], Any]) -> Timing:
    with warnings.catch_warnings(action="ignore"):  # A fit that reaches `max_iter` warns.
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        return Timing(time.perf_counter() - start, result)


def time_after_cooldown(call: Callable[[], Any]) -> Timing:
    """Time one call, after the previous library's threads have released the cores."""
    time.sleep(_COOLDOWN_SECONDS)
    return time_call(call)


def time_interleaved(
    calls: Sequence[Callable[[], Any]],
    round_count: int,
    first_seconds: Sequence[float] | None = None,
) -> list[float]:
    """Return each call's minimum seconds. Interleaving exposes all to the same load.

    `first_seconds` has the times of calls already made, with inf for those that compiled.
    Without it, each call is made once beforehand as a warm-up.
    """
    if first_seconds is None:
        for call in calls:
            time_call(call)
        first_seconds = [math.inf] * len(calls)
    samples = [[seconds] if seconds < math.inf else [] for seconds in first_seconds]
    for _ in range(round_count):
        for call, call_samples in zip(calls, samples, strict=True):
            if sum(call_samples) < _MAX_TOTAL_SECONDS:
                call_samples += _time_burst(call)
    return list(map(min, samples))


def _time_burst(call: Callable[[], Any]) -> list[float]:
    samples = [time_after_cooldown(call).seconds]
    while sum(samples) < _MIN_BURST_SECONDS:
        samples.append(time_call(call).seconds)
    return samples
