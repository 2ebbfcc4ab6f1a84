"""Sharding the user's rows over all the devices, of one host or many."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Shaped

from jaxunsup._engine.data.arguments import as_flag
from jaxunsup._engine.data.inputs import Data, as_rows


def shard(
    x: Data, sample_weight: Data | None = None, *, local: bool = False
) -> tuple[Shaped[Array, "m d"], Float[Array, " m"]]:
    """Shard the rows over all devices, so that functions of them run data-parallel.

    Rows of weight 0 are appended until the row count is divisible by the device count.
    Pass both results to later calls, and slice per-row outputs with `[:len(x)]`.

    Args:
        x: The data, of shape `(n, d)`. With several processes, each passes the same `x`
            unless `local` is true.
        sample_weight: Non-negative row weights, of shape `(n,)`. The default is all ones.
        local: Whether each process passes only its own rows. Their counts may differ: the
            rows of each process are padded to the largest count.

    Returns:
        The sharded rows, of shape `(m, d)` with `m >= n`, and their sharded weights, of
        shape `(m,)`.

    Raises:
        ValueError: If `x` or `sample_weight` is not a real array of the shape above, or if
            `local` is true and the processes pass different column counts or dtypes.

    Examples:
        >>> x, weight = jaxunsup.shard(np.ones((5, 2)))
        >>> len(x) % jax.device_count(), float(weight.sum())
        (0, 5.0)
    """
    rows, local = as_rows(x, sample_weight), as_flag("local", local)
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    mesh = Mesh(np.array(devices), ("rows",), (AxisType.Explicit,))
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    n = _get_max_row_count(rows.x) if local else rows.n
    padding = (0, n - rows.n + -n % (jax.local_device_count() if local else mesh.size))
    x, weight = rows.x, jnp.asarray(rows.get_weights()) / rows.get_unit_weight()
    if any(padding):
        # Pad a host array on the host, since it may not fit in one device's memory.
        pad = np.pad if isinstance(x, np.ndarray) else jnp.pad
        x, weight = pad(x, (padding, (0, 0))), jnp.pad(weight, padding)
    if local:
        return jax.make_array_from_process_local_data(sharding, jax.device_get((x, weight)))
    return jax.device_put((x, weight), sharding)


def _get_max_row_count(x: Array) -> int:
    """Return the largest row count of any process, after checking columns and dtypes.

    Collectives on arrays that disagree would hang or misinterpret bytes.
    """
    signatures = process_allgather(np.array([*x.shape, x.dtype.num], np.int32))
    if (signatures[:, 1:] != signatures[0, 1:]).any():
        raise ValueError(
            "Every process must pass the same columns and dtype. They passed "
            f"{signatures[:, 1].tolist()} columns, and this process passed "
            f"dtype {x.dtype}."
        )
    return int(signatures[:, 0].max())
