"""Lets an eager update skip any leaves without compiling a program for each pattern of them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.types import Tree
from optax_rms._engine import checks
from optax_rms._storage import codes_of


def update_skipping_none(
    update: Callable[[Tree, Tree], tuple[Tree, Tree]],
    grads: Tree,
    state: Tree,
    buffer: Tree,
    weights: Tree = None,
) -> tuple[Tree, Tree]:
    """Calls `update(grads, weights)`, which gives the updates and the next state.

    Outside `jit`, each gradient of None goes in as zeros, which change no norm and no other leaf.
    Its update is then dropped, and its part of the state is put back.

    Args:
      update: The compiled update of `state`.
      grads: The gradients.
      state: The state before the update.
      buffer: Any one of its buffers, which shows the parameters.
      weights: From `checks.weights_for`, if the rule reads them.
    """
    like = codes_of(buffer)
    given = jax.tree.leaves(grads)
    structure: Tree = jax.tree.structure(like)
    if not 0 < len(given) < structure.num_leaves or isinstance(given[0], jax.core.Tracer):
        return update(grads, weights)
    checks.assert_same_leaves("The gradients", grads, like, may_skip=True)
    templates = dict(jax.tree.leaves_with_path(like))

    def filled(tree: Tree) -> Tree:
        found = dict(jax.tree.leaves_with_path(tree))
        dtype = min(map(jnp.result_type, found.values()), key=lambda dtype: dtype.itemsize)

        def zeros(old: Array) -> Array:
            is_wide = old.dtype.kind == "c" or old.dtype.itemsize > 4 or dtype.itemsize > 4
            return jnp.zeros_like(
                old, (old.dtype if old.dtype.kind in "cf" else "f4") if is_wide else dtype
            )

        def strong(leaf: Array) -> Array:  # or each pattern of weak types would be a program too
            is_weak = getattr(leaf, "weak_type", True)
            return jnp.asarray(leaf, jnp.result_type(leaf)) if is_weak else leaf

        leaves = [
            strong(found[path]) if path in found else zeros(old) for path, old in templates.items()
        ]
        return jax.tree.unflatten(structure, leaves)

    updates, after = update(filled(grads), None if weights is None else filled(weights))
    grad_at = dict(jax.tree.leaves_with_path(grads))
    is_given = [path in grad_at for path in templates]

    def is_buffer(node: Tree) -> bool:
        return type(node) is type(like) and jax.tree.structure(node) == structure

    def restored(new: Tree, old: Tree) -> Tree:
        if not is_buffer(new):
            return new
        pairs = zip(is_given, jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
        return jax.tree.unflatten(structure, [a if is_new else b for is_new, a, b in pairs])

    update_at = dict(zip(templates, jax.tree.leaves(updates), strict=True))
    return (
        jax.tree.unflatten(jax.tree.structure(grads), [update_at[path] for path in grad_at]),
        jax.tree.map(restored, after, state, is_leaf=is_buffer),
    )
