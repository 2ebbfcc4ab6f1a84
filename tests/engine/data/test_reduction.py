"""The blocked pass over the rows."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxunsup
from jaxunsup._engine.data.inputs import as_rows
from jaxunsup._engine.data.reduction import scan_rows
from tests.helpers import f32


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("is_selective", [False, True], ids=["every row", "some rows"])
@pytest.mark.parametrize("size", [16, 100, 1000])
def test_pass_counts_each_row_once(size, is_selective, sharded, rng):
    x, weight = f32(rng.normal(size=(334, 2))), f32(rng.integers(3, size=334))
    where = rng.random(334) < 0.3 if is_selective else np.ones(334, bool)
    rows = as_rows(*(jaxunsup.shard(x, weight) if sharded else (x, weight)))

    def compute_sums(unit, block, tag):
        weight = unit * block.weight
        return weight @ block.x, 2 * weight + tag

    @jax.jit
    def run(rows, tags):
        return scan_rows(
            compute_sums,
            rows.weight_unit,
            rows,
            tags,
            size=size,
            where=where if is_selective else None,
            otherwise=0 * tags,
        )

    total, per_row = run(rows, weight)
    assert_allclose(total, (weight * where) @ x, rtol=1e-5)
    assert_array_equal(per_row, 3 * weight * where)
