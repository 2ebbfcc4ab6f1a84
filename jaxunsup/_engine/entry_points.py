"""The context in which every public function runs, whatever the caller has configured."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import jax

from jaxunsup._engine.backend import use_device
from jaxunsup._engine.tracing import is_traced, use_default_checks


def wrap_entry_points(package: ModuleType) -> None:
    """Wrap the public functions, methods and properties of `package` and its modules."""
    classes: set[type] = set()
    for name in package.__all__:
        member = getattr(package, name)
        if inspect.ismodule(member):
            wrap_entry_points(member)
        elif inspect.isclass(member):
            classes.update(member.__mro__)
        else:
            wrapped = _wrap_function(member)
            # `pickle` looks a function up in the module that defines it.
            for module in (package, sys.modules[member.__module__]):
                setattr(module, name, wrapped)
    for cls in classes:
        if cls.__module__.startswith("jaxunsup."):
            _wrap_attributes(cls)


def _wrap_attributes(cls: type) -> None:
    for name, attribute in list(vars(cls).items()):
        if name.startswith("_"):
            continue
        if isinstance(attribute, property) and attribute.fget is not None:
            setattr(cls, name, attribute.getter(_wrap_function(attribute.fget)))
        elif inspect.isfunction(attribute):
            setattr(cls, name, _wrap_function(attribute))


def _wrap_function[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with use_default_checks(), use_device(_find_committed_device(args, kwargs)):
            return function(*args, **kwargs)

    return call


def _find_committed_device(args: Any, kwargs: dict[str, Any]) -> Any:
    """Return a local device to which a concrete argument is committed, or `None`."""
    leaves = jax.tree.leaves((*args, *kwargs.values()), _is_host_collection)
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.committed:
            return next(iter(leaf.sharding.addressable_devices), None)
    return None


def _is_host_collection(node: Any) -> bool:
    """Return whether `node` may be long, such as a list of rows or a source of batches."""
    return isinstance(node, Iterable) and not isinstance(node, tuple | dict)
