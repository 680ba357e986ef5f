"""The manual's figures for the accuracy of compact state."""

import re
from pathlib import Path

import pytest
from compact_accuracy import STREAMS, ordinary, step_ratios

MANUAL = (Path(__file__).parents[2] / "docs/precision.md").read_text("utf-8")


@pytest.mark.parametrize("name", STREAMS)
def test_the_manual_s_figures_for_8_bits(name):
    """Its column for a decay of 0.99, since the runs for 0.999 are ten times as long."""
    cell = re.search(rf"^\| {re.escape(name)} \|.*?\|(.*?)\|", MANUAL, re.M)[1]
    stream, options = STREAMS[name]
    ratios = step_ratios("8bit", 0.99, stream, **options)
    actual = [*ratios[-1], ratios[:, 0].min(), ratios[:, 1].max()]
    assert actual == pytest.approx([float(x) for x in re.findall(r"[\d.]+", cell)], abs=0.011)


@pytest.mark.parametrize("options", [{}, {"centered": True}, {"bias_correction": True}], ids=str)
def test_16_bits_stay_within_2_percent(options):
    low, high = step_ratios("16bit", 0.999, ordinary, **options)[-1]
    assert 0.975 <= low < high <= 1.025  # as the manual rounds them
