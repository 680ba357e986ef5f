"""A traced loss as a function of one vector, with all that has been compiled for it."""

from collections.abc import Callable
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.vectors import common_dtype, unflatten
from optax_rms._engine.leaf import compiled
from optax_rms._minimize.loss.program import Program, can_run


class Loss:
    """`loss(data, weights)`. Its derivatives are each compiled once, when they are first needed.

    Attributes:
      compiled: Jits a function whose first argument is this loss. The loss is bound in, because
        JAX's caches would keep it alive as a static argument, with all that was compiled for it.
      eps: The relative precision of the weights and the loss.
      evaluate: From the data and the weights to the value and then the gradient, in one vector.
      hessian_times: From the data, the weights and a vector to the Hessian's product with it.
      steps_at_once: How many steps a plain call takes before it returns to Python. It is set from
        the pace of the latest ones.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.dtype = program, common_dtype(program.params)
        leaves = jax.tree.leaves((program.outputs[0], program.params))
        self.eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in leaves)
        self.compiled: Callable[..., Any] = cache(lambda f: compiled()(partial(f, self)))
        self.evaluate, self.hessian_times = map(self.compiled, (_evaluate, _hessian_times))
        self.steps_at_once = 4
        size = sum(leaf.size for leaf in leaves[1:])
        self._example = program.data, jax.ShapeDtypeStruct((size,), self.dtype)
        try:
            jax.eval_shape(self.evaluate, *self._example)
        except (ValueError, NotImplementedError) as error:
            raise ValueError(
                "minimize needs jax.grad of fun, which fails with the error above. Give a "
                "while_loop a fixed length with lax.scan or lax.fori_loop, give diffrax its "
                "default adjoint, or give the part that fails a jax.custom_vjp."
            ) from error

    def __call__(self, data: list[Array], weights: Array) -> Array:
        return self.program(data, unflatten(weights, self.program.params))[0].astype(self.dtype)

    @cached_property
    def has_hessian(self) -> bool:
        """Whether JAX can differentiate the gradient in forward mode."""
        return can_run(self.hessian_times, *self._example, self._example[1])

    @cached_property
    def second_derivative(self) -> Callable[[list[Array], Array, Array], Array] | None:
        """The second derivative along a vector in forward mode alone, if JAX can take it."""
        function = self.compiled(_second_derivative)
        return function if can_run(function, *self._example, self._example[1]) else None


@lru_cache(maxsize=32)
def loss_of(program: Program) -> Loss:
    """The same object for equal programs, so that a later call compiles nothing."""
    return Loss(program)


def _evaluate(loss: Loss, data: list[Array], weights: Array) -> Array:
    value, gradient = jax.value_and_grad(loss, 1)(data, weights)
    return jnp.concatenate([value[None], gradient])


def _hessian_times(loss: Loss, data: list[Array], weights: Array, vector: Array) -> Array:
    return jax.jvp(jax.grad(partial(loss, data)), (weights,), (vector,))[1]


def _second_derivative(loss: Loss, data: list[Array], weights: Array, vector: Array) -> Array:
    def slope(weights: Array) -> Array:
        return jax.jvp(partial(loss, data), (weights,), (vector,))[1]

    return jax.jvp(slope, (weights,), (vector,))[1][None]
