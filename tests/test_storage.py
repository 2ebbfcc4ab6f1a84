"""`save` and `load`."""

import functools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxunsup import FitWarning, check, fa, gmm, ica, kmeans, load, pca, save, zca

VERSION_1_DIRECTORY = Path(__file__).parent / "saved" / "version-1"
PARAMS = kmeans.Params(jnp.arange(6.0).reshape(3, 2))
MODELS = {model.__name__.split(".")[1]: model for model in (kmeans, gmm, fa, pca, ica, zca)}


def assert_trees_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(functools.partial(assert_array_equal, strict=True), actual, expected)


@pytest.mark.parametrize("name", MODELS)
def test_version_1_file_round_trips(name, tmp_path):
    fit, x = (
        load(VERSION_1_DIRECTORY / f"{name}.npz"),
        np.load(VERSION_1_DIRECTORY / "x.npy"),
    )
    assert_allclose(MODELS[name].loss(fit.params, x), fit.loss, rtol=1e-5)
    assert fit.history[-1] == fit.loss
    save(tmp_path / "resaved.npz", fit)
    with (
        np.load(VERSION_1_DIRECTORY / f"{name}.npz") as old,
        np.load(tmp_path / "resaved.npz") as new,
    ):
        assert_trees_equal(dict(old), dict(new))


def test_version_1_batch_keeps_its_fault():
    batch = load(VERSION_1_DIRECTORY / "batch.npz")
    assert batch.params.centroids.shape == (2, 2, 4)
    with pytest.warns(FitWarning, match=r"1 of 2 fits ended DEGENERATE.*fewer distinct"):
        check(batch)


def test_save_preserves_path_permissions_and_precision(tmp_path):
    path = tmp_path / "naïve model"
    save(path, PARAMS)
    assert_trees_equal(load(str(path)), PARAMS)
    assert isinstance(load(path).centroids, jax.Array)
    float64_params = kmeans.Params(np.array([[1 + 1e-12]]))
    path.chmod(0o600)
    save(path, float64_params)
    assert path.stat().st_mode & 0o777 == 0o600
    assert_trees_equal(load(path), float64_params)
    save(path, kmeans.Params(PARAMS.centroids.astype(jnp.bfloat16)))
    assert_trees_equal(load(path), PARAMS)
    assert os.listdir(tmp_path) == [path.name]


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(file, **_):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    save(tmp_path / "a.npz", PARAMS)
    with pytest.raises(FileNotFoundError, match=r"missing/a\.npz"):
        save(tmp_path / "missing" / "a.npz", PARAMS)
    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*a\.npz"):
        save(tmp_path / "a.npz", kmeans.Params(np.ones((1, 1))))
    assert_trees_equal(load(tmp_path / "a.npz"), PARAMS)
    assert os.listdir(tmp_path) == ["a.npz"]


def test_save_rejects_special_and_write_protected_files(tmp_path):
    fifo, link, protected = (tmp_path / name for name in ("fifo", "link", "protected"))
    os.mkfifo(fifo)
    link.symlink_to(fifo)
    protected.touch(0o444)
    for path in (fifo, link):
        with pytest.raises(ValueError, match=f"{path.name} is a FIFO"):
            save(path, PARAMS)
    with pytest.raises(PermissionError, match="write-protected"):
        save(protected, PARAMS)
    assert fifo.is_fifo()
    assert protected.read_bytes() == b""
    assert len(os.listdir(tmp_path)) == 3


def test_corrupt_file_loads_unchanged_or_raises_value_error(tmp_path):
    path = tmp_path / "a.npz"
    save(path, PARAMS)
    contents, messages = path.read_bytes(), []
    for index in range(len(contents)):
        flipped = contents[:index] + bytes([contents[index] ^ 0x55]) + contents[index + 1 :]
        for damaged in (contents[:index], flipped):
            path.write_bytes(damaged)
            try:
                assert_trees_equal(load(path), PARAMS)
            except ValueError as error:
                messages.append(str(error))
    assert len(messages) > 1.5 * len(contents)
    assert all("is damaged" in text or "not written by" in text for text in messages)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"jaxunsup_format": 3}, "format version 3.*Upgrade"),
        ({"jaxunsup_format": None}, "not written by jaxunsup.save"),
        ({"jaxunsup_format": "one"}, "damaged: its format version"),
        ({"model": "tsne"}, "damaged: its model"),
        ({"history": None}, "damaged.*'history'"),
        ({"loss": np.array([print])}, "damaged.*allow_pickle"),
    ],
)
def test_load_rejects_newer_foreign_or_incomplete_file(changes, message, tmp_path):
    with np.load(VERSION_1_DIRECTORY / "kmeans.npz") as file:
        arrays = {
            key: value for key, value in (dict(file) | changes).items() if value is not None
        }
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "a.npz")


def test_save_rejects_invalid_arguments(tmp_path):
    with pytest.raises(ValueError, match="Only a Fit or a model's params"):
        save(tmp_path / "a.npz", kmeans.OnlineState(PARAMS, 1, 1))
    with pytest.raises(ValueError, match=r"params\['name'\] must hold real numbers"):
        save(tmp_path / "a.npz", {"name": "text"})
    with pytest.raises(ValueError, match="nothing to save"):
        save(tmp_path / "a.npz", None)
    with pytest.raises(ValueError, match="path comes first"):
        save(PARAMS, tmp_path / "a.npz")
    with pytest.raises(ValueError, match="being traced"):
        jax.jit(lambda params: save(tmp_path / "a.npz", params))(PARAMS)
    assert not os.listdir(tmp_path)
