#!/usr/bin/env bash
# Run the gate that the GATE_ variables describe, and output the path of its report.
set -euo pipefail
# shellcheck source=action/library_path.sh
source "$(dirname "$0")/library_path.sh"
# Never empty, since bash 3 on macOS treats an empty array as unset.
arguments=(gate)
for option in config reference inputs expected runtimes profile toolchain out; do
  variable="GATE_$(LC_ALL=C tr '[:lower:]' '[:upper:]' <<<"$option")"
  if [ -n "${!variable:-}" ]; then arguments+=("--$option=${!variable}"); fi
done
while IFS= read -r line; do
  if [ -n "$line" ]; then arguments+=("$line"); fi
done <<<"${GATE_ARGUMENTS:-}"
if [ -n "${GATE_MODEL:-}" ]; then arguments+=(-- "$GATE_MODEL"); fi

bin_directory="$RUNNER_TEMP/conformance/venv/bin"
out=$("$bin_directory/python" -I -c '
import sys
from conformance.cli.main import extract_output_directory
print(extract_output_directory(sys.argv[1], sys.argv[2:])[0])' "${arguments[@]}")
printf 'report<<END\n%s/report.json\nEND\n' "$out" >>"$GITHUB_OUTPUT"
exec "$bin_directory/conformance" "${arguments[@]}"
