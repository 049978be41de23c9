"""Select the signatures that a gate checks, and restrict the oracle to each one."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from conformance.artifacts import DEFAULT_SIGNATURE, Artifact
from conformance.config.criteria import Criteria
from conformance.errors import UsageError
from conformance.gating.oracle import Oracle, OracleFiles
from conformance.gating.plan import list_checkable_signatures
from conformance.gating.trials import TrialBuilder
from conformance.io.saved_sample import SavedSample

Value = TypeVar("Value")


def select_signatures(
    trial_builder: TrialBuilder, oracle: Oracle, files: OracleFiles
) -> list[Artifact]:
    """Return the model once for each signature that `oracle` can check."""
    artifact = trial_builder.artifact
    reference = trial_builder.reference_model
    if oracle.signature or len(artifact.signatures) < 2:
        return [artifact]
    names = list_checkable_signatures(artifact)
    if qualified := find_qualified_signatures(artifact, _list_tensor_names(oracle, files)):
        names = qualified
    elif reference:
        names = [name for name in names if name in reference.signatures]
    elif files.inputs or files.expected or trial_builder.case:
        names = []
    if not names and DEFAULT_SIGNATURE not in artifact.signatures:
        raise UsageError(
            f"{artifact.path} has several signatures ({', '.join(artifact.signatures)}). "
            "Choose one with --signature."
        )
    return [artifact.select_signature(name) for name in names or [DEFAULT_SIGNATURE]]


def find_qualified_signatures(artifact: Artifact, tensor_names: Iterable[str]) -> list[str]:
    """Return the signatures that occur in names of the form `SIGNATURE.NAME`."""
    tensor_names = list(tensor_names)
    return [
        signature
        for signature in list_checkable_signatures(artifact)
        if any(name.startswith(f"{signature}.") for name in tensor_names)
    ]


def unqualify_name(artifact: Artifact, name: str) -> str | None:
    """Strip the selected signature from `SIGNATURE.NAME`. Another signature's name gives None."""
    if len(artifact.signatures) < 2:
        return name
    for signature in artifact.signatures:
        if name.startswith(f"{signature}."):
            return name.removeprefix(f"{signature}.") if signature == artifact.signature else None
    return name


def unqualify_keys(artifact: Artifact, values: Mapping[str, Value]) -> dict[str, Value]:
    unqualified = {}
    for key, value in values.items():
        if name := unqualify_name(artifact, key):
            unqualified[name] = value
    return unqualified


def restrict_oracle(artifact: Artifact, oracle: Oracle) -> Oracle:
    """Return the options of `oracle` that apply to the selected signature of `artifact`."""
    criteria = oracle.criteria
    requirements = []
    for requirement in criteria.requirements:
        if requirement.output is None:
            requirements.append(requirement)
        elif output := unqualify_name(artifact, requirement.output):
            requirements.append(replace(requirement, output=output))
    masks = {
        output: unqualify_name(artifact, input_name) or input_name
        for output, input_name in unqualify_keys(artifact, criteria.masks).items()
    }
    outputs = tuple(unqualify_keys(artifact, dict.fromkeys(criteria.outputs)))
    return replace(
        oracle,
        shapes=unqualify_keys(artifact, oracle.shapes),
        ranges=unqualify_keys(artifact, oracle.ranges),
        renames=_restrict_renames(artifact, oracle.renames),
        criteria=Criteria(tuple(requirements), masks, outputs),
    )


def _restrict_renames(artifact: Artifact, renames: Mapping[str, str]) -> dict[str, str]:
    """Drop the names that only other signatures have. An unknown name stays, to be rejected."""
    names_by_signature = {
        signature: {port.name for port in (*ports.inputs, *ports.outputs)}
        for signature, ports in artifact.signature_ports.items()
    }
    selected_names = names_by_signature.get(artifact.signature or "", set())
    other_names = set().union(*names_by_signature.values()) - selected_names
    return {
        name: unqualify_name(artifact, reference_name) or reference_name
        for name, reference_name in unqualify_keys(artifact, renames).items()
        if name not in other_names
    }


def list_missing_signatures(trial_builder: TrialBuilder, oracle: Oracle) -> list[str]:
    """Return the reference model's signatures that the conversion did not keep."""
    if oracle.signature or not (
        trial_builder.reference_model and trial_builder.artifact.signatures
    ):
        return []
    names = list_checkable_signatures(trial_builder.reference_model)
    return [name for name in names if name not in trial_builder.artifact.signatures]


def restrict_files(artifact: Artifact, files: OracleFiles) -> OracleFiles:
    """Return the tensors of `files` that belong to the selected signature of `artifact`."""

    def restrict_sample(saved: SavedSample) -> SavedSample:
        return replace(
            saved,
            tensors=unqualify_keys(artifact, saved.tensors),
            untyped=frozenset(unqualify_keys(artifact, dict.fromkeys(saved.untyped))),
        )

    return replace(
        files,
        inputs=files.inputs.map(restrict_sample),
        expected=files.expected.map(restrict_sample),
    )


def _list_tensor_names(oracle: Oracle, files: OracleFiles) -> list[str]:
    """Return the tensor names that indicate which signatures have outputs to check."""
    samples = files.expected or files.inputs
    return list(oracle.criteria.outputs) or [name for saved in samples for name in saved.tensors]
