"""A traced loss, which equals another if the two compute the same thing from their data.

A compiled fit can then be used again, and never for a loss that has changed: arrays that the loss
reads are passed in afresh, and everything else that it read is part of the comparison.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core

from optax_rms._base.types import Tree
from optax_rms._minimize.loss.control import is_traced

# The settings in which JAX keeps a custom derivative, as a Python function. Such a function runs
# only when the loss is differentiated, so a change to it shows only in the derivative's program.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
_REVERSE_ONLY = "the forward derivative of a custom_vjp"  # JAX traces one, but cannot run it
_NO_DERIVATIVE = ValueError, TypeError, RuntimeError  # from a callback, a loop or Equinox


class Program:
    """`program(data, params)` gives the loss and its aux.

    Attributes:
      data: The shapes of the arrays that it reads.
      params: Those of the parameters.
      outputs: Those of the loss and its aux.
      precision: That of the matrix products when it was traced, for its custom derivatives.
    """

    def __init__(self, traced: Any, outputs: Tree, data: list[Array], params: Tree) -> None:
        self._traced = traced.replace(consts=[None] * len(data))  # a cache must not keep the data
        self._are_refs = [isinstance(array, jax.Ref) for array in traced.consts]
        self.data, self.params = jax.tree.map(_shape_of, (data, params))
        self.outputs, self.precision = outputs, chosen_precision()
        rules: list[str] = []
        key = [
            _key(self._traced, rules),
            *map(jax.tree.structure, (outputs, params)),
            self.precision,
        ]
        if rules:
            key.append(self._derivatives([is_traced(array) for array in data]))
        self._key, self._hash = key, hash(tuple(key))

    def __call__(self, data: list[Array], params: Tree) -> tuple[Array, Tree]:
        consts: list[Any] = [
            jax.new_ref(x) if is_ref else x for x, is_ref in zip(data, self._are_refs, strict=True)
        ]
        leaves = core.jaxpr_as_fun(self._traced.replace(consts=consts))(*jax.tree.leaves(params))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), leaves)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def _derivatives(self, may_change: list[bool]) -> Hashable:
        """A key for the programs of the gradient and of the Hessian's product with a vector.

        The gradient is also taken in any traced data, since the fit may be differentiated in those.
        """

        def gradient(params: Tree, data: list[Array]) -> Tree:
            def loss(params: Tree, changing: list[Array]) -> Array:
                arrays = [
                    old if new is None else new for new, old in zip(changing, data, strict=True)
                ]
                return self(arrays, params)[0]

            changing = [x if flag else None for x, flag in zip(data, may_change, strict=True)]
            return jax.grad(loss, (0, 1), allow_int=True)(params, changing)

        def curvature(params: Tree, data: list[Array]) -> Tree:
            return jax.jvp(lambda p: gradient(p, data), (params,), (params,))

        found = []
        with suppress(*_NO_DERIVATIVE):
            for derivative in (gradient, curvature):
                found.append(_key(jax.make_jaxpr(derivative)(self.params, self.data), []))
        return tuple(found) or object()


def trace(loss: Callable[[Tree], tuple[Array, Tree]], params: Tree) -> tuple[Program, list[Array]]:
    """The program of `loss`, and the values that the arrays which it reads have now."""
    traced, outputs = jax.make_jaxpr(loss, return_shape=True)(params)
    if any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in traced.effects):
        raise ValueError(
            "fun writes to a jax.Ref, but minimize evaluates it at many points that it does not "
            "keep. Return what you want from it, with has_aux=True."
        )
    data = [x[...] if isinstance(x, jax.Ref) else snapshot(x) for x in traced.consts]
    return Program(traced, outputs, data, params), data


def chosen_precision() -> str | None:
    return jax.config.values["jax_default_matmul_precision"]


def snapshot(array: Any) -> Any:
    """A copy of a NumPy array. JAX may read one in place later, when its owner has changed it."""
    is_on_host = hasattr(array, "__array__") and not isinstance(array, Array) and np.ndim(array)
    return np.array(array) if is_on_host else array


def can_run(function: Callable[..., Tree], *arguments: Tree) -> bool:
    """Whether JAX can take the derivatives that a function asks for."""
    rules: list[str] = []
    try:
        _key(jax.make_jaxpr(function)(*arguments), rules)
    except _NO_DERIVATIVE:
        return False
    return _REVERSE_ONLY not in rules


def _shape_of(array: Array) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(array)
    sharding = kind.sharding if any(kind.sharding.spec) else None
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def _key(value: Any, rules: list[str]) -> Hashable:
    """Something hashable that is equal for equal programs. It notes custom rules in `rules`."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _key(getattr(value, "consts", []), rules), _equations(value, rules)
    if isinstance(value, tuple | list):  # a linear solve keeps its programs in a named tuple
        return tuple(_key(item, rules) for item in value)
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, float) or hasattr(value, "__array__"):
        with suppress(TypeError):  # a PRNG key has no bytes
            array = np.asarray(value)
            return array.dtype, array.shape, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return object()  # it equals nothing, so the fit compiles afresh
    return id(type(value)), value


def _equations(program: Any, rules: list[str]) -> Hashable:
    numbers = {var: n for n, var in enumerate((*program.constvars, *program.invars))}

    def named(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, _key(var.val, rules)
        return var.aval, numbers.setdefault(var, len(numbers))

    def settings(eqn: Any) -> Hashable:
        inner = list(eqn.params.keys() & _RULES)
        if eqn.primitive is core.primitives.custom_lin_p:
            inner.append(_REVERSE_ONLY)
        key = tuple((name, _key(x, inner)) for name, x in eqn.params.items() if name not in _RULES)
        if inner and eqn.primitive is core.primitives.jit_p and _REVERSE_ONLY not in inner:
            # JAX traces a jitted function's derivative only once, so the function identifies it.
            return key, eqn.params["jaxpr"]
        rules.extend(inner)
        return key

    steps = tuple(
        (eqn.primitive, eqn.ctx, settings(eqn), *map(named, (*eqn.invars, *eqn.outvars)))
        for eqn in program.eqns
    )
    return steps, *map(named, (*program.invars, *program.outvars))
