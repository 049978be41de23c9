"""The log handler of `--verbose`."""

import logging
import sys

from conformance.report.text import to_single_line
from conformance.stage_log import LOGGER


class _StandardErrorHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, since the progress display redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(to_single_line(self.format(record)), file=sys.stderr, flush=True)


def enable_stage_logging() -> None:
    LOGGER.addHandler(_StandardErrorHandler())
    LOGGER.setLevel(logging.INFO)
