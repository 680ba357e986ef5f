"""Makes a state forget what it has learned about some of the weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath

from optax_rms._base.numerics import widen
from optax_rms._base.trees import (
    PlainKeyPath,
    broadcasts,
    by_path,
    check_broadcasts,
    is_absent,
    leaves_by_path,
    plain_key_path,
    some,
)
from optax_rms._base.types import Tree
from optax_rms._engine.checks import describe
from optax_rms._engine.creation import placed_like
from optax_rms._optimizers.kronecker_rmsprop import state as kronecker_rms
from optax_rms._optimizers.kronecker_rprop import state as kronecker_rprop
from optax_rms._optimizers.matrix_rprop import state as matrix_state
from optax_rms._state import buffers
from optax_rms._state.walk import Stage, map_stages, nesting_fields, required_stages
from optax_rms._storage import WRAPPERS, codes_of

# The fields of our stages, and of optax's, that are not shaped like the parameters.
_MATRICES = ("step_matrix", "factors", "leaf_scales", "shared_scale")
_GLOBAL = ("count", "last_value", "shrink", "has_origins", *_MATRICES)
_SETTINGS = ("hyperparams", "hyperparams_states")
# What optax calls a count of steps, and a mean square whose bias that count corrects.
_COUNTS, _SQUARES = ("count", "t"), ("nu", "n", "exp_avg_sq")
# These rules know how to reset their own matrices.
_RESETS: dict[type, Any] = {
    matrix_state.MatrixState: matrix_state.reset,
    kronecker_rprop.KroneckerRpropState: kronecker_rprop.reset,
    kronecker_rms.KroneckerRmsState: kronecker_rms.reset,
}


def reset_state(state: Tree, like: Tree, where: Tree) -> Tree:
    """Gives a state the values of another wherever `where` is True, as for weights drawn anew.

    It reaches every part that is shaped like the parameters, in any storage and in optax's stages
    too. Schedules and injected settings stay as they are. It works under `jit`.

    Some kinds of state cannot be taken apart weight by weight. With `bias_correction`, and in
    optax's Adam and its relatives, one count says how old every mean square is, so a cleared one
    would step too far. It gets the mean of the rest of its leaf, or that of the rule's other leaves
    if its own has had no gradients. If no mean square is left, the count is reset too. In matrix
    and Kronecker Rprop, a weight takes the step size of `like` as nearly as the form of B allows.
    Kronecker RMSprop clears the momentum there, and restarts the factors of an array that is reset
    as a whole.

    Args:
      state: Any state that `read_state` takes.
      like: The state to take values from, which is usually `tx.init(params)`.
      where: A tree prefix of the parameters, of booleans or of boolean arrays that broadcast to
        them. None means False.

    Returns:
      A state with the layout of `state`.

    Examples:
      >>> import jax.numpy as jnp, optax_rms
      >>> tx, params = optax_rms.rprop(0.5), {"w": jnp.zeros(2)}
      >>> state = tx.init(params)
      >>> for _ in range(2):
      ...     _, state = tx.update({"w": jnp.ones(2)}, state)
      >>> state = optax_rms.reset_state(state, tx.init(params), {"w": jnp.array([True, False])})
      >>> print(optax_rms.step_sizes(state)["w"])
      [0.5 0.6]
    """
    masks = _Masks(where, required_stages(state))
    fresh_at = {plain_key_path(path): leaf for path, leaf in leaves_by_path(like).items()}

    def fresh(path: KeyPath, old: Array) -> Array:
        new = fresh_at.get(plain_key_path(path))
        if new is None or (np.shape(new), jnp.result_type(new)) != (
            np.shape(old),
            jnp.result_type(old),
        ):
            found = "nothing" if new is None else jax.typeof(new)
            raise ValueError(
                f"At {'/'.join(plain_key_path(path))}, state has {jax.typeof(old)} but like has "
                f"{found}. Build like as tx.init(params), with the same optimizer and parameters."
            )
        return new

    def reset_stage(stage: Stage) -> Tree:
        old = stage.node
        if not hasattr(old, "_fields"):
            return old
        own = [name for name in old._fields if name not in (*nesting_fields(stage), *_SETTINGS)]
        news = {
            name: jax.tree.map_with_path(
                lambda path, x, name=name: fresh((*stage.path, GetAttrKey(name), *path), x),
                getattr(old, name),
            )
            for name in own
        }
        fields = {
            name: _mixed(getattr(old, name), new, masks, stage)
            for name, new in news.items()
            if name not in _GLOBAL
        }
        after, new = stage._replace(node=old._replace(**fields)), old._replace(**news)
        count, square = ({*old._fields} & {*names} for names in (_COUNTS, _SQUARES))
        if count and square:
            return _keeping_their_age(stage, after, new, masks, *count, *square)
        if reset := _RESETS.get(type(old)):
            return reset(after.node, new, masks.of(buffers.shapes(stage)))
        return after.node

    return map_stages(reset_stage, state)


class _Masks:
    """`where`, for each parameter. Containers of any kind match if their keys do."""

    def __init__(self, where: Tree, stages: list[Stage]) -> None:
        self._given = {plain_key_path(path): mask for path, mask in by_path(where).items()}
        trees = [by_path(buffers.shapes(stage)) for stage in stages]
        self.shapes = {
            plain_key_path(path): np.shape(leaf)
            for tree in trees
            for path, leaf in tree.items()
            if not is_absent(leaf)
        }
        known = {plain_key_path(path) for tree in trees for path in tree}
        frozen = known - self.shapes.keys()
        nodes = {path[:n] for path in known for n in range(len(path) + 1)}
        for path, mask in self._given.items():
            if is_absent(mask):
                continue
            if np.dtype(getattr(mask, "dtype", type(mask))).kind != "b":
                raise TypeError(f"where has {mask!r} at {_label(path)}, but must hold booleans.")
            if path not in nodes and not any(path[:n] in frozen for n in range(len(path))):
                raise ValueError(
                    f"where has {_label(path)}, which matches no parameter. Remove or rename it."
                )

    def covers(self, key_path: PlainKeyPath) -> bool:
        return any(key_path[:n] in self._given for n in range(len(key_path) + 1))

    def given_for(self, path: KeyPath) -> Array | bool:
        key_path = plain_key_path(path)
        if not self.covers(key_path):
            raise ValueError(
                f"where has nothing for {_label(key_path)}, but has "
                f"{some(map(_label, self._given))}. Give it False for whatever is to stay."
            )
        starts = (key_path[:n] for n in range(len(key_path) + 1))
        mask = next(self._given[start] for start in starts if start in self._given)
        return False if is_absent(mask) else mask

    def at(self, path: KeyPath, leaf: Array) -> Array:
        mask = self.given_for(path)
        check_broadcasts("where", mask, path, np.shape(leaf))
        return placed_like(leaf, jnp.broadcast_to(mask, np.shape(leaf)))

    def of(self, tree: Tree) -> Tree:
        return jax.tree.map_with_path(self.at, tree)


def _label(key_path: PlainKeyPath) -> str:
    return "/".join(key_path) or "params"


def _mixed(old: Tree, new: Tree, masks: _Masks, stage: Stage) -> Tree:
    """A field, with the entries of `new` where they are wanted. A code depends on no other."""

    def leaf(path: KeyPath, old: Array, new: Array) -> Array:
        key_path = plain_key_path(path)
        # In another's stage, a bare array may be a count or a key, unless params is one too.
        is_bare_buffer = np.ndim(old) and masks.shapes.get(()) == np.shape(old)
        is_buffer = masks.covers(key_path) if key_path else is_bare_buffer
        if not stage.is_ours:
            if not (is_buffer and jnp.issubdtype(jnp.result_type(old), jnp.inexact)):
                return old
            if not broadcasts(shape := np.shape(masks.given_for(path)), np.shape(old)):
                raise ValueError(
                    f"where has shape {shape} at {_label(key_path)}, but {describe(stage.node)} "
                    f"keeps an array of shape {np.shape(old)} for it. If that is not the "
                    "parameter's shape, this optimizer cannot forget single weights. Pass True or "
                    "False for the whole leaf."
                )
        return jnp.where(masks.at(path, old), placed_like(old, new), old)

    codes = jax.tree.map_with_path(leaf, codes_of(old), codes_of(new))
    return old._make([codes, *old[1:]]) if type(old) in WRAPPERS else codes


def _keeping_their_age(
    before: Stage, after: Stage, like: Tree, masks: _Masks, count: str, square: str
) -> Tree:
    """A stage with bias correction, in which no mean square is younger than the count says."""
    olds, news = (
        buffers.read(stage)["mean_square"] if stage.is_ours else getattr(stage.node, square)
        for stage in (before, after)
    )
    if not jax.tree.leaves(olds):
        return after.node
    (new_count,), fill = jax.tree.leaves(getattr(like, count)), _typical_where_cleared
    for _ in range(np.ndim(new_count)):  # the runs of a vmap each have their own typical values
        fill = jax.vmap(fill)

    def mask_for(path: KeyPath, old: Array) -> Array:
        """`where` may leave out the weights that only another library's rule trains."""
        return (
            masks.at(path, old) if masks.covers(plain_key_path(path)) else jnp.zeros_like(old, bool)
        )

    squares, is_empty = fill(olds, news, jax.tree.map_with_path(mask_for, olds))
    counts = jax.tree.map(
        lambda old: jnp.where(is_empty, new_count, old), getattr(before.node, count)
    )
    if not after.is_ours:
        return after.node._replace(**{square: squares, count: counts})
    value_at = {plain_key_path(path): value for path, value in leaves_by_path(squares).items()}
    return buffers.write(after.node, lambda slot: value_at[slot.key_path])._replace(count=counts)


def _typical_where_cleared(olds: Tree, news: Tree, masks: Tree) -> tuple[Tree, Array]:
    """The mean squares with a typical value in each cleared one, and whether none was left."""
    means = jnp.stack([widen(new).real.sum() / max(new.size, 1) for new in jax.tree.leaves(news)])
    is_empty, overall = ~means.any(), means.sum() / jnp.maximum((means > 0).sum(), 1)

    def filled(old: Array, new: Array, mask: Array) -> Array:
        # A weight that has had no gradient for long says nothing about those that are to come.
        is_telling = (~mask | mask.all()) & (old.real > jnp.finfo("f").eps * overall)
        own = jnp.where(is_telling, widen(old), 0).sum() / jnp.maximum(is_telling.sum(), 1)
        typical = jnp.where(is_telling.any(), own, overall).astype(new.dtype)
        return jnp.where(mask & (new == 0) & ~is_empty, typical, new)

    return jax.tree.map(filled, olds, news, masks), is_empty
