"""Control flow that runs in Python on NumPy's arrays, and in XLA on traced ones.

The rounds of a fit and its check are written once, with these and `vectors.namespace`. A plain call
runs them on the host. It then compiles little but the loss, and Ctrl-C can end it at any
evaluation. Under `jit` or `vmap` the same code becomes one program.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_rms._base.types import Tree

C = TypeVar("C")


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def on_host(tree: C) -> C:
    """`tree` in NumPy's arrays, unless it is traced."""
    return tree if is_traced(tree) else jax.tree.map(np.asarray, tree)


def while_loop(goes_on: Callable[[C], Any], step: Callable[[C], C], carry: C) -> C:
    if is_traced(carry):
        return lax.while_loop(goes_on, step, carry)
    while goes_on(carry):
        carry = step(carry)
    return carry


def when(flag: Array, change: Callable[[C], C], value: C) -> C:
    """`change(value)` if `flag` holds, and otherwise `value`.

    Under `vmap`, a plain `cond` would always run `change`. This runs it only if the flag holds for
    some fit of the batch, and then keeps the result for just those fits.
    """
    if not is_traced(flag):
        return change(value) if flag else value
    return lax.cond(_for_any(flag), lambda: select(flag, change(value), value), lambda: value)


@jax.custom_batching.custom_vmap
def _for_any(flag: Array) -> Array:
    return flag


_for_any.def_vmap(lambda _size, _is_batched, flags: (_for_any(flags.any()), False))


def for_loop(step: Callable[[C, Any], C], carry: C, items: np.ndarray) -> C:
    """A step for each item, with only one copy of `step` in a traced program.

    Under `vmap` all the fits have the same item, so a `cond` on it still runs only one branch.
    """
    if is_traced(carry):
        return lax.scan(lambda carry, item: (step(carry, item), None), carry, items)[0]
    for item in items:
        carry = step(carry, item)
    return carry


def cond(flag: Any, if_true: Callable[[], C], if_false: Callable[[], C]) -> C:
    if is_traced(flag):
        return lax.cond(flag, if_true, if_false)
    return if_true() if flag else if_false()


def select(flag: Array, if_true: C, if_false: C) -> C:
    if is_traced(flag):
        return jax.tree.map(lambda a, b: jnp.where(flag, a, b), if_true, if_false)
    return if_true if flag else if_false


def map_rows(
    function: Callable[[Array], Array], rows: Array, is_wanted: Array, width: int
) -> Array:
    """`function` of each row that is wanted, and zeros for the rest.

    The rows go one by one, which bounds the memory, and suits a loss that `vmap` cannot take.
    """
    if is_traced(rows):
        zeros = jnp.zeros(width, rows.dtype)
        return lax.map(lambda x: lax.cond(x[0], function, lambda _: zeros, x[1]), (is_wanted, rows))
    found: Any = np.zeros((len(rows), width), rows.dtype)
    # Every call is started before any result is read, so the device never waits for Python.
    for index, row in [(at, function(rows[at])) for at in np.flatnonzero(is_wanted)]:
        found[index] = row
    return found
