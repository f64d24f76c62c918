#!/usr/bin/env bash
# Writes a wheel to dist/ that holds every library it needs but the system's own. Arguments go to pip wheel.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
need_python scripts/wheel-requirements.txt
make_scratch
python -m pip wheel --quiet --no-deps --wheel-dir "$scratch" "$@" .
auditwheel repair --wheel-dir "${NIBBLE_DIST:-dist}" "$scratch"/*.whl
