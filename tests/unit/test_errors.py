import pytest

from conformance.errors import get_first_line


@pytest.mark.parametrize(
    ("message", "expected"), [(ValueError(), ""), ("\nfirst\nsecond", "first"), (OSError("a"), "a")]
)
def test_get_first_line_accepts_blank_and_multiline_messages(message, expected):
    assert get_first_line(message) == expected
