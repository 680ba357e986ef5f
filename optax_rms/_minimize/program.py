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

# A custom derivative's rule. It runs only when it is differentiated, so it shows in no program.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
_REVERSE_ONLY = "the forward derivative of a custom_vjp"  # JAX traces one, but cannot run it


class Program:
    """`program(data, params)` gives the loss and its aux."""

    def __init__(self, traced: Any, outputs: Tree, data: list[Array], params: Tree) -> None:
        self._traced = traced.replace(consts=[None] * len(data))  # a cache must not keep the data
        self._outputs = jax.tree.structure(outputs)
        rules: list[str] = []
        key = [_key(self._traced, rules), self._outputs]
        self._shapes = jax.tree.map(_shape_of, (data, params))
        if rules:
            key += [_key(derivative, []) for derivative in self._derivatives()]
        self._key, self._hash = key, hash(tuple(key))

    def __call__(self, data: list[Array], params: Tree) -> tuple[Array, Tree]:
        leaves = core.jaxpr_as_fun(self._traced.replace(consts=data))(*jax.tree.leaves(params))
        return jax.tree.unflatten(self._outputs, leaves)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def has_hessian(self) -> bool:
        """Whether JAX can differentiate the gradient in forward mode."""
        _, *curvature = self._derivatives()
        rules: list[str] = []
        _key(curvature, rules)
        return bool(curvature) and _REVERSE_ONLY not in rules

    def _derivatives(self) -> list[Any]:
        """The traced gradient, and then its own derivative if JAX can take that."""
        gradient = jax.grad(lambda params, data: self(data, params)[0])

        def curvature(params: Tree, data: list[Array]) -> Tree:
            return jax.jvp(lambda p: gradient(p, data), (params,), (params,))

        data, params = self._shapes
        found = [jax.make_jaxpr(gradient)(params, data)]
        with suppress(ValueError, TypeError, NotImplementedError):  # as from a callback
            found.append(jax.make_jaxpr(curvature)(params, data))
        return found


def trace(loss: Callable[[Tree], tuple[Array, Tree]], params: Tree) -> tuple[Program, list[Array]]:
    """The program of `loss`, and the arrays that it reads."""
    traced, outputs = jax.make_jaxpr(loss, return_shape=True)(params)
    return Program(traced, outputs, list(traced.consts), params), list(traced.consts)


def _shape_of(array: Array) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(array)
    sharding = kind.sharding if any(kind.sharding.spec) else None
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def _key(value: Any, rules: list[str]) -> Hashable:
    """Something hashable that is equal for equal programs. It notes custom rules in `rules`."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _key(getattr(value, "consts", []), rules), _equations(value, rules)
    if type(value) in (tuple, list):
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
            return key, eqn.params["jaxpr"]  # JAX keeps one derivative for each jitted function
        rules.extend(inner)
        return key

    steps = tuple(
        (eqn.primitive, eqn.ctx, settings(eqn), *map(named, (*eqn.invars, *eqn.outvars)))
        for eqn in program.eqns
    )
    return steps, *map(named, (*program.invars, *program.outvars))
