"""Drawing rows by weight."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxunsup
from jaxunsup._engine.data.inputs import as_rows
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.sampling import (
    draw_stratified,
    find_rows_at,
    sample_by_importance,
    take_rows,
)
from tests.helpers import KEY, f32


@pytest.mark.parametrize("count", [200, 600])
def test_sharding_does_not_change_drawn_rows(count, rng):
    x, mass = f32(np.arange(1001)[:, None]), f32(rng.integers(3, size=1001))

    @jax.jit
    def draw_rows(positions, rows):
        return take_rows(rows, find_rows_at(positions, rows, rows.get_weights()))

    positions = jax.random.uniform(KEY, (count,))
    unsharded = draw_rows(positions, as_rows(x, mass))
    assert_array_equal(unsharded, draw_rows(positions, as_rows(*jaxunsup.shard(x, mass))))
    assert mass[np.asarray(unsharded, int)].all()
    midpoints = rng.integers(mass.sum(), size=count) + 0.5
    for rows in (as_rows(x, mass), as_rows(*jaxunsup.shard(x, mass))):
        actual = draw_rows(f32(midpoints / mass.sum()), rows)
        assert_array_equal(actual[:, 0], np.searchsorted(mass.cumsum(), midpoints))


def test_importance_sample_estimates_mean_of_all_rows(rng):
    x, weight = f32(rng.exponential(size=(20000, 1))), f32(rng.integers(3, size=20000))
    sample = sample_by_importance(
        jnp.float32(0.5), as_rows(x, weight), 1 + x[:, 0] ** 2, 2000
    )
    assert sample.x.mean() > 2
    assert_allclose(np.average(sample.x[:, 0], weights=sample.weight), 1, rtol=0.1)


@pytest.mark.parametrize("period", [2, 4, 5])
def test_stratified_draws_do_not_follow_a_period_in_the_rows(period):
    rows = Rows(jnp.zeros((20000, 1)))
    index = jax.jit(draw_stratified, static_argnums=3)(
        jnp.float32(0.3), rows, jnp.ones(20000), 1000
    )
    assert_allclose(np.bincount(index % period) / 1000, 1 / period, atol=0.02)
