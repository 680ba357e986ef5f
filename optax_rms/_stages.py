"""The stateless optax stages that other frameworks build into their optimizers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_rms import _checks
from optax_rms._numerics import narrow, widen
from optax_rms._settings import NON_NEGATIVE, Range, Rate, Scalar, check_number, is_off

Transformation = optax.GradientTransformationExtraArgs


def clipping(allowed: Range, **limits: Scalar | None) -> list[optax.GradientTransformation]:
    """A stage for each of Keras's clipping options that is set, in the order given."""

    def by_leaf_norm(limit: Scalar) -> optax.GradientTransformation:
        clip: Any = optax.clip_by_global_norm(limit)
        return optax.stateless_with_tree_map(lambda g, _: clip.update(g, optax.EmptyState())[0])

    make: dict[str, Any] = {
        "clipvalue": optax.clip,
        "clipnorm": by_leaf_norm,
        "global_clipnorm": optax.clip_by_global_norm,
    }
    stages = []
    for name, limit in limits.items():
        if limit is not None:
            check_number(name, limit, allowed)
            if not is_off(limit):
                stages.append(make[name](jnp.where(limit > 0, limit, jnp.inf)))
    return stages


def real_pairs(tree: Any) -> Any:
    """`tree` with each complex leaf as two real ones, as optax splits them."""

    def concrete(leaf: Any) -> Any:  # optax cannot split a mere shape
        is_shape = isinstance(leaf, jax.ShapeDtypeStruct) and leaf.dtype.kind == "c"
        return jnp.zeros_like(leaf) if is_shape else leaf

    keep = optax.GradientTransformation(lambda pairs: pairs, optax.identity().update)
    split: Any = optax.contrib.split_real_and_imaginary(keep).init(jax.tree.map(concrete, tree))
    return split.inner_state


def on_real_pairs(rule: Transformation) -> Transformation:
    """`rule` with each complex leaf as two real ones, and no wrapper around its state."""
    split: Any = optax.contrib.split_real_and_imaginary(rule)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        updates, wrapped = split.update(updates, optax.contrib.SplitRealAndImaginaryState(state))
        return updates, wrapped.inner_state

    return Transformation(lambda params: rule.init(real_pairs(params)), update)


def surround(
    rule: Transformation,
    before: Sequence[optax.GradientTransformation] = (),
    *,
    weight_decay: Scalar | None = None,
    decoupled_at: Rate | None = None,
    mask: Any = None,
) -> Transformation:
    """Chains `before`, `rule` and weight decay, in float32 or wider, with the rule's state alone.

    Weight decay joins the gradient, or if `decoupled_at` gives the rule's rate, the update.
    """
    if weight_decay is not None:
        check_number("weight_decay", weight_decay, NON_NEGATIVE)
    decay = None if is_off(weight_decay) else weight_decay
    if not before and decay is None:
        return rule

    def run(stage: optax.GradientTransformation, updates: Any, params: Any) -> Any:
        return stage.update(updates, stage.init(updates), params)[0]

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        if decay is not None and params is None:
            raise _checks.missing_params(f"weight_decay={decay}")
        # Checked now, since the stages could broadcast or cast a bad gradient into a good one.
        weights = _checks.params_for(updates, updates if decay is None else params)
        with jax.numpy_dtype_promotion("standard"):  # injected scalars meet leaves of any dtype
            wide, weights = jax.tree.map(widen, (updates, weights))
            for stage in before:
                wide = run(stage, wide, None)
            if decay is not None and decoupled_at is None:
                wide = run(optax.add_decayed_weights(decay, mask), wide, weights)
            wide, new_state = rule.update(wide, state, **extra_args)
            if decay is not None and decoupled_at is not None:
                # The rule's count serves: with a second one, optax.tree.get would raise.
                count = optax.tree.get(state, "count")
                rate = decoupled_at(count) if callable(decoupled_at) else decoupled_at
                wide = run(optax.add_decayed_weights(-rate * decay, mask), wide, weights)
        return jax.tree.map(lambda u, g: narrow(u, jnp.result_type(g)), wide, updates), new_state

    return Transformation(rule.init, update)
