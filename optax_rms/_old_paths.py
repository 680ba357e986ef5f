"""Where old pickles look for their classes.

A pickle names the module in which each class was when it was saved. When a class of a state moves,
its old place goes into this table and stays there.
"""

import sys
from types import ModuleType

from optax_rms._minimize.check.status import Status
from optax_rms._minimize.result import Result
from optax_rms._optimizers.compensation.api import CompensationState
from optax_rms._optimizers.rmsprop.state import ScaleByVarianceState, VelocityState
from optax_rms._optimizers.rprop.formulas import Shrink
from optax_rms._optimizers.rprop.state import ForwardState, ReturningState, UndoingState
from optax_rms._optimizers.smorms3.api import Smorms3State
from optax_rms._storage.floats import Signed16, Unsigned16
from optax_rms._storage.step_sizes import Packed16
from optax_rms.interop._format1 import Log8, RpropState, Steps16
from optax_rms.interop._format2 import KroneckerState

_OLD_PATHS: dict[str, type] = {
    # Both formats.
    "_compensation.CompensationState": CompensationState,
    "_smorms3.Smorms3State": Smorms3State,
    # Format 1.
    "_rmsprop.ScaleByVarianceState": ScaleByVarianceState,
    "_rmsprop.VelocityState": VelocityState,
    "_rprop.RpropState": RpropState,
    "_step_storage.Steps16": Steps16,
    "_storage.Log8": Log8,
    "_storage.Signed16": Signed16,
    "_storage.Unsigned16": Unsigned16,
    # Format 1, as release 0.2 saved it again.
    "_retired.Log8": Log8,
    "_retired.RpropState": RpropState,
    "_retired.Steps16": Steps16,
    # Format 2.
    "_minimize.result.Status": Status,
    "_minimize.status.Status": Status,
    "_optimizers.kronecker_rprop.state.KroneckerState": KroneckerState,
    "_result.Result": Result,
    "_result.Status": Status,
    "_rmsprop_step.ScaleByVarianceState": ScaleByVarianceState,
    "_rmsprop_step.VelocityState": VelocityState,
    "_rprop_state.ReturningState": ReturningState,
    "_rprop_state.StepsState": ForwardState,
    "_rprop_state.UndoingState": UndoingState,
    "_rules.rprop.Shrink": Shrink,
    "_storage.steps.Packed16": Packed16,
}


def _module(name: str) -> ModuleType:
    """The module of that name, or an empty one in its place. Importing it needs its parent too."""
    if name not in sys.modules:
        _module(name.rpartition(".")[0])
        sys.modules[name] = ModuleType(name)
    return sys.modules[name]


for _path, _kind in _OLD_PATHS.items():
    _place, _, _name = f"optax_rms.{_path}".rpartition(".")
    setattr(_module(_place), _name, _kind)
