"""Conversion of a case's jaxpr to one Python statement per equation, with variable values."""

import enum
import itertools
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conformance.artifacts import Tensors
from conformance.export.lowering.source_locations import UNKNOWN_FRAME, Frame, find_user_frame
from conformance.reference.jax_releases import (
    bind_equation,
    get_called_jaxpr,
    get_literal_value,
    get_scan_operand_counts,
    split_closed_jaxpr,
)
from conformance.reference.program import build_program


class _UnrepresentableError(Exception):
    """A parameter, such as a Python function, cannot be represented as source text."""


@dataclass
class _NamedEquation:
    """One equation, with the names of its operands and its results."""

    equation: Any
    inputs: list[str]
    outputs: list[str]
    frame: Frame


@dataclass
class _StatementDependencies:
    """The imports, function definitions and constants that one statement requires."""

    imports: set[str] = field(default_factory=set)
    definitions: list[str] = field(default_factory=list)
    constants: list[str] = field(default_factory=list)


def build_equation_graph(case: dict[str, Any], inputs: Tensors) -> dict[str, Any]:
    """Evaluate the jaxpr of `case` on `inputs`, and return its statements and values."""
    program = build_program(**case)
    writer = _StatementWriter()
    named_equations: list[_NamedEquation] = []
    input_names = [writer.generate_name("x") for _ in inputs]
    output_names = writer.flatten(
        jax.make_jaxpr(program.call_flat)(*program.specs),
        input_names,
        UNKNOWN_FRAME,
        named_equations,
    )
    values = dict(zip(input_names, map(jnp.array, inputs.values()), strict=True)) | writer.constants
    with jax.disable_jit():
        for named_equation in named_equations:
            results = bind_equation(
                named_equation.equation, [values[name] for name in named_equation.inputs]
            )
            values |= zip(named_equation.outputs, results, strict=True)
    nodes = [writer.build_node(named_equation) for named_equation in named_equations]
    arrays = {name: x for name, x in (values | writer.constants).items() if _is_numeric_array(x)}
    return {
        "nodes": nodes,
        "outputs": output_names,
        "constants": list(writer.constants),
        "values": {name: np.asarray(array) for name, array in arrays.items()},
        "x64": program.case.x64,
    }


def _is_numeric_array(value: Any) -> bool:
    return isinstance(getattr(value, "dtype", None), np.dtype) and value.dtype != jax.dtypes.float0


