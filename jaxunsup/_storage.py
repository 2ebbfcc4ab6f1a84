"""Saving and loading fits as `.npz` files.

The arrays are named after the fields of `Fit`, `Restarts` and each `Params`, so renaming
one of those fields would change the file format.
"""

import dataclasses
import errno
import os
import shutil
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunsup import fa, gmm, ica, kmeans, pca, zca
from jaxunsup._engine.faults import Fault
from jaxunsup._engine.result import Fit, Restarts
from jaxunsup._engine.tracing import is_traced

FORMAT_VERSION = 2
_VERSION_KEY = "jaxunsup_format"
_CUSTOM_MODEL, _COSINE_MODEL = "custom", "kmeans-cosine"
_VERSION_2_MODELS = (_CUSTOM_MODEL, _COSINE_MODEL)  # The others are written as version 1.
_FAULT_KEYS = ("fault.cause", "fault.which", "fault.column")  # the entries of `Fault.code`
_REAL_DTYPE_KINDS = "fiub"
_PARAMS_TYPES: dict[str, Any] = {
    "kmeans": kmeans.Params,
    _COSINE_MODEL: kmeans.CosineParams,
    "gmm": gmm.Params,
    "fa": fa.Params,
    "pca": pca.Params,
    "ica": ica.Params,
    "zca": zca.Params,
}
_MODEL_NAMES = {params_type: name for name, params_type in _PARAMS_TYPES.items()}


def save(path: str | os.PathLike[str], fit: Any) -> None:
    """Write a `Fit` or a model's params to one `.npz` file.

    An existing file is replaced atomically, after the new one is complete.

    Args:
        path: The file to write. No suffix is added.
        fit: A `Fit`, any model's `Params`, or a custom pytree of real arrays. It may be
            batched, as by `vmap`.

    Raises:
        ValueError: If `fit` is traced, holds no real arrays or is another jaxunsup type,
            such as an online state, or if `path` is a FIFO, a socket or a device.
        OSError: If the file can't be written: `PermissionError` if it is write-protected.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = f"{directory}/centroids.npz"
        ...     jaxunsup.save(path, kmeans.Params(np.array([[0.0, 1], [4, 5]])))
        ...     jaxunsup.load(path).centroids.tolist()
        [[0.0, 1.0], [4.0, 5.0]]
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(
            f"path must be a string or a path, not {type(path).__name__}. The path comes "
            "first, as in save(path, fit)."
        )
    is_fit = isinstance(fit, Fit)
    params = fit.params if is_fit else fit
    model = _MODEL_NAMES.get(type(params), _CUSTOM_MODEL)
    if model == _CUSTOM_MODEL and type(params).__module__.startswith("jaxunsup."):
        raise ValueError(
            f"Only a Fit or a model's params can be saved, not {type(params).__name__}. "
            "Save a sweep's best_fit, or a state's params."
        )
    # A list in a field of a built-in `Params` is an array, not a subtree.
    values = _name_leaves(params) if model == _CUSTOM_MODEL else {"params": params}
    if not values:
        raise ValueError(f"There is nothing to save: {params!r} holds no array.")
    if is_fit:
        for field in dataclasses.fields(fit):
            if field.name != "params" and getattr(fit, field.name) is not None:
                values[field.name] = getattr(fit, field.name)
    arrays = {
        key: _as_host_array(key, leaf) for key, leaf in _flatten_tuples(values).items()
    }
    header = {
        _VERSION_KEY: FORMAT_VERSION if model in _VERSION_2_MODELS else 1,
        "model": model,
        "kind": "Fit" if is_fit else "Params",
    }
    destination = Path(path).expanduser()
    check_replaceable(destination)
    _write_archive(destination.resolve(), header | arrays)


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Read the `Fit` or the params that `save` wrote. Nothing in the file is unpickled.

    Args:
        path: The file to read.
        like: Required for custom params: a pytree of the same structure, or a `Fit` of
            one. Its values and shapes are ignored.

    Returns:
        What was saved, with the same shapes. The leaves are JAX arrays, except that 64-bit
        values stay NumPy arrays unless x64 is enabled, so that they are not rounded.

    Raises:
        ValueError: If the file is damaged, was not written by `save` or has a newer format
            version, or if `like` is missing or has another structure.
        OSError: If the file can't be opened.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = f"{directory}/rates.npz"
        ...     jaxunsup.save(path, {"rates": np.array([2.0, 30])})
        ...     jaxunsup.load(path, like={"rates": 0})["rates"].tolist()
        [2.0, 30.0]
    """
    arrays = _read_archive(Path(path).expanduser())
    _check_version(path, arrays.get(_VERSION_KEY))

    def read_choice(key: str, choices: Collection[str]) -> str:
        if str(arrays.get(key)) not in choices:
            raise ValueError(f"{path} is damaged: its {key} is {arrays.get(key)}.")
        return str(arrays[key])

    def read_array(key: str) -> Any:
        if key not in arrays or arrays[key].dtype.kind not in _REAL_DTYPE_KINDS:
            raise ValueError(f"{path} is damaged: it has no numeric array {key!r}.")
        array = arrays[key].astype(arrays[key].dtype.newbyteorder("="), copy=False)
        is_jax_dtype = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        return jnp.asarray(array) if is_jax_dtype else array

    def read_tuple(prefix: str, tuple_type: Any) -> Any:
        return tuple_type(*(read_array(f"{prefix}.{name}") for name in tuple_type._fields))

    model = read_choice("model", [*_PARAMS_TYPES, _CUSTOM_MODEL])
    like = like.params if isinstance(like, Fit) else like
    if isinstance(like, kmeans.Params) and model in ("kmeans", _COSINE_MODEL):
        like = None  # The metric comes from the file, not from the type of `like`.
    if like is not None:
        like_keys = list(_name_leaves(like))
        saved_keys = [key for key in arrays if key.startswith("params")]
        if set(like_keys) != set(saved_keys):
            raise ValueError(
                f"like has the arrays {like_keys}, but {path} holds {saved_keys}."
            )
        params = jax.tree.unflatten(jax.tree.structure(like), map(read_array, like_keys))
    elif model == _CUSTOM_MODEL:
        raise ValueError(
            f"{path} holds a custom pytree of params. Pass one of the same structure, as "
            "in load(path, like=model.init(key, x, k))."
        )
    else:
        params = read_tuple("params", _PARAMS_TYPES[model])
    if read_choice("kind", ("Fit", "Params")) == "Params":
        return params
    fields = {key: read_array(key) for key in ("loss", "n_iter", "status", "history")}
    if "penalty" in arrays:  # Only mixtures have one, and older files may lack it.
        fields["penalty"] = read_array("penalty")
    fault = Fault(jnp.stack([read_array(key) for key in _FAULT_KEYS], -1))
    return Fit(params, restarts=read_tuple("restarts", Restarts), fault=fault, **fields)


