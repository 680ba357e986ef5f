"""The manual's figures for the accuracy of compact state."""

import re
from pathlib import Path

import pytest

from benchmarks.compact_accuracy import STREAMS, ordinary, step_ratios

MANUAL = " ".join((Path(__file__).parents[2] / "docs/precision.md").read_text("utf-8").split())
COARSE, FALLING = ["From 1e3 to 1e8"], ["A fall, 10 times", "A fall, 1,000 times"]
FALLING += ["From a mean square of 1"]
RESONANT, STEADY = ["A period of 89 steps", "A period of 144 steps"], ["Centered, steady to 0.1%"]


def figures(pattern):
    return [float(x) for x in re.search(pattern.replace("#", r"([\d.]+\d|\d)"), MANUAL).groups()]


def extremes(names, decay=0.99):
    """The least and the greatest ratio of an 8-bit step to a full one, in any part of a run."""
    runs = [step_ratios("8bit", decay, STREAMS[name][0], **STREAMS[name][1]) for name in names]
    return min(run[:, 0].min() for run in runs), max(run[:, 1].max() for run in runs)


def test_8_bits_on_ordinary_gradients():
    low, high = extremes(STREAMS.keys() - {*COARSE, *FALLING, *RESONANT, *STEADY})
    assert [low, high] == pytest.approx(figures("8-bit steps within # to # times"), abs=0.05)


def test_8_bits_on_huge_gradients():
    assert extremes(COARSE) == pytest.approx(figures("above 1e3, within # to #"), abs=0.05)


def test_8_bits_after_a_fall():
    assert [extremes(FALLING)[1]] == pytest.approx(figures("up to # times too long"), abs=0.05)


def test_8_bits_on_periodic_data():
    found = extremes(RESONANT, 0.999)
    assert found == pytest.approx(figures("steps are # to # times the full"), abs=0.05)


def test_8_bits_on_a_steady_gradient():
    assert [extremes(STEADY)[0]] == pytest.approx(figures("as little as # times"), abs=0.05)


@pytest.mark.parametrize("options", [{}, {"centered": True}, {"bias_correction": True}], ids=str)
def test_16_bits_stay_within_2_percent(options):
    low, high = step_ratios("16bit", 0.999, ordinary, **options)[-1]
    assert 0.975 <= low < high <= 1.025  # as the manual rounds them
