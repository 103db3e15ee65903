"""Parsing and formatting of quantities with units."""

import pytest
from hypothesis import given, strategies as st

from squall_core.config.units import TIME


@given(st.floats(1e-9, 1e7), st.sampled_from(list(TIME.units)))
def test_duration_round_trips_through_its_stored_form(magnitude, unit):
    seconds = TIME.parse(f"{magnitude}{unit}")
    assert TIME.parse(TIME.format(seconds)) == pytest.approx(seconds, rel=1e-11)
