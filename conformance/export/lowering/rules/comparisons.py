"""Lowering rules for comparisons and `select_n`."""

from functools import partial

from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dtypes import BOOL, FLOAT
from conformance.export.lowering.equation import Rule, make_parameterless_rule
from conformance.export.lowering.values import Value


def _lower_ne(x: Value, y: Value) -> Value:
    # JAX tests for NaN with `x != x`, which a shader compiler may fold to false.
    return pw.is_nan(x) if x is y and x.dtype == FLOAT else pw.not_equal(x, y)


def _less_equal_total_order(x: Value, y: Value) -> Value:
    """Return `x <= y` in the total order of a sort, where NaN is the largest value."""
    result = pw.less_equal(x, y)
    if x.dtype != FLOAT:
        return result
    return pw.logical_or(pw.logical_and(result, pw.logical_not(pw.is_nan(x))), pw.is_nan(y))


def _lower_select_n(selector: Value, *cases: Value) -> Value:
    if selector.dtype == BOOL and len(cases) == 2:
        return pw.select(selector, cases[1], cases[0])
    result = cases[0]
    for index, case in enumerate(cases[1:], 1):
        result = pw.select(pw.less_equal(index, selector), case, result)
    return result


RULES: dict[str, Rule] = {
    "eq": make_parameterless_rule(pw.equal),
    "eq_to": lambda _eqn, x, y: pw.logical_and(
        _less_equal_total_order(x, y), _less_equal_total_order(y, x)
    ),
    "ge": make_parameterless_rule(partial(pw.compare, "GreaterEqual")),
    "gt": make_parameterless_rule(partial(pw.compare, "Greater")),
    "le": make_parameterless_rule(pw.less_equal),
    "le_to": make_parameterless_rule(_less_equal_total_order),
    "lt": make_parameterless_rule(pw.less),
    "lt_to": lambda _eqn, x, y: pw.logical_not(_less_equal_total_order(y, x)),
    "ne": make_parameterless_rule(_lower_ne),
    "select_n": make_parameterless_rule(_lower_select_n),
}
