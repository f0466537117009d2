"""The README's chart and table say what the benchmarks printed."""

import pytest

from benchmarks import chart
from tests.support import ROOT


def test_the_chart_is_drawn_from_the_kept_results():
    assert chart.CHART.read_text() == chart.chart()


@pytest.mark.parametrize("bar", chart.BARS, ids=lambda bar: bar.title)
def test_the_table_has_each_bar(bar):
    ours, theirs = chart.rates(bar)
    assert f"| {ours:,.0f} | {ours / theirs:.1f}x |" in (ROOT / "README.md").read_text()
