"""A weighted sample of a stream of unknown length, taken in one pass on the host.

It is priority sampling (Duffield, Lund and Thorup, 2007), whose weighted sums are
unbiased whatever the order of the rows.
"""

from typing import NamedTuple

import numpy as np


class _Candidates(NamedTuple):
    x: np.ndarray
    weight: np.ndarray
    importance: np.ndarray
    priority: np.ndarray


class Reservoir:
    """Keeps `size` rows, with probability proportional to weight times importance."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self._size, self._rng, self._threshold = size, rng, 0.0
        self._parts: list[_Candidates] = []

    def add_rows(self, x: np.ndarray, weight: np.ndarray, importance: np.ndarray) -> None:
        priority = weight * importance / (1 - self._rng.random(len(weight)))
        selected = np.flatnonzero(priority > self._threshold)
        self._parts.append(
            _Candidates(*(a[selected] for a in (x, weight, importance, priority)))
        )
        if sum(len(part.priority) for part in self._parts) > 2 * self._size:
            self._prune()

    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sampled rows and their weights. A short stream is returned whole."""
        self._prune()
        x, weight, importance, _ = self._parts[0]
        return x, np.maximum(weight, self._threshold / importance)

    def _prune(self) -> None:
        priorities = np.concatenate([part.priority for part in self._parts])
        if len(priorities) > self._size:
            self._threshold = np.partition(priorities, -self._size - 1)[-self._size - 1]
        kept = ([a[part.priority > self._threshold] for a in part] for part in self._parts)
        self._parts = [_Candidates(*map(np.concatenate, zip(*kept, strict=True)))]
