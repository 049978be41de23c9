"""Size and run time of a rewritten model, compared with the original."""

from conformance.artifacts import BoundModel
from conformance.errors import StepError
from conformance.repair.validator import RepairValidator
from conformance.report_types import RewriteCost
from conformance.runner.cost import get_size_in_bytes
from conformance.runner.execution import execute
from conformance.runner.feeds import build_feed
from conformance.runtimes.protocol import Feeds, RuntimeConfig

_LOAD_COUNT = 2


def measure_rewrite_cost(validator: RepairValidator, rewritten_model: BoundModel) -> RewriteCost:
    feed = build_feed(rewritten_model, validator.trials[0].get_sample().inputs)
    # Only the last run is timed, when all shaders are compiled.
    feeds: Feeds = {"run": feed, "decoy": feed, "rerun": feed}

    def measure_seconds(model: BoundModel, config: RuntimeConfig) -> float | None:
        try:
            runs = [
                execute(validator.get_runtime(config), model, "timing", feeds)
                for _ in range(_LOAD_COUNT)
            ]
        except StepError:
            return None
        return min((run.seconds for run in runs if run.seconds is not None), default=None)

    return {
        "bytes": {
            "before": get_size_in_bytes(validator.original.artifact),
            "after": get_size_in_bytes(rewritten_model.artifact),
        },
        "seconds": {
            config.name: {
                "before": measure_seconds(validator.original, config),
                "after": measure_seconds(rewritten_model, config),
            }
            for config in validator.columns
        },
    }
