"""An imported optimizer as plain data, and the optimizer that such data describes.

A config has `groups`, each with a `preset`, its `options` and the places of its `leaves`. It lists
the `frozen` leaves, and the `undecayed` ones that a mask leaves out. `rate_shares` is each group's
share of one rate, or None if there are no fixed shares. A schedule is saved as the word "schedule".
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr

from optax_rms import presets
from optax_rms._base.arguments import check_choice
from optax_rms._base.trees import PlainKeyPath, by_path, missing_and_extra, plain_key_path, some
from optax_rms._base.types import Rate, Transformation, Tree
from optax_rms._state import buffers
from optax_rms._state.walk import our_stages
from optax_rms._storage import Storage
from optax_rms.presets._arguments import plain

Config: TypeAlias = dict[str, Any]
PerGroup: TypeAlias = Rate | Sequence[Rate] | None
_VERSION, _SCHEDULE = 1, "schedule"
ZERO_RATE = (
    "The saved rate is 0, as at either end of a schedule, so the run would never move. "
    "Pass learning_rate=, a number or a schedule."
)


class Imported(Transformation):
    """An optimizer that knows its config."""

    config: Config


def config_of(tx: Transformation) -> Config:
    """The settings of an imported optimizer, as data that `json.dumps` takes.

    Save them beside the state, so that a job can restart without the other framework. They include
    the groups, and the leaves that are frozen. A schedule is code, and is not among them, unless it
    is one of Keras's own.

    Args:
      tx: An optimizer from `from_torch`, `from_keras` or `from_config`, not wrapped in any other.

    Returns:
      A dictionary for `from_config`.

    Examples:
      >>> import numpy as np, optax_rms
      >>> group = dict(params=[0], param_names=["w"], lr=0.01, etas=(0.5, 2.0), step_sizes=(0, 50))
      >>> saved = {"param_groups": [group], "state": {0: dict(prev=1.0, step_size=0.25)}}
      >>> tx, state = optax_rms.interop.from_torch(saved, dict)
      >>> optax_rms.interop.config_of(tx)["groups"][0]["options"]["etas"]
      [0.5, 2.0]
    """
    if not isinstance(tx, Imported):
        raise TypeError(
            f"tx is a {type(tx).__name__}, which has no config. Pass the optimizer as from_torch "
            "or from_keras returned it, before any optax.chain or other wrapper."
        )
    return copy.deepcopy(tx.config)


def from_config(
    config: Mapping[str, Any],
    *,
    learning_rate: PerGroup = None,
    momentum: PerGroup = None,
    storage: Storage = "full",
) -> Transformation:
    """Builds an imported optimizer again, with neither PyTorch nor Keras.

    Its state has the structure of the import's, so a checkpoint restores into `tx.init(params)`.

    Args:
      config: What `config_of` gave.
      learning_rate: The schedule, or the list of them, that the import was given. It is needed if
        there was one. Otherwise it takes the place of the saved rate, as on import.
      momentum: The same for the momentum.
      storage: As for `rmsprop`. To make an import compact, build it again with this, and then call
        `convert_state`.

    Returns:
      The optimizer.

    Examples:
      >>> import json, optax_rms
      >>> group = dict(params=[0], param_names=["w"], lr=0.01, etas=(0.5, 2.0), step_sizes=(0, 50))
      >>> saved = {"param_groups": [group], "state": {0: dict(prev=1.0, step_size=0.25)}}
      >>> tx, state = optax_rms.interop.from_torch(saved, dict)
      >>> text = json.dumps(optax_rms.interop.config_of(tx))
      >>> tx = optax_rms.interop.from_config(json.loads(text))
      >>> print(tx.update({"w": 1.0}, state)[0]["w"])
      -0.5
    """
    if not isinstance(config, Mapping) or config.get("version") != _VERSION:
        raise ValueError(
            f"config must be a dictionary from config_of, of version {_VERSION}, but is "
            f"{str(config)[:80]!r}. If it is still text, call json.loads on it."
        )
    groups, ones = config["groups"], [1.0] * len(config["groups"])
    rate_name = "learning_rate" if groups[0]["preset"] == "keras_rmsprop" else "lr"
    if groups[0]["preset"] == "torch_rprop":
        check_no_rate(learning_rate, momentum)
    options = [dict(group["options"]) for group in groups]
    momenta = [own.get("momentum") for own in options]
    for name, key, value, shares in (
        ("learning_rate", rate_name, learning_rate, config["rate_shares"]),
        ("momentum", "momentum", momentum, ones if momenta == momenta[:1] * len(groups) else None),
    ):
        if value is None and any(own.get(key) == _SCHEDULE for own in options):
            raise ValueError(
                f"The import had a schedule, which a config cannot hold. Pass it again as {name}=."
            )
        for own, new in zip(options, per_group(name, value, shares, len(groups)), strict=False):
            was_scheduled = own[key] == _SCHEDULE or isinstance(own[key], Mapping)
            own[key] = optax.constant_schedule(new) if was_scheduled and not callable(new) else new
    groups = [group | {"options": own} for group, own in zip(groups, options, strict=True)]
    return build(groups, config["frozen"], config["undecayed"], config["rate_shares"], storage)[0]


def check_no_rate(learning_rate: PerGroup, momentum: PerGroup) -> None:
    """Raises if Rprop is given either."""
    if learning_rate is not None or momentum is not None:
        raise ValueError(
            "Rprop has no rate and no momentum, and its step sizes are in the state. "
            "Leave out learning_rate= and momentum=."
        )


def per_group(name: str, value: PerGroup, shares: Sequence[float] | None, count: int) -> list[Rate]:
    """Each group's number or schedule, from a list or by `shares` of one, or nothing from None."""
    if value is None:
        return []
    if isinstance(value, Sequence) and len(value) == count:
        return list(map(plain, value))
    if isinstance(value, Sequence) or shares is None:
        raise ValueError(
            f"{name}={value!r} does not settle the values of {count} groups, since they are not "
            "known to keep fixed ratios. Pass a list with one rate or schedule for each group."
        )
    one = plain(value)

    def scaled(share: float) -> Rate:
        return (lambda step: share * one(step)) if callable(one) else share * one

    return [one if share == 1 else scaled(share) for share in shares]


