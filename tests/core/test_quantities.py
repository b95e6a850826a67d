import pytest

from nbkit import DataError
from nbkit.core.quantities import format_count, format_percent, parse_count, parse_number

WRITTEN = {"25%": 0.25, " 25 % ": 0.25, "1e-3": 0.001, "1.4T": 1.4e12, "1,4T": 1.4e12, "300b tokens": 3e11}
WRITTEN |= {
    "0,25": 0.25,
    "0,125": 0.125,
    "1,234,567": 1234567,
    "1.234,5": 1234.5,
    "1\u00a0000": 1000,
    ".5": 0.5,
}


@pytest.mark.parametrize(("text", "value"), WRITTEN.items())
def test_numbers_as_people_write_them(text, value):
    assert parse_number(text, "here") == value


@pytest.mark.parametrize(
    "value", ["", "nan", "1e999", "1.2.3", "12 34", "3 apples", True, None, [1], 10**400]
)
def test_what_is_no_number_is_refused(value):
    with pytest.raises(DataError, match=r"here: .* not a finite number"):
        parse_number(value, "here")


def test_an_ambiguous_comma_is_refused_unless_the_file_settles_it():
    with pytest.raises(DataError, match="thousands or decimals"):
        parse_number("1,400", "here")
    assert [parse_number("1,400", "here", decimal=mark) for mark in ".,"] == [1400, 1.4]


def test_counts():
    assert parse_count("4.1B", "here") == 4_100_000_000
    with pytest.raises(DataError, match="whole number"):
        parse_count("1.5", "here")
    assert [format_count(n) for n in (12, 12_500, 999_999, 1.4e12)] == ["12", "12.5K", "1M", "1.4T"]


def test_a_share_has_three_digits_however_small():
    written = [format_percent(share) for share in (0, 1, 0.4, 0.12549, 3.1e-7)]
    assert written == ["0%", "100%", "40%", "12.5%", "0.000031%"]
