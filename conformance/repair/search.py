"""Search for the fewest rewrites that make a model pass its full gate."""

from dataclasses import dataclass, field, replace
from functools import partial

from conformance.artifacts import BoundModel
from conformance.delta_debugging import find_shortest_failing_prefix, minimize_failing
from conformance.errors import StepError, UnavailableError
from conformance.formats.models import compute_file_digests
from conformance.repair.edits import Edit, ModelEditor
from conformance.repair.rewrite_selection import RewriteSelector
from conformance.repair.validator import Check, RepairValidator
from conformance.report.text import format_heading, list_failure_details
from conformance.results import Result

_MAX_ROUNDS = 24
# How many of a column's failing checks the search reruns. The others run only in the full gate.
_TRACKED_CHECKS_PER_COLUMN = 1


@dataclass(frozen=True)
class Repair:
    """Edits that passed the full gate, with the results and the digests of the gated files."""

    edits: list[Edit]
    results: list[Result]
    notes: list[str]
    digests: dict[str, str]


@dataclass
class RepairSearch:
    """Adds edits until the tracked checks pass, minimizes them, and then runs the full gate.

    A check that fails in the full gate is tracked from then on. If the original model passes that
    check, the edit that caused the regression is banned.
    """

    validator: RepairValidator
    editor: ModelEditor
    # What was tried, reported if the search finds no repair.
    notes: list[str] = field(default_factory=list)
    _tracked_checks: list[Check] = field(default_factory=list)

    def run(self) -> Repair | None:
        edits: list[Edit] = []
        self._track_checks(self.validator.list_failed_checks())
        for _ in range(_MAX_ROUNDS):
            with self.editor.write_temporary_model(edits) as model:
                if failures := self.validator.find_failing_checks(model, self._tracked_checks):
                    next_edits = self._select_next_edits(edits, model, *failures[0])
                    if next_edits is None:
                        return None
                    edits = next_edits
                    continue
            edits = self._minimize_edits(edits)
            if repair := self._run_full_gate(edits):
                return repair
        self.notes.append(f"The model still failed after {_MAX_ROUNDS} rounds of rewrites.")
        return None

    def _track_checks(self, checks: list[Check]) -> None:
        for label in dict.fromkeys(check.config.label for check in checks):
            column_checks = [check for check in checks if check.config.label == label]
            self._tracked_checks += column_checks[:_TRACKED_CHECKS_PER_COLUMN]

    def _is_passing(self, checks: list[Check], edits: list[Edit]) -> bool:
        with self.editor.write_temporary_model(edits) as model:
            return not self.validator.find_failing_checks(model, checks)

    def _select_next_edits(
        self, edits: list[Edit], model: BoundModel, check: Check, result: Result
    ) -> list[Edit] | None:
        """Return the edits to try next, given that `edits` fail `check`, or None to give up."""
        passes = partial(self._is_passing, [check])
        if edits and passes([]):
            regressing_edit = find_shortest_failing_prefix(
                edits, lambda prefix: not passes(prefix)
            )[-1]
            self.editor.ban_edit(regressing_edit)
            self.notes.append(
                f"{regressing_edit.rewrite.name} was undone. With it, {_summarize_failure(result)}"
            )
            return [edit for edit in edits if edit is not regressing_edit]
        if result.status == "unavailable":
            raise UnavailableError(f"{format_heading(result)} is unavailable: {result.message}")
        try:
            selector = RewriteSelector(
                self.editor, edits, self.validator.build_failure(model, check, result)
            )
            if new_edits := selector.select_for_culprits() or selector.select_for_whole_model(
                passes
            ):
                return edits + new_edits
        except UnavailableError:
            raise
        except StepError as error:
            self.notes.append(f"The search could not continue: {error}")
        applied_names = ", ".join(
            applied_rewrite["name"] for applied_rewrite in self.editor.to_applied_rewrites(edits)
        )
        sentence_start = f"After {applied_names}, no" if applied_names else "No"
        self.notes.append(f"{sentence_start} rewrite fixes {_summarize_failure(result)}")
        return None

    def _minimize_edits(self, edits: list[Edit]) -> list[Edit]:
        """Return `edits` reduced to the fewest nodes with which the tracked checks pass."""
        node_edits = [
            (index, node)
            for index, edit in enumerate(edits)
            if not edit.is_required
            for node in edit.nodes
        ]

        def build_edits(selected: list[tuple[int, str]]) -> list[Edit]:
            reduced_edits = (
                replace(
                    edit,
                    nodes=tuple(
                        node for node in edit.nodes if edit.is_required or (index, node) in selected
                    ),
                )
                for index, edit in enumerate(edits)
            )
            return [edit for edit in reduced_edits if edit.nodes]

        def passes(selected: list[tuple[int, str]]) -> bool:
            return self._is_passing(self._tracked_checks, build_edits(selected))

        if not node_edits or (build_edits([]) and passes([])):
            return build_edits([])
        if len(node_edits) > 1:
            self.validator.session.progress.notify(
                f"Finding which of {len(node_edits)} changes are needed."
            )
        return build_edits(
            minimize_failing(node_edits, passes) if len(node_edits) > 1 else node_edits
        )

    def _run_full_gate(self, edits: list[Edit]) -> Repair | None:
        """Return the repair if `edits` pass the full gate. Otherwise track the failed checks."""
        self.validator.session.progress.notify("Gating the new model.")
        is_equivalent = not any(edit.rewrite is self.editor.registry.restore for edit in edits)
        with self.editor.write_temporary_model(edits) as model:
            plan = self.validator.build_plan(model, is_equivalent=is_equivalent)
            check_results = list(
                zip(plan.checks, self.validator.run_checks(model, plan.checks), strict=True)
            )
            digests = compute_file_digests(model.artifact)
        if failures := [
            check
            for check, result in check_results
            if result.status != "pass" and not result.expected
        ]:
            self._track_checks(failures)
            return None
        if not edits:
            raise UnavailableError(
                "the model passes now, so its failure is flaky or depends on the machine, and no "
                "fix could be proved. Run fix where the gate failed."
            )
        results = [
            replace(result, warnings=[*result.warnings, *plan.warnings])
            for check, result in check_results
            if not check.is_equivalence_check
        ]
        return Repair(edits, results, plan.notes, digests)


def _summarize_failure(result: Result) -> str:
    return f"{format_heading(result)}: {next(iter(list_failure_details(result)), result.status)}"