def build(
    groups: Sequence[Config],
    frozen: Sequence[Sequence[str]],
    undecayed: Sequence[Sequence[str]],
    rate_shares: Sequence[float] | None,
    storage: Storage = "full",
) -> tuple[Imported, dict[str, Transformation]]:
    """The whole optimizer, and its parts by their labels. Here schedules are still functions."""
    used = [group for group in groups if group["leaves"]]
    label_at = {tuple(p): f"group{i}" for i, group in enumerate(used) for p in group["leaves"]}
    label_at |= {tuple(key_path): "frozen" for key_path in frozen}
    extra: dict[str, object] = {"storage": storage}
    if undecayed:
        decays = dict.fromkeys(label_at, True) | dict.fromkeys(map(tuple, undecayed), False)
        extra["weight_decay_mask"] = _by_key_path(decays)
    parts = {f"group{i}": _optimizer(g["preset"], g["options"] | extra) for i, g in enumerate(used)}
    whole = parts["group0"]
    if frozen or len(used) > 1:
        parts |= {"frozen": optax.with_extra_args_support(optax.set_to_zero())} if frozen else {}
        whole = _partition(parts, label_at)
    tx = Imported(*whole)
    config = {
        "groups": groups,
        "frozen": frozen,
        "undecayed": undecayed,
        "rate_shares": rate_shares,
    }
    tx.config = _as_data({"version": _VERSION} | config)
    return tx, parts


def _as_data(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_data, value))
    return _SCHEDULE if callable(value) else value.tolist() if hasattr(value, "tolist") else value


def _optimizer(name: str, options: Config) -> Transformation:
    check_choice("preset", name, presets.__all__)
    preset = getattr(presets, name)
    if not callable(options.get("momentum")):
        return preset(**options)

    def with_momentum(momentum: Rate) -> Transformation:
        return preset(**options | {"momentum": momentum})

    inject = optax.inject_hyperparams(with_momentum, hyperparam_dtype=jnp.result_type(float))
    return inject(options["momentum"])


def _by_key_path(value_at: Mapping[PlainKeyPath, object]) -> Callable[[Tree], Tree]:
    """A function from the parameters, or any part of them, to each leaf's value."""

    def find(path: KeyPath, _: object) -> object:
        if plain_key_path(path) not in value_at:
            raise ValueError(
                f"params{keystr(path)} is not among the leaves that to_params returns. To train "
                "it, build your own optimizer and move the state over with convert_state."
            )
        return value_at[plain_key_path(path)]

    return lambda params: jax.tree.map_with_path(find, params)


def _partition(parts: Tree, label_at: Mapping[PlainKeyPath, str]) -> Transformation:
    """`optax.partition`, but that it names missing leaves, where optax prints both trees."""
    partition: Tree = optax.partition(parts, _by_key_path(label_at))

    def update(updates: Tree, state: Tree, params: Tree = None, **extra_args: Any) -> Tree:
        shapes = [buffers.shapes(stage) for stage in our_stages(state.inner_states["group0"])]
        given, wanted = (
            {plain_key_path(path): leaf for path, leaf in by_path(tree).items()}
            for tree in (updates, shapes[0] if shapes else ())
        )
        if missing := missing_and_extra(given, {p: 0 for p in wanted if p in label_at})[0]:
            raise ValueError(
                f"The gradients lack {some(map('/'.join, missing))}, which to_params returned. "
                "Import with a to_params that returns only what you take gradients of, and so "
                "not BatchNorm's statistics."
            )
        return partition.update(updates, state, params, **extra_args)

    return Transformation(partition.init, update)
