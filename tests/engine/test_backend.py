"""The default device, and checks of the target platform."""

import jax
import jax.numpy as jnp
import pytest

from jaxunsup import kmeans
from jaxunsup._engine import backend

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU host")


def test_hopper_kernel_is_rejected_when_lowered_for_cpu():
    function = jax.jit(lambda x: kmeans.predict(kmeans.Params(x[:8]), x, fused=True))
    traced = function.trace(jax.ShapeDtypeStruct((1024, 64), jnp.float32))
    with pytest.raises(ValueError, match="needs a Hopper GPU"):
        traced.lower()
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_default_device_follows_jax_configuration():
    for setting, index in (("cpu", 0), (jax.devices()[-1], -1)):
        with jax.default_device(setting):
            assert backend.get_default_device() == jax.devices()[index]
