"""Rprop's settings and their checks."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from optax_rms._numerics import off_zero, within
from optax_rms._paths import spread
from optax_rms._settings import (
    LIMIT,
    NON_NEGATIVE,
    POSITIVE,
    STATIC,
    Range,
    check_choice,
    check_number,
    is_function,
    known,
)
from optax_rms._storage import STEPS, StepStorage
from optax_rms._types import Scalar, Tree

Variant: TypeAlias = Literal["rprop-", "irprop-", "rprop+", "irprop+"]
Gradient: TypeAlias = Literal["ours", "torch", "torch, maximized"]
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
class Settings:
    """The arguments of `rprop`, and what `scale_by_rprop` and PyTorch do otherwise."""

    sizes: StepSizes
    variant: Variant = field(metadata=STATIC)
    storage: StepStorage = field(metadata=STATIC)
    bounds: tuple[Tree, Tree] | None = None
    retreat: bool = field(default=False, metadata=STATIC)
    descends: bool = field(default=True, metadata=STATIC)
    gradient: Gradient = field(default="ours", metadata=STATIC)

    @property
    def undoes(self) -> bool:
        """Whether the variant takes moves back."""
        return self.variant.endswith("+")

    def check(self) -> None:
        """Raises for what is wrong whatever the parameters are."""
        sizes = self.sizes
        if is_function(sizes.learning_rate):
            raise TypeError(
                f"learning_rate={sizes.learning_rate!r} is a schedule, but Rprop's learning_rate "
                "is only its first step size. To anneal, schedule max_step_size through "
                "optax.inject_hyperparams, or chain optax.scale_by_schedule after it."
            )
        check_number("eta_minus", sizes.eta_minus, Range("in (0, 1)", lambda x: (x > 0) & (x < 1)))
        growing = Range("finite and above 1", lambda x: (x > 1) & (x < np.inf))
        check_number("eta_plus", sizes.eta_plus, growing)
        check_choice("variant", self.variant, get_args(Variant))
        check_choice("storage", self.storage, STEPS)
        for name, allowed in _SIZES.items():
            _check_prefix(name, getattr(sizes, name), allowed, name == "learning_rate")
        if self.bounds is not None:
            if not isinstance(self.bounds, tuple | list) or len(self.bounds) != 2:
                raise ValueError(
                    f"bounds must be a pair (low, high), got {self.bounds!r}. Put all the lower "
                    "bounds in the first and all the upper ones in the second."
                )
            below = Range("a number below infinity", lambda x: x < np.inf)
            above = Range("a number above minus infinity", lambda x: x > -np.inf)
            _check_prefix("bounds[0]", self.bounds[0], below, True)
            _check_prefix("bounds[1]", self.bounds[1], above, True)
            if all(isinstance(bound, int | float) for bound in self.bounds):
                self.bounds_for(0.0)
        # Injected limits are arrays, and may anneal past the first size later. So init checks them.
        if all(isinstance(size, int | float | np.generic) for size in sizes):
            self.check_sizes(0.0)

    def check_sizes(self, params: Tree) -> None:
        """Raises unless each parameter's first step size and limits agree, and can be stored."""
        first_at, low_at, high_at = (self.size_for(name, params) for name in _SIZES)
        distinct = {(id(first_at[p]), id(low_at[p]), id(high_at[p])): p for p in first_at}
        for path in distinct.values():
            first, low, high = sizes = first_at[path], low_at[path], high_at[path]
            if _exceeds(low, first) or _exceeds(first, high):
                raise ValueError(
                    f"learning_rate{keystr(path)}={first} is Rprop's first step size, and must lie "
                    f"between min_step_size={low} and max_step_size={high}. Change it or them."
                )
            self._check_grid(dict(zip(_SIZES, sizes, strict=True)))

    def _check_grid(self, sizes: dict[str, ArrayLike]) -> None:
        grid = STEPS[self.storage].grid
        if grid is None:
            return
        way_out = f'in storage="{self.storage}", or else use storage="full"'
        held = Range(
            f"between {grid.least:.3g} and {grid.most:.3g} (as a limit, also 0 or inf) {way_out}",
            lambda x: (x == 0) | (x == np.inf) | ((x >= grid.least) & (x <= grid.most)),
        )
        for name, size in sizes.items():
            check_number(name, size, held, may_be_rounded=True, may_be_array=True)
        felt = Range(
            f"at least {grid.spacing:.3g} from 1 {way_out}", lambda x: abs(x - 1) >= grid.spacing
        )
        check_number("eta_minus", self.sizes.eta_minus, felt)
        check_number("eta_plus", self.sizes.eta_plus, felt)

    def size_for(self, name: str, params: Tree) -> dict[KeyPath, ArrayLike]:
        """The first step size or a limit, for each parameter."""
        found = spread(name, getattr(self.sizes, name), params)
        sizes = {path: size for path, size in found.items() if size is not None}
        for path in found.keys() - sizes.keys():
            raise TypeError(f"{name} must be a real number for params{keystr(path)}, got None.")
        return sizes

    def bounds_for(self, params: Tree) -> dict[KeyPath, tuple[ArrayLike, ArrayLike]]:
        """The bounds of each parameter that has any."""
        if self.bounds is None:
            return {}
        lows, highs = (spread(f"bounds[{i}]", self.bounds[i], params) for i in (0, 1))
        found = {}
        for path, low in lows.items():
            high = highs[path]
            if low is not None or high is not None:
                found[path] = -np.inf if low is None else low, np.inf if high is None else high
                if _exceeds(*found[path]):
                    raise ValueError(
                        f"The bounds of params{keystr(path)} cross: the lower is {low} and the "
                        f"upper is {high}. Pass bounds=(low, high), with low at most high."
                    )
        return found

    def limits(self, low: ArrayLike, high: ArrayLike, dtype: jnp.dtype) -> tuple[Array, Array]:
        """Δmin and Δmax as the storage holds them. From 0 or infinity, no size could return."""
        grid, limits = STEPS[self.storage].grid, (off_zero(low, dtype), within(high, dtype, 0))
        return grid.inward(*limits) if grid else limits


def _check_prefix(name: str, prefix: Tree, allowed: Range, may_be_rounded: bool) -> None:
    for path, leaf in jax.tree.leaves_with_path(prefix):
        label = name + keystr(path)
        check_number(label, leaf, allowed, may_be_rounded=may_be_rounded, may_be_array=True)


def _exceeds(first: ArrayLike, second: ArrayLike) -> bool:
    """Whether `first` is known to exceed `second` anywhere, by more than a cast explains."""
    a, b = known(first), known(second)
    if a is None or b is None:
        return False
    return bool(np.any(a - 2.0**-23 * np.abs(np.where(np.isinf(a), 0, a)) > b))
