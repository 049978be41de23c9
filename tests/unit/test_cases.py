import pytest

from conformance import case


def test_decorated_case_is_callable():
    declared = case(sizes={"n": range(1, 3), "m": 4})(lambda n, m: (abs, (n * m,)))
    assert declared.sizes == {"n": [1, 2], "m": [4]}
    assert declared(n=2, m=4) == (abs, (8,))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "missing a required argument: 'n'"),
        ({"sizes": {"n": [1], "m": [1]}}, "unexpected keyword argument 'm'"),
        ({"sizes": {"n": []}}, "would never run"),
        ({"sizes": {"n": [1.5]}}, "must be integers"),
        ({"sizes": {"n": [1]}, "rtol": float("nan")}, "rtol must be a finite number"),
        ({"sizes": {"n": [1]}, "ranges": {"x": (2, 1)}}, "must be \\(low, high\\)"),
    ],
)
def test_case_rejects_invalid_declaration(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        case(**options)(lambda n: None)
