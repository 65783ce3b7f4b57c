"""Axes and marks."""

import math
import xml.etree.ElementTree as ET

import pytest

from ampexplore.view.chart import Chart, counting_axis, linear_axis, logarithmic_axis


@pytest.mark.parametrize(
    ("axis", "labels"),
    [
        (linear_axis(0, 0.33), ["0", "0.05", "0.1", "0.15", "0.2", "0.25", "0.3"]),
        (linear_axis(-17, -0.02), ["-15", "-10", "-5"]),
        (linear_axis(2.5, 2.5), ["2.5"]),
        (linear_axis(-1e308, 1e308), ["-1e+308", "1e+308"]),
        (counting_axis(0, 2), ["0", "1", "2"]),
        (counting_axis(900, 4100), ["1,000", "1,500", "2,000", "2,500", "3,000", "3,500", "4,000"]),
        (counting_axis(7, 7), ["7"]),
        (logarithmic_axis(-3, 0), ["0", "1", "1e-1", "1e-2"]),
    ],
)
def test_ticks_are_round_and_within_the_range(axis, labels):
    assert list(axis.ticks.values()) == labels


def test_a_value_beyond_an_axis_lies_at_its_end():
    axis = logarithmic_axis(-4, 0)
    fractions = [axis.fraction(value) for value in (0, 1e-9, 1e-3, 1, math.inf, math.nan)]
    assert fractions == pytest.approx([0, 0, 0.25, 1, 1, 1])


def test_marks_lie_at_their_values_and_any_name_gives_valid_xml():
    chart = Chart("errors", counting_axis(0, 10), linear_axis(0, 1), (300, 200))
    chart.curve([(0, 0), (5, 0.5), (10, 1)], "red", tooltip="<b>&\x00")
    curve = ET.fromstring(chart.standalone()).find("{*}polyline")
    corners = [tuple(map(float, corner.split(","))) for corner in curve.get("points").split()]
    middle = ((chart.left + chart.right) / 2, (chart.top + chart.bottom) / 2)
    assert corners == [(chart.left, chart.bottom), middle, (chart.right, chart.top)]
    assert curve.find("{*}title").text == "<b>&?"
