"""The jaxpr interpreter, which applies the lowering rule of each primitive."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from conformance.errors import UnsupportedError, get_first_line
from conformance.export.lowering import dtypes, graph, split_arrays, target
from conformance.export.lowering.diagnostics import DiagnosticCollector
from conformance.export.lowering.dimensions import is_empty
from conformance.export.lowering.dtypes import LoweringError
from conformance.export.lowering.equation import Equation
from conformance.export.lowering.provenance import Source, format_scope_name
from conformance.export.lowering.rules import integers, registry
from conformance.export.lowering.source_locations import UNKNOWN_FRAME, Frame, find_user_frame
from conformance.export.lowering.split_arrays import LoweredValue
from conformance.export.lowering.values import Value
from conformance.reference.jax_releases import (
    InconclusiveDimensionError,
    get_called_jaxpr,
    is_literal,
    split_closed_jaxpr,
)

# Errors propagate as values, so that an unsupported equation whose result is unused does not fail
# the export.
ValueOrError = LoweredValue | UnsupportedError | LoweringError
_EquationHandler = Callable[[Any, Sequence[ValueOrError]], Sequence[ValueOrError]]


class Interpreter:
    """Walks a jaxpr, and lowers each equation by its rule."""

    def __init__(self) -> None:
        # The names of the dtypes that were computed at a different bit width.
        self.resized_dtypes: set[str] = set()
        self.diagnostics = DiagnosticCollector()
        self._equation_counter = itertools.count()

    def call(
        self, jaxpr: Any, operands: Sequence[ValueOrError], frame: Frame = UNKNOWN_FRAME
    ) -> list[LoweredValue]:
        return _unwrap_values(
            _evaluate_jaxpr(jaxpr, operands, partial(self._lower_equation, enclosing=frame))
        )

    def _lower_equation(
        self, eqn: Any, operands: Sequence[ValueOrError], enclosing: Frame
    ) -> Sequence[ValueOrError]:
        name = eqn.primitive.name
        frame = find_user_frame(eqn, enclosing)
        if (body := get_called_jaxpr(eqn)) is not None:
            return _evaluate_jaxpr(body, operands, partial(self._lower_equation, enclosing=frame))
        source = Source(name, Path(frame.path).name, frame.line)
        try:
            with (
                graph.use_name_prefix(format_scope_name(next(self._equation_counter), source)),
                self.diagnostics.collect_at(frame),
            ):
                results = self._apply_rule(eqn, operands, partial(self.call, frame=frame))
        except UnsupportedError as error:
            failure = error
        except (LoweringError, InconclusiveDimensionError) as error:
            reason = get_first_line(error)
            # There is no user frame when the exported function is one of JAX's own.
            location = "" if frame == UNKNOWN_FRAME else f" ({frame})"
            message = (
                f"cannot lower {name} for {target.get_current_target().name}: {reason}{location}"
            )
            failure = UnsupportedError(message, "export")
        else:
            dtype_names = {str(variable.aval.dtype) for variable in eqn.outvars}
            self.resized_dtypes |= dtype_names & set(dtypes.WIDE_DTYPES)
            if name not in registry.EXACT_PRIMITIVES:
                self.resized_dtypes |= dtype_names & set(dtypes.HALF_PRECISION_DTYPES)
            return results
        # An effect, such as a write to a reference, can change the outputs without a data
        # dependency.
        if any(type(effect).__name__ not in registry.HARMLESS_EFFECTS for effect in eqn.effects):
            raise failure
        return [failure] * len(eqn.outvars)

    def _lower_inline(self, jaxpr: Any, operands: Sequence[ValueOrError]) -> list[LoweredValue]:
        def lower_equation(eqn: Any, operands: Sequence[ValueOrError]) -> Sequence[ValueOrError]:
            if (body := get_called_jaxpr(eqn)) is not None:
                return _evaluate_jaxpr(body, operands, lower_equation)
            return self._apply_rule(eqn, operands, self._lower_inline)

        return _unwrap_values(_evaluate_jaxpr(jaxpr, operands, lower_equation))

    def _apply_rule(
        self, eqn: Any, operands: Sequence[ValueOrError], call: Callable[..., list[LoweredValue]]
    ) -> Sequence[LoweredValue]:
        name = eqn.primitive.name
        values = _unwrap_values(operands)
        inputs = [v.aval for v in eqn.invars]
        outputs = [v.aval for v in eqn.outvars]
        equation = Equation(eqn.params, inputs, outputs, call, self._lower_inline)
        rule = registry.find_rule(name, equation)
        if all(is_empty(aval.shape) for aval in outputs) and not eqn.effects:
            return [split_arrays.zeros(aval.shape, aval.dtype) for aval in outputs]
        rule_result = rule(equation, *values)
        results = [rule_result] if isinstance(rule_result, LoweredValue) else rule_result
        return [
            integers.wrap_to_dtype(x, aval.dtype)
            if isinstance(x, Value) and name not in registry.EXACT_PRIMITIVES
            else x
            for x, aval in zip(results, outputs, strict=True)
        ]


def _evaluate_jaxpr(
    closed_jaxpr: Any, operands: Sequence[ValueOrError], lower_equation: _EquationHandler
) -> list[ValueOrError]:
    jaxpr, constants = split_closed_jaxpr(closed_jaxpr)
    environment = dict(zip(jaxpr.invars, operands, strict=True))
    for variable, array in zip(jaxpr.constvars, constants, strict=True):
        environment[variable] = lower_constant(array, variable.aval)

    def read_atom(atom: Any) -> ValueOrError:
        return lower_constant(atom.val, atom.aval) if is_literal(atom) else environment[atom]

    for eqn in jaxpr.eqns:
        environment.update(
            zip(eqn.outvars, lower_equation(eqn, list(map(read_atom, eqn.invars))), strict=True)
        )
    return list(map(read_atom, jaxpr.outvars))


def _unwrap_values(outcomes: Sequence[ValueOrError]) -> list[LoweredValue]:
    """Return `outcomes` as values, or raise the first error among them."""
    values = []
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
        values.append(outcome)
    return values


def lower_constant(array: Any, aval: Any) -> ValueOrError:
    """Return `array` as a constant value, or the error if its dtype or values are unsupported."""
    try:
        return split_arrays.build_constant(array, getattr(aval, "dtype", aval))
    except LoweringError as error:
        return error
