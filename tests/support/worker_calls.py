"""Functions that the supervisor tests call in a worker."""

import os
import signal
import subprocess
import sys
import time

from conformance.workers.serve import report_stage


def start():
    return {"pid": os.getpid()}


def start_with_missing_package():
    import tf_keras  # noqa: F401


def echo(value):
    print("noise on stdout")
    return value


def hang():
    report_stage("spinning")
    time.sleep(1000)


def crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def call_sys_exit():
    sys.exit(0)


def start_child():
    return subprocess.Popen(["sleep", "1000"], start_new_session=True).pid
