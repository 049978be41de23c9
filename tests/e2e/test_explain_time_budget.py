"""Tests of the time limit, progress reporting and batch screening of `explain`."""

from types import SimpleNamespace

import numpy as np
import pytest

from conformance.graph.types import Node
from conformance.localization import time_budget
from conformance.localization.shrinking import find_minimal_findings
from conformance.localization.time_budget import TimeBudget
from tests.integration.litert.model_builder import SubgraphBuilder
from tests.integration.litert.test_explain import ANGLES
from tests.support.explain import REPORT_PATH, prepare_gate_command

NODES = [Node(f"n{index}", f"op{index}", (), ()) for index in range(64)]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(time_budget, "time", clock)
    return clock


def test_budget_reports_progress_every_ten_seconds(clock):
    lines = []
    budget = TimeBudget(60, lines.append)
    for clock.now in range(25):
        assert budget.try_start_step("cutting")
        budget.count_run()
    assert lines == ["cutting (10 runs, 10 of 60 s)", "cutting (20 runs, 20 of 60 s)"]


@pytest.mark.parametrize(
    ("seconds", "names", "notes"),
    [
        (3, [], ["A fault lies among 32 ops, from op0 n0 to op31 n31."]),
        (19, ["n5"], []),
        (99, ["n5", "n40"], []),
    ],
)
def test_timed_out_search_reports_only_minimized_groups(clock, seconds, names, notes):
    def attempt(group):
        clock.now += 1
        return group if {NODES[5], NODES[40]} & set(group) else None

    failure = SimpleNamespace(budget=TimeBudget(seconds), notes=[])
    assert [node.name for (node,) in find_minimal_findings(NODES, attempt, failure)] == names
    assert failure.notes[: len(notes)] == notes
    assert failure.budget.is_exhausted == (seconds < 99)


def test_explain_finds_both_culprits_in_long_graph_and_none_after_timeout(cli, tmp_path):
    model = SubgraphBuilder()
    x = np.tile(ANGLES, 8)
    last_tensor = model.op("COS", [model.input("x", x)], "first", x)
    for index in range(80):
        last_tensor = model.op("NEG", [last_tensor], f"heir{index}", x)
    last_tensor = model.op(
        "MUL", [last_tensor, model.constant("gain", np.float32([1e10]))], "angle", x
    )
    path = model.set_outputs(model.op("SIN", [last_tensor], "y", x)).save(tmp_path)
    assert (
        cli(*prepare_gate_command(tmp_path, path, {"x": x}, {"y": np.sin(np.cos(x) * 1e10)})).code
        == 1
    )
    cli("explain", REPORT_PATH, "--time-limit", 0).assert_refused("--time-limit")
    timed_out = cli("explain", REPORT_PATH, "--time-limit", 0.001)
    assert timed_out.code == 1
    assert timed_out.get_result()["culprits"] == []
    assert "stopped early" in timed_out.out
    assert "not found" not in timed_out.out
    assert [culprit["op"] for culprit in cli("explain", REPORT_PATH).get_result()["culprits"]] == [
        "COS",
        "SIN",
    ]
