import os

import pytest
from frameworks import keras_in_float64

os.environ["KERAS_BACKEND"] = os.environ["DDE_BACKEND"] = "jax"


@pytest.fixture
def keras64(x64):
    with keras_in_float64():
        yield
