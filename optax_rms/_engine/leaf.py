"""One step of a rule on one leaf, arranged so that XLA needs no temporary memory.

XLA's CPU compiler makes one pass over memory for each output. A value that two passes share is
either repeated in both or written to a temporary, and a temporary triples the time of a step.
Three tactics avoid that, and `tests/engine/test_compiled.py` watches over them.

1. Each buffer is encoded and read back before the next formula runs. No later pass then needs an
   old value, so every buffer can be overwritten in place.
2. Each buffer's last operation chooses between its new and its old codes. XLA freely repeats an
   operation with one full-size input in later passes, which would keep the old codes alive, but
   not one with two. Where the rule has no guard to choose by, the choice is a hidden True.
   Where it has, the old codes are multiplied by that True. Otherwise LLVM sees that they stay where
   they are and uses a masked store, which is slow on AVX2.
3. Each pass has its own copy of the hyperparameters, which XLA cannot tell to be equal. So each
   works out g + wd·w or g/√v for itself, in registers, and none is shared.

Values are hidden on the CPU alone. A GPU makes every output in one pass, and would only pay to
fetch them.
"""

from collections.abc import Callable
from functools import reduce, wraps
from operator import attrgetter
from typing import Generic, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_rms._base.numerics import narrow
from optax_rms._engine.rule import Buffer, H, Rule, S
from optax_rms._storage.codec import Codes, Dither

P = ParamSpec("P")
R = TypeVar("R")


class Passes(NamedTuple, Generic[H]):
    """Hyperparameters for each buffer and then for the update, and a True that XLA cannot see."""

    hyperparams: list[H]
    true: Array


def _hidden(value: R) -> R:
    return lax.platform_dependent(value, cpu=lax.optimization_barrier, default=lambda x: x)


def private_copies(value: R, count: int) -> list[R]:
    """Copies that XLA's CPU compiler cannot tell to be equal, so it shares no work between them."""
    return _hidden([value] * count)


def passes_for(rule: Rule[S, H], hyperparams: H) -> Passes[H]:
    """Copies of `hyperparams` for `update_leaf`. Leaves with the same ones can share these."""
    copies = private_copies(hyperparams, len(rule.buffers) + 1)
    return Passes(copies, _hidden(jnp.bool_(True)))


def compiled(static: int = 0) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes a function one dispatch, traced once for each kind of input.

    Its first `static` arguments are part of the program. Complex leaves meet real settings in it,
    whatever promotion the user has asked for.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def promoted(*args: P.args, **kwargs: P.kwargs) -> R:
            with jax.numpy_dtype_promotion("standard"):
                return function(*args, **kwargs)

        return jax.jit(promoted, static_argnums=range(static))

    return decorate


@compiled(static=1)
def update_leaf(
    rule: Rule[S, H],
    grad: Array,
    weight: Array | None,
    old: dict[str, Codes],
    dithers: dict[str, Dither],
    passes: Passes[H],
) -> tuple[Array, dict[str, Codes]]:
    """The update and the new codes of each buffer."""
    with jax.disable_jit():  # or XLA inlines each nested jnp call again for every leaf
        grad, weight, old, passes = _sharded_alike((grad, weight, old, passes), grad.shape)
        values = dict.fromkeys(vars(rule.values)["_fields"])
        s = rule.values(**values | ({"weight": weight} if "weight" in values else {}))
        for buffer in rule.buffers:
            if buffer.codec is not None:
                s = _with(s, buffer, buffer.codec.decode(old[buffer.name]))

        new: dict[str, Codes] = {}
        for buffer, h in zip(rule.buffers, passes.hyperparams, strict=False):
            g = rule.gradient(grad, s, h) if rule.gradient else grad
            for field, recurrence in zip(buffer.fields, buffer.recurrences, strict=True):
                s = s._replace(**{field: recurrence(g, s, h)})
            if buffer.codec is not None:
                exact, before = attrgetter(*buffer.fields)(s), old[buffer.name]
                codes = buffer.codec.encode(exact, dithers[buffer.name]).astype(before.dtype)
                is_good = passes.true
                if rule.is_guarded:
                    is_good, before = jnp.isfinite(g), Codes(before * passes.true)
                new[buffer.name] = Codes(jnp.where(is_good, codes, before))
                rounded = buffer.codec.decode(new[buffer.name])
                if buffer.codec.layout.wrapper:
                    rounded = jax.tree.map(_with_slope_of, exact, rounded)
                s = _with(s, buffer, rounded)

        h = passes.hyperparams[-1]
        g = rule.gradient(grad, s, h) if rule.gradient else grad
        update = rule.update(g, s, h)
        if rule.is_guarded:
            update += 0 * g  # a constant NaN would trip jax.debug_nans on good gradients
        return narrow(update, grad.dtype), new


def _sharded_alike(tree: R, shape: tuple[int, ...]) -> R:
    """Gives the arrays of `shape` the sharding of their product.

    On an explicit mesh, arithmetic may mix sharded and replicated arrays but `jnp.where` may not.
    A state that was restored from a file is often replicated.
    """
    arrays = [x for x in jax.tree.leaves(tree) if jnp.shape(x) == shape]
    if len({jax.typeof(x).sharding.spec for x in arrays}) == 1:
        return tree
    # Unlike `ones_like`, this keeps the sharding with no mesh in context.
    ones = reduce(jnp.logical_or, (x == 0 for x in arrays)) | True
    return jax.tree.map(lambda x: x * ones if jnp.shape(x) == shape else x, tree)


def _with(s: S, buffer: Buffer[S, H], value: object) -> S:
    values = value if len(buffer.fields) > 1 and isinstance(value, tuple) else (value,)
    return s._replace(**dict(zip(buffer.fields, values, strict=True)))


@jax.custom_jvp
def _with_slope_of(exact: Array, rounded: Array) -> Array:
    """`rounded`, differentiated as if it were `exact`: integer codes have no slope."""
    return rounded


_with_slope_of.defjvp(lambda primals, tangents: (_with_slope_of(*primals), tangents[0]))
