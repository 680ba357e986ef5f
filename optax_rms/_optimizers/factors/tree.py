"""The factors of a whole tree: how a state holds them, and how a rule goes over its leaves.

A state keeps them in a dict under each leaf's name. They are then found by name in whatever
container a checkpoint is restored into, and nothing takes them for arrays that are shaped like
the parameters. A factor's leading axes index separate arrays, whether they come from `batch_axes`
or from `vmap`.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, keystr

from optax_rms._base.trees import PlainKeyPath, broadcast_prefix, plain_key_path, some
from optax_rms._base.types import Tree
from optax_rms._base.vectors import replicated, sharded_like
from optax_rms._engine import checks
from optax_rms._engine.leaf import compiled
from optax_rms._optimizers.factors.leaf import Factors, Shape, axes_of, diagonal, factor_shapes

# optax.inject_hyperparams would trace a Python int, and a tracer cannot decide a shape.
BLOCK_SIZE: Any = np.int64(512)
_IS_STATIC = 'Under optax.inject_hyperparams, pass static_args=("block_size", "batch_axes").'

ByName: TypeAlias = Any  # a dict from each leaf's name, or `by_name`'s stand-in for an empty one


class Layout(NamedTuple):
    """The shapes of a leaf's factors, which depend only on its own shape and on the options.

    Attributes:
      batch: The leading axes that index separate arrays.
      axes: The shape in which each of those arrays is worked on.
      shapes: That of the factor for each of these axes.
    """

    batch: Shape
    axes: Shape
    shapes: tuple[Shape, ...]


# Each leaf's name and layout, in a form that `jit` can hash, or None if the options are traced.
Layouts: TypeAlias = tuple[tuple[str, Layout], ...] | None


class Blocking(NamedTuple):
    """The options that decide the layouts."""

    block_size: int
    batch_axes: Tree

    @property
    def is_traced(self) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(self))

    def check(self) -> None:
        """Raises for what is wrong whatever the parameters are."""
        given = [("batch_axes", 0, x) for x in jax.tree.leaves(self.batch_axes)]
        for name, least, value in [("block_size", 1, self.block_size), *given]:
            is_whole = np.dtype(getattr(value, "dtype", type(value))).kind in "iu"
            is_traced = isinstance(value, jax.core.Tracer)
            if not is_whole or np.ndim(value) or (not is_traced and value < least):
                raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")

    def layouts(self, like: Tree) -> dict[str, Layout]:
        """The layout of each leaf that is not empty, by its name."""
        if self.is_traced:
            raise TypeError(f"block_size and batch_axes cannot be traced in init. {_IS_STATIC}")
        counts = broadcast_prefix("batch_axes", self.batch_axes, like)
        found = {}
        for path, leaf in jax.tree.leaves_with_path(like):
            count: Any = counts[path]
            if np.ndim(count) or (count or 0) > np.ndim(leaf):
                raise ValueError(
                    f"batch_axes is {count} for params{keystr(path)}, which has {np.ndim(leaf)} "
                    "axes. Pass a tree with the number of leading axes that are stacked in each "
                    "part of the parameters, and 0 for the other parts."
                )
            if np.size(leaf):
                found[name_of(path)] = _layout(leaf, int(count or 0), int(self.block_size))
        return found

    def known_layouts(self, like: Tree) -> Layouts:
        """What `update` checks the state against. It steps by the layouts that the state shows."""
        return None if self.is_traced else tuple(self.layouts(like).items())


def _layout(leaf: Array, batch_axes: int, block_size: int) -> Layout:
    """A complex leaf is worked on as a real one, with one more axis for its two parts."""
    shape = np.shape(leaf) + (2,) * (jnp.result_type(leaf).kind == "c")
    batch, own = shape[:batch_axes], shape[batch_axes:]
    return Layout(batch, axes_of(own), tuple(factor_shapes(own, block_size)))


def layout_of(leaf: Array, factors: Tree) -> Layout:
    """The layout that these factors show."""
    shapes = [np.shape(factor) for factor in jax.tree.leaves(factors)]
    return _layout(leaf, len(shapes[0]) - 3, max(shape[-1] for shape in shapes))


@compiled(static=2)
def identities(layout: Layout, dtype: jnp.dtype) -> Factors:
    return tuple(
        jnp.broadcast_to(diagonal(jnp.ones(n, dtype), shape), layout.batch + shape)
        for n, shape in zip(layout.axes, layout.shapes, strict=True)
    )


def name_of(path: KeyPath) -> str:
    """A leaf's name, such as "params/hidden/kernel". Quoting keeps any two paths apart."""
    return name_for(plain_key_path(path))


