"""Between random spellings of one rule, a state takes the same next steps or is refused."""

import re
from collections import Counter
from functools import partial

import jax
import numpy as np
import optax
from support import slow, tree

from optax_rms import rmsprop
from optax_rms.interop import convert_state

PARAMS, RATE, CASES = tree(), 0.125, 60
GRADS = [tree(seed=seed) for seed in range(2, 12)]
CHOICES = {
    "rate": ["number", "number", "schedule", "injected", "injected schedule", "later stage"],
    "lr_in_momentum": [True, True, False],
    "before": [None, "clip"],
    "wrapper": [None, None, "guard", "partition"],
}


def draw(rng):
    return {name: values[rng.integers(len(values))] for name, values in CHOICES.items()}


def build(spelling, rate, accumulates):
    """Whatever the spelling, it takes the same steps for the same `rate`."""
    make = partial(rmsprop, momentum=0.9, lr_in_momentum=spelling["lr_in_momentum"])
    tx = {
        "number": lambda: make(rate(0)),
        "schedule": lambda: make(rate),
        "injected": lambda: optax.inject_hyperparams(make)(rate(0)),
        "injected schedule": lambda: optax.inject_hyperparams(make)(rate),
        "later stage": lambda: optax.chain(make(None), optax.scale(-rate(0))),
    }[spelling["rate"]]()
    tx = optax.chain(optax.clip(99.0), tx) if spelling["before"] else tx
    if spelling["wrapper"] == "partition":
        tx = optax.partition({"x": tx, "y": tx}, {"bias": "x", "kernel": "y"})
    tx = optax.apply_if_finite(tx, 3) if spelling["wrapper"] == "guard" else tx
    return optax.MultiSteps(tx, 2) if accumulates else tx


def run(tx, state, grads):
    updates, update = [], jax.jit(tx.update)
    for grad in grads:
        step, state = update(grad, state, PARAMS)
        updates.append(step["kernel"])
    return np.array(updates), state


def attempt(seed):
    """The outcome, and whether the case is so ordinary that it must be accepted."""
    rng = np.random.default_rng(seed)
    old, new, accumulates = draw(rng), draw(rng), rng.random() < 0.3
    # The rate falls just after the move, so a schedule that resumes elsewhere takes other steps.
    move = 3 if accumulates else 6
    falls = all("schedule" in side["rate"] for side in (old, new))
    falls &= old["lr_in_momentum"] == new["lr_in_momentum"]

    def rate(count):
        return RATE / (1 + falls * (count > move))

    first, second = (build(side, rate, accumulates) for side in (old, new))
    _, state = run(first, first.init(PARAMS), GRADS[:6])
    options = {}
    if old["lr_in_momentum"] != new["lr_in_momentum"] and rng.random() < 0.7:
        options["learning_rate"] = RATE
    if "injected" in old["rate"] and rng.random() < 0.7:
        options["settings"] = "like"
    is_ordinary = (
        ("learning_rate" in options or old["lr_in_momentum"] == new["lr_in_momentum"])
        and ("settings" in options or "injected" not in old["rate"] or old["rate"] == new["rate"])
        and not any(side["rate"] == "later stage" and side["lr_in_momentum"] for side in (old, new))
        and ("schedule" not in old["rate"] or new["rate"] not in ("number", "later stage"))
        and (old["wrapper"] != "guard" or new["wrapper"] == "guard")
    )
    try:
        converted = convert_state(state, second.init(PARAMS), **options)
    except ValueError as error:
        has_advice = re.search("[Pp]ass |Build like|`.*convert_state", str(error))
        return "refused" if has_advice else str(error), is_ordinary
    actual, expected = run(second, converted, GRADS[6:])[0], run(first, state, GRADS[6:])[0]
    return "right" if np.allclose(actual, expected, rtol=1e-4, atol=1e-6) else "wrong", is_ordinary


@slow
def test_a_conversion_takes_the_next_steps_or_says_what_to_pass():
    outcomes = {seed: attempt(seed) for seed in range(CASES)}
    counts = Counter(outcomes.values())
    print(counts)
    allowed = [("right", True), ("right", False), ("refused", False)]
    assert not {seed: outcome for seed, outcome in outcomes.items() if outcome not in allowed}
    assert counts["right", True] >= CASES / 4 and counts["refused", False] >= CASES / 10
