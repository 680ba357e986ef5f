"""One step of a rule on whole trees."""

from collections.abc import Callable, Mapping
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath

from optax_rms._engine import checks, leaf
from optax_rms._engine.rule import H, Rule, S
from optax_rms._numerics import narrow
from optax_rms._storage.codec import as_dither, hold, next_phase, unhold
from optax_rms._types import Tree


def all_of(flags: Tree) -> Array:
    """Whether every element of a tree is true."""
    return reduce(jnp.logical_and, map(jnp.all, jax.tree.leaves(flags)), jnp.bool_(True))


def run(
    rule: Rule[S, H],
    grads: Tree,
    held: Mapping[str, Tree],
    settings_for: Callable[[KeyPath, jax.ShapeDtypeStruct], H],
    weights: Tree = None,
    prepare: Callable[[Tree], Tree] | None = None,
) -> tuple[Tree, dict[str, Tree]]:
    """The updates, and what the state should hold next for each of the rule's buffers.

    Args:
      rule: The rule.
      grads: The gradients. A leaf whose gradient is None is left alone.
      held: What the state holds now, by name.
      settings_for: The settings of a leaf, from its path, shape and working dtype. Leaves that get
        the very same object share its arithmetic, so cache it.
      weights: From `checks.weights_for`, if the rule reads them.
      prepare: What is done to the whole tree of gradients first. It may widen them.
    """
    layouts = {buffer.name: buffer.codec.layout for buffer in rule.buffers if buffer.codec}
    like = checks.assert_buffers(layouts, held)
    checks.assert_gradients(grads, like, weights)
    codes, phases = {}, {}
    for name, layout in layouts.items():
        tree, phases[name] = unhold(layout, held[name])
        codes[name] = jax.tree.leaves(tree)
    dithers = {name: as_dither(phase) for name, phase in phases.items()}
    grad_at, prepared_at, weight_at = (
        dict(jax.tree.leaves_with_path(tree))
        for tree in (grads, prepare(grads) if prepare else grads, weights)
    )

    updates: list[Array] = []
    passes: dict[int, tuple[H, leaf.Passes[H]]] = {}
    for index, (path, shape) in enumerate(jax.tree.leaves_with_path(like)):
        if path in grad_at:
            h = settings_for(path, shape)
            if id(h) not in passes:
                passes[id(h)] = h, leaf.passes_for(rule, h)
            old = {name: codes[name][index] for name in codes}
            update, new = leaf.step(
                rule, prepared_at[path], weight_at.get(path), old, dithers, passes[id(h)][1]
            )
            updates.append(narrow(update, grad_at[path].dtype) if prepare else update)
            for name in codes:
                codes[name][index] = new[name]

    structure = jax.tree.structure(like)
    after = {
        name: hold(
            layouts[name],
            jax.tree.unflatten(structure, codes[name]),
            None if phase is None else next_phase(phase),
        )
        for name, phase in phases.items()
    }
    return jax.tree.unflatten(jax.tree.structure(grads), updates), after
