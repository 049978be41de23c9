#!/usr/bin/env bash
# Output the directories to cache, and the key prefix that identifies compatible runners.
set -euo pipefail
# shellcheck source=action/library_path.sh
source "$(dirname "$0")/library_path.sh"
install_root="$RUNNER_TEMP/conformance"
cache="${CONFORMANCE_CACHE:-$install_root/cache}"
digest=$(
  {
    # Each environment holds a link to this interpreter.
    "$PYTHON" -I -c 'import os, sys; print(sys.version, os.path.realpath(sys.executable))' &&
      cd "$GITHUB_ACTION_PATH" &&
      cat requirements-dev.txt conformance/toolchains/pins/*.txt conformance/toolchains/pins/*/package-lock.json
  } | cksum
)
{
  echo "prefix=conformance-$RUNNER_OS-$RUNNER_ARCH-${ImageOS:-own}-${digest%% *}-"
  printf 'paths<<END\n%s\n%s\nEND\n' "$install_root/venv" "$cache"
  # A second use in one job must not unpack over the installs of the first.
  if [ ! -e "$install_root/venv" ]; then echo "is-first-use=true"; fi
} >>"$GITHUB_OUTPUT"
echo "CONFORMANCE_CACHE=$cache" >>"$GITHUB_ENV"
