import pytest

from ppmq.protocol.times import parse_duration_ns


@pytest.mark.parametrize(("text", "hours"), [("90d", 2160), ("2w", 336), ("1w1d1h", 193), ("0.5d", 12)])
def test_a_duration_may_have_days_and_weeks(text, hours):
    assert parse_duration_ns(text) == hours * 3600 * 10**9


@pytest.mark.parametrize("text", ["1y", "1mm", "d", "9999w"])
def test_months_years_and_ages_are_no_durations(text):
    with pytest.raises(ValueError, match=r"duration|100 years"):
        parse_duration_ns(text)
