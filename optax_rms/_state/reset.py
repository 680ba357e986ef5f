"""Makes a state forget what it has learned about some of the weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath

from optax_rms._base.trees import (
    PlainKeyPath,
    all_of,
    by_path,
    check_broadcasts,
    is_absent,
    leaves_by_path,
    plain_key_path,
    some,
)
from optax_rms._base.types import Tree
from optax_rms._engine.creation import placed_like
from optax_rms._optimizers.matrix_rprop import state as matrix_state
from optax_rms._optimizers.rmsprop.state import ScaleByRmsWithCountState
from optax_rms._state import buffers
from optax_rms._state.walk import Stage, map_stages, nesting_fields, required_stages
from optax_rms._storage import WRAPPERS, codes_of

# The fields of our stages, and of optax's, that are not shaped like the parameters.
_GLOBAL = ("count", "last_value", "shrink", "has_origins", "step_matrix", "step_factors")
_SETTINGS = ("hyperparams", "hyperparams_states")


def reset_state(state: Tree, like: Tree, where: Tree) -> Tree:
    """Gives a state the values of another wherever `where` is True, as for weights drawn anew.

    It reaches every part that is shaped like the parameters, in any storage and in optax's stages
    too. Schedules and injected settings stay as they are. It works under `jit`.

    Two kinds of state cannot be taken apart weight by weight. With `bias_correction`, one count
    says how old every mean square is, so a cleared one would step too far. It gets the mean of the
    rest of its leaf, unless all of the rule's weights are reset and the count with them. In matrix
    and Kronecker Rprop, a weight takes the step size of `like` as nearly as the form of B allows.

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
            name: _mixed(getattr(old, name), new, masks, stage.is_ours)
            for name, new in news.items()
            if name not in _GLOBAL
        }
        after, new = stage._replace(node=old._replace(**fields)), old._replace(**news)
        if isinstance(old, ScaleByRmsWithCountState):
            return _keeping_their_age(stage, after, new, masks.of(buffers.shapes(stage)))
        if buffers.has_matrix(stage):
            return matrix_state.reset(after.node, new, masks.of(buffers.shapes(stage)))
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

    def at(self, path: KeyPath, leaf: Array) -> Array:
        key_path = plain_key_path(path)
        if not self.covers(key_path):
            raise ValueError(
                f"where has nothing for {_label(key_path)}, but has "
                f"{some(map(_label, self._given))}. Give it False for whatever is to stay."
            )
        starts = (key_path[:n] for n in range(len(key_path) + 1))
        mask = next(self._given[start] for start in starts if start in self._given)
        mask = False if is_absent(mask) else mask
        check_broadcasts("where", mask, path, np.shape(leaf))
        return placed_like(leaf, jnp.broadcast_to(mask, np.shape(leaf)))

    def of(self, tree: Tree) -> Tree:
        return jax.tree.map_with_path(self.at, tree)


def _label(key_path: PlainKeyPath) -> str:
    return "/".join(key_path) or "params"


def _mixed(old: Tree, new: Tree, masks: _Masks, is_ours: bool) -> Tree:
    """A field, with the entries of `new` where they are wanted. A code depends on no other."""

    def leaf(path: KeyPath, old: Array, new: Array) -> Array:
        key_path = plain_key_path(path)
        # In another's stage, a bare array may be a count or a key, unless params is one too.
        is_bare_buffer = np.ndim(old) and masks.shapes.get(()) == np.shape(old)
        is_buffer = masks.covers(key_path) if key_path else is_bare_buffer
        if is_ours or (is_buffer and jnp.issubdtype(jnp.result_type(old), jnp.inexact)):
            return jnp.where(masks.at(path, old), placed_like(old, new), old)
        return old

    codes = jax.tree.map_with_path(leaf, codes_of(old), codes_of(new))
    return old._make([codes, *old[1:]]) if type(old) in WRAPPERS else codes


def _keeping_their_age(before: Stage, after: Stage, like: Tree, masks: Tree) -> Tree:
    """A stage with bias correction, in which no mean square is younger than the count says."""
    is_all = all_of(masks)

    def typical(old: Array, new: Array, mask: Array) -> Array:
        mean = old.mean(where=~mask | mask.all())
        return jnp.where(mask & (new == 0) & ~is_all, mean, new)

    squares = (buffers.read(stage)["mean_square"] for stage in (before, after))
    value_at = leaves_by_path(jax.tree.map(typical, *squares, masks))
    value_at = {plain_key_path(path): value for path, value in value_at.items()}
    node = buffers.write(after.node, lambda slot: value_at[slot.key_path])
    return node._replace(count=optax.tree.where(is_all, like.count, node.count))
