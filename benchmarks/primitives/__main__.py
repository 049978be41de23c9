"""Run the whole suite, write docs/primitives.md, and fail if the lowering falls short."""

import argparse
import sys
from pathlib import Path

from benchmarks.primitives.page import RUNTIMES, list_undiagnosed, render_page
from benchmarks.primitives.suite import Record, list_harnesses, run_harnesses

PAGE = Path(__file__).resolve().parents[2] / "docs" / "primitives.md"
MIN_PASS_RATE = 0.945


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.primitives", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("conformance-report/primitives"))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument(
        "--again",
        nargs="+",
        choices=RUNTIMES,
        metavar="RUNTIME",
        help="keep the last run's results, but for those of these runtimes",
    )
    parser.add_argument(
        "--again-for", nargs="+", metavar="PRIMITIVE", help="the same, for these primitives"
    )
    options = parser.parse_args()
    is_partial = options.again or options.again_for
    record_path = options.out / "outcomes.json"
    if is_partial and not record_path.is_file():
        parser.error(f"--again needs an earlier run's {record_path}")
    record = Record.load(record_path) if is_partial else Record()

    harnesses = list_harnesses()
    selected = [h for h in harnesses if not options.again_for or h.primitive in options.again_for]
    run_harnesses(selected, options.again or RUNTIMES, options.out, record, options.jobs)
    record.save(record_path)
    PAGE.parent.mkdir(exist_ok=True)
    PAGE.write_text(render_page(harnesses, record))

    pass_count = sum(record.get_status("node-cpu", harness) == "pass" for harness in harnesses)
    print(f"{pass_count:,} of {len(harnesses):,} harnesses pass on node-cpu; see {PAGE}")
    failure_names = list_undiagnosed(harnesses, record)
    for name in failure_names:
        print(f"wrong or broken: {name}")
    return int(bool(failure_names) or pass_count < MIN_PASS_RATE * len(harnesses))


if __name__ == "__main__":
    sys.exit(main())