def name_for(key_path: PlainKeyPath) -> str:
    return "/".join(["params", *(quote(key, safe="") for key in key_path)])


def named(tree: Tree) -> dict[str, Array]:
    """The leaves that have factors, which are all but the empty ones."""
    return {name_of(path): x for path, x in jax.tree.leaves_with_path(tree) if np.size(x)}


def by_name(entries: dict[str, Any]) -> ByName:
    """What a state holds for a dict of entries.

    `optax.tree_map_params` calls `init` on a tree with no leaves, and needs a leaf in this place.
    """
    return entries or jnp.zeros((), jnp.float32)


def with_named(tree: Tree, values: dict[str, Array]) -> Tree:
    """`tree` with other values in the leaves that have these names."""
    return jax.tree.map_with_path(lambda path, x: values.get(name_of(path), x), tree)


def assert_factors(factors: ByName, like: Tree, layouts: Layouts) -> None:
    """Asserts that the factors fit the leaves of `like`, and the layouts if those are known."""
    leaves, known = named(like), dict(layouts or ())
    fits = not leaves or (isinstance(factors, dict) and factors.keys() == leaves.keys())
    checks.assert_state(fits, "State factors", factors, f"a dict of {some(leaves)}")
    for name, leaf in leaves.items():
        batch, _, shapes = known.get(name) or layout_of(leaf, factors[name])
        fits = isinstance(factors[name], tuple) and len(factors[name]) == len(shapes)
        checks.assert_state(
            fits, f"State factors of {name}", factors[name], f"{len(shapes)} arrays"
        )
        for axis, (factor, shape) in enumerate(zip(factors[name], shapes, strict=True)):
            dtype = jnp.finfo(leaf.dtype).dtype
            checks.assert_array(f"factors[{name!r}][{axis}]", factor, batch + shape, dtype)


def as_arrays(leaf: Array, factors: Factors) -> Array:
    """A leaf in the shape and the type that its factors work on."""
    batch, axes, _ = layout_of(leaf, factors)
    leaf = replicated(leaf)  # on an explicit mesh, a sharded axis cannot be cut into blocks
    real = jnp.stack([leaf.real, leaf.imag], -1) if jnp.iscomplexobj(leaf) else leaf
    return real.astype(factors[0].dtype).reshape(batch + axes)


def as_leaf(arrays: Array, like: Array) -> Array:
    """The inverse of `as_arrays`, with the sharding of `like`."""
    if jnp.iscomplexobj(like):
        arrays = jax.lax.complex(*jnp.unstack(arrays.reshape(-1, 2), axis=1))
    return sharded_like(arrays.reshape(like.shape), like)


def for_each_array(function: Callable[..., Any], shared: Tree, factors: Factors, *own: Tree) -> Any:
    """`function(shared, factors, *own)` for each of the arrays that are stacked in a leaf."""
    axes, batch = (None, 0, *[0] * len(own)), factors[0].shape[:-3]
    return reduce(lambda f, _: jax.vmap(f, axes), batch, function)(shared, factors, *own)


def after(square: Array, value: Array) -> Array:
    """`value`, which XLA can use only once it has worked out `square`, since that might be −1.

    This makes the leaves step in turn. Otherwise XLA starts on all of them at once, and holds all
    of their temporary arrays together.
    """
    return jnp.where((square == -1).any(), jnp.zeros_like(value), value)
