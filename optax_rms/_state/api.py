"""A plain view of any state: named trees of floats, whatever the storage and the wrappers."""

from collections import defaultdict
from functools import reduce

import jax
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, keystr

from optax_rms._base.arguments import FINITE, LIMIT, NON_NEGATIVE, Range, concrete_or_none
from optax_rms._base.trees import (
    PlainKeyPath,
    by_path,
    flax_nnx_classes,
    is_absent,
    missing_and_extra,
    plain_key_path,
    some,
)
from optax_rms._base.types import Tree
from optax_rms._engine.checks import describe
from optax_rms._optimizers.rmsprop.state import ScaleByRmsWithCountState
from optax_rms._state import buffers
from optax_rms._state.walk import our_stages, required_stages

_ALLOWED = {
    "mean_square": LIMIT,
    "variance": LIMIT,
    "mean": FINITE,
    "momentum": FINITE,
    "memory": NON_NEGATIVE,
    "step_size": NON_NEGATIVE,
    "sign": Range("−1, 0 or 1", lambda x: np.isin(x, (-1, 0, 1))),
}


def _merge(name: str, path: KeyPath, first: Tree, second: Tree) -> Tree:
    """One tree from two parts of a partition, which may mask whole branches."""
    if is_absent(first) or is_absent(second):
        return second if is_absent(first) else first
    if jax.tree_util.all_leaves([first]):
        raise ValueError(
            f"state holds two of {name} for params{keystr(path)}. "
            "Pass the part that you mean, such as state[0]."
        )
    return jax.tree.map_with_path(
        lambda key, a, b: _merge(name, path + key, a, b),
        first,
        second,
        is_leaf=lambda node: node is not first,
    )


def _merged(name: str, parts: list[Tree]) -> Tree:
    return reduce(lambda first, second: _merge(name, (), first, second), parts)


def _unboxed(tree: Tree) -> Tree:
    """`tree` without the variables in which an `nnx.Optimizer` keeps each array."""

    def is_box(node: Tree) -> bool:
        return "OptState" in flax_nnx_classes(node)

    return jax.tree.map(lambda x: jax.tree.leaves(x)[0] if is_box(x) else x, tree, is_leaf=is_box)


def read_state(state: Tree) -> dict[str, Tree]:
    """Reads an optimizer's buffers as plain floats.

    | Name | Rule | Meaning |
    |---|---|---|
    | `mean_square` | RMSprop, SMORMS3 | v, before any bias correction |
    | `mean` | centered RMSprop, SMORMS3 | m, the average gradient |
    | `variance` | centered RMSprop | v − m², which it keeps in place of v |
    | `momentum` | RMSprop, Kronecker RMSprop | b, which has the sign of the gradients |
    | `step_size` | every Rprop | Δ, or the length of the parameter's row of B |
    | `sign` | Rprop | the stored sign of the gradient: −1, 0 or 1 |
    | `memory` | SMORMS3 | n |

    The momentum holds the rate (w −= b) unless `lr_in_momentum` is False (w −= lr·b), as it is in
    `torch_rmsprop` and `sb3_rmsprop`. Kronecker RMSprop's holds no rate, and sums the gradients
    after their products with the factors. The PyTorch presets keep a complex parameter as a pair
    of real arrays, and it reads as that pair. The function works under `jit`.

    Args:
      state: The state of one of our rules, or any that encloses it, such as a chain's. It may have
        leading axes from `vmap` or `scan`.

    Returns:
      A tree shaped like the parameters for each name that the rules have. The parts of an
      `optax.partition` are merged, with `optax.MaskedNode` wherever no rule has that name.

    Examples:
      >>> import optax_rms
      >>> tx = optax_rms.rmsprop(0.1, decay=0.75, storage="16bit")
      >>> _, state = tx.update({"w": 2.0}, tx.init({"w": 0.0}))
      >>> print(optax_rms.read_state(state)["mean_square"]["w"])
      1.0
    """
    parts = defaultdict(list)
    for stage in required_stages(state):
        for name, tree in buffers.read(stage).items():
            parts[name].append(tree)
    return {name: _unboxed(_merged(name, trees)) for name, trees in parts.items()}