class _StatementWriter:
    """Writes a jaxpr's equations as Python statements."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self._name_counter = itertools.count()

    def generate_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._name_counter)}"

    def flatten(
        self,
        closed_jaxpr: Any,
        arguments: list[str],
        enclosing_frame: Frame,
        named_equations: list[_NamedEquation],
    ) -> list[str]:
        """Append the equations to `named_equations`, inlining calls. Return the result names."""
        jaxpr, constants = split_closed_jaxpr(closed_jaxpr)
        names = dict(zip(jaxpr.constvars, map(self._add_constant, constants), strict=True))
        names |= zip(jaxpr.invars, arguments, strict=True)

        def get_name(variable: Any) -> str:
            literal = get_literal_value(variable)
            return names[variable] if literal is None else self._add_constant(literal)

        for equation in jaxpr.eqns:
            operands = list(map(get_name, equation.invars))
            frame = find_user_frame(equation, enclosing_frame)
            if (body := get_called_jaxpr(equation)) is not None:
                results = self.flatten(body, operands, frame, named_equations)
            else:
                results = [self.generate_name("v") for _ in equation.outvars]
                named_equations.append(_NamedEquation(equation, operands, results, frame))
            names |= zip(equation.outvars, results, strict=True)
        return list(map(get_name, jaxpr.outvars))

    def build_node(self, named_equation: _NamedEquation) -> dict[str, Any]:
        dependencies = _StatementDependencies()
        try:
            statement = self._format_statement(named_equation, dependencies)
        except _UnrepresentableError:
            statement = None
        location = f"{Path(named_equation.frame.path).name}:{named_equation.frame.line}"
        return {
            "op": named_equation.equation.primitive.name,
            "inputs": named_equation.inputs + dependencies.constants,
            "outputs": named_equation.outputs,
            "source": None if named_equation.frame == UNKNOWN_FRAME else location,
            "statement": statement,
            "definitions": dependencies.definitions,
            "imports": sorted(dependencies.imports),
        }

    def _add_constant(self, value: Any) -> str:
        name = self.generate_name("c")
        self.constants[name] = jnp.asarray(value)
        return name

    def _format_statement(
        self, named_equation: _NamedEquation, dependencies: _StatementDependencies
    ) -> str:
        primitive = named_equation.equation.primitive
        if primitive.name == "scan":
            return self._format_scan(named_equation, dependencies)
        parameters = [
            f"{k}={self._format_value(v, dependencies)}"
            for k, v in named_equation.equation.params.items()
        ]
        primitive_name = _import_primitive(primitive, dependencies)
        call = f"{primitive_name}.bind({', '.join(named_equation.inputs + parameters)})"
        results = ", ".join(named_equation.outputs)
        return f"[{results}] = {call}" if primitive.multiple_results else f"{results} = {call}"

    def _format_scan(
        self, named_equation: _NamedEquation, dependencies: _StatementDependencies
    ) -> str:
        """Format a scan as a `lax.scan` call, since its parameters have no source form."""
        params = named_equation.equation.params
        const_count, carry_count = get_scan_operand_counts(params)
        consts, carry, sequences = (
            f"[{', '.join(named_equation.inputs[part])}]"
            for part in (
                slice(const_count),
                slice(const_count, const_count + carry_count),
                slice(const_count + carry_count, None),
            )
        )
        results = (
            f"{self._define_function(params['jaxpr'], dependencies)}(*{consts}, *carry, *rows)"
        )
        body = f"lambda carry, rows: ((ends := {results})[:{carry_count}], ends[{carry_count}:])"
        carry_targets = ", ".join(named_equation.outputs[:carry_count])
        stacked_targets = ", ".join(named_equation.outputs[carry_count:])
        call = f"lax.scan({body}, {carry}, {sequences}, {params['length']}, {params['reverse']})"
        return f"[{carry_targets}], [{stacked_targets}] = {call}"

    def _format_value(self, value: Any, dependencies: _StatementDependencies) -> str:
        if isinstance(value, enum.Enum):
            return f"{_import_class(type(value), dependencies)}.{value.name}"
        if isinstance(value, np.generic):
            return self._format_value(value.item(), dependencies)
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or isinstance(value, bool | int | float | str):
            return repr(value)
        if isinstance(value, np.dtype):
            return f"jnp.dtype('{value.name}')"
        if isinstance(value, jax.sharding.Sharding):
            return "None"
        if hasattr(value, "eqns"):
            return self._format_nested_jaxpr(value, dependencies)
        if not isinstance(value, tuple | list | frozenset):
            raise _UnrepresentableError
        items = ", ".join(self._format_value(item, dependencies) for item in value)
        if hasattr(value, "_fields"):
            return f"{_import_class(type(value), dependencies)}({items})"
        if isinstance(value, tuple):
            return f"({items},)" if len(value) == 1 else f"({items})"
        return f"[{items}]" if isinstance(value, list) else f"frozenset([{items}])"

    def _define_function(self, closed_jaxpr: Any, dependencies: _StatementDependencies) -> str:
        """Define a function that computes a jaxpr, and return its name."""
        jaxpr, _ = split_closed_jaxpr(closed_jaxpr)
        function_name = self.generate_name("body")
        existing_constants = set(self.constants)
        arguments = [self.generate_name("a") for _ in jaxpr.invars]
        named_equations: list[_NamedEquation] = []
        results = self.flatten(closed_jaxpr, arguments, UNKNOWN_FRAME, named_equations)
        dependencies.constants += [
            name for name in self.constants if name not in existing_constants
        ]
        lines = [
            *(
                self._format_statement(named_equation, dependencies)
                for named_equation in named_equations
            ),
            f"return [{', '.join(results)}]",
        ]
        dependencies.definitions.append(
            "\n    ".join([f"def {function_name}({', '.join(arguments)}):", *lines])
        )
        return function_name

    def _format_nested_jaxpr(self, closed_jaxpr: Any, dependencies: _StatementDependencies) -> str:
        """Return an expression that traces a nested jaxpr, such as a loop body."""
        jaxpr, _ = split_closed_jaxpr(closed_jaxpr)
        function = self._define_function(closed_jaxpr, dependencies)
        specs = ", ".join(
            f"jax.ShapeDtypeStruct({variable.aval.shape}, "
            f"{self._format_value(variable.aval.dtype, dependencies)})"
            for variable in jaxpr.invars
        )
        return f"jax.make_jaxpr({function})({specs})" + (
            "" if jaxpr is not closed_jaxpr else ".jaxpr"
        )


def _import_class(value_type: type, dependencies: _StatementDependencies) -> str:
    if getattr(jax.lax, value_type.__name__, None) is value_type:
        return f"lax.{value_type.__name__}"
    dependencies.imports.add(f"import {value_type.__module__}")
    return f"{value_type.__module__}.{value_type.__qualname__}"


def _import_primitive(primitive: Any, dependencies: _StatementDependencies) -> str:
    for name, module in [("lax", jax.lax), *list(sys.modules.items())]:
        if name == "lax" or name.startswith("jax._src."):
            for attribute, value in vars(module).items():
                if value is primitive:
                    alias = name.replace(".", "_")
                    if name != "lax":
                        dependencies.imports.add(f"import {name} as {alias}")
                    return f"{alias}.{attribute}"
    raise _UnrepresentableError
