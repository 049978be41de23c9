"""Score our rule and two others on converted models, with and without faults in their graphs."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.accuracy.faults import FAULTS
from benchmarks.accuracy.scores import Record, Scores
from benchmarks.accuracy.trials import ConvertedModel
from benchmarks.accuracy.variants import (
    FLOAT16_PRECISIONS,
    FLOAT32,
    FLOAT32_VARIANTS,
    INT8_PRECISIONS,
    LOW_PRECISION_VARIANTS,
)
from conformance.config.options import Settings
from conformance.config.parsing import parse_names
from conformance.errors import StepError, get_first_line
from conformance.report.progress import Progress
from conformance.runner.feeds import build_feed
from conformance.session.built_case import BuiltCase
from conformance.session.session import Session
from conformance.session.targets import find_cases, parse_targets

_DIRECTORY = Path(__file__).parent
SETS = {"development": _DIRECTORY / "development", "held-out": _DIRECTORY / "held_out"}

# Float16 cannot hold these models' values, so their mismatches are real: an output of 400,000, and
# token ids over 2,048.
_OVERFLOWING = {("house_price", "tfjs-webgl+f16"), ("minilm", "tfjs-webgl+f16")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["held-out"], help="a set's name, or cases")
    parser.add_argument("--formats", default=",".join(FLOAT32_VARIANTS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--records", type=Path, help="a JSON Lines file of results to resume")
    options = parser.parse_args()
    targets = [SETS.get(name, name) for name in options.targets]
    with tempfile.TemporaryDirectory() as directory:
        records_path = options.records or Path(directory, "records.jsonl")
        settings = Settings(seed=options.seed, timeout=600, out=Path(directory))
        with records_path.open("a") as file:
            scored_names = {record.model for record in _read_records(records_path)}
            formats = parse_names([options.formats])
            for record in iter_records(targets, formats, scored_names, settings):
                print(json.dumps(asdict(record)), file=file, flush=True)
        return 0 if print_scores(_read_records(records_path)) else 1


def _read_records(path: Path) -> list[Record]:
    return [Record(**json.loads(line)) for line in path.read_text().splitlines()]


def iter_records(
    targets: Sequence[Path | str],
    formats: Sequence[str],
    skipped_names: set[str],
    settings: Settings,
) -> Iterator[Record]:
    """Gate each case in each of `formats`: in float32, and in one lower precision, by rotation."""
    with Session(settings, Progress(), settings.out / "logs") as session:
        toolchain = session.get_toolchain("current")
        for case_index, case in enumerate(find_cases(session, toolchain, parse_targets(targets))):
            if case.name in skipped_names:
                continue
            built_case = BuiltCase(session, toolchain, case, case.list_size_combinations()[0])
            sample = built_case.get_default_sample()
            for format in formats:
                try:
                    model = built_case.get_model(format)
                    expected = {model.outputs[name]: x for name, x in sample.expected.items()}
                    feed = build_feed(model, sample.inputs)
                    converted = ConvertedModel(session, case.name, model.artifact, feed, expected)
                    yield from _iter_model_records(converted, case_index)
                except StepError as error:
                    print(f"Left out: {case.name} in {format}: {get_first_line(error)}", flush=True)
            built_case.clean_up()
            print(f"Ran {case.name}", file=sys.stderr, flush=True)


def _iter_model_records(model: ConvertedModel, case_index: int) -> Iterator[Record]:
    format = model.artifact.format
    float_variant = FLOAT32_VARIANTS[format]
    variants = LOW_PRECISION_VARIANTS[format]
    faults = list(FAULTS)
    rotated_faults = [faults[case_index // len(variants) % len(faults)]]
    if not model.is_small:
        faults = faults[:1]
        columns = tuple(column for column in float_variant.columns if "-webg" not in column)
        float_variant = replace(float_variant, columns=columns)
    yield from model.iter_records(float_variant, faults)
    yield from model.iter_records(variants[case_index % len(variants)], rotated_faults)


def print_scores(records: Sequence[Record]) -> bool:
    """Print a table for each precision, and return whether the targets are met."""
    if not records:
        raise SystemExit("no runtime gave an output")
    for record in records:
        if not record.has_outputs and not record.fault:
            print(f"Left out: {_describe_record(record)}")
    records = [record for record in records if (record.model, record.column) not in _OVERFLOWING]
    meets_targets = True
    groups = {FLOAT32: (FLOAT32,), "float16": FLOAT16_PRECISIONS, "int8": INT8_PRECISIONS}
    for title, precisions in groups.items():
        scores = Scores([record for record in records if record.precision in precisions])
        print(f"\n## {title}\n\n{scores.format_table()}\n")
        findings = {
            "False alarm": scores.false_alarms,
            "Loss past the budget": scores.losses,
            "Exit 3": scores.undecided,
            "Missed": scores.missed_faults,
            "Passed at 1%": scores.passed_large_faults if title == FLOAT32 else [],
        }
        for label, finding_records in findings.items():
            for record in finding_records:
                print(f"{label}: {_describe_record(record)}")
        meets_targets &= not findings["Passed at 1%"] and (title == "int8" or scores.meets_targets)
    return meets_targets


def _describe_record(record: Record) -> str:
    fault = f" with {record.fault} of {record.sigma_distance:.3g} sigmas" if record.fault else ""
    return f"{record.model}{fault}, {record.precision}, {record.column}: {record.message[:300]}"


if __name__ == "__main__":
    sys.exit(main())
