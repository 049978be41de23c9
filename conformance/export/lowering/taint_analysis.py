"""Taint propagation through a jaxpr, including its calls and control flow."""

from collections.abc import Sequence
from typing import Any, Protocol

from conformance.export.lowering.source_locations import Frame, find_user_frame
from conformance.reference.jax_releases import (
    get_called_jaxpr,
    get_scan_operand_counts,
    is_literal,
    split_closed_jaxpr,
)

Taints = frozenset[Any]
NO_TAINTS: Taints = frozenset()
# The number of passes over a loop body, so that a carried taint can combine with itself.
_MAX_LOOP_PASSES = 3


class TaintTracker(Protocol):
    """Defines the taints of a constant, and how an equation transforms its operands' taints."""

    def get_constant_taints(self, array: Any, aval: Any, /) -> Taints: ...

    def apply(self, eqn: Any, operands: Sequence[Taints], frame: Frame) -> Sequence[Taints]: ...


def propagate_taints(
    tracker: TaintTracker, closed_jaxpr: Any, arguments: Sequence[Taints], frame: Frame
) -> list[Taints]:
    """Return the taints that reach each result of `closed_jaxpr`."""
    jaxpr, constants = split_closed_jaxpr(closed_jaxpr)
    environment = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, array in zip(jaxpr.constvars, constants, strict=True):
        environment[variable] = tracker.get_constant_taints(array, variable.aval)

    def read_atom(atom: Any) -> Taints:
        return (
            tracker.get_constant_taints(atom.val, atom.aval)
            if is_literal(atom)
            else environment[atom]
        )

    for eqn in jaxpr.eqns:
        results = _propagate_equation(
            tracker, eqn, list(map(read_atom, eqn.invars)), find_user_frame(eqn, frame)
        )
        environment.update(zip(eqn.outvars, results, strict=True))
    return list(map(read_atom, jaxpr.outvars))


def _propagate_equation(
    tracker: TaintTracker, eqn: Any, operands: list[Taints], frame: Frame
) -> Sequence[Taints]:
    name = eqn.primitive.name
    params = eqn.params

    def propagate_loop(
        body: Any, arguments: list[Taints], const_count: int, carry_count: int
    ) -> list[Taints]:
        for _ in range(_MAX_LOOP_PASSES):
            results = propagate_taints(tracker, body, arguments, frame)
            previous_arguments = list(arguments)
            for index in range(carry_count):
                arguments[const_count + index] |= results[index]
                results[index] = arguments[const_count + index]
            if arguments == previous_arguments:
                break
        return results

    if (body := get_called_jaxpr(eqn)) is not None:
        return propagate_taints(tracker, body, operands, frame)
    if name == "cond":
        branch_results = [
            propagate_taints(tracker, branch, operands[1:], frame) for branch in params["branches"]
        ]
        return [
            NO_TAINTS.union(*result_taints) for result_taints in zip(*branch_results, strict=True)
        ]
    if name == "scan":
        return propagate_loop(params["jaxpr"], operands, *get_scan_operand_counts(params))
    if name == "while":
        cond_const_count = params["cond_nconsts"]
        body_const_count = params["body_nconsts"]
        state = propagate_loop(
            params["body_jaxpr"], operands[cond_const_count:], body_const_count, len(eqn.outvars)
        )
        propagate_taints(
            tracker, params["cond_jaxpr"], [*operands[:cond_const_count], *state], frame
        )
        return state
    return tracker.apply(eqn, operands, frame)
