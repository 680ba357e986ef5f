"""Runs a rule on whole trees."""

from collections.abc import Callable, Mapping

import jax
from jax.tree_util import KeyPath

from optax_rms._base.numerics import narrow
from optax_rms._base.trees import leaves_by_path
from optax_rms._base.types import Tree
from optax_rms._engine import checks, leaf
from optax_rms._engine.rule import H, Rule, S
from optax_rms._storage.codec import as_dither, next_phase, unwrap, wrap


def run(
    rule: Rule[S, H],
    grads: Tree,
    buffers: Mapping[str, Tree],
    hyperparams_for: Callable[..., H],
    own_options: Callable[[KeyPath, tuple[int, ...]], tuple[object, ...]] = lambda *_: (),
    weights: Tree = None,
    prepare: Callable[[Tree], Tree] | None = None,
) -> tuple[Tree, dict[str, Tree]]:
    """The updates, and what the state should hold next for each of the rule's buffers.

    Args:
      rule: The rule.
      grads: The gradients. A leaf whose gradient is None is left alone.
      buffers: What the state holds now, by name.
      hyperparams_for: Makes a leaf's hyperparameters from its working dtype and its own options.
      own_options: The options that may differ between leaves, from a leaf's path and shape. Leaves
        whose options are the very same objects share their hyperparameters and that arithmetic.
      weights: From `checks.weights_for`, if the rule reads them.
      prepare: What is done to the whole tree of gradients first. It may widen them.
    """
    layouts = {buffer.name: buffer.codec.layout for buffer in rule.buffers if buffer.codec}
    like = checks.assert_buffers(layouts, buffers)
    checks.assert_gradients(grads, like, weights)
    codes, phases = {}, {}
    for name, layout in layouts.items():
        tree, phases[name] = unwrap(layout, buffers[name])
        codes[name] = jax.tree.leaves(tree)
    dithers = {name: as_dither(phase) for name, phase in phases.items()}
    prepared = prepare(grads) if prepare else grads
    grad_at, prepared_at, weight_at = map(leaves_by_path, (grads, prepared, weights))

    # Each entry keeps its options alive, so that no other object can take one of their ids.
    shared: dict[tuple[int, ...], tuple[object, leaf.Passes[H]]] = {}
    update_at = {}
    for index, (path, param) in enumerate(jax.tree.leaves_with_path(like)):
        if path in grad_at:
            options = param.dtype, *own_options(path, param.shape)
            key = tuple(map(id, options))
            if key not in shared:
                shared[key] = options, leaf.passes_for(rule, hyperparams_for(*options))
            old = {name: codes[name][index] for name in codes}
            update, new = leaf.update_leaf(
                rule, prepared_at[path], weight_at.get(path), old, dithers, shared[key][1]
            )
            update_at[path] = narrow(update, grad_at[path].dtype) if prepare else update
            for name in codes:
                codes[name][index] = new[name]

    structure = jax.tree.structure(like)
    after = {
        name: wrap(
            layouts[name],
            jax.tree.unflatten(structure, codes[name]),
            None if phase is None else next_phase(phase),
        )
        for name, phase in phases.items()
    }
    # By path, because the gradients' containers may order their leaves otherwise than the state's.
    return jax.tree.map_with_path(lambda path, _: update_at[path], grads), after
