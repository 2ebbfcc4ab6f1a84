"""Finding the sharding of the rows, and running code on each shard."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxunsup._engine.tracing import is_traced


class Layout(NamedTuple):
    """A mesh, and those of its axes over which rows are split."""

    mesh: AbstractMesh
    axes: tuple[str, ...]

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(self.axes)

    @property
    def collective_axes(self) -> tuple[str, ...]:
        """The axes for collectives. XLA can fail on a collective over one device."""
        return tuple(axis for axis in self.axes if self.mesh.shape[axis] > 1)

    @property
    def current_mesh(self) -> AbstractMesh:
        """The mesh with the types that its axes have here, as within a `shard_map`."""
        mesh = jax.sharding.get_abstract_mesh()
        return mesh if mesh.shape == self.mesh.shape else self.mesh


def get_layout(x: Array) -> Layout | None:
    """Return how `x` is sharded. Under `jit` only Explicit axes are visible."""
    sharding = jax.typeof(x).sharding if is_traced(x) else getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not any(sharding.spec):
        return None
    axes = sharding.spec[0] or ()
    return Layout(sharding.mesh.abstract_mesh, (axes,) if isinstance(axes, str) else axes)


def get_shard_length(n: int, layout: Layout | None) -> int:
    """Return how many of `n` rows one device holds."""
    if layout is None:
        return n
    return -(-n // math.prod(layout.mesh.shape[axis] for axis in layout.axes))


def _reshard(tree: Any, layout: Layout | None, *split: tuple[str, ...]) -> Any:
    # The compiler moves arrays over Auto axes by itself; Explicit ones need `reshard`.
    if layout is None or not layout.current_mesh.explicit_axes:
        return tree
    mesh = layout.current_mesh
    spec = PartitionSpec(
        *(tuple(a for a in axes if a in mesh.explicit_axes) for axes in split)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(tree, spec)


def replicate(x: Array, layout: Layout | None) -> Array:
    """Return `x` replicated on every device."""
    return _reshard(x, layout)


def split_rows(tree: Any, layout: Layout | None) -> Any:
    """Return `tree` with every array sharded along its first axis, as the rows are."""
    return tree if layout is None else _reshard(tree, layout, layout.axes)


def split_columns(x: Array, layout: Layout | None) -> Array:
    """Return `x.T`, padded with zero rows and sharded by `layout`, with no all-gather."""

    def exchange_shards(_: None, shard: Array) -> tuple[None, Array]:
        shard = jnp.pad(shard, ((0, 0), (0, -shard.shape[1] % lax.axis_size(axes))))
        return None, lax.all_to_all(shard, axes, 1, 0, tiled=True).T

    axes = () if layout is None else layout.collective_axes
    return (
        map_shards(exchange_shards, layout, None, x)[1] if axes else replicate(x, layout).T
    )


def map_shards(
    function: Callable[[Any, Any], tuple[Any, Any]],
    layout: Layout | None,
    replicated: Any,
    per_row: Any,
) -> tuple[Any, Any]:
    """Run `function(replicated, per_row) -> (replicated, per_row)` on each shard.

    `function` must close over no traced array: pass those in `replicated`.
    """
    if layout is None or not layout.axes:
        return function(replicated, split_rows(per_row, layout))
    specs = (PartitionSpec(), layout.spec)
    with jax.sharding.use_abstract_mesh(layout.current_mesh):
        return jax.shard_map(
            function,
            in_specs=specs,
            out_specs=specs,
            axis_names=set(layout.axes),
            check_vma=False,
        )(replicated, split_rows(per_row, layout))
