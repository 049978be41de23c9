"""Render a program as Python source that does not depend on the generator."""

import json
import math
import re
from typing import Any

from conformance.fuzzing.generator.program import FLOAT, Program, Value
from conformance.report.reproducers import render_template

_TIES = (0, 0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5)
# Floats that overflow exp or float16, and odd integers that float32 cannot represent.
_LARGE_FLOATS = (100, -100, 1e4, -7e4, 1e6, -3e7)
_LARGE_INTEGERS = (2**24 + 1, -(2**24) - 3, 2**29 + 1)
_NONFINITE = ("np.nan", "np.inf", "-np.inf", 0, 1)
_TEMPLATE_DIRECTORY = "fuzzing/generator"
_IMPORTS = {
    "jax": "import jax",
    "jnp": "import jax.numpy as jnp",
    "np": "import numpy as np",
    "lax": "from jax import lax",
    "special": "from jax.scipy import special",
}


def render_case_source(program: Program, name: str, docstring: str = "A generated program.") -> str:
    """Return a case file that defines `program` as the case `name`. `docstring` may be any text."""
    variables = _build_template_variables(program)
    # The generated function `data` always needs NumPy.
    used_modules = {"np", *re.findall(r"(?<![\w.])(\w+)\.", " ".join(variables["statements"]))}
    imports = [line for module, line in _IMPORTS.items() if module in used_modules]
    escaped_docstring = "\n".join(json.dumps(line)[1:-1] for line in docstring.split("\n"))
    return render_template(
        f"{_TEMPLATE_DIRECTORY}/case.py.jinja",
        name=name,
        docstring=escaped_docstring,
        imports=imports,
        **variables,
    )


def render_function_source(program: Program) -> str:
    """Return Python source that defines `fn` and `arguments`, as a reproducer expects."""
    return render_template(
        f"{_TEMPLATE_DIRECTORY}/function.py.jinja", **_build_template_variables(program)
    )


def _build_template_variables(program: Program) -> dict[str, Any]:
    inputs = [value for value in program.data_values if not value.is_constant]
    constants = [value for value in program.data_values if value.is_constant]
    assignments = []
    for statement in program.statements:
        expression = statement.template.format(*(value.name for value in statement.operands))
        assignments.append(f"{statement.result.name} = {expression}")
    return {
        "size": program.size,
        "inputs": {value.name: _format_data_call(value) for value in inputs},
        "constants": {value.name: _format_data_call(value) for value in constants},
        "statements": assignments,
        "outputs": [value.name for value in program.outputs],
    }


def _format_data_call(value: Value) -> str:
    """Return the source of the call to `data` (see data.py.jinja) that creates `value`."""
    trailing_comma = "," if value.rank == 1 else ""
    shape = f"({', '.join(map(str, value.shape))}{trailing_comma})"
    is_float = value.dtype == FLOAT
    low, high = (
        f"{bound:.4g}" if is_float else str(round(bound)) for bound in (value.low, value.high)
    )
    edge_values = ", ".join(map(str, _list_edge_values(value)))
    edges_argument = f", [{edge_values}]" if edge_values else ""
    return f'data({value.seed}, {shape}, "{value.dtype}", {low}, {high}{edges_argument})'


def _list_edge_values(value: Value) -> tuple[object, ...]:
    if value.edge_kind == "ties":
        ties = (tie for tie in _TIES if value.dtype == FLOAT or tie == math.floor(tie))
        return tuple(tie for tie in ties if value.low <= tie <= value.high)
    if value.edge_kind == "large":
        return _LARGE_FLOATS if value.dtype == FLOAT else _LARGE_INTEGERS
    return _NONFINITE if value.edge_kind else ()
