"""Enable JAX's persistent compilation cache, or bypass it to measure compile time."""

import contextlib
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent


def enable_persistent_cache() -> None:
    """Cache every program, in JAX_COMPILATION_CACHE_DIR if that is set."""
    if jax.config.jax_compilation_cache_dir is None:
        directory = REPOSITORY_ROOT / "results" / "compilation-cache"
        jax.config.update("jax_compilation_cache_dir", str(directory))
    # The default of 1 s would exclude the library's many small programs.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextlib.contextmanager
def disable_persistent_cache() -> Iterator[None]:
    was_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)


def run_in_fresh_process[T](
    function: Callable[..., T], *args: Any, import_directory: Path | None = None
) -> T:
    """Call `function(*args)` in a new process, with the persistent cache disabled.

    The process imports jaxunsup from `import_directory` if that is given.
    """
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as pool:
        # A separate task, because unpickling `function` may import jaxunsup.
        pool.submit(_prepare_worker, import_directory).result()
        return pool.submit(function, *args).result()


def _prepare_worker(import_directory: Path | None) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    if import_directory is None:
        return
    sys.path.insert(0, str(import_directory))
    import jaxunsup

    expected = import_directory / "jaxunsup" / "__init__.py"
    if Path(jaxunsup.__file__).resolve() != expected.resolve():
        raise ImportError(f"jaxunsup was imported from {jaxunsup.__file__}, not {expected}")
