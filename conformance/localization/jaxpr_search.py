"""Search of a jaxpr for the fewest equations that fail in an exporter or a compiler."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.artifacts import BoundModel, Tensors
from conformance.cases import CaseInfo
from conformance.compare import Tolerance
from conformance.errors import StepError
from conformance.formats.registry import get_runtime_format
from conformance.graph.types import Graph, Node, Subgraph
from conformance.io.access import compute_file_digest
from conformance.localization.blame import group_by_cause
from conformance.localization.exporter_detection import detect_export_target, override_export_target
from conformance.localization.failure import Failure, Finding
from conformance.localization.shrinking import find_minimal_findings, shrink_inputs
from conformance.localization.symptoms import is_similar_failure
from conformance.report.reproducers import render_case_source, render_program_source
from conformance.report.text import format_truncated_list
from conformance.report_types import EXPORTER, StoredFailureRecord
from conformance.results import Result
from conformance.runtimes.protocol import RuntimeConfig
from conformance.session.built_case import BuiltCase
from conformance.session.executor import CaseCall

_SHAPE_ARGUMENT_PATTERN = re.compile(r"\b(?:shape|new_sizes|limit_indices)=\([^)]*\)")


def search_jaxpr(failure: Failure, stored_failure: StoredFailureRecord) -> list[Finding]:
    """Return one finding per cause."""
    case = stored_failure["case"]
    if compute_file_digest(case["file"]) != stored_failure["case_sha256"]:
        raise StepError(f"{case['file']} has changed since this report was written. Run it again")
    function = "conformance.export.equations:build_equation_graph"
    arguments = {"case": case, "inputs": failure.sample.inputs}
    call = CaseCall(failure.get_toolchain(), function, arguments, "reference", failure.result.label)
    equation_graph = failure.session.evaluate(call)
    return _JaxprSearch(
        failure, equation_graph, detect_export_target(failure, stored_failure)
    ).run()


class _JaxprSearch:
    """Delta debugging over equations. Each subgraph is rendered as Python and run as a case."""

    def __init__(
        self, failure: Failure, equation_graph: dict[str, Any], export_target: str
    ) -> None:
        self._failure = failure
        self._export_target = export_target
        self._values: Tensors = equation_graph["values"]
        self._x64 = equation_graph["x64"]
        self._equations = {
            f"equation {index}": entry for index, entry in enumerate(equation_graph["nodes"])
        }
        nodes = [
            Node(
                name,
                equation["op"],
                tuple(equation["inputs"]),
                tuple(equation["outputs"]),
                equation["source"],
            )
            for name, equation in self._equations.items()
        ]
        tensor_names = {name for node in nodes for name in (*node.inputs, *node.outputs)}
        hidden_names = tensor_names - set(self._values)
        self._graph = Graph(
            nodes, equation_graph["outputs"], set(equation_graph["constants"]), hidden_names
        )
        self._built_cases: dict[str, BuiltCase] = {}

    def run(self) -> list[Finding]:
        renderable_nodes = [node for node in self._graph.visible_nodes if self._is_renderable(node)]
        findings = find_minimal_findings(
            renderable_nodes,
            lambda nodes: self._try_reproduce(self._graph.build_subgraph(nodes), self._values, {}),
            self._failure,
        )
        if not findings and self._failure.budget.is_exhausted:
            return []
        skipped_ops = dict.fromkeys(
            node.op for node in self._graph.visible_nodes if node not in renderable_nodes
        )
        if findings:
            note = "The jaxpr was reduced, with nothing added that could hide the fault."
        elif skipped_ops:
            op_list = format_truncated_list([*skipped_ops])
            note = f"The culprit was not found. These cannot be tried alone: {op_list}."
        else:
            note = (
                "The jaxpr passes when it is rebuilt from its equations and exported again. So "
                "the model came from other code, or the fault is in how the exporter traces it."
            )
        self._failure.notes.append(note)
        return [
            self._assign_blame(self._shrink_inputs(finding)) for finding in group_by_cause(findings)
        ]

    def _is_renderable(self, node: Node) -> bool:
        subgraph = self._graph.build_subgraph([node])
        has_values = all(name in self._values for name in (*subgraph.inputs, *subgraph.constants))
        return has_values and all(
            self._equations[equation.name]["statement"] for equation in subgraph.nodes
        )

    def _shrink_inputs(self, finding: Finding) -> Finding:
        subgraph = finding.subgraph
        tensors = {name: self._values[name] for name in (*subgraph.inputs, *subgraph.constants)}
        return shrink_inputs(
            finding, tensors, partial(self._try_reproduce, subgraph), self._failure.budget
        )

    def _try_reproduce(
        self, subgraph: Subgraph, values: Tensors, lengths: dict[int, int]
    ) -> Finding | None:
        failure = self._failure
        program = self._render_program(subgraph, values, lengths)
        file = failure.session.create_scratch_directory() / "piece.py"
        file.write_text(render_case_source(program, x64=self._x64))
        case = CaseInfo("piece", str(file), "piece", str(file), {}, [], None, None)
        built_case = BuiltCase(failure.session, failure.get_toolchain(), case, {})
        trial = override_export_target(
            built_case.create_trial(), failure.format.name, self._export_target
        )
        result = failure.run_trial(failure.config, trial, Tolerance()).result
        if not is_similar_failure(result, failure.result):
            built_case.clean_up()
            return None
        self._built_cases[program] = built_case
        model = None if result.stage == "export" else trial.get_model(failure.format.name)
        return Finding(
            subgraph,
            failure.config,
            result,
            trial.get_sample(),
            model,
            program=program,
            export_target=self._export_target,
        )

    def _render_program(self, subgraph: Subgraph, values: Tensors, lengths: dict[int, int]) -> str:
        def resize_shape(shape: re.Match[str]) -> str:
            return re.sub(
                r"\d+",
                lambda dimension: str(lengths.get(int(dimension[0]), dimension[0])),
                shape[0],
            )

        equations = [self._equations[node.name] for node in subgraph.nodes]
        return render_program_source(
            imports=sorted({line for equation in equations for line in equation["imports"]}),
            definitions=[
                definition for equation in equations for definition in equation["definitions"]
            ],
            statements=[
                (
                    _SHAPE_ARGUMENT_PATTERN.sub(resize_shape, equation["statement"]),
                    equation["source"],
                )
                for equation in equations
            ],
            inputs={name: values[name] for name in subgraph.inputs},
            constants={name: values[name] for name in subgraph.constants},
            outputs=subgraph.outputs,
            x64=self._x64,
        )

    def _assign_blame(self, finding: Finding) -> Finding:
        failure = self._failure
        config = finding.config
        assert finding.program is not None
        trial = override_export_target(
            self._built_cases[finding.program].create_trial(),
            failure.format.name,
            self._export_target,
        )
        format = failure.format
        same_compiler_runtime = failure.format.localization.same_compiler_as

        def run_on(other_config: RuntimeConfig) -> Result:
            return failure.run_trial(other_config, trial, Tolerance()).result

        if finding.model is None:
            return replace(finding, blame=EXPORTER)
        if same_compiler_runtime and is_similar_failure(
            run_on(RuntimeConfig(same_compiler_runtime)), finding.result
        ):
            return replace(
                finding, blame=get_runtime_format(same_compiler_runtime).localization.blame
            )
        baseline_results = [run_on(baseline) for _, baseline in failure.iter_baselines()]
        if any(result.status == "pass" for result in baseline_results):
            return replace(finding, blame=config.name)
        undecided = replace(finding, blame=f"{config.name} or {format.localization.blame}")
        if format.localization.baselines and not any(
            is_similar_failure(result, finding.result) for result in baseline_results
        ):
            # No other runtime fails the same way, so the runtime and the exporter are both
            # suspects.
            return undecided
        if not format.localization.arbiter:
            return replace(finding, blame=format.localization.blame)
        # Blame this project's lowering for ops that no other exporter would emit.
        sourced_nodes = [node for node in self._list_model_nodes(finding.model) if node.source]
        lowering_ops = [
            node.op for node in sourced_nodes if format.localization.get_lowered_primitive(node)
        ]
        op_list = format_truncated_list([*dict.fromkeys(lowering_ops)])
        lowering_remark = f"This project's lowering chose {op_list}."
        if lowering_ops and len(lowering_ops) == len(sourced_nodes):
            return replace(finding, blame=format.localization.blame, remarks=(lowering_remark,))
        arbiter = format.localization.arbiter.runtime
        arbiter_result = run_on(RuntimeConfig(arbiter, required=False))
        if arbiter_result.status == "mismatch":
            remark = f"{arbiter} gets the same graph wrong too."
            return replace(finding, blame=format.localization.blame, remarks=(remark,))
        if arbiter_result.status != "pass":
            return replace(undecided, remarks=(f"{arbiter} could not run the graph.",))
        remark = f"{arbiter} gets the same graph right, and no backend that was tried does."
        if lowering_ops:
            return replace(undecided, remarks=(remark, lowering_remark))
        return replace(finding, blame=format.name, remarks=(remark,))

    def _list_model_nodes(self, model: BoundModel) -> list[Node]:
        create_extractor = self._failure.format.localization.create_extractor
        return create_extractor(model.artifact).graph.nodes if create_extractor else []
