"""Checks on every argument other than the data."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.precision import Precision
from jaxunsup._engine.tracing import is_traced

# Rounded matmul operands make a fit fluctuate by about `Rows.product_eps`, so the default
# target is at least that divided by this factor, and the fallback at least that times it.
_ROUNDING_MARGIN = 4


class Tolerance(NamedTuple):
    """The target tolerance, and the fallback that suffices if rounding prevents it.

    The target is the stricter one, because an accurate gradient needs params much closer
    to the optimum than an accurate loss does.
    """

    target: Float[ArrayLike, ""]
    fallback: Float[ArrayLike, ""]
    is_differentiated: Any = None  # a traced flag; None on concrete arrays


def as_count(name: str, value: Any, default: int | None = None) -> int:
    """Return `value` as a static integer of at least 1. `None` selects any `default`."""
    if value is None and default is not None:
        return default
    if is_traced(value):
        raise ValueError(
            f"{name} sets a shape, so it can't be traced: close over it, or list it "
            "in jax.jit's static_argnames."
        )
    is_integer = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iu"
    if not is_integer or value < 1:
        raise ValueError(f"{name} must be an integer of at least 1, not {value!r}.")
    return operator.index(value)


def as_k(k: Any, default: int | None = None, *, width: int = 0, **limits: int) -> int:
    """Return the component count `k`, checked against `limits` (`rows=`, `columns=`).

    `width` is the column count if that is not a limit. It only affects the error message.
    """
    count = as_count("k", k, default)
    is_wide = count <= limits.get("columns", width)
    for dimension, limit in limits.items():
        if count > limit:
            hint = ", so transpose x if its columns are the samples" * is_wide
            raise ValueError(
                f"k={count} is more than the {limit} {dimension} of x: choose "
                f"k <= {limit}. Each row of x must be one sample{hint}."
            )
    return count


def as_number(
    name: str, value: Any, default: ArrayLike | None, dtype: np.dtype
) -> Float[ArrayLike, ""]:
    """Return `value`, possibly traced, as a scalar >= 0 of `dtype`, to avoid retracing."""
    value = default if value is None else value
    if is_traced(value) and jnp.ndim(value) == 0:
        return jnp.asarray(value, dtype)
    # In NumPy, since under `jit` even a comparison of constants is traced.
    if (
        np.ndim(value)
        or np.asarray(value).dtype.kind not in "fiu"
        or not np.asarray(value) >= 0
    ):
        hint = " To try several, use jax.vmap." if np.size(value) > 1 else ""
        raise ValueError(f"{name} must be one number, 0 or more, not {value!r}.{hint}")
    return np.asarray(value, dtype)


def as_fraction(name: str, value: ArrayLike, dtype: np.dtype) -> Float[ArrayLike, ""]:
    """Return `value`, possibly traced, as a scalar from 0 to 1."""
    fraction = as_number(name, value, None, dtype)
    if not is_traced(fraction) and np.asarray(fraction) > 1:
        raise ValueError(f"{name} is a fraction, so it must be from 0 to 1, not {value}.")
    return fraction


def as_tol(
    value: Any, rows: Rows, float32_default: Tolerance, float64_default: Tolerance
) -> Tolerance:
    """Return the user's `tol` with no fallback, or the default for the dtype of `rows`."""
    target, fallback, _ = float32_default if rows.dtype == np.float32 else float64_default
    default = (
        np.maximum(target, rows.product_eps / _ROUNDING_MARGIN),
        np.maximum(fallback, _ROUNDING_MARGIN * rows.product_eps),
    )
    return Tolerance(*(as_number("tol", value, limit, rows.dtype) for limit in default))


def apply_precision(rows: Rows, precision: Precision) -> Rows:
    """Return `rows` with the user's matmul `precision`, which affects only float32."""
    as_choice("precision", precision, get_args(Precision))
    if precision == rows.precision or rows.dtype != np.float32:
        return rows
    return dataclasses.replace(rows, precision=precision)


def as_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """Return `value`, which must be one of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, not {value!r}.")
    return value


def as_flag(name: str, value: Any) -> bool:
    """Return `value`, which must be a static boolean."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be a static True or False, not {value!r}.")
    return bool(value)


def as_key(key: Any) -> PRNGKeyArray:
    """Return `key`, a single typed or raw JAX random key, as a typed key."""
    if isinstance(key, Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            if key.ndim == 0:
                return cast(Array, key)
        elif key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jnp.asarray(key))
        if key.dtype == np.uint32 or jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            raise ValueError(
                f"key must be one JAX random key, not an array of shape {key.shape}. To "
                "run several keys, use jax.vmap."
            )
    description = f"an array of shape {key.shape}" if np.ndim(key) else repr(key)
    raise ValueError(
        f"key must be a JAX random key, not {description}. Create one from a seed, as in "
        "jax.random.key(0), and pass it as the first argument."
    )


def as_params[T](
    params: Any, params_type: type[T], dtype: np.dtype | None, **shapes: str
) -> T:
    """Return `params` as JAX arrays of `dtype`, checked against `shapes` such as "k d".

    With no `dtype`, they keep their own precision, and at least float32.
    """
    model = params_type.__module__.split(".")[1]
    if not isinstance(params, params_type):
        raise ValueError(
            f"params must be a {model}.Params, not {get_type_name(params)}: pass the "
            f".params of a {model} fit, or {model}.Params(...)."
        )
    fields = {name: _as_array(getattr(params, name), dtype) for name in shapes}
    if dtype is None:
        widest = jnp.result_type(jnp.float32, *fields.values())
        fields = {name: field.astype(widest) for name, field in fields.items()}
    sizes: dict[str, int] = {}
    for name, pattern in shapes.items():
        axes, shape = pattern.split(), fields[name].shape
        known = tuple(map(sizes.setdefault, axes, shape))
        if pattern != "..." and (len(axes) != len(shape) or known != shape):
            is_batch = len(shape) > len(axes)
            expected = ", ".join(str(sizes.get(axis, axis)) for axis in axes)
            raise ValueError(
                f"params.{name} must have shape ({', '.join(axes)}), not {shape}"
                + (f": the other fields imply ({expected})." if known != shape else ".")
                + (" For a batch of params, use jax.vmap." if is_batch else "")
            )
    return params_type(**fields)


def _as_array(value: Any, dtype: np.dtype | None) -> Array:
    """As `jnp.asarray`, which takes 20 µs even if it has nothing to convert."""
    is_converted = (
        isinstance(value, Array)
        and dtype is not None
        and value.dtype == dtype
        and not value.weak_type
    )
    return value if is_converted else jnp.asarray(value, dtype)


def get_type_name(value: Any) -> str:
    """Return the name of the type of `value`, with the model's name for any `Params`."""
    module, name = type(value).__module__, type(value).__name__
    if name.endswith("Params") and module.startswith("jaxunsup."):
        return f"{module.split('.')[1]}.{name}"
    return name
