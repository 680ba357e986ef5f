"""Tells the user how a fit is going."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax import Array

from optax_rms._base.types import Tree
from optax_rms._base.vectors import unflatten
from optax_rms._minimize.loss.control import cond, is_traced
from optax_rms._minimize.loss.function import Loss
from optax_rms._minimize.loss.parameters import Others
from optax_rms._minimize.loss.problem import Point


def print_progress(step: int, loss: float, params: Tree) -> None:
    print(f"Step {step}: loss {loss:.9g}", flush=True)


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Progress:
    """After `every` so many steps, `callback` gets the step, the best loss and its parameters."""

    every: int
    callback: Callable[[int, float, Tree], object]
    others: Others

    def __hash__(self) -> int:
        return self.every  # the callback may have no hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Progress) and self._key == other._key

    @property
    def _key(self) -> object:
        return self.every, id(self.callback), self.others

    def report(self, loss: Loss, is_due: Array, steps: Array, best: Point) -> None:
        def tell(is_due: Array, steps: Array, value: Array, params: Tree) -> None:
            if is_due:  # under vmap, both branches of a cond run
                self.callback(int(steps), float(value), self.others.around(params))

        def send() -> None:
            arguments = is_due, steps, best.value, loss.compiled(_as_params)(best.weights)
            jax.debug.callback(tell, *arguments) if is_traced(steps) else tell(*arguments)

        cond(is_due, send, lambda: None)


def _as_params(loss: Loss, weights: Array) -> Tree:
    return unflatten(weights, loss.program.params)
