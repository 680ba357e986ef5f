"""optax's Muon, told which axes to use. By default it leaves all but matrices to Adam."""

import jax
import optax


def muon(learning_rate, momentum=0.95):
    def axes(w):
        inputs, outputs = tuple(range(w.ndim - 1)), w.ndim - 1
        return optax.contrib.MuonDimensionNumbers(inputs, outputs) if w.ndim > 1 else None

    return optax.contrib.muon(
        learning_rate,
        beta=momentum,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(axes, params),
    )
