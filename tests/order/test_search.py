import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grain_robot.order import search


@given(st.lists(st.integers(0, 3), min_size=1, max_size=600))
def test_it_agrees_with_a_plain_search(gaps):
    entries = np.cumsum(gaps)
    values = np.arange(-1, entries[-1] + 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_SMALLEST", 16)
        found = search.Search(entries).count_up_to(values)
    assert found.tolist() == np.searchsorted(entries, values, side="right").tolist()
