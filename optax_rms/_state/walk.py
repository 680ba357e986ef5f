"""The one walk over a state, through any chains, partitions and wrappers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import optax
from jax.tree_util import GetAttrKey, KeyPath, SequenceKey

from optax_rms._base.types import Tree
from optax_rms._engine.checks import describe
from optax_rms._engine.schedule import RateState
from optax_rms._optimizers.kronecker_rmsprop.state import KroneckerRmsState
from optax_rms._optimizers.kronecker_rprop.state import KroneckerRpropState
from optax_rms._optimizers.matrix_rprop.state import MatrixState
from optax_rms._optimizers.rmsprop.state import (
    ScaleByRmsWithCountState,
    ScaleByVarianceState,
    VelocityState,
)
from optax_rms._optimizers.rprop.state import State as RpropState
from optax_rms._optimizers.smorms3.api import Smorms3State
from optax_rms._storage import WRAPPERS

_SCALING = (optax.ScaleByRmsState, ScaleByRmsWithCountState, ScaleByVarianceState)
_WITH_MATRICES = (MatrixState, KroneckerRpropState, KroneckerRmsState)
_OURS = (*_SCALING, VelocityState, Smorms3State, RpropState, *_WITH_MATRICES)
# optax does not export the class in which it splits a complex number.
_KEEPS_PARAMS: Tree = optax.GradientTransformation(lambda params: params, optax.identity().update)
_SPLIT: Tree = optax.contrib.split_real_and_imaginary(_KEEPS_PARAMS).init(1j)
_INSIDE_BUFFERS: tuple[type, ...] = (optax.MaskedNode, type(_SPLIT.inner_state), *WRAPPERS)


class Stage(NamedTuple):
    """One transformation's state, and where it is in the whole.

    Attributes:
      node: Its NamedTuple, or else an array that is in no such tuple, like a `TrainState`'s step.
      path: The path from the root of the whole state to `node`.
      is_ours: Whether it holds buffers of one of our rules.
      wrappers: The stages that enclose it, such as that of `optax.MultiSteps`, outermost first.
      later: What follows it in each chain that it is part of.
    """

    node: Tree
    path: KeyPath
    is_ours: bool = False
    wrappers: tuple["Stage", ...] = ()
    later: tuple[Sequence[Tree], ...] = ()


def map_stages(visit: Callable[[Stage], Tree], state: Tree) -> Tree:
    """`state` with the node of each stage replaced by `visit(stage)`, a wrapper's first."""

    def within(tree: Tree, outer: Stage) -> Tree:
        return jax.tree.map_with_path(
            lambda path, node: at(outer._replace(node=node, path=outer.path + path)),
            tree,
            is_leaf=lambda node: _is_chain(node) or hasattr(node, "_fields"),
        )

    def at(stage: Stage) -> Tree:
        node, path = stage.node, stage.path
        if _is_chain(node):
            is_rmsprop = _is_rmsprop(node)
            return type(node)(
                within(
                    link,
                    stage._replace(
                        path=(*path, SequenceKey(index)),
                        is_ours=is_rmsprop and isinstance(link, optax.TraceState),
                        later=(*stage.later, () if is_rmsprop else node[index + 1 :]),
                    ),
                )
                for index, link in enumerate(node)
            )
        stage = stage._replace(is_ours=stage.is_ours or isinstance(node, _OURS))
        node = visit(stage)
        inner = stage._replace(wrappers=(*stage.wrappers, stage))
        nested = {
            field: within(getattr(node, field), inner._replace(path=(*path, GetAttrKey(field))))
            for field in nesting_fields(stage)
        }
        return node._replace(**nested) if nested else node

    return within(state, Stage(None, ()))


def stages(state: Tree) -> list[Stage]:
    """Every stage of `state`, in order."""
    found: list[Stage] = []

    def note(stage: Stage) -> Tree:
        found.append(stage)
        return stage.node

    map_stages(note, state)
    return found


def our_stages(state: Tree) -> list[Stage]:
    """The stages that hold our rules' buffers."""
    return [stage for stage in stages(state) if stage.is_ours]


def required_stages(state: Tree) -> list[Stage]:
    """The same, but there must be one."""
    if not (found := our_stages(state)):
        raise ValueError(
            f"state is {describe(state)}, which holds no state of an optax_rms rule. For one from "
            "optax or from an older release, call optax_rms.interop.convert_state first."
        )
    return found


def nesting_fields(stage: Stage) -> list[str]:
    """The fields of a wrapper that hold other stages, and not arrays of its own."""
    fields = () if stage.is_ours else getattr(stage.node, "_fields", ())
    return [
        field
        for field in fields
        if any(map(_is_state, jax.tree.leaves(getattr(stage.node, field), is_leaf=_is_state)))
    ]


def _is_chain(node: Tree) -> bool:
    return type(node) in (tuple, list)


def _is_rmsprop(chain: Sequence[Tree]) -> bool:
    """Whether a chain is RMSprop's scaling, rate and momentum. Any other trace is not ours."""
    return (
        len(chain) == 3
        and isinstance(chain[0], _SCALING)
        and isinstance(chain[1], RateState)
        and isinstance(chain[2], optax.TraceState | VelocityState)
    )


def _is_state(node: Tree) -> bool:
    """Whether `node` is a state of optax's or of ours. Parameters may be NamedTuples too."""
    is_known = type(node).__module__.partition(".")[0] in ("optax", "optax_rms")
    return is_known and hasattr(node, "_fields") and not isinstance(node, _INSIDE_BUFFERS)
