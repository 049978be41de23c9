"""Runs `verify` on one model in the test's process."""

from conformance.commands.verify import verify
from conformance.config.configuration import Configuration


def verify_model(*arguments, **options):
    ((_, verification),) = verify(Configuration(), *arguments, **options)
    return verification
