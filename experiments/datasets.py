"""Load external data sets, with errors that say how to obtain or repair them."""

import contextlib
import functools
import gzip
import math
import os
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import numpy as np
from jaxtyping import Float, Real, UInt8
from numpy.lib import format as npy

from experiments.config import ConfigError

FASHION_MNIST_DIRECTORY = "/usr/share/datasets/fashion-mnist"  # Debian's location
# The token embeddings of public models: a repository on huggingface.co, and a tensor.
EMBEDDINGS = {
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "embeddings.word_embeddings.weight",
    ),
    "gpt2": ("distilbert/distilgpt2", "transformer.wte.weight"),
    "t5": ("google-t5/t5-small", "shared.weight"),
    "bart": ("facebook/bart-large-mnli", "model.shared.weight"),
}


def load_user_data(
    path: Path, min_rows: int = 2, min_columns: int = 1
) -> Float[np.ndarray, "n d"]:
    """Load a .npy file. A vector becomes one column, and further axes are flattened."""
    x = _read_array(path)
    if x.dtype.kind not in "biuf" or not x.ndim or not x.size:
        raise ConfigError(
            f"{path} must hold rows of real numbers, not {x.dtype} of shape {x.shape}"
        )
    x = x.reshape(len(x), -1).astype(np.result_type(x.dtype, np.float32), copy=False)
    if len(x) < min_rows or x.shape[1] < min_columns:
        raise ConfigError(
            f"{path} is {len(x)} x {x.shape[1]}, but the experiment needs at least "
            f"{min_rows} x {min_columns}, with one sample in each row"
        )
    if len(nonfinite_rows := np.flatnonzero(~np.isfinite(x).all(1))):
        raise ConfigError(
            f"{path} holds NaN or inf in {len(nonfinite_rows)} of its rows, first in row "
            f"{nonfinite_rows[0]}; drop or fill them"
        )
    if (x == x[0]).all():
        raise ConfigError(f"every row of {path} is the same")
    return x


def _read_array(path: Path) -> np.ndarray:
    expected = (
        "a plain .npy file (one array of numbers from numpy.save; pickles are never loaded)"
    )
    with report_read_errors(path, expected), path.open("rb") as file:
        if file.peek(2).startswith(b"PK"):
            raise ValueError("it is an .npz archive")
        is_version_1 = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (
            npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        )(file)
        declared_bytes = math.prod(shape) * dtype.itemsize
        available_bytes = path.stat().st_size - file.tell()
        if declared_bytes != available_bytes and not dtype.hasobject:
            is_truncated = declared_bytes > available_bytes
            cause = "is truncated" if is_truncated else "holds more than one array"
            raise ConfigError(
                f"{path} {cause}, or its header is damaged: the header declares {dtype} "
                f"of shape {shape}, or {declared_bytes:,} bytes, but "
                f"{available_bytes:,} follow; save it again"
            )
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


@contextlib.contextmanager
def report_read_errors(path: Path, expected: str) -> Iterator[None]:
    """Turn a failure to read `path` as the `expected` format into a `ConfigError`."""
    try:
        yield
    except ConfigError:
        raise
    except MemoryError as error:
        raise ConfigError(f"{path} does not fit in memory: {error}") from error
    except Exception as error:  # NumPy, zipfile and gzip raise many types on corrupt data.
        if isinstance(error, OSError) and error.strerror:
            raise ConfigError(f"can't read {path}: {error.strerror}") from error
        raise ConfigError(f"{path} is truncated, or is not {expected}: {error}") from error


def find_reference_file(name: str) -> Path:
    directory = os.environ.get("JAXUNSUP_DATA")
    if not directory or not Path(directory, name).is_file():
        reason = f"it is not in {directory}" if directory else "JAXUNSUP_DATA is not set"
        raise ConfigError(
            f"{name} is needed, but {reason}; set JAXUNSUP_DATA to a directory that holds "
            "the reference sets (.npz files with an array 'x') and references.json"
        )
    return Path(directory, name)


def load_reference_set(name: str) -> Real[np.ndarray, "n d"]:
    """Load the rows of a reference set that have no missing values."""
    path = find_reference_file(f"{name}.npz")
    with (
        report_read_errors(path, "an .npz file with an array 'x'"),
        path.open("rb") as file,
    ):
        x = np.load(file)["x"]
    return x[np.isfinite(x).all(1)]


@functools.cache
def load_embeddings(name: str) -> Float[np.ndarray, "n d"]:
    """Load one of `EMBEDDINGS`. The first call downloads the model."""
    repository, tensor_name = EMBEDDINGS[name]
    path = import_module("huggingface_hub").hf_hub_download(repository, "model.safetensors")
    with import_module("safetensors").safe_open(path, "numpy") as file:
        return file.get_tensor(tensor_name)


@functools.cache
def load_fashion_mnist(directory: str) -> UInt8[np.ndarray, "70000 784"]:
    paths = [Path(directory, f"{part}-images-idx3-ubyte.gz") for part in ("train", "t10k")]
    images = []
    for path in paths:
        if not path.is_file():
            raise ConfigError(
                f"Fashion-MNIST is needed, but there is no {path}; install Debian's "
                "package dataset-fashion-mnist, or set 'fashion_folder' in the config"
            )
        with report_read_errors(path, "a gzipped IDX file of 28 x 28 images"):
            content = gzip.decompress(path.read_bytes())
            image_count = int.from_bytes(content[4:8])
            pixels = np.frombuffer(content, np.uint8, offset=16)
            images.append(pixels.reshape(image_count, 784))
    return np.concatenate(images)