def _check_version(path: str | os.PathLike[str], version: np.ndarray | None) -> None:
    if version is None:
        raise ValueError(
            f"{path} was not written by jaxunsup.save: it has no {_VERSION_KEY!r}. For "
            "plain arrays, use np.load."
        )
    if version.shape or version.dtype.kind != "i" or version < 1:
        raise ValueError(f"{path} is damaged: its format version is {version}.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this jaxunsup reads up to "
            f"{FORMAT_VERSION}. Upgrade jaxunsup."
        )


def _name_leaves(params: Any) -> dict[str, Any]:
    """Return each leaf under its path, such as `params.means` or `params['means'][0]`."""
    leaves = jax.tree.leaves_with_path(params)
    return {f"params{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}


def _flatten_tuples(values: dict[str, Any]) -> dict[str, Any]:
    """Replace each named tuple in `values` by its fields, under keys `name.field`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Fault):
            flat |= {key: value.code[..., index] for index, key in enumerate(_FAULT_KEYS)}
        elif hasattr(value, "_fields"):
            flat |= {f"{name}.{field}": leaf for field, leaf in value._asdict().items()}
        else:
            flat[name] = value
    return flat


def _as_host_array(key: str, value: Any) -> np.ndarray:
    if is_traced(value):
        raise ValueError(
            "fit is being traced. Return it from jit or vmap, and save it outside."
        )
    array = np.asarray(value)
    if array.dtype == jnp.bfloat16:  # The `.npy` format has no such dtype.
        return array.astype(np.float32)
    if array.dtype.kind not in _REAL_DTYPE_KINDS:
        raise ValueError(f"{key} must hold real numbers, not {array.dtype}.")
    return array


def check_replaceable(path: Path) -> None:
    """Raise if `path` exists and is not a writable regular file.

    The rename in an atomic write would replace such a file without an error.
    """
    if not path.exists():
        return
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not path.is_file():
        raise ValueError(
            f"{path} is a FIFO, a socket or a device, which saving would replace. Choose "
            "the path of a regular file."
        )
    # `os.access` allows root to write a file that has no write permission.
    if not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise PermissionError(errno.EACCES, "The file is write-protected", str(path))


def _write_archive(path: Path, arrays: dict[str, Any]) -> None:
    """Write a temporary file in the same directory, and rename it to `path`."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, temporary_path)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:  # Report `path` instead of `temporary_path`.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def _read_archive(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        if file.read(2) != b"PK":  # the signature of a ZIP archive
            raise ValueError(
                f"{path} was not written by jaxunsup.save: it is not an .npz file."
            )
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                keys = archive.files if _VERSION_KEY in archive.files else []
                return {key: np.asarray(archive[key]) for key in keys}
        except Exception as error:  # zipfile and NumPy raise many types on corrupt data.
            raise ValueError(f"{path} is damaged or incomplete: {error}") from error
