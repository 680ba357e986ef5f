"""Pickles name modules, so a class of a state cannot move without an entry in `_old_paths.py`."""

import io
import pickle
import subprocess
import sys

import jax
import pytest
from saved_runs import DATA, RUNS, inputs
from support import ALL, slow

from optax_rms import minimize, read_state

OPEN_THEM_ALL = """
import pathlib, pickle, sys, zipfile

data = pathlib.Path(sys.argv[1])
files = list(data.glob("velocity/*"))
files += [run / "pickle" for zipped in data.glob("*.zip") for run in zipfile.Path(zipped).iterdir()]
files.sort(key=lambda file: b"optax_rms._rules" not in file.read_bytes())  # the deepest path first
print(len([pickle.loads(file.read_bytes()) for file in files]))
"""


@slow
def test_every_pickle_opens_in_a_process_that_has_imported_nothing():
    done = subprocess.run([sys.executable, "-c", OPEN_THEM_ALL, DATA], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert int(done.stdout) >= 40


@pytest.mark.parametrize("version", [1, 2])
def test_momentum_without_the_rate_opens(version):
    state = pickle.loads((DATA / f"velocity/format{version}.pickle").read_bytes())
    assert read_state(state) == pytest.approx({"mean_square": 1, "momentum": -2})


def test_the_paths_that_new_pickles_name():
    """If this fails, add each path that has gone to `_old_paths.py`, and then change it here."""
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    states = [jax.eval_shape(make(0.1).init, 0.0) for make in ALL.values()]
    states += [jax.eval_shape(RUNS[name]().init, inputs(name)[0]) for name in RUNS]
    states += [jax.eval_shape(lambda x: x, minimize(lambda w: w * w, 1.0))]
    Noting(io.BytesIO(pickle.dumps(jax.tree.map(lambda _: 0, states)))).load()
    assert {path.removeprefix("optax_rms.") for path in named if path.startswith("optax_rms")} == {
        "_minimize.result.Result",
        "_minimize.check.status.Status",
        "_optimizers.compensation.api.CompensationState",
        "_optimizers.kronecker_rmsprop.state.KroneckerRmsState",
        "_optimizers.kronecker_rprop.state.KroneckerRpropState",
        "_optimizers.matrix_rprop.state.MatrixState",
        "_optimizers.rmsprop.state.ScaleByVarianceState",
        "_optimizers.rmsprop.state.VelocityState",
        "_optimizers.rprop.formulas.Shrink",
        "_optimizers.rprop.state.ForwardState",
        "_optimizers.rprop.state.ReturningState",
        "_optimizers.rprop.state.UndoingState",
        "_optimizers.smorms3.api.Smorms3State",
        "_storage.floats.Grid8",
        "_storage.floats.Signed16",
        "_storage.floats.Unsigned16",
        "_storage.step_sizes.Packed16",
    }
