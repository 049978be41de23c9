"""Traversing and interpreting a jaxpr, including its calls and control flow."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from conformance.reference.jax_releases import (
    get_called_jaxpr,
    get_literal_value,
    get_scan_operand_counts,
    is_literal,
    split_closed_jaxpr,
)

Value = TypeVar("Value")


def iter_live_equations(closed_jaxpr: Any) -> Iterator[tuple[Any, ...]]:
    """Yield each equation that an output depends on.

    Each is a tuple of the enclosing equations, outermost first, and then the equation itself.
    """
    jaxpr, _ = split_closed_jaxpr(closed_jaxpr)
    live_variables = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if live_variables.isdisjoint(map(id, equation.outvars)):
            continue
        live_variables.update(map(id, equation.invars))
        yield (equation,)
        for parameter in equation.params.values():
            for body in parameter if isinstance(parameter, tuple) else [parameter]:
                if hasattr(body, "eqns"):
                    yield from ((equation, *inner_path) for inner_path in iter_live_equations(body))


class Semantics(Protocol[Value]):
    """Defines an interpreter's value type, and how an equation transforms values."""

    def wrap_constant(self, array: Any) -> Value: ...

    def apply(self, equation: Any, operands: list[Value]) -> list[Value]: ...

    def to_int(self, scalar: Value) -> int: ...

    def get_row(self, value: Value, index: int) -> Value: ...

    def stack(self, rows: list[Value]) -> Value: ...


class Interpreter(Generic[Value]):
    """Evaluates a jaxpr under the given Semantics."""

    def __init__(self, semantics: Semantics[Value]) -> None:
        self._semantics = semantics

    def run(self, closed_jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, constants = split_closed_jaxpr(closed_jaxpr)
        values = dict(
            zip(jaxpr.constvars, map(self._semantics.wrap_constant, constants), strict=True)
        )
        values |= zip(jaxpr.invars, arguments, strict=True)

        def read_variable(variable: Any) -> Value:
            literal = get_literal_value(variable)
            return values[variable] if literal is None else self._semantics.wrap_constant(literal)

        uses = [*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]
        last_use = {
            id(variable): index for index, variables in enumerate(uses) for variable in variables
        }
        for index, equation in enumerate(jaxpr.eqns):
            results = self._run_equation(equation, list(map(read_variable, equation.invars)))
            values |= zip(equation.outvars, results, strict=True)
            for variable in equation.invars:
                if last_use[id(variable)] == index and not is_literal(variable):
                    values.pop(variable, None)
        return list(map(read_variable, jaxpr.outvars))

    def _run_equation(self, equation: Any, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name
        parameters = equation.params
        if (body := get_called_jaxpr(equation)) is not None:
            return self.run(body, operands)
        if name == "cond":
            return self.run(
                parameters["branches"][self._semantics.to_int(operands[0])], operands[1:]
            )
        if name == "while":
            return self._run_while(operands, parameters)
        if name == "scan" and parameters["length"]:
            return self._run_scan(operands, parameters)
        return self._semantics.apply(equation, operands)

    def _run_while(self, operands: list[Value], parameters: dict[str, Any]) -> list[Value]:
        cond_end = parameters["cond_nconsts"]
        body_end = parameters["cond_nconsts"] + parameters["body_nconsts"]
        cond_constants = operands[:cond_end]
        body_constants = operands[cond_end:body_end]
        state = operands[body_end:]
        while self._semantics.to_int(self.run(parameters["cond_jaxpr"], cond_constants + state)[0]):
            state = self.run(parameters["body_jaxpr"], body_constants + state)
        return state

    def _run_scan(self, operands: list[Value], parameters: dict[str, Any]) -> list[Value]:
        constant_count, carry_count = get_scan_operand_counts(parameters)
        carry_end = constant_count + carry_count
        constants = operands[:constant_count]
        carry = operands[constant_count:carry_end]
        sequences = operands[carry_end:]
        order = slice(None, None, -1 if parameters["reverse"] else 1)
        step_outputs = []
        for index in range(parameters["length"])[order]:
            rows = [self._semantics.get_row(sequence, index) for sequence in sequences]
            results = self.run(parameters["jaxpr"], constants + carry + rows)
            carry = results[:carry_count]
            step_outputs.append(results[carry_count:])
        return carry + [
            self._semantics.stack(list(rows)) for rows in zip(*step_outputs[order], strict=True)
        ]
