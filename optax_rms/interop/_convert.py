"""Moves a state between optax's layouts and storages and ours."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from optax_rms import _buffers, _checks, _rprop
from optax_rms._numerics import abs_sq, largest_finite, largest_square, widen
from optax_rms._rmsprop import ScaleByRmsWithCountState, ScaleByVarianceState, VelocityState
from optax_rms._rprop import RpropState
from optax_rms._step_storage import Step, Steps, Steps16
from optax_rms._storage import Full

_OURS_FOR = {optax.ScaleByRStdDevState: ScaleByVarianceState, optax.ScaleByRpropState: RpropState}
_SHARED = (optax.ScaleByRmsState, ScaleByRmsWithCountState, optax.TraceState)
_STAGES: tuple[Any, ...] = (*_OURS_FOR, *_OURS_FOR.values(), *_SHARED, VelocityState)


def convert_state(state: Any, like: Any) -> Any:
    """Puts a state into the layout, storage, dtypes and sharding of another.

    `state` may be from `optax.rmsprop` or `optax.rprop`, or one of ours in any storage, alone or
    inside chains and wrappers. The two must agree in centering, momentum, bias correction and
    whether the rate is a schedule. Two things are not determined by optax's state:

    - The variance is taken as v − m², but no less than the rounding error in v. Below that the
      difference is noise, and too small a variance would make the steps explode.
    - `optax.rprop` emits each move one step late. The move that it still owes is dropped, and its
      sign becomes the stored sign. For iRprop+, the last step is assumed not to raise the loss.

    Args:
      state: The state to continue from. It is copied.
      like: `tx.init(params)`, for the optimizer that is to continue.

    Returns:
      A state for `tx`.

    Examples:
      >>> import optax, optax_rms
      >>> old, new = optax.rprop(0.1), optax_rms.rprop(0.1)
      >>> _, state = old.update(1.0, old.init(0.0))
      >>> state = optax_rms.interop.convert_state(state, like=new.init(0.0))
      >>> print(f"{new.update(1.0, state)[0]:.2f}")
      -0.12
    """
    sources, targets = (
        jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, _STAGES))
        for tree in (state, like)
    )
    roles = [_role(*source) for source in sources]
    if [_OURS_FOR.get(role, role) for role in roles] != [_role(*target) for target in targets]:
        raise ValueError(
            f"state is {_checks.describe(state)}, but like is {_checks.describe(like)}. Build like "
            "from an optax_rms optimizer with the same rule, wrappers, centered, momentum, "
            "lr_in_momentum and bias_correction, and with a schedule only if the old one had one."
        )
    nodes = [_convert(old, new) for (_, old), (_, new) in zip(sources, targets, strict=True)]
    converted = jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(nodes))
    return jax.tree.map_with_path(_placed, converted, like)


def variance_from_moments(mean_square: Any, mean: Any) -> Array:
    """v − m², but no less than v's own rounding error."""
    rounding = float(jnp.finfo(jnp.result_type(mean_square)).eps) / 2
    v = _finite(widen(mean_square).real)
    return jnp.maximum(v - abs_sq(widen(mean)), rounding * v)


def _finite(value: Array) -> Array:
    """Saturates a mean square that overflowed, which would freeze its weight for good."""
    return jnp.where(jnp.isinf(value), largest_square(value.dtype), value)


def _keys(path: Any) -> tuple[str, ...]:
    """A path without the kinds of its containers, or the `.value` of Flax's boxes."""
    return tuple(keystr((key,), simple=True) for key in path if keystr((key,)) != ".value")


def _role(path: Any, node: Any) -> Any:
    """What must be the same in two parts of a state for one to become the other."""
    return type(node) if isinstance(node, _STAGES) else _keys(path)[-1:]


def _convert(old: Any, new: Any) -> Any:
    """Something with the leaves that `new` should have, in order."""
    if not isinstance(new, _STAGES):
        return old
    found, expected = _shapes(old), _shapes(new)
    if found != expected:
        raise ValueError(
            f"state has the leaves {[leaf for leaf in found if leaf not in expected]} where like "
            f"has {[leaf for leaf in expected if leaf not in found]}. Build like from the "
            "parameters that were being trained."
        )
    if isinstance(old, optax.ScaleByRStdDevState):
        old = ScaleByVarianceState(old.mu, jax.tree.map(variance_from_moments, old.nu, old.mu))
    if isinstance(new, RpropState):
        return _convert_rprop(old, new)
    return [_convert_field(old, name, template) for name, template in new._asdict().items()]


def _shapes(stage: Any) -> list[tuple[str, tuple[int, ...]]]:
    held = stage.nu if hasattr(stage, "nu") else stage[0]
    leaves = jax.tree.leaves_with_path(_buffers.as_held(held)[0])
    return [("/".join(_keys(path)), np.shape(leaf)) for path, leaf in leaves]


def _dtypes(target: Any) -> list[Any]:
    """The dtype of the values in each leaf of a buffer."""
    is_compact = type(target) in _buffers.COMPACT
    return [jnp.float32 if is_compact else leaf.dtype for leaf in jax.tree.leaves(target[0])]


def _convert_field(old: Any, name: str, template: Any) -> Any:
    source, target = _buffers.as_held(getattr(old, name)), _buffers.as_held(template)
    if name == "count" or (type(source) is type(target) and not isinstance(source, Full)):
        return source
    values = [v.astype(d) for v, d in zip(_buffers.load(source), _dtypes(target), strict=True)]
    if name == "nu":
        values = list(map(_finite, values))
    means = _buffers.load(_buffers.as_held(old.mu)) if name == "variance" else [0.0] * len(values)

    def fill(cell: Any, value: Array, mean: Array) -> Any:
        # The rule's peak bounds the mean square, even where the variance is stored.
        return cell.store(value, lambda _: largest_finite(value + jnp.square(jnp.float32(mean))))

    return _buffers.create(type(target), name, values, fill, means)


def _convert_rprop(old: Any, new: RpropState) -> RpropState:
    if isinstance(old, RpropState):
        steps, new = _rprop.unpack(old), new._replace(last_value=old.last_value)
    else:
        sizes, moves = (_buffers.load(Full(tree)) for tree in old)
        steps = [Step(s, m < 0, ~(jnp.abs(m) > 0)) for s, m in zip(sizes, moves, strict=True)]
    target = _buffers.as_held(new.signed_steps, Steps)

    def fill(cell: Any, size: Array, step: Step) -> Any:
        info = jnp.finfo(size.dtype)
        bounds = target.bounds if isinstance(target, Steps16) else [info.tiny, info.max]
        return cell.store(step._replace(size=size), *jnp.asarray(bounds))

    sizes = [step.size.astype(d) for step, d in zip(steps, _dtypes(target), strict=True)]
    return new._replace(signed_steps=_buffers.create(type(target), "steps", sizes, fill, steps))


def _placed(path: Any, leaf: Any, template: Any) -> Any:
    """A copy of `leaf` with the dtype and sharding of `template`."""
    if np.shape(leaf) != np.shape(template):
        raise ValueError(
            f"state{keystr(path)} has shape {np.shape(leaf)}, but in like it has "
            f"{np.shape(template)}. Build like from the parameters that were being trained."
        )
    copy = jnp.array(leaf, jnp.result_type(template))
    return (
        jax.device_put(copy, template.sharding) if getattr(template, "committed", False) else copy
    )
