"""Reduction of a failing program to the statements that the failure needs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from conformance.delta_debugging import minimize_failing
from conformance.fuzzing.checks import Check, Checker
from conformance.fuzzing.generator.program import Program, Statement, join_programs


def reduce_program(checker: Checker, failed_check: Check, outputs: Sequence[str] = ()) -> Check:
    """Return the check of a minimal program that fails like `failed_check`.

    Slice backward from `outputs`, delta-debug the statements, unwrap control flow, and remove edge
    values. Each step is kept only if the failure remains.
    """
    (program,) = failed_check.programs

    def reproduces_failure(candidate: Program) -> bool:
        return checker.check_program(candidate, failed_check.config).fails_like(failed_check)

    if outputs:
        sliced = program.slice_backward(outputs)
        if reproduces_failure(sliced):
            program = sliced
    if len(program.statements) > 1:
        program = _minimize_statements(program, reproduces_failure)
    body_programs = [
        program.select_statements([statement])
        for statement in list_statement_variants(program.statements[0])[:-1]
    ]
    if len(program.statements) == 1:
        program = next(filter(reproduces_failure, body_programs), program)
    simplified = replace(program.remove_edge_values(), extra_output_names=frozenset())
    reduced_check = checker.check_program(
        simplified if simplified != program and reproduces_failure(simplified) else program,
        failed_check.config,
    )
    return reduced_check if reduced_check.fails_like(failed_check) else failed_check


def _minimize_statements(
    program: Program, reproduces_failure: Callable[[Program], bool]
) -> Program:
    return program.select_statements(
        minimize_failing(
            program.statements, lambda s: reproduces_failure(program.select_statements(s))
        )
    )


def list_statement_variants(statement: Statement) -> list[Statement]:
    """Return the statements in the loop or branch body of `statement`, then `statement` itself."""
    return [*statement.body_statements, statement]


def find_mismatching_statements(
    checker: Checker, failed_check: Check, indices: list[int]
) -> list[Program]:
    """Return single-statement programs that mismatch on new data too.

    The candidates are the statements that feed the mismatched outputs of the programs at `indices`.
    They all run in one model, which costs far less than reducing each program.
    """
    variant_groups = []
    for index in indices:
        program = replace(failed_check.programs[index], extra_output_names=frozenset())
        for statement in program.slice_backward(
            failed_check.list_mismatched_outputs(index)
        ).statements:
            singles = [
                program.select_statements([variant])
                for variant in list_statement_variants(statement)
            ]
            variant_groups.append(
                [*dict.fromkeys([*(s.remove_edge_values() for s in singles), *singles])]
            )
    (check,) = checker.check_batch(
        [single for variants in variant_groups for single in variants], [failed_check.config]
    )
    if not check.has_per_program_results:
        return []
    mismatched = {
        single
        for index, single in enumerate(check.programs)
        if check.list_mismatched_outputs(index)
    }
    first_mismatches = (
        next((s for s in variants if s in mismatched), None) for variants in variant_groups
    )
    return [single for single in first_mismatches if single]


def reduce_batch(checker: Checker, failed_check: Check, suspect: Program | None) -> Check:
    """Return the check of a minimal program, for a failure that needs several programs.

    `suspect` is the program whose outputs mismatched, or None if the batch raised.
    """

    def reproduces_failure(other_programs: list[Program]) -> bool:
        batch = [
            program
            for program in failed_check.programs
            if program in other_programs or program == suspect
        ]
        (check,) = checker.check_batch(batch, [failed_check.config])
        has_same_suspect = suspect is None or bool(
            check.list_mismatched_outputs(batch.index(suspect))
        )
        return has_same_suspect and check.fails_like(failed_check)

    other_programs = [program for program in failed_check.programs if program != suspect]
    required_programs = (
        minimize_failing(other_programs, reproduces_failure)
        if other_programs and reproduces_failure(other_programs)
        else other_programs
    )
    joined_program = join_programs(
        [
            program
            for program in failed_check.programs
            if program in required_programs or program == suspect
        ]
    )
    joined_program = replace(joined_program, number=(suspect or required_programs[-1]).number)
    check = checker.check_program(joined_program, failed_check.config)
    return reduce_program(checker, check) if check.fails_like(failed_check) else failed_check
