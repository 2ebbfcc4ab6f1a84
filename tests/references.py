"""Real data sets, with results from R, scikit-learn, Picard and published optima.

`JAXUNSUP_DATA` names a directory of `.npz` files and their `references.json`.
"""

import functools
import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.helpers import f32

DATA_DIRECTORY = os.environ.get("JAXUNSUP_DATA")
KEYS = [jax.random.key(seed) for seed in range(3)]

needs_reference_data = pytest.mark.skipif(
    not DATA_DIRECTORY, reason="JAXUNSUP_DATA is not set"
)


def load_dataset(name, array_name="x"):
    """Return the rows that have no missing value, in float32."""
    with np.load(Path(DATA_DIRECTORY, f"{name}.npz")) as file:
        x = f32(file[array_name])
    return x[np.isfinite(x).all(1)]


@functools.cache
def load_references(name):
    text = Path(DATA_DIRECTORY, "references.json").read_text("utf-8")
    return json.loads(text)["datasets"][name]
