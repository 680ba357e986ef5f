"""Finds out where a user's `to_params` puts each tensor, and moves buffers there and back."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr

from optax_rms._base.types import Tree

Tensors: TypeAlias = dict[str, np.ndarray]
ToParams: TypeAlias = Callable[[Tensors], Tree]

_ONLY_MOVES = "to_params may rename, transpose, reshape, split, join and cast, but not compute."
_FIRST_TAG = 0x3880  # 2⁻¹⁴ in bfloat16. It and the values after it stay apart in float16 too.


class Names(NamedTuple):
    """What `to_params` may ask for.

    Attributes:
      trained: The shape and dtype of each tensor that has buffers.
      frozen: The shape of each other tensor that is known of, or None if that is not.
      tied: Further names of those tensors.
      lookup: For any other name, the one above that it means, or None for a tensor that is frozen.
    """

    trained: Mapping[str, jax.ShapeDtypeStruct]
    frozen: Mapping[str, tuple[int, ...] | None]
    tied: Mapping[str, str]
    lookup: Callable[[str], str | None]


class Leaf(NamedTuple):
    """A leaf of the parameters. None among its `sources` stands for a frozen tensor."""

    path: KeyPath
    shape: tuple[int, ...]
    dtype: np.dtype
    sources: frozenset[str | None]

    @property
    def is_trained(self) -> bool:
        return bool(self.sources - {None})


class _Shapeless(np.ndarray):
    """Stands in for a frozen tensor of unknown shape, and survives being rearranged."""

    def _itself(self, *args: Any, **kwargs: Any) -> Any:
        return self

    reshape = transpose = swapaxes = __getitem__ = __array_function__ = _itself


class _Weights(dict[str, np.ndarray]):
    """The argument of `to_params`. It notes the names that it is asked for and does not know."""

    def __init__(self, tensors: Tensors, names: Names) -> None:
        # Read-only views, so that to_params cannot spoil a live optimizer's buffers.
        super().__init__({name: np.broadcast_to(x, x.shape) for name, x in tensors.items()})
        self.update({name: self._stand_in(shape) for name, shape in names.frozen.items()})
        self.update({name: self[same] for name, same in names.tied.items()})
        self._lookup, self.unknown_names = names.lookup, list[str]()

    @staticmethod
    def _stand_in(shape: tuple[int, ...] | None) -> np.ndarray:
        zero = np.zeros((), np.float32)
        return zero.view(_Shapeless) if shape is None else np.broadcast_to(zero, shape)

    def __missing__(self, name: str) -> np.ndarray:
        known = self._lookup(name)
        if known is not None:
            return self[known]
        self.unknown_names.append(name)
        return self._stand_in(None)


class ParamMap:
    """Applies `to_params` to buffers, having checked that it moves each element exactly once.

    The check fills each trained tensor with a number of its own, and frozen ones with 0.

    Attributes:
      structure: That of the parameters, without any leaves that are not arrays.
      leaves: What is in each leaf.
      unknown_names: The names that `to_params` read, and that were taken to be frozen.
    """

    def __init__(self, to_params: ToParams, names: Names) -> None:
        self._to_params, self._names = to_params, names
        tags = np.arange(len(names.trained), dtype=np.uint16) + np.uint16(_FIRST_TAG)
        name_of = dict(zip(tags.view(jnp.bfloat16).astype(float), names.trained, strict=True))
        params, self.unknown_names = self._apply(
            self._filled({n: tag for tag, n in name_of.items()})
        )
        found, self.structure = jax.tree.flatten_with_path(params)

        self.leaves: list[Leaf] = []
        placed: Counter[str] = Counter()
        blank: list[np.ndarray] = []
        for index, (path, leaf) in enumerate(found):
            counts = _counts(leaf)
            if any(tag != 0 and tag not in name_of for tag in counts):
                # It is frozen if it does not depend on the trained tensors, as a constant does not.
                blank = blank or self._leaves(self._filled(dict.fromkeys(names.trained, 3.0)))
                if not np.array_equal(leaf, blank[index], equal_nan=True):
                    raise ValueError(
                        f"params{keystr(path)} holds values that to_params was not given. "
                        + _ONLY_MOVES
                    )
                counts = {0: leaf.size}
            placed.update({name_of[tag]: n for tag, n in counts.items() if tag})
            sources = frozenset(name_of.get(tag) for tag in counts)
            self.leaves.append(Leaf(path, leaf.shape, leaf.dtype, sources))
        for name, tensor in names.trained.items():
            if placed[name] != tensor.size:
                others = [other for other, same in names.tied.items() if same == name]
                tie = f" It is tied to {others}: tie them in JAX too, by reading only one name."
                raise ValueError(
                    f"to_params returns {placed[name]} elements of the trained tensor {name!r}, "
                    f"which has {tensor.size}. It must drop none and repeat none."
                    + (tie if others else "")
                )

    def _filled(self, values: Mapping[str, float]) -> Tensors:
        def fill(value: float, like: jax.ShapeDtypeStruct) -> np.ndarray:
            number = complex(value, value) if like.dtype.kind == "c" else value
            dtype = like.dtype if like.dtype.itemsize >= 4 else np.dtype(np.float32)
            return np.broadcast_to(np.array(number, dtype), like.shape)

        return {name: fill(values[name], like) for name, like in self._names.trained.items()}

    def _apply(self, tensors: Tensors) -> tuple[Tree, list[str]]:
        weights = _Weights(tensors, self._names)
        try:
            with np.errstate(all="ignore"):
                params = self._to_params(weights)
        except Exception as error:
            unknown = [name for name, shape in self._names.frozen.items() if shape is None]
            if not (shapeless := unknown + weights.unknown_names):
                raise
            raise ValueError(
                f"to_params failed, perhaps on {shapeless}, which have no saved state and so no "
                "known shape. If they are frozen, pass names=model, or let to_params skip them. "
                f"The tensors with state are {list(self._names.trained)}."
            ) from error

        def array(leaf: object) -> np.ndarray | None:  # an Equinox module holds functions too
            return np.asarray(leaf) if hasattr(leaf, "__array__") else None

        return jax.tree.map(array, params), weights.unknown_names

    def _leaves(self, tensors: Tensors) -> list[np.ndarray]:
        return jax.tree.leaves(self._apply(tensors)[0])

    def label(self, label_of: Mapping[str, object], if_frozen: object) -> list[Any]:
        """For each leaf, the one label that the tensors in it share."""
        labels = []
        for path, _, _, sources in self.leaves:
            found = {if_frozen if name is None else label_of[name] for name in sources}
            if len(found) > 1:
                joined = sorted(name or "a frozen one" for name in sources)
                raise ValueError(
                    f"params{keystr(path)} joins {joined}, which were trained with different "
                    "settings. Keep them in separate leaves."
                )
            labels.append(found.pop() if found else if_frozen)
        return labels

    def move(self, tensors: Tensors) -> dict[int, np.ndarray]:
        """Real tensors as the trained leaves, by index, to the last bit even if to_params casts."""
        dtype = np.result_type(*{np.promote_types(x.dtype, np.float32) for x in tensors.values()})
        bits = np.dtype(f"u{dtype.itemsize}")
        tensors = {name: x.astype(dtype, copy=False) for name, x in tensors.items()}
        expected = _checksum([x.view(bits) for x in tensors.values()])

        def trained(tensors: Tensors) -> dict[int, np.ndarray]:
            leaves = enumerate(self._leaves(tensors))
            return {i: leaf.real for i, leaf in leaves if self.leaves[i].is_trained}

        moved = trained(tensors)
        if all(leaf.dtype.itemsize >= dtype.itemsize for leaf in moved.values()):
            moved = {i: leaf.astype(dtype, copy=False) for i, leaf in moved.items()}
            if _checksum([leaf.view(bits) for leaf in moved.values()]) == expected:
                return moved
        # A cast has lost bits. So they go through a byte at a time, which any float holds exactly.
        moved = {i: np.zeros(self.leaves[i].shape, bits) for i in moved}
        for shift in map(bits.type, range(0, 8 * dtype.itemsize, 8)):
            digits = {
                name: np.asarray((x.view(bits) >> shift).astype(np.uint8), np.float16)
                for name, x in tensors.items()
            }
            for i, leaf in trained(digits).items():
                moved[i] |= leaf.astype(np.uint8).astype(bits) << shift
        if _checksum(list(moved.values())) != expected:
            raise ValueError(f"to_params drops, repeats or changes some elements. {_ONLY_MOVES}")
        return {i: leaf.view(dtype) for i, leaf in moved.items()}

    def inverse(self) -> Callable[[Mapping[int, np.ndarray]], Tensors]:
        """The inverse of `move`. Where a leaf is not given, its tensors get zeros."""
        trained = self._names.trained
        ends = np.cumsum([tensor.size for tensor in trained.values()])
        # Each element's number goes through to_params in the bits of a float from 1 upward.
        one = np.ones((), np.float32 if ends[-1] < 2**30 else np.float64)
        first = one.view(f"u{one.itemsize}")

        def split(flat: np.ndarray) -> Tensors:
            parts = zip(trained, np.split(flat, ends[:-1]), strict=True)
            return {name: part.reshape(trained[name].shape) for name, part in parts}

        moved = self.move(split((np.arange(ends[-1], dtype=first.dtype) + first).view(one.dtype)))
        numbers = {i: leaf.view(first.dtype) - first for i, leaf in moved.items()}

        def move_back(leaves: Mapping[int, np.ndarray]) -> Tensors:
            flat = np.zeros(ends[-1], np.result_type(*{leaf.dtype for leaf in leaves.values()}))
            for i, leaf in leaves.items():
                flat[numbers[i]] = leaf
            return split(flat)

        return move_back


def _counts(leaf: np.ndarray) -> dict[float, int]:
    """How often each value occurs. A complex number whose parts differ counts as NaN."""
    values = np.where(leaf.real == leaf.imag, leaf.real, np.nan) if leaf.dtype.kind == "c" else leaf
    if values.size and values.min() == values.max():
        return {float(values.flat[0]): values.size}
    unique, counts = np.unique(values.astype(np.float32), return_counts=True)
    return dict(zip(unique.tolist(), counts.tolist(), strict=True))


def _checksum(words: list[np.ndarray]) -> tuple[int, int]:
    """A digest of unsigned integers that does not depend on their order."""
    total = sum(int(word.sum(dtype=np.uint64)) for word in words) % 2**64
    parities = [np.bitwise_xor.reduce(word, axis=None) for word in words]
    return total, int(np.bitwise_xor.reduce(parities))
