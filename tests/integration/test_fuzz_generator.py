"""Generated programs are deterministic, valid by construction, and target runtime limits."""

import itertools
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from conformance.fuzzing.generator.ops.registry import OPS
from conformance.fuzzing.generator.program import join_programs
from conformance.fuzzing.generator.source import render_case_source, render_function_source
from conformance.fuzzing.generator.stream import generate_programs
from conformance.fuzzing.generator.target_shapes import list_known_limits
from conformance.toolchains.installers.environments import ensure_managed_python


def take_programs(count, seed=0):
    return list(itertools.islice(generate_programs(seed), count))


@pytest.fixture(scope="module")
def sample_programs():
    return take_programs(600)


def test_stream_depends_only_on_seed():
    expected = take_programs(20, seed=1)
    assert take_programs(20, seed=1) == expected
    assert take_programs(20, seed=2) != expected


def test_stream_covers_every_op_dtype_rank_and_edge_kind(sample_programs):
    statements = [statement for program in sample_programs for statement in program.statements]
    operands = [value for statement in statements for value in statement.operands]
    assert {statement.op for statement in statements} >= {op.name for op in OPS}
    assert {value.dtype for value in operands} == {"float32", "int32", "bool"}
    assert {value.rank for value in operands} == set(range(7))
    assert {value.edge_kind for value in operands} == {None, "ties", "large", "nonfinite"}


def test_programs_share_values_and_have_multiple_outputs(sample_programs):
    def has_shared_value(program):
        read_names = [
            value.name
            for statement in program.statements
            for value in dict.fromkeys(statement.operands)
        ]
        return len(read_names) > len(set(read_names))

    assert sum(map(has_shared_value, sample_programs)) > len(sample_programs) / 4
    assert sum(len(program.outputs) > 1 for program in sample_programs) > len(sample_programs) / 2


def test_stream_covers_both_sides_of_every_known_limit(sample_programs):
    def is_limit_reached(limit, value, size):
        return (
            limit.measure(([length.evaluate(size) for length in value.shape], 4)) >= limit.threshold
        )

    sized_values = {
        (value, program.size)
        for program in sample_programs
        for statement in program.statements
        for value in statement.values
    }
    for limit in list_known_limits():
        boundary_outcomes = {
            is_limit_reached(limit, value, size)
            for value, size in sized_values
            if not is_limit_reached(limit, value, size - 1)
            and is_limit_reached(limit, value, size + 1)
        }
        assert boundary_outcomes == {False, True}, limit


@pytest.mark.parametrize("toolchain", ["current", "legacy"])
def test_declared_shapes_and_dtypes_match_jax_at_any_size(sample_programs, toolchain):
    def build_check_input(program):
        """Return source that outputs every result of `program`, and the declared output types."""
        result_names = frozenset(statement.result.name for statement in program.statements)
        program = replace(program, extra_output_names=result_names)
        outputs = sorted(program.outputs, key=lambda value: value.name.lower())
        expected_types = [
            ([length.evaluate(program.size) for length in value.shape], value.dtype)
            for value in outputs
        ]
        return render_function_source(program), expected_types

    checked_programs = [
        *sample_programs[:100],
        *(replace(program, size=program.min_size) for program in sample_programs[100:250]),
        join_programs(sample_programs[:12]),
    ]
    process = subprocess.run(
        [
            ensure_managed_python(toolchain, (), print),
            Path(__file__).with_name("check_programs.py"),
        ],
        input=json.dumps([build_check_input(program) for program in checked_programs]),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout == "", process.stderr


def test_case_source_escapes_docstring():
    docstring = 'a """quote""", a \\ and\n{{ braces }}'
    source = render_case_source(take_programs(1)[0], "name", docstring)
    assert compile(source, "case.py", "exec").co_consts[0] == docstring
