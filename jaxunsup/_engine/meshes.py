"""Running the library's code within the user's Explicit mesh."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, use_abstract_mesh


def use_explicit_mesh(args: Any) -> AbstractContextManager[Any]:
    """Return a context for the mesh of `args`, so that new arrays' types match theirs."""
    mesh = _find_explicit_mesh(args)
    return nullcontext() if mesh is None else use_abstract_mesh(mesh)


def call_in_mesh[T](function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)`, with the mesh axes that shard no argument set to Auto.

    An enclosing `vmap` may shard its batch over those, and many of JAX's batching rules
    can't yet give such a batch an Explicit type.
    """
    mesh = _find_explicit_mesh(args)
    if mesh is None:
        return function(*args)
    specs = (jax.typeof(leaf).sharding.spec for leaf in jax.tree.leaves(args))
    used_axes = set(jax.tree.leaves([tuple(spec) for spec in specs]))
    auto_axes = dict.fromkeys(set(mesh.explicit_axes) - used_axes, AxisType.Auto)
    with use_abstract_mesh(mesh):
        if not auto_axes:
            return function(*args)
        with use_abstract_mesh(mesh.update_axis_types(auto_axes)):
            result = function(*_reshard_to_current_mesh(args))
        return _reshard_to_current_mesh(result)


def _find_explicit_mesh(args: Any) -> AbstractMesh | None:
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _reshard_to_current_mesh[T](tree: T) -> T:
    """Return `tree` with the same partition specs, on the current mesh."""
    return jax.tree.map(
        lambda a: jax.sharding.reshard(a, jax.typeof(a).sharding.spec), tree
    )
