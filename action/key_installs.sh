#!/usr/bin/env bash
# Output the cache key. A cache entry is immutable, so each set of installs has its own key.
set -euo pipefail
shopt -s nullglob
# Each marker names one build, so an install that was repaired counts as new.
digest=$(cat /dev/null "$CONFORMANCE_CACHE"/*/ready | cksum)
echo "key=$PREFIX${digest%% *}" >>"$GITHUB_OUTPUT"
