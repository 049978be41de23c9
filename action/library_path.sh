#!/usr/bin/env bash
# Let the Python at SETUP_PYTHON find its libpython. actions/setup-python builds it for
# /opt/hostedtoolcache, but a container or a self-hosted runner has it at another path.
# The directory comes last, so that the job's own Python keeps its own library.
if [ -n "${SETUP_PYTHON:-}" ]; then
  export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${SETUP_PYTHON%/bin/*}/lib"
fi
