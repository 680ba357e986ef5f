"""Finds out where a user's `to_params` puts each tensor, and resumes a run in that layout."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import keystr

from optax_rms._rmsprop import ScaleByVarianceState
from optax_rms.interop._convert import convert_state

Tensors = dict[str, np.ndarray]
ToParams = Callable[[Tensors], Any]
Resumed = tuple[optax.GradientTransformationExtraArgs, Any]


class Group(NamedTuple):
    """Tensors that share their settings.

    Attributes:
      names: The tensors.
      tx: Their optimizer.
      state: Their state as `convert_state` takes it, from a function that gives a buffer by name.
    """

    names: Sequence[str]
    tx: optax.GradientTransformation
    state: Callable[[Callable[[str], Any]], Any]


def rmsprop_state(
    buffer: Callable[[str], Any], centered: bool, count: int | None, with_momentum: Any
) -> tuple[Any, ...]:
    """RMSprop's stages. `count` is None without a schedule, as `with_momentum` is without one."""
    if centered:
        scaling: Any = ScaleByVarianceState(buffer("mean"), buffer("variance"))
    else:
        scaling = optax.ScaleByRmsState(buffer("mean_square"))
    rate = None if count is None else optax.ScaleByScheduleState(jnp.int32(count))
    if with_momentum is None:
        return scaling, rate
    sign = -1 if with_momentum is optax.TraceState else 1  # optax's trace is of updates
    return scaling, rate, with_momentum(jax.tree.map(lambda b: sign * b, buffer("momentum")))


class _Shapeless(np.ndarray):
    """Stands in for a frozen tensor of unknown shape, and survives being rearranged."""

    def _itself(self, *args: Any, **kwargs: Any) -> Any:
        return self

    reshape = transpose = swapaxes = __getitem__ = __array_function__ = _itself


class Layout:
    """Applies `to_params` to buffers, having checked that it moves each element exactly once.

    The check fills each trained tensor with a number of its own, and frozen ones with NaN.
    """

    def __init__(
        self, to_params: ToParams, trained: Tensors, frozen: Mapping[str, tuple[int, ...] | None]
    ) -> None:
        self._to_params, self._trained, self._frozen = to_params, trained, frozen
        # Consecutive bfloat16 values from 1 stay apart if to_params casts to half precision.
        codes = np.arange(len(trained), dtype=np.uint16) + np.uint16(0x3F80)
        name_of = dict(zip(codes.view(jnp.bfloat16).astype(float), trained, strict=True))
        tags = {
            name: np.full(trained[name].shape, tag, np.result_type(trained[name], np.float32))
            for tag, name in name_of.items()
        }
        placed: Counter[str] = Counter()

        def sources(path: Any, leaf: Any) -> frozenset[str | None]:
            found = np.unique(np.asarray(leaf).real.astype(np.float32), return_counts=True)
            counts = {float(tag): int(count) for tag, count in zip(*found, strict=True)}
            if any(tag not in name_of and not np.isnan(tag) for tag in counts):
                raise ValueError(
                    f"params{keystr(path)} holds values that to_params was not given. "
                    "to_params may rename, transpose, reshape, split and join, but not compute."
                )
            placed.update({name_of[tag]: n for tag, n in counts.items() if tag in name_of})
            return frozenset(name_of.get(tag) for tag in counts)

        self.sources = jax.tree.map_with_path(sources, self._apply(tags))
        for name, tensor in trained.items():
            if placed[name] != tensor.size:
                raise ValueError(
                    f"to_params returns {placed[name]} elements of the trained tensor {name!r}, "
                    f"which has {tensor.size}. It must drop none and repeat none."
                )

    def _apply(self, tensors: Tensors) -> Any:
        shapeless = []

        def stand_in(name: str) -> np.ndarray:
            shape = self._frozen.get(name)
            if shape is not None:
                return np.full(shape, np.nan, np.float32)
            shapeless.append(name)
            return np.array(np.nan, np.float32).view(_Shapeless)

        class Weights(dict[str, np.ndarray]):
            def __missing__(self, name: str) -> np.ndarray:  # never given to the optimizer
                return stand_in(name)

        weights = Weights({name: stand_in(name) for name in self._frozen} | tensors)
        try:
            return jax.tree.map(np.asarray, self._to_params(weights))
        except Exception as error:
            if not shapeless:
                raise
            raise ValueError(
                f"to_params failed on {shapeless}, which have no saved state and so no known "
                "shape. If they are frozen, pass names=dict(model.named_parameters()), or let "
                f"to_params skip them. The tensors with state are {list(self._trained)}."
            ) from error

    def label(self, label_of: Mapping[str, Any], if_frozen: Any) -> Any:
        """For each leaf, the one label that the tensors in it share."""

        def label(path: Any, names: frozenset[str | None]) -> Any:
            labels = {if_frozen if name is None else label_of[name] for name in names}
            if len(labels) > 1:
                raise ValueError(
                    f"params{keystr(path)} joins {sorted(name or 'a frozen one' for name in names)}"
                    ", which were trained with different settings. Keep them in separate leaves."
                )
            return labels.pop() if labels else if_frozen

        return jax.tree.map_with_path(label, self.sources)

    def resume(
        self, groups: Sequence[Group], saved: Mapping[str, Tensors], split: Any = lambda tree: tree
    ) -> Resumed:
        """The optimizer and its state. `saved` has each trained tensor's buffers by name."""
        label_of = {name: f"group{i}" for i, group in enumerate(groups) for name in group.names}
        labels = self.label(label_of, "frozen")

        @cache
        def whole(kind: str) -> Any:
            tensors = {name: saved[name].get(kind, t).copy() for name, t in self._trained.items()}
            return self._apply(tensors)

        def part(label: str, kind: str) -> Any:
            tree = jax.tree.map(lambda at, x: x if at == label else None, labels, whole(kind))
            return split(tree)

        txs: dict[Any, Any] = {f"group{i}": group.tx for i, group in enumerate(groups)}
        states = {f"group{i}": g.state(partial(part, f"group{i}")) for i, g in enumerate(groups)}
        if "frozen" in jax.tree.leaves(labels):
            txs["frozen"] = optax.set_to_zero()
        tx: Any = optax.partition(txs, labels) if len(txs) > 1 else groups[0].tx
        like = tx.init(self._apply({name: t.copy() for name, t in self._trained.items()}))
        return tx, convert_state(states, like)
