#!/usr/bin/env bash
# What CI has no time for: 5,000 mixed requests to the server, then its limits, its fairness and a shorter mix under
# ThreadSanitizer. Arguments go to CMake.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
need_python tests/requirements.txt
build build test "$@"
NIBBLE_SOAK=5000 python -m pytest -q -s tests/python/server/test_server_limits.py -k mixed_traffic
build build-threads threads "$@"
NIBBLE_BUILD_DIR=build-threads python -m pytest -q tests/python/server/test_server_{limits,fairness}.py -m 'not unsanitized'
