"""The platform and the device for which a program is being built."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import jax
from jax.extend.backend import backends
from jax.extend.core import Primitive
from jax.interpreters import mlir, partial_eval

# From a platform's name in lowering to its name in `Device.platform`.
LOWERING_PLATFORMS = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", "tpu": "tpu"}

# Part of the key of JAX's trace caches. `None` selects the default device's platform.
_platform = jax.make_user_context(None)


class Target(NamedTuple):
    """Where a program runs."""

    platform: str
    device: Any  # `None` if it is on another machine, as for `jax.export`


def get_default_device() -> Any:
    """Return the device on which JAX runs a program with no committed argument."""
    device = jax.config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(None, device)[0]


def get_platform() -> str:
    """Return the platform for which to choose algorithms and block sizes."""
    return _platform.value or get_default_device().platform


def use_platform(platform: str) -> AbstractContextManager[Any]:
    """Return a context in which programs are built for `platform`."""
    if platform == get_platform():
        return nullcontext()
    return _platform(None if platform == get_default_device().platform else platform)


def use_device(device: Any) -> AbstractContextManager[Any]:
    """Return a context in which programs are built for `device`, and by default run there.

    It changes nothing for `None`, or for a device of the default device's kind.
    """
    stack = ExitStack()
    if device is not None:
        if device.device_kind != get_default_device().device_kind:
            stack.enter_context(jax.default_device(device))
        stack.enter_context(use_platform(device.platform))
    return stack


def is_cpu() -> bool:
    """Return whether the program is for a CPU, where work is sized for its caches."""
    return get_platform() == "cpu"


def is_gpu() -> bool:
    """Return whether on a GPU: loops wait for the host, and scatters add in any order."""
    return get_platform() == "gpu"


def check_target(check: Callable[[Target], None]) -> None:
    """Call `check`, which raises if the program can't run on a target, once that is known.

    Under `jit` that is at lowering. Tracing rejects only what no GPU could run either.
    """
    _check_target_p.bind(check=check)


def register_lowering(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Lower `primitive` by `rule(target, context, *args, **params)`, on each platform."""

    def lower(context: Any, *args: Any, **params: Any) -> Any:
        (name,) = context.platforms or context.module_context.platforms
        is_exported = context.module_context.lowering_parameters.for_export
        client = None if is_exported else backends().get(name)
        target = Target(
            LOWERING_PLATFORMS.get(name, name), client and client.local_devices()[0]
        )
        return rule(target, context, *args, **params)

    for name in (*LOWERING_PLATFORMS, None):
        mlir.register_lowering(primitive, lower, name)


def _run_check(target: Target, *_: Any, check: Callable[[Target], None]) -> list[Any]:
    check(target)
    return []


_check_target_p = Primitive("check_target")
_check_target_p.multiple_results = True
_check_target_p.def_impl(
    lambda check: _run_check(Target(get_platform(), get_default_device()), check=check)
)
_check_target_p.def_abstract_eval(
    lambda check: _run_check(Target("gpu", None), check=check)
)
register_lowering(_check_target_p, _run_check)
# The equation has no outputs, so dead code elimination would remove it.
partial_eval.dce_rules[_check_target_p] = lambda *args: ([], args[-1])
