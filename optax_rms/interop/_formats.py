"""Opens a state of any format version. Each older version has a module with `older` and `newer`."""

from collections.abc import Callable

import jax

from optax_rms._base.types import Tree
from optax_rms._optimizers.kronecker_rprop.state import KroneckerRpropState
from optax_rms._optimizers.rprop import state as rprop_state
from optax_rms._storage.floats import Grid8
from optax_rms.interop import _format1, _format2

_CHANGED = Grid8 | rprop_state.State | KroneckerRpropState
_RETIRED = _format1.RpropState | _format1.Log8 | _format2.KroneckerState


def saved_layout(like: Tree, version: int) -> Tree:
    """The template into which Flax, Orbax or Equinox restores a state of some format version.

    Pass what they restore to `convert_state`.

    Args:
      like: `tx.init(params)`, for the optimizer and the parameters as they were when the state was
        saved. It may be inside any tree, such as a Flax `TrainState`, and its leaves may be mere
        shapes.
      version: 1 for a state saved by release 0.1, 2 for releases 0.2 to 0.4, or 3 for later ones.

    Returns:
      A state with that version's layout and the sharding of `like`. Its values mean nothing.

    Examples:
      >>> import optax_rms
      >>> template = optax_rms.interop.saved_layout(optax_rms.rprop(0.1).init(0.0), version=1)
      >>> template._fields
      ('signed_steps', 'shrink', 'last_value')
    """
    if version not in (1, 2, 3):
        raise ValueError(
            f"version must be 1 (release 0.1), 2 (0.2 to 0.4) or 3 (later ones), got {version!r}."
        )
    if version < 3:
        like = _each(_format2.older, like, _CHANGED)
    return _each(_format1.older, like, _CHANGED) if version < 2 else like


def upgraded(state: Tree) -> Tree:
    """`state` with whatever is only in an older format decoded into today's, in full storage."""
    return _each(lambda node: _format2.newer(_format1.newer(node)), state, _RETIRED)


def _each(change: Callable[[Tree], Tree], state: Tree, kinds: Tree) -> Tree:
    return jax.tree.map(change, state, is_leaf=lambda node: isinstance(node, kinds))
