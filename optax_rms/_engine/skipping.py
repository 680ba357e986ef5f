"""Lets an eager update skip any leaves without compiling a program for each pattern of them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath

from optax_rms._base.trees import leaves_by_path, picked
from optax_rms._base.types import Tree
from optax_rms._engine import checks
from optax_rms._storage import codes_of


def update_skipping_none(
    update: Callable[[Tree, Tree], tuple[Tree, Tree]],
    grads: Tree,
    state: Tree,
    buffer: Tree,
    params: Tree = None,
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
      params: What `update` was given as those, if anything. They show a skipped leaf's dtype.
      weights: From `checks.weights_for`, if the rule reads them.
    """
    like = codes_of(buffer)
    given = jax.tree.leaves(grads)
    structure: Tree = jax.tree.structure(like)
    if not 0 < len(given) < structure.num_leaves or isinstance(given[0], jax.core.Tracer):
        return update(grads, weights)
    updates, after = update(
        filled(grads, like, params), None if weights is None else filled(weights, like, params)
    )
    grad_at = leaves_by_path(grads)
    is_given = [path in grad_at for path in leaves_by_path(like)]

    def is_buffer(node: Tree) -> bool:
        return type(node) is type(like) and jax.tree.structure(node) == structure

    def restored(new: Tree, old: Tree) -> Tree:
        if not is_buffer(new):
            return new
        pairs = zip(is_given, jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
        return jax.tree.unflatten(structure, [a if is_new else b for is_new, a, b in pairs])

    return picked(updates, grads), jax.tree.map(restored, after, state, is_leaf=is_buffer)


def filled(tree: Tree, like: Tree, params: Tree, stand_ins: Tree = None) -> Tree:
    """`tree` in the structure of `like`, with `stand_ins` or else zeros for the leaves it lacks.

    Each has the dtype that it would have had, since one that changed between steps would recompile.
    """
    structure: Tree = jax.tree.structure(like)
    if jax.tree.structure(tree) == structure:
        return tree
    checks.assert_same_leaves("The gradients", tree, like, may_skip=True)
    found, param_at, stand_in_at = map(leaves_by_path, (tree, params, stand_ins))
    dtypes = {path: jnp.result_type(leaf) for path, leaf in found.items()}
    follows_params = all(p in param_at and jnp.result_type(param_at[p]) == dtypes[p] for p in found)
    narrowest = min(dtypes.values(), key=lambda dtype: dtype.itemsize, default=jnp.dtype("f"))

    def leaf_at(path: KeyPath, old: Array) -> Array:
        if path in found:
            is_weak = getattr(found[path], "weak_type", True)
            return jnp.asarray(found[path], dtypes[path]) if is_weak else found[path]
        dtype = old.dtype if old.dtype.kind in "cf" else jnp.dtype(jnp.float32)
        if follows_params and path in param_at:
            dtype = jnp.result_type(param_at[path])
        elif dtype == jnp.float32 and narrowest.itemsize < 4 and stand_ins is None:
            dtype = narrowest
        return jnp.zeros_like(old, dtype) if stand_ins is None else stand_in_at[path].astype(dtype)

    return jax.tree.map_with_path(leaf_at, like)
