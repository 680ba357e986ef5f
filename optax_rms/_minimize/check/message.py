"""Puts the end of one fit into words."""

from collections.abc import Iterator

import jax
import numpy as np
from jax.tree_util import keystr

from optax_rms._base.trees import size_of, some
from optax_rms._base.types import Tree
from optax_rms._minimize.check.status import STATUSES, Mark, Status
from optax_rms._optimizers.matrix_rprop.transform import MOST_PARAMETERS

_MESSAGES = {
    "converged": "The fit converged to a local minimum.",
    "stalled": (
        "The fit stalled: the loss stopped falling, but the check could not show a minimum. The "
        "loss may be too noisy or too badly conditioned for its precision, or its gradient may be "
        "wrong. Compare the gradient with jax.test_util.check_grads."
    ),
    "out of steps": (
        "The fit was still gaining when it reached max_steps. To go on, call minimize again with "
        "result.params and state=result.state."
    ),
    "unbounded": (
        "The loss has no minimum this way, for it went on falling as these ran off: {running_off}. "
        "Add bounds or a penalty."
    ),
    "non-finite start": (
        "The loss or its gradient is not finite at the start. Start inside the loss's domain."
    ),
    "start outside bounds": "The start is outside the bounds. Clip it, for example with jnp.clip.",
    "stalled at a kink": (
        "The fit stalled where the slope jumps, in {at_kink}. This may well be the minimum, but "
        "that cannot be checked. Smooth the loss, or judge the point yourself."
    ),
    "stalled where flat": (
        "The fit stalled where the loss is flat, in {flat}. Either the data do not determine "
        "these, or they are running off, or they are on a plateau. Fix one of them, add a penalty "
        "such as a hundredth of the sum of their squares, or start elsewhere."
    ),
}


def message_for(status: Status, is_float64: bool) -> str:
    """Why the fit ended and what to do."""

    def marked(mark: int) -> str:
        return some(_names(status.marks, mark))

    name = STATUSES[int(status.code)]
    text = _MESSAGES[name].format(
        flat=marked(Mark.FLAT), at_kink=marked(Mark.AT_KINK), running_off=marked(Mark.RUNNING_OFF)
    )
    is_rough = name.startswith("stalled")
    is_undetermined = name == "converged" and any(_names(status.marks, Mark.UNDETERMINED))
    if is_undetermined:
        text += f" Its curvature does not determine {marked(Mark.UNDETERMINED)}."
    if is_undetermined or name == "stalled where flat":
        text += " Rounding can cause this where data are far from 0, as dates are, so center them."
    if not status.has_whole_hessian:
        if is_rough and size_of(status.marks) <= MOST_PARAMETERS:
            text += ' Without the whole Hessian the check is coarse, so try variant="matrix".'
    elif name == "converged" and np.isnan(np.asarray(status.inverse_root)).any():
        text += " Its curvature could not be measured to 1%, so errors and derivatives are NaN."
        is_rough = True
    if is_rough and not is_float64:
        text += (
            " Rounding can make a smooth loss look like this, so try float64, and take any large "
            "constant out of each term of the loss."
        )
    if "start" not in name and any(_names(status.marks, Mark.ON_BOUND)):
        text += f" On a bound: {marked(Mark.ON_BOUND)}."
        if name == "converged" and any(_names(status.marks, Mark.HELD)):
            text += " A held parameter counts as known, so the others' errors may be too small."
    return text


def _names(marks: Tree, mark: int) -> Iterator[str]:
    """The parameters that have a mark. An array in which all have it is named once."""
    for path, leaf in jax.tree.leaves_with_path(marks):
        has_mark = np.asarray(leaf) & mark != 0
        if has_mark.size and has_mark.all():
            yield f"params{keystr(path)}"
        else:
            yield from (f"params{keystr(path)}{index.tolist()}" for index in np.argwhere(has_mark))
