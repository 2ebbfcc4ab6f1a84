"""Stand-ins for an accelerator, for the tests that run without one."""

import contextlib
from unittest import mock

import jax
from jax import lax
from jax.extend.core import jaxprs_in_params


@contextlib.contextmanager
def retrace_with(*patches):
    """Nothing traced with the patches is used without them, or the other way round."""
    jax.clear_caches()
    with contextlib.ExitStack() as stack:
        stack.callback(jax.clear_caches)
        for patch in patches:
            stack.enter_context(patch)
        yield


def mock_rounded_products():
    """Round the factors of matmuls as a TPU does; a CPU ignores what they ask for."""
    bind = lax.dot_general_p.bind

    def rounding(*factors, precision, **options):
        if precision != (lax.Precision.HIGHEST,) * 2:
            bits = 15 if precision == lax.DotAlgorithmPreset.BF16_BF16_F32_X3 else 7
            factors = [lax.reduce_precision(factor, 8, bits) for factor in factors]
        return bind(*factors, precision=(lax.Precision.HIGHEST,) * 2, **options)

    return mock.patch.object(lax.dot_general_p, "bind", rounding)


def find_equations(jaxpr, name):
    """Every use of a primitive, however deep."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == name:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from find_equations(inner, name)
