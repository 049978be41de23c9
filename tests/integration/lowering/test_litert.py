"""The same programs match JAX's outputs on LiteRT."""

import pytest

from tests.integration.lowering.harness import ALL_BACKEND_MODULES, CPU_ONLY_MODULES, list_programs

CI_PROGRAMS = {"numbers.special_values"}


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(name, marks=[] if name in CI_PROGRAMS else [pytest.mark.slow])
        for name in list_programs(*ALL_BACKEND_MODULES, *CPU_ONLY_MODULES)
    ],
)
def test_litert_export_matches_jax(harness, program):
    harness.assert_matches(program, "litert", "export_to_litert")