def write_state(state: Tree, **trees: Tree) -> Tree:
    """Replaces buffers in an optimizer's state. It is the inverse of `read_state`.

    The result has the layout, storage and sharding of `state`. Compact storage rounds to its
    nearest code. Under `jit` values cannot be checked, and a negative square or size becomes 0.
    With bias correction, clearing a mean square is an error, and so is writing one at a count of 0.
    Kronecker Rprop takes the nearest step sizes that are a product of one size for each axis.

    Args:
      state: Any state that `read_state` takes.
      **trees: The new values, under the names that `read_state` gives. Where a tree has None or
        `optax.MaskedNode`, the state stays as it is.

    Returns:
      The new state.

    Examples:
      >>> import optax_rms
      >>> tx = optax_rms.rprop(0.1)
      >>> state = optax_rms.write_state(tx.init({"w": 0.0}), step_size={"w": 0.25})
      >>> print(tx.update({"w": 3.0}, state)[0]["w"])
      -0.25
    """
    present = jax.eval_shape(read_state, state)
    values = {}
    for name, tree in trees.items():
        if name not in present:
            raise ValueError(f"state has no {name!r} to write. It has {', '.join(present)}.")
        values[name] = _checked(name, tree, present[name])
    _check_bias_correction(state, values.get("mean_square", {}))
    return buffers.write(state, lambda slot: values.get(slot.name, {}).get(slot.key_path))


def _check_bias_correction(state: Tree, squares: dict[PlainKeyPath, Array]) -> None:
    """Bias correction has one count, which takes every mean square to be that many steps old."""
    for stage in our_stages(state):
        if not isinstance(stage.node, ScaleByRmsWithCountState):
            continue
        count = concrete_or_none(jax.tree.leaves(stage.node)[0])
        for path, old in jax.tree.leaves_with_path(buffers.read(stage)["mean_square"]):
            label, new = (
                "/".join(plain_key_path(path)) or "params",
                squares.get(plain_key_path(path)),
            )
            if count is None or new is None or not all(map(_can_be_read, (old, new))):
                continue
            if not count.any() and np.any(new):
                raise ValueError(
                    "state has bias_correction and a count of 0, so its next step would forget "
                    f"the mean_square of {label}. Set the count of the run first, with "
                    "optax.tree.set(state, count=...)."
                )
            if np.any((np.asarray(new) == 0) & (np.asarray(old) != 0)):
                raise ValueError(
                    f"state has bias_correction with a count of {count}, so a mean_square of 0 in "
                    f"{label} would go uncorrected and step too far. Write a typical value, such "
                    "as the mean of that leaf's mean_square."
                )


def _can_be_read(leaf: Array) -> bool:
    return not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "is_fully_addressable", True)


def _checked(name: str, tree: Tree, like: Tree) -> dict[PlainKeyPath, Array]:
    """The leaves of `tree` by their key paths, if they fit `like`."""
    given, wanted = ({plain_key_path(p): x for p, x in by_path(t).items()} for t in (tree, like))
    missing, extra = missing_and_extra(given, wanted)
    if missing or extra:
        raise ValueError(
            f"{name} must have the structure that read_state gives, with None for a leaf that is "
            f"to stay as it is. "
            f"Missing: {some(map('/'.join, missing))}. Extra: {some(map('/'.join, extra))}."
        )
    found = {p: x for p, x in given.items() if not (is_absent(x) or is_absent(wanted.get(p)))}
    for key_path, leaf in found.items():
        label, allowed = f"{name} of {'/'.join(key_path) or 'params'}", _ALLOWED[name]
        if np.shape(leaf) != wanted[key_path].shape:
            raise ValueError(
                f"The {label} has shape {np.shape(leaf)}, but must have "
                f"{wanted[key_path].shape}. To change a parameter's shape, write into the state "
                "of a new init."
            )
        if np.iscomplexobj(leaf) and wanted[key_path].dtype.kind != "c":
            raise TypeError(f"The {label} is complex, but must be real.")
        if _can_be_read(leaf):
            numbers = np.asarray(leaf).real
            if (bad := numbers[~allowed.holds(numbers)]).size:
                raise ValueError(f"The {label} must be {allowed.text}, but holds {bad[0]}.")
    return found


def step_sizes(state: Tree) -> Tree:
    """Reads Rprop's step sizes Δ from an optimizer's state.

    For `matrix_rprop` and `kronecker_rprop` each is the furthest that one step can move that
    parameter.

    Args:
      state: Rprop's state or any that encloses it, such as a chain's. It may have leading axes
        from `vmap` or `scan`.

    Returns:
      `read_state(state)["step_size"]`: a tree of floats, shaped like the parameters, with
      `optax.MaskedNode` wherever Rprop is not in charge.

    Examples:
      >>> import optax, optax_rms
      >>> tx = optax.chain(optax.clip(1.0), optax_rms.rprop(0.25))
      >>> print(optax_rms.step_sizes(tx.init({"w": 0.0}))["w"])
      0.25
    """
    stages = [stage.node for stage in our_stages(state) if buffers.is_rprop(stage)]
    if not stages:
        raise ValueError(
            f"state is {describe(state)}, which holds no state of optax_rms.rprop. For one from "
            "optax or from an older release, call optax_rms.interop.convert_state first."
        )
    return read_state(stages)["step_size"]
