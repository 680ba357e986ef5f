"""What a state holds besides our rules' buffers: counts, settings, and other stages' state."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import jax
import optax
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath, SequenceKey, keystr

from optax_rms._base.trees import PlainKeyPath, plain_key_path
from optax_rms._base.types import Tree
from optax_rms._optimizers.compensation.api import CompensationState
from optax_rms._optimizers.kronecker_rmsprop.state import KroneckerRmsState
from optax_rms._optimizers.matrix_rprop.state import MatrixState
from optax_rms._optimizers.smorms3.api import Smorms3State
from optax_rms._state import buffers
from optax_rms._state.walk import Stage, nesting_fields, stages
from optax_rms._storage import codec_of

_INJECTED = (optax.InjectStatefulHyperparamsState, optax.schedules.InjectHyperparamsState)
_RATE = optax.constant_schedule(0.0)
# The stages whose count a schedule reads. optax does not export the last two classes.
_SCHEDULES = (
    optax.ScaleByScheduleState,
    type(jax.eval_shape(optax.schedules.WrappedSchedule(_RATE).init)),
    type(jax.eval_shape(optax.add_decayed_weights(_RATE).init, ())),
)
# These may be left behind, since another storage or variant has no use for them.
_OPTIONAL = ("dither", "last_value", "step_matrix", "last_gradients")
# These have an entry under each leaf's name.
_BY_NAME = ("factors", "leaf_scales")
_NOT_BUFFERS = (*_BY_NAME, "shared_scale", "count", *_OPTIONAL)


class Extra(NamedTuple):
    """One such leaf.

    Attributes:
      meaning: What two extras share if one can take the other's place.
      key_path: Its key path in its field: a parameter's, or the name of a setting.
      path: Its path in the whole state.
      scope: The parameters that it concerns, or none if that cannot be told.
      accumulators: How many `optax.MultiSteps` it is outside of. If none, a count is of updates.
    """

    meaning: Hashable
    stage: Stage
    field: str
    key_path: PlainKeyPath
    path: KeyPath
    value: Array
    scope: frozenset[PlainKeyPath] = frozenset()
    accumulators: int = 0

    @property
    def is_schedule(self) -> bool:
        return isinstance(self.stage.node, _SCHEDULES)

    @property
    def is_step_counter(self) -> bool:
        """Whether it counts the steps of the run, and not those of one average."""
        return self.field == "count" and isinstance(self.stage.node, _SCHEDULES + _INJECTED)

    @property
    def is_setting(self) -> bool:
        return self.field == "hyperparams" and isinstance(self.stage.node, _INJECTED)

    @property
    def is_scheduled(self) -> bool:
        """Whether it is a setting that a schedule overwrites at every step."""
        return self.key_path[0] in getattr(self.stage.node, "hyperparams_states", ())

    @property
    def is_optional(self) -> bool:
        has_step_sizes = self.field == "factors" and buffers.is_rprop(self.stage)
        return self.field in _OPTIONAL or self.key_path == ("dither",) or has_step_sizes

    def concerns(self, scope: frozenset[PlainKeyPath]) -> bool:
        return not self.scope or not scope or not self.scope.isdisjoint(scope)

    def __str__(self) -> str:
        return f"{self.field} of {type(self.stage.node).__name__} at state{keystr(self.path)}"


def extras(state: Tree) -> list[Extra]:
    """Every leaf of `state` that is not in a buffer of our rules."""
    everything = stages(state)
    leaves = {stage.path: list(_leaves(stage)) for stage in everything}
    # What is within each wrapper, under its path, and within the whole state, under None.
    key_paths: dict[KeyPath | None, set[PlainKeyPath]] = defaultdict(set)
    rules: dict[KeyPath, set[Hashable]] = defaultdict(set)
    for stage in everything:
        own = _parameters(stage, leaves[stage.path])
        key_paths[None] |= own
        for wrapper in stage.wrappers:
            key_paths[wrapper.path] |= own
            rules[wrapper.path] |= _rule(stage, leaves[stage.path])
    scopes = {path: frozenset(found) for path, found in key_paths.items()}

    def scope_of(stage: Stage) -> frozenset[PlainKeyPath]:
        masks = [
            outer.path for outer in stage.wrappers if isinstance(outer.node, optax.MaskedState)
        ]
        return scopes[masks[-1] if masks else None]

    accumulating = [stage for stage in everything if isinstance(stage.node, optax.MultiStepsState)]
    found = []
    for stage in everything:
        around = {outer.path for outer in (*stage.wrappers, stage)}
        for extra in leaves[stage.path]:
            extra = extra._replace(scope=scope_of(stage))
            outside = [
                s for s in accumulating if s.path not in around and extra.concerns(scope_of(s))
            ]
            # One rule's ε is not another's, and micro-batches are not updates.
            more = (
                frozenset(rules[stage.path])
                if extra.is_setting
                else len(outside) * extra.is_step_counter
            )
            found.append(extra._replace(meaning=(extra.meaning, more), accumulators=len(outside)))
    return found


def _leaves(stage: Stage) -> Iterator[Extra]:
    node, nesting = stage.node, nesting_fields(stage)
    if not hasattr(node, "_fields"):
        key_path = plain_key_path(stage.path)
        yield Extra(key_path, stage, key_path[-1] if key_path else "leaf", (), stage.path, node)
        return
    for field, value in node._asdict().items():
        owner: object = _INJECTED if isinstance(node, _INJECTED) else type(node)
        at = (*stage.path, GetAttrKey(field))
        if stage.is_ours and codec_of(value).layout.dither:
            owner, at = (field, type(value)), (*at, GetAttrKey("dither"))
            field, value = "dither", value.dither
        elif field in nesting or (stage.is_ours and field not in _NOT_BUFFERS):
            continue
        elif isinstance(node, MatrixState):  # it fits only the same parameters, in the same order
            owner = tuple(_key_paths(buffers.shapes(stage)))
        elif field == "last_value" and stage.is_ours:  # which every variant of Rprop has
            owner = None
        for path, leaf in jax.tree.leaves_with_path(value):
            key_path, blocks = plain_key_path(path), None
            if stage.is_ours and field in _BY_NAME:  # they fit only factors of the same shapes
                if not key_path:  # it only stands in for an empty dict
                    continue
                blocks = buffers.factor_shapes(stage, key_path[0])
            yield Extra(
                (owner, field, key_path, blocks), stage, field, key_path, (*at, *path), leaf
            )


def _key_paths(tree: Tree) -> Iterable[PlainKeyPath]:
    return (plain_key_path(path) for path, _ in jax.tree.leaves_with_path(tree))


def _parameters(stage: Stage, leaves: list[Extra]) -> set[PlainKeyPath]:
    if stage.is_ours:
        return set(_key_paths(buffers.shapes(stage))) - {()}
    return {leaf.key_path for leaf in leaves if not (leaf.is_setting or leaf.is_optional)} - {()}


def _rule(stage: Stage, leaves: list[Extra]) -> set[Hashable]:
    """The rule that a stage is part of, if it shows one."""
    if buffers.is_rprop(stage):
        return {"Rprop"}
    if stage.is_ours:
        is_own = isinstance(stage.node, Smorms3State | KroneckerRmsState)
        return {type(stage.node).__name__ if is_own else "RMSprop"}
    return {type(stage.node) for leaf in leaves if not (leaf.is_step_counter or leaf.is_setting)}


def may_scale(stage: Stage) -> list[type]:
    """The classes of the later stages that may rescale its updates. No state says if they do."""
    kinds = (type(later.node) for later in stages(list(stage.later)))
    return [kind for kind in kinds if kind not in (CompensationState, optax.ZeroNansState)]


def own_part(stage: Stage) -> KeyPath:
    """The path to the largest part of the state in which nothing may rescale a stage's updates."""
    links = [index for index, key in enumerate(stage.path) if isinstance(key, SequenceKey)]
    pairs = zip(links, stage.later, strict=False)
    ends = [index + 1 for index, later in pairs if may_scale(stage._replace(later=(later,)))]
    return stage.path[: max(ends, default=0)]


RATE_IN_LATER_STAGE = (
    "But a later stage may apply the rate, and the momentum is then in other units. So if the "
    "rule's learning_rate is None, also multiply the momentum by minus the rate, with write_state."
)
