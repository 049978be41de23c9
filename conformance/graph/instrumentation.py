"""Giving each op of a graph the random errors of the error model. See docs/noise.md."""

from collections.abc import Collection, Iterable
from functools import partial, reduce
from typing import Generic

import numpy as np

from conformance.compare.error_model import (
    ACTIVATIONS_MODE,
    DYNAMIC_QUANTIZATION_ERROR,
    Amplitudes,
    OpKind,
    compute_amplitudes,
)
from conformance.compare.precision import PRECISION_BY_DTYPE
from conformance.graph.dataflow import SHAPE_OPS
from conformance.graph.editing import FLOAT_DTYPES, GraphEditor, Operation, Tensor
from conformance.graph.op_kinds import get_op_kind, normalize_op_name
from conformance.graph.random_errors import ErrorBuilder

_MIN_TERM_COUNT = 16
_SHAPE_OPS = frozenset(map(normalize_op_name, SHAPE_OPS))
_STEP_OPS = ("ceil", "floor", "floordiv", "round", "sign")
# On constants, these may compute shapes. Their error is added where an op with errors reads them.
_DEFERRED_KINDS = (OpKind.IEEE, OpKind.ROOT, OpKind.REDUCTION, OpKind.OPAQUE)


class Instrumenter(Generic[Tensor]):
    """Appends each op of a graph to `editor`, with rounding errors. Ops must come in order."""

    def __init__(
        self,
        editor: GraphEditor[Tensor],
        rounding_modes: Collection[str],
        variables: Collection[Tensor],
        random: np.random.Generator,
    ) -> None:
        self._editor = editor
        self._errors = ErrorBuilder(editor, random)
        self._rounding_modes = rounding_modes
        # The tensors that depend on the values of the model's inputs.
        self.variables = set(variables)
        # The constants whose rounding error is deferred.
        self._computed_constants: set[Tensor] = set()
        # The floats that need no test of whether they are exact, which doubles an op's cost.
        self._inexact_tensors: set[Tensor] = set()

    def add_operation(self, operation: Operation[Tensor]) -> bool:
        """Append `operation` with its errors. If it has none, append nothing and return False."""
        amplitudes = self._track_results(operation)
        is_role_rounded = operation.role == "hidden" or ACTIVATIONS_MODE in self._rounding_modes
        # The rounding of a stored integer weight is measured by replacing it.
        is_stored = operation.role == "dequantize" and self.variables.isdisjoint(operation.results)
        role = operation.role if is_role_rounded and not is_stored else None
        if amplitudes == Amplitudes() and role is None:
            return False

        operands = list(operation.operands)
        if role in ("quantize", "hidden") and self._is_float(operands[0]):
            half_step = self._add_half_step(operands[0])
            operands[0] = self._errors.add_errors(operands[0], absolute=half_step)
        operand_error, result_error = self._add_relative_errors(operation, amplitudes)
        for index, operand in enumerate(operands):
            original = operation.operands[index]
            if original in self._computed_constants and amplitudes.relative:
                operands[index] = (
                    operand if amplitudes.coordinate else self._round_constant(operand)
                )
            elif (
                original in self.variables and self._is_float(operand) and operand_error is not None
            ):
                operands[index] = self._errors.add_errors(operand, operand_error)
        results = self._editor.add_current_op(operands)
        for result, original in zip(results, operation.results, strict=True):
            if role == "dequantize":
                result = self._errors.add_errors(result, absolute=self._add_half_step(result))
            elif amplitudes.relative and self._is_float(result):
                result = self._add_result_errors(operation, result, amplitudes, result_error)
            self._editor.rename(result, original)
        return True

    def _track_results(self, operation: Operation[Tensor]) -> Amplitudes:
        """Record what is known of the results of `operation`, and return its errors."""
        name = normalize_op_name(operation.op)
        operands = () if name in _SHAPE_OPS else operation.operands
        is_variable = operation.has_implicit_operands or not self.variables.isdisjoint(operands)
        if is_variable:
            self.variables.update(operation.results)
        float_results = list(filter(self._is_float, operation.results))
        if not (float_results and operands) or name in _STEP_OPS:
            return Amplitudes()
        dtype = str(self._editor.get_dtype(float_results[0]))
        kind = operation.kind or get_op_kind(operation.op)
        if name in ("cast", "castlike") and self._is_float(operands[0]):
            operand_precision = PRECISION_BY_DTYPE[str(self._editor.get_dtype(operands[0]))]
            kind = OpKind.IEEE if PRECISION_BY_DTYPE[dtype] > operand_precision else kind
        is_moved_constant = kind is OpKind.EXACT and not self._computed_constants.isdisjoint(
            operands
        )
        if not is_variable and (kind in _DEFERRED_KINDS or is_moved_constant):
            self._computed_constants.update(float_results)
            return Amplitudes()
        amplitudes = compute_amplitudes(kind, dtype, self._rounding_modes)
        if kind is OpKind.EXACT:
            # A selection, such as a pad or a mask, may keep exact values.
            float_operands = {operand for operand in operands if self._is_float(operand)}
            is_inexact = bool(float_operands) and float_operands <= self._inexact_tensors
        else:
            is_inexact = not self._can_be_exact(operation, amplitudes)
        if is_inexact:
            self._inexact_tensors.update(float_results)
        return amplitudes

    def _can_be_exact(self, operation: Operation[Tensor], amplitudes: Amplitudes) -> bool:
        return amplitudes.can_be_exact and self._inexact_tensors.isdisjoint(operation.operands)

    def _is_float(self, tensor: Tensor) -> bool:
        return self._editor.get_dtype(tensor) in FLOAT_DTYPES

    def _add_float(self, value: float) -> Tensor:
        return self._editor.add_constant(value, "float32")

    def _list_float_variables(self, operation: Operation[Tensor]) -> list[Tensor]:
        return [x for x in operation.operands if x in self.variables and self._is_float(x)]

    def _round_constant(self, constant: Tensor) -> Tensor:
        dtype = str(self._editor.get_dtype(constant))
        error = self._add_float(compute_amplitudes(OpKind.IEEE, dtype, ()).relative)
        mask = self._errors.add_inexact_mask(constant)
        return self._errors.add_errors(constant, self._editor.add_elementwise("Mul", mask, error))

    def _add_half_step(self, values: Tensor) -> Tensor:
        """Return the largest error of quantizing `values` in the current op."""
        add = self._editor.add_elementwise
        if (step := self._editor.add_quantization_step()) is not None:
            return add("Mul", step, self._add_float(0.5))
        return add(
            "Mul", self._errors.add_peak(values), self._add_float(DYNAMIC_QUANTIZATION_ERROR)
        )

    def _add_relative_errors(
        self, operation: Operation[Tensor], amplitudes: Amplitudes
    ) -> tuple[Tensor | None, Tensor]:
        """Return the scalar amplitudes for the operands, if they have one, and for the results."""
        editor = self._editor
        add = editor.add_elementwise
        operand_error = self._add_float(amplitudes.operand)
        result_error = self._add_float(amplitudes.relative)
        if not amplitudes.summation:
            return operand_error if amplitudes.operand else None, result_error
        clean_result, *_ = editor.add_current_op(operation.operands)
        term_count = self._add_term_count(operation, clean_result, amplitudes.factor_count)
        sum_error = add("Mul", add("Sqrt", term_count), self._add_float(amplitudes.summation))
        errors = [add("Add", sum_error, error) for error in (operand_error, result_error)]
        if self._can_be_exact(operation, amplitudes):
            tensors = (clean_result, *self._list_float_variables(operation))
            is_inexact = self._add_any(
                editor.add_maximum(self._errors.add_inexact_mask(x)) for x in tensors
            )
            errors = [add("Mul", error, is_inexact) for error in errors]
        return errors[0], errors[1]

    def _add_term_count(
        self, operation: Operation[Tensor], result: Tensor, factor_count: int
    ) -> Tensor:
        editor = self._editor
        add = editor.add_elementwise
        factors = [
            operand
            for operand in operation.operands
            if editor.get_dtype(operand) not in (None, "int32", "int64")
        ] or operation.operands
        term_count = editor.add_size(factors[0])
        if factor_count:
            result_size = add("Max", editor.add_size(result), self._add_float(1))
            term_count = add("Div", term_count, result_size)
        if factor_count == 2 and len(factors) > 1:
            term_count = add("Sqrt", add("Mul", term_count, editor.add_size(factors[1])))
        return add("Max", term_count, self._add_float(_MIN_TERM_COUNT))

    def _add_result_errors(
        self, operation: Operation[Tensor], result: Tensor, amplitudes: Amplitudes, relative: Tensor
    ) -> Tensor:
        editor = self._editor
        add = editor.add_elementwise
        absolute = self._add_float(amplitudes.absolute) if amplitudes.absolute else None
        if amplitudes.coordinate:
            image = operation.operands[0]
            extent = add(
                "Mul", editor.add_maximum(editor.add_shape(image)), self._errors.add_peak(image)
            )
            absolute = add("Mul", extent, self._add_float(amplitudes.coordinate))
        if self._can_be_exact(operation, amplitudes) and not amplitudes.summation:
            tensors = (result, *self._list_float_variables(operation))
            relative = add(
                "Mul", self._add_any(map(self._errors.add_inexact_mask, tensors)), relative
            )
        result = self._errors.add_errors(result, relative, absolute, amplitudes.quadratic)
        return self._errors.add_bias(result, amplitudes.bias) if amplitudes.bias else result

    def _add_any(self, masks: Iterable[Tensor]) -> Tensor:
        """Return the elementwise maximum of `masks`. That of an empty tensor counts as 0."""
        return reduce(partial(self._editor.add_elementwise, "Max"), masks, self._add_float(0))
