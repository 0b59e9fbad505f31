#!/usr/bin/env bash
# Runs GPU tests under compute-sanitizer.
#   tests/sanitize.sh memcheck|racecheck|synccheck PYTEST_ARGUMENTS
# Give pytest at most -n 8: with many more workers, the sanitizer's start hangs.
set -euo pipefail
tool=$1
shift
# memcheck sees only whole allocations. The driver calls that it would report fail on purpose:
# they ask for one parameter past a kernel's last, to count them.
MIR_GRAPH_SEPARATE_BUFFERS=1 exec compute-sanitizer --tool "$tool" --error-exitcode 1 \
  --report-api-errors no python3 -m pytest -q -m gpu "$@"
