"""Upper bounds on the number of kernels that each default fit compiles to."""

import jax
import jax.numpy as jnp
import pytest

from tests.engine.helpers import fit_model, generate_data, parametrize_models
from tests.helpers import KEY

# The fusions of a default fit under `jit`, and of its gradient, on a CPU.
KERNEL_BUDGETS = {
    "kmeans": (229, 315),
    "gmm": (460, 935),
    "fa": (298, 685),
    "pca": (172, 210),
    "ica": (260, 402),
}


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the budgets are for a CPU")
@pytest.mark.parametrize("gradient", [False, True], ids=["fit", "gradient"])
@parametrize_models
def test_kernel_count_is_within_budget(name, gradient):
    def fit(x, key):
        return fit_model(name, x, 3, key)

    def sum_squares(x, key):
        return sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(fit(x, key).params))

    function = jax.jit(jax.grad(sum_squares) if gradient else fit)
    text = function.lower(generate_data(name, 500), KEY).compile().as_text()
    assert 0 < text.count(" fusion(") <= KERNEL_BUDGETS[name][gradient]
