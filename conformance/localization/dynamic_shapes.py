"""Detection of failures that are caused only by dynamic input shapes."""

from dataclasses import replace

from conformance.artifacts import BoundModel
from conformance.formats.models import read_model
from conformance.formats.registry import get_runtime_spec
from conformance.localization.subgraphs import SubgraphRunner
from conformance.report.text import list_failure_details
from conformance.report_types import DYNAMIC_SHAPE_CAUSE, Culprit
from conformance.results import Result
from conformance.runner.feeds import build_feed


def build_static_model(runner: SubgraphRunner) -> BoundModel | None:
    """Return the model specialized to the input shapes of the failing sample.

    Return None if no input is dynamic, or if the runtime has no `make_shapes_static`.
    """
    failure = runner.failure
    artifact = runner.model.artifact
    make_shapes_static = get_runtime_spec(failure.config.runtime).make_shapes_static
    if make_shapes_static is None or not _list_dynamic_inputs(runner):
        return None
    path = failure.session.create_scratch_directory() / artifact.path.name
    make_shapes_static(artifact, runner.values, path)
    return replace(runner.model, artifact=read_model(path, artifact.signature))


def format_dynamic_input_shapes(runner: SubgraphRunner) -> str:
    feed = build_feed(runner.model, runner.failure.sample.inputs)
    return ", ".join(f"{name} {list(feed[name].shape)}" for name in _list_dynamic_inputs(runner))


def build_dynamic_shape_culprit(runner: SubgraphRunner, static_result: Result) -> Culprit:
    """Return a culprit that names the dynamic inputs. `static_result` is the static model's."""
    names = _list_dynamic_inputs(runner)
    prefix = f"With its shapes fixed at {format_dynamic_input_shapes(runner)}, the model"
    if static_result.status == "pass":
        message = f"{prefix} passes. It then takes no other sizes."
    else:
        message = "\n".join(
            [f"{prefix} fails in another way:", *list_failure_details(static_result)]
        )
    return {
        "op": DYNAMIC_SHAPE_CAUSE,
        "node": ", ".join(names),
        "nodes": [],
        "blame": runner.failure.config.name,
        "message": message,
    }


def _list_dynamic_inputs(runner: SubgraphRunner) -> list[str]:
    return [port.name for port in runner.model.artifact.inputs if None in (port.shape or ())]
