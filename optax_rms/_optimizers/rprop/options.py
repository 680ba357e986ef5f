"""Rprop's options and their checks."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from optax_rms._base.arguments import (
    LIMIT,
    NON_NEGATIVE,
    POSITIVE,
    SHARE,
    STATIC,
    Range,
    check_choice,
    check_number,
    check_prefix,
    exceeds,
    is_function,
)
from optax_rms._base.numerics import at_least_tiny, clamp_setting
from optax_rms._base.trees import broadcast_prefix
from optax_rms._base.types import Scalar, Tree
from optax_rms._optimizers import bounds
from optax_rms._optimizers.bounds import Bounds
from optax_rms._optimizers.rprop import formulas
from optax_rms._storage import STEP_SIZES, RpropStorage

Variant: TypeAlias = Literal["rprop-", "irprop-", "rprop+", "irprop+"]
_SIZES = {"learning_rate": POSITIVE, "min_step_size": NON_NEGATIVE, "max_step_size": LIMIT}


class StepSizes(NamedTuple):
    """The first step size, how it adapts, and its limits."""

    learning_rate: Tree
    eta_minus: Scalar
    eta_plus: Scalar
    min_step_size: Tree
    max_step_size: Tree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Options:
    """The arguments of `rprop`, and two that `scale_by_rprop` and the presets set."""

    sizes: StepSizes
    variant: Variant = field(metadata=STATIC)
    storage: RpropStorage = field(metadata=STATIC)
    bounds: Bounds | None = None
    retreat: bool = field(default=False, metadata=STATIC)
    descends: bool = field(default=True, metadata=STATIC)
    gradient: Callable[..., Array] = field(default=formulas.gradient, metadata=STATIC)

    @property
    def undoes(self) -> bool:
        """Whether the variant takes moves back."""
        return self.variant.endswith("+")

    def check(self) -> None:
        """Raises for what is wrong whatever the parameters are."""
        sizes = self.sizes
        check_adaptation(*sizes[:3])
        check_choice("variant", self.variant, get_args(Variant))
        check_choice("storage", self.storage, STEP_SIZES)
        for name, allowed in _SIZES.items():
            check_prefix(name, getattr(sizes, name), allowed, name == "learning_rate")
        bounds.check(self.bounds)
        # Injected limits are arrays, and may anneal past each other later. So init checks them.
        if all(isinstance(size, int | float | np.generic) for size in sizes):
            self.check_sizes(0.0)

    def check_sizes(self, params: Tree, names: Collection[str] = _SIZES) -> None:
        """Raises unless each parameter's limits agree, and the named sizes can be stored."""
        size_at = {name: self.size_for(name, params) for name in names}
        rows = ({name: size_at[name][path] for name in names} for path in size_at["max_step_size"])
        for sizes in {tuple(map(id, row.values())): row for row in rows}.values():
            if exceeds(low := sizes["min_step_size"], high := sizes["max_step_size"]):
                raise ValueError(f"min_step_size={low} is above max_step_size={high}. Swap them.")
            self._check_grid(sizes)

    def _check_grid(self, sizes: dict[str, ArrayLike]) -> None:
        grid = STEP_SIZES[self.storage].grid
        if grid is None:
            return
        way_out = f'in storage="{self.storage}", or else use storage="full"'
        on_grid = Range(
            f"between {grid.least:.3g} and {grid.most:.3g} (as a limit, also 0 or inf) {way_out}",
            lambda x: (x == 0) | (x == np.inf) | ((x >= grid.least) & (x <= grid.most)),
        )
        for name, size in sizes.items():
            check_number(name, size, on_grid, may_be_rounded=True, may_be_array=True)
        felt = Range(
            f"at least {grid.spacing:.3g} from 1 {way_out}",
            lambda x: (x == 1) | (abs(x - 1) >= grid.spacing),
        )
        check_number("eta_minus", self.sizes.eta_minus, felt)
        check_number("eta_plus", self.sizes.eta_plus, felt)

    def size_for(self, name: str, params: Tree) -> dict[KeyPath, ArrayLike]:
        """The first step size or a limit, for each parameter."""
        found = broadcast_prefix(name, getattr(self.sizes, name), params)
        sizes = {path: size for path, size in found.items() if size is not None}
        for path in found.keys() - sizes.keys():
            raise TypeError(f"{name} must be a real number for params{keystr(path)}, got None.")
        return sizes

    def limits(self, low: ArrayLike, high: ArrayLike, dtype: jnp.dtype) -> tuple[Array, Array]:
        """Δmin and Δmax as the storage holds them. From 0 or infinity, no size could return."""
        grid, limits = (
            STEP_SIZES[self.storage].grid,
            (at_least_tiny(low, dtype), clamp_setting(high, dtype, 0)),
        )
        return grid.inward(*limits) if grid else limits


def check_adaptation(learning_rate: Tree, eta_minus: Scalar, eta_plus: Scalar) -> None:
    """Raises for a schedule in place of the first step size, or for factors out of range."""
    if is_function(learning_rate):
        raise TypeError(
            f"learning_rate={learning_rate!r} is a schedule, but Rprop's learning_rate "
            "is only its first step size. To anneal, schedule rprop's max_step_size through "
            "optax.inject_hyperparams, or chain optax.scale_by_schedule after it."
        )
    check_number("eta_minus", eta_minus, SHARE)
    growing = Range("finite and at least 1", lambda x: (x >= 1) & (x < np.inf))
    check_number("eta_plus", eta_plus, growing)


def check_real(params: Tree) -> None:
    """Raises if any parameter is complex."""
    for path, leaf in jax.tree.leaves_with_path(params):
        if jnp.result_type(leaf).kind == "c":
            raise TypeError(
                f"params{keystr(path)} has dtype {jnp.result_type(leaf)}, and complex numbers "
                "have no sign. Wrap Rprop in optax.contrib.split_real_and_imaginary."
            )


def scalar(value: Scalar | None, is_read: bool) -> Scalar | None:
    """The loss that `update` was given as `value`, if the rule reads it."""
    if is_read and value is not None and np.ndim(value):
        raise ValueError(f"value must be the scalar loss, got shape {np.shape(value)}. Reduce it.")
    return value if is_read else None
