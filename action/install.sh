#!/usr/bin/env bash
# Put `conformance`, and nothing else of its environment, on the job's PATH.
set -euo pipefail
# shellcheck source=action/library_path.sh
source "$(dirname "$0")/library_path.sh"
install_root="$RUNNER_TEMP/conformance"
if ! "$install_root/venv/bin/pip" --version >/dev/null 2>&1; then "$PYTHON" -m venv --clear "$install_root/venv"; fi
# Also needed after a cache restore: the key covers only dependencies. pip always reinstalls a directory.
"$install_root/venv/bin/pip" install --quiet --constraint "$GITHUB_ACTION_PATH/requirements-dev.txt" "$GITHUB_ACTION_PATH"
mkdir -p "$install_root/bin"
# Use a wrapper script, since the job's later steps need the library path too.
rm -f "$install_root/bin/conformance"
{
  printf '#!/usr/bin/env bash\nSETUP_PYTHON=%q\n' "${SETUP_PYTHON:-}"
  cat "$(dirname "$0")/library_path.sh"
  printf 'exec %q "$@"\n' "$install_root/venv/bin/conformance"
} >"$install_root/bin/conformance"
chmod +x "$install_root/bin/conformance"
echo "$install_root/bin" >>"$GITHUB_PATH"
