"""Application of a list of rewrites to a model."""

import contextlib
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from conformance.artifacts import Artifact, BoundModel, Port
from conformance.errors import StepError, UsageError
from conformance.formats.models import read_model
from conformance.formats.registry import FORMATS
from conformance.formats.side_files import partition_side_files
from conformance.graph.rewrites import ObservedValues, Rewrite
from conformance.report_types import AppliedRewrite
from conformance.session.session import Session
from conformance.storage.report_layout import is_report_directory


@dataclass(frozen=True, eq=False)
class Edit:
    """A rewrite of `nodes`, with the tensor values that were known when it was selected."""

    rewrite: Rewrite[Any]
    nodes: tuple[str, ...]
    observed_values: ObservedValues
    # Whether every node in `nodes` raised, so that minimization must keep them all.
    is_required: bool = False


class ModelEditor:
    """Builds rewritten copies of a model. Raises UnsupportedError if it cannot be rewritten."""

    def __init__(self, session: Session, original: BoundModel) -> None:
        load_registry = FORMATS[original.artifact.format].repair.load_registry
        assert load_registry is not None
        self.registry = load_registry()
        self._session = session
        self._original = original
        self._model = self.registry.read(original.artifact)
        self.side_file_names, self.omitted_file_names = partition_side_files(
            original.artifact, is_report_directory
        )
        # The (rewrite name, node name) pairs that caused a regression.
        self._banned: set[tuple[str, str]] = set()

    def plan_edit(
        self,
        edits: Sequence[Edit],
        rewrite: Rewrite[Any],
        nodes: Collection[str] | None,
        observed_values: ObservedValues,
    ) -> Edit | None:
        """Return an edit for the `nodes` that `rewrite` changes after `edits`, or None if none."""
        changed_nodes = rewrite.apply(self._apply_edits(edits)[0], nodes, observed_values).nodes
        allowed_nodes = tuple(
            node for node in changed_nodes if (rewrite.name, node) not in self._banned
        )
        return Edit(rewrite, allowed_nodes, observed_values) if allowed_nodes else None

    def ban_edit(self, edit: Edit) -> None:
        self._banned |= {(edit.rewrite.name, node) for node in edit.nodes}

    def to_applied_rewrites(self, edits: Sequence[Edit]) -> list[AppliedRewrite]:
        """Return the changes that `edits` actually make, with one entry per rewrite."""
        entries: dict[str, AppliedRewrite] = {}
        for edit in self._apply_edits(edits)[1]:
            name = edit.rewrite.name
            entry = entries.setdefault(
                name, {"name": name, "nodes": [], "reason": edit.rewrite.reason}
            )
            entry["nodes"] += edit.nodes
        return list(entries.values())

    @contextlib.contextmanager
    def write_temporary_model(self, edits: Sequence[Edit]) -> Iterator[BoundModel]:
        """Write the model with `edits` applied, yield it, and delete it on exit."""
        directory = self._session.create_scratch_directory()
        original = self._original.artifact
        try:
            path = directory / original.path.name
            self.registry.write(self._apply_edits(edits)[0], path)
            self._copy_side_files(directory)
            rewritten = read_model(path, original.signature)
            yield replace(self._original, artifact=_to_substitute(rewritten, original))
        finally:
            shutil.rmtree(directory)

    def _copy_side_files(self, directory: Path) -> None:
        for name in self.side_file_names:
            source = self._original.artifact.directory / name
            target = directory / name
            # A stale shard of an earlier conversion can have the name of a new one.
            if target.exists():
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                shutil.copyfile(source, target)
            except OSError as error:
                raise UsageError(f"cannot copy {source}: {error.strerror}") from None

    def _apply_edits(self, edits: Sequence[Edit]) -> tuple[Any, list[Edit]]:
        model = self._model
        applied_edits = []
        for edit in edits:
            rewritten = edit.rewrite.apply(model, edit.nodes, edit.observed_values)
            model = rewritten.model
            if rewritten.nodes:
                applied_edits.append(replace(edit, nodes=rewritten.nodes))
        return model, applied_edits


def _to_substitute(rewritten_artifact: Artifact, original: Artifact) -> Artifact:
    """Return `rewritten_artifact` with output tolerances no looser than those of `original`.

    Raise StepError if their signatures differ.
    """

    def get_signature(artifact: Artifact) -> object:
        port_lists = (artifact.inputs, artifact.outputs)
        return [
            [(port.name, port.dtype, port.shape, port.tensor) for port in ports]
            for ports in port_lists
        ]

    def restrict_tolerance(port: Port, original_port: Port) -> Port:
        return replace(
            port,
            trigonometric=original_port.trigonometric and port.trigonometric,
            weights_class=port.weights_class and original_port.weights_class,
            arithmetic_class=port.arithmetic_class and original_port.arithmetic_class,
        )

    if get_signature(rewritten_artifact) != get_signature(original):
        raise StepError("a rewrite changed the model's inputs or outputs, so nothing was written")
    return replace(
        rewritten_artifact,
        outputs=tuple(map(restrict_tolerance, rewritten_artifact.outputs, original.outputs)),
    )
