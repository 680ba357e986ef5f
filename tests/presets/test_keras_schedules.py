"""Keras's schedules, against rates recorded from Keras. `tests/peers` checks the recording."""

import numpy as np
import pytest
from recorded_runs import KERAS_SCHEDULES
from support import assert_close, steps

from optax_rms import presets
from optax_rms.presets._keras_schedules import SCHEDULES


@pytest.mark.parametrize("row", KERAS_SCHEDULES, ids=lambda row: row["class_name"])
def test_each_step_has_keras_s_rate(row):
    tx = presets.keras_rmsprop(row, rho=0.0, epsilon=0.0)  # so that a step is the rate
    assert_close(steps(tx, np.ones(len(row["rates"]))), np.array(row["rates"]))


def test_every_schedule_is_recorded():
    assert {row["class_name"] for row in KERAS_SCHEDULES} == SCHEDULES.keys()
