"""Comparisons of derivatives with central differences, in few compiled programs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from jaxunsup import Status
from tests.helpers import f32, f64

FLOAT64_TOL = 1e-12


class Derivatives(NamedTuple):
    fields: dict
    status: Any
    gradients: tuple
    tangents: dict | None = None
    hessian_product: tuple | None = None


@dataclasses.dataclass(frozen=True)
class Program:
    """A function `fit(x, weight, tol, *args)`, compiled once for each shape and dtype.

    With an `outer_mode`, the float64 program differentiates the gradients again in that
    mode. It also returns the first derivatives, so they need no program of their own.
    """

    fit: Callable
    outer_mode: Literal["forward", "reverse"] | None = None

    def compute_fields(self, args, x, weight):
        """Return the differentiable results by name, and the status."""
        args = jax.tree.map(lambda leaf: jnp.asarray(leaf, x.dtype), args)
        fit = self.fit(x, weight, FLOAT64_TOL if x.dtype == np.float64 else None, *args)
        return {**fit.params._asdict(), "loss": fit.loss}, fit.status

    @functools.partial(jax.jit, static_argnums=0)
    def compute_tangents(self, args, point, direction):
        compute_fields = functools.partial(self.compute_fields, args)
        return jax.jvp(compute_fields, point, direction, has_aux=True)[1]

    @functools.partial(jax.jit, static_argnums=0)
    def differentiate(self, args, point, cotangent, direction):
        def compute_gradients(*point):
            compute_fields = functools.partial(self.compute_fields, args)
            fields, vjp, status = jax.vjp(compute_fields, *point, has_aux=True)
            return (fields, vjp(cotangent)), status

        def project_gradients(*point):
            (fields, gradients), status = compute_gradients(*point)
            result = Derivatives(fields, status, gradients)
            return sum(map(jnp.vdot, gradients, direction)), result

        # The Hessian is symmetric, so both modes give the same product.
        match self.outer_mode if point[0].dtype == np.float64 else None:
            case "forward":
                (fields, gradients), (tangents, product), status = jax.jvp(
                    compute_gradients, point, direction, has_aux=True
                )
                return Derivatives(fields, status, gradients, tangents, product)
            case "reverse":
                product, result = jax.grad(project_gradients, (0, 1), has_aux=True)(*point)
                return result._replace(hessian_product=product)
        return project_gradients(*point)[1]


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The inputs of a `Program`, and a direction in which to perturb `x` and the weights.

    Problems share compiled code if they have the same program and padded shape.
    """

    program: Program
    x: np.ndarray
    args: tuple = ()
    status: Status = Status.CONVERGED
    step_size: float = 1e-5
    padding_count: int = 3

    @property
    def point(self):
        """`x` and the weights, exact in float32 and padded with NaN rows of weight 0."""
        weight = np.random.default_rng(1).uniform(0.5, 2, len(self.x))
        x = np.pad(self.x, ((0, self.padding_count), (0, 0)), constant_values=np.nan)
        return f64(f32(x)), f64(f32(np.pad(weight, (0, self.padding_count))))

    @property
    def direction(self):
        rng, (x, weight) = np.random.default_rng(2), self.point
        dx = rng.normal(size=x.shape) * self.x.std(0)
        return dx * (weight[:, None] > 0), rng.normal(size=len(x)) * (weight > 0)

    @functools.cached_property
    def cotangent(self):
        """A random array for each field."""
        rng = np.random.default_rng(3)
        shapes = jax.eval_shape(self.program.compute_fields, self.args, *self.point)[0]
        return {name: rng.normal(size=field.shape) for name, field in shapes.items()}

    @functools.cached_property
    def central_differences(self):
        """The numerical derivatives of the fields and gradients along `direction`."""
        upper, lower = (
            self.differentiate(self.cotangent, offset=offset)
            for offset in (self.step_size, -self.step_size)
        )
        return jax.tree.map(
            lambda a, b: (f64(a) - f64(b)) / (2 * self.step_size),
            (upper.fields, upper.gradients),
            (lower.fields, lower.gradients),
        )

    def differentiate(self, cotangent, dtype=np.float64, offset=0):
        """Return the `Derivatives` at `point + offset * direction`."""
        point = tuple(map(lambda a, b: a + offset * b, self.point, self.direction))
        inputs = jax.tree.map(dtype, (point, cotangent, self.direction))
        return self.program.differentiate(self.args, *inputs)


def assert_close_in_norm(actual, expected, rtol, name=""):
    """The absolute tolerance allows for rounding error where `expected` is zero."""
    error = np.linalg.norm(f64(actual) - f64(expected))
    assert error <= rtol * np.linalg.norm(expected) + 1e-9, (name, actual, expected)


def assert_gradients_match(problem, expected_tangents, dtype, rtol):
    """Check the gradient of each field's component along its expected tangent."""
    zeros = {name: 0 * tangent for name, tangent in expected_tangents.items()}
    for name, tangent in expected_tangents.items():
        norm = np.linalg.norm(tangent)
        result = problem.differentiate(zeros | {name: tangent / max(norm, 1e-300)}, dtype)
        gradients = [f64(gradient) for gradient in result.gradients]
        assert result.status == problem.status
        assert all((gradient[len(problem.x) :] == 0).all() for gradient in gradients)
        actual = sum(map(np.vdot, gradients, problem.direction))
        assert_close_in_norm(actual, norm, rtol, name)


def with_derivatives(function, *, seed, forward=True):
    """Return a function of a point that returns `function`'s value, JVP and VJP there.

    The tangent and the cotangent are drawn from `seed` and `seed + 1`. The JVP is `None`
    unless `forward` is set.
    """

    def evaluate(*point):
        if not forward:
            value, vjp = jax.vjp(function, *point)
            return value, None, vjp(_draw_like(value, seed + 1))
        value, jvp = jax.linearize(function, *point)
        vjp = jax.linear_transpose(jvp, *point)
        return value, jvp(*_draw_like(point, seed)), vjp(_draw_like(value, seed + 1))

    return evaluate


def check_derivatives(function, point, *, eps, atol, rtol, forward=True):
    """As `jax.test_util.check_grads` of order 1, but in one program instead of four."""
    seed = 100  # The `rng` fixture's seed would give a tangent parallel to the data.
    evaluate = jax.jit(with_derivatives(function, forward=forward, seed=seed))
    tangent = _draw_like(point, seed)
    upper, lower = (
        evaluate(*jax.tree.map(lambda a, b, h=h: f64(a) + h * b, point, tangent))[0]
        for h in (eps, -eps)
    )
    expected = jax.tree.map(lambda a, b: (f64(a) - f64(b)) / (2 * eps), upper, lower)
    value, jvp, vjp = jax.device_get(evaluate(*jax.tree.map(f64, point)))
    chex.assert_tree_all_finite(expected)
    if forward:
        chex.assert_trees_all_close(jvp, expected, atol=atol, rtol=rtol)
    assert_allclose(
        _compute_inner_product(vjp, tangent),
        _compute_inner_product(expected, _draw_like(value, seed + 1)),
        atol=atol,
        rtol=rtol,
    )


def _draw_like(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: rng.normal(size=np.shape(leaf)), tree)


def _compute_inner_product(a, b):
    return sum(map(np.vdot, jax.tree.leaves(a), jax.tree.leaves(b)))
